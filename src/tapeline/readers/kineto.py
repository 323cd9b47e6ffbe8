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
    Events,
    Flows,
    Frame,
    Health,
    Points,
    Process,
    Spans,
)
from tapeline.events.kinds import Kind
from tapeline.events.nesting import at
from tapeline.events.view import View
from tapeline.readers.chrome.trace import ChromeTrace
from tapeline.readers.tape import Tape
from tapeline.schema.health import HealthCode
from tapeline.schema.layout import FORWARDED_SPAN, Origin


class TapeWithProfiles(View):
    """A tape's own events, merged with those of each profile that torch saved beside it."""

    def __init__(self, tape: Tape) -> None:
        super().__init__(tape)
        own, profiles = View(tape), []
        is_kept, is_point_kept = np.ones(len(own.spans), bool), np.ones(len(own.points), bool)
        # It says so itself if it could not save them, or if it stopped before the recording did.
        explained = {row.process for row in tape.health if row.code == HealthCode.NO_OPERATORS}
        first_row = len(own.spans)
        for number, path in tape.kineto_profiles.items():
            process, has_ended_early = self.processes[number], number in explained
            process.operator_tids = frozenset()
            try:
                profiles.append(profile := _Profile(tape, number, path, first_row))
            except TraceError as error:
                if path.exists() or not has_ended_early:
                    reason = str(error) if path.exists() else _why_unsaved(process)
                    message = f"Operators are missing. {reason}"
                    self.health.append(Health(number, HealthCode.NO_OPERATORS, 1, message))
                continue
            self.health += profile.health
            first_row += len(profile.spans)
            is_kept &= ~profile.repeats(own.spans, has_ended_early)
            if has_ended_early:
                is_point_kept &= ~profile.later_steps(own.points)
            else:
                process.operator_tids = profile.seen_tids()
        self.points = own.points.take(is_point_kept)
        self._merge([own, *profiles], is_kept)

    cursor = Events.cursor  # the tape's own would lack the profiles

    def _merge(self, parts: "list[View | _Profile]", is_own_kept: Column) -> None:
        """Puts the spans in order, and gives whatever refers to one its new row."""
        # First, since the tape finds these from its spans, and joining empties the parts.
        flows = Flows.drained([part.flows for part in parts])
        allocations = Allocations.drained([part.allocations for part in parts])
        outcomes = AllocationOutcomes.drained([part.outcomes for part in parts])
        spans = Spans.drained([part.spans for part in parts])

        is_kept = np.append(is_own_kept, np.ones(len(spans) - len(is_own_kept), bool))
        rows = np.flatnonzero(is_kept)
        process_of = np.array([thread.process for thread in self.threads], np.int32)
        thread = spans.thread[rows]
        rows = rows[np.lexsort((spans.start_ns[rows], thread, process_of[thread]))]
        new_row = np.full(len(spans), NONE, np.int32)
        new_row[rows] = np.arange(len(rows))

        spans = spans.take(rows)
        self.spans = spans.read_only(parent=at(new_row, spans.parent, NONE))
        flows = flows.take(is_kept[flows.source] & is_kept[flows.target])
        self.flows = flows.read_only(source=new_row[flows.source], target=new_row[flows.target])
        order = np.argsort(allocations.process, kind="stable")
        allocations = allocations.take(order)
        self.allocations = allocations.read_only(span=at(new_row, allocations.span, NONE))
        self.outcomes = outcomes.take(order)


def _why_unsaved(process: Process) -> str:
    if process.state in ("live", "paused"):
        return "The Kineto engine saves them when the recording ends."
    return "The process ended before it could save them."


class _Profile:
    """One process's profile, in terms of the tape's pools and clock."""

    def __init__(self, tape: Tape, process: int, path: Path, first_row: int) -> None:
        self._tape, self._process = tape, process
        self._found = found = ChromeTrace([path])
        self.health = [row._replace(process=process) for row in found.health]
        shift = (found.processes[0].epoch_ns or 0) - (tape.processes[process].epoch_ns or 0)
        # A torch that was built without Kineto counts from the start of its profile.
        if found.processes[0].epoch_ns is None:
            shift += tape.kineto_start_ns(process)
        self._start_ns = found.processes[0].start_ns + shift
        self._end_ns = found.processes[0].end_ns + shift

        def times(column: Column, unknown: int = NONE) -> Column:
            return np.where(column == unknown, unknown, (column + shift).clip(0))

        def rows(column: Column) -> Column:
            return np.where(column == NONE, NONE, column + first_row)

        modules = np.array([tape.modules.add(module) for module in found.modules], np.int32)
        frames = self._frames(modules)
        devices = np.array([tape.devices.add(device) for device in found.devices], np.uint8)
        spans, flows, allocations = found.spans, found.flows, found.allocations
        self.spans = spans.read_only(
            thread=self._threads()[spans.thread],
            start_ns=times(spans.start_ns),
            parent=rows(spans.parent),
            label=self._labels()[spans.label],
            stack=frames[spans.stack],
        )
        self.flows = flows.read_only(
            source=rows(flows.source),
            target=rows(flows.target),
            queued_ns=times(flows.queued_ns, unknown=0),
        )
        self.allocations = allocations.read_only(
            process=np.full_like(allocations.process, process),
            device=devices[allocations.device],
            alloc_ns=times(allocations.alloc_ns),
            span=rows(allocations.span),
            stack=frames[allocations.stack],
        )
        self.outcomes = found.outcomes.read_only(
            free_ns=times(found.outcomes.free_ns), module=modules[found.outcomes.module]
        )

    def repeats(self, spans: Spans, has_ended_early: bool) -> Column:
        """Which of the tape's own spans this profile has too."""
        is_within = spans.start_ns >= self._start_ns
        if has_ended_early:
            is_within &= spans.start_ns < self._end_ns
        return np.isin(spans.label, list(self._forwarded)) & self._is_ours(spans.thread) & is_within

    def later_steps(self, points: Points) -> Column:
        """With no operators in them, they would lower every figure that is given per step."""
        is_step = self._tape.labels.are(Kind.STEP, Kind.STEP_COUNT, Kind.BATCH)[points.label]
        return is_step & self._is_ours(points.thread) & (points.time_ns > self._end_ns)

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
