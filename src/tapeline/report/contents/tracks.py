"""Where each span lies on a timeline, with the short ones merged if there are too many."""

import heapq
from dataclasses import dataclass, replace

import numpy as np

from tapeline.events import NONE, Column, Label, SpanFlag, nesting
from tapeline.events.kinds import FLOW_KINDS
from tapeline.events.nesting import at
from tapeline.model import links
from tapeline.model.run import Run
from tapeline.model.selected import Selected, Shown
from tapeline.model.sheets import Choice, Listed, Sheet, sheets
from tapeline.report.contents.merging import Lengths, Merger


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


def tracks_of(selected: Selected, wanted: Choice, rest: Lengths, others: int) -> Tracks:
    """A box for each wanted span and for the longest `others` of the `rest`, which are merged."""
    run, below_ns = selected.run, rest.threshold(others)

    def is_kept(shown: Shown) -> Column:
        return np.logical_or(wanted(shown), shown.spans.dur_ns >= below_ns)

    merged_ones = sheets(selected, "merging short spans", is_kept) if below_ns else iter(())
    merger, parts, found, count = Merger(merged_ones, below_ns, others), [], [], 0
    for sheet in sheets(selected, "laying out the timeline", is_kept, links.Linker(selected)):
        parts.append(_boxed(sheet, merger.firsts_in(sheet)))
        found.append(sheet.links)
        count += int(sheet.is_new.sum())
        del sheet  # before the next is read
    spans = Listed.drained(parts)
    spans = spans.take(np.argsort(spans.id))

    inner, merged = spans.dur_ns - spans.self_ns, np.zeros(len(spans), np.int64)
    blocks = np.flatnonzero(~spans.is_chosen)
    ends = [merger.end_ns[one] for one in spans.id[blocks].tolist()]
    spans.dur_ns[blocks], inner[blocks] = ends - spans.start_ns[blocks], 0
    # Ids have no gaps, so those that no box has belong to the merged box before them.
    left_out_before = spans.id[blocks] - np.cumsum(spans.is_chosen)[blocks]
    merged[blocks] = np.diff(left_out_before, append=count - np.count_nonzero(spans.is_chosen))

    looks, look = _looks(spans)
    used, label = np.unique(looks.label, return_inverse=True)
    flops, labels = run.glossary.label_flops, run.events.labels
    times = spans.start_ns, spans.dur_ns, inner
    return Tracks(
        Boxes(spans.id, spans.thread, _lanes(spans), *times, spans.step, merged, look),
        Looks(**{**vars(looks), "label": label}),
        _links(links.Links.joined(found), spans.id),
        [_shown(labels[index], flops[index]) for index in used.tolist()],
        _frames(run, np.union1d(looks.site, looks.stack)),
        merged=int(merged.sum()),
        merged_below_ns=below_ns,
    )


def _boxed(sheet: Sheet, firsts: Column) -> Listed:
    """The kept spans that end in it, and these rows. Each one's parent is the span above it."""
    spans = sheet.spans
    has_box = spans.is_chosen & sheet.ends_here
    has_box[firsts] = True
    boxed = spans.take(has_box)
    nests = spans.is_chosen & ~spans.has(SpanFlag.OVERLAPS)
    above = at(nesting.nearest(nests, spans.parent), boxed.parent, NONE)
    return replace(boxed, parent_id=at(spans.id, above, NONE))


def _shown(label: Label, flops: int | None) -> tuple[object, ...]:
    return label.kind, label.name, label.shapes, label.dtypes, label.args, flops


def _lanes(spans: Listed) -> Column:
    """Spans that nest lie under their parents. Those that overlap get lanes beneath them all."""
    overlaps = spans.has(SpanFlag.OVERLAPS) & spans.is_chosen
    lane = nesting.depths(nesting.find_rows(spans.id, spans.parent_id))
    for _, part in nesting.runs(spans.thread) if overlaps.any() else ():
        loose = np.flatnonzero(overlaps[part]) + part.start
        first = lane[part][~overlaps[part]].max(initial=-1) + 1
        lane[loose] = first + _free_lanes(spans.start_ns[loose], spans.end_ns(loose))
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


def _looks(spans: Listed) -> tuple[Looks, Column]:
    """Numbered as they first appear, so that a loop's numbers count up and pack well."""
    label, site, stack, phase = spans.label, spans.site, spans.stack, spans.phase
    bears_flops, finished = spans.bears_flops, ~spans.has(SpanFlag.UNFINISHED)
    _, place = np.unique(site.astype(np.int64) << 32 | stack, return_inverse=True)
    key = (place << 31 | label) * 32 + phase * 4 + bears_flops * 2 + finished
    _, firsts, look = np.unique(key, return_index=True, return_inverse=True)
    order = np.argsort(firsts)
    columns = label, site, stack, phase, bears_flops, finished
    return Looks(*(column[firsts[order]] for column in columns)), np.argsort(order)[look]


def _links(found: links.Links, ids: Column) -> Links:
    kind, source, target = found.take(np.argsort(found.target.id, kind="stable"))
    return Links(np.searchsorted(ids, source.id), np.searchsorted(ids, target.id), kind)


def _frames(run: Run, stacks: Column) -> dict[int, tuple[object, ...]]:
    events, sites = run.events, run.glossary.sites
    found: dict[int, tuple[object, ...]] = {}
    for stack in stacks.tolist():
        chain = run.glossary.frames_of(stack)
        for index, caller in zip(chain, [*chain[1:], 0], strict=False):
            if index in found:
                break
            frame, site = events.frames[index], sites[index]
            module = events.modules[site.module].name
            found[index] = (caller, frame.file, frame.function, frame.line, site.own, *module)
    return found
