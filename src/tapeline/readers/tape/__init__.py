"""Reads the files of a tape into Events."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from tapeline import progress
from tapeline.errors import TraceError
from tapeline.events import (
    AllocationOutcomes,
    Allocations,
    Awaits,
    CoreReadings,
    Events,
    Flows,
    Health,
    LineCounts,
    Points,
    Process,
    Samples,
    Spans,
)
from tapeline.events.detail import add_timed_gaps
from tapeline.events.history import History
from tapeline.events.identity import name_spawned
from tapeline.events.nesting import EVER, Intervals
from tapeline.events.traits import Trait
from tapeline.readers.tape import latest
from tapeline.readers.tape.around import CALLS, skipped_for
from tapeline.readers.tape.clock import start_times
from tapeline.readers.tape.cursor import TapeCursor
from tapeline.readers.tape.file import EmptyFileError, FileHeader, MissingFileError, TapeFile
from tapeline.readers.tape.health import health_of_job
from tapeline.readers.tape.process import ProcessReader
from tapeline.schema.health import HealthCode
from tapeline.schema.layout import KINETO_SUFFIX, SKIPPED_SUFFIX, is_beside_process_file

_MEMORY_UNREAD = (
    "The peak of memory is left out, since it depends on all that came before these steps. "
    "`tapeline memory --steps` reads that."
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
        self.paths = [file.path for file in files]  # by process
        self.origin_ns = starts[files[0].path]
        self._readers = [
            ProcessReader(self, file, number, starts[file.path] - self.origin_ns, only_latest)
            for number, file in enumerate(files)
        ]
        self.health += [
            Health(None, *row) for row in (*health_of_job(files), *self.sources.problems())
        ]
        name_spawned(self.processes)
        add_timed_gaps(self)
        self.labels.add(CALLS)  # now, since the lists never change after loading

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
        for number, path in enumerate(paths):
            progress.announce("opening the files", number / len(paths))
            if path.name.lower().endswith(SKIPPED_SUFFIX):
                self.health.append(Health(None, HealthCode.NOT_RECORDED, 1, why_skipped(path)))
                continue
            try:
                yield TapeFile(path, may_go=is_turning, only_latest=only_latest)
            except MissingFileError:
                continue
            except EmptyFileError as error:
                message = f"{error} The disk was full, or the copy is cut short."
                self.health.append(Health(None, HealthCode.CUT_SHORT, 1, message))

    def around(self, steps: slice) -> Events:
        if not (skipped := skipped_for(self, self._readers, steps)):
            return self
        part = Tape.__new__(Tape)
        part.share_lists_of(self)
        part.paths, part.health = self.paths, list(self.health)
        part.processes = [_less(one, skipped[one.process].times) for one in self.processes]
        part._readers = [one.less(part, *skipped[one.number]) for one in self._readers]
        if any((one.times.end < EVER).any() for one in skipped):
            part.health.append(Health(None, HealthCode.MEMORY_UNREAD, 1, _MEMORY_UNREAD))
            for process in part.processes:
                process.is_memory_unread = True
        return part

    def cursor(self, process: int) -> TapeCursor:
        return TapeCursor(self._readers[process])

    def history(self, process: int) -> History | None:
        return self._readers[process].read_history()

    @cached_property
    def _whole(self) -> tuple[Spans, Flows, list[TapeCursor]]:
        """Every process's spans in one window, and the cursors that read them."""
        cursors = [self.cursor(number) for number in range(len(self._readers))]
        spans, flows, first_row = [], [], 0
        for number, cursor in enumerate(cursors):
            progress.announce("reading the spans", number / len(cursors) or None)
            fetched = cursor.advance(EVER, np.zeros(0, np.int64), first_row)
            spans.append(fetched.spans)
            flows.append(fetched.flows)
            first_row += len(fetched.spans)
        del fetched
        whole = Spans.drained(spans)
        for cursor in cursors:
            cursor.start_ns = whole.start_ns
        return whole, Flows.drained(flows), cursors

    @cached_property
    def spans(self) -> Spans:
        return self._whole[0]

    @cached_property
    def flows(self) -> Flows:
        return self._whole[1]

    @cached_property
    def latest_spans(self) -> Spans:
        return Spans.forest([part for one in self._readers for part in latest.latest_spans(one)])

    def latest_with(self, trait: Trait, process: int, depth: int) -> tuple[Spans, int]:
        return latest.latest_with(self._readers[process], self.labels.have(trait), depth)

    @cached_property
    def awaits(self) -> Awaits:
        return Awaits.drained([part for one in self._readers for part in latest.awaits(one)])

    @cached_property
    def points(self) -> Points:
        return Points.drained([part for reader in self._readers for part in reader.read_points()])

    @cached_property
    def samples(self) -> Samples:
        return Samples.drained([reader.read_samples(-EVER, EVER) for reader in self._readers])

    @cached_property
    def core_readings(self) -> CoreReadings:
        return CoreReadings.drained([reader.read_core_readings() for reader in self._readers])

    @cached_property
    def line_counts(self) -> LineCounts:
        return LineCounts.drained([part for reader in self._readers for part in reader.line_counts])

    @cached_property
    def allocations(self) -> Allocations:
        progress.announce("reading allocations")
        return Allocations.drained([cursor.allocations(-EVER, EVER) for cursor in self._whole[2]])

    @cached_property
    def outcomes(self) -> AllocationOutcomes:
        progress.announce("matching frees to allocations")
        return AllocationOutcomes.drained(
            [cursor.outcomes(-EVER, EVER) for cursor in self._whole[2]]
        )


def _less(process: Process, skipped: Intervals) -> Process:
    skipped = skipped.between(process.start_ns, process.end_ns)
    skipped = skipped.take(skipped.end > skipped.start)

    def outside(gaps: list[tuple[int, int]]) -> list[tuple[int, int]]:
        left = Intervals(*np.array(sorted(gaps), np.int64).reshape(-1, 2).T).without(skipped)
        return [*left.pairs, *(one for one in gaps if one[0] == one[1])]

    gaps, timed_gaps = sorted(outside(process.gaps) + skipped.pairs), outside(process.timed_gaps)
    return replace(process, gaps=gaps, timed_gaps=timed_gaps, unread=skipped.pairs)


def why_skipped(path: Path) -> str:
    return path.read_bytes()[:1000].decode(errors="replace")


def _removes_files(paths: Sequence[Path]) -> bool:
    """Whether the job runs, and has begun to remove the files of processes that have ended."""
    headers = []
    for path in paths if len(paths) > 1 else ():
        with contextlib.suppress(TraceError):
            headers.append(FileHeader(path))
    return any(one.is_live for one in headers) and any(one.dropped_files for one in headers)
