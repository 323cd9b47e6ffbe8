"""Slices to spans: labelled, given threads, put in order and nested."""

import numpy as np

from tapeline.events import NONE, Column, Events, SpanFlag, Spans
from tapeline.events.kinds import DEVICE_WORK, SPAN_KINDS, Kind
from tapeline.readers.chrome import corrections, forest, labels, links, stacks
from tapeline.readers.chrome.event import whole
from tapeline.readers.chrome.records import Records
from tapeline.readers.chrome.slices import Slices
from tapeline.readers.chrome.streamed import STATED_FLAGS, Extras
from tapeline.readers.chrome.tracks import Tracks
from tapeline.readers.chrome.vocabulary import DEVICE_NOTES, VIZTRACER_CALLS
from tapeline.schema.health import HealthCode

# Of spans with the same start and end, which holds which.
_OUTSIDE_IN = dict.fromkeys(SPAN_KINDS, 2) | {Kind.PYTHON: 0, Kind.USER: 1, Kind.RUNTIME: 3}
_OUTSIDE_IN |= dict.fromkeys(DEVICE_WORK, 4)


def spans_of(
    events: Events, records: Records, tracks: Tracks, slices: Slices, extras: Extras
) -> tuple[Spans, Column, Column]:
    """The spans, then the rows of runtime calls and of the device work that each launched."""
    # Only an end event's arguments, which are rare, tell two slices of one template apart.
    has_args = np.append(records.by_template(lambda template: template.args != b"{}"), False)
    closer = np.where(has_args[slices.closer], slices.closer, NONE)
    sorts, sort = np.unique(
        slices.template.astype(np.int64) << 32 | closer + 1, return_inverse=True
    )
    templates = [records.templates[index] for index in (sorts >> 32).tolist()]
    described, own_threads, stated_links = [], [], []
    for template, end in zip(templates, (sorts & 0xFFFFFFFF).tolist(), strict=True):
        args = labels.args_of(template, records.losses)
        if end:
            args |= labels.args_of(records.templates[end - 1], records.losses)
        if records.is_own:
            label = labels.own_label(template, args)
            stack = (
                extras.stack(template.pid, args.get("stack"))
                if records.is_streamed
                else stacks.own_stack(events, args)
            )
            own_threads.append(tracks.thread_of(template, args))
        else:
            label = labels.foreign_label(template, args, tracks.tensorflow_kind(template))
            stack = stacks.stated_stack(events, args, records.losses) if "Call stack" in args else 0
        flags = SpanFlag.UNFINISHED if records.is_own and args.get("finished") is False else 0
        if records.is_streamed:
            flags |= (whole(args.get("flags")) or 0) & STATED_FLAGS
            stated_links.append(whole(args.get("link"), 2**32))
        described.append((events.labels.add(label), stack, SPAN_KINDS.index(label.kind), flags))
    label_of, stack_of, kind_of, flags_of = np.array(described, np.int32).reshape(-1, 4).T

    def is_kind(*kinds: Kind) -> Column:
        return np.isin(kind_of, [SPAN_KINDS.index(kind) for kind in kinds])[sort]

    is_async = slices.flags & np.uint8(SpanFlag.OVERLAPS) != 0
    number = np.where(is_async | records.is_own, NONE, slices.number)
    link = number * (has_link := is_kind(Kind.OPERATOR) & (number >= 0))
    if records.is_streamed:
        # That of a pair of events is among its arguments, since its number is taken.
        of_pair = np.array([NONE if one is None else one for one in stated_links], np.int64)[sort]
        link = np.where(of_pair == NONE, slices.number, of_pair).clip(0, 2**32 - 1)
        of_process = np.array([events.threads[one].process for one in own_threads], np.int64)
        number = np.where(link, of_process[sort] << 32 | link, NONE)
    calls, work = links.correlated(number, is_kind(Kind.RUNTIME), is_kind(*DEVICE_WORK))
    if len(tracks.processes) > 1 and not records.is_own:
        for device, launcher in np.unique(np.stack([sort[work], sort[calls]], 1), axis=0).tolist():
            tracks.give_device(templates[device], templates[launcher])
    thread = np.array(own_threads or [tracks.thread_of(t) for t in templates], np.int32)[sort]

    process = np.array([one.process for one in events.threads], np.int64)
    place = process[thread] << 32 | thread
    tie = np.array([_OUTSIDE_IN[kind] for kind in SPAN_KINDS])[kind_of][sort]
    if records.is_own:
        tie = ~is_async
    # VizTracer writes a call when it ends, and so the inner one first.
    is_reversed = np.array([t.cat in VIZTRACER_CALLS for t in templates], bool)[sort]
    tie = tie * 2 * len(slices) + np.arange(len(slices)) * np.where(is_reversed, -1, 1)
    order = _sorted(place, slices.time_ns, slices.dur_ns, tie)
    spans = Spans.of(
        len(slices),
        thread=thread,
        start_ns=slices.time_ns,
        dur_ns=slices.dur_ns,
        label=label_of[sort],
        stack=stack_of[sort],
        link=link,
        flags=slices.flags | flags_of[sort] | has_link * np.uint8(SpanFlag.HAS_LINK),
    ).take(order)

    # A launch too short for the clock, at the very end of an operator, is still the operator's.
    holds_at_end = (is_kind(Kind.RUNTIME) | records.is_own)[order]
    if records.is_streamed:
        forest.nest_as_stated(spans, slices.since_parent[order])
    elif is_async.any() and not records.is_own:
        _nest_by_id(spans, np.where(is_async, slices.number, 0)[order], holds_at_end)
    else:
        forest.nest(spans, spans.thread, holds_at_end)
    # A device's rows overlap by design: waits and annotations are drawn over its work.
    is_odd = np.array([t.cat not in DEVICE_NOTES for t in templates], bool)[sort]
    # Likewise, a range begins inside one traced Python call and ends inside another.
    is_odd &= ~is_async & ~is_kind(Kind.PYTHON, *DEVICE_WORK)
    records.losses.add(HealthCode.OVERLAPPING_SPANS, _overlaps_among(spans, is_odd[order]))
    if records.is_own:
        corrections.apply(records, tracks, spans)
    else:
        stacks.add_traced_stacks(events, spans, records.losses)
    row_of = np.empty(len(order), np.int32)
    row_of[order] = np.arange(len(order))
    return spans, row_of[calls], row_of[work]


