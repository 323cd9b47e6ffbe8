"""Work that a loop's thread does beside its steps: evaluation, rollouts and checkpoints."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from tapeline.events import NONE, Column, Events, Samples, nesting
from tapeline.events.nesting import EVER, Intervals, at
from tapeline.events.sums import groups_of
from tapeline.model.calls import ModelCalls
from tapeline.model.eras import eras_of
from tapeline.model.glossary import Glossary
from tapeline.model.landmarks import Landmark, Landmarks
from tapeline.model.purposes import Purpose
from tapeline.model.sampled import Visits, visits_of
from tapeline.model.units import Asides, Stage, Steps
from tapeline.schema.layout import Origin

_WORDS = re.compile("[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_EVALUATES = re.compile(r"(eval(uat\w+)?|val(id(at\w+)?)?|test(ing)?)\Z")
_GENERATES = re.compile(r"(generat(e|ion)|rollouts?)\Z")
_OCCASIONAL = 1 / 3  # of the steps from its first time to its last
_LEAST_CALLS = 3  # fewer are a dry run, or a batch that was skipped


class Sorted(NamedTuple):
    asides: Asides
    is_regular: Column  # for each of the thread's calls
    stage_of_step: Column  # where a step has nothing else, that of its calls; else OTHER


class AsideFinder:
    """For the thread of one loop. `calls` are that thread's."""

    def __init__(
        self,
        events: Events,
        glossary: Glossary,
        landmarks: Landmarks,
        loop: Steps,
        calls: ModelCalls,
    ) -> None:
        self._events, self._glossary, self._landmarks = events, glossary, landmarks
        self._loop, self._calls = loop, calls
        self._step = loop.steps.index_of(calls.start_ns)
        self._fetches = landmarks.times(Landmark.FETCH, loop.thread)
        ranges = landmarks.times(Landmark.OPTIMIZER_RANGE, loop.thread)
        self._training = ranges.union(landmarks.marks(Landmark.BACKWARD_PASS).intervals)

    def sort(self, samples: Callable[[], Iterable[Samples]], saving: Visits) -> Sorted:
        calls, steps = self._calls, self._loop.steps
        trains = bool(calls.is_trained.any())
        stage = self._stages_in_training() if trains else self._stages_of_other_models()
        is_regular = stage == Stage.OTHER
        busy = self._training.union(
            Intervals.merged(calls.start_ns[is_regular], calls.end_ns[is_regular])
        )
        # A program may count the batches of its evaluation as steps too.
        fills_step = ~is_regular & at(busy.within(steps) == 0, self._step)
        stage_of_step = np.zeros(len(steps.start), np.uint8)
        stage_of_step[self._step[fills_step]] = stage[fills_step]
        rows = np.flatnonzero(~is_regular & ~fills_step)
        busy = busy.union(Intervals.merged(calls.start_ns[fills_step], calls.end_ns[fills_step]))

        fences = busy.union(Intervals.merged(*(np.append(*steps),) * 2))
        fork = self._forks(is_regular)[rows] * (stage[rows] != Stage.INFERENCE)
        bursts, forks = self._bursts(calls.take(rows), stage[rows], fork, fences)
        wider = [self._with_fetches(bursts, fences)]
        if fork.any():
            beneath = self._glossary.purposes.beneath(set(fork.tolist()) - {0})
            (visits,) = visits_of(samples(), self._loop.thread, beneath)
            wider += [_beneath_forks(bursts, forks, visits, _pauses(bursts, calls.take(rows)))]
        bursts = _widened(bursts, wider, fences)
        checkpoints = self._checkpoints(saving, fences, calls)
        found = Asides.joined([_less(bursts, checkpoints, calls.start_ns), checkpoints])
        found = found.take(np.argsort(found.start_ns, kind="stable"))
        compiles = self._landmarks.marks(Landmark.COMPILATION).intervals
        has_compiled = compiles.within(Intervals(found.start_ns, found.end_ns)) > 0
        found = found.read_only(has_compiled=has_compiled)
        return Sorted(_with_items(found, calls), is_regular | fills_step, stage_of_step)

    def _is_occasional(self, rows: Column) -> bool:
        steps = np.unique(self._step[rows])
        steps = steps[steps != NONE]
        if len(steps) < 2:
            return not len(steps) or len(self._loop.numbers) * _OCCASIONAL >= 1
        if (
            len(self._training.start)
            and not self._training.within(self._loop.steps.take(steps)).any()
        ):
            return True
        return bool(len(steps) - 1 <= _OCCASIONAL * (steps[-1] - steps[0]))

    def _stages_of_other_models(self) -> Column:
        """In a loop that only calls models, those that it calls now and then stand apart."""
        stage = np.zeros(len(self._calls), np.uint8)
        if len(self._training.start):
            return stage  # it learns in a way that no call shows, so any may be part of that
        of_module = nesting.rows_by(self._calls.module).values()
        occasional = [rows for rows in of_module if self._is_occasional(rows)]
        for rows in occasional if len(occasional) < len(of_module) else ():
            stage[rows] = Stage.INFERENCE
        return stage

    def _stages_in_training(self) -> Column:
        """OTHER for a call that is part of training, as a teacher's is."""
        calls = self._calls
        _, key = groups_of(calls.site, calls.has_graph, calls.in_eval_mode)
        is_training = (np.bincount(key, calls.is_trained) * 2 >= np.bincount(key))[key]
        # One line can do both, where the program does not turn gradients off.
        unused = np.flatnonzero(is_training & ~calls.is_trained & (self._step != NONE))
        if len(unused) >= max(_LEAST_CALLS, 2 * len(np.unique(self._step[unused]))):
            is_training[unused] = False
        alike = nesting.rows_by(2 * key + is_training).values()
        stage = np.zeros(len(calls), np.uint8)
        if not is_training.any():
            return stage
        trained = calls.take(is_training)
        shared = {self._function(one) for one in self._frames_of(trained.site)}
        models = set(trained.model.tolist())
        switched = set(trained.module[~trained.in_eval_mode].tolist())
        for rows in (rows for rows in alike if not is_training[rows[0]]):
            these = calls.take(rows)
            is_known = int(these.model[0]) in models
            was_switched = these.in_eval_mode[0] and int(these.module[0]) in switched
            is_dry_run = these.start_ns[-1] < trained.start_ns[0] and not was_switched
            if named := named_stage(self._events, self._glossary, int(these.site[0]), shared):
                makes_batch = named == Stage.GENERATION and self._is_one_batch(rows, trained)
                stage[rows] = Stage.OTHER if makes_batch else named
            elif is_dry_run and len(rows) < _LEAST_CALLS:
                continue
            elif self._is_occasional(rows) or (
                was_switched and not self._shares_batch(these, trained)
            ):
                known = Stage.GENERATION if self._acts(these, trained) else Stage.EVALUATION
                stage[rows] = known if is_known else Stage.INFERENCE
            elif is_known and self._acts(these, trained) and self._is_repeated(rows, trained):
                stage[rows] = Stage.GENERATION
        return stage

    def _is_one_batch(self, rows: Column, trained: ModelCalls) -> bool:
        """As a GAN's generator makes for each step."""
        is_alike = np.median(self._calls.items[rows]) == np.median(trained.items) > 0
        is_once = len(rows) == len(np.unique(self._step[rows]))
        return bool(is_alike and is_once and not self._is_occasional(rows))

    def _is_repeated(self, rows: Column, trained: ModelCalls) -> bool:
        """Several times a step, of a module that learns, with batches whose size is known."""
        calls = self._calls
        is_learner = calls.module[rows[0]] in trained.module and calls.items[rows].all()
        return bool(is_learner and len(rows) >= 2 * len(np.unique(self._step[rows])))

    def _acts(self, these: ModelCalls, trained: ModelCalls) -> bool:
        """Rollouts make what is learnt from, so they come first; and they act on a few states."""
        comes_first = these.start_ns[0] < trained.start_ns[0] < these.start_ns[-1]
        items, trained_items = np.median(these.items), np.median(trained.items)
        is_like = items < trained_items if items else these.start_ns[-1] < trained.start_ns[-1]
        fetched = np.count_nonzero(np.diff(self._fetches.start.searchsorted(these.start_ns)))
        return bool(comes_first and is_like and 2 * fetched < len(these))

    def _shares_batch(self, these: ModelCalls, trained: ModelCalls) -> bool:
        """As calls do that make the targets for the training call that follows."""
        if (these.start_ns[[0, -1]] > trained.start_ns[[0, -1]]).all():
            return False
        if np.median(these.items) == np.median(trained.items) > 0 and not len(self._fetches.start):
            return True
        following = trained.start_ns.take(
            trained.start_ns.searchsorted(these.start_ns), mode="clip"
        )
        mine, theirs = (self._fetches.start.searchsorted(t) for t in (these.start_ns, following))
        fetched_ns = at(self._fetches.start, mine - 1, -EVER)
        is_fresh = fetched_ns >= at(self._loop.steps.start, self._loop.steps.index_of(following))
        return bool(((mine == theirs) & is_fresh).mean() > 0.5)

    def _frames_of(self, sites: Column) -> set[int]:
        return {one for site in np.unique(sites).tolist() for one in self._glossary.frames_of(site)}

    def _function(self, frame: int) -> tuple[str, str]:
        return self._events.frames[frame].file, self._events.frames[frame].function

    def _forks(self, is_regular: Column) -> Column:
        """For each call, the line at which the way to it leaves the ways to all regular calls."""
        usual = self._frames_of(self._calls.site[is_regular])
        sites, index = np.unique(self._calls.site, return_inverse=True)
        forks = (
            next((one for one in reversed(self._glossary.frames_of(site)) if one not in usual), 0)
            for site in sites.tolist()
        )
        return np.fromiter(forks, np.int32).take(index)

    def _bursts(
        self, calls: ModelCalls, stage: Column, fork: Column, fences: Intervals
    ) -> tuple[Asides, tuple[Column, Column]]:
        """Calls that follow one another, with the forks of each burst's first and last."""
        if not len(calls):
            return Asides.of(), (fork, fork)
        position, parted = (
            np.arange(len(calls)),
            np.diff(fences.start.searchsorted(calls.start_ns, "right")) != 0,
        )
        # Outside the steps, anything may lie between two calls that do not take turns.
        is_outside = self._loop.steps.index_of(calls.start_ns) == NONE
        era = eras_of(position, np.where(fork, fork, -calls.site), len(calls))
        parted |= is_outside[1:] & (np.diff(era) != 0)
        # A model that scores what was generated or evaluated is part of that.
        leads = np.append(True, parted) | (stage != Stage.INFERENCE)
        stage = stage[np.maximum.accumulate(position * leads)]
        parted |= np.diff(stage) != 0
        parted |= (stage[1:] == Stage.INFERENCE) & (np.diff(calls.model) != 0)
        first = np.flatnonzero(np.append(True, parted))
        last = np.append(first[1:], len(calls)) - 1
        bursts = Asides.of(
            len(first),
            thread=self._loop.thread,
            start_ns=calls.start_ns[first],
            end_ns=calls.end_ns[last],
            stage=stage[first],
            module=calls.module[first],
        )
        return bursts, (fork[first], fork[last])

    def _with_fetches(self, bursts: Asides, fences: Intervals) -> Intervals:
        """One that fetches batches has also fetched its first, and asked once more at its end."""
        fetches = self._fetches
        first, end = (fetches.start.searchsorted(t) for t in (bursts.start_ns, bursts.end_ns))
        has_own = (end > first) & (bursts.stage != Stage.INFERENCE)
        next_fence = np.append(fences.start, EVER)[fences.start.searchsorted(bursts.end_ns)]
        has_last = fetches.start.searchsorted(next_fence) - end > (next_fence != EVER)
        return Intervals(
            at(fetches.start, np.where(has_own, first - 1, NONE), EVER),
            at(fetches.end, np.where(has_own & has_last, end, NONE), -EVER),
        )

    def _checkpoints(self, saving: Visits, fences: Intervals, calls: ModelCalls) -> Asides:
        taken = fences.union(Intervals.merged(calls.start_ns, calls.end_ns)).union(self._fetches)
        times = saving.likely.without(taken)
        seen = np.unique(times.index_of(np.append(saving.first_ns, saving.last_ns)))
        start, end = times.take(seen[seen != NONE])
        columns = {"thread": self._loop.thread, "stage": Stage.CHECKPOINT}
        return Asides.of(len(start), start_ns=start, end_ns=end, **columns)


