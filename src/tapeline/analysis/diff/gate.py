"""Whether the step kept within a limit. What cannot be judged does not pass."""

import math
from collections.abc import Mapping

from tapeline.analysis.diff.caveats import (
    BUSY_MACHINE,
    DIFFERENT_OPTIONS,
    DIFFERENT_STEPS,
    NO_STEPS,
    OVERSUBSCRIBED,
    TOO_FEW_STEPS,
)
from tapeline.analysis.diff.changes import DRIFT
from tapeline.analysis.diff.rows import Caveat, Gate, TimeChange


def judge(
    step: TimeChange, beside: list[TimeChange], percent: float, warnings: list[Caveat]
) -> Gate:
    messages = {warning.code: warning.message for warning in warnings}

    def unknown(why: str) -> Gate:
        return Gate(percent, True, "unknown", f"Not judged. {why}")

    if step.low_ns is None or step.high_ns is None:
        return unknown(messages.get(NO_STEPS) or messages[TOO_FEW_STEPS])
    if DIFFERENT_STEPS in messages:
        return unknown(messages[DIFFERENT_STEPS])
    low, high = (100 * ns / max(1, step.before_ns) for ns in (step.low_ns, step.high_ns))
    subject = "the step" if step.name == "step" else "an item"
    if low > percent:
        message = f"Failed: {subject} is more than {percent:g}% slower, beyond noise."
        return Gate(percent, True, "failed", message)
    whole_ns = step.before_ns + sum(one.before_ns for one in beside)
    for one in beside:
        if one.low_ns is not None and 100 * (one.low_ns + step.low_ns) > percent * whole_ns:
            message = f"Failed: with its {one.name}, {subject} is more than {percent:g}% slower."
            return Gate(percent, True, "failed", message)
    if DIFFERENT_OPTIONS in messages:  # a dearer way to record BEFORE would hide a regression
        return unknown(messages[DIFFERENT_OPTIONS])
    if high <= percent:
        message = f"Passed: {subject} is not more than {percent:g}% slower."
        return Gate(percent, False, "passed", message)
    return unknown(
        f"{subject.capitalize()} changed by {low:+.1f}% to {high:+.1f}%, which may or may not "
        f"be over {percent:g}%. {_remedy(messages, percent)}"
    )


def _remedy(messages: Mapping[str, str], percent: float) -> str:
    if percent <= 100 * math.expm1(DRIFT):
        return f"The interval is at least ±{DRIFT:.0%}, so give a limit well above that."
    if OVERSUBSCRIBED.code in messages:
        return "Record again on a quieter machine, or with fewer threads or workers."
    if BUSY_MACHINE.code in messages:
        return "Record again on a quieter machine."
    return "Record more steps, or give another limit."
