"""What a trace holds before any interpretation, whichever format it came from.

Whatever happens once per event is a NumPy column. Columns refer by index to the short lists of
labels, frames and threads. Times are nanoseconds from the start of the trace.
"""

import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import IntFlag
from functools import cache, cached_property
from typing import TYPE_CHECKING, Annotated, Any, Generic, NamedTuple, Self, TypeVar, get_args

import numpy as np
from numpy.typing import NDArray

from tapeline.events.kinds import FLOW_KINDS, FlowKind, Kind
from tapeline.events.sources import Sources
from tapeline.events.traits import Trait, traits_of
from tapeline.liveness import Presence
from tapeline.schema.layout import Origin

if TYPE_CHECKING:
    from tapeline.events.cursor import Cursor, Rows
    from tapeline.events.history import History

Column = NDArray[Any]
Int32s = Annotated[Column, "i4"]
Int64s = Annotated[Column, "i8"]
Uint32s = Annotated[Column, "u4"]
Uint8s = Annotated[Column, "u1"]
Floats = Annotated[Column, "f8"]
Flags = Annotated[Column, "?"]
Item = TypeVar("Item", bound=Hashable)

NONE = -1  # in a column of rows, steps or times


class Pool(list[Item], Generic[Item]):
    """A list that holds each item once."""

    def __init__(self, *first: Item) -> None:
        super().__init__(first)
        self._index = {item: index for index, item in enumerate(first)}

    def add(self, item: Item) -> int:
        index = self._index.setdefault(item, len(self))
        if index == len(self):
            self.append(item)
        return index


class Label(NamedTuple):
    """What many events have in common."""

    kind: Kind
    name: str
    shapes: str | None = None  # JSON, as are dtypes and args
    dtypes: str | None = None
    args: str | None = None
    category: str | None = None
    is_autograd_node: bool = False

    @property
    def traits(self) -> Trait:
        return traits_of(self.kind, self.name, self.category)


def is_node(label: Label) -> bool:
    return label.is_autograd_node


class Labels(Pool[Label]):
    """A trace's labels. Each answer has a value for every label.

    Those that differ only in their inputs are a family, which is classified once.
    """

    def __init__(self) -> None:
        super().__init__(Label(Kind.OTHER, "(unknown)"))
        self._heads: dict[tuple[object, ...], int] = {}  # each family's first label
        self._head: Column = np.zeros(0, np.int32)
        self._answers: dict[object, Column] = {}

    def add_all(self, labels: Sequence[Label]) -> Column:
        index = self._index
        rows = np.array([index.setdefault(one, len(index)) for one in labels], np.int32)
        distinct, first = np.unique(rows, return_index=True)
        self.extend(map(labels.__getitem__, first[distinct >= len(self)].tolist()))
        return rows

    @property
    def head(self) -> Column:
        """The first label of its family."""
        if (known := len(self._head)) < len(self):
            families = map(_family_of, self[known:])
            added = map(self._heads.setdefault, families, itertools.count(known))
            self._head = np.append(self._head, np.fromiter(added, np.int32))
        return self._head

    def each(
        self, value: Callable[[Label], object], dtype: str = "?", key: object = None
    ) -> Column:
        """`value` must not look at inputs. The answer is kept, under `key` or else `value`."""
        known = self._answers.get(key := key or value, np.zeros(0, dtype))
        if len(known) < len(self):
            heads, family = np.unique(self.head[len(known) :], return_inverse=True)
            values = np.array([value(self[one]) for one in heads.tolist()], dtype)
            self._answers[key] = known = np.append(known, values[family])
            known.flags.writeable = False
        return known

    def are(self, *kinds: Kind) -> Column:
        return self.each(lambda label: label.kind in kinds, key=kinds)

    def have(self, trait: Trait) -> Column:
        """Any of them, if there are several."""
        return self.each(_trait_bits, "i8") & trait.value != 0


_family_of = operator.attrgetter("kind", "name", "category", "is_autograd_node")


def _trait_bits(label: Label) -> int:
    return label.traits.value


class Module(NamedTuple):
    model: str
    path: str
    class_name: str | None

    @property
    def name(self) -> tuple[str, str] | tuple[None, None]:
        """Its model and path. The first of a trace's modules stands for none."""
        return (self.model, self.path) if self.model or self.path else (None, None)


