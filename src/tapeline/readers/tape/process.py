"""One process's file: what it says of the process and its threads, and its smaller events."""

import copy
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np

from tapeline.errors import TraceError
from tapeline.events import (
    NONE,
    Column,
    CoreReadings,
    Events,
    Frame,
    Health,
    LineCounts,
    Points,
    Process,
    Samples,
    Spans,
    Thread,
)
from tapeline.events.history import History, StepEdges
from tapeline.events.identity import stated_groups
from tapeline.events.nesting import EVER, Intervals
from tapeline.readers.tape import spans as tape_spans
from tapeline.readers.tape.chunks import LATEST_CHUNKS
from tapeline.readers.tape.clock import Clock
from tapeline.readers.tape.columns import core_readings_from, samples_from
from tapeline.readers.tape.costs import event_costs
from tapeline.readers.tape.coverage import Coverage
from tapeline.readers.tape.device import DeviceWork
from tapeline.readers.tape.file import (
    TapeFile,
    first_ticks,
    last_ticks,
)
from tapeline.readers.tape.health import health_of, state_of
from tapeline.readers.tape.history import HistoryIndex
from tapeline.readers.tape.lifetimes import LateFrees
from tapeline.readers.tape.notes import Definitions
from tapeline.readers.tape.partial_file import PartialFile
from tapeline.readers.tape.settings import loaders_of, thread_count_of
from tapeline.readers.tape.slow_steps import add_slow_steps
from tapeline.schema.health import HealthCode
from tapeline.schema.layout import (
    ChunkKind,
    FileState,
)


