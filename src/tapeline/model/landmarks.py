"""The first pass: the few spans and totals that say what shape a process's run has."""

from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cached_property
from typing import Self

import numpy as np

from tapeline.events import (
    Column,
    Columns,
    Int32s,
    Int64s,
    Label,
    SpanFlag,
    Uint8s,
    Uint32s,
    nesting,
)
from tapeline.events.kinds import Kind
from tapeline.events.nesting import EVER, NO_INTERVALS, Intervals
from tapeline.events.sums import add_up, groups_of
from tapeline.events.traits import Trait
from tapeline.model.batches import Handovers, handovers_in
from tapeline.model.excerpts import Excerpt
from tapeline.model.job.calls import CollectiveSpan, collective_spans
from tapeline.model.structure import Phase, Structure

# A sample's time and its weight come from two readings of the clock.
_SAMPLE_SLACK_NS = 1_000_000
_LONGEST_SAMPLE_GAP_NS = 20_000_000
_LEAST_SKIP = 4
_MOST_SKIP = 2**20  # a longer one leads to another thread's nodes
_LONG_NS = 5_000_000


class Landmark(IntEnum):
    """What is kept one by one. There are a few of these for each step."""

    OPTIMIZER_STEP = auto()
    OPTIMIZER_RANGE = auto()
    OPTIMIZER_IN_BACKWARD = auto()
    UPDATE = auto()  # the first and the last of some operators that may update weights by hand
    PROFILER_STEP = auto()
    MODEL_CALL = auto()  # its first operator
    GRAPH = auto()  # and its first and last that may record gradients
    NODE = auto()  # those of a backward pass that have the lowest and the highest link
    SKIP = auto()  # a node, where its pass has left out many links since the one before
    FETCH = auto()
    LONG_OPERATOR = auto()  # outside all modules and phases
    COMPILATION = auto()
    UNIT = auto()
    TURN = auto()
    # Stretches of time, which are no spans.
    FORWARD_PASS = auto()  # a model's operators, with the Python between them
    BACKWARD_PASS = auto()
    SAMPLED = auto()  # what the thread's samples stand for
    RUNNING = auto()  # and those of them that ran, or were waiting for another thread
    AWAITING = auto()


class Crowd(IntEnum):
    """What is too common for that, so that only its extent on each thread is kept."""

    ANY = auto()
    OPERATOR = auto()
    OUTERMOST_OPERATOR = auto()
    WITH_PHASE = auto()
    FORWARD = auto()
    BACKWARD = auto()
    MODEL_WORK = auto()
    IN_MODEL = auto()  # apart for each outermost module
    IN_CLOSURE = auto()  # apart for each line of an optimizer's `step` that calls one
    LAUNCHED = auto()  # device work whose launch is in the trace
    RUNNING = auto()  # samples


@dataclass
class Marks(Columns):
    what: Uint8s
    thread: Int32s
    start_ns: Int64s
    end_ns: Int64s
    label: Int32s
    stack: Int32s
    link: Uint32s

    @property
    def intervals(self) -> Intervals:
        return Intervals.merged(self.start_ns, self.end_ns)


@dataclass
class Extents(Columns):
    """There is a row for each window, so ask for the least, the most or the sum."""

    what: Uint8s
    thread: Int32s
    key: Int32s  # where they are kept apart
    first_ns: Int64s
    last_start_ns: Int64s
    end_ns: Int64s
    total_ns: Int64s


