"""What both timeline formats draw: tracks, spans with their details, flows, marks and counters."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tapeline import progress
from tapeline.events import NONE, Column, Events, Flows, Label, Process, SpanFlag, Thread, nesting
from tapeline.events.kinds import FLOW_KINDS, FlowKind, Kind
from tapeline.model.selected import Selected
from tapeline.model.sites import Site
from tapeline.model.whole import Whole

BATCH = 1 << 16
_ESCAPE = re.compile(rb'\\(?:(\\(?="))|.)')


class ExportWarning(UserWarning):
    """The format cannot hold something that the trace has."""


class Json(str):
    """Text that is JSON already."""


class Track(NamedTuple):
    pid: int
    tid: int
    name: str | None


class Timeline:
    """The chosen part of a trace, on tracks with distinct ids."""

    def __init__(self, whole: Whole, selected: Selected) -> None:
        self.events, self.spans = whole.events, whole.events.spans
        self.step = whole.step_number
        # A part of a run has its steps found afresh when it is loaded.
        loops = whole.run.loops if selected.is_everything else []
        # A file can state only one loop for each process.
        counts = Counter(loop.process for loop in loops)
        self.loops = {loop.process: loop for loop in loops if counts[loop.process] == 1}
        self.is_async = self.spans.has(SpanFlag.OVERLAPS)
        self._whole, self._is_kept = whole, selected.spans
        self._total, self._done = int(np.count_nonzero(self._is_kept)), 0

        points = self.events.points
        is_drawn = self.events.labels.are(Kind.MARK, Kind.COUNTER)
        is_kept = is_drawn[points.label] & selected.moments(points.thread, points.time_ns)
        self._points = points.take(is_kept)
        selected.require(self._total or len(self._points), "events")

        self.pids = _distinct_ids([process.pid for process in self.events.processes])
        used = {t for t, rows in nesting.runs(self.spans.thread) if self._is_kept[rows].any()}
        used.update(np.unique(self._points.thread).tolist())
        self.tracks = {thread: track for thread, track in self._all_tracks() if thread in used}

    def _all_tracks(self) -> Iterator[tuple[int, Track]]:
        threads, by_process = self.events.threads, defaultdict(list)
        # Where a stream and a host thread have the same number, the host thread keeps it.
        for index in sorted(range(len(threads)), key=lambda i: threads[i].device is not None):
            by_process[threads[index].process].append(index)
        for process, members in by_process.items():
            pid = self.pids[process]
            tids = _distinct_ids([threads[index].tid for index in members], reserved=pid)
            for index, tid in zip(members, tids, strict=True):
                yield index, Track(pid, tid, thread_title(threads[index]))

    def threads(self) -> Iterator[tuple[int, Column, Column]]:
        """Each thread with the rows of its kept spans: those that nest, and those that overlap."""
        for thread, run in nesting.runs(self.spans.thread):
            rows = np.flatnonzero(self._is_kept[run]) + run.start
            if len(rows):
                yield thread, rows[~self.is_async[rows]], rows[self.is_async[rows]]

    def batches(self, rows: Column) -> Iterator[Column]:
        for first in range(0, len(rows), BATCH):
            progress.announce("exporting the spans", self._done / self._total)
            batch = rows[first : first + BATCH]
            self._done += len(batch)
            yield batch

    def looks(self, rows: Column) -> Column:
        """A number that spans share if they have one label and the same details but for step.

        A loop repeats a few thousand looks, so a writer encodes each once.
        """
        structure, spans = self._whole.structure, self.spans
        look = spans.label[rows].astype(np.int64) * len(self.events.frames)
        look += structure.charged_stack[rows]
        is_unfinished = spans.flags[rows] & np.uint8(SpanFlag.UNFINISHED) != 0
        return look * 4 + structure.bears_flops[rows] * 2 + is_unfinished

    def describe(self, look: int, thread: int) -> tuple[Label, dict[str, str | int]]:
        """The label, and the details that are known."""
        events, structure = self.events, self._whole.structure
        index, stack = divmod(look >> 2, len(events.frames))
        label, site = events.labels[index], structure.glossary.sites[stack]
        flops = structure.glossary.label_flops[index] if look & 2 else None
        return label, details_of(events, label, site, events.threads[thread], flops, not look & 1)

    def flows(self) -> Flows:
        """Those of which both ends are kept. A launch starts at its call, where there is one."""
        links = dict(self._whole.links)
        launches = self._whole.structure.launches
        if launches.any:
            call = np.full(len(self.spans), NONE, np.int32)
            call[launches.work] = launches.call
            source, target = links[FlowKind.LAUNCH]
            has_call = nesting.at(self._is_kept, call[target])
            links[FlowKind.LAUNCH] = np.where(has_call, call[target], source), target
        flows = Flows.joined(
            [
                Flows.of(len(source), source=source, target=target, kind=FLOW_KINDS.index(kind))
                for kind, (source, target) in links.items()
            ]
        )
        return flows.take(self._is_kept[flows.source] & self._is_kept[flows.target])

    def points(self) -> Iterator[tuple[int, int, Label, float]]:
        """The thread, time, label and value of each mark and counter value."""
        for first in range(0, len(self._points), BATCH):
            batch = self._points.take(slice(first, first + BATCH))
            labels = [self.events.labels[label] for label in batch.label.tolist()]
            columns = batch.thread.tolist(), batch.time_ns.tolist(), labels, batch.value.tolist()
            yield from zip(*columns, strict=True)


def details_of(
    events: Events,
    label: Label,
    site: Site,
    thread: Thread | None,
    flops: int | None,
    is_finished: bool,
) -> dict[str, str | int]:
    """Those that are known of a span."""
    details: dict[str, str | int | None] = {
        "kind": label.kind if label.category else None,
        "shapes": label.shapes and Json(label.shapes),
        "dtypes": label.dtypes and Json(label.dtypes),
        "args": label.args and Json(label.args),
    }
    if site.own:
        frame = events.frames[site.own]
        details.update(file=frame.file, line=frame.line, function=frame.function)
    if site.module:
        module = events.modules[site.module]
        details.update(model=module.model, module=module.path)
    details.update(
        flops=flops,
        device=thread.device if thread else None,
        stream=thread.stream if thread else None,
        node=label.is_autograd_node or None,
        finished=None if is_finished else False,
    )
    return {name: value for name, value in details.items() if value is not None}


def zipped(*columns: Column) -> Iterator[tuple[int, ...]]:
    return zip(*(column.tolist() for column in columns), strict=True)


def category_of(label: Label) -> str:
    return label.category or label.kind


def process_title(process: Process) -> str:
    name = process.name or f"process {process.process}"
    return name if process.rank is None else f"{name} (rank {process.rank})"


def thread_title(thread: Thread) -> str | None:
    if thread.name or thread.device is None:
        return thread.name
    return thread.device if thread.stream is None else f"{thread.device} stream {thread.stream}"


def for_perfetto(json: bytes) -> bytes:
    """The same JSON. Perfetto 52 rejects a whole file if a string in it ends in two backslashes."""
    if b'\\\\"' not in json:
        return json
    return _ESCAPE.sub(lambda found: rb"\u005c" if found[1] else found[0], json)


def fits_perfetto(identifier: int) -> bool:
    """To Perfetto, 0 is the kernel's idle task, and ids have 32 bits."""
    return 0 < identifier < 2**31


def _distinct_ids(real: Sequence[int | None], reserved: int = 0) -> list[int]:
    """Each real id, unless it is missing, taken, or not one that Perfetto can hold."""
    taken = {reserved, *real}
    free = (number for number in itertools.count(1) if number not in taken)
    ids: dict[int, None] = {}
    for number in real:
        ids[number if number and fits_perfetto(number) and number not in ids else next(free)] = None
    return list(ids)
