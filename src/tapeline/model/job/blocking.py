"""When a thread was blocked in a send or a receive.

The range of one opens at the call and closes as its `wait()` returns, and the thread may do
anything between. So it was blocked only from the last sign of something else until it closed.
"""

import numpy as np

from tapeline.events import Column, nesting
from tapeline.events.kinds import HOST_WORK
from tapeline.events.traits import Trait
from tapeline.model.structure import Structure
from tapeline.schema.layout import SampleReason

# A thread that waits may show any other: it can spin, or wake and find no core.
_ELSEWHERE = (SampleReason.PYTHON, SampleReason.SLEEP, SampleReason.DISK)


def blocked_since(structure: Structure, rows: Column) -> Column:
    """For each of these ranges, by what this excerpt has. Of all excerpts, the latest is true."""
    spans, samples = structure.spans, structure.events.samples
    since, end = spans.start_ns[rows], spans.end_ns(rows)
    is_elsewhere = np.isin(samples.reason, _ELSEWHERE)
    is_work, is_transfer = structure.of_kind(*HOST_WORK), structure.with_trait(Trait.PEER_TRANSFER)
    for thread, mine in nesting.rows_by(spans.thread[rows]).items():
        is_here = spans.thread == thread
        signs = [
            spans.start_ns[is_here],
            spans.end_ns(is_here & is_transfer),
            samples.time_ns[is_elsewhere & (samples.thread == thread)],
        ]
        # An operator that ends with the range leaves no time to wait.
        for times, side in (
            (np.concatenate(signs), "left"),
            (spans.end_ns(is_here & is_work), "right"),
        ):
            times = np.sort(np.append(times, since[mine].min()))
            latest = (np.searchsorted(times, end[mine], side) - 1).clip(0)  # type: ignore[call-overload]
            since[mine] = np.maximum(since[mine], times[latest])
    return since
