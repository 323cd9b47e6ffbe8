"""Where each span lies on a timeline, with the short ones merged if there are too many."""

import heapq
from dataclasses import dataclass

import numpy as np

from tapeline.events import NONE, Column, Label, SpanFlag, nesting
from tapeline.events.kinds import FLOW_KINDS
from tapeline.events.nesting import at
from tapeline.model.whole import Whole


@dataclass(frozen=True)
class Boxes:
    """By thread and then start. A box is one span, or stands for `merged` short ones."""

    id: Column  # of the span, or of the first that is merged
    thread: Column
    lane: Column
    start_ns: Column
    dur_ns: Column
    inner_ns: Column  # the duration less the self time
    step: Column
    merged: Column
    look: Column


@dataclass(frozen=True)
class Looks:
    """What many boxes have in common. A loop repeats a few thousand looks."""

    label: Column
    site: Column  # the stack that it is charged to
    stack: Column
    phase: Column
    bears_flops: Column
    finished: Column


@dataclass(frozen=True)
class Links:
    """Between boxes."""

    source: Column
    target: Column
    kind: Column
    kinds: tuple[str, ...] = FLOW_KINDS


@dataclass(frozen=True)
class Tracks:
    boxes: Boxes
    looks: Looks
    links: Links
    labels: list[tuple[object, ...]]  # kind, name, shapes, dtypes, args, FLOPs
    frames: dict[int, tuple[object, ...]]  # caller, file, function, line, own frame, model, module
    merged: int
    merged_below_ns: int


def tracks_of(whole: Whole, is_wanted: Column, others: int) -> Tracks:
    """A box for each wanted span and for the longest `others`. The rest are merged."""
    spans = whole.events.spans
    below_ns = _threshold(spans.dur_ns[~is_wanted], others)
    is_kept = is_wanted | (spans.dur_ns >= below_ns)
    firsts, ends, counts = _merge(whole, is_kept, below_ns, others)
    has_box = is_kept.copy()
    has_box[firsts] = True
    rows = np.flatnonzero(has_box)
    start, dur = spans.start_ns[rows], spans.dur_ns[rows]
    inner, merged = dur - spans.self_ns[rows], np.zeros(len(rows), np.int64)
    blocks = np.searchsorted(rows, firsts)
    dur[blocks], inner[blocks], merged[blocks] = ends - start[blocks], 0, counts

    looks, look = _looks(whole, rows)
    used, label = np.unique(looks.label, return_inverse=True)
    flops, labels = whole.glossary.label_flops, whole.events.labels
    step, lane = whole.step_number[rows], _lanes(whole, rows, is_kept)
    return Tracks(
        Boxes(rows, spans.thread[rows], lane, start, dur, inner, step, merged, look),
        Looks(**{**vars(looks), "label": label}),
        _links(whole, rows, is_kept),
        [_shown(labels[index], flops[index]) for index in used.tolist()],
        _frames(whole, np.union1d(looks.site, looks.stack)),
        merged=int(counts.sum()),
        merged_below_ns=below_ns,
    )


def _shown(label: Label, flops: int | None) -> tuple[object, ...]:
    return label.kind, label.name, label.shapes, label.dtypes, label.args, flops


def _threshold(durations: Column, count: int) -> int:
    """A round duration that at most `count` reach."""
    if len(durations) <= count:
        return 0
    first_left_out = int(np.partition(durations, -count - 1)[-count - 1])
    power = 10 ** (len(str(first_left_out)) - 1)
    return next(power * digit for digit in (1, 2, 5, 10) if power * digit > first_left_out)


