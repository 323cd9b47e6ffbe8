"""What a streamed file holds beside its timeline, so that it gives the answers of a tape.

Each `Extra` is the arguments of a metadata event, which viewers pass over.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
import numpy as np

from tapeline.events import (
    NONE,
    CoreReadings,
    Events,
    Frame,
    Health,
    Label,
    Loader,
    Module,
    Points,
    Process,
    Samples,
    SpanFlag,
    ThreadCount,
)
from tapeline.events.identity import LARGEST_JOB, name_spawned
from tapeline.events.kinds import Kind
from tapeline.readers.chrome.event import REJECTED, Id
from tapeline.readers.chrome.records import Records, Rows, Template
from tapeline.readers.chrome.tracks import Tracks, id_key
from tapeline.schema.health import HealthCode
from tapeline.schema.layout import Origin, SampleReason
from tapeline.schema.stream import OWN_CATEGORY

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Time = Annotated[int, msgspec.Meta(ge=0, lt=2**59)]
Amount = Annotated[int, msgspec.Meta(ge=NONE, le=2**48)]
Rank = Annotated[int, msgspec.Meta(ge=0, lt=LARGEST_JOB)]
STATED_FLAGS = SpanFlag.STARTS_MODEL_CALL | SpanFlag.HAS_LINK  # in a span's argument `flags`
_UNSHOWN = (Kind.STEP, Kind.STEP_COUNT, Kind.BATCH, Kind.RESIDENT, Kind.BUSY_THREADS)


class Extra(msgspec.Struct, omit_defaults=True):
    NAME: ClassVar[str]


class FrameRows(Extra):
    """Caller, file, function, line, origin, model, path and class. A process counts from 1."""

    NAME = "tapeline frames"
    first: Count
    rows: list[tuple[Count, str, str, Count, Origin, str, str, str | None]]
    commands: list[str] = []  # those of the files that stand for the user's `python -c`


class PointRows(Extra):
    """One thread's time, kind, name, shapes, dtypes and value."""

    NAME = "tapeline points"
    rows: list[tuple[Time, Kind, str, list[list[Amount]] | None, list[str] | None, float]]


class SampleRows(Extra):
    """One thread's time, weight, CPU time, running, stack, reason, library and queued time."""

    NAME = "tapeline samples"
    rows: list[tuple[Time, Amount, Amount, bool, Count, SampleReason, str | None, Amount]]


class CoreRows(Extra):
    """The columns of `CoreReadings`, but for the process."""

    NAME = "tapeline cores"
    rows: list[tuple[Time, Amount, Count, Amount, Amount, Amount, Amount, Amount]]


class HealthRows(Extra):
    """Code, count and message, of the whole job."""

    NAME = "tapeline health"
    rows: list[tuple[str, Time, str]]


class Start(Extra):
    """When a process's file was begun."""

    NAME = "tapeline start"
    time_ns: Time


class Facts(Extra):
    """The fields of `Process`, when it has ended. The last such event holds."""

    NAME = "tapeline process"
    start_ns: Time
    end_ns: Time
    state: str
    complete: bool | None = None
    name: str | None = None
    rank: Count | None = None
    gaps: list[tuple[Time, Time]] = []
    saw_no_step: bool = False
    cores: Count | None = None
    is_worker: bool = False
    parent_pid: Count | None = None
    main_tid: Count | None = None
    rank_from: str | None = None
    world_size: Count | None = None
    groups: dict[str, list[Rank]] | None = None
    config: dict[str, Any] | None = None
    ready_after_ns: Amount = 0
    event_costs_ns: dict[str, Amount] = {}
    operator_tids: frozenset[int | None] | None = None
    loaders: tuple[Loader, ...] = ()
    torch_threads: ThreadCount | None = None
    # These are no fields of `Process`.
    health: list[tuple[str, Time, str]] = []
    void_until_ns: Time = 0  # after a false start of `--steps`


Sort = TypeVar("Sort", bound=Extra)


def is_shown(kind: Kind) -> bool:
    """Whether such a point is an event of the timeline, and not among `PointRows`."""
    return kind not in _UNSHOWN


