"""A file's events as columns. All that repeats between events is kept once, as a template."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Raw

from tapeline.events import NONE, Column, Columns, Int32s, Int64s
from tapeline.readers.chrome import times
from tapeline.readers.chrome.document import Document
from tapeline.readers.chrome.event import REJECTED, Event, Id, encode, whole
from tapeline.readers.chrome.losses import Losses
from tapeline.readers.chrome.piles import Pile
from tapeline.readers.chrome.vocabulary import MEMORY_EVENT, TORCH_KINDS
from tapeline.schema.health import HealthCode

# These differ on every event of torch's. Kept as arguments, they would make a label per span.
_SERIAL_ARGS = frozenset(
    {
        *("External id", "external id", "external ts", "Ev Idx", "Profiler Event Index"),
        *("Record function id", "Python id", "Python parent id", "memory bandwidth (GB/s)"),
        *("Total Reserved", "correlation", "Sequence number"),
    }
)
_WITH_ID = frozenset("stfbeSF")
_KNOWN = _WITH_ID | frozenset("XBEMCiInR")
_SORT = attrgetter("ph", "cat")
_FLOWS_IN, _FLOWS_OUT = attrgetter("flow_in"), attrgetter("flow_out")
_UNKNOWN = Raw(b"-1")
_integers = msgspec.json.Decoder(list[int]).decode


class Template(NamedTuple):
    ph: str
    cat: str | None
    name: str | None
    pid: Id
    tid: Id
    bp: str | None
    args: bytes


@dataclass
class Rows(Columns):
    """In the file's order."""

    template: Int32s
    time_ns: Int64s
    dur_ns: Int64s
    # An operator's sequence number, the correlation of a launch and its work, or the hashed
    # id of a flow or async event.
    number: Int64s
    since_parent: Int64s  # in a streamed file: how long before a span its parent began, or 0


@dataclass
class MemoryRows(Columns):
    template: Int32s
    time_ns: Int64s
    bytes: Int64s  # negative for a free
    address: Int64s
    total: Int64s  # allocated on that device afterwards


def numbering() -> defaultdict[Any, int]:
    """A dict that gives each new key the next number, without running any Python."""
    return defaultdict(itertools.count().__next__)


def numbered(keys: Iterable[Hashable], numbers: defaultdict[Any, int], count: int = -1) -> Column:
    return np.fromiter(map(numbers.__getitem__, keys), np.int32, count)


class Records:
    """`rows` has the events that have a time. Metadata is only among the templates."""

    def __init__(self, document: Document, losses: Losses, folder: str | None) -> None:
        """The rows go to files in `folder`, if there is one."""
        self.header, self.losses, self.folder = document.header, losses, folder
        self.is_own = isinstance(self.header.get("tapeline"), dict)
        self.is_streamed = self.is_own and "stream" in self.header["tapeline"]
        self.rows, self.memory = Pile(Rows, folder), Pile(MemoryRows, folder)
        reducer = _Reducer(self.is_own, self.is_streamed, self.memory)
        for batch in filter(None, document.batches()):
            self.rows.add(reducer.rows(batch))
        self.templates = reducer.templates()

        is_known = self.by_template(lambda t: t.ph in _KNOWN)
        is_blank = self.by_template(lambda t: not t.ph)
        is_timed = is_known & self.by_template(lambda t: t.ph != "M")
        # TensorFlow ends its list with `{}`, in which there is nothing to lose.
        is_empty = self.by_template(lambda t: not any(t[:-1]) and t.args == b"{}")

        def timed(rows: Rows) -> Rows:
            template, lacks_time = rows.template, rows.time_ns == times.MISSING
            is_nothing = is_empty[template] & lacks_time
            losses.add(HealthCode.NOT_AN_EVENT, (is_blank[template] & ~is_nothing).sum())
            losses.add(HealthCode.UNSUPPORTED_EVENT, (~is_known & ~is_blank)[template].sum())
            losses.add(HealthCode.NO_TIMESTAMP, (is_timed[template] & lacks_time).sum())
            return rows.take(is_timed[template] & ~lacks_time)

        self.rows.change(timed)
        self.memory.change(lambda rows: rows.take(rows.time_ns != times.MISSING))
        beside = (self.header.get(key) for key in ("samples", "systemTraceEvents"))
        losses.add(
            HealthCode.UNSUPPORTED_EVENT,
            sum(len(v) if type(v) is list else bool(v) for v in beside),
        )

    def by_template(self, value: Callable[[Template], Any], dtype: str = "?") -> Column:
        return np.array([value(template) for template in self.templates], dtype)

    def uses(self, pile: Iterable[Rows | MemoryRows]) -> Column:
        """How many of these rows each template has."""
        counts = (np.bincount(rows.template, minlength=len(self.templates)) for rows in pile)
        return sum(counts, np.zeros(len(self.templates), np.int64))


