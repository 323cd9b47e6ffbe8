"""The few spans and samples that say where each thread is at some moment, however long the run."""

import numpy as np

from tapeline.events import Events, Samples, SpanFlag, Spans, nesting
from tapeline.events.nesting import EVER
from tapeline.model import run


def spans_at(events: Events, process: int, time_ns: int) -> Spans:
    """Those that were open, flagged as unfinished, and each thread's last to end."""
    cursor, kept = events.cursor(process), np.zeros(0, np.int64)
    cuts = (cut for cut in cursor.cuts(run.EVENTS_IN_WINDOW) if cut <= time_ns)
    for cut in (*cuts, max(time_ns + 1, 0)):
        spans = cursor.advance(cut, kept).spans
        end_ns, has_begun = spans.end_ns(slice(None)), spans.start_ns <= time_ns
        is_open = has_begun & ((end_ns > time_ns) | spans.has(SpanFlag.UNFINISHED))
        is_kept, has_ended = is_open | (has_begun & (end_ns >= cut)), has_begun & ~is_open
        for _, rows in nesting.runs(spans.thread):
            if has_ended[rows].any():
                is_kept[rows.start + np.where(has_ended[rows], end_ns[rows], -EVER).argmax()] = True
        is_kept = nesting.with_ancestors(is_kept, spans.parent)
        kept = np.flatnonzero(is_kept)
    flags = spans.flags | is_open * np.uint8(SpanFlag.UNFINISHED)
    return spans.read_only(flags=flags).only(is_kept)


def samples_until(events: Events, process: int, time_ns: int, recent_ns: int) -> Samples:
    """Each thread's recent ones, and the two between which it came to its last stack."""
    found = Samples.of()
    for samples in run.Run(events).samples(process):
        found = Samples.joined([found, samples.take(samples.time_ns <= time_ns)])
        is_kept = np.zeros(len(found), bool)
        for rows in nesting.rows_by(found.thread).values():
            is_kept[rows] = found.time_ns[rows] > found.time_ns[rows[-1]] - recent_ns
            before = np.flatnonzero(found.stack[rows] != found.stack[rows[-1]]).max(initial=0)
            is_kept[rows[before : before + 2]] = True
        found = found.take(is_kept)
    return found
