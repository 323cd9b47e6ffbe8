"""What both timeline formats draw: tracks, spans with their details, flows, marks and counters."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tapeline.events import Column, Events, Label, Process, SpanFlag, Thread, nesting
from tapeline.events.kinds import Kind
from tapeline.model.landmarks import Crowd
from tapeline.model.links import Linker
from tapeline.model.selected import Selected
from tapeline.model.sheets import Listed, Sheet, sheets
from tapeline.model.sites import Site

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

    def __init__(self, selected: Selected) -> None:
        self.events, self._selected = selected.events, selected
        # A part of a run has its steps found afresh when it is loaded.
        loops = selected.run.loops if selected.is_everything else []
        # A file can state only one loop for each process.
        counts = Counter(loop.process for loop in loops)
        self.loops = {loop.process: loop for loop in loops if counts[loop.process] == 1}

        points = self.events.points
        is_drawn = self.events.labels.are(Kind.MARK, Kind.COUNTER)
        is_kept = is_drawn[points.label] & selected.moments(points.thread, points.time_ns)
        self._points = points.take(is_kept)
        self._with_points = set(np.unique(self._points.thread).tolist())

        self.pids = _distinct_ids([process.pid for process in self.events.processes])
        self.tracks = dict(self._all_tracks())
        self._unused = dict(self.tracks)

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

    def sheets(self, activity: str = "exporting the spans") -> Iterator[Sheet]:
        """Each call reads them anew. A launch starts at its call, where there is one."""
        has_spans, selected = False, self._selected
        for sheet in sheets(selected, activity, linker=Linker(selected, from_calls=True)):
            has_spans |= bool(sheet.spans.is_chosen.any())
            yield sheet
            del sheet  # before the next is read
        selected.require(has_spans or len(self._points), "events")

    def has_events(self, thread: int) -> bool:
        """If everything is selected."""
        skeleton = self._selected.run.skeleton(self.events.threads[thread].process)
        return thread in self._with_points or bool(skeleton.landmarks.extents(Crowd.ANY, thread))

    def new_tracks(self, sheet: Sheet) -> list[tuple[int, Track]]:
        """Those that are needed from this sheet on."""
        used = self._with_points.union(
            np.unique(sheet.spans.thread[sheet.spans.is_chosen]).tolist()
        )
        new = [thread for thread in self._unused if thread in used]
        return [(thread, self._unused.pop(thread)) for thread in new]

    def looks(self, spans: Listed) -> Column:
        """A number that spans share if they have one label and the same details but for step.

        A loop repeats a few thousand looks, so a writer encodes each once.
        """
        look = spans.label.astype(np.int64) * len(self.events.frames) + spans.site
        return look * 4 + spans.bears_flops * 2 + spans.has(SpanFlag.UNFINISHED)

    def describe(self, look: int, thread: int) -> tuple[Label, dict[str, str | int]]:
        """The label, and the details that are known."""
        events, glossary = self.events, self._selected.run.glossary
        index, stack = divmod(look >> 2, len(events.frames))
        label, site = events.labels[index], glossary.sites[stack]
        flops = glossary.label_flops[index] if look & 2 else None
        return label, details_of(events, label, site, events.threads[thread], flops, not look & 1)

    def points(self) -> Iterator[tuple[int, int, Label, float]]:
        """The thread, time, label and value of each mark and counter value."""
        for first in range(0, len(self._points), BATCH):
            batch = self._points.take(slice(first, first + BATCH))
            labels = [self.events.labels[label] for label in batch.label.tolist()]
            columns = batch.thread.tolist(), batch.time_ns.tolist(), labels, batch.value.tolist()
            yield from zip(*columns, strict=True)


def by_thread(spans: Listed, is_wanted: Column) -> Iterator[tuple[int, Column]]:
    """The rows of each thread's chosen spans among the wanted, in order of start."""
    wanted = np.flatnonzero(spans.is_chosen & is_wanted)
    for thread, found in nesting.rows_by(spans.thread[wanted]).items():
        rows = wanted[found]
        yield thread, rows[np.argsort(spans.start_ns[rows], kind="stable")]


def batches(sheet: Sheet) -> Iterator[tuple[int, bool, Listed]]:
    """The spans to draw, a thread's at a time: those that nest, and then those that overlap."""
    overlaps = sheet.spans.has(SpanFlag.OVERLAPS)
    for thread, rows in by_thread(sheet.spans, sheet.is_new):
        for is_overlapping in (False, True):
            some = rows[overlaps[rows] == is_overlapping]
            for first in range(0, len(some), BATCH):
                yield thread, is_overlapping, sheet.spans.take(some[first : first + BATCH])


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