class ProcessReader:
    """Reads one process's file, into the pools that all of them share."""

    def __init__(
        self, events: Events, file: TapeFile, number: int, start_ns: int, only_latest: bool = False
    ) -> None:
        """`only_latest` leaves out what a ring has kept from before its horizon."""
        self.events, self.file, self.number = events, file, number
        self._index = index = None if only_latest else HistoryIndex.of(file)
        notes = itertools.chain(index.notes() if index else (), file.notes)
        self.definitions = definitions = Definitions(events, notes, bool(file.horizon))
        self.path, file.notes = file.path, ()  # a spent generator cannot go to a worker
        file.kept_from = max(file.kept_from, definitions.void_until)
        anchors = [file.calibration, *definitions.anchors, *([file.end] if file.end.tick else [])]
        try:
            self.clock = Clock(file.start, anchors)
        except TraceError as error:
            raise TraceError(f"Cannot read {file.path}: {error}.") from None
        self.clock.offset_ns = min(start_ns, 1 << 60)
        self._last_tick = max(*(a.tick for a in (file.start, *anchors)), *self._latest_ticks(), 0)
        # A loader's worker has no steps, though its transforms may be modules.
        if definitions.process.get("worker") or file.kept_from > file.horizon:
            self._index = index = None
        elif index:
            index.forget_before(definitions.void_until)
        self._slow_steps = add_slow_steps(file, index.kept) if index and index.kept else []
        self.coverage = Coverage(file, definitions.switches, self._last_tick, self._slow_steps)
        events.processes.append(self._describe(file.start.wall_ns - self.clock.offset_ns))
        events.health += [
            Health(number, *row) for row in health_of(file, definitions, self.coverage, index)
        ]
        # These add to the pools, which must be whole before anything is derived from them.
        self._tenures = {lane: self._threads_of(lane) for lane in self._lanes_with_events()}
        self.lanes = list(self._tenures)
        self._sampled_threads = {tid: self._thread(tid) for tid in self._sampled_tids()}
        self.device = DeviceWork(events, events.processes[-1], file, definitions, self.clock, index)
        self.line_counts = list(self._read_line_counts())
        self.late_frees: LateFrees | None = None  # found once, for all cursors
        self._counts = Points.of()

    def less(self, events: Events, skipped: Intervals, counts: Points) -> Self:
        """For `events`, which lack the skipped times, and have these counts of steps too."""
        part = copy.copy(self)
        part.events, part.late_frees = events, None
        part.file = PartialFile(self.file, self.clock, skipped)
        part.device = self.device.less(events, part.file, skipped)
        part._counts = counts
        return part

    def _describe(self, epoch_ns: int) -> Process:
        def fact(name: str, kind: type) -> Any:
            value: Any = self.definitions.process.get(name)
            if isinstance(value, str):
                value = value.encode(errors="backslashreplace").decode()
            return (
                value
                if type(value) is kind and (kind is not int or value in range(2**31))
                else None
            )

        file = self.file
        lacks_operators = any(
            code == HealthCode.NO_OPERATORS for code, _ in self.definitions.health
        )
        costs = event_costs(file, self.clock.ns_per_tick, self.definitions.process)
        job_age_ns = file.start.monotonic_ns - file.job_start_ns
        knows_age = file.dropped_files and file.job_start_ns and 0 < job_age_ns < 2**60
        ready_after_ns = max(0, fact("ready_after_ns", int) or 0)
        is_attached = bool(fact("attached", bool))
        return Process(
            self.number,
            pid=fact("pid", int),
            main_tid=fact("main_thread", int),
            rank=fact("rank", int),
            parent_pid=fact("parent", int),
            rank_from=fact("rank_from", str),
            world_size=fact("world_size", int),
            groups=stated_groups(self.definitions.process),
            host=fact("host", str),
            name=fact("name", str),
            source=file.path.name.encode(errors="backslashreplace").decode(),
            epoch_ns=epoch_ns,
            complete=file.state in (FileState.EXITED, FileState.STOPPED) and not file.is_cut_short,
            start_ns=self.clock.ns_at(self.coverage.first_tick),
            end_ns=self.clock.ns_at(self.coverage.last_tick),
            gaps=self._gaps_of_attached(ready_after_ns) if is_attached else self._gaps(),
            is_attached=is_attached,
            has_dropped_start=bool(file.horizon),
            horizon_ns=self.clock.ns_at(self.coverage.horizon) if file.horizon else 0,
            slow_steps=self._in_ns(self._slow_steps),
            job_age_ns=job_age_ns if knows_age else 0,
            saw_no_step=self.coverage.is_empty and fact("steps_counted", int) == 0,
            state=state_of(file),
            presence=file.presence,
            cores=fact("cores", int),
            is_worker=bool(fact("worker", bool)),
            config=fact("config", dict),
            ready_after_ns=ready_after_ns,
            event_costs_ns={} if lacks_operators else costs,
            operator_tids=frozenset() if lacks_operators else None,
            loaders=loaders_of(self.definitions),
            torch_threads=thread_count_of(self.events, file, self.definitions, self.clock),
        )

    def _gaps(self) -> list[tuple[int, int]]:
        return self._in_ns(self.coverage.gaps)

    def _in_ns(self, ticks: list[tuple[int, int]]) -> list[tuple[int, int]]:
        return [(self.clock.ns_at(a), self.clock.ns_at(b)) for a, b in ticks]

    def _gaps_of_attached(self, ready_after_ns: int) -> list[tuple[int, int]]:
        """It ran before for a time that is not known, on while the hooks were set, and after."""
        gaps, coverage = self._gaps(), self.coverage
        start_ns, end_ns = map(self.clock.ns_at, (coverage.first_tick, coverage.last_tick))
        if all(since >= start_ns for since, _ in gaps):
            ready_ns = min(start_ns + ready_after_ns, end_ns, *(since for since, _ in gaps))
            gaps.insert(0, (start_ns - 1, ready_ns))
        if self.file.state == FileState.STOPPED and gaps[-1][0] < end_ns:
            gaps.append((end_ns, end_ns))
        return gaps

    def _latest_ticks(self) -> Iterator[int]:
        file = self.file
        yield from file.latest.values()
        for slots in file.open_spans.values():
            yield int(slots["ended"].max(initial=0))
        for kind in (
            ChunkKind.SPANS,
            ChunkKind.POINTS,
            ChunkKind.SAMPLES,
            ChunkKind.ALLOCATIONS,
            ChunkKind.FREES,
        ):
            for lane in file.lanes(kind) if not file.end.tick else ():
                yield int(last_ticks(file.records(kind, lane, LATEST_CHUNKS)).max(initial=0))

    def _lanes_with_events(self) -> list[int]:
        kinds = (ChunkKind.OPEN_SPANS, ChunkKind.SPANS, ChunkKind.POINTS)
        return sorted({lane for kind in kinds for lane in self.file.lanes(kind)})

    def _sampled_tids(self) -> list[int]:
        lanes = self.file.lanes(ChunkKind.SAMPLES)
        batches = (batch for lane in lanes for batch in self.file.batches(ChunkKind.SAMPLES, lane))
        return sorted({int(tid) for batch in batches for tid in np.unique(batch["tid"])})

    def _thread(self, tid: int | None) -> int:
        name = None if tid is None else self.definitions.thread_name(tid)
        return self.events.threads.add(Thread(self.number, tid, name))

    def _threads_of(self, lane: int) -> tuple[Column, Column]:
        handovers, tids = self.definitions.holders_of(lane)
        return np.array(handovers, np.int64), np.array([*map(self._thread, tids)], np.int32)

    def threads_at(self, lane: int, ticks: Column) -> Column:
        handovers, threads = self._tenures[lane]
        if not len(handovers):
            return np.full(len(ticks), threads[0])
        return threads.take(np.searchsorted(handovers, ticks, "right"))

    def spans_from(self, records: Column, lane: int) -> tuple[Spans, Column]:
        """With parents as rows among them, and the row of each one's record."""
        # What began after the open spans were read may have a parent that was not seen.
        newest = self.file.latest.get(lane) if self.file.is_live else None
        spans, order = tape_spans.spans_from(records, newest, self.definitions, self.clock)
        spans.thread = self.threads_at(lane, records["start"])[order]
        return spans, order

    def records_between(self, kind: ChunkKind, lane: int, start_ns: int, end_ns: int) -> Column:
        """Those that begin then. Only the chunks that can hold some are read."""
        if (start_ns, end_ns) == (-EVER, EVER):
            return self.file.records(kind, lane)
        to_ns = self.alloc_ns if kind in (ChunkKind.ALLOCATIONS, ChunkKind.FREES) else self.clock.ns
        first, last, _ = self.file.ranges(kind, lane).T
        chunks = np.flatnonzero((to_ns(first) < end_ns) & (to_ns(last) >= start_ns))
        records = self.file.records(kind, lane, chunks.tolist())
        times = to_ns(first_ticks(records))
        return records.compress((times >= start_ns) & (times < end_ns))

    def alloc_ns(self, ticks: Column) -> Column:
        return np.where(ticks <= self.coverage.first_tick, NONE, self.clock.ns(ticks))

    def read_history(self) -> History | None:
        if not (index := self._index):
            return None
        since, ns = self.definitions.void_until, self.clock.ns
        loop, number, tick, lane = index.edges(since).T
        threads = [
            self.threads_at(one, tick[at : at + 1])[0] if one in self._tenures else NONE
            for at, one in enumerate(lane.tolist())
        ]
        edges = StepEdges.of(
            loop=loop,
            number=number,
            thread=threads,
            time_ns=ns(tick),
            paused_ns=ns(self.coverage.end_of(tick)),
        )
        return History(index.sign, index.steps(since, ns), edges)

    def read_points(self) -> Iterator[Points]:
        yield replace(self._counts)
        for lane in self.file.lanes(ChunkKind.POINTS):
            records = self.file.records(ChunkKind.POINTS, lane)
            yield Points.of(
                thread=self.threads_at(lane, records["tick"]),
                time_ns=self.clock.ns(records["tick"]),
                label=self.definitions.labels(records["label"]),
                value=records["value"].copy(),
            )

    def read_samples(self, start_ns: int, end_ns: int) -> Samples:
        tids, threads = list(self._sampled_threads), np.array([*self._sampled_threads.values(), 0])
        parts = []
        for lane in self.file.lanes(ChunkKind.SAMPLES):
            records = self.records_between(ChunkKind.SAMPLES, lane, start_ns, end_ns)
            thread = threads[np.searchsorted(tids, records["tid"])]
            parts.append(samples_from(records, thread, self.definitions, self.clock.ns))
        return Samples.drained(parts)

    def read_core_readings(self) -> CoreReadings:
        lanes = self.file.lanes(ChunkKind.CORE_USE)
        parts = (self.file.records(ChunkKind.CORE_USE, lane) for lane in lanes)
        found = CoreReadings.drained(
            [core_readings_from(records, self.number, self.clock.ns) for records in parts]
        )
        return found.take(np.argsort(found.end_ns, kind="stable"))

    def _read_line_counts(self) -> Iterator[LineCounts]:
        codes = self.definitions.codes
        for lane in self.file.lanes(ChunkKind.LINE_COUNTS):
            records = self.file.records(ChunkKind.LINE_COUNTS, lane)
            records = records[np.isin(records["code"], list(codes))]
            frames = [
                self.events.frames.add(Frame(0, *codes[code][:2], line % 2**31, codes[code][2]))
                for code, line in records[["code", "line"]].tolist()
            ]
            yield LineCounts.of(
                len(records),
                process=self.number,
                frame=frames,
                hits=records["hits"].clip(0, 1 << 48),
                time_ns=records["ticks"].clip(0, 1 << 56) * self.clock.ns_per_tick,
            )
