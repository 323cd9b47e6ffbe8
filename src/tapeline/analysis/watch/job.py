"""Follows the files of a tape as they come and go, and keeps the same latest stretch of each."""

import contextlib
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from tapeline import progress, system
from tapeline.analysis.watch.pulse import Pulse, pace_of
from tapeline.analysis.watch.rows import LIVE, Pace
from tapeline.events import Column, Events, Health
from tapeline.events.identity import settle_ranks
from tapeline.model.skeleton import Skeleton
from tapeline.readers.folder import TapeFolder
from tapeline.readers.tape.file import MissingFileError
from tapeline.readers.tape.health import state_of
from tapeline.readers.tape.recent import RecentFile, RecentTape
from tapeline.readers.tape.survivors import MOST_SURVIVORS
from tapeline.schema.health import HealthCode

# As in docs/watch.md. An operator has about 60 bytes of records.
USUAL_BYTES, MOST_BYTES, MOST_BYTES_OF_JOB = 6_000_000, 64_000_000, 256_000_000
LEAST_STEPS, LONGEST_NS = 8, 60_000_000_000
_OPENED_AT_ONCE = 32
_KINETO = "torch's profiler saves its operators when the program ends. `summary` has them then."
_TOO_MANY_TENSORS = (
    f"Of the tensors that are alive, only the {MOST_SURVIVORS:,} largest are counted here. "
    "`tapeline memory` counts all."
)


