"""Kills a job with threads and workers at random moments: kills.py COUNT.

Each job is forked from here, so that torch is imported once. It writes N.tape, and N.confirmed
holds a counter for each of its threads and workers: how many of its spans have finished.
"""

import itertools
import mmap
import os
import random
import signal
import sys
import threading
import time

import torch

import tapeline

WRITERS = 5


def finish_span(confirmed, writer):
    with tapeline.span(f"writer {writer}", number=confirmed[writer]):
        torch.ones(3).add_(1)
    confirmed[writer] += 1


class Data(torch.utils.data.IterableDataset):
    def __init__(self, confirmed):
        self.confirmed = confirmed

    def __iter__(self):
        while True:
            finish_span(self.confirmed, 3 + torch.utils.data.get_worker_info().id)
            yield 1


def job(number, confirmed):
    def work(writer):
        while True:
            finish_span(confirmed, writer)

    tapeline.start(f"{number}.tape", ring="1MB" if number % 3 == 2 else None)
    for writer in (1, 2):
        threading.Thread(target=work, args=(writer,)).start()
    for _ in torch.utils.data.DataLoader(
        Data(confirmed), num_workers=2, multiprocessing_context="fork", collate_fn=len
    ):
        finish_span(confirmed, 0)


torch.set_num_threads(1)
with tapeline.profile():
    pass
chance = random.Random(1)
for number in range(int(sys.argv[1])):
    with open(f"{number}.confirmed", "w+b") as file:
        file.truncate(8 * WRITERS)
        confirmed = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
    has_ended, is_alive = os.pipe()
    if not (pid := os.fork()):
        os.setsid()
        job(number, confirmed)
    os.close(is_alive)
    # By progress and not by the clock, so that a slow machine covers the same moments.
    wanted = chance.choice([0, 1, 10, 100, 1000, 10_000])
    for _ in itertools.takewhile(lambda _: sum(confirmed) < wanted, range(60_000)):  # noqa: B023
        time.sleep(0.001)
    while os.getpgid(pid) != pid:
        time.sleep(0.0001)
    time.sleep(chance.uniform(0, 0.02))
    os.killpg(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    os.read(has_ended, 1)  # returns once the workers have gone too
    os.close(has_ended)
