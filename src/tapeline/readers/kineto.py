"""Adds to a tape what the Kineto engine saved beside its files."""

import os
from pathlib import Path

import numpy as np

from tapeline.errors import TraceError
from tapeline.events import (
    NONE,
    AllocationOutcomes,
    Allocations,
    Column,
    Flows,
    Frame,
    Health,
    Process,
    Spans,
)
from tapeline.events.kinds import Kind
from tapeline.events.nesting import at
from tapeline.readers.chrome.trace import ChromeTrace
from tapeline.readers.tape import Tape
from tapeline.schema.layout import FORWARDED_SPAN, Origin


def add_kineto_profiles(tape: Tape) -> None:
    spans, heaps, flows = [tape.spans], [(tape.allocations, tape.outcomes)], []
    is_kept = np.ones(len(tape.spans), bool)
    # It says so itself if it could not save them, or if it stopped before the recording did.
    explained = {row.process for row in tape.health if row.code == "no_operators"}
    for process, path in tape.kineto_profiles.items():
        tape.processes[process].operator_tids = frozenset()
        try:
            profile = _Profile(tape, process, path, first_row=sum(map(len, spans)))
        except TraceError as error:
            if path.exists() or process not in explained:
                reason = str(error) if path.exists() else _why_unsaved(tape.processes[process])
                message = f"Operators are missing. {reason}"
                tape.health.append(Health(process, "no_operators", 1, message))
            continue
        if process in explained:
            profile.drop_later_steps()
        else:
            tape.processes[process].operator_tids = profile.seen_tids()
        is_kept &= ~profile.repeats(tape.spans, has_ended_early=process in explained)
        spans.append(profile.spans)
        flows.append(profile.flows)
        heaps.append((profile.allocations, profile.outcomes))

    joined = Spans.joined(spans)
    rows = np.flatnonzero(np.append(is_kept, np.ones(len(joined) - len(is_kept), bool)))
    process_of = np.array([thread.process for thread in tape.threads], np.int32)
    thread = joined.thread[rows]
    rows = rows[np.lexsort((joined.start_ns[rows], thread, process_of[thread]))]
    new_row = np.full(len(joined), NONE, np.int32)
    new_row[rows] = np.arange(len(rows))

    tape.spans, tape.flows = joined.take(rows), Flows.joined(flows)
    allocations = Allocations.joined([allocations for allocations, _ in heaps])
    order = np.argsort(allocations.process, kind="stable")
    tape.allocations = allocations.take(order)
    tape.outcomes = AllocationOutcomes.joined([outcomes for _, outcomes in heaps]).take(order)
    for column in (tape.spans.parent, tape.flows.source, tape.flows.target, tape.allocations.span):
        column[:] = at(new_row, column, NONE)


def _why_unsaved(process: Process) -> str:
    if process.state in ("live", "paused"):
        return "The Kineto engine saves them when the recording ends."
    return "The process ended before it could save them."


class _Profile:
    """One process's profile, in terms of the tape's pools and clock."""

    def __init__(self, tape: Tape, process: int, path: Path, first_row: int) -> None:
        self._tape, self._process = tape, process
        self._found = found = ChromeTrace([path])
        self.spans, self.flows = found.spans, found.flows
        self.allocations, self.outcomes = found.allocations, found.outcomes
        tape.health += [row._replace(process=process) for row in found.health]

        modules = np.array([tape.modules.add(module) for module in found.modules], np.int32)
        frames = self._frames(modules)
        self.spans.thread = self._threads()[self.spans.thread]
        self.spans.label = self._labels()[self.spans.label]
        self.spans.stack = frames[self.spans.stack]
        self.allocations.process[:] = process
        self.allocations.stack = frames[self.allocations.stack]
        devices = np.array([tape.devices.add(device) for device in found.devices], np.uint8)
        self.allocations.device = devices[self.allocations.device]
        self.outcomes.module = modules[self.outcomes.module]

        shift = (found.processes[0].epoch_ns or 0) - (tape.processes[process].epoch_ns or 0)
        # A torch that was built without Kineto counts from the start of its profile.
        if found.processes[0].epoch_ns is None:
            shift += tape.kineto_start_ns(process)
        self._start_ns = found.processes[0].start_ns + shift
        self._end_ns = found.processes[0].end_ns + shift
        times = (self.spans.start_ns, self.allocations.alloc_ns, self.outcomes.free_ns)
        for column in (*times, self.flows.queued_ns):
            column[column != NONE] = (column[column != NONE] + shift).clip(0)
        for column in (
            self.spans.parent,
            self.flows.source,
            self.flows.target,
            self.allocations.span,
        ):
            column[column != NONE] += first_row

    def repeats(self, spans: Spans, has_ended_early: bool) -> Column:
        """Which of the tape's own spans this profile has too."""
        is_within = spans.start_ns >= self._start_ns
        if has_ended_early:
            is_within &= spans.start_ns < self._end_ns
        return np.isin(spans.label, list(self._forwarded)) & self._is_ours(spans.thread) & is_within

    def drop_later_steps(self) -> None:
        """With no operators in them, they would lower every figure that is given per step."""
        points = self._tape.points
        is_step = self._tape.labels.are(Kind.STEP, Kind.STEP_COUNT)
        is_later = self._is_ours(points.thread) & (points.time_ns > self._end_ns)
        self._tape.points = points.take(~(is_later & is_step[points.label]))

    def seen_tids(self) -> frozenset[int | None] | None:
        """torch sees every thread only if it leaves allocations out."""
        if (self._tape.processes[self._process].config or {}).get("memory") is False:
            return None
        is_operator = self._tape.labels.are(Kind.OPERATOR)
        threads = np.unique(self.spans.thread[is_operator[self.spans.label]])
        return frozenset(self._tape.threads[thread].tid for thread in threads)

    def _is_ours(self, threads: Column) -> Column:
        return np.array([one.process == self._process for one in self._tape.threads])[threads]

    def _threads(self) -> Column:
        threads = self._tape.threads
        known = {t.tid: t for t in threads if t.process == self._process}
        ours = [None if one.device else known.get(one.tid) for one in self._found.threads]
        return np.array(
            [
                threads.add(mine or one._replace(process=self._process))
                for mine, one in zip(ours, self._found.threads, strict=True)
            ],
            np.int32,
        )

    def _labels(self) -> Column:
        self._forwarded = set()
        indices = []
        for label in self._found.labels:
            number = label.name.removeprefix(FORWARDED_SPAN)
            if number != label.name and number.isdecimal():
                indices.append(self._tape.label_with_id(self._process, int(number)))
                self._forwarded.add(indices[-1])
            else:
                indices.append(self._tape.labels.add(label))
        return np.array(indices, np.int32)

    def _frames(self, modules: Column) -> Column:
        """torch cuts each path down to its import name. The tape's samples know the whole path."""
        tape = self._tape
        origins = {frame.file: frame.origin for frame in tape.frames}
        whole: dict[str, str] = {}
        for file in {frame.file for frame in self._found.frames}:
            endings = [known for known in origins if known.endswith(os.sep + file)]
            whole[file] = min(endings, key=lambda known: (origins[known], len(known)), default=file)
        indices = [0]
        for frame in self._found.frames[1:]:
            file, caller = whole[frame.file], indices[frame.caller]
            origin = origins.get(file, frame.origin)
            if origin == Origin.TAPELINE or frame.file.startswith(f"tapeline{os.sep}"):
                indices.append(caller)
            else:
                module = int(modules[frame.module])
                indices.append(
                    tape.frames.add(Frame(caller, file, frame.function, frame.line, origin, module))
                )
        return np.array(indices, np.int32)
