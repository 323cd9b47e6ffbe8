"""The part of a trace that torch's profiler would have recorded, with its links."""

import json
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tapeline.compat._config import Request
from tapeline.events import NONE, Column, Events, Label, Module, SpanFlag, nesting
from tapeline.events.kinds import DEVICE_WORK, FLOW_KINDS, FlowKind, Kind
from tapeline.events.nesting import at
from tapeline.events.traits import Trait
from tapeline.model.sites import starts_process
from tapeline.model.structure import Structure
from tapeline.readers.chrome.forest import Finder
from tapeline.schema.layout import Origin

RANGES = (Kind.USER, Kind.COMPILE)
_PLUMBING = ("Module._wrapped_call_impl", "Module._call_impl", "Module._call_impl.<locals>.inner")


class Changes(NamedTuple):
    """Allocations and frees, in order of time."""

    time_ns: Column
    bytes: Column  # negative for a free
    allocation: Column
    device: Column
    span: Column  # the innermost that is kept


class Excerpt:
    """Of one process. Each column has a value for every span, and `is_kept` chooses."""

    def __init__(self, events: Events, request: Request, start_ns: int, end_ns: int) -> None:
        self.events, self.request = events, request
        self.start_ns, self.end_ns = start_ns, end_ns
        self.structure = structure = Structure(events)
        self.spans = spans = events.spans
        kinds = [thread.device and thread.device.partition(":")[0] for thread in events.threads]
        self.on_device = np.array([bool(kind) for kind in kinds], bool)[spans.thread]
        is_wanted = np.array([kind in (None, request.device) for kind in kinds], bool)

        launcher, launched = events.flows.of_kind(FlowKind.LAUNCH)
        began = spans.start_ns.copy()
        began[launched] = began[launcher]
        self.is_kept = structure.by_label(self._is_listed) & (start_ns <= began) & (began <= end_ns)
        self.is_kept &= is_wanted[spans.thread]
        self.dur_ns = np.where(
            self.on_device, spans.dur_ns, np.minimum(spans.dur_ns, end_ns - spans.start_ns)
        )
        self._stacks: dict[int, list[str]] = {}

    def _is_listed(self, label: Label) -> bool:
        if label.kind == Kind.OPERATOR or label.kind in RANGES:
            return self.request.lists_operators
        return bool(self.request.device) and label.kind in (Kind.RUNTIME, *DEVICE_WORK)

    @cached_property
    def launches(self) -> tuple[Column, Column]:
        """Rows of the runtime calls, or else of the operators, and of the work that they queued."""
        flows, spans = self.events.flows, self.spans
        flows = flows.take(
            (flows.kind == FLOW_KINDS.index(FlowKind.LAUNCH)) & self.is_kept[flows.target]
        )
        is_call = self.structure.of_kind(Kind.RUNTIME)
        found = Finder(spans).enclosing(spans.thread[flows.source], flows.queued_ns)
        call = at(nesting.nearest(is_call, spans.parent), found, NONE) if len(flows) else found
        return np.where((call != NONE) & (flows.queued_ns != 0), call, flows.source), flows.target

    @cached_property
    def sequence_numbers(self) -> Column:
        """The same on an operator and on its autograd node, and NONE where there is none."""
        spans = self.spans
        has_one = spans.has(SpanFlag.HAS_LINK) & self.structure.is_operator
        numbers = np.full(len(spans), NONE, np.int64)
        numbers[has_one] = np.unique(spans.link[has_one], return_inverse=True)[1]
        forward, nodes = self.structure.backward_links
        numbers[nodes] = numbers[forward]
        is_wrapper = self.structure.with_trait(Trait.NODE_WRAPPER)
        wrapped = np.flatnonzero(at(is_wrapper, spans.parent) & (numbers != NONE))
        wrapped = wrapped[self.structure.by_label(lambda label: label.is_autograd_node)[wrapped]]
        numbers[spans.parent[wrapped]] = numbers[wrapped]
        return numbers

    @cached_property
    def changes(self) -> Changes:
        if not self.request.config.profile_memory:
            return Changes(*[np.zeros(0, np.int64)] * 5)
        allocations, free_ns = self.events.allocations, self.events.outcomes.free_ns
        made, freed = (
            np.flatnonzero((self.start_ns <= times) & (times <= self.end_ns))
            for times in (allocations.alloc_ns, free_ns)
        )
        rows = np.append(made, freed)
        span = np.append(allocations.span[made], self._running_at(free_ns[freed]))
        found = Changes(
            np.append(allocations.alloc_ns[made], free_ns[freed]),
            np.append(allocations.bytes[made], -allocations.bytes[freed]),
            rows,
            allocations.device[rows],
            at(nesting.nearest(self.is_kept, self.spans.parent), span, NONE),
        )
        order = np.argsort(found.time_ns, kind="stable")
        return Changes(*(column[order] for column in found))

    def _running_at(self, times: Column) -> Column:
        """A free has a time and no thread, so it goes to the open span that began last."""
        spans, finder = self.spans, Finder(self.spans)
        best = np.full(len(times), NONE, np.int32)
        for thread, rows in nesting.runs(spans.thread):
            if not self.on_device[rows.start]:
                found = finder.enclosing(np.full(len(times), thread), times)
                is_later = at(spans.start_ns, found, NONE) > at(spans.start_ns, best, NONE)
                best[is_later] = found[is_later]
        return best

    def shapes(self, label: Label) -> list[Any]:
        return json.loads(label.shapes) if label.shapes and self.request.wants_shapes else []

    @cached_property
    def flops(self) -> Column:
        if not self.request.config.with_flops:
            return np.zeros(len(self.spans), np.int64)
        by_label = np.array([flops or 0 for flops in self.structure.glossary.label_flops], np.int64)
        return by_label[self.spans.label] * self.structure.bears_flops

    def stack(self, index: int) -> list[str]:
        """Innermost first, with a module's name in place of the frames that call it."""
        if index not in self._stacks:
            entries = self._stacks[index] = []
            frames, inner = self.events.frames, index
            while inner and not starts_process(frame := frames[inner]):
                if frame.origin != Origin.TAPELINE and frame.function not in _PLUMBING:
                    function = frame.function.rpartition(".")[2]
                    entries.append(f"{frame.file}({frame.line}): {function}")
                if frame.module and frame.module != frames[frame.caller].module:
                    entries.append(f"nn.Module: {title_of(self.events.modules[frame.module])}")
                inner = frame.caller
        return self._stacks[index]

    def module(self, stack: int) -> str | None:
        index = self.events.frames[stack].module
        return title_of(self.events.modules[index]) if index else None


def title_of(module: Module) -> str:
    return f"{module.model}.{module.path}" if module.path else module.model


def time_of_mark(events: Events, name: str, number: int) -> int | None:
    wanted = (Kind.MARK, name, json.dumps({"number": number}, separators=(",", ":")))
    is_it = np.array([(label.kind, label.name, label.args) == wanted for label in events.labels])
    times = events.points.time_ns[is_it[events.points.label]]
    return int(times[0]) if len(times) else None
