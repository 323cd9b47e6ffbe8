"""Reads the files of a tape into Events."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tapeline import progress
from tapeline.errors import TraceError
from tapeline.events import (
    NONE,
    AllocationOutcomes,
    Allocations,
    Column,
    Events,
    Flows,
    Frame,
    Health,
    LineCounts,
    Points,
    Process,
    Samples,
    SpanFlag,
    Spans,
    Thread,
)
from tapeline.events.identity import stated_groups
from tapeline.readers.tape import lifetimes
from tapeline.readers.tape import spans as tape_spans
from tapeline.readers.tape.chunks import LATEST_CHUNKS
from tapeline.readers.tape.clock import Clock, start_times
from tapeline.readers.tape.costs import event_costs
from tapeline.readers.tape.device import DeviceWork, devices_of
from tapeline.readers.tape.file import (
    EmptyFileError,
    FileHeader,
    MissingFileError,
    TapeFile,
    last_ticks,
)
from tapeline.readers.tape.health import health_of, health_of_job, state_of
from tapeline.readers.tape.notes import Definitions
from tapeline.readers.tape.windows import Windows
from tapeline.schema.health import HealthCode
from tapeline.schema.layout import (
    KINETO_SUFFIX,
    SKIPPED_SUFFIX,
    ChunkKind,
    FileState,
    Role,
    is_beside_process_file,
)


class Tape(Events):
    """The events of a tape's files. Each set of columns is read when it is first asked for."""

    def __init__(self, paths: Sequence[Path], only_latest: bool = False) -> None:
        super().__init__()
        files = list(self._open(paths, only_latest))
        if not files:
            reason = self.health[0].message if self.health else ""
            raise TraceError(f"{paths[0].parent} holds no recording. {reason}")
        starts = start_times(files)
        files.sort(key=lambda file: (starts[file.path], file.path))
        self.origin_ns = starts[files[0].path]
        self._readers = [
            _ProcessReader(self, file, number, starts[file.path] - self.origin_ns)
            for number, file in enumerate(files)
        ]
        self.health += [
            Health(None, *row) for row in (*health_of_job(files), *self.sources.problems())
        ]
        # What multiprocessing spawns is `python -c`, and runs its parent's script.
        names = {(process.host, process.pid): process.name for process in self.processes}
        for process, reader in zip(self.processes, self._readers, strict=True):
            if process.name == "python":
                process.name = names.get((process.host, reader.parent_pid), process.name)

    @property
    def kineto_profiles(self) -> dict[int, Path]:
        """Where each process that used the Kineto engine was to save its operators."""
        return {
            number: reader.path.with_suffix(KINETO_SUFFIX)
            for number, reader in enumerate(self._readers)
            if reader.definitions.process.get("engine") == "kineto"
        }

    def kineto_start_ns(self, process: int) -> int:
        """On the wall clock."""
        stated = self._readers[process].definitions.process.get("kineto_start_ns")
        return stated if isinstance(stated, int) and 0 < stated < 2**62 else 0

    def label_with_id(self, process: int, recorded_id: int) -> int:
        return int(self._readers[process].definitions.labels(np.array([recorded_id % 2**32]))[0])

    def _open(self, paths: Sequence[Path], only_latest: bool) -> Iterator[TapeFile]:
        paths = [path for path in paths if not is_beside_process_file(path.name)]
        is_turning = _removes_files(paths)
        for number, path in enumerate(paths, 1):
            progress.announce(f"opening file {number:,} of {len(paths):,}")
            if path.name.lower().endswith(SKIPPED_SUFFIX):
                message = path.read_bytes()[:1000].decode(errors="replace")
                self.health.append(Health(None, HealthCode.NOT_RECORDED, 1, message))
                continue
            try:
                yield TapeFile(path, may_go=is_turning, only_latest=only_latest)
            except MissingFileError:
                continue
            except EmptyFileError as error:
                message = f"{error} The disk was full, or the copy is cut short."
                self.health.append(Health(None, HealthCode.CUT_SHORT, 1, message))

    @cached_property
    def spans(self) -> Spans:
        parts: list[Spans] = []
        rows = 0
        for reader in self._readers:
            for part in reader.read_spans(rows):
                parts.append(part)
                rows += len(part)
        return Spans.joined(parts)

    @cached_property
    def flows(self) -> Flows:
        readers = [reader.device for reader in self._readers if reader.definitions.streams]
        return Flows.joined([device.read_flows(self.spans) for device in readers])

    @cached_property
    def latest_spans(self) -> Spans:
        return Spans.joined([part for one in self._readers for part in one.read_latest_spans()])

    @cached_property
    def points(self) -> Points:
        return Points.joined([part for reader in self._readers for part in reader.read_points()])

    @cached_property
    def samples(self) -> Samples:
        return Samples.joined([part for reader in self._readers for part in reader.read_samples()])

    @cached_property
    def line_counts(self) -> LineCounts:
        return LineCounts.joined([part for reader in self._readers for part in reader.line_counts])

    @cached_property
    def allocations(self) -> Allocations:
        progress.announce("reading allocations")
        return Allocations.joined([reader.read_allocations(self.spans) for reader in self._readers])

    @cached_property
    def outcomes(self) -> AllocationOutcomes:
        self.allocations  # noqa: B018 - which puts the rows in order
        progress.announce("matching frees to allocations")
        return AllocationOutcomes.joined([reader.read_fates() for reader in self._readers])


