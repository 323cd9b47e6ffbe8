"""Repeats something while other threads run operators, and prints the growth: churn.py WHAT COUNT."""

import faulthandler
import gc
import json
import os
import sys
import threading
import time
import warnings

import torch

import tapeline
from tapeline.record import switch


def usage():
    gc.collect()
    with open("/proc/self/statm") as pages, open("/proc/self/maps") as maps:
        _, resident, shared, *_ = map(int, pages.read().split())
        return {
            "bytes": (resident - shared) * os.sysconf("SC_PAGESIZE"),
            "mappings": len(maps.readlines()),
            "descriptors": len(os.listdir("/proc/self/fd")),
            "threads": len(os.listdir("/proc/self/task")),
        }


def threads(number):
    def work():
        with tapeline.span("brief"):
            torch.ones(2).neg()

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def forks(number):
    with tapeline.span("around"):
        if not (pid := os.fork()):
            with tapeline.span("brief"):
                pass
    if not pid:
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0


def cycles(number):
    with tapeline.profile("run.tape", append=True), tapeline.span("brief"):
        torch.nn.Linear(2, 2)(torch.ones(2))


def pauses(number):
    for is_on in (False, True):
        switch.turn("run.tape", is_on)
        while tapeline.is_recording() != is_on:
            time.sleep(0.01)
    with tapeline.span("brief"):
        pass


def stay_busy():
    while not done.is_set():
        # A new module each time, so that the thread takes the GIL from within an operator.
        torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()
        time.sleep(0.001)


faulthandler.enable()
warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
torch.set_num_threads(1)
gc.freeze()
repeat, count = globals()[sys.argv[1]], int(sys.argv[2])
if repeat is not cycles:
    tapeline.start("run.tape")
done = threading.Event()
others = [threading.Thread(target=stay_busy) for _ in range(2)]
for other in others:
    other.start()
for number in range(count):
    if number == count // 4:
        before = usage()
    repeat(number)
after = usage()
done.set()
print(json.dumps({name: after[name] - before[name] for name in after}))
