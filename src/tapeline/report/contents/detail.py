"""Which spans a timeline shows one by one."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tapeline.analysis.scope import scopes
from tapeline.errors import ArgumentError
from tapeline.events import Column
from tapeline.events.kinds import FlowKind
from tapeline.events.nesting import Intervals
from tapeline.model.whole import Whole
from tapeline.report.contents.curves import notable_steps
from tapeline.report.contents.tracks import Tracks, tracks_of

_MOST_CHOSEN = 5_000_000
_AROUND_CHOSEN = 10_000


@dataclass(frozen=True)
class Timeline:
    tracks: Tracks
    whole_ns: tuple[int, int] | None  # a time in which nothing is merged, if elsewhere some may be


def fitted_timeline(whole: Whole, most: int) -> Timeline:
    """Every span if there are at most `most`, or else the longest and those of a typical step."""
    spans = whole.events.spans
    if len(spans) <= most:
        return Timeline(tracks_of(whole, np.ones(len(spans), bool), 0), None)
    # Each span that is kept can part two merged boxes, so a quarter of the room is for spans.
    room = most // 4
    if step := notable_steps(whole.run)[0]:
        in_step = (spans.start_ns < step.end_ns) & (spans.end_ns(slice(None)) > step.start_ns)
        launcher, launched = whole.events.flows.of_kind(FlowKind.LAUNCH)
        in_step[launched] |= in_step[launcher]
        if np.count_nonzero(in_step) <= room:
            return Timeline(tracks_of(whole, in_step, room), (step.start_ns, step.end_ns))
    return Timeline(tracks_of(whole, np.zeros(len(spans), bool), room), None)


def chosen_timeline(whole: Whole, is_chosen: Column, windows: Sequence[Intervals]) -> Timeline:
    """The chosen spans in an outline of the rest. `windows` are their times, by process."""
    if (count := np.count_nonzero(is_chosen)) > _MOST_CHOSEN:
        raise ArgumentError(
            f"Those steps have {count:,} spans, and a page holds {_MOST_CHOSEN:,}. "
            "Choose fewer steps, or export them to Perfetto."
        )
    main = windows[scopes(whole.run)[0].process]
    times = ((int(one.start[0]), int(one.end[0])) for one in (main, *windows) if len(one.start))
    return Timeline(tracks_of(whole, is_chosen, _AROUND_CHOSEN), next(times, None))
