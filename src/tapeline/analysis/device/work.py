"""A process's device work, and its host's waits for that, in one short row each."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tapeline.events import NONE, Column, Columns, Flags, Int32s, Int64s, Uint8s
from tapeline.events.kinds import Kind
from tapeline.events.nesting import at
from tapeline.events.traits import Trait
from tapeline.model.run import Reduction, Run
from tapeline.model.skeleton import Skeleton
from tapeline.model.window import Need, Window


@dataclass
class Work(Columns):
    """Kernels, copies and fills, in order of start. What the trace lacks of a launch is NONE."""

    stream: Int32s
    start_ns: Int64s
    end_ns: Int64s
    label: Int32s
    unit: Int32s
    loop: Int32s  # if that is a step past warm-up
    phase: Uint8s
    site: Int32s
    stack: Int32s  # where its launch really was
    launch_ns: Int64s
    queued_ns: Int64s  # when the launch was complete
    launching_thread: Int32s
    launcher: Int32s  # its label
    is_backlog: Flags  # it was queued before the recording

    @property
    def dur_ns(self) -> Column:
        return np.subtract(self.end_ns, self.start_ns)


@dataclass
class Stalls(Columns):
    """Spans in which the host may have waited for a device, in order of start."""

    thread: Int32s
    start_ns: Int64s
    end_ns: Int64s
    is_call: Flags  # that is known to wait; else an operator that can
    is_pageable: Flags  # its operator copies from pageable memory to the device
    # Of the outermost operator around it, or else of itself.
    owner_ns: Int64s
    owner: Int32s  # its label
    site: Int32s


class Device(NamedTuple):
    work: Work
    stalls: Stalls
    calling_threads: Column  # those whose calls into a runtime were recorded


_Partial = tuple[list[Work], list[Stalls], list[Column]]


@dataclass(frozen=True)
class DeviceWork(Reduction[_Partial, Device]):
    needs = Need.SITES

    def reduce(self, window: Window) -> _Partial:
        calls = window.structure.launches.calls
        return [_work(window)], [_stalls(window)], [np.unique(window.spans.thread[calls])]

    def finish(self, partial: _Partial, skeleton: Skeleton) -> Device:
        all_work, all_stalls, calling_threads = partial
        work, stalls = Work.joined(all_work), Stalls.joined(all_stalls)
        return Device(
            work.take(np.lexsort((work.launch_ns, work.stream, work.start_ns))),
            stalls.take(np.lexsort((stalls.thread, stalls.start_ns))),
            np.unique(np.concatenate(calling_threads)),
        )


def device_of(run: Run, process: int) -> Device:
    if process not in run.glossary.processes_with_devices:
        return Device(Work.of(), Stalls.of(), np.zeros(0, np.int32))
    return run.result(DeviceWork(), process)


def _work(window: Window) -> Work:
    spans, launches = window.spans, window.structure.launches
    chosen = np.flatnonzero(window.is_own[launches.work])
    rows, launcher = launches.work[chosen], launches.launcher[chosen]
    # A kernel is not queued until its call returns. A copy's call may return only after it.
    call = np.where(window.labels.are(Kind.KERNEL)[spans.label[rows]], launches.call[chosen], NONE)
    return Work.of(
        stream=spans.thread[rows],
        start_ns=spans.start_ns[rows],
        end_ns=spans.end_ns(rows),
        label=spans.label[rows],
        unit=window.unit[rows],
        loop=window.units.steady_loop(window.unit[rows]),
        phase=window.phase[rows],
        site=window.site[rows],
        stack=at(spans.stack, launcher),
        launch_ns=launches.launch_ns[chosen],
        queued_ns=np.where(call == NONE, launches.launch_ns[chosen], spans.end_ns(call)),
        launching_thread=at(spans.thread, launcher, NONE),
        launcher=at(spans.label, launcher, NONE),
        is_backlog=window.is_backlog[rows],
    )


def _stalls(window: Window) -> Stalls:
    structure, spans, labels = window.structure, window.spans, window.labels
    launches, calls = structure.launches, structure.launches.calls

    def owners(rows: Column) -> Column:
        return np.where(structure.outermost[rows] == NONE, rows, structure.outermost[rows])

    def launchers_of(is_chosen: Column) -> Column:
        found = launches.launcher[is_chosen[spans.label[launches.work]]]
        return owners(found[found != NONE])

    blocks, copies = (
        labels.have(t)[spans.label[calls]] for t in (Trait.BLOCKING_CALL, Trait.COPY_CALL)
    )
    # With pageable memory, even the asynchronous call waits.
    is_staged = np.isin(owners(calls), launchers_of(labels.have(Trait.PAGEABLE_COPY)))
    calls = calls[blocks | (copies & is_staged)]
    # A runtime call may hold the driver's call of the same purpose.
    calls = calls[~np.isin(spans.parent[calls], calls) & window.is_own[calls]]
    operators = np.unique(owners(np.flatnonzero(structure.with_trait(Trait.MAY_WAIT_FOR_DEVICE))))
    rows = np.append(calls, operators[window.is_own[operators]])
    uploads = launchers_of(labels.have(Trait.PAGEABLE_COPY) & labels.have(Trait.UPLOAD))
    return Stalls.of(
        thread=spans.thread[rows],
        start_ns=spans.start_ns[rows],
        end_ns=spans.end_ns(rows),
        is_call=np.arange(len(rows)) < len(calls),
        is_pageable=np.isin(owners(rows), uploads),
        owner_ns=spans.start_ns[owners(rows)],
        owner=spans.label[owners(rows)],
        site=window.site[owners(rows)],
    )
