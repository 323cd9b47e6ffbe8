"""Reads the points of a tape that no table shows."""

from pathlib import Path

import numpy as np

from tapeline.readers.opening import open_trace


def points(tape, kind):
    events = open_trace(Path(tape))
    found = events.points.take(events.labels.are(kind)[events.points.label])
    return events, found.take(np.argsort(found.time_ns, kind="stable"))