@dataclass
class Landmarks:
    """Of one excerpt, or of a whole process."""

    all_marks: Marks
    all_extents: Extents
    handovers: Handovers
    collectives: list[CollectiveSpan]

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        marks = Marks.joined([part.all_marks for part in parts])
        return cls(
            marks.take(np.lexsort((marks.thread, marks.start_ns, marks.what))),
            Extents.joined([part.all_extents for part in parts]),
            Handovers.joined([part.handovers for part in parts]),
            [one for part in parts for one in part.collectives],
        )

    def marks(self, what: Landmark) -> Marks:
        """In order of start."""
        return self.all_marks.take(slice(*self.all_marks.what.searchsorted([what, what + 1])))

    def extents(self, what: Crowd, thread: int | None = None) -> Extents:
        every = self.all_extents
        return every.take((every.what == what) & (thread is None or every.thread == thread))

    def total_ns(self, what: Crowd, thread: int) -> int:
        return int(self.extents(what, thread).total_ns.sum())

    def times(self, what: Landmark, thread: int) -> Intervals:
        return self._times.get((what, thread), NO_INTERVALS)

    @cached_property
    def _times(self) -> dict[tuple[int, int], Intervals]:
        marks, found = self.all_marks, {}
        for key, rows in nesting.rows_by(marks.what.astype(np.int64) << 32 | marks.thread).items():
            start, end = Intervals.merged(marks.start_ns[rows], marks.end_ns[rows])
            slack_ns = _SAMPLE_SLACK_NS * (key >> 32 == Landmark.SAMPLED)
            found[key >> 32, key & 0xFFFFFFFF] = Intervals(start + slack_ns, end)
        return found


def landmarks_in(excerpt: Excerpt) -> Landmarks:
    structure, is_own = excerpt.structure, excerpt.is_own
    return Landmarks(
        Marks.joined([*_spans(excerpt), _skips(excerpt), *_passes(excerpt), *_sampled(structure)]),
        _extents(excerpt),
        handovers_in(structure, is_own),
        collective_spans(structure, is_own),
    )


def _spans(excerpt: Excerpt) -> list[Marks]:
    structure, spans = excerpt.structure, excerpt.structure.spans
    is_step = structure.with_trait(Trait.OPTIMIZER_STEP) & ~structure.is_compiling
    chosen = {
        Landmark.OPTIMIZER_STEP: is_step & ~nesting.is_inside(is_step, structure.parent),
        Landmark.OPTIMIZER_RANGE: structure.opened_phase == Phase.OPTIMIZER,
        Landmark.OPTIMIZER_IN_BACKWARD: structure.steps_in_backward,
        Landmark.UPDATE: _outer_updates(structure, excerpt.is_own),
        Landmark.GRAPH: _graph_ends(structure, excerpt.is_own),
        Landmark.NODE: _outer_nodes(structure, excerpt.is_own),
        Landmark.PROFILER_STEP: structure.with_trait(Trait.PROFILER_STEP)
        & structure.of_kind(Kind.OPERATOR, Kind.USER),
        Landmark.MODEL_CALL: structure.starts_call,
        Landmark.LONG_OPERATOR: (spans.dur_ns > _LONG_NS)
        & structure.is_outermost
        & structure.is_operator
        & (structure.evident_phase == Phase.NONE)
        & ~structure.by_site("makes_parameter", spans.stack),
        Landmark.FETCH: structure.with_trait(Trait.LOADER_NEXT | Trait.BATCH_FETCH),
        Landmark.COMPILATION: structure.of_kind(Kind.COMPILE) & ~structure.is_compiling,
        Landmark.UNIT: structure.with_trait(Trait.UNIT),
        Landmark.TURN: structure.with_trait(Trait.TURN),
    }
    found = [np.flatnonzero(is_chosen & excerpt.is_own) for is_chosen in chosen.values()]
    rows, what = np.concatenate(found), np.repeat(list(chosen), list(map(len, found)))
    named = {name: getattr(spans, name)[rows] for name in ("thread", "label", "stack", "link")}
    return [Marks.of(what=what, start_ns=spans.start_ns[rows], end_ns=spans.end_ns(rows), **named)]


def _outer_updates(structure: Structure, is_own: Column) -> Column:
    """An excerpt's edge makes two more, which lie between the true first and last."""
    spans, labels = structure.spans, structure.events.labels
    updates = structure.with_trait(Trait.MAY_UPDATE_WEIGHTS) & is_own
    if not updates.any():
        return updates
    updates &= structure.is_outermost & (structure.evident_phase == Phase.NONE)
    used = np.unique(spans.label[updates]).tolist()
    updates[updates] = ~np.isin(spans.label[updates], [n for n in used if _is_on_scalar(labels[n])])
    rows = np.flatnonzero(updates | (structure.evident_phase != Phase.NONE))
    goes_on = (
        updates[rows[1:]] & updates[rows[:-1]] & (spans.thread[rows[1:]] == spans.thread[rows[:-1]])
    )
    updates[rows[1:-1][goes_on[1:] & goes_on[:-1]]] = False
    return updates


