"""One lane's span records, finished and open, as columns in order of start."""

import numpy as np

from tapeline.events import NONE, Column, SpanFlag, Spans
from tapeline.events.nesting import find_rows
from tapeline.readers.tape.clock import Clock
from tapeline.readers.tape.coverage import Coverage
from tapeline.readers.tape.file import FLAG_SHIFT, RECORDS, TapeFile
from tapeline.readers.tape.notes import Definitions
from tapeline.schema.layout import UNKNOWN_COVER, ChunkKind

_COVERED = np.uint64((1 << FLAG_SHIFT) - 1)
_RECORDED_FLAGS = (
    SpanFlag.OVERLAPS | SpanFlag.STARTS_MODEL_CALL | SpanFlag.HAS_LINK | SpanFlag.HAS_OWNER
)


def spans_from(
    records: Column, newest: int | None, definitions: Definitions, clock: Clock
) -> tuple[Spans, Column]:
    """The spans, with parents as rows among them and no thread yet, and the row of each record.

    Those that began after the tick `newest` are left out.
    """
    order = np.argsort(records["start"], kind="stable")
    start = records["start"].take(order)
    keep = np.searchsorted(start, newest, "right") if newest else len(start)
    order, start = order[:keep], start[:keep]

    parent = _parents(start, records["parent_start"].take(order))
    duration = records["duration"].take(order).clip(0, 1 << FLAG_SHIFT)
    covered = records["flags_and_covered"].take(order)
    flags = (covered >> np.uint64(FLAG_SHIFT)).astype(np.uint8)
    flags &= np.uint8(_RECORDED_FLAGS | SpanFlag.UNFINISHED)
    covered &= _COVERED
    label = definitions.labels(records["label"].take(order))
    stack = definitions.frames(records["stack"].take(order))
    link = records["link"].take(order)
    del records

    start_ns = clock.ns(start)
    dur_ns = clock.ns(start + duration)
    dur_ns -= start_ns
    self_ns = _self_ns(parent, duration, covered.view(np.int64), dur_ns)
    thread = np.zeros(len(start), np.int32)
    return Spans(thread, start_ns, dur_ns, self_ns, parent, label, stack, link, flags), order


def _parents(start: Column, parent_start: Column) -> Column:
    """Only later children are searched for, since a first child follows its parent."""
    is_first = np.append(False, parent_start[1:] == start[:-1])[: len(start)]
    parent = np.arange(len(start), dtype=np.int32) * is_first - np.int32(1)
    rows = np.flatnonzero(~is_first & (parent_start != 0) & (parent_start < start))
    parent[rows] = find_rows(start, parent_start.take(rows))
    return parent


def open_records(file: TapeFile, lane: int, coverage: Coverage, appended: Column) -> Column:
    """The lane's open spans, in the form of finished ones. `appended` are starts to leave out."""
    slots = file.open_spans.get(lane)
    if slots is None or not slots["start"].any():
        return np.zeros(0, RECORDS[ChunkKind.SPANS])
    slots = slots[(slots["start"] != 0) & (coverage.end_of(slots["start"]) >= file.kept_from)]
    slots = slots[~np.isin(slots["start"], appended[np.isin(appended, slots["start"])])]

    has_ended = slots["ended"] != 0
    end = np.where(has_ended, slots["ended"], coverage.end_of(slots["start"])).clip(slots["start"])
    under_child = np.where(slots["open_children"], end - slots["covered_since"], 0).clip(0)
    # Whatever is open has all later spans inside it, unless it belongs to a suspended coroutine.
    flags = slots["flags"] | np.where(has_ended, SpanFlag.OVERLAPS, SpanFlag.UNFINISHED)
    flags |= np.where(_is_on_one_path(slots), 0, SpanFlag.OVERLAPS)
    opened = np.zeros(len(slots), RECORDS[ChunkKind.SPANS])
    for name in ("start", "parent_start", "label", "stack", "link"):
        opened[name] = slots[name]
    opened["duration"] = end - slots["start"]
    covered = (slots["covered"] + under_child).astype(np.uint64) & _COVERED
    opened["flags_and_covered"] = flags.astype(np.uint64) << np.uint64(FLAG_SHIFT) | covered
    return opened


def _is_on_one_path(slots: Column) -> Column:
    """The newest open span and its ancestors."""
    parents = dict(zip(slots["start"].tolist(), slots["parent_start"].tolist(), strict=True))
    path, tick = [], max(parents, default=0)
    while tick in parents:
        path.append(tick)
        tick = parents.pop(tick)
    return np.isin(slots["start"], path)


def _self_ns(parent: Column, duration: Column, covered: Column, dur_ns: Column) -> Column:
    self_ns = dur_ns.copy()
    children = np.flatnonzero(parent != NONE)
    parents = parent[children]
    # Where the children did not overlap, subtract their own times, so that sums are exact.
    np.subtract.at(self_ns, parents, dur_ns[children])
    unexplained = covered.copy()
    np.subtract.at(unexplained, parents, duration[children])
    rows = np.flatnonzero((unexplained != 0) & (covered != UNKNOWN_COVER))
    self_ns[rows] = dur_ns[rows] * (1 - covered[rows] / duration[rows].clip(1)).clip(0)
    return np.maximum(self_ns, 0, out=self_ns)
