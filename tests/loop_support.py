"""A program on a made-up clock, and the tape that the recorder would make of it."""

import contextlib
import json

from export_support import made, span
from support import MS

from tapeline.events import NONE, Frame, Label, Module, Pool, Process, Samples, SpanFlag
from tapeline.schema.layout import Origin, SampleReason

PYTHON = "/usr/lib/python3.11/"
TORCH = f"{PYTHON}site-packages/torch/"


class Program:
    """Times are milliseconds, and a sample is taken in the middle of each."""

    def __init__(self):
        self.now, self._next_link = 0, 1
        self._spans, self._points, self._stacks, self._open = [], [], [], [NONE]
        self._reasons = []
        self._frames = Pool(Frame(0, "", "", 0, Origin.RUNTIME))
        self._modules = Pool(Module("", "", None))
        self._path = [("/train.py", "<module>", 0)]

    @contextlib.contextmanager
    def inside(self, line, function, file="/train.py", model=None):
        """A call from a line of the current function."""
        self._at(line)
        module = self._modules.add(Module(model, "", model.partition("#")[0])) if model else 0
        self._path.append((file, function, 0, module))
        yield
        self._path.pop()

    def _at(self, line):
        self._path[-1] = (*self._path[-1][:2], line, *self._path[-1][3:])
        stack = 0
        for file, function, number, *module in self._path:
            origin = Origin.LIBRARY if "site-packages" in file else Origin.USER
            origin = Origin.RUNTIME if file.startswith((TORCH, "<frozen")) else origin
            stack = self._frames.add(Frame(stack, file, function, number, origin, *module))
        return stack

    def python(self, line, ms, reason="python", library=None):
        self._stacks += [self._at(line)] * ms
        self._reasons += [(SampleReason[reason.upper()], library)] * ms
        self.now += ms

    @contextlib.contextmanager
    def span(self, line, label, **columns):
        row, start = len(self._spans), self.now * MS
        self._spans.append(
            span(label, start, start, self._open[-1], stack=self._at(line), **columns)
        )
        self._open.append(row)
        yield
        self._open.pop()
        self._spans[row]["dur_ns"] = self.now * MS - start

    def operator(self, line, ms, name="aten::mm", shapes="[[4,4],[4,4]]", **columns):
        with self.span(line, Label("op", name, shapes), **columns):
            self.python(line, ms)

    def call(
        self,
        line,
        ms,
        model="Net",
        items=32,
        gradients=True,
        mode="training",
        width=8,
        is_thin=False,
        dtype="Float",
    ):
        shapes = json.dumps([[items, width]])
        self._points.append(
            (Label("batch", mode, shapes, json.dumps([dtype])), self.now * MS, items)
        )
        product = (
            json.dumps([[items, 1024], [1024, 1024]]) if is_thin else "[[4096,4096],[4096,4096]]"
        )
        flags = SpanFlag.STARTS_MODEL_CALL | SpanFlag.HAS_LINK * gradients
        with self.inside(line, f"{model}.forward", model=model):
            self.operator(100, ms, shapes=product, flags=flags, link=self._next_link * gradients)
        self._next_link += gradients
        return self._next_link - 1

    def backward(self, line, ms, *links):
        self.operator(line, 0, "aten::ones_like", flags=SpanFlag.HAS_LINK, link=self._next_link)
        node = Label("op", "MmBackward0", is_autograd_node=True)
        for link in reversed(links):
            with self.span(line, node, flags=SpanFlag.HAS_LINK, link=link):
                self.python(line, ms // len(links))

    def fetch(self, line, ms):
        with self.span(line, "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"):
            self.python(line, ms)

    def optimize(self, line, ms, optimizer="SGD", operator="aten::add_"):
        with self.span(line, f"Optimizer.step#{optimizer}.step"):
            self.operator(line, ms, operator)

    def train(self, ms=10, model="Net", items=32, **batch):
        """On lines 10 to 12: a step of four times `ms`."""
        self.backward(11, 2 * ms, self.call(10, ms, model, items, **batch))
        self.optimize(12, ms)

    def imports(self, line, package, ms):
        file = f"{PYTHON}site-packages/{package}/__init__.py"
        importing = self.inside(line, "_find_and_load", "<frozen importlib._bootstrap>")
        with importing, self.inside(1, "<module>", file):
            self.python(1, ms)

    def in_torch(self, line, function, ms):
        with self.inside(line, function, f"{TORCH}serialization.py"):
            self.python(1, ms)

    def in_library(self, line, package, function, ms, **why):
        with self.inside(line, function, f"{PYTHON}site-packages/{package}/core.py"):
            self.python(1, ms, **why)

    def step(self, items=0):
        self._points.append((Label("step", "step"), self.now * MS, items))

    def trace(self, **facts):
        times = [index * MS + MS // 2 for index in range(self.now)]
        reasons, libraries = zip(*self._reasons, strict=True)
        samples = Samples.of(
            len(times),
            time_ns=times,
            weight_ns=MS,
            cpu_ns=[MS * (reason <= SampleReason.OPERATOR) for reason in reasons],
            running=[
                reason <= SampleReason.OPERATOR or reason == SampleReason.STARVED
                for reason in reasons
            ],
            stack=self._stacks,
            reason=reasons,
            queued_ns=[MS * (reason == SampleReason.STARVED) for reason in reasons],
            knows_queued=True,
        )
        trace = made(
            self._spans,
            processes=[Process(0, pid=10, name="train.py", end_ns=self.now * MS, **facts)],
            frames=self._frames[1:],
            points=self._points,
            samples=samples,
        )
        for module in self._modules[1:]:
            trace._events.modules.add(module)
        samples.library[:] = [
            (name and trace._events.labels.add(Label("other", name))) or 0 for name in libraries
        ]
        return trace


def kinds(trace):
    """Each as its name, model, count and mean in milliseconds."""
    found = trace.summary().data["steps"]["kinds"]
    return [(one["kind"], one["model"], one["count"], one["mean_ns"] / MS) for one in found]


def stages(trace):
    summary = trace.summary().data
    assert sum(one["total_ns"] for one in summary["stages"]) == summary["dur_ns"]
    return {one["kind"]: one["total_ns"] / MS for one in summary["stages"]}
