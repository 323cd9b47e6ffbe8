"""One or more files of Chrome trace events, on one clock."""

import re
from collections.abc import Iterator, Sequence
from io import BufferedReader
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from tapeline import progress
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
from tapeline.readers.chrome import limits
from tapeline.readers.chrome.document import Document
from tapeline.readers.chrome.event import whole
from tapeline.readers.chrome.links import Linker
from tapeline.readers.chrome.losses import MESSAGES, Losses
from tapeline.readers.chrome.memory import heaps_of
from tapeline.readers.chrome.points import points_of
from tapeline.readers.chrome.records import Records
from tapeline.readers.chrome.slices import slices_of
from tapeline.readers.chrome.source import text_blocks
from tapeline.readers.chrome.spans import spans_of
from tapeline.readers.chrome.stacks import origin_of
from tapeline.readers.chrome.streamed import Extras
from tapeline.readers.chrome.tracks import Tracks
from tapeline.schema.health import HealthCode
from tapeline.schema.layout import Origin

# Later than this, in 2001, a time is taken to count from 1970 and not from a boot or a start.
_WALL_CLOCK_NS = 10**18


class ChromeTrace(Events):
    """With `folder`, files that prove to be something else are passed over."""

    def __init__(self, paths: Sequence[Path], folder: Path | None = None) -> None:
        super().__init__()
        files = []
        for path in paths:
            try:
                files.append(_File(path))
            except limits.Refusal as refusal:
                if not folder or not isinstance(refusal, limits.NotATrace):
                    raise TraceError(f"{path} {refusal}") from None
                reason = str(refusal).partition(". ")[0]
                self.health.append(
                    Health(None, HealthCode.NOT_A_TRACE, 1, f"{_name(path)} {reason}.")
                )
        if not files:
            raise TraceError(f"{folder} holds no trace. {self.health[0].message}")
        self.origin_ns = zero_ns = min(file.zero_ns for file in files)
        if max(file.base_ns + file.last_ns for file in files) - zero_ns >= 2**63 - 1:
            raise TraceError(f"The times in {folder or paths[0]} lie over 292 years apart.")

        self._parts: list[tuple[Spans, Flows, Points]] = []
        self._heaps: list[tuple[Allocations, AllocationOutcomes]] = []
        self._sampled: list[tuple[Samples, CoreReadings]] = []
        files.sort(key=_File.order, reverse=True)
        while files:
            file = files.pop()
            try:
                self._add(file, zero_ns)
            except limits.Refusal as refusal:
                raise TraceError(f"{file.path} {refusal}") from None
        self.health += [Health(None, *row) for row in self.sources.problems()]
        self.spans = Spans.drained([spans for spans, _, _ in self._parts])
        self.flows = Flows.drained([flows for _, flows, _ in self._parts])
        self.points = Points.drained([points for _, _, points in self._parts])
        self.allocations = Allocations.drained([allocations for allocations, _ in self._heaps])
        self.outcomes = AllocationOutcomes.drained([outcomes for _, outcomes in self._heaps])
        self.samples = Samples.drained([samples for samples, _ in self._sampled])
        self.core_readings = CoreReadings.drained([readings for _, readings in self._sampled])
        del self._parts, self._heaps, self._sampled

    def _add(self, file: "_File", zero_ns: int) -> None:
        progress.announce(f"nesting the spans of {_name(file.path)}")
        records, shift_ns = file.records, file.base_ns - zero_ns
        extras = Extras(records)
        extras.add_frames(self)
        for rows in (records.rows, records.memory):
            rows.time_ns -= file.first_ns
            rows.time_ns += file.base_ns + file.first_ns - zero_ns
        last_ns = file.base_ns + file.last_ns - zero_ns
        tracks = Tracks(self, records, _name(file.path))
        spans, calls, work = spans_of(self, records, tracks, slices_of(records, last_ns), extras)
        tracks.add_stated_steps(shift_ns)
        flows = Linker(self, records, tracks, spans).flows(calls, work)
        heaps = list(heaps_of(self, records, tracks, spans))
        points = points_of(self, records, tracks)
        if len(unshown := extras.points(self, tracks, shift_ns)):
            points = Points.drained([points, unshown])
            points = points.take(np.lexsort((points.time_ns, _owners(self)[points.thread])))
        samples = extras.samples(self, tracks, shift_ns)
        samples = samples.take(np.lexsort((samples.time_ns, _owners(self)[samples.thread])))
        self._sampled.append((samples, extras.core_readings(tracks, shift_ns)))
        for path, text in _sources(records.header):
            self.sources.add(path, text)
        moments = [(one.thread, one.time_ns) for one in (points, samples)]
        self._set_extents(tracks, spans, moments, file.first_ns + shift_ns, last_ns)
        extras.describe(self, tracks, shift_ns)
        self.is_imported |= not records.is_streamed
        for process in tracks.processes:
            process.epoch_ns = zero_ns if _WALL_CLOCK_NS < zero_ns < 2**63 else None
        main = tracks.processes[0].process
        losses = sorted((+records.losses).items())
        self.health += [Health(main, code, count, MESSAGES[code]) for code, count in losses]

        first_row = sum(len(earlier) for earlier, _, _ in self._parts)
        for column in (spans.parent, flows.source, flows.target, *(a.span for a, _ in heaps)):
            column[column != NONE] += first_row
        self._parts.append((spans, flows, points))
        self._heaps += heaps

    def _set_extents(
        self,
        tracks: Tracks,
        spans: Spans,
        moments: list[tuple[Column, Column]],
        first_ns: int,
        last_ns: int,
    ) -> None:
        """`moments` are the threads and times of what has no length."""
        for process in tracks.processes:
            process.start_ns, process.end_ns = first_ns, last_ns
        if len(tracks.processes) == 1:
            return
        threads, times = zip(*moments, strict=True)
        thread = np.concatenate([spans.thread, *threads])
        start = np.concatenate([spans.start_ns, *times])
        end = np.concatenate([spans.end_ns(slice(None)), *times])
        owner = _owners(self)[thread]
        order = np.argsort(owner, kind="stable")
        for number, rows in nesting.runs(owner[order]):
            process = self.processes[number]
            process.start_ns = int(start[order[rows]].min())
            process.end_ns = int(end[order[rows]].max())


