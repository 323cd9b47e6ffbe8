"""Counts and times every step of a process as it ends, and tells when the next is overdue."""

from collections import deque
from collections.abc import Iterable

import numpy as np

from tapeline.analysis.watch.rows import Pace
from tapeline.events import Column, Points, Process
from tapeline.events.nesting import EVER, rows_by
from tapeline.model import boundaries
from tapeline.readers.tape.recent import RecentFile
from tapeline.schema.layout import LabelKind
from tapeline.schema.steps import DETAIL_NAMES, Sign

LEAST_SILENCE_NS = 3_000_000_000
TIMES_THE_USUAL = 5
_REMEMBERED, _FOR_THE_MEDIAN, _SHOWN = 10_000, 100, 40
FIRST_STEPS = 3  # that may be warm-up
_MOST_ENDS = 16
_MOST_LOOPS = 64
_BY_CALLS = 0  # less sure than any `Sign`


def pace_of(lengths_ns: Column, silent_ns: int | None, count: int | None = None) -> Pace:
    """Of steps of these lengths. A pause that has come twice, as for evaluations, is usual too."""
    usual_ns = round(np.median(lengths_ns[-_FOR_THE_MEDIAN:])) if len(lengths_ns) else None
    is_stalled = False
    if silent_ns and usual_ns and len(lengths_ns) > 1:
        twice_ns = np.partition(lengths_ns, -2)[-2]
        is_stalled = silent_ns > max(LEAST_SILENCE_NS, TIMES_THE_USUAL * usual_ns, 1.5 * twice_ns)
    latest_ns = lengths_ns[-_SHOWN:].tolist()
    timed = len(lengths_ns), int(lengths_ns.sum())
    return Pace("step", count, *timed, usual_ns, latest_ns, silent_ns, bool(is_stalled), False)


class Pulse:
    """Goes by the recorder's counts of steps; without any, by the calls of outermost modules."""

    def __init__(self, file: RecentFile) -> None:
        self._file = file
        self.resident_bytes: int | None = None
        self._calls = self._last_call = 0
        self.last_in_full = 0  # when the last step began that only timed ones have followed
        self._start_over(_BY_CALLS)

    def _start_over(self, sign: int) -> None:
        self._sign, self._timed, self._timed_ns, self._of_ended_loops = sign, 0, 0, 0
        self._loops: dict[str, Points] = {}  # each one's last counts; times are ticks
        self._lengths_ns: Column = np.zeros(0, np.int64)
        self.ends: deque[int] = deque(maxlen=_MOST_ENDS)  # in ticks
        self.warm_from = 0  # the end of the first few

    @property
    def counts_steps(self) -> bool:
        return self._sign != _BY_CALLS

    def take(self, points: Column) -> None:
        """New records, in order of time."""
        counts: dict[str, list[Column]] = {}
        calls, resident = [np.zeros(0, np.int64)], []
        for label, rows in rows_by(points["label"].astype(np.int64)).items():
            kind, name = self._file.notes.label(label) or (None, "")
            if kind == LabelKind.STEP_COUNT:
                counts.setdefault(name, []).append(rows)
            elif kind == LabelKind.BATCH:
                calls.append(points["tick"][rows])
            elif kind == LabelKind.RESIDENT:
                resident.append(rows[-1])
        if resident:
            self.resident_bytes = int(np.nan_to_num(points["value"][max(resident)]).clip(0, 2**62))
        if self._file.notes.facts.get("worker"):  # its transforms may be modules
            return
        if (surest := max(map(_sign_of, counts), default=_BY_CALLS)) > self._sign:
            self._start_over(surest)
        ends = [np.array(list(self.ends)[-2:], np.int64)]
        for name, parts in counts.items():
            if _sign_of(name) == self._sign != _BY_CALLS:
                mine = points[np.sort(np.concatenate(parts))]
                ends.append(mine["tick"][mine["value"] == np.floor(mine["value"])])
                self._count(name, Points.of(time_ns=mine["tick"], value=mine["value"]))
        for rows in counts.get(DETAIL_NAMES[False], ()):
            turned = points["tick"][rows][points["value"][rows] == 0].max(initial=0)
            before = np.sort(np.concatenate(ends))
            self.last_in_full = max(
                [self.last_in_full, *before[before <= turned][-2:][:1].tolist()]
            )
        if len(ticks := np.sort(np.concatenate(calls))):
            if self._sign == _BY_CALLS:
                self._count(
                    "", Points.of(time_ns=ticks, value=np.arange(len(ticks)) + self._calls + 1)
                )
            self._calls, self._last_call = self._calls + len(ticks), int(ticks[-1])

    def _count(self, loop: str, news: Points) -> None:
        earlier = self._loops.pop(loop, Points.of())
        counts = Points.joined([earlier, news])
        process = Process(0, end_ns=EVER, gaps=list(self._gaps()))
        found = boundaries.settled(counts, process)
        steps, _ = boundaries.whole_steps(found, process)
        lengths_ns = ((steps.end - steps.start) * self._file.ns_per_tick).astype(np.int64)
        self._timed += len(lengths_ns)
        self._timed_ns += int(lengths_ns.sum())
        self._lengths_ns = np.append(self._lengths_ns, lengths_ns)[-_REMEMBERED:]
        seen = earlier.time_ns.min(initial=EVER) if len(earlier) else -EVER
        ends = found.time_ns[found.time_ns > seen]
        if len(self.ends) < FIRST_STEPS <= len(self.ends) + len(ends):
            self.warm_from = int(ends[FIRST_STEPS - len(self.ends) - 1])
        self.ends.extend(ends[-_MOST_ENDS:].tolist())
        # The last end, from which the next step is timed, and the last word on the step after it.
        is_kept = np.isin(counts.time_ns, [*found.time_ns[-1:], counts.time_ns[-1]])
        self._loops[loop] = counts.take(is_kept)
        if len(self._loops) > _MOST_LOOPS:
            self._of_ended_loops += _finished(self._loops.pop(next(iter(self._loops))))

    def _gaps(self) -> Iterable[tuple[int, int]]:
        """Each as a moment at its end, which is enough to part the counts on either side."""
        resumes = (tick for tick, is_resume in self._file.notes.switches if is_resume)
        return sorted((tick - 1, tick) for tick in (*resumes, self._file.missed_until) if tick)

    def pace(self, now: int | None) -> Pace | None:
        """`now` is a tick, or None if the process does not record."""
        if not self.ends:
            return None
        resumed = max((tick for tick, _ in self._file.notes.switches), default=0)
        since, ns_per_tick = max(resumed, *self.ends), self._file.ns_per_tick
        silent_ns = None if now is None else max(0, round((now - since) * ns_per_tick))
        count = self._of_ended_loops + sum(map(_finished, self._loops.values()))
        found = vars(pace_of(self._lengths_ns, silent_ns, count))
        found |= {"timed": self._timed, "timed_ns": self._timed_ns}
        if self._sign == _BY_CALLS:
            found["unit"] = "call"
        elif now is not None and found["is_stalled"]:
            found["still_calls"] = (now - self._last_call) * ns_per_tick < LEAST_SILENCE_NS
        return Pace(**found)


def _sign_of(name: str) -> int:
    return next((sign for sign in Sign if sign.names(name)), _BY_CALLS)


def _finished(counts: Points) -> int:
    return int(np.nan_to_num(counts.value[-1]).clip(0, 2**62))