def _removes_files(paths: Sequence[Path]) -> bool:
    """Whether the job runs, and has begun to remove the files of processes that have ended."""
    headers = []
    for path in paths if len(paths) > 1 else ():
        with contextlib.suppress(TraceError):
            headers.append(FileHeader(path))
    return any(one.is_live for one in headers) and any(one.dropped_files for one in headers)


class _ProcessReader:
    """Reads one process's file, into the pools that all of them share."""

    def __init__(self, events: Events, file: TapeFile, number: int, start_ns: int) -> None:
        self._events, self._file, self._number = events, file, number
        self.definitions = definitions = Definitions(events, file.notes, bool(file.horizon))
        self.path = file.path
        file.notes.clear()
        anchors = [file.calibration, *definitions.anchors, *([file.end] if file.end.tick else [])]
        try:
            self._clock = Clock(file.start, anchors)
        except TraceError as error:
            raise TraceError(f"Cannot read {file.path}: {error}.") from None
        self._clock.offset_ns = min(start_ns, 1 << 60)
        self._last_tick = max(*(a.tick for a in (file.start, *anchors)), *self._latest_ticks(), 0)
        self._windows = Windows(file, definitions.switches, self._last_tick)
        self._span_rows: dict[int, slice] = {}
        events.processes.append(self._describe(file.start.wall_ns - self._clock.offset_ns))
        events.health += [
            Health(number, *row) for row in health_of(file, definitions, self._windows)
        ]
        # These add to the pools, which must be whole before anything is derived from them.
        self._tenures = {lane: self._threads_of(lane) for lane in self._lanes_with_events()}
        self._sampled_threads = {tid: self._thread(tid) for tid in self._sampled_tids()}
        self.device = DeviceWork(events, events.processes[-1], file, definitions, self._clock)
        self.line_counts = list(self._read_line_counts())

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

        file = self._file
        lacks_operators = any(
            code == HealthCode.NO_OPERATORS for code, _ in self.definitions.health
        )
        costs = event_costs(file, self._clock.ns_per_tick, self.definitions.process)
        job_age_ns = file.start.monotonic_ns - file.job_start_ns
        knows_age = file.dropped_files and file.job_start_ns and 0 < job_age_ns < 2**60
        self.parent_pid: int | None = fact("parent", int)
        return Process(
            self._number,
            pid=fact("pid", int),
            main_tid=fact("main_thread", int),
            rank=fact("rank", int),
            parent_pid=self.parent_pid,
            rank_from=fact("rank_from", str),
            world_size=fact("world_size", int),
            groups=stated_groups(self.definitions.process),
            host=fact("host", str),
            name=fact("name", str),
            source=file.path.name.encode(errors="backslashreplace").decode(),
            epoch_ns=epoch_ns,
            complete=file.state in (FileState.EXITED, FileState.STOPPED) and not file.is_cut_short,
            start_ns=self._clock.ns_at(self._windows.first_tick),
            end_ns=self._clock.ns_at(self._windows.last_tick),
            gaps=[(self._clock.ns_at(a), self._clock.ns_at(b)) for a, b in self._windows.gaps],
            has_dropped_start=bool(file.horizon),
            job_age_ns=job_age_ns if knows_age else 0,
            first_step=fact("first_step", int),
            state=state_of(file),
            cores=fact("cores", int),
            is_worker=bool(fact("worker", bool)),
            config=fact("config", dict),
            event_costs_ns={} if lacks_operators else costs,
            operator_tids=frozenset() if lacks_operators else None,
        )

    def _latest_ticks(self) -> Iterator[int]:
        file = self._file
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
        return sorted({lane for kind in kinds for lane in self._file.lanes(kind)})

    def _sampled_tids(self) -> list[int]:
        lanes = self._file.lanes(ChunkKind.SAMPLES)
        batches = (batch for lane in lanes for batch in self._file.batches(ChunkKind.SAMPLES, lane))
        return sorted({int(tid) for batch in batches for tid in np.unique(batch["tid"])})

    def _thread(self, tid: int | None) -> int:
        name = None if tid is None else self.definitions.thread_name(tid)
        return self._events.threads.add(Thread(self._number, tid, name))

    def _threads_of(self, lane: int) -> tuple[Column, Column]:
        tenures: Sequence[tuple[int, int | None]] = sorted(self.definitions.tenures[lane])
        tenures = tenures or [(0, None)]
        handovers = np.array([since for since, _ in tenures[1:]], np.int64)
        return handovers, np.array([self._thread(tid) for _, tid in tenures], np.int32)

    def _threads_at(self, lane: int, ticks: Column) -> Column:
        handovers, threads = self._tenures[lane]
        if not len(handovers):
            return np.full(len(ticks), threads[0])
        return threads.take(np.searchsorted(handovers, ticks, "right"))

    def read_spans(self, first_row: int) -> Iterator[Spans]:
        for lane in self._tenures:
            progress.announce(f"reading the spans of {self._file.path.name}")
            spans, ticks = tape_spans.read_lane(
                self._file, lane, self.definitions, self._clock, self._windows, slice(None)
            )
            spans.thread = self._threads_at(lane, ticks)
            spans.parent[spans.parent != NONE] += first_row
            self._span_rows[lane] = slice(first_row, first_row + len(spans))
            first_row += len(spans)
            yield spans
        yield self.device.read_spans(first_row)

    def read_latest_spans(self) -> Iterator[Spans]:
        for lane in self._tenures:
            spans, ticks = tape_spans.read_lane(
                self._file, lane, self.definitions, self._clock, self._windows, LATEST_CHUNKS
            )
            spans.thread = self._threads_at(lane, ticks)
            spans.parent[:] = NONE
            is_kept = spans.has(SpanFlag.UNFINISHED)
            is_kept[np.argsort(np.where(is_kept, NONE, spans.end_ns(slice(None))))[-1:]] = True
            yield spans.take(is_kept)

    def read_points(self) -> Iterator[Points]:
        for lane in self._file.lanes(ChunkKind.POINTS):
            records = self._file.records(ChunkKind.POINTS, lane)
            yield Points.of(
                thread=self._threads_at(lane, records["tick"]),
                time_ns=self._clock.ns(records["tick"]),
                label=self.definitions.labels(records["label"]),
                value=records["value"].copy(),
            )

    def read_samples(self) -> Iterator[Samples]:
        tids, threads = list(self._sampled_threads), np.array([*self._sampled_threads.values(), 0])
        for lane in self._file.lanes(ChunkKind.SAMPLES):
            records = self._file.records(ChunkKind.SAMPLES, lane)
            yield Samples.of(
                thread=threads[np.searchsorted(tids, records["tid"])],
                time_ns=self._clock.ns(records["tick"]),
                weight_ns=records["weight_ns"].clip(0, 1 << 48),
                cpu_ns=records["cpu_us"].astype(np.int64) * 1000,
                running=records["running"] != 0,
                stack=self.definitions.frames(records["stack"]),
            )

    def _read_line_counts(self) -> Iterator[LineCounts]:
        codes = self.definitions.codes
        for lane in self._file.lanes(ChunkKind.LINE_COUNTS):
            records = self._file.records(ChunkKind.LINE_COUNTS, lane)
            records = records[np.isin(records["code"], list(codes))]
            frames = [
                self._events.frames.add(Frame(0, *codes[code][:2], line % 2**31, codes[code][2]))
                for code, line in records[["code", "line"]].tolist()
            ]
            yield LineCounts.of(
                len(records),
                process=self._number,
                frame=frames,
                hits=records["hits"].clip(0, 1 << 48),
                time_ns=records["ticks"].clip(0, 1 << 56) * self._clock.ns_per_tick,
            )

    def read_allocations(self, spans: Spans) -> Allocations:
        parts = []
        for lane in self._file.lanes(ChunkKind.ALLOCATIONS):
            rows = self._span_rows.get(lane, slice(0, 0))
            for records in self._file.batches(ChunkKind.ALLOCATIONS, lane):
                span_ns = self._clock.ns(records["span_start"])
                # Of spans that began in the same nanosecond, the last is the innermost.
                span = np.searchsorted(spans.start_ns[rows], span_ns, "right") - 1
                is_found = (records["span_start"] != 0) & (span >= 0)
                is_found[is_found] = spans.start_ns[rows][span[is_found]] == span_ns[is_found]
                parts.append(
                    Allocations.of(
                        len(records),
                        process=self._number,
                        device=devices_of(self._events, records["bytes"]),
                        alloc_ns=self._alloc_ns(records["tick"]),
                        bytes=records["bytes"] & ((1 << 56) - 1),
                        span=np.where(is_found, span + rows.start, NONE),
                        stack=self.definitions.frames(records["stack"]),
                    )
                )
        allocations = Allocations.joined(parts)
        _sort_by(allocations.alloc_ns, *vars(allocations).values())
        self._devices = allocations.device.copy()  # in order of time, as the outcomes will be
        _sort_by(self._devices, *vars(allocations).values())
        return allocations

    def _alloc_ns(self, ticks: Column) -> Column:
        return np.where(ticks <= self._windows.first_tick, NONE, self._clock.ns(ticks))

    def _times_and_addresses(self, kind: ChunkKind) -> tuple[Column, Column]:
        times, addresses = (np.empty(self._file.count(kind), np.int64) for _ in range(2))
        first = 0
        for lane in self._file.lanes(kind):
            for records in self._file.batches(kind, lane):
                rows = slice(first, first + len(records))
                times[rows], addresses[rows] = self._alloc_ns(records["tick"]), records["address"]
                first = rows.stop
        times, addresses = times[:first], addresses[:first]
        _sort_by(times, times, addresses)
        return times, addresses

    def read_fates(self) -> AllocationOutcomes:
        allocs = self._times_and_addresses(ChunkKind.ALLOCATIONS)
        free_ns, free_address = self._times_and_addresses(ChunkKind.FREES)
        free = lifetimes.match(*allocs, free_ns, free_address)
        del free_address
        outcomes = AllocationOutcomes.of(len(free), free_ns=np.append(free_ns, NONE)[free])
        # A resume states what is alive anew, so whatever was alive before it ends at the pause.
        for paused, resumed in self._windows.pauses:
            paused_ns, resumed_ns = self._clock.ns_at(paused), self._clock.ns_at(resumed)
            earlier = outcomes.free_ns[: np.searchsorted(allocs[0], resumed_ns)]
            earlier[(earlier == NONE) | (earlier >= resumed_ns)] = paused_ns

        notes = np.array(self.definitions.roles, np.int64).reshape(-1, 4)
        times = self._clock.ns(notes[:, 0])
        rows = lifetimes.alive_at(*allocs, times, notes[:, 1])
        for row, time, (_, _, role, module) in zip(rows, times, notes.tolist(), strict=True):
            if row != NONE and not 0 <= outcomes.free_ns[row] < time and 0 < role <= Role.OPTIMIZER:
                outcomes.role[row] = outcomes.role[row] or role
                outcomes.module[row] = outcomes.module[row] or module
        _sort_by(self._devices, *vars(outcomes).values())
        return outcomes


def _sort_by(key: Column, *columns: Column) -> None:
    """In place, and one column at a time."""
    if (key[1:] < key[:-1]).any():
        order = np.argsort(key, kind="stable")
        for column in columns:
            column[:] = column[order]
