"""One or more files of Chrome trace events, on one clock."""

import itertools
import os
import pickle
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tapeline.errors import TraceError
from tapeline.events import (
    NONE,
    AllocationOutcomes,
    Allocations,
    Column,
    CoreReadings,
    Events,
    Flows,
    Health,
    Points,
    Samples,
    Spans,
    nesting,
)
from tapeline.events.detail import add_timed_gaps
from tapeline.readers.chrome import limits
from tapeline.readers.chrome.file import WALL_CLOCK_NS, File, as_dict, name_of, read
from tapeline.readers.chrome.losses import MESSAGES
from tapeline.readers.chrome.points import points_of
from tapeline.readers.chrome.records import MemoryRows, Rows
from tapeline.readers.chrome.stacks import origin_of
from tapeline.readers.chrome.stored import Numbering, Store, StoreCursor, StoredBlocks, narrowed
from tapeline.readers.chrome.storing import store_of
from tapeline.readers.chrome.tracks import Tracks
from tapeline.readers.each import EachFile, here, weight_of
from tapeline.schema.health import HealthCode
from tapeline.schema.layout import Origin
from tapeline.scratch import Scratch
from tapeline.writing import explaining_lack_of_room

MOST_BYTES_HELD = 64 << 20  # of text. The events of more are kept in the temporary folder
_Timed = TypeVar("_Timed", Rows, MemoryRows)