class _Reducer:
    """The loops over events here are `map`s, which cost a fraction of what Python's own do."""

    def __init__(self, is_own: bool, is_streamed: bool, memory: Pile[MemoryRows]) -> None:
        self._memory = memory
        self._is_own, self._is_streamed = is_own, is_streamed
        self._templates = numbering()

    def templates(self) -> list[Template]:
        return list(map(Template._make, self._templates))

    def rows(self, batch: list[Event]) -> Rows:
        batch += _bound_flows(batch)
        rows = Rows.of(len(batch), dur_ns=times.MISSING, number=NONE)
        rows.time_ns = times.timestamps([event.ts for event in batch])
        # Events of one phase and category have the same fields, and are handled together.
        sorts = numbering()
        sort = numbered(map(_SORT, batch), sorts, len(batch))
        for (ph, cat), number in sorts.items():
            chosen = np.flatnonzero(sort == number)
            if ph in ("i", "I") and not self._is_own:
                is_memory = np.array([batch[row].name == MEMORY_EVENT for row in chosen.tolist()])
                if is_memory.any():
                    self._add_memory(batch, rows, chosen[is_memory])
                chosen = chosen[~is_memory]
            events = [batch[row] for row in chosen.tolist()]
            if ph == "C":
                _name_series(events)
            args = [event.args for event in events]
            if ph == "X":
                rows.dur_ns[chosen] = times.durations([event.dur for event in events])
            if self._is_streamed and ph in ("X", "B", "b"):
                rows.since_parent[chosen] = _pop_integers(args, "parent")
                if ph == "X":
                    rows.number[chosen] = _pop_integers(args, "link")
            elif self._is_own and ph in ("X", "B", "b"):
                _drop(args, "step")
            elif cat in TORCH_KINDS and ph == "X":
                rows.number[chosen] = _pop_serials(args)
            if ph in _WITH_ID:
                rows.number[chosen] = _hashed_ids(ph, cat, events)
            rows.template[chosen] = self._numbers(ph, cat, events, args)
        return rows

    def _add_memory(self, batch: list[Event], rows: Rows, chosen: Column) -> None:
        events = [batch[row] for row in chosen.tolist()]
        args = [event.args for event in events]
        values = [_pop_integers(args, key) for key in ("Bytes", "Addr", "Total Allocated")]
        _pop_serials(args)
        rows.template[chosen] = self._numbers("i", events[0].cat, events, args)
        self._memory.add(MemoryRows(rows.template[chosen], rows.time_ns[chosen], *values))

    def _numbers(
        self, ph: str, cat: str | None, events: list[Event], args: list[dict[str, Raw]]
    ) -> Column:
        keys = zip(
            itertools.repeat(ph),
            itertools.repeat(cat),
            [event.name for event in events],
            [event.pid for event in events],
            [event.tid for event in events],
            [event.bp for event in events] if ph == "f" else itertools.repeat(None),
            map(encode, args) if any(args) else itertools.repeat(b"{}"),
        )
        return numbered(keys, self._templates, len(events))


def _hashed_ids(ph: str, cat: str | None, events: Sequence[Event]) -> list[int]:
    """An id holds within its category and scope. As in Perfetto, `b` and `e` keep to a process."""
    is_local = ph in ("b", "e")
    return [
        hash((cat, event.scope, str(event.id), is_local and str(event.pid)))
        if not event.id2
        else hash((cat, event.scope, str(event.id2.anywhere), False))
        if event.id2.local is None
        else hash((cat, event.scope, str(event.id2.local), str(event.pid)))
        for event in events
    ]


def _bound_flows(batch: list[Event]) -> list[Event]:
    """The flow events that slices with a `bind_id` stand for."""
    if not any(map(_FLOWS_IN, batch)) and not any(map(_FLOWS_OUT, batch)):
        return []
    stages = {(False, True): "s", (True, True): "t", (True, False): "f"}
    return [
        Event(stage, "bind_id", None, event.pid, event.tid, event.ts, id=event.bind_id, bp="e")
        for event in batch
        if event.bind_id is not None
        and (stage := stages.get((bool(event.flow_in), bool(event.flow_out))))
    ]


def _name_series(counters: Sequence[Event]) -> None:
    """Counters with one name and different ids are different counters."""
    for event in counters:
        if event.id is not None:
            event.args = {f"{key}[{event.id}]": value for key, value in event.args.items()}


def _pop_serials(args: list[dict[str, Raw]]) -> Column | int:
    """Returns the serial numbers that link events, where there are any."""
    present = set(_SERIAL_ARGS.intersection(set().union(*args)))
    numbers: Column | int = NONE
    if link := next((key for key in ("correlation", "Sequence number") if key in present), None):
        numbers = _pop_integers(args, link)
    for key in present - {link}:
        _drop(args, key)
    return numbers


def _drop(args: list[dict[str, Raw]], key: str) -> None:
    deque(map(dict.pop, args, itertools.repeat(key), itertools.repeat(None)), maxlen=0)


def _pop_integers(args: list[dict[str, Raw]], key: str) -> Column:
    texts = list(map(dict.pop, args, itertools.repeat(key), itertools.repeat(_UNKNOWN)))
    try:
        return np.array(_integers(b"[%b]" % b",".join(texts)), np.int64)
    except (*REJECTED, OverflowError):
        return np.array([_integer(text) for text in texts], np.int64)


def _integer(text: Raw) -> int:
    try:
        value = msgspec.json.decode(text, type=int, strict=False)
    except REJECTED:
        return NONE
    # An address may use all 64 bits.
    return NONE if whole(value, 2**64) is None else (value + 2**63) % 2**64 - 2**63
