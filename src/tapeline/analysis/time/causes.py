"""What the samples say of each entry of the account: its reason, and its native library."""

import numpy as np

from tapeline.events import Column
from tapeline.events.nesting import at
from tapeline.model.account.entries import Reason
from tapeline.model.window import Window
from tapeline.schema.layout import SampleReason

_DEVICE = 255  # beside the reasons that a tape has
_MEASURED: dict[int, str] = {
    Reason.OPERATOR: "operator",
    Reason.COMPILE: "compile",
    Reason.GARBAGE_COLLECTION: "gc",
    Reason.TRACED: "python",
}


def causes_of(window: Window) -> dict[str, Column]:
    """The keys `cause` and `library`, for a tally. Both are 0 for an entry that is no sample."""
    samples, rows = window.samples, window.account.sample
    # The driver spins while it waits, so the kernel sees a thread that runs.
    awaits_device = window.structure.by_site("awaits_device", samples.stack)
    awaits_device &= samples.reason != SampleReason.STARVED
    return {
        "cause": at(np.where(awaits_device, np.uint8(_DEVICE), samples.reason), rows),
        "library": at(samples.library * ~awaits_device, rows),
    }


def cause_name(reason: int, cause: int) -> str | None:
    """From the keys of a tally's row. None where nothing says why the time passed."""
    if cause == _DEVICE:
        return "device"
    return SampleReason(cause).name.lower() if cause else _MEASURED.get(reason)
