"""Evaluation and rollouts in steps that were only timed, as far as their samples show them."""

from collections.abc import Callable, Iterable

import numpy as np

from tapeline.events import Column, Events, Samples
from tapeline.events.nesting import EVER, Intervals, rows_by
from tapeline.model.asides import named_stage
from tapeline.model.calls import ModelCalls
from tapeline.model.glossary import Glossary
from tapeline.model.sampled import Visits, visits_of
from tapeline.model.units import Asides, Loop, Stage

_OCCASIONAL = 1 / 3  # of the steps


class SampledAsides:
    """A model that is called from where no step in full calls it is not part of the steps."""

    def __init__(
        self, events: Events, glossary: Glossary, loop: Loop, calls: ModelCalls, asides: Asides
    ) -> None:
        """`calls` and `asides` are those of the loop's thread that were recorded in full."""
        self._events, self._glossary, self._loop = events, glossary, loop
        aside = Intervals(asides.start_ns, asides.end_ns).index_of(calls.start_ns)
        is_in_step = loop.steps.index_of(calls.start_ns) >= 0
        self._regular = set(calls.site[(aside < 0) & is_in_step].tolist())
        stages = asides.stage[aside[aside >= 0]].tolist()
        self._known = dict(zip(calls.site[aside >= 0].tolist(), map(Stage, stages), strict=True))
        self._usual = {one for site in self._regular for one in glossary.frames_of(site)}
        self._edges = np.unique(np.concatenate([*loop.steps, *loop.timed.times]))

    def within(self, times: Intervals, samples: Callable[[], Iterable[Samples]]) -> Asides:
        if not self._regular or not (forks := self._forks(times, samples)):
            return Asides.of()
        beneath = self._glossary.purposes.beneath(set(forks))
        (visits,) = visits_of(samples(), self._loop.thread, beneath)
        found = []
        for fork, rows in rows_by(visits.key).items():
            mine, stage = visits.take(rows), forks[fork]
            step = self._edges.searchsorted(mine.first_ns, "right")
            if stage or len(np.unique(step)) <= _OCCASIONAL * len(self._edges):
                start, end = self._whole_in_each(mine, step).both(times)
                stage = stage or Stage.EVALUATION
                columns = {"thread": self._loop.thread, "stage": stage}
                found.append(Asides.of(len(start), start_ns=start, end_ns=end, **columns))
        return Asides.joined(found)

    def _forks(
        self, times: Intervals, samples: Callable[[], Iterable[Samples]]
    ) -> dict[int, Stage]:
        """The lines at which the ways to other calls leave the usual ones. OTHER is no verdict."""
        glossary, sites = self._glossary, set[int]()
        for some in samples():
            is_mine = (some.thread == self._loop.thread) & (times.index_of(some.time_ns) >= 0)
            stacks = np.unique(some.stack[is_mine])
            stacks = stacks[glossary.of_sites("outermost_module")[stacks] != 0]
            sites.update(glossary.purposes.call_site[stacks].tolist())
        frames = self._events.frames
        shared = {(frames[one].file, frames[one].function) for one in self._usual}
        found: dict[int, Stage] = {}
        for site in sorted(sites - self._usual - {0}):
            fork = [one for one in glossary.frames_of(site) if one not in self._usual][-1]
            stage = self._known.get(site) or named_stage(self._events, glossary, site, shared)
            found[fork] = max(stage, found.get(fork, Stage.OTHER))
        return found

    def _whole_in_each(self, visits: Visits, step: Column) -> Intervals:
        """From a step's first visit to its last: a loop written in place leaves the line."""
        first = np.flatnonzero(np.diff(step, prepend=-1))
        last = np.append(first[1:], len(step)) - 1
        edges = np.concatenate([[-EVER], self._edges, [EVER]])
        until = edges[edges.searchsorted(visits.last_ns[last], "right")]
        start = np.maximum(visits.start_ns[first], edges[step[first]])
        return Intervals.merged(start, np.minimum(visits.end_ns[last], until))
