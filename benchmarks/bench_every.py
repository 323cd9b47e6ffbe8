"""What a recording costs that is left on with `every`, and what it costs to begin one.

A machine's speed drifts by far more than the cost. So a bare process and a recorded one take turns
of a few steps on one core, and the other is stopped meanwhile, with its sampler.
"""

import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import numpy as np
import torch
from harness import check_estimate, interleaved, median_of, show
from workloads import small_transformer

import tapeline

EVERY, TURN, PAIRS = 100, 5, 60
CLOCKS = {"wall clock": time.perf_counter, "loop's CPU time": time.thread_time}
Times = list[float]  # by each clock


def times_of(work: Callable[[], object]) -> Times:
    starts = [clock() for clock in CLOCKS.values()]
    work()
    return [clock() - start for clock, start in zip(CLOCKS.values(), starts, strict=True)]


def serve(pipe: Connection, tape: str, config: tapeline.Config | None) -> None:
    if not config:  # importing tapeline has put these in
        optimizers = sys.modules[torch.optim.Optimizer.__module__]
        optimizers._global_optimizer_pre_hooks.clear()
        optimizers._global_optimizer_post_hooks.clear()
    with tapeline.profile(tape, config=config) if config else contextlib.nullcontext():
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # only this thread
        while pipe.recv():
            pipe.send(times_of(STEPS))


@contextlib.contextmanager
def player(config: tapeline.Config | None) -> Iterator[Callable[[], Times]]:
    """A process that takes a turn at each call."""
    ours, theirs = multiprocessing.Pipe()

    def take_turn() -> Times:
        os.kill(pid, signal.SIGCONT)
        ours.send(True)
        times: Times = ours.recv()
        os.kill(pid, signal.SIGSTOP)
        return times

    with tempfile.TemporaryDirectory() as folder:
        arguments = theirs, f"{folder}/run.tape", config
        child = multiprocessing.get_context("fork").Process(target=serve, args=arguments)
        child.start()
        pid = child.pid or 0
        try:
            yield take_turn
        finally:
            os.kill(pid, signal.SIGCONT)
            ours.send(False)
            child.join()


def slowdown(config: tapeline.Config | None, first: int, count: int) -> Times:
    """In percent, of `count` steps from the `first` on."""
    with player(None) as bare, player(config) as recorded:
        turns = np.array(interleaved((first + count) // TURN, bare, recorded))
    without, under = turns[first // TURN :].sum(0)
    return list(100 * (under / without - 1))


def entering_ms() -> Times:
    recording = tapeline.profile()
    times = times_of(recording.__enter__)
    recording.__exit__()
    return [1000 * seconds for seconds in times]


def report(what: str, found: list[Times], unit: str, at_most: float | None = None) -> None:
    for clock, values in zip(CLOCKS, zip(*found, strict=True), strict=True):
        if at_most is None:
            show(f"{what}, by the {clock}", median_of(values).said(unit))
        else:
            check_estimate(f"{what}, by the {clock}", median_of(values), unit, at_most=at_most)


torch.set_num_threads(1)
STEPS = small_transformer(TURN)
STEPS()
gc.collect()
print(" a small transformer, training: the median slowdown of pairs of processes")
report("with no recording in either", [slowdown(None, 20, EVERY) for _ in range(PAIRS // 2)], "%")
report("with each step in full", [slowdown(tapeline.Config(), 10, 20) for _ in range(PAIRS)], "%")
# From the second block on, each has just one step in full.
found = [slowdown(tapeline.Config(every=EVERY), EVERY, 2 * EVERY) for _ in range(PAIRS)]
report(f"with every={EVERY}", found, "%", at_most=2)

from transformers import GPT2Config, GPT2LMHeadModel, Trainer  # noqa: E402, F401

model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=64, n_head=2))
print(f" with transformers imported: {len(gc.get_objects()):,} objects")
found = [entering_ms() for _ in range(PAIRS)]
show("entering the first profile(), by the wall clock", f"{found[0][0]:.3g} ms")
report("entering profile()", found, " ms", at_most=30)
