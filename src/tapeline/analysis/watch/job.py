"""Follows the files of a tape as they come and go, and keeps the same latest stretch of each."""

import contextlib
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tapeline import progress
from tapeline.analysis.watch.pulse import FIRST_STEPS, Pulse, pace_of
from tapeline.analysis.watch.rows import LIVE, Pace
from tapeline.events import Column, Events, Health
from tapeline.events.identity import settle_ranks
from tapeline.model.skeleton import Skeleton
from tapeline.readers.folder import TapeFolder
from tapeline.readers.tape.file import FileHeader, MissingFileError
from tapeline.readers.tape.health import state_of
from tapeline.readers.tape.recent import RecentFile, RecentTape
from tapeline.readers.tape.survivors import MOST_SURVIVORS
from tapeline.schema.health import HealthCode


class Extent(NamedTuple):
    """Of a stretch, unless its last few steps need more. An operator has about 60 bytes."""

    most_bytes: int
    longest_ns: int
    may_have_start: bool  # of a program that has long been stepping


# As in docs/watch.md.
USUAL, FOR_ONE_VIEW = Extent(6_000_000, 20 * 10**9, False), Extent(24_000_000, 60 * 10**9, True)
MOST_BYTES, MOST_BYTES_OF_JOB = 64_000_000, 256_000_000
LEAST_STEPS = 8
_OPENED_AT_ONCE = 32
_SPARE_NS = 1_000_000
_MOST_ENDED = 32  # processes in a stretch, other than ranks
_KINETO = "torch's profiler saves its operators when the program ends."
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
        self.settled_rank: int | None = None  # by the last look
        self._uncounted: tuple[Column, int] | None = None  # lengths of steps, and the last's end

    def poll(self, most_bytes: int) -> None:
        self.pulse.take(self.file.poll(most_bytes))
        self.has_ended = not self.file.header.is_live

    @property
    def rank(self) -> int | None:
        facts = self.file.notes.facts
        is_sure = facts.get("rank_from") == "process group" and type(facts.get("rank")) is int
        return facts["rank"] if is_sure else self.settled_rank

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
        wall_ns = time.time_ns() if header.presence.is_here else header.alive_wall_ns
        return max(self.file.last_event, self.file.tick_at(wall_ns))

    @property
    def is_under_way(self) -> bool:
        """Whether it has enough steps for a stretch without the first few."""
        return len(self.pulse.ends) > LEAST_STEPS + FIRST_STEPS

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
        self._open(new)
        if any(one.file.held_bytes > 2 * self._most_bytes for one in self.followed.values()):
            self.trim(FOR_ONE_VIEW)

    def _open(self, new: list[FileHeader]) -> None:
        """The latest first, so that it is soon clear which of the others have nothing to add."""
        new.sort(key=lambda one: (not one.is_live, one.path != self.pinned, -_latest_end_ns(one)))
        for count, header in enumerate(new, 1):
            progress.announce("opening the files", (count - 1) / len(new))
            with contextlib.suppress(MissingFileError):
                self.followed[header.path] = Followed(header.path)
                self._poll(self.followed[header.path])
            if count % _OPENED_AT_ONCE == 0 and not header.is_live:
                since_ns = self.trim(FOR_ONE_VIEW)
                if _latest_end_ns(header) < since_ns and not self._lacks_ranks():
                    return

    def _lacks_ranks(self) -> bool:
        ranks = {one.rank: one for one in self.followed.values() if one.rank is not None}
        sizes = (one.file.notes.facts.get("world_size") for one in ranks.values())
        return any(isinstance(size, int) and size > len(ranks) for size in sizes)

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

    def trim(self, extent: Extent) -> int:
        """Returns the start of the stretch, on the wall clock."""
        every = sorted(self.followed.values(), key=lambda one: self.folder.numbers[one.path])
        if not every:
            return 0
        weights, most_bytes = [one.file.weights() for one in every], self._most_bytes
        since_ns = _start_of_stretch(every, weights, extent)
        needed = self._needed(every, since_ns)
        last = max(every, key=lambda one: one.end_ns)
        has_successor = any(one.is_under_way and not one.has_ended for one in every)
        for one, weight in zip(every, weights, strict=True):
            own_ns = since_ns
            if one.has_ended and one in needed:
                last_ns = one.steps_since_ns if one.pulse.ends else one.end_ns - extent.longest_ns
                own_ns = min(own_ns, last_ns)
            elif one.has_ended and one is not last:
                is_replaced = one.rank is not None or (has_successor and one.pulse.ends)
                if is_replaced or one.end_ns < since_ns:
                    del self.followed[one.path]
                    continue
            one.file.forget_before(one.file.tick_at(max(own_ns, _since_ns([weight], most_bytes))))
        return since_ns

    def _needed(self, every: list[Followed], since_ns: int) -> set[Followed]:
        """Even if they ended long ago, as a rank that the others still wait for."""
        latest = {one.rank: one for one in every if one.rank is not None}.values()
        goes_on = any(not one.has_ended or one.end_ns >= since_ns for one in latest)
        return {one for one in every if one.path == self.pinned} | set(latest if goes_on else ())

    def events(self) -> tuple[Events, list[Followed]]:
        """The stretch as a trace, and which file each of its processes is."""
        tape = RecentTape(
            {path: one.file for path, one in self.followed.items()}, self.folder.skipped
        )
        settle_ranks(tape.processes)
        members = [self.followed[path] for path in tape.paths]
        for one, process in zip(members, tape.processes, strict=True):
            one.settled_rank = process.rank
        for number in tape.kineto_profiles:
            tape.processes[number].operator_tids = frozenset()
            tape.health.append(Health(number, HealthCode.NO_OPERATORS, 1, _KINETO))
        for number, one in enumerate(members):
            if count := one.file.survivors.forgotten:
                tape.health.append(Health(number, HealthCode.NOT_READ, count, _TOO_MANY_TENSORS))
        return tape, members


