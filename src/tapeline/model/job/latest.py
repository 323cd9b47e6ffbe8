"""One rank's last collectives, sends and receives, as its host called them.

Only the end of its file is read, and further back where a group's last call is not there.
"""

import functools
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from tapeline.events import Events, Label, Process, SpanFlag, Spans
from tapeline.events.kinds import Kind
from tapeline.events.nesting import EVER, rows_by
from tapeline.events.traits import Trait
from tapeline.model.job.calls import BETWEEN_PEERS, ROOTED, collective_named, count_in, parsed

Series = tuple[str, str | None]  # a group and a type of device, whose calls are numbered together

_DEPTHS = (1 << 15, 1 << 19, 1 << 22, 1 << 25)  # in spans of each thread
_MOST_OF_A_LABEL = 1024


@dataclass(frozen=True)
class Call:
    name: str
    series: Series
    bytes: int | None = None
    dtype: str | None = None
    root: int | None = None  # this and the peer are ranks within the group
    peer: int | None = None  # None for a receive from anyone
    tag: int | None = None
    seq: int = 0
    thread: int | None = None  # None where only its work is left in the tape
    stack: int = 0
    called_ns: int = 0
    ended_ns: int | None = None  # of its work, where the host has done that
    is_open: bool = False  # its work has begun, and not ended

    @property
    def is_rooted(self) -> bool:
        """Whether a rank can leave it before every other has come."""
        return self.name in ROOTED


@dataclass
class _Found:
    collectives: dict[Series, dict[int, Call]] = field(default_factory=dict)  # by number, in order
    transfers: list[Call] = field(default_factory=list)  # in order
    is_all: bool = True  # that the file has since its last pause
    since_ns: int = -EVER


class LatestCalls:
    """Those since the last pause. What came before it says nothing of the present."""

    def __init__(self, events: Events, process: Process) -> None:
        self._events, self._process = events, process
        self._depths = iter(_DEPTHS)
        self._found = self._read(next(self._depths))

    @property
    def collectives(self) -> dict[Series, dict[int, Call]]:
        return self._found.collectives

    @property
    def transfers(self) -> list[Call]:
        return self._found.transfers

    @property
    def is_whole(self) -> bool:
        """Whether these reach back to the start of the recording, with no gap."""
        return self._found.since_ns == -EVER and not self._process.gaps

    @property
    def since_ns(self) -> int:
        """No call is missing that ended after this."""
        return max(self._found.since_ns, resumed_at(self._process), self._process.start_ns)

    def of(self, series: Series) -> dict[int, Call]:
        while series not in self.collectives and not self._found.is_all:
            if not (depth := next(self._depths, None)):
                break
            self._found = self._read(depth)
        return self.collectives.get(series, {})

    def _read(self, depth: int) -> _Found:
        traits = Trait.COLLECTIVE_CALL | Trait.COLLECTIVE_ON_HOST
        spans, since_ns = self._events.latest_with(traits, self._process.process, depth)
        resumed_ns = resumed_at(self._process)
        is_recent = spans.has(SpanFlag.UNFINISHED) | (spans.end_ns(slice(None)) >= since_ns)
        spans, cut_ns = _latest_of_each_label(
            spans.take(is_recent & (spans.start_ns >= resumed_ns))
        )
        found = _Found(defaultdict(dict), [], since_ns <= resumed_ns, max(since_ns, cut_ns))
        posted_ns: dict[int, int] = {}
        columns = (spans.label, spans.link, spans.thread, spans.stack, spans.start_ns)
        ends = np.where(spans.has(SpanFlag.UNFINISHED), EVER, spans.end_ns(slice(None)))
        for label, seq, thread, stack, start_ns, end_ns in zip(
            *(column.tolist() for column in (*columns, ends)), strict=True
        ):
            kind, is_work = _kind_of(self._events.labels[label])
            if not kind:
                continue
            call = replace(kind, seq=seq, thread=thread, stack=stack, called_ns=start_ns)
            if kind.name in BETWEEN_PEERS and not is_work:
                posted_ns[thread] = start_ns
            elif kind.name in BETWEEN_PEERS:
                # Its range opens once it is posted, and the peer can be done by then.
                call = replace(call, called_ns=posted_ns.pop(thread, start_ns))
                found.transfers.append(_with_work(call, end_ns))
            elif seq:
                _add(found.collectives[kind.series], call, end_ns if is_work else None)
        found.collectives = {
            series: dict(sorted(calls.items())) for series, calls in found.collectives.items()
        }
        return found


def resumed_at(process: Process) -> int:
    """When its last pause ended."""
    ends = (end for _, end in process.gaps if process.start_ns < end < process.end_ns)
    return max(ends, default=-EVER)


def _latest_of_each_label(spans: Spans) -> tuple[Spans, int]:
    """In order of start, and when the last that is left out ended. The unfinished all stay."""
    spans = spans.take(np.argsort(spans.start_ns, kind="stable"))
    is_kept = spans.has(SpanFlag.UNFINISHED)
    for rows in rows_by(spans.label).values():
        is_kept[rows[-_MOST_OF_A_LABEL:]] = True
    return spans.take(is_kept), int(spans.end_ns(~is_kept).max(initial=-EVER))


def _add(calls: dict[int, Call], call: Call, work_end_ns: int | None) -> None:
    if work_end_ns is not None:
        called = calls.get(call.seq) or replace(call, thread=None)
        calls[call.seq] = called if called.is_open else _with_work(called, work_end_ns)
        return
    if calls and call.seq < next(reversed(calls)):  # a new group has the name of an old one
        calls.clear()
    calls[call.seq] = call


def _with_work(call: Call, end_ns: int) -> Call:
    return replace(call, is_open=end_ns == EVER, ended_ns=None if end_ns == EVER else end_ns)


@functools.lru_cache(maxsize=4096)
def _kind_of(label: Label) -> tuple[Call | None, bool]:
    """What its spans have in common, and whether they are the work rather than the call."""
    args, name = parsed(label.args, dict), collective_named(label.name)
    group, device = args.get("group"), args.get("device")
    is_work = bool(label.traits & Trait.COLLECTIVE_ON_HOST)
    if not (name and isinstance(group, str) and (is_work or label.kind == Kind.OPERATOR)):
        return None, False
    series = group, device if isinstance(device, str) else None
    if "barrier" in name:  # whose tensor only says which device it is for
        return Call(name, series), is_work
    dtype = re.search(r'"(\w+)"', label.dtypes or "")
    size, root, peer, tag = (count_in(args.get(key)) for key in ("bytes", "root", "peer", "tag"))
    return Call(name, series, size, dtype[1] if dtype else None, root, peer, tag), is_work
