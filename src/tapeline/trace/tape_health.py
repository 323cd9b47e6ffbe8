"""What a file says about its own gaps."""

import errno
import os
from collections.abc import Iterator

from tapeline.trace.tape_format import Kind, State, TapeFile
from tapeline.trace.tape_notes import Definitions
from tapeline.trace.tape_windows import Windows

_TORN_SAMPLE = 3
_LOSSES = [
    ("text_cut", "Names over 64 KiB were cut, and shapes or arguments over 64 KiB left out."),
    ("too_many_open_spans", "Spans were dropped: a thread had 262,144 open at once."),
    ("stack_cut", "Stacks deeper than 2,048 frames lost their outer frames."),
    ("torn_sample", "Stacks changed while being sampled; their time went to the next sample."),
    ("internal_error", "Events were dropped after a fault in tapeline, such as lack of memory."),
    ("ring_too_small", "Source, names or live allocations found no room. Use a larger ring."),
]


def state_of(file: TapeFile) -> str:
    if file.state == State.RECORDING:
        return "died" if not file.is_live else "paused" if file.is_paused else "live"
    return "exited" if file.state == State.EXITED else "stopped"


def health_of(
    file: TapeFile, definitions: Definitions, windows: Windows
) -> Iterator[tuple[str, int, str]]:
    has_events = file.latest or file.count(Kind.SAMPLES)
    if file.is_live and has_events:
        yield "live", 1, "Still recording: this is what it had written so far."
    elif file.state == State.RECORDING and has_events and not _was_dismissed(file, definitions):
        yield "died", 1, "Ended abruptly (killed, crashed or os._exit). Finished spans are kept."
    elif file.state == State.FAILED:
        is_full = file.error in (errno.ENOSPC, errno.EDQUOT)
        yield (
            "disk_full" if is_full else "write_failed",
            1,
            f"Recording stopped early: {os.strerror(file.error)}. The program ran on.",
        )
    elif file.state == State.FULL and file.ring_bytes:
        yield (
            "ring_too_small",
            1,
            "Recording stopped: its threads filled the ring. Use a larger one.",
        )
    elif file.state == State.FULL:
        yield "size_limit", 1, "Recording stopped at max_size. The program ran on."
    yield from _gaps(file, definitions, windows)
    if file.is_cut_short:
        yield "cut_short", 1, f"{file.path.name} is cut short. Copy it again to see the rest."
    if file.lost_bytes or definitions.damaged:
        yield (
            "damaged",
            file.lost_bytes // 4096 + definitions.damaged or 1,
            f"Parts of {file.path.name} are damaged, and were skipped.",
        )
    for index, ((code, message), count) in enumerate(zip(_LOSSES, file.losses, strict=False)):
        # No time is lost with a torn sample, and a few move no figure.
        harmless = max(5, file.count(Kind.SAMPLES) // 50) if index == _TORN_SAMPLE else 0
        if count > harmless:
            yield code, count % 2**63, message
    for (code, message), count in definitions.health.items():
        yield code, count, message


def _gaps(
    file: TapeFile, definitions: Definitions, windows: Windows
) -> Iterator[tuple[str, int, str]]:
    if file.horizon:
        yield "ring", 1, "The ring has dropped the oldest events, and keeps the latest."
    config = definitions.process.get("config")
    steps = config.get("steps") if isinstance(config, dict) else None
    counted = definitions.process.get("steps_counted")
    if steps and windows.is_empty and counted:
        yield "steps_not_reached", 1, f"Steps {steps} never came: the program ran {counted}."
    elif not steps and windows.is_empty:
        yield "paused", 1, "Paused from the start, so nothing is recorded. Use `tapeline resume`."
    elif count := len(windows.pauses) + (not steps and bool(file.is_paused)):
        yield "paused", count, "Recording was paused. What happened meanwhile is left out."


def _was_dismissed(file: TapeFile, definitions: Definitions) -> bool:
    """Idle workers are ended with a signal, and a fork on its way to an exec just vanishes."""
    facts = definitions.process
    is_idle = not any(slots["start"].any() for slots in file.open_spans.values())
    is_bare_fork = facts.get("forked") and not file.count(Kind.SPANS)
    return is_idle and bool(facts.get("pool") or facts.get("worker") or is_bare_fork)
