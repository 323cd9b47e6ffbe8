"""Traces of a program that spends chosen times on chosen stacks."""

from export_support import made, span
from support import MS

from tapeline.events import Label, Module, Process, Samples, SpanFlag, Thread
from tapeline.schema.layout import Origin, SampleReason

PYTHON, PACKAGES = "/usr/lib/python3.11/", "/usr/lib/python3.11/site-packages/"


class Program:
    """A frame is "file:line function", and may end in "@path:Class" to enter a layer.

    Files in `std/` are Python's, and those in any other folder a package's.
    """

    def __init__(self, threads=("main",)):
        self._threads = [Thread(0, 10 + n, name) for n, name in enumerate(threads)]
        self._lists = made([])._events
        self._spans, self._samples, self._now = [], [], [0] * len(threads)

    def _stack(self, frames):
        stack, events = 0, self._lists
        for text in frames:
            where, function, *layer = text.split()
            file, _, line = where.partition(":")
            origin, module = Origin.USER, events.frames[stack].module
            if file.startswith("std/"):
                file, origin = PYTHON + file[4:], Origin.RUNTIME
            elif "/" in file:
                origin = Origin.RUNTIME if file.startswith("torch/") else Origin.LIBRARY
                file = PACKAGES + file
            if layer:
                module = events.modules.add(Module("Net", *layer[0][1:].split(":")))
            frame = events.frames[0]._make((stack, file, function, int(line), origin, module))
            stack = events.frames.add(frame)
        return stack

    def _took(self, ms, thread):
        self._now[thread] += ms * MS
        return self._now[thread] - ms * MS, self._now[thread]

    def sampled(self, ms, *frames, reason="python", library=None, thread=0):
        self._samples.append(
            Samples.of(
                1,
                thread=thread,
                time_ns=self._took(ms, thread)[1] - 1,
                weight_ns=ms * MS,
                running=reason in ("python", "library", "starved"),
                stack=self._stack(frames),
                reason=SampleReason[reason.upper()],
                library=self._lists.labels.add(Label("other", library)) if library else 0,
            )
        )
        return self

    def operator(self, ms, *frames, name="aten::mm", link=None, thread=0):
        """One whose name ends in Backward0 is the node of the operator with its `link`."""
        label = Label("op", name, is_autograd_node=name.endswith("Backward0"))
        flags = SpanFlag.HAS_LINK * (link is not None)
        columns = {"stack": self._stack(frames), "link": link or 0, "flags": flags}
        self._spans.append(span(label, *self._took(ms, thread), thread=thread, **columns))
        return self

    def trace(self):
        spans = sorted(self._spans, key=lambda one: (one["thread"], one["start_ns"]))
        trace = made(
            spans,
            processes=[Process(0, pid=10, name="train.py", end_ns=max(self._now))],
            threads=self._threads,
            frames=self._lists.frames[1:],
            samples=(samples := Samples.joined(self._samples)),
        )
        events = trace._events
        events.modules = self._lists.modules
        labels = [events.labels.add(label) for label in self._lists.labels]
        samples.library[:] = [labels[one] for one in samples.library]
        return trace


def ms(ns):
    return None if ns is None else round(ns / MS)
