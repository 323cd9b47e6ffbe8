"""Which of a lane's spans a file has yet to show, when each can be seen open and then finished."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from tapeline.events import Column, SpanFlag
from tapeline.readers.tape.file import FLAG_SHIFT, RECORDS, joined_records, last_ticks
from tapeline.schema.layout import ChunkKind

NO_RECORDS = np.zeros(0, RECORDS[ChunkKind.SPANS])
NO_SLOTS = np.zeros(0, RECORDS[ChunkKind.OPEN_SPANS])
STILL_OPEN = -1  # as a duration


class Changes(NamedTuple):
    """Records of spans, by start. An open one has no duration."""

    whole: Column
    begun: Column
    overlapping: Column  # begun earlier, still open, and found not to nest
    ended: Column  # begun earlier


@dataclass
class Lane:
    """Spans are named by their start."""

    seen_open: set[int] = field(default_factory=set)  # at the last poll
    begun: set[int] = field(default_factory=set)
    overlapping: set[int] = field(default_factory=set)  # among the open ones
    ended_in_slot: set[int] = field(default_factory=set)  # shown whole, though a slot may have it

    def copy(self) -> Self:
        return type(self)(*(set(starts) for starts in vars(self).values()))

    def changes(self, records: Column, slots: Column, pauses: Column, until: int | None) -> Changes:
        """`until` is the last tick that the file covers, if it ends with this poll."""
        if self.ended_in_slot:
            records = records[~_among(records, self.ended_in_slot)]
            self.ended_in_slot &= set(slots["start"].tolist())
            slots = slots[~_among(slots, self.ended_in_slot)]
        # A slot is cleared after its record is written, and never if a kill comes between.
        is_written = np.isin(slots["start"], records["start"])
        self.ended_in_slot |= _starts(slots[is_written]) | _starts(records[-1:])
        slots = slots[~is_written]
        spans = joined_records(records, _as_records(slots, pauses))
        self.ended_in_slot |= _starts(slots[spans["duration"][len(records) :] != STILL_OPEN])
        spans = spans.take(np.argsort(spans["start"], kind="stable"))
        self._flag_overlaps(spans)
        if until is not None:
            spans = _cut(spans, until)

        is_open, was_begun = spans["duration"] == STILL_OPEN, _among(spans, self.begun)
        # A span that is open at just one poll is better shown whole, at the next.
        begins = is_open & ~was_begun & _among(spans, self.seen_open)
        overlaps = is_open & (flags_of(spans) & SpanFlag.OVERLAPS != 0)
        is_found_out = was_begun & overlaps & ~_among(spans, self.overlapping)
        self.seen_open, self.overlapping = _starts(spans[is_open]), _starts(spans[overlaps])
        self.begun = _starts(spans[is_open & (was_begun | begins)])
        return Changes(
            spans.compress(~is_open & ~was_begun),
            spans[begins],
            spans[is_found_out],
            spans[~is_open & was_begun],
        )

    def _flag_overlaps(self, spans: Column) -> None:
        """The recorder says so only at the end: that a later span's parent is older than it."""
        oldest_parent = np.minimum.accumulate(spans["parent_start"][::-1])[::-1]
        is_crossed = np.append(oldest_parent[1:] < spans["start"][:-1], False)[: len(spans)]
        is_undecided = (spans["duration"] == STILL_OPEN) | (
            flags_of(spans) & SpanFlag.UNFINISHED != 0
        )
        is_crossed = (is_crossed & is_undecided) | _among(spans, self.overlapping)
        _flag(spans, is_crossed, SpanFlag.OVERLAPS)


def flags_of(records: Column) -> Column:
    return (records["flags_and_covered"] >> np.uint64(FLAG_SHIFT)).astype(np.int64)


def _flag(records: Column, chosen: Column, flag: SpanFlag) -> None:
    records["flags_and_covered"][chosen] |= np.uint64(int(flag) << FLAG_SHIFT)


def _starts(records: Column) -> set[int]:
    return set(records["start"].tolist())


def _among(records: Column, starts: set[int]) -> Column:
    return np.isin(records["start"], np.fromiter(starts, np.int64, len(starts)))


def _as_records(slots: Column, pauses: Column) -> Column:
    """A slot stays taken if another thread ends its span, and for ever if a pause cuts it."""
    records = np.zeros(len(slots), NO_RECORDS.dtype)
    for name in ("start", "parent_start", "label", "stack", "link"):
        records[name] = slots[name]
    records["flags_and_covered"] = slots["flags"].astype(np.uint64) << np.uint64(FLAG_SHIFT)
    cut = np.append(pauses, 0)[np.searchsorted(pauses, slots["start"])]
    has_ended = slots["ended"] != 0
    end = np.where(has_ended, slots["ended"], cut)
    records["duration"] = np.where(end, (end - slots["start"]).clip(0), STILL_OPEN)
    _flag(records, has_ended, SpanFlag.OVERLAPS)
    _flag(records, ~has_ended & (cut != 0), SpanFlag.UNFINISHED)
    return records


def _cut(spans: Column, until: int) -> Column:
    spans = spans.compress(spans["start"] <= until)
    is_cut = (spans["duration"] == STILL_OPEN) | (last_ticks(spans) > until)
    spans["duration"][is_cut] = until - spans["start"][is_cut]
    _flag(spans, is_cut, SpanFlag.UNFINISHED)
    return spans