def _is_on_scalar(label: Label) -> bool:
    """As a running sum of losses is, which is no update."""
    return (label.shapes or "").startswith("[[],")


def _graph_ends(structure: Structure, is_own: Column) -> Column:
    spans = structure.spans
    is_linked = structure.is_in_model & spans.has(SpanFlag.HAS_LINK) & is_own
    rows = np.flatnonzero(is_linked)
    call = np.flatnonzero(structure.starts_call).searchsorted(rows, "right")
    follows = (call[1:] == call[:-1]) & (spans.thread[rows[1:]] == spans.thread[rows[:-1]])
    is_linked[rows[1:-1][follows[1:] & follows[:-1]]] = False
    return is_linked


def _outer_nodes(structure: Structure, is_own: Column) -> Column:
    """The engine runs nodes from the highest number down, so these are where that breaks off."""
    spans = structure.spans
    is_node = structure.is_numbered_node & is_own
    rows = np.flatnonzero(is_node)
    link, start = spans.link[rows].astype(np.int64), spans.start_ns[rows]
    breaks = np.sort(spans.start_ns[structure.breaks_backward]).searchsorted(start)
    breaks += np.cumsum(structure.is_outermost & (structure.opened_phase != Phase.BACKWARD))[rows]
    goes_on = (np.diff(link) < 0) & (np.diff(breaks) == 0) & (np.diff(spans.thread[rows]) == 0)
    is_node[rows[1:-1][goes_on[1:] & goes_on[:-1]]] = False
    return is_node


def _skips(excerpt: Excerpt) -> Marks:
    """Each one's `label` is how many links it lies below the node before."""
    spans, rows = excerpt.structure.spans, np.flatnonzero(excerpt.structure.is_numbered_node)
    drop = -np.diff(spans.link[rows].astype(np.int64))
    is_skip = (drop > _LEAST_SKIP) & (drop < _MOST_SKIP) & (np.diff(spans.thread[rows]) == 0)
    before, rows, drop = (
        one[is_skip & excerpt.is_own[rows[1:]]] for one in (rows[:-1], rows[1:], drop)
    )
    times = {"start_ns": spans.start_ns[before], "end_ns": spans.start_ns[rows]}
    return Marks.of(
        len(rows),
        what=Landmark.SKIP,
        thread=spans.thread[rows],
        link=spans.link[rows],
        label=drop,
        **times,
    )


def _passes(excerpt: Excerpt) -> list[Marks]:
    structure, spans, found = excerpt.structure, excerpt.structure.spans, []
    rows = np.flatnonzero(structure.is_outermost & structure.is_operator)
    rows = rows[np.argsort(spans.thread[rows], kind="stable")]
    thread, start, end = spans.thread[rows], spans.start_ns[rows], spans.end_ns(rows)
    computes = ~structure.events.labels.have(Trait.COMMUNICATION)[spans.label[rows]]
    # After the last node, DDP waits for the other ranks and then copies gradients back.
    goes_on = structure.opened_phase[rows] == Phase.BACKWARD
    # Autograd's own thread sees nothing of what the loop does between two backward passes.
    breaks = np.sort(spans.start_ns[structure.breaks_backward])
    later = np.flatnonzero(goes_on[1:]) + 1
    goes_on[later] = breaks.searchsorted(end[later - 1]) >= breaks.searchsorted(start[later])
    for what, is_chosen, continues, whole in (
        (
            Landmark.FORWARD_PASS,
            structure.is_in_model[rows] & computes,
            ~structure.starts_call[rows],
            Trait.FORWARD_PASS,
        ),
        (
            Landmark.BACKWARD_PASS,
            (structure.evident_phase[rows] == Phase.BACKWARD) & computes,
            goes_on,
            Trait.BACKWARD_PASS,
        ),
    ):
        since = start.copy()
        is_joined = is_chosen[:-1] & continues[1:] & (thread[1:] == thread[:-1])
        since[1:][is_joined] = start[:-1][is_joined]
        mine = is_chosen & excerpt.is_own[rows]
        found += _stretches(what, thread[mine], since[mine], end[mine])
        # Where operators were not recorded, one span stands for the pass.
        passes = np.flatnonzero(structure.with_trait(whole) & excerpt.is_own)
        found += _stretches(
            what, spans.thread[passes], spans.start_ns[passes], spans.end_ns(passes)
        )
    return found


