"""Which steps a recording with gaps holds whole, and which of the program's steps they are."""

import numpy as np

from tapeline.events import Column, Points, Process
from tapeline.events.nesting import Intervals


def whole_steps(
    edges: Column, process: Process, counts: Points, edges_are_starts: bool
) -> tuple[Intervals, Column]:
    """The steps between `edges`, and their numbers.

    `edges_are_starts` is for edges that are seen as a step begins, and not as one ends.
    """
    ends_paused = any(paused == process.end_ns for paused, _ in process.gaps)
    if ends_paused and len(counts) and not edges_are_starts and counts.time_ns[-1] > edges[-2]:
        # torch's own profiler takes long to stop, and does so within the last step's range.
        edges = np.append(edges[:-1], min(edges[-1], counts.time_ns[-1]))
    start, end = edges[:-1].copy(), edges[1:]
    numbers = _numbers(edges, process, counts)
    is_whole = numbers >= (process.first_step or 0)
    for paused, resumed in process.gaps:
        is_whole &= (end <= paused) | (start >= resumed)
        is_leading, is_trailing = resumed == process.start_ns, paused == process.end_ns
        if is_leading and len(counts) and counts.value[0] == process.first_step:
            # The recording began with this step, once tapeline had set itself up.
            start[0] = start[0] if edges_are_starts else min(counts.time_ns[0], end[0])
        elif is_trailing:
            has_next_begun = len(counts) and counts.time_ns[-1] >= end[-1]
            is_whole[-1] &= bool(has_next_begun or not edges_are_starts)
        elif is_leading or edges_are_starts:
            is_whole[np.flatnonzero(start >= resumed)[:1]] = False
    numbers = numbers[is_whole] if len(counts) else np.arange(is_whole.sum())
    return Intervals(start[is_whole], end[is_whole]), numbers


def _numbers(edges: Column, process: Process, counts: Points) -> Column:
    """Between two gaps they are consecutive, and the recorder's last count there ties them down."""
    numbers = np.arange(len(edges) - 1)
    resumes = np.array([resumed for _, resumed in process.gaps if resumed < process.end_ns])
    window = np.searchsorted(resumes, counts.time_ns, "right")
    for row in np.flatnonzero(np.diff(window, append=-1)):
        if not 0 <= counts.value[row] < 2**31 - len(edges):
            continue
        nearest = np.abs(edges - counts.time_ns[row]).argmin()
        first = np.searchsorted(np.searchsorted(resumes, edges[1:], "right"), window[row])
        tied = np.arange(first, len(numbers)) + int(counts.value[row]) - nearest
        if not first or not len(tied) or tied[0] > numbers[first - 1]:
            numbers[first:] = tied
    return numbers
