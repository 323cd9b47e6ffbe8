"""How a job stands now, at a cost that does not grow with its age.

Each refresh reads what is new, and counts and times every step. Analysing every operator would
cost too much, so now and then a look is taken at the latest stretch, as `summary` would of a ring.
"""

import statistics
import time
from collections import deque
from dataclasses import replace
from pathlib import Path

from tapeline.analysis.watch.job import FOR_ONE_VIEW, USUAL, Followed, Job
from tapeline.analysis.watch.loaded import status_of
from tapeline.analysis.watch.look import Look, look_at
from tapeline.analysis.watch.rows import LIVE, NOTHING_YET, RUNNING, Member, Pace, Status
from tapeline.analysis.watch.verdicts import Verdicts
from tapeline.events import Process
from tapeline.model.choosing import choose, process_numbered, titled
from tapeline.model.job.loading import as_one_job
from tapeline.model.selection import Selection
from tapeline.readers.folder import TapeFolder
from tapeline.readers.opening import find_files, open_trace
from tapeline.schema.health import HealthCode

# Of a core: for everything; and for looks, however much reading what is new takes.
SHARE, LEAST_SHARE_OF_LOOKS = 0.03, 0.01
_SMALL_RING_BYTES = 64_000_000
INTERVAL, _LONGEST_INTERVAL = 1, 5
# The state and the stretch say these, and a stretch reads as a ring even where there is none.
_SAID_OTHERWISE = (
    HealthCode.LIVE,
    HealthCode.PAUSED,
    HealthCode.RING,
    HealthCode.PROCESSES_DROPPED,
)


class Allowance:
    """Says when the next look can be afforded. All that this thread does meanwhile counts."""

    def __init__(self) -> None:
        self._since = self._cpu_since = self._cost = 0.0

    @property
    def is_due(self) -> bool:
        passed, spent = time.monotonic() - self._since, time.thread_time() - self._cpu_since
        return self._cost <= max(passed * SHARE - spent, passed * LEAST_SHARE_OF_LOOKS)

    def charge(self, cpu_before: float) -> None:
        self._since, self._cpu_since = time.monotonic(), time.thread_time()
        self._cost = self._cpu_since - cpu_before


