"""Interleaved timing, and the table that every benchmark prints."""

import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

Measured = TypeVar("Measured")


class Estimate(NamedTuple):
    """A median, and the interval that holds the true one 19 times in 20."""

    median: float
    low: float
    high: float

    def said(self, unit: str) -> str:
        return f"{self.median:.3g}{unit} [{self.low:.3g} to {self.high:.3g}]"


def median_of(values: Sequence[float]) -> Estimate:
    """The interval goes by ranks, and so assumes nothing of the noise."""
    ordered = sorted(values)
    rank = max(0, math.floor(len(ordered) / 2 - 0.98 * math.sqrt(len(ordered))) - 1)
    return Estimate(statistics.median(ordered), ordered[rank], ordered[-1 - rank])


def interleaved(
    pairs: int, one: Callable[[], Measured], other: Callable[[], Measured]
) -> list[tuple[Measured, Measured]]:
    """Each goes first in every other pair."""
    return [(one(), other()) if number % 2 else (other(), one())[::-1] for number in range(pairs)]


def best_of(rounds: int, candidates: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """Each candidate returns a measurement. They take turns, so that noise hits all alike."""
    best = dict.fromkeys(candidates, float("inf"))
    names = list(candidates)
    for number in range(rounds):
        turn = number % len(names)
        for name in names[turn:] + names[:turn]:
            best[name] = min(best[name], candidates[name]())
    return best


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def in_new_process(code: str) -> tuple[float, int]:
    """The seconds and peak resident bytes that a fresh Python takes to run `code`."""
    peak = "\nprint(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", code + peak], stdout=subprocess.PIPE, check=True)
    return time.perf_counter() - start, int(done.stdout.split()[-1]) * 1024


def show(what: str, measured: str) -> None:
    print(f"  {what:<62} {measured}", flush=True)


def check_estimate(what: str, found: Estimate, unit: str, *, at_most: float) -> None:
    verdict = "met" if found.high <= at_most else "MISSED" if found.low > at_most else "undecided"
    show(what, f"{found.said(unit)}  (at most {at_most:g}{unit}: {verdict})")


def check(
    what: str,
    value: float,
    unit: str,
    *,
    at_most: float | None = None,
    at_least: float | None = None,
) -> None:
    is_met = (at_most is None or value <= at_most) and (at_least is None or value >= at_least)
    target = f"at most {at_most:g}" if at_least is None else f"at least {at_least:g}"
    show(what, f"{value:.4g}{unit}  ({target}{unit}: {'met' if is_met else 'MISSED'})")