def _latest_end_ns(header: FileHeader) -> int:
    """A process that was killed renewed its sign of life every second."""
    return header.end.wall_ns or max(header.start.wall_ns, header.alive_wall_ns) + 2 * 10**9


def _start_of_stretch(
    every: list[Followed], weights: list[tuple[Column, Column]], extent: Extent
) -> int:
    recently_ns = max(one.end_ns for one in every) - extent.longest_ns
    stepping = [one for one in every if one.pulse.ends]
    leaders = [one for one in stepping if not one.has_ended] or sorted(
        (one for one in stepping if one.end_ns >= recently_ns), key=lambda one: one.end_ns
    )[-1:]
    starts = [recently_ns, _since_ns(weights, extent.most_bytes)]
    ends = sorted(one.end_ns for one in every if one.has_ended and one.rank is None)
    starts += (ns + 1 for ns in ends[:-_MOST_ENDED][-1:])
    # Imports have ten times the stacks that steps have, and so make a look dear.
    if not extent.may_have_start:
        starts += (one.file.wall_ns(one.pulse.warm_from) for one in leaders if one.is_under_way)
    # Only a step in full has parts and operators.
    in_full = (
        one.file.wall_ns(tick) - _SPARE_NS for one in leaders if (tick := one.pulse.last_in_full)
    )
    return min([max(starts), *(one.steps_since_ns for one in leaders), *in_full])


def _since_ns(weights: Iterable[tuple[Column, Column]], most_bytes: int) -> int:
    """From when on the records have so many bytes; 0 if all of them have fewer."""
    times, sizes = map(np.concatenate, zip(*weights, strict=True))
    order = np.argsort(-times)
    beyond = order[np.cumsum(sizes[order]) > most_bytes]
    return int(times[beyond[0]]) if len(beyond) else 0