def _sampled(structure: Structure) -> list[Marks]:
    samples = structure.events.samples
    since = samples.time_ns - samples.weight_ns - _SAMPLE_SLACK_NS
    found = _stretches(Landmark.SAMPLED, samples.thread, since, samples.time_ns)
    # What a sample saw may have gone on until the next.
    until = samples.time_ns + samples.weight_ns.clip(max=_LONGEST_SAMPLE_GAP_NS)
    awaits = structure.by_site("awaits_thread", samples.stack)
    for what, rows in (
        (Landmark.RUNNING, structure.is_running),
        (Landmark.AWAITING, awaits & ~samples.running),
    ):
        start = samples.time_ns - samples.weight_ns
        found += _stretches(what, samples.thread[rows], start[rows], until[rows])
    return found


def _stretches(what: Landmark, threads: Column, start: Column, end: Column) -> list[Marks]:
    found = []
    for thread, rows in nesting.rows_by(threads).items():
        first, last = Intervals.merged(start[rows], end[rows])
        found.append(Marks.of(len(first), what=what, thread=thread, start_ns=first, end_ns=last))
    return found


def _extents(excerpt: Excerpt) -> Extents:
    structure, spans = excerpt.structure, excerpt.structure.spans
    chosen = {
        Crowd.ANY: structure.is_on_host,
        Crowd.OPERATOR: structure.is_operator,
        Crowd.OUTERMOST_OPERATOR: structure.is_operator & structure.is_outermost,
        Crowd.WITH_PHASE: structure.evident_phase != Phase.NONE,
        Crowd.FORWARD: structure.evident_phase == Phase.FORWARD,
        Crowd.BACKWARD: structure.opened_phase == Phase.BACKWARD,
        Crowd.MODEL_WORK: structure.is_model_work,
        Crowd.IN_MODEL: structure.is_in_model,
        Crowd.IN_CLOSURE: structure.is_plainly_in_closure,
        Crowd.LAUNCHED: structure.is_launched,
    }
    parts = []
    for what, is_chosen in chosen.items():
        rows = np.flatnonzero(is_chosen & excerpt.is_own)
        key = np.zeros(len(rows), np.int32)
        if what == Crowd.IN_MODEL:
            key = structure.by_site("outermost_module", spans.stack[rows])
        elif what == Crowd.IN_CLOSURE and len(rows):
            key = structure.glossary.purposes.optimizer_line[spans.stack[rows]]
        times = spans.start_ns[rows], spans.dur_ns[rows]
        parts.append(_extent(what, spans.thread[rows], key, *times))
    samples = structure.events.samples.take(structure.events.samples.running)
    times = samples.time_ns - samples.weight_ns, samples.weight_ns
    parts.append(_extent(Crowd.RUNNING, samples.thread, np.zeros_like(samples.thread), *times))
    return Extents.joined(parts)


def _extent(what: Crowd, thread: Column, key: Column, start: Column, dur: Column) -> Extents:
    if not len(thread):
        return Extents.of()
    example, group = groups_of(thread, key)
    first, last, end = (np.full(len(example), limit) for limit in (EVER, -EVER, -EVER))
    np.minimum.at(first, group, start)
    np.maximum.at(last, group, start)
    np.maximum.at(end, group, start + dur)
    return Extents.of(
        len(example),
        what=what,
        thread=thread[example],
        key=key[example],
        first_ns=first,
        last_start_ns=last,
        end_ns=end,
        total_ns=add_up(group, dur, len(example)),
    )
