"""Device work, and the spans on the host that launched it."""

from functools import cached_property

import numpy as np

from tapeline.events import NONE, Column, Events, nesting
from tapeline.events.kinds import DEVICE_WORK, FLOW_KINDS, FlowKind, Kind
from tapeline.events.nesting import at


class Launches:
    """`work` is the rows of kernels, copies and fills. The next three columns match it."""

    def __init__(self, events: Events) -> None:
        self._events = events

    @cached_property
    def work(self) -> Column:
        return self._of_kind(*DEVICE_WORK)

    @cached_property
    def launcher(self) -> Column:
        """The innermost operator, or else the call; NONE where the trace lacks the launch."""
        return at(self._events.flows.source, self._flow, NONE)

    @cached_property
    def launch_ns(self) -> Column:
        """When the launching call began, or else its operator."""
        begun = at(self._events.spans.start_ns, self.launcher, NONE)
        return np.maximum(at(self._events.flows.queued_ns, self._flow, NONE), begun)

    @cached_property
    def call(self) -> Column:
        """The runtime call, where there is a span for it."""
        spans, found = self._events.spans, np.full(len(self.work), NONE, np.int32)
        thread = at(spans.thread, self.launcher, NONE)
        order = np.argsort(thread, kind="stable")
        launched = {number: order[part] for number, part in nesting.runs(thread[order])}
        for number, part in nesting.runs(spans.thread[self.calls]):
            if (mine := launched.get(number)) is not None:
                calls, times = self.calls[part], self.launch_ns[mine]
                call = calls.take(np.searchsorted(spans.start_ns[calls], times), mode="clip")
                found[mine] = np.where(spans.start_ns[call] == times, call, NONE)
        return found

    @property
    def any(self) -> bool:
        return bool(len(self.work))

    @cached_property
    def calls(self) -> Column:
        """The rows of all runtime calls."""
        return self._of_kind(Kind.RUNTIME)

    @cached_property
    def device_ns(self) -> Column:
        """For each span, the work that it launched itself. Work with no launch has its own."""
        spans = self._events.spans
        device_ns = np.zeros(len(spans), np.int64)
        owner = np.where(self.launcher == NONE, self.work, self.launcher)
        np.add.at(device_ns, owner, spans.dur_ns[self.work])
        return device_ns

    @cached_property
    def device_total_ns(self) -> Column:
        """For each span, the work that was launched anywhere inside it."""
        return self.with_inner(self.device_ns)

    def with_inner(self, device_ns: Column) -> Column:
        """Each span's time on the device, with that of all spans inside it."""
        if not self.any:
            return device_ns
        parent = self._events.spans.parent.copy()
        parent[self.work] = NONE  # work that runs beside other work is no part of it
        return nesting.subtree_sums(device_ns, parent)

    @cached_property
    def _flow(self) -> Column:
        flows = self._events.flows
        launches = np.flatnonzero(flows.kind == FLOW_KINDS.index(FlowKind.LAUNCH))
        if not len(launches):
            return np.full(len(self.work), NONE, np.int32)
        flow = np.full(len(self._events.spans), NONE, np.int32)
        flow[flows.target[launches]] = launches
        return flow[self.work]

    def _of_kind(self, *kinds: Kind) -> Column:
        is_kind = self._events.labels.are(*kinds)
        if not is_kind.any():
            return np.zeros(0, np.int64)
        return np.flatnonzero(is_kind[self._events.spans.label])
