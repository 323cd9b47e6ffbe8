"""Interleaved timing, and the table that every benchmark prints."""

import subprocess
import sys
import time
from collections.abc import Callable, Mapping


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