class Followed:
    """One process."""

    def __init__(self, path: Path) -> None:
        self.path, self.file = path, RecentFile(path)
        self.pulse = Pulse(self.file)
        self.has_ended = False
        self.rank: int | None = None  # as the last analysis settled it
        self._uncounted: tuple[Column, int] | None = None  # lengths of steps, and the last's end

    def poll(self, most_bytes: int) -> None:
        self.pulse.take(self.file.poll(most_bytes))
        self.has_ended = not self.file.header.is_live

    @property
    def state(self) -> str:
        return state_of(self.file.header)

    @property
    def end_ns(self) -> int:
        """Of its last event, on the wall clock."""
        return self.file.wall_ns(self.file.last_event)

    @property
    def now(self) -> int | None:
        """A tick, while it records. Another host's clock may differ from this one's."""
        header = self.file.header
        if self.state != LIVE:
            return None
        is_here = header.writer.boot in (0, system.boot_id())
        wall_ns = time.time_ns() if is_here else header.alive_wall_ns
        return max(self.file.last_event, self.file.tick_at(wall_ns))

    @property
    def knows_step_numbers(self) -> bool:
        return self.pulse.counts_steps or not self.file.horizon

    def pace_by(self, skeleton: Skeleton) -> Pace | None:
        """For a loop with no optimizer and no module, whose steps only an analysis can find."""
        process, count = skeleton.process, None
        if loop := skeleton.main_loop:
            last_ns = self.end_ns - (process.end_ns - int(loop.steps.end[-1]))
            self._uncounted = loop.steps.end - loop.steps.start, last_ns
            count = int(loop.numbers[-1]) + 1 if self.knows_step_numbers else None
        if not self._uncounted:
            return None
        lengths_ns, last_ns = self._uncounted
        resumed = max((tick for tick, _ in self.file.notes.switches), default=0)
        silent_ns = self.end_ns - max(last_ns, self.file.wall_ns(resumed))
        return replace(pace_of(lengths_ns, max(0, silent_ns), count), timed=None, timed_ns=None)

    @property
    def steps_since_ns(self) -> int:
        """When its last few steps began, with one to spare for a rank that lags."""
        ends = sorted(self.pulse.ends)[-LEAST_STEPS - 1 :]
        if len(ends) <= LEAST_STEPS:
            return self.file.wall_ns(self.file.header.start.tick)
        return self.file.wall_ns(ends[0] - (ends[1] - ends[0]) // 2)


class Job:
    """Processes that have ended are let go once the stretch has passed them, unless ranks."""

    def __init__(self, folder: TapeFolder) -> None:
        self.folder = folder
        self.followed: dict[Path, Followed] = {}
        self.pinned: Path | None = None  # that is never let go

    def poll(self, pinned: int | None) -> None:
        new = self.folder.new_files()
        if pinned is not None and self.pinned not in self.folder.numbers:
            numbers = self.folder.numbers.items()
            self.pinned = next((path for path, number in numbers if number == pinned), None)
        for one in list(self.followed.values()):
            if one.path not in self.folder.numbers:
                del self.followed[one.path]
            elif not one.has_ended:
                self._poll(one)
        # The latest first, so that it is soon clear which of the others have nothing to add.
        new.sort(key=lambda one: (not one.is_live, -max(one.end.wall_ns, one.alive_wall_ns)))
        for count, header in enumerate(new, 1):
            progress.announce(f"opening file {count:,} of {len(new):,}")
            with contextlib.suppress(MissingFileError):
                self.followed[header.path] = Followed(header.path)
                self._poll(self.followed[header.path])
            if count % _OPENED_AT_ONCE == 0:
                self.trim(MOST_BYTES)
        if any(one.file.held_bytes > 2 * self._most_bytes for one in self.followed.values()):
            self.trim(USUAL_BYTES)

    def _poll(self, one: Followed) -> None:
        try:
            one.poll(self._most_bytes)
        except MissingFileError:
            del self.followed[one.path]

    @property
    def _most_bytes(self) -> int:
        """Of one process. Workers and launchers write little."""
        busy = sum(bool(one.pulse.ends) or one.rank is not None for one in self.followed.values())
        return min(MOST_BYTES, MOST_BYTES_OF_JOB // max(1, busy))

    def trim(self, usual_bytes: int) -> None:
        """To the latest `usual_bytes` of records, or what the last few steps take."""
        every = list(self.followed.values())
        if not every:
            return
        weights = [one.file.weights() for one in every]
        end_ns = max(one.end_ns for one in every)
        since_ns = max(end_ns - LONGEST_NS, _since_ns(weights, usual_bytes))
        stepping = [one for one in every if one.pulse.ends]
        leaders = [one for one in stepping if not one.has_ended]
        leaders = leaders or sorted(stepping, key=lambda one: one.end_ns)[-1:]
        since_ns = min([since_ns, *(one.steps_since_ns for one in leaders)])
        by_start = sorted(every, key=lambda one: self.folder.numbers[one.path])
        of_rank = {one.rank: one for one in by_start if one.rank is not None}
        most_bytes = self._most_bytes
        for one, weight in zip(every, weights, strict=True):
            is_needed = one in of_rank.values() or one.path == self.pinned
            is_replaced = one.rank is not None and not is_needed
            own_ns = since_ns
            if one.has_ended and is_needed:
                own_ns = min(
                    own_ns, one.steps_since_ns if one.pulse.ends else one.end_ns - LONGEST_NS
                )
            elif one.has_ended and (one.end_ns < since_ns or is_replaced):
                del self.followed[one.path]
                continue
            one.file.forget_before(one.file.tick_at(max(own_ns, _since_ns([weight], most_bytes))))

    def events(self) -> tuple[Events, list[Followed]]:
        """The stretch as a trace, and which file each of its processes is."""
        tape = RecentTape(
            {path: one.file for path, one in self.followed.items()}, self.folder.skipped
        )
        settle_ranks(tape.processes)
        members = [self.followed[path] for path in tape.paths]
        for one, process in zip(members, tape.processes, strict=True):
            one.rank = process.rank
        for number in tape.kineto_profiles:
            tape.processes[number].operator_tids = frozenset()
            tape.health.append(Health(number, HealthCode.NO_OPERATORS, 1, _KINETO))
        for number, one in enumerate(members):
            if count := one.file.survivors.forgotten:
                tape.health.append(Health(number, HealthCode.NOT_READ, count, _TOO_MANY_TENSORS))
        return tape, members


def _since_ns(weights: Iterable[tuple[Column, Column]], most_bytes: int) -> int:
    """From when on the records have so many bytes; 0 if all of them have fewer."""
    times, sizes = map(np.concatenate, zip(*weights, strict=True))
    order = np.argsort(-times)
    beyond = order[np.cumsum(sizes[order]) > most_bytes]
    return int(times[beyond[0]]) if len(beyond) else 0
