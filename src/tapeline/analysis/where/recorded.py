"""How each process of a trace stands, from its open spans and its last samples."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tapeline.analysis.time.causes import cause_name
from tapeline.analysis.where.latest import samples_until, spans_at
from tapeline.analysis.where.rows import SILENT_NS, STILL_NS, Inside, Place, Spot, Standing
from tapeline.analysis.where.stacks import Stacks
from tapeline.events import NONE, Column, Events, Process, Samples, SpanFlag, Spans
from tapeline.events.kinds import Kind
from tapeline.events.nesting import EVER, Intervals, at, rows_by, with_ancestors
from tapeline.events.traits import Trait
from tapeline.model.job.calls import parsed
from tapeline.model.job.latest import resumed_at
from tapeline.schema.health import HealthCode
from tapeline.schema.layout import AwaitState

# The sampler writes down a waiting thread ten times a second, so one that is silent has ended.
_UNSAMPLED_NS = 1_000_000_000
_MOST_SPANS = 50
_SURELY_DEAD_NS = 600_000_000_000  # of silence, on a host that cannot be asked
_OF_TORCH = Trait.LOOP_RANGE | Trait.DDP_RANGE | Trait.COMMUNICATION
_LOSSES = (
    *(HealthCode.CUT_SHORT, HealthCode.DAMAGED, HealthCode.INTERNAL_ERROR),
    *(HealthCode.NO_OPERATORS, HealthCode.TOO_MANY_OPEN_SPANS),
)
IDLE_SHARE = 0.05  # of one core. Timers and the sampler take some of it


def begun(events: Events, times: Sequence[Intervals]) -> list[int]:
    """The processes that had begun by the last of their times."""
    pairs = zip(events.processes, times, strict=True)
    return [one.process for one, mine in pairs if (mine.end > one.start_ns).any()]


def as_they_were(events: Events, times: Sequence[Intervals]) -> Events:
    """With each process cut off at the last of its times, in which it was still running."""
    past, last_ns = Events(), np.array([int(one.end.max(initial=0)) - 1 for one in times])
    past.share_lists_of(events)
    past.processes = [
        replace(one, state="running", end_ns=ns, presence=None)
        if one.start_ns <= ns < one.end_ns
        else one
        for one, ns in zip(events.processes, last_ns.tolist(), strict=True)
    ]
    moments = list(enumerate(last_ns.tolist()))
    past.latest_spans = Spans.forest([spans_at(events, *one) for one in moments])
    past.samples = Samples.drained([samples_until(events, *one, STILL_NS) for one in moments])
    return past


def standings(events: Events, stacks: Stacks) -> list[Standing]:
    ending = _Ending(events, stacks)
    found = [ending.standing_of(process) for process in events.processes]
    goes_on = any(one.is_alive for one in found)
    for one in found:
        if presence := one.process.presence:
            is_recent = goes_on or presence.silent_ns < _SURELY_DEAD_NS
            one.may_live = presence.is_running or (is_recent and not presence.is_here)
    return found


class _Ending:
    def __init__(self, events: Events, stacks: Stacks) -> None:
        self._events, self._stacks, self._spans = events, stacks, events.latest_spans
        self._spans_of = rows_by(self._spans.thread)
        self._samples = Samples.drained(
            [samples_until(events, one.process, EVER, STILL_NS) for one in events.processes]
        )
        self._samples_of = rows_by(self._samples.thread)
        self._readings_of = rows_by(events.core_readings.process)
        self._threads_of: dict[int, list[int]] = defaultdict(list)
        for thread in sorted({*self._spans_of, *self._samples_of}):
            if events.threads[thread].device is None:
                self._threads_of[events.threads[thread].process].append(thread)
        self._processes_with: dict[str, set[int | None]] = defaultdict(set)
        for row in events.health:
            self._processes_with[row.code].add(row.process)
        awaits = events.awaits
        keys = zip(awaits.thread.tolist(), awaits.span_start_ns.tolist(), strict=True)
        self._await_of = {key: row for row, key in enumerate(keys)}
        self._is_open, self._is_aside = self._open_spans()

    def _open_spans(self) -> tuple[Column, Column]:
        """Which are open, and which of those are not on their thread's stack."""
        events, spans = self._events, self._spans
        resumed_ns = np.array([resumed_at(events.processes[one.process]) for one in events.threads])
        is_open = spans.has(SpanFlag.UNFINISHED) & (spans.start_ns >= at(resumed_ns, spans.thread))
        # Torch's ranges can begin in a generator too, and none of them stays open across a yield.
        is_users = events.labels.are(Kind.USER) & ~events.labels.have(_OF_TORCH)
        is_owned = is_open & spans.has(SpanFlag.HAS_OWNER) & is_users[spans.label]
        # But a send's stays open until it is waited for, whatever runs meanwhile.
        is_running = is_open & ~is_owned & ~events.labels.have(Trait.PEER_TRANSFER)[spans.label]
        for row in np.flatnonzero(is_owned).tolist():
            found = self._await_at(row)
            is_running[row] = found is not None and events.awaits.state[found] == AwaitState.RUNNING
        return is_open, is_owned & ~with_ancestors(is_running, spans.parent)

    def _await_at(self, row: int) -> int | None:
        return self._await_of.get((int(self._spans.thread[row]), int(self._spans.start_ns[row])))

    def standing_of(self, process: Process) -> Standing:
        # The file ends as at an exit when the program begins a recording of its own.
        if process.process in self._processes_with[HealthCode.OWN_RECORDING]:
            process = replace(process, state="stopped")
        threads = self._threads_of[process.process]
        is_sampled = any(len(self._samples_of[thread]) for thread in threads)
        standing = Standing(process, [], _now_ns(process, is_sampled))
        standing.has_crashed = process.process in self._processes_with[HealthCode.DIED]
        standing.has_losses = any(process.process in self._processes_with[one] for one in _LOSSES)
        for thread in threads if process.state not in ("paused", "exited") else ():
            standing.spots += [*self._thread(standing, thread), *self._coroutines(standing, thread)]
        if process.state == "live" and not standing.is_frozen:
            standing.idle_ns = self._idle_ns(process, threads)
        return standing

    def _thread(self, standing: Standing, thread: int) -> Iterator[Spot]:
        events, process, spans = self._events, standing.process, self._spans
        rows, samples = self._spans_of[thread], self._samples.take(self._samples_of[thread])
        opened = rows[self._is_open[rows] & ~self._is_aside[rows]]
        ended = rows[~spans.has(SpanFlag.UNFINISHED)[rows]]
        is_sampled = len(samples) > 0 and samples.time_ns[-1] > process.end_ns - _UNSAMPLED_NS
        is_main = events.is_main(thread) and not events.is_imported
        if not len(opened) and (
            process.state == "stopped" or not (is_sampled or (is_main and len(ended)))
        ):
            return

        place = self._place_in(standing, thread, opened)
        # The newest sign of where it is: a span's start or end, or a sample.
        since, stack = -1, 0
        if len(ended):
            last = ended[spans.end_ns(ended).argmax()]
            since, stack = int(spans.end_ns(last)), spans.stack[last]
            label = events.labels[spans.label[last]]
            is_stale = label.kind == Kind.GARBAGE_COLLECTION or process.ends_only_timed
            place.after = None if is_stale else label.name
        is_in_operator = (
            len(opened) > 0 and events.labels[spans.label[opened[-1]]].kind == Kind.OPERATOR
        )
        if len(opened) and (is_in_operator or spans.start_ns[opened[-1]] > since):
            since, stack = int(spans.start_ns[opened[-1]]), spans.stack[opened[-1]]
            place.after = None
        if is_sampled and samples.time_ns[-1] > since:
            if not (is_in_operator and stack):
                stack = samples.stack[-1]
                elsewhere = np.flatnonzero(samples.stack != stack)
                first = elsewhere[-1] + 1 if len(elsewhere) else 0
                since = max(since, int(samples.time_ns[first] - samples.weight_ns[first]))
            self._add_reason(place, samples.take(samples.time_ns > since))
        yield self._spot(standing, thread, place, int(stack), since)

    def _add_reason(self, place: Place, samples: Samples) -> None:
        """What it has mostly done of late. One that polls is found running now and then."""
        samples = samples.take(samples.time_ns > samples.time_ns[-1] - STILL_NS)
        sorts = samples.reason.astype(np.int64) * 2 + samples.running
        row = np.flatnonzero(sorts == np.bincount(sorts, samples.weight_ns + 1).argmax())[-1]
        place.is_waiting = not samples.running[row]
        place.reason = cause_name(NONE, int(samples.reason[row]))
        if samples.library[row]:
            place.library = self._events.labels[samples.library[row]].name

    def _coroutines(self, standing: Standing, thread: int) -> Iterator[Spot]:
        """One for each innermost span that is aside, with those around it."""
        spans, awaits, rows = self._spans, self._events.awaits, self._spans_of[thread]
        rows = rows[self._is_aside[rows]]
        for innermost in np.setdiff1d(rows, spans.parent[rows]).tolist():
            path = [innermost]
            while (parent := spans.parent[path[0]]) != NONE and self._is_aside[parent]:
                path.insert(0, parent)
            place = self._place_in(standing, thread, np.array(path))
            place.is_coroutine = True
            since, stack = spans.start_ns[innermost], spans.stack[innermost]
            # The outermost owner leads to whatever it awaits.
            if (found := self._await_at(path[0])) is not None:
                since, stack = max(since, awaits.since_ns[found]), awaits.stack[found]
                place.is_waiting = bool(awaits.state[found] == AwaitState.AWAITING) or None
            yield self._spot(standing, thread, place, int(stack), int(since))

    def _place_in(self, standing: Standing, thread: int, opened: Column) -> Place:
        events, process = self._events, standing.process
        place = Place(process.state, process.name, events.threads[thread].name)
        args: dict[str, Any] = {}
        for row in opened[-_MOST_SPANS:]:
            label = events.labels[self._spans.label[row]]
            place.inside.append(
                Inside(label.name, standing.now_ns - int(self._spans.start_ns[row]))
            )
            if label.kind == Kind.USER and not label.traits & _OF_TORCH:
                args |= parsed(label.args, dict)
        place.args = args or None
        return place

    def _spot(self, standing: Standing, thread: int, place: Place, stack: int, since: int) -> Spot:
        still_ns = max(0, standing.now_ns - since)
        place = replace(
            place, shortest_ns=still_ns, longest_ns=still_ns, **self._stacks.fields(stack)
        )
        return Spot(place, thread, self._events.is_main(thread), still_ns)

    def _idle_ns(self, process: Process, threads: list[int]) -> int:
        """Since it last used a core, wanted one, or began or ended a span."""
        readings = self._events.core_readings.take(self._readings_of[process.process])
        if not len(readings):
            return 0
        signs = [
            max(resumed_at(process), process.start_ns),
            readings.end_ns[0] - readings.dur_ns[0],
        ]
        signs += readings.end_ns[readings.own_ns > IDLE_SHARE * readings.dur_ns][-1:].tolist()
        spans, samples = self._spans, self._samples
        for thread in threads:
            rows = self._spans_of[thread]
            is_open = spans.has(SpanFlag.UNFINISHED)[rows]
            signs.append(np.where(is_open, spans.start_ns[rows], spans.end_ns(rows)).max(initial=0))
            rows = self._samples_of[thread]
            rows = rows[samples.time_ns[rows] > process.end_ns - STILL_NS]
            if samples.weight_ns[rows[samples.running[rows]]].sum() > STILL_NS / 5:
                return 0
        return max(0, process.end_ns - int(max(signs)))


def _now_ns(process: Process, is_sampled: bool) -> int:
    presence = process.presence
    if process.state != "live" or not presence or not process.epoch_ns:
        return process.end_ns
    unwritten_ns = max(0, presence.read_ns - process.epoch_ns - process.end_ns)
    if not is_sampled:  # and so nothing is written while it hangs
        return process.end_ns + unwritten_ns
    # The reader's clock may be another host's, so it counts only once the sampler stands still.
    stands_still = presence.halt or presence.silent_ns >= SILENT_NS
    return process.end_ns + (min(unwritten_ns, presence.silent_ns) if stands_still else 0)
