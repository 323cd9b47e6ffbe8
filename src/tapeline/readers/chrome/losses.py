"""Counts whatever the reader skips, cannot match or has to guess."""

from collections import Counter
from typing import SupportsInt

from tapeline.schema.health import HealthCode

MESSAGES = {
    HealthCode.CUT_SHORT: "The file ends early. Every whole event before the cut is kept.",
    HealthCode.DAMAGED: "Parts of the file are not valid JSON or gzip, and were skipped.",
    HealthCode.REPAIRED: (
        "Events with text or values that JSON does not allow were kept, with escapes."
    ),
    HealthCode.NOT_AN_EVENT: (
        "Entries with no `ph`, or with fields of the wrong type, were skipped."
    ),
    HealthCode.NO_TIMESTAMP: (
        "Events whose `ts` is missing, not a number or out of range were skipped."
    ),
    HealthCode.NO_DURATION: "Slices whose `dur` is missing, negative or out of range were given 0.",
    HealthCode.UNSUPPORTED_EVENT: (
        "Samples, objects, async steps and other such events were skipped."
    ),
    HealthCode.UNMATCHED_BEGIN: (
        "Spans that never end last until the last event, and are not `finished`."
    ),
    HealthCode.UNMATCHED_END: "End events with nothing open were skipped.",
    HealthCode.MISMATCHED_END: (
        "End events closed the latest open span, although its name is another."
    ),
    HealthCode.OVERLAPPING_SPANS: (
        "Spans on one thread overlap without nesting; each keeps its own time."
    ),
    HealthCode.GUESSED_NESTING: (
        "The events changed since the export, so overlapping spans nest by time."
    ),
    HealthCode.UNMATCHED_FLOW: (
        "Flow events with no other end, or with no span under them, were skipped."
    ),
    HealthCode.NO_LAUNCH: "Device work has no launch in the file, and so no operator or line.",
    HealthCode.STACK_CUT: (
        "Stacks over 300 frames deep lost frames, which totals with callees leave out."
    ),
    HealthCode.BAD_COUNTER: "Counter values that are not numbers were skipped.",
    HealthCode.GUESSED_FREE: (
        "Memory events have no address: frees went to the latest block of that size."
    ),
    HealthCode.UNSEEN_FREE: (
        "Addresses were allocated again with no free between; the old block ends there."
    ),
    HealthCode.TRAILER_SKIPPED: (
        "What follows the events is too large to read. It may hold the time base."
    ),
}


class Losses(Counter[HealthCode]):
    def add(self, code: HealthCode, count: SupportsInt = 1) -> None:
        assert code in MESSAGES, code
        self[code] += int(count)