def named_stage(
    events: Events, glossary: Glossary, site: int, shared: set[tuple[str, str]]
) -> Stage:
    """What the names of the functions that led to a call say, but for those in `shared`."""
    words: set[str] = set()
    for index in glossary.frames_of(site):
        frame = events.frames[index]
        if frame.origin != Origin.RUNTIME and (frame.file, frame.function) not in shared:
            words.update(map(str.lower, _WORDS.findall(frame.function)))
    if glossary.purposes.are(Purpose.RUNS_TESTS)[site]:
        words -= {"test", "testing"}
    for stage, pattern in ((Stage.EVALUATION, _EVALUATES), (Stage.GENERATION, _GENERATES)):
        if any(map(pattern.match, words)):
            return stage
    return Stage.OTHER


def _pauses(bursts: Asides, calls: ModelCalls) -> Column:
    """For a rollout, the usual time between two calls: the environment answers the last one too."""
    burst = Intervals(bursts.start_ns, bursts.end_ns).index_of(calls.start_ns)
    is_rollout = bursts.stage == Stage.GENERATION
    is_pair = (np.diff(burst) == 0) & at(is_rollout, burst[1:])
    pauses = (calls.start_ns[1:] - calls.end_ns[:-1])[is_pair]
    return np.where(is_rollout, int(np.median(pauses)) if len(pauses) else 0, 0)


