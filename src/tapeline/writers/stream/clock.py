"""From ticks to time, for times that are written down before the next anchor is known."""

import numpy as np

from tapeline.events import Column
from tapeline.schema.file_header import Anchor

_STEERING_NS = 500_000_000  # an error is worked off within about so long
_MOST_STEERING = 0.001  # of the rate, so that no span's length is off by more
_FAR = 2.0**55


class SteeredClock:
    """Never changes its answer for a tick, so what nests in ticks nests in the file."""

    def __init__(self, calibration: Anchor, start: Anchor, start_ns: int) -> None:
        self._calibration, self._start, self._start_ns = calibration, start, start_ns
        self._latest = start
        self._newest_tick = 0.0  # that was converted; all count from the start
        self._ticks, self._ns = np.zeros(1), np.zeros(1)
        self._aim(self._rate())

    def learn(self, anchors: list[Anchor]) -> None:
        self._latest = max([self._latest, *anchors])
        tick, rate = self._newest_tick, self._rate()
        if tick <= self._ticks[-2]:  # it is still steering
            return
        ns = float(np.interp(tick, self._ticks, self._ns))
        true_ns: float = self._latest.monotonic_ns - self._start.monotonic_ns
        true_ns += (tick + self._start.tick - self._latest.tick) * rate
        self._ticks[-1], self._ns[-1] = tick, ns
        steering = np.clip((true_ns - ns) / _STEERING_NS, -_MOST_STEERING, _MOST_STEERING)
        self._aim(rate, float(steering))

    def ns(self, ticks: Column) -> Column:
        since = ticks - self._start.tick
        self._newest_tick = max(self._newest_tick, float(since.max(initial=0)))
        return np.interp(since, self._ticks, self._ns).astype(np.int64) + self._start_ns

    def ns_at(self, tick: int) -> int:
        return int(self.ns(np.array([tick]))[0])

    def from_monotonic(self, ns: Column) -> Column:
        return (ns - self._start.monotonic_ns + self._start_ns).clip(0)

    def _rate(self) -> float:
        first, last = self._calibration, self._latest
        return (last.monotonic_ns - first.monotonic_ns) / (last.tick - first.tick)

    def _aim(self, rate: float, steering: float = 0) -> None:
        """Go on from the last point: steered for a while, and then at the plain rate."""
        steered = _STEERING_NS / rate
        tick, ns = self._ticks[-1] + steered, self._ns[-1] + _STEERING_NS * (1 + steering)
        self._ticks = np.append(self._ticks, [tick, tick + _FAR / rate])
        self._ns = np.append(self._ns, [ns, ns + _FAR])
