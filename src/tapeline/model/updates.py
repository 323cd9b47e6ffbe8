"""Updates of weights that a program writes by hand, with no optimizer."""

import numpy as np

from tapeline.events import NONE
from tapeline.events.nesting import EVER, at
from tapeline.model.landmarks import Landmark, Landmarks, Marks


def updates_by_hand(landmarks: Landmarks) -> Marks:
    """Each is from the first change in place after a backward pass to the last.

    What comes after the next batch or forward pass is none.
    """
    changes, passes = landmarks.marks(Landmark.UPDATE), landmarks.marks(Landmark.BACKWARD_PASS)
    if not len(changes) or not len(passes) or len(landmarks.marks(Landmark.OPTIMIZER_STEP)):
        return Marks.of()
    thread, ends = int(np.bincount(changes.thread).argmax()), passes.intervals.end
    changes = changes.take(changes.thread == thread)
    later = (
        landmarks.times(what, thread).start for what in (Landmark.FORWARD_PASS, Landmark.FETCH)
    )
    resumed = np.sort(np.concatenate(list(later)))
    after = ends.searchsorted(changes.start_ns, "right") - 1
    follows = resumed.searchsorted(at(ends, after)) == resumed.searchsorted(changes.start_ns)
    changes, after = changes.take(follows & (after != NONE)), after[follows & (after != NONE)]
    is_first, is_last = np.diff(after, prepend=NONE) > 0, np.diff(after, append=EVER) > 0
    # Those that stop early were something else.
    if is_last.sum() < 2 or 2 * after[-1] < len(ends) - 1:
        return Marks.of()
    return changes.take(is_first).read_only(end_ns=changes.end_ns[is_last])
