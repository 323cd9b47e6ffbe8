"""When a thread was in some part of the code, by its samples."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tapeline.events import Column, Columns, Int32s, Int64s, Samples
from tapeline.events.nesting import Intervals

# Samples are further apart than this only where the sampler itself was held up.
_LONGEST_REACH_NS = 20_000_000


@dataclass
class Visits(Columns):
    """Runs of one thread's samples that have the same key, in order."""

    key: Int32s
    first_ns: Int64s
    last_ns: Int64s
    # Halfway to the samples before and after.
    start_ns: Int64s
    end_ns: Int64s

    @property
    def surely(self) -> Intervals:
        found = Intervals(self.first_ns, self.last_ns)
        return found.take(found.end > found.start)

    @property
    def likely(self) -> Intervals:
        return Intervals.merged(self.start_ns, self.end_ns)


def visits_of(samples: Iterable[Samples], thread: int, *keys: Column) -> list[Visits]:
    """For each column of keys, which has one for every frame. Those that are 0 are left out."""
    found: list[list[Visits]] = [[] for _ in keys]
    for some in samples:
        some = some.take(some.thread == thread)
        some = some.take(np.argsort(some.time_ns, kind="stable"))
        times, reach = some.time_ns, (some.weight_ns // 2).clip(0, _LONGEST_REACH_NS)
        for parts, key in zip(found, keys, strict=True):
            each = Visits(
                key[some.stack].astype(np.int32), times, times, times - reach, times + reach
            )
            parts.append(_joined(each))
    return [_without_zeros(_joined(Visits.joined(parts))) for parts in found]


def _joined(visits: Visits) -> Visits:
    if not len(visits):
        return visits
    first = np.flatnonzero(np.append(True, visits.key[1:] != visits.key[:-1]))
    last = np.append(first[1:], len(visits)) - 1
    return visits.take(first).read_only(last_ns=visits.last_ns[last], end_ns=visits.end_ns[last])


def _without_zeros(visits: Visits) -> Visits:
    end_ns = np.append(visits.start_ns[1:], visits.end_ns[-1:])
    end_ns = end_ns.clip(visits.last_ns, visits.last_ns + _LONGEST_REACH_NS)
    return visits.read_only(end_ns=end_ns).take(visits.key != 0)