class ChromeTrace(Events):
    """With `folder`, files that prove to be something else are passed over."""

    def __init__(
        self, paths: Sequence[Path], folder: Path | None = None, each: EachFile = here
    ) -> None:
        super().__init__()
        with explaining_lack_of_room():
            is_large = sum(map(weight_of, paths)) > MOST_BYTES_HELD
            self._scratch = Scratch(".import") if is_large else None
        room, files = self._scratch.path if self._scratch else None, []
        found = {
            path: _Parked(one, room) if isinstance(one, File) else one
            for path, one in each(read, paths, room)
        }
        for path in paths:
            if isinstance(one := found.pop(path), _Parked):
                files.append(one)
            elif folder and isinstance(one, limits.NotATrace):
                message = f"{name_of(path)} {str(one).partition('. ')[0]}."
                self.health.append(Health(None, HealthCode.NOT_A_TRACE, 1, message))
            else:
                raise TraceError(f"{path} {one}")
        if not files:
            raise TraceError(f"{folder} holds no trace. {self.health[0].message}")
        self.origin_ns = zero_ns = min(file.zero_ns for file in files)
        if max(file.end_ns for file in files) - zero_ns >= 2**63 - 1:
            raise TraceError(f"The times in {folder or paths[0]} lie over 292 years apart.")

        self._stores: list[Store] = []
        self._store_of: list[Store] = []  # by process
        self._counts: Counter[int] = Counter()  # of each thread's spans
        moments = []
        for parked in sorted(files, key=lambda one: one.order):
            try:
                moments.append(self._add(file := parked.taken(), zero_ns))
            except limits.Refusal as refusal:
                raise TraceError(f"{file.path} {refusal}") from None
        self.health += [Health(None, *row) for row in self.sources.problems()]
        self.points = Points.drained([points for points, _, _ in moments])
        self.samples = Samples.drained([samples for _, samples, _ in moments])
        self.core_readings = CoreReadings.drained([readings for _, _, readings in moments])
        counts = [self._counts[thread] for thread in range(len(self.threads))]
        self._numbering = Numbering(self, np.array(counts, np.int64))
        add_timed_gaps(self)

    def _add(self, file: File, zero_ns: int) -> tuple[Points, Samples, CoreReadings]:
        records, extras, shift_ns = file.records, file.extras, file.base_ns - zero_ns

        def shifted(rows: _Timed) -> _Timed:
            return replace(rows, time_ns=rows.time_ns - file.first_ns + (file.first_ns + shift_ns))

        extras.drop_rows()
        extras.add_frames(self)
        records.rows.change(shifted)
        records.memory.change(shifted)
        last_ns = file.last_ns + shift_ns
        tracks = Tracks(self, records, name_of(file.path))
        store, counts = store_of(self, records, tracks, extras, shift_ns, last_ns)
        self._stores.append(store)
        self._store_of += [store] * len(tracks.processes)
        self._counts += counts
        points = points_of(self, records, tracks)
        records.rows.clear()
        records.memory.clear()
        if len(unshown := extras.points(self, tracks, shift_ns)):
            points = Points.drained([points, unshown])
            points = points.take(np.lexsort((points.time_ns, _owners(self)[points.thread])))
        samples = extras.samples(self, tracks, shift_ns)
        samples = samples.take(np.lexsort((samples.time_ns, _owners(self)[samples.thread])))
        readings = extras.core_readings(tracks, shift_ns)
        for path, text in _sources(records.header):
            self.sources.add(path, text)
        for process in tracks.processes:
            process.start_ns, process.end_ns = file.first_ns + shift_ns, last_ns
        if len(tracks.processes) > 1:
            self._set_extents(store, points, samples)
        extras.describe(self, tracks, shift_ns)
        self.is_imported |= not records.is_streamed
        for process in tracks.processes:
            process.epoch_ns = zero_ns if WALL_CLOCK_NS < zero_ns < 2**63 else None
        main = tracks.processes[0].process
        losses = sorted((+records.losses).items())
        self.health += [Health(main, code, count, MESSAGES[code]) for code, count in losses]
        return points, samples, readings

    def _set_extents(self, store: Store, *moments: Points | Samples) -> None:
        """Of the processes that have any event."""
        times: dict[int, list[int]] = defaultdict(list)
        for process, extent in itertools.chain.from_iterable(one.items() for one in store.extents):
            times[process] += extent.start_ns, extent.end_ns
        for some in moments:
            for process, rows in nesting.rows_by(_owners(self)[some.thread]).items():
                times[process] += int(some.time_ns[rows].min()), int(some.time_ns[rows].max())
        for process, found in times.items():
            self.processes[process].start_ns, self.processes[process].end_ns = (
                min(found),
                max(found),
            )

    def cursor(self, process: int) -> StoreCursor:
        samples = self.samples.take(self._samples_of[process])
        return StoreCursor(
            self._store_of[process], self._numbering, process, samples, self._other_flows
        )

    @cached_property
    def _samples_of(self) -> dict[int, Column]:
        return nesting.rows_by(self._numbering.process_of[self.samples.thread])

    @cached_property
    def _other_flows(self) -> Flows:
        return Flows.drained([self._numbering.flows(one, one.other_flows) for one in self._stores])

    @cached_property
    def spans(self) -> Spans:
        parts = []
        for store in self._stores:
            spans = store.spans.pile.read()
            rows = self._numbering.rows_of(spans)
            found = narrowed(Spans, spans, parent=nesting.at(rows, spans.above, NONE))
            parts.append(found.take(np.argsort(rows)))
        return Spans.drained(parts)

    @cached_property
    def flows(self) -> Flows:
        followed = [self._numbering.flows(one, one.flows.pile.read()) for one in self._stores]
        return Flows.joined([*followed, self._other_flows])

    @cached_property
    def _blocks(self) -> StoredBlocks:
        parts = [store.blocks.pile.read().in_order() for store in self._stores]
        for store, blocks in zip(self._stores, parts, strict=True):
            within = store.spans.pile.take(blocks.span[blocks.span != NONE])
            blocks.span[blocks.span != NONE] = self._numbering.rows_of(within)
        return StoredBlocks.drained(parts)

    @cached_property
    def allocations(self) -> Allocations:
        return self._blocks.allocations(self._blocks.span)

    @cached_property
    def outcomes(self) -> AllocationOutcomes:
        return AllocationOutcomes.of(len(self._blocks), free_ns=self._blocks.free_ns)


class _Parked:
    """A file that waits until all have been read: in the folder `room`, if there is one."""

    def __init__(self, file: File, room: str | None) -> None:
        self.order, self.zero_ns, self.end_ns = (
            file.order(),
            file.zero_ns,
            file.base_ns + file.last_ns,
        )
        file.records.folder, self._path = room, room and os.path.join(room, uuid.uuid4().hex)
        self._files = [] if self._path else [file]
        if self._path:
            with explaining_lack_of_room(), open(self._path, "wb") as parked:
                pickle.dump(file, parked)

    def taken(self) -> File:
        if not self._path:
            return self._files.pop()
        with explaining_lack_of_room(), open(self._path, "rb") as parked:
            file: File = pickle.load(parked)
        os.remove(self._path)
        return file


def _owners(events: Events) -> Column:
    """The process of each thread."""
    return np.array([one.process for one in events.threads], np.int32)


def _sources(header: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """VizTracer keeps each file's text, and its number of lines."""
    for file, entry in as_dict(as_dict(header.get("file_info")).get("files")).items():
        text = entry[0] if isinstance(entry, list) and entry else None
        if isinstance(text, str) and origin_of(file) == Origin.USER:
            yield file, text
