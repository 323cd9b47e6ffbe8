"""The program that each format's ring was recorded from. The tests know its line numbers."""

import os
import signal
import time

import tapeline
from tapeline import system
from tapeline.record import switch


class Device:
    """Takes 2 ms for whatever it is given."""

    def record(self, index):
        return time.monotonic()

    def is_finished(self, event):
        return True

    def elapsed(self, start, end):
        return 2.0

    def synchronize(self, index):
        pass


def turn(is_on):
    switch.turn("ring.tape", is_on)
    while tapeline.is_recording() != is_on:
        time.sleep(0.01)


system.host_name = lambda: "example"
tapeline.start("ring.tape", ring="1MB", sample=False, memory=False)
for number in range(3000):
    with tapeline.span("filler", number=number, padding="x" * 800):
        pass
with tapeline.span("until the pause"):
    turn(False)
turn(True)
tapeline.register_device("dsp", Device())
for _ in range(2):
    with tapeline.span("encode"):
        time.sleep(0.003)
with tapeline.span("until the kill"):
    os.kill(os.getpid(), signal.SIGKILL)