class _File:
    def __init__(self, path: Path) -> None:
        self.path = path
        losses = Losses()
        try:
            with path.open("rb") as file:
                self.records = Records(Document(self._blocks(file, losses), losses), losses)
        except OSError as error:
            raise TraceError(f"Cannot read {path}: {error.strerror}.") from None
        except RecursionError:
            raise limits.too_deep() from None
        rows, header = self.records.rows, self.records.header
        if not len(rows):
            raise limits.NotATrace(_why_empty(losses))
        self.first_ns = int(rows.time_ns.min())
        self.last_ns = int((rows.time_ns + rows.dur_ns.clip(0)).max())
        holder = header if "baseTimeNanoseconds" in header else header.get("viztracer_metadata")
        self.base_ns = _base_ns(_dict(holder).get("baseTimeNanoseconds"))
        # tapeline's own times count from the start of the recording, and are kept so.
        keeps_times = self.records.is_own and 0 <= self.first_ns < _WALL_CLOCK_NS
        self.zero_ns = self.base_ns + (0 if keeps_times else self.first_ns)

    def _blocks(self, file: BufferedReader, losses: Losses) -> Iterator[bytes]:
        size = max(1, self.path.stat().st_size)
        for block in text_blocks(file, losses):
            progress.announce(f"reading {_name(self.path)}", file.tell() / size)
            yield block

    def order(self) -> tuple[object, ...]:
        """By rank, and then by name with numbers as numbers."""
        rank = whole(_dict(self.records.header.get("distributedInfo")).get("rank"))
        name = re.sub(r"\d+", lambda digits: digits[0].zfill(20), self.path.name)
        return rank is None, rank, name


def _owners(events: Events) -> Column:
    """The process of each thread."""
    return np.array([one.process for one in events.threads], np.int32)


def _base_ns(value: object) -> int:
    """Tools that rewrite a trace may turn so long a number into text, or a float."""
    try:
        return msgspec.convert(
            value, Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)], strict=False
        )
    except msgspec.ValidationError:
        return 0


def _why_empty(losses: Losses) -> str:
    if losses[HealthCode.NO_TIMESTAMP]:
        return "has no event with a usable `ts`. Times must be numbers of microseconds."
    if losses[HealthCode.CUT_SHORT] or losses[HealthCode.DAMAGED]:
        return "is cut short or damaged, and has no whole event. Copy it again."
    return "holds no trace events. Was the profiler running while the program did its work?"


def _name(path: Path) -> str:
    return path.name.encode(errors="backslashreplace").decode()


def _dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _sources(header: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """VizTracer keeps each file's text, and its number of lines."""
    for file, entry in _dict(_dict(header.get("file_info")).get("files")).items():
        text = entry[0] if isinstance(entry, list) and entry else None
        if isinstance(text, str) and origin_of(file) == Origin.USER:
            yield file, text
