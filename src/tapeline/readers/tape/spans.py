"""One lane's span records, finished and open, as columns in order of start."""

import numpy as np

from tapeline.events import NONE, Column, SpanFlag, Spans
from tapeline.readers.tape.clock import Clock
from tapeline.readers.tape.file import FLAG_SHIFT, TapeFile
from tapeline.readers.tape.notes import Definitions
from tapeline.readers.tape.windows import Windows
from tapeline.schema.layout import ChunkKind

_COVERED = np.uint64((1 << FLAG_SHIFT) - 1)
_RECORDED_FLAGS = SpanFlag.OVERLAPS | SpanFlag.STARTS_MODEL_CALL | SpanFlag.HAS_LINK


def read_lane(
    file: TapeFile,
    lane: int,
    definitions: Definitions,
    clock: Clock,
    windows: Windows,
    chunks: slice,
) -> tuple[Spans, Column]:
    """The spans, with parents as rows within the lane and no thread yet, and their start ticks."""
    records = _all_records(file, lane, windows, chunks)
    order = np.argsort(records["start"], kind="stable")
    start = records["start"][order]
    # What began after the open spans were read may have a parent that was not seen.
    newest = file.latest.get(lane) if file.is_live else None
    keep = np.searchsorted(start, newest, "right") if newest else len(start)
    order, start = order[:keep], start[:keep]

    parent = find_rows(start, records["parent_start"][order])
    parent[parent >= np.arange(len(parent), dtype=np.int32)] = NONE
    duration = records["duration"][order].clip(0, 1 << FLAG_SHIFT)
    covered = records["flags_and_covered"][order]
    flags = (covered >> np.uint64(FLAG_SHIFT)).astype(np.uint8)
    flags &= np.uint8(_RECORDED_FLAGS | SpanFlag.UNFINISHED)
    covered &= _COVERED
    label = definitions.labels(records["label"][order])
    stack = definitions.frames(records["stack"][order])
    link = records["link"][order]
    del records, order

    start_ns = clock.ns(start)
    dur_ns = clock.ns(start + duration)
    dur_ns -= start_ns
    self_ns = _self_ns(parent, duration, covered.view(np.int64), dur_ns)
    thread = np.zeros(len(start), np.int32)
    return Spans(thread, start_ns, dur_ns, self_ns, parent, label, stack, link, flags), start


def find_rows(start: Column, ticks: Column) -> Column:
    """The row of the span that began at each tick."""
    if not len(start):
        return np.full(len(ticks), NONE, np.int32)
    rows = np.searchsorted(start, ticks).astype(np.int32)
    rows[start.take(rows, mode="clip") != ticks] = NONE
    return rows


def _all_records(file: TapeFile, lane: int, windows: Windows, chunks: slice) -> Column:
    slots = file.open_spans.get(lane)
    if slots is None or not slots["start"].any():
        return file.records(ChunkKind.SPANS, lane, chunks)
    slots = slots[(slots["start"] != 0) & (windows.end_of(slots["start"]) >= file.horizon)]
    records = file.records(ChunkKind.SPANS, lane, chunks, spare=len(slots))
    finished = len(records) - len(slots)
    appended = records["start"][:finished]
    slots = slots[~np.isin(slots["start"], appended[np.isin(appended, slots["start"])])]

    has_ended = slots["ended"] != 0
    end = np.where(has_ended, slots["ended"], windows.end_of(slots["start"])).clip(slots["start"])
    under_child = np.where(slots["open_children"], end - slots["covered_since"], 0).clip(0)
    # Whatever is open has all later spans inside it, unless it belongs to a suspended coroutine.
    flags = slots["flags"] | np.where(has_ended, SpanFlag.OVERLAPS, SpanFlag.UNFINISHED)
    flags |= np.where(_is_on_one_path(slots), 0, SpanFlag.OVERLAPS)
    opened = records[finished : finished + len(slots)]
    for name in ("start", "parent_start", "label", "stack", "link"):
        opened[name] = slots[name]
    opened["duration"] = end - slots["start"]
    covered = (slots["covered"] + under_child).astype(np.uint64) & _COVERED
    opened["flags_and_covered"] = flags.astype(np.uint64) << np.uint64(FLAG_SHIFT) | covered
    return records[: finished + len(slots)]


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
    rows = np.flatnonzero(unexplained)
    self_ns[rows] = dur_ns[rows] * (1 - covered[rows] / duration[rows].clip(1)).clip(0)
    return np.maximum(self_ns, 0, out=self_ns)
