"""One process's communication: each call, joined to the thread or kernel that did its work.

Collectives are matched across ranks later. Exchanges are not, as a trace does not name the peer:
they are sends, receives, and the kernels that other libraries launch past torch's process groups.
"""

import math
import re
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import orjson

from tapeline.events import (
    NONE,
    Column,
    Columns,
    Events,
    Flags,
    Int32s,
    Int64s,
    Label,
    Pool,
    Process,
    SpanFlag,
)
from tapeline.events.identity import life_of
from tapeline.events.kernels import function_of
from tapeline.events.kinds import FLOW_KINDS, FlowKind, Kind
from tapeline.events.nesting import NO_INTERVALS, Intervals, rows_by
from tapeline.events.traits import Trait
from tapeline.model.job.blocking import blocked_since
from tapeline.model.structure import Structure

# As found in a name without its underscores. The first that fits counts.
_NAMES = {
    **{"allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "all_to_all"},
    **{"reducescatter": "reduce_scatter", "monitoredbarrier": "monitored_barrier"},
    **{name: name for name in ("barrier", "broadcast", "gather", "scatter", "reduce")},
    **{"sendrecv": "send_recv", "send": "send", "recv": "recv", "coalesced": "coalesced"},
}
BETWEEN_PEERS = ("send", "recv", "send_recv")
ROOTED = ("broadcast", "reduce", "gather", "scatter")
_ITEM_BYTES = {"bool": 1, "byte": 1, "char": 1, "short": 2, "half": 2, "int": 4, "float": 4}
_ITEM_BYTES |= {"long": 8, "double": 8}


class CollectiveKind(NamedTuple):
    name: str
    group: str | None
    device: str | None  # a group has a backend, and a series of numbers, for each type of device
    bytes: int | None

    @property
    def series(self) -> tuple[str | None, str | None]:
        """What numbers its calls."""
        return self.group, self.device

    @property
    def is_between_peers(self) -> bool:
        return self.name in BETWEEN_PEERS


@dataclass
class Calls(Columns):
    """In the order of calling. The times are those of the work, where the trace has it."""

    kind: Int32s
    seq: Int64s  # torch's own number within the group; 0 where the trace lacks it
    start_ns: Int64s
    end_ns: Int64s
    is_timed: Flags  # its work is in the trace, and ended
    is_stuck: Flags  # its work began, and never ended
    on_device: Flags
    # Of the call, or of the work if the call is not in the trace.
    thread: Int32s
    site: Int32s
    span: Int32s  # its row, in the excerpt that had it


@dataclass
class Exchanges(Columns):
    """Those whose work was seen to end. On the host, that starts when the thread blocks."""

    kind: Int32s
    start_ns: Int64s
    end_ns: Int64s
    # The host's call does a part of the work too. For a device's, this has no length.
    called_ns: Int64s
    returned_ns: Int64s
    on_device: Flags
    thread: Int32s
    site: Int32s

    @property
    def times(self) -> Intervals:
        start, end = (
            np.append(self.called_ns, self.start_ns),
            np.append(self.returned_ns, self.end_ns),
        )
        return Intervals.merged(start[end > start], end[end > start])

    def moved(self, ns: int) -> Self:
        names = ("start_ns", "end_ns", "called_ns", "returned_ns")
        return self.read_only(**{name: getattr(self, name) + ns for name in names})


@dataclass
class Log:
    process: Process
    kinds: list[CollectiveKind]
    calls: Calls
    talks_to_peers: bool  # by sends and receives, which can disturb gloo's numbers
    exchange_kinds: list[CollectiveKind]
    exchanges: Exchanges

    @property
    def communicates(self) -> bool:
        return bool(len(self.calls) or len(self.exchanges))

    def blocked(self, thread: int) -> Intervals:
        """When it was making a send or a receive, or waiting for one to end."""
        return self._blocked.get(thread, NO_INTERVALS)

    @cached_property
    def _blocked(self) -> dict[int, Intervals]:
        every = self.exchanges.take(~self.exchanges.on_device)
        return {thread: every.take(rows).times for thread, rows in rows_by(every.thread).items()}

    @property
    def is_rooted(self) -> Column:
        """For each call, whether a rank can leave it before every other has come."""
        return np.array([kind.name in ROOTED for kind in self.kinds], bool)[self.calls.kind]


class _Part(Enum):
    CALL = auto()  # c10d::allreduce_, or nccl:all_reduce, on the calling thread
    DETAILS = auto()  # record_param_comms, inside the call
    HOST_WORK = auto()  # gloo:all_reduce, on a thread of the backend's
    DEVICE_WORK = auto()


class _Meaning(NamedTuple):
    part: _Part
    kind: CollectiveKind
    seq: int | None  # None where the span's link holds it
    is_custom: bool = False


@dataclass
class _Call:
    kind: CollectiveKind
    seq: int
    span: "CollectiveSpan"
    start_ns: int
    end_ns: int
    returned_ns: int
    has_work: bool = False
    is_finished: bool = True
    on_device: bool = False
    is_custom: bool = False

    @property
    def is_exchange(self) -> bool:
        return self.is_custom or self.kind.is_between_peers

    def learn(self, kind: CollectiveKind, seq: int) -> None:
        if self.kind.name == "coalesced" and kind.is_between_peers:
            self.kind = self.kind._replace(name=kind.name)
        if None in self.kind:
            mine = zip(self.kind, kind, strict=True)
            self.kind = CollectiveKind._make(new if old is None else old for old, new in mine)
        self.seq = self.seq or seq

    def add_work(self, start_ns: int, end_ns: int, is_finished: bool) -> None:
        if self.has_work:
            start_ns, end_ns = min(start_ns, self.start_ns), max(end_ns, self.end_ns)
        self.start_ns, self.end_ns, self.has_work = start_ns, end_ns, True
        self.is_finished &= is_finished


class CollectiveSpan(NamedTuple):
    """A span that is a part of a collective. These sort in the order in which they were issued."""

    issued_ns: int  # for a kernel, when it was launched
    is_launched: bool
    row: int
    thread: int  # that issued it
    start_ns: int  # for the range of a send or receive, when its thread blocked
    end_ns: int
    label: int
    link: int
    is_finished: bool
    site: int


def collective_spans(structure: Structure, is_own: Column | bool = True) -> list[CollectiveSpan]:
    if not structure.events.labels.have(Trait.COLLECTIVE_PART).any():
        return []
    spans, flows = structure.spans, structure.events.flows
    # Each excerpt that the range of a send or receive reaches into knows a part of it.
    is_transfer = structure.with_trait(Trait.PEER_TRANSFER)
    is_chosen = structure.with_trait(Trait.COLLECTIVE_PART) & ~structure.is_compiling
    is_chosen &= is_own | is_transfer
    rows = np.flatnonzero(is_chosen)
    chosen = spans.take(rows)
    launches = flows.take(
        (flows.kind == FLOW_KINDS.index(FlowKind.LAUNCH)) & is_chosen[flows.target]
    )
    issued_ns, thread, is_launched = (
        chosen.start_ns.copy(),
        chosen.thread,
        np.zeros(len(rows), bool),
    )
    work = np.searchsorted(rows, launches.target)
    issued_ns[work] = np.maximum(launches.queued_ns, spans.start_ns[launches.source])
    thread[work], is_launched[work] = spans.thread[launches.source], True
    # DDP calls from within the backward pass: its line is that of `backward()`.
    has_line = structure.by_site("own", chosen.stack) != 0
    site = (
        chosen.stack
        if has_line.all()
        else np.where(has_line, chosen.stack, structure.charged_stack[rows])
    )
    if (transfers := is_transfer[rows]).any():
        chosen.start_ns[transfers] = blocked_since(structure, rows[transfers])
    columns = [issued_ns, is_launched, rows, thread, chosen.start_ns, spans.end_ns(rows)]
    columns += [chosen.label, chosen.link, ~chosen.has(SpanFlag.UNFINISHED), site]
    return list(map(CollectiveSpan, *(column.tolist() for column in columns)))


def log_of(events: Events, process: Process, spans: list[CollectiveSpan]) -> Log:
    """From all of a process's collective spans."""
    labels = {span.label for span in spans}
    meanings = {label: _meaning(events.labels[label], events.is_imported) for label in labels}
    spans = sorted(_each_once(events, spans))
    found = _joined((span, meaning) for span in spans if (meaning := meanings[span.label]))
    exchanges = [call for call in found if call.is_exchange and call.has_work and call.is_finished]
    return Log(
        process,
        *_calls(process, [call for call in found if not call.is_exchange]),
        any(call.kind.is_between_peers for call in found),
        *_exchanges(exchanges),
    )


def _each_once(events: Events, spans: list[CollectiveSpan]) -> list[CollectiveSpan]:
    """Of what several excerpts said of a send or a receive, the latest start holds."""
    is_transfer = events.labels.have(Trait.PEER_TRANSFER).tolist()
    transfers: dict[object, CollectiveSpan] = {}
    for span in spans:
        if is_transfer[span.label]:
            key = span.thread, span.issued_ns, span.end_ns, span.label
            first = transfers.setdefault(key, span)
            transfers[key] = first._replace(start_ns=max(first.start_ns, span.start_ns))
    return [*(span for span in spans if not is_transfer[span.label]), *transfers.values()]


def _exchanges(kept: list[_Call]) -> tuple[list[CollectiveKind], Exchanges]:
    kinds: Pool[CollectiveKind] = Pool()
    start_ns = np.array([call.start_ns for call in kept], np.int64)
    on_device = np.array([call.on_device for call in kept], bool)
    called_ns, returned_ns = (
        np.where(on_device, start_ns, np.minimum(np.array(times, np.int64), start_ns))
        for times in ([call.span.start_ns for call in kept], [call.returned_ns for call in kept])
    )
    exchanges = Exchanges.of(
        kind=[kinds.add(call.kind) for call in kept],
        start_ns=start_ns,
        end_ns=[call.end_ns for call in kept],
        called_ns=called_ns,
        returned_ns=returned_ns,
        on_device=on_device,
        thread=[call.span.thread for call in kept],
        site=[call.span.site for call in kept],
    )
    return list(kinds), exchanges


def _calls(process: Process, kept: list[_Call]) -> tuple[list[CollectiveKind], Calls]:
    _, last_ns = life_of(process)  # a pause cuts work short too, and that is no hang
    kinds: dict[CollectiveKind, int] = {}
    calls = Calls.of(
        kind=[kinds.setdefault(call.kind, len(kinds)) for call in kept],
        seq=[call.seq for call in kept],
        start_ns=[call.start_ns for call in kept],
        end_ns=[call.end_ns for call in kept],
        is_timed=[call.has_work and call.is_finished for call in kept],
        is_stuck=[not call.is_finished and call.end_ns >= last_ns for call in kept],
        on_device=[call.on_device for call in kept],
        thread=[call.span.thread for call in kept],
        site=[call.span.site for call in kept],
        span=[call.span.row for call in kept],
    )
    # A barrier's tensor only says which device it is for.
    named = [kind._replace(bytes=None) if "barrier" in kind.name else kind for kind in kinds]
    return named, calls


def _joined(spans: Iterable[tuple[CollectiveSpan, _Meaning]]) -> list[_Call]:
    calls: list[_Call] = []
    latest: dict[int, _Call] = {}  # of each thread
    numbered: dict[tuple[str | None, str | None, int], _Call] = {}
    queues: defaultdict[object, deque[_Call]] = defaultdict(deque)  # by name and group
    for span, (part, kind, stated_seq, is_custom) in spans:
        issued, thread, start, end = span.issued_ns, span.thread, span.start_ns, span.end_ns
        seq = span.link if stated_seq is None else stated_seq
        call = latest.get(thread)
        # On a coarse clock, the next call can begin just as the last returns.
        if call and issued + (part is _Part.CALL and end > start) > call.returned_ns:
            call = None
        if part is _Part.HOST_WORK and not call:
            # A backend takes the calls in turn, so unnumbered work is that of the oldest.
            call = numbered.get((kind.group, kind.device, seq)) if seq else None
            while not seq and queues[kind.name, kind.group] and (not call or call.has_work):
                call = queues[kind.name, kind.group].popleft()
            call = None if call and call.has_work and not seq else call
        if call:
            call.learn(kind, seq)
        elif part is _Part.DETAILS:
            continue
        else:
            # NCCL holds back a batch of sends and receives, and then launches them as one.
            held = latest.get(thread)
            if kind.name == "coalesced" and held and held.is_exchange and not held.has_work:
                kind = kind._replace(name="send_recv")
            calls.append(call := _Call(kind, seq, span, start, end, end, is_custom=is_custom))
            if seq:
                numbered[kind.group, kind.device, seq] = call
            if part is _Part.CALL:
                latest[thread] = call
                if not seq:
                    queues[kind.name, kind.group].append(call)
        # A monitored barrier is the one call that does its work itself.
        if part in (_Part.HOST_WORK, _Part.DEVICE_WORK) or kind.name == "monitored_barrier":
            call.add_work(start, end, span.is_finished)
            call.on_device = part is _Part.DEVICE_WORK
    return calls


def _meaning(label: Label, is_imported: bool) -> _Meaning | None:
    if label.traits & Trait.CUSTOM_COLLECTIVE:
        kind = CollectiveKind(function_of(label.name), None, None, None)
        return _Meaning(_Part.DEVICE_WORK, kind, 0, is_custom=True)
    if label.traits & Trait.COLLECTIVE_KERNEL:
        part = _Part.DEVICE_WORK
    elif label.kind not in (Kind.OPERATOR, Kind.USER):
        return None
    elif label.traits & Trait.COLLECTIVE_CALL:
        part = _Part.CALL
    elif label.traits & Trait.COLLECTIVE_ON_HOST:
        part = _Part.HOST_WORK
    elif label.traits & Trait.COLLECTIVE_DETAILS:
        part = _Part.DETAILS
    else:
        return None
    args = parsed(label.args, dict)
    name = collective_named(str(args.get("Collective name", label.name)))
    if name == "coalesced" and collective_named(label.name) == "send_recv":
        name = "send_recv"
    if name is None and part not in (_Part.DEVICE_WORK, _Part.DETAILS):
        return None
    group = args.get("group", args.get("Process Group Name"))
    device = args.get("device") if "group" in args else None
    kind = CollectiveKind(
        name or "collective",
        group if isinstance(group, str) else None,
        device if isinstance(device, str) else None,
        _bytes(label, args),
    )
    is_in_link = "group" in args and not is_imported
    return _Meaning(part, kind, None if is_in_link else count_in(args.get("Seq"), 2**32) or 0)


def collective_named(text: str) -> str | None:
    squashed = text.replace("_", "").lower()
    return next((name for key, name in _NAMES.items() if key in squashed), None)


def _bytes(label: Label, args: dict[str, Any]) -> int | None:
    if "group" in args:
        return count_in(args.get("bytes"))
    if (count := count_in(args.get("In msg nelems"))) is not None:
        sizes, dtype = [count], args.get("dtype")
    elif label.kind == Kind.USER and label.shapes and label.dtypes:
        sizes, dtype = parsed(label.shapes, list)[0], parsed(label.dtypes, list)[0]
    else:
        return None
    dtype = str(dtype).lower()
    bits = re.search(r"\d{1,3}", dtype)
    item = int(bits[0]) // 8 if bits else _ITEM_BYTES.get(dtype)
    is_tensor = item and all(type(size) is int for size in sizes)
    return count_in(math.prod(sizes) * item) if item and is_tensor else None


def parsed(text: str | None, kind: type) -> Any:
    try:
        value = orjson.loads(text or "null")
    except orjson.JSONDecodeError:
        value = None
    return value if isinstance(value, kind) and value else {} if kind is dict else [[]]


def count_in(value: object, limit: int = 2**62) -> int | None:
    return value if type(value) is int and NONE < value < limit else None