def _beneath_forks(
    bursts: Asides, forks: tuple[Column, Column], visits: Visits, pause_ns: Column
) -> Intervals:
    """From when and until when the thread was seen beneath the line that led to each."""
    before = visits.first_ns.searchsorted(bursts.start_ns, "right") - 1
    begins = at(visits.end_ns, before, -EVER) >= bursts.start_ns
    begins &= at(visits.key, before) == forks[0]
    after = visits.last_ns.searchsorted(bursts.end_ns)
    after[after == len(visits)] = NONE
    goes_on = at(visits.start_ns, after, EVER) <= bursts.end_ns
    goes_on &= at(visits.key, after) == forks[1]
    end_ns = at(visits.last_ns, np.where(goes_on, after, NONE), -EVER)
    never_left = goes_on & (at(visits.start_ns, after, EVER) < bursts.end_ns - pause_ns)
    return Intervals(
        at(visits.first_ns, np.where(begins, before, NONE), EVER),
        np.where(never_left, end_ns, np.maximum(end_ns, bursts.end_ns + pause_ns)),
    )


def _widened(bursts: Asides, wider: list[Intervals], fences: Intervals) -> Asides:
    """As far as any of these says, but neither over a fence nor into a neighbour."""
    if not len(bursts):
        return bursts
    following = fences.start.searchsorted(bursts.start_ns, "right")
    latest = np.minimum(
        np.append(fences.start, EVER)[following], np.append(bursts.start_ns[1:], EVER)
    )
    end_ns = np.max([bursts.end_ns, *(one.end for one in wider)], 0).clip(max=latest)
    earliest = np.maximum(at(fences.end, following - 1, -EVER), np.append(-EVER, end_ns[:-1]))
    start_ns = np.min([bursts.start_ns, *(one.start for one in wider)], 0).clip(earliest)
    return bursts.read_only(start_ns=start_ns, end_ns=end_ns).take(end_ns > start_ns)


def _less(bursts: Asides, checkpoints: Asides, call_ns: Column) -> Asides:
    """What is left of them, where that still has a call in it."""
    saving = Intervals(checkpoints.start_ns, checkpoints.end_ns)
    whole = Intervals(bursts.start_ns, bursts.end_ns)
    start, end = whole.without(saving)
    left = bursts.take(whole.index_of(start)).read_only(start_ns=start, end_ns=end)
    return left.take(call_ns.searchsorted(end) > call_ns.searchsorted(start))


def _with_items(asides: Asides, calls: ModelCalls) -> Asides:
    """Each one's items are those that its first module was called with."""
    aside = Intervals(asides.start_ns, asides.end_ns).index_of(calls.start_ns)
    rows = np.flatnonzero(at(asides.module, aside, NONE) == calls.module)
    items = np.bincount(aside[rows], calls.items[rows], len(asides)).astype(np.int64)
    return asides.read_only(items=items)