class Watcher:
    """`path` need not exist yet. With `process`, figures are that one's, once it is there."""

    def __init__(self, path: Path, process: int | None = None) -> None:
        self._path, self._process = path, process
        self._job, self._allowance = Job(TapeFolder(path)), Allowance()
        self._look: Look | None = None
        self._verdicts = Verdicts()
        self._looked_at: dict[Path, tuple[int, str]] = {}  # each file's last event and state
        self._numbers: dict[int, Path] = {}  # as the look has them
        self._found: dict[Path, tuple[Process, Pace | None]] = {}
        self._end_ns = 0
        self._poll_costs: deque[float] = deque(maxlen=4)
        self._passed: set[str] = set()
        self._imported: tuple[object, Status] = None, NOTHING_YET

    def status(self, at_once: bool = False) -> Status:
        """`at_once` is for a single view: it analyses a longer stretch, whatever that costs."""
        job = self._job
        before = time.thread_time()
        job.poll(self._process)
        self._poll_costs.append(time.thread_time() - before)
        if not job.followed:
            self._look, self._verdicts = None, Verdicts()
            status = self._status_of_whole(at_once) if job.folder.is_json else NOTHING_YET
            if at_once and not status.stretch:
                open_trace(self._path)  # which says what is wrong, unless it has just appeared
            return status
        has_ended = all(one.has_ended for one in job.followed.values())
        engines = (one.file.notes.facts.get("engine") for one in job.followed.values())
        if has_ended and "kineto" in engines:  # whose operators are saved at the end, as JSON
            return self._status_of_whole(at_once=True)
        if self._process is not None and job.pinned not in job.followed:
            if at_once or has_ended:
                process_numbered(open_trace(self._path, only_latest=True).processes, self._process)
            return NOTHING_YET
        is_last = at_once or has_ended
        milestones, earlier = self._milestones(), self._passed
        self._passed = milestones
        is_due = is_last or milestones != earlier or not self._is_look_valid()
        is_due = is_due or self._allowance.is_due
        if is_due and not (self._is_look_valid() and self._signs() == self._looked_at):
            before = time.thread_time()
            job.trim(FOR_ONE_VIEW if is_last else USUAL)
            self._take_look(is_last)
            self._allowance.charge(before)
        return self._status()

    @property
    def interval(self) -> float:
        """The seconds until the next refresh.

        A small ring defines all its names anew many times a second, and they are dear to read.
        It holds only so many, so reading it less often costs less.
        """
        headers = (one.file.header for one in self._job.followed.values())
        if not any(one.horizon and one.ring_bytes < _SMALL_RING_BYTES for one in headers):
            return INTERVAL
        affordable = statistics.mean(self._poll_costs) / (SHARE - LEAST_SHARE_OF_LOOKS)
        return min(max(INTERVAL, affordable), _LONGEST_INTERVAL)

    @property
    def title(self) -> str | None:
        """Of the process that was asked for."""
        if self._job.pinned in self._found:
            process = replace(self._found[self._job.pinned][0], process=self._process or 0)
            return f"process {titled(process)}"
        return None if self._process is None else f"process {self._process}"

    def _milestones(self) -> set[str]:
        """What is worth a look at once, when it begins or ceases to hold."""
        every = self._job.followed.values()
        paces = (one.pulse.pace(one.now) for one in every)
        holds = {
            "steps": any(one.is_under_way for one in every),
            "stall": any(pace and pace.is_stalled for pace in paces),
        }
        return {name for name in holds if holds[name]}

    def _signs(self) -> dict[Path, tuple[int, str]]:
        return {path: (one.file.last_event, one.state) for path, one in self._job.followed.items()}

    def _is_look_valid(self) -> bool:
        """A job can remove a file, and the processes after it then have other numbers."""
        if not self._look:
            return False
        main = self._look.stretch.process
        path = self._numbers[main]
        return path in self._job.followed and self._job.folder.numbers[path] == main

    def _take_look(self, is_last: bool) -> None:
        job = self._job
        events, followed = job.events()
        run, paths = as_one_job(events), [one.path for one in followed]
        if job.pinned:
            run = run.only(Selection(processes=[paths.index(job.pinned)]))
        numbers = [job.folder.numbers[path] for path in paths]
        is_whole = len(paths) == len(job.folder.numbers) and not any(
            one.file.horizon or one.file.header.dropped_files for one in followed
        )
        look = look_at(run, numbers, is_whole, [one.knows_step_numbers for one in followed])
        health = [one for one in look.health if one.code not in _SAID_OTHERWISE]
        self._look = Look(look.stretch, self._verdicts.after(look, is_last), health)
        self._found = {
            paths[one.process.process]: (one.process, followed[one.process.process].pace_by(one))
            for one in run.skeletons
        }
        self._numbers = dict(zip(numbers, paths, strict=True))
        self._looked_at, self._end_ns = self._signs(), max(one.end_ns for one in followed)

    def _status(self) -> Status:
        assert self._look
        job, (stretch, findings, health) = self._job, self._look
        chosen = [one for one in job.followed.values() if job.pinned in (None, one.path)]
        end_ns = max(one.end_ns for one in job.followed.values())
        stretch = replace(stretch, age_ns=max(0, end_ns - self._end_ns))
        return Status.of(list(map(self._member, chosen)), stretch, findings, health)

    def _member(self, one: Followed) -> Member:
        process, by_look = self._found.get(one.path, (None, None))
        pace = one.pulse.pace(one.now) or by_look
        if pace and one.state != LIVE:
            pace = replace(pace, silent_ns=None, is_stalled=False)
        return Member(
            self._job.folder.numbers[one.path],
            one.rank,
            process.name if process else None,
            one.state,
            pace,
            one.pulse.resident_bytes,
        )

    def _status_of_whole(self, at_once: bool) -> Status:
        """JSON can only be read whole, so the larger it is, the less often that is done."""
        files = find_files(self._path).files
        sizes = [(path, path.stat().st_size) for path in files if path.exists()]
        seen, status = self._imported
        is_news = sizes != seen or status.state in RUNNING
        if is_news and (at_once or not seen or self._allowance.is_due):
            before = time.thread_time()
            run = as_one_job(open_trace(self._path))
            status = status_of(run.only(choose(run, None, self._process)), is_whole_run=True)
            self._imported = sizes, status
            self._allowance.charge(before)
        return status