def _merge(whole: Whole, is_kept: Column, gap_ns: int, most: int) -> tuple[Column, ...]:
    """The first row, end and span count of each run of neighbours that are not kept."""
    spans = whole.events.spans
    tops = np.flatnonzero(~is_kept & at(is_kept, spans.parent, True))
    if not len(tops):
        return (np.zeros(0, np.int64),) * 3
    kept_before, ends = np.cumsum(is_kept, dtype=np.int32)[tops], spans.end_ns(tops)
    gaps = spans.start_ns[tops[1:]] - ends[:-1]
    begins = np.append(True, gaps >= max(gap_ns, _threshold(gaps, most // 2)))
    for column in (kept_before, spans.parent[tops], spans.thread[tops]):
        begins[1:] |= column[1:] != column[:-1]
    # A long run is cut, so that it still shows its phases as they change.
    begins[:: max(64, 2 * len(tops) // max(most, 1))] = True
    firsts = np.flatnonzero(begins)
    left_out_before = tops[firsts] - kept_before[firsts]
    counts = np.diff(left_out_before, append=len(spans) - np.count_nonzero(is_kept))
    return tops[firsts], np.maximum.reduceat(ends, firsts), counts


def _lanes(whole: Whole, rows: Column, is_kept: Column) -> Column:
    """Spans that nest lie under their parents. Those that overlap get lanes beneath them all."""
    spans = whole.events.spans
    overlaps = spans.has(SpanFlag.OVERLAPS) & is_kept
    above = at(nesting.nearest(is_kept & ~overlaps, spans.parent), spans.parent[rows], NONE)
    lane = nesting.depths(np.where(above == NONE, NONE, np.searchsorted(rows, above)))
    for _, part in nesting.runs(spans.thread[rows]) if overlaps.any() else ():
        is_loose = overlaps[rows[part]]
        loose = rows[part][is_loose]
        first = lane[part][~is_loose].max(initial=-1) + 1
        lane[part][is_loose] = first + _free_lanes(spans.start_ns[loose], spans.end_ns(loose))
    return lane


def _free_lanes(starts: Column, ends: Column) -> Column:
    lanes = []
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
        while busy and busy[0][0] <= start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        lanes.append(heapq.heappop(free) if free else len(busy))
        heapq.heappush(busy, (end, lanes[-1]))
    return np.array(lanes, np.int32)


def _looks(whole: Whole, rows: Column) -> tuple[Looks, Column]:
    """Numbered as they first appear, so that a loop's numbers count up and pack well."""
    spans, structure = whole.events.spans, whole.structure
    label, site, stack = spans.label[rows], structure.charged_stack[rows], spans.stack[rows]
    phase, bears_flops = whole.phase[rows], structure.bears_flops[rows]
    finished = ~spans.has(SpanFlag.UNFINISHED)[rows]
    _, place = np.unique(site.astype(np.int64) << 32 | stack, return_inverse=True)
    key = (place << 31 | label) * 32 + phase * 4 + bears_flops * 2 + finished
    _, firsts, look = np.unique(key, return_index=True, return_inverse=True)
    order = np.argsort(firsts)
    columns = label, site, stack, phase, bears_flops, finished
    return Looks(*(column[firsts[order]] for column in columns)), np.argsort(order)[look]


def _links(whole: Whole, rows: Column, is_kept: Column) -> Links:
    pairs = whole.links
    source, target = (np.concatenate(ends) for ends in zip(*pairs.values(), strict=True))
    kind = np.repeat(np.arange(len(pairs)), [len(ends[0]) for ends in pairs.values()])
    shown = np.flatnonzero(is_kept[source] & is_kept[target])
    shown = shown[np.argsort(target[shown], kind="stable")]
    return Links(
        np.searchsorted(rows, source[shown]), np.searchsorted(rows, target[shown]), kind[shown]
    )


def _frames(whole: Whole, stacks: Column) -> dict[int, tuple[object, ...]]:
    events, sites = whole.events, whole.glossary.sites
    found: dict[int, tuple[object, ...]] = {}
    for stack in stacks.tolist():
        chain = whole.glossary.frames_of(stack)
        for index, caller in zip(chain, [*chain[1:], 0], strict=False):
            if index in found:
                break
            frame, site = events.frames[index], sites[index]
            module = events.modules[site.module].name
            found[index] = (caller, frame.file, frame.function, frame.line, site.own, *module)
    return found