def _sorted(place: Column, start_ns: Column, dur_ns: Column, tie: Column) -> Column:
    """By place, start, longest first, then tie. The last two keys are seldom needed."""
    order = np.lexsort((start_ns, place))
    is_tied = (np.diff(start_ns[order]) == 0) & (np.diff(place[order]) == 0)
    slots = np.flatnonzero(np.append(is_tied, False) | np.append(False, is_tied))[: len(order)]
    rows = order[slots]
    order[slots] = rows[np.lexsort((tie[rows], -dur_ns[rows], start_ns[rows], place[rows]))]
    return order


def _overlaps_among(spans: Spans, is_chosen: Column) -> int:
    if not (spans.has(SpanFlag.OVERLAPS) & is_chosen).any():
        return 0
    chosen = spans.take(is_chosen)
    chosen.flags[:] = 0
    forest.nest(chosen, chosen.thread, np.zeros(len(chosen), bool))
    return int(chosen.has(SpanFlag.OVERLAPS).sum())


def _nest_by_id(spans: Spans, identifier: Column, holds_at_end: Column) -> None:
    """An async span lies only inside one with the same id."""
    order = np.lexsort((identifier, spans.thread))
    grouped = spans.take(order)
    is_next = (np.diff(grouped.thread) != 0) | (np.diff(identifier[order]) != 0)
    forest.nest(grouped, np.append(0, np.cumsum(is_next)), holds_at_end[order])
    spans.parent[order] = np.where(grouped.parent == NONE, NONE, order[grouped.parent])
    spans.self_ns[order], spans.flags[order] = grouped.self_ns, grouped.flags
