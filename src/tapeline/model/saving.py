"""A checkpoint's work on its file, which lies around the call that saves: open, fsync, rename."""

from collections.abc import Callable, Iterable

import numpy as np

from tapeline.events import NONE, Column, Events, Samples
from tapeline.model.sampled import Visits, visits_of
from tapeline.schema.layout import SampleReason

_FILE_MODULES = ("io", "posix", "nt")
_MOST = 0.75


def with_file_work(
    events: Events,
    samples: Callable[[], Iterable[Samples]],
    thread: int,
    saves: Column,
    is_eligible: Column,
) -> Visits:
    """The saves, and the lines that work on files next to a save and seldom otherwise.

    The columns have a value for every frame.
    """
    on_files = _work_on_files(events, samples(), thread) & is_eligible
    frames = np.arange(len(saves))
    (visits,) = visits_of(samples(), thread, np.where(saves, NONE, frames * on_files))
    run, is_save = visits.likely.index_of(visits.first_ns), visits.key == NONE
    is_beside, lengths = np.isin(run, run[is_save]), visits.end_ns - visits.start_ns
    _, line = np.unique(visits.key, return_inverse=True)
    belongs = np.bincount(line, lengths * is_beside) >= _MOST * np.bincount(line, lengths)
    return visits.take(is_beside & belongs[line])


def _work_on_files(events: Events, samples: Iterable[Samples], thread: int) -> Column:
    """For each frame, whether most of its samples are in the disk's or the filesystem's hands."""
    votes = np.zeros(len(events.frames))
    for some in samples:
        some = some.take((some.thread == thread) & (some.reason != SampleReason.UNKNOWN))
        libraries = np.unique(some.library).tolist()
        of_files = [one for one in libraries if events.labels[one].name in _FILE_MODULES]
        is_on_files = (some.reason == SampleReason.DISK) | np.isin(some.library, of_files)
        votes += np.bincount(some.stack, np.where(is_on_files, 1, -1), len(votes))
    return votes > 0