class Frame(NamedTuple):
    """One line of a stack. Its caller comes before it in the pool; 0 is no frame."""

    caller: int
    file: str
    function: str
    line: int
    origin: Origin
    module: int = 0


class Thread(NamedTuple):
    process: int
    tid: int | None
    name: str | None
    device: str | None = None  # for a device's stream, as in "cuda:0"
    stream: int | None = None


class Health(NamedTuple):
    """Something that the trace lacks, or that had to be guessed."""

    process: int | None
    code: str  # a HealthCode, unless a later tapeline wrote the tape
    count: int  # type: ignore[assignment]
    message: str


class StatedSteps(NamedTuple):
    """As an export gives them."""

    found_by: str
    thread: int
    edges: list[int]
    numbers: list[int]  # of the step between each two edges; NONE for a hole


class Loader(NamedTuple):
    """The settings of a DataLoader that the process iterated over."""

    num_workers: int
    pin_memory: bool
    persistent_workers: bool
    file: str | None = None  # with the line, the user's that iterates over it
    line: int | None = None


class ThreadCount(NamedTuple):
    """Of torch's intra-op pool, while the process worked."""

    threads: int
    file: str | None = None  # with the line, where `torch.set_num_threads` was called
    line: int | None = None


@dataclass
class Process:
    """What a trace says about one of its processes."""

    process: int
    pid: int | None = None
    rank: int | None = None
    host: str | None = None
    name: str | None = None
    source: str | None = None
    epoch_ns: int | None = None
    complete: bool | None = None
    start_ns: int = 0
    end_ns: int = 0
    # When it ran unrecorded: paused, or dropped from a ring. Also before start_ns and after end_ns.
    gaps: list[tuple[int, int]] = field(default_factory=list)
    # Those of them in which steps were still timed, and samples taken.
    timed_gaps: list[tuple[int, int]] = field(default_factory=list)
    # And those that were recorded, but which a question about a few steps leaves unread.
    unread: list[tuple[int, int]] = field(default_factory=list)
    is_memory_unread: bool = False  # so that what was alive in those steps is not known
    has_dropped_start: bool = False  # as a ring does
    horizon_ns: int = 0  # if so, from when on nothing was dropped
    # The times before that whose events a ring has kept, because a slow step ran in them.
    slow_steps: list[tuple[int, int]] = field(default_factory=list)
    is_attached: bool = False  # by `tapeline attach`, so that its first step is any step
    job_age_ns: int = 0  # at its start; known where files of the job were dropped
    saw_no_step: bool = False  # and so recorded nothing, under `--steps`
    state: str = "stopped"  # its recording, that is; or live, paused, exited or died
    presence: Presence | None = field(default=None, compare=False)
    cores: int | None = None
    is_worker: bool = False  # of a DataLoader
    parent_pid: int | None = None
    main_tid: int | None = None  # as the file states it
    rank_from: str | None = None  # "process group", or a launcher's variable
    world_size: int | None = None
    groups: dict[str, Sequence[int]] | None = None  # the members of each, by name
    clock_offset_ns: int = 0  # how far ahead its clock was, before it was aligned
    config: dict[str, Any] | None = None
    ready_after_ns: int = 0  # how long the recorder took to start
    # What recording added for each operator, allocation, span, call and line, where it is known.
    event_costs_ns: dict[str, int] = field(default_factory=dict)
    # The threads whose operators were recorded, if not all. On others, a sample may be in one.
    operator_tids: frozenset[int | None] | None = None
    stated_steps: StatedSteps | None = None
    loaders: tuple[Loader, ...] = ()
    torch_threads: ThreadCount | None = None

    @property
    def every(self) -> int | None:
        """If it was to record only one step in so many in full."""
        every = (self.config or {}).get("every")
        return every if type(every) is int and every > 1 else None

    @property
    def ends_only_timed(self) -> bool:
        return any(since < self.end_ns <= until for since, until in self.timed_gaps)

    @property
    def main_thread_id(self) -> int | None:
        """Where the file does not say, it is the pid, as on Linux."""
        return self.main_tid or self.pid


class SpanFlag(IntFlag):
    OVERLAPS = 1  # other spans began during it without being inside it
    STARTS_MODEL_CALL = 2
    HAS_LINK = 4
    HAS_OWNER = 32  # a coroutine or generator opened it, and can be suspended in it
    UNFINISHED = 128


