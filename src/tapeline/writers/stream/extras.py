"""Spells one process's marks and counters, and all that is no part of the timeline."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import orjson

from tapeline.events import NONE, Column, Events
from tapeline.readers.chrome import streamed
from tapeline.readers.tape.columns import core_readings_from, samples_from
from tapeline.readers.tape.file import TapeFile
from tapeline.readers.tape.notes import Definitions
from tapeline.readers.tape.process import ProcessReader
from tapeline.schema.health import HealthCode
from tapeline.writers.chrome import text
from tapeline.writers.stream.clock import SteeredClock
from tapeline.writers.stream.tracks import Tracks
from tapeline.writers.timeline import zipped

_ROWS_AT_ONCE = 16  # which one page of the file holds
# These are about the tape, which is only on the way to the file.
_NOT_PASSED_ON = (HealthCode.LIVE, HealthCode.RING, HealthCode.DISK_NEARLY_FULL)


def event_of(extra: streamed.Extra, pid: int, tid: int = 0) -> bytes:
    args = orjson.Fragment(msgspec.json.encode(extra))
    return text.event(ph="M", name=extra.NAME, pid=pid, tid=tid, args=args)


class ExtraSpeller:
    """Takes records."""

    def __init__(
        self, events: Events, definitions: Definitions, clock: SteeredClock, tracks: Tracks
    ) -> None:
        self._events, self._definitions = events, definitions
        self._clock, self._tracks = clock, tracks

    def frames(self, first: int) -> Iterator[bytes]:
        frames, modules = self._events.frames, self._events.modules
        for at in range(first, len(frames), _ROWS_AT_ONCE // 2):
            rows: list[Any] = [
                (*frame[:5], *modules[frame.module])
                for frame in frames[at : at + _ROWS_AT_ONCE // 2]
            ]
            files = {row[1] for row in rows if row[1].startswith("<string")}
            commands = [file for file in files if file in self._events.sources]
            yield event_of(streamed.FrameRows(at, rows, commands), self._tracks.pid)

    def points(self, lane: int, records: Column) -> Iterator[bytes]:
        tracks, unshown = self._tracks, []
        columns = tracks.of_lane(lane, records["tick"]), self._clock.ns(records["tick"])
        labels = self._definitions.labels(records["label"])
        for thread, time_ns, index, value in zipped(*columns, labels, records["value"]):
            label = self._events.labels[index]
            if streamed.is_shown(label.kind):
                yield text.point(label, value, tracks.pid, tracks.tids[thread], time_ns)
            else:
                lists = (one and msgspec.Raw(one) for one in (label.shapes, label.dtypes))
                unshown.append((thread, (time_ns, label.kind, label.name, *lists, value)))
        yield from self._by_thread(streamed.PointRows, unshown)

    def samples(self, records: Column) -> Iterator[bytes]:
        thread = np.array([self._tracks.of_tid(tid) for tid in records["tid"].tolist()], np.int32)
        found = samples_from(records, thread, self._definitions, self._clock.ns)
        names = [self._events.labels[one].name if one else None for one in found.library.tolist()]
        columns = found.time_ns, found.weight_ns, found.cpu_ns, found.running, found.stack
        queued = np.where(found.knows_queued, found.queued_ns, NONE)
        rows = zipped(*columns, found.reason, np.array(names, object), queued)
        return self._by_thread(streamed.SampleRows, list(zip(thread.tolist(), rows, strict=True)))

    def core_readings(self, records: Column) -> Iterator[bytes]:
        _, *columns = vars(core_readings_from(records, 0, self._clock.ns)).values()
        if rows := list(zipped(*columns)):
            yield event_of(streamed.CoreRows(rows), self._tracks.pid)  # type: ignore[arg-type]

    def _by_thread(self, sort: Any, rows: list[tuple[int, Any]]) -> Iterator[bytes]:
        for thread in {thread for thread, _ in rows}:
            mine = [row for one, row in rows if one == thread]
            for at in range(0, len(mine), _ROWS_AT_ONCE):
                extra = sort(mine[at : at + _ROWS_AT_ONCE])
                yield event_of(extra, self._tracks.pid, self._tracks.tids[thread])


class Outcome:
    """What a reader of the whole tape would say of one process by now."""

    def __init__(self, path: Path) -> None:
        events = Events()
        self._reader = ProcessReader(events, TapeFile(path), 0, 0, only_latest=True)
        (self._process,) = events.processes
        self._health = [row[1:] for row in events.health if row.code not in _NOT_PASSED_ON]
        self.last_tick = self._reader.coverage.last_tick

    def facts(self, clock: SteeredClock, cut_at: int | None) -> streamed.Facts:
        """`cut_at` is the tick at which the file ends, if the process goes on."""
        file, coverage = self._reader.file, self._reader.coverage
        void_until, until = self._reader.definitions.void_until, cut_at or 2**62
        # The file keeps what the tape has dropped.
        first = max(file.start.tick, void_until) if file.horizon else coverage.first_tick
        gaps = [gap for gap in coverage.gaps if gap[0] < until and gap[1] > file.horizon]
        values = {name: getattr(self._process, name, None) for name in _FIELDS} | {
            "start_ns": clock.ns_at(min(first, until)),
            "end_ns": clock.ns_at(min(coverage.last_tick, until)),
            "gaps": [(clock.ns_at(start), clock.ns_at(min(end, until))) for start, end in gaps],
            "groups": {name: list(ranks) for name, ranks in (self._process.groups or {}).items()},
            "health": self._health,
            "void_until_ns": clock.ns_at(void_until) if void_until else 0,
        }
        if cut_at:
            values.update(state="stopped", complete=False)
        return streamed.Facts(**values)  # type: ignore[arg-type]


_FIELDS = streamed.Facts.__struct_fields__
