"""Counts whatever the reader skips, cannot match or has to guess."""

from collections import Counter
from typing import SupportsInt

MESSAGES = {
    "cut_short": "The file ends early. Every whole event before the cut is kept.",
    "damaged": "Parts of the file are not valid JSON or gzip, and were skipped.",
    "repaired": "Events with text or values that JSON does not allow were kept, with escapes.",
    "not_an_event": "Entries with no `ph`, or with fields of the wrong type, were skipped.",
    "no_timestamp": "Events whose `ts` is missing, not a number or out of range were skipped.",
    "no_duration": "Slices whose `dur` is missing, negative or out of range were given 0.",
    "unsupported_event": "Samples, objects, async steps and other such events were skipped.",
    "unmatched_begin": "Spans that never end last until the last event, and are not `finished`.",
    "unmatched_end": "End events with nothing open were skipped.",
    "mismatched_end": "End events closed the latest open span, although its name is another.",
    "overlapping_spans": "Spans on one thread overlap without nesting; each keeps its own time.",
    "guessed_nesting": "The events changed since the export, so overlapping spans nest by time.",
    "unmatched_flow": "Flow events with no other end, or with no span under them, were skipped.",
    "no_launch": "Device work has no launch in the file, and so no operator or line.",
    "stack_cut": "Stacks over 300 frames deep lost frames, which totals with callees leave out.",
    "bad_counter": "Counter values that are not numbers were skipped.",
    "guessed_free": "Memory events have no address: frees went to the latest block of that size.",
    "unseen_free": "Addresses were allocated again with no free between; the old block ends there.",
    "trailer_skipped": "What follows the events is too large to read. It may hold the time base.",
}


class Losses(Counter[str]):
    def add(self, code: str, count: SupportsInt = 1) -> None:
        assert code in MESSAGES, code
        self[code] += int(count)
