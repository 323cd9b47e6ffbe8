"""Which spans a timeline shows one by one."""

from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from tapeline.analysis.scope import scopes
from tapeline.errors import ArgumentError
from tapeline.events import Column
from tapeline.events.kinds import FlowKind
from tapeline.model.run import Run
from tapeline.model.selected import Selected, Shown
from tapeline.model.sheets import Choice
from tapeline.report.contents.curves import notable_steps
from tapeline.report.contents.merging import Lengths
from tapeline.report.contents.tracks import Tracks, tracks_of

_MOST_CHOSEN = 5_000_000
_AROUND_CHOSEN = 10_000


@dataclass(frozen=True)
class Timeline:
    tracks: Tracks
    whole_ns: tuple[int, int] | None  # a time in which nothing is merged, if elsewhere some may be


def span_count(run: Run) -> int:
    return Selected(run).first_id(len(run.events.processes))


def fitted_timeline(run: Run, most: int) -> Timeline:
    """Every span if there are at most `most`, or else the longest and those of a typical step."""
    everything = Selected(run)
    if (total := span_count(run)) <= most:
        return Timeline(tracks_of(everything, _none, Lengths(), 0), None)
    # Each span that is kept can part two merged boxes, so a quarter of the room is for spans.
    room = most // 4
    if step := notable_steps(run)[0]:

        def in_step(shown: Shown) -> Column:
            spans = shown.spans
            found = (spans.start_ns < step.end_ns) & (spans.end_ns(slice(None)) > step.start_ns)
            launcher, launched = shown.structure.events.flows.of_kind(FlowKind.LAUNCH)
            found[launched] |= found[launcher]
            return np.asarray(found)

        if total - len(rest := lengths_beside(everything, in_step)) <= room:
            return Timeline(
                tracks_of(everything, in_step, rest, room), (step.start_ns, step.end_ns)
            )
    return Timeline(tracks_of(everything, _none, lengths_beside(everything, _none), room), None)


def chosen_timeline(selected: Selected) -> Timeline:
    """The selected spans in an outline of the rest."""
    run, wanted = selected.run, attrgetter("is_selected")
    rest = lengths_beside(selected, wanted)
    selected.require(count := span_count(run) - len(rest), "spans")
    if count > _MOST_CHOSEN:
        raise ArgumentError(
            f"Those steps have {count:,} spans, and a page holds {_MOST_CHOSEN:,}. "
            "Choose fewer steps, or export them to Perfetto."
        )
    windows = selected.times[scopes(run)[0].process], *selected.times
    times = ((int(one.start[0]), int(one.end[0])) for one in windows if len(one.start))
    return Timeline(tracks_of(selected, wanted, rest, _AROUND_CHOSEN), next(times, None))


def lengths_beside(selected: Selected, wanted: Choice) -> Lengths:
    """Of all the run's spans that are not wanted."""
    found = Lengths()
    for process in selected.run.processes:
        for shown in selected.windows(process, "measuring the spans"):
            found.add(shown.spans.dur_ns[shown.is_new & ~wanted(shown)])
            del shown  # before the next is read
    return found


def _none(shown: Shown) -> Column:
    return np.zeros(len(shown.spans), bool)