@dataclass
class Columns:
    """Equally long columns. A subclass declares each one with its dtype."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    @classmethod
    @cache
    def _dtypes(cls) -> dict[str, str]:
        return {column.name: get_args(column.type)[1] for column in fields(cls)}

    @classmethod
    def of(cls, count: int = 0, **values: Any) -> Self:
        """Columns that are not given are zero, and single values are repeated."""
        count = count or next((len(one) for one in values.values() if np.ndim(one)), 0)
        columns = {}
        for name, dtype in cls._dtypes().items():
            value = np.asarray(values.pop(name, 0)).astype(dtype, copy=False)
            columns[name] = value if value.ndim else np.full(count, value)
        assert not values, values
        return cls(**columns)

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[Any]]) -> Self:
        columns = zip(cls._dtypes(), zip(*rows, strict=True), strict=bool(rows))
        return cls.of(len(rows), **dict(columns))

    @classmethod
    def drained(cls, parts: Sequence[Self]) -> Self:
        """As `joined`, but empties the parts, so that the rows are never in memory twice."""
        parts = [part for part in parts if len(part)]
        if len(parts) < 2:
            return parts[0] if parts else cls.of()
        names = cls._dtypes()
        return cls(
            **{name: np.concatenate([vars(part).pop(name) for part in parts]) for name in names}
        )

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls.drained([replace(part) for part in parts])

    def take(self, rows: Column | slice) -> Self:
        if not isinstance(rows, slice) and rows.dtype == bool:
            rows = np.flatnonzero(rows)  # once, and not for each column
        return type(self)(**{name: column[rows] for name, column in vars(self).items()})

    def read_only(self, **changed: Column) -> Self:
        """The same columns but for those given, none of which can be written to."""
        views = {name: column.view() for name, column in (vars(self) | changed).items()}
        for view in views.values():
            view.flags.writeable = False
        return type(self)(**views)


@dataclass
class Spans(Columns):
    """By process, then thread, then start, with parents first. A row's number is the span's id."""

    thread: Int32s
    start_ns: Int64s
    dur_ns: Int64s
    self_ns: Int64s
    parent: Int32s
    label: Int32s
    stack: Int32s
    link: Uint32s  # the same on an operator and its autograd node, or on an optimizer's steps
    flags: Uint8s

    def has(self, flag: SpanFlag) -> Column:
        return np.not_equal(self.flags & np.uint8(flag), 0)

    def end_ns(self, rows: Column | slice) -> Column:
        return np.add(self.start_ns[rows], self.dur_ns[rows])

    def only(self, is_kept: Column) -> Self:
        """With parents as rows among those that are kept."""
        kept, rows = self.take(is_kept), np.where(is_kept, is_kept.cumsum() - 1, NONE)
        return replace(kept, parent=np.append(rows, NONE)[kept.parent].astype(np.int32))

    @classmethod
    def forest(cls, parts: Sequence[Self]) -> Self:
        """As `drained`, for parts whose parents are rows of their own."""
        first_row = 0
        for part in parts:
            part.parent[part.parent != NONE] += first_row
            first_row += len(part)
        return cls.drained(parts)


@dataclass
class Awaits(Columns):
    """Where the owners of unfinished spans were last found, if they had stayed for a moment."""

    thread: Int32s
    span_start_ns: Int64s
    since_ns: Int64s
    stack: Int32s  # from the owner to the innermost coroutine that it awaits
    state: Uint8s  # an AwaitState. One that runs is on its thread's stack, and has none here


@dataclass
class Flows(Columns):
    """Links that a file states. A launch goes from an operator or a call to device work."""

    source: Int32s
    target: Int32s
    kind: Uint8s  # indexes FLOW_KINDS
    queued_ns: Int64s  # when a launch's call began; 0 where that is not known

    def of_kind(self, kind: FlowKind) -> tuple[Column, Column]:
        chosen = self.kind == FLOW_KINDS.index(kind)
        return self.source[chosen], self.target[chosen]


@dataclass
class Points(Columns):
    """Events with no length, such as marks and the values of counters."""

    thread: Int32s
    time_ns: Int64s
    label: Int32s
    value: Floats


@dataclass
class Samples(Columns):
    thread: Int32s
    time_ns: Int64s
    weight_ns: Int64s
    cpu_ns: Int64s
    running: Flags
    stack: Int32s
    reason: Uint8s  # a SampleReason
    library: Int32s  # the label that names the native library that it was in; 0 for none
    queued_ns: Int64s  # the part of its weight for which it was ready to run and had no core
    knows_queued: Flags


@dataclass
class CoreReadings(Columns):
    """Who had a process's cores, from one reading to the next. By process, then time.

    Amounts of time are sums over threads or cores. What is unknown is NONE.
    """

    process: Int32s
    end_ns: Int64s
    dur_ns: Int64s
    cores: Int32s
    own_ns: Int64s  # used by this process
    busy_ns: Int64s  # by any process, or by the kernel
    stolen_ns: Int64s  # by a hypervisor
    throttled_ns: Int64s  # by the cgroup with the tightest quota
    quota_millicores: Int64s


@dataclass
class LineCounts(Columns):
    process: Int32s
    frame: Int32s
    hits: Int64s
    time_ns: Int64s


@dataclass
class Allocations(Columns):
    """Each process's are together; within those, each device's, in order of time."""

    process: Int32s
    device: Uint8s  # indexes Events.devices
    alloc_ns: Int64s  # NONE for what was there before the recording
    bytes: Int64s
    span: Int32s
    stack: Int32s


@dataclass
class AllocationOutcomes(Columns):
    """What became of each allocation, row for row."""

    free_ns: Int64s
    role: Uint8s  # where the recorder knew it
    module: Int32s  # that holds it, for a parameter


class Events:
    """All that a trace holds. None of it changes after loading: a change is a new `Events`.

    A reader fills the lists at once, and overrides the columns that its format has.
    """

    def __init__(self) -> None:
        self.processes: list[Process] = []
        self.threads: Pool[Thread] = Pool()
        self.labels = Labels()
        self.modules = Pool(Module("", "", None))
        self.frames = Pool(Frame(0, "", "", 0, Origin.RUNTIME))
        self.devices = Pool("cpu")
        self.sources = Sources()
        self.health: list[Health] = []
        self.is_imported = False
        self.origin_ns = 0  # time 0, on the clock that the files use

    def share_lists_of(self, other: "Events") -> None:
        self.processes, self.health = other.processes, other.health
        self.threads, self.labels, self.modules = other.threads, other.labels, other.modules
        self.frames, self.devices, self.sources = other.frames, other.devices, other.sources
        self.is_imported, self.origin_ns = other.is_imported, other.origin_ns

    def cursor(self, process: int) -> "Cursor":
        """A reader that can read a part of its files overrides this."""
        from tapeline.events.cursor import RowCursor

        return RowCursor(self._rows, process)

    def around(self, steps: slice) -> "Events":
        """Enough of it for a question about these steps. What is left out is `unread`."""
        return self

    @cached_property
    def _rows(self) -> "Rows":
        from tapeline.events.cursor import Rows

        return Rows(self)

    def history(self, process: int) -> "History | None":
        """What a ring has kept of the steps that it dropped."""
        return None

    def is_main(self, thread: int) -> bool:
        process = self.processes[self.threads[thread].process]
        return self.threads[thread].tid == process.main_thread_id

    def sees_operators(self, thread: int) -> bool:
        tids = self.processes[self.threads[thread].process].operator_tids
        return tids is None or self.threads[thread].tid in tids

    @cached_property
    def spans(self) -> Spans:
        return Spans.of()

    @cached_property
    def latest_spans(self) -> Spans:
        """The unfinished ones and each thread's last to end, at least. Parents may be missing."""
        return self.spans

    def latest_with(self, trait: Trait, process: int, depth: int) -> tuple[Spans, int]:
        """Of about `depth` last spans of each thread, and of its unfinished ones, those with the
        trait; and the time from which none that ended is missing. Only a tape is read this way.
        """
        return Spans.of(), self.processes[process].end_ns

    @cached_property
    def awaits(self) -> Awaits:
        return Awaits.of()

    @cached_property
    def flows(self) -> Flows:
        return Flows.of()

    @cached_property
    def points(self) -> Points:
        return Points.of()

    @cached_property
    def samples(self) -> Samples:
        return Samples.of()

    @cached_property
    def core_readings(self) -> CoreReadings:
        return CoreReadings.of()

    @cached_property
    def line_counts(self) -> LineCounts:
        return LineCounts.of()

    @cached_property
    def allocations(self) -> Allocations:
        return Allocations.of()

    @cached_property
    def outcomes(self) -> AllocationOutcomes:
        return AllocationOutcomes.of()