class Extras:
    """Those of one file, which has none unless it was streamed."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._templates: dict[str | None, list[Template]] = defaultdict(list)
        for template in records.templates if records.is_streamed else ():
            if template.ph == "M":
                self._templates[template.name].append(template)
        self._facts = {id_key(template.pid): one for template, one in self._all(Facts)}
        self._starts = {id_key(template.pid): one.time_ns for template, one in self._all(Start)}
        self.first_ns = min(self._starts.values(), default=None)
        self.frames: dict[Id, list[int]] = defaultdict([0].copy)  # by pid, rows of the pool

    def _all(self, sort: type[Sort]) -> Iterator[tuple[Template, Sort]]:
        for template in self._templates[sort.NAME]:
            try:
                yield template, msgspec.json.decode(template.args, type=sort)
            except REJECTED:
                self._records.losses.add(HealthCode.DAMAGED)

    def _void_until(self, template: Template) -> int:
        return facts.void_until_ns if (facts := self._facts.get(id_key(template.pid))) else 0

    def drop_rows(self) -> None:
        """What is void, and the events that mark the file's ends: they are no process's."""
        records = self._records
        if not records.is_streamed:
            return
        is_own = records.by_template(lambda one: one.cat == OWN_CATEGORY and one.ph == "i")
        since_ns = records.by_template(self._void_until, "i8").clip(self.first_ns or 0)

        def kept(rows: Rows) -> Rows:
            return rows.take((rows.time_ns >= since_ns[rows.template]) & ~is_own[rows.template])

        if self._starts or any(map(kept, records.rows)):
            records.rows.change(kept)

    def add_frames(self, events: Events) -> None:
        for template, extra in self._all(FrameRows):
            known = self.frames[id_key(template.pid)]
            if extra.first != len(known):
                self._records.losses.add(HealthCode.DAMAGED)
                continue
            for caller, file, function, line, origin, *module in extra.rows:
                if file in extra.commands:
                    events.sources.setdefault(file, "")  # which marks it as the user's program
                outer = known[caller] if caller < len(known) else 0
                layer = events.modules.add(Module(*module))  # type: ignore[arg-type]
                known.append(events.frames.add(Frame(outer, file, function, line, origin, layer)))

    def stack(self, pid: Id, number: object) -> int:
        known = self.frames[id_key(pid)]
        return known[number] if type(number) is int and 0 <= number < len(known) else 0

    def points(self, events: Events, tracks: Tracks, shift_ns: int) -> Points:
        rows = [
            (tracks.thread_of(template), ns + shift_ns, events.labels.add(_label(*rest)), value)
            for template, extra in self._all(PointRows)
            for ns, *rest, value in extra.rows
            if ns >= self._void_until(template)
        ]
        return Points.from_rows(rows)

    def samples(self, events: Events, tracks: Tracks, shift_ns: int) -> Samples:
        rows = []
        for template, extra in self._all(SampleRows):
            thread, void_until = tracks.thread_of(template), self._void_until(template)
            for ns, weight, cpu, running, stack, reason, library, queued in extra.rows:
                if ns >= void_until:
                    label = events.labels.add(Label(Kind.OTHER, library)) if library else 0
                    times = thread, ns + shift_ns, max(weight, 0), max(cpu, 0)
                    place = self.stack(template.pid, stack), reason, label
                    rows.append((*times, running, *place, max(queued, 0), queued != NONE))
        return Samples.from_rows(rows)

    def core_readings(self, tracks: Tracks, shift_ns: int) -> CoreReadings:
        found = CoreReadings.from_rows(
            [
                (tracks.process_of(template.pid).process, ns + shift_ns, *rest)
                for template, extra in self._all(CoreRows)
                for ns, *rest in extra.rows
                if ns >= self._void_until(template) and rest[0] > 0
            ]
        )
        return found.take(np.lexsort((found.end_ns, found.process)))

    def describe(self, events: Events, tracks: Tracks, shift_ns: int) -> None:
        for _, extra in self._all(HealthRows):
            events.health += [Health(None, *row) for row in extra.rows]
        for pid, time_ns in self._starts.items():
            tracks.process_of(pid).start_ns = time_ns + shift_ns
        for pid, facts in self._facts.items():
            process = tracks.process_of(pid)
            for name, value in msgspec.structs.asdict(facts).items():
                if name in Process.__dataclass_fields__:
                    setattr(process, name, value)
            process.start_ns, process.end_ns = facts.start_ns + shift_ns, facts.end_ns + shift_ns
            process.gaps = [(start + shift_ns, end + shift_ns) for start, end in facts.gaps]
            events.health += [Health(process.process, *row) for row in facts.health]
        name_spawned(tracks.processes)


def _label(*values: Any) -> Label:
    kind, name, *lists = values
    shapes, dtypes = (None if one is None else msgspec.json.encode(one).decode() for one in lists)
    return Label(kind, name, shapes, dtypes)
