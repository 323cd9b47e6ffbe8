"""What a file says about its own gaps."""

import errno
import os
from collections.abc import Iterator, Sequence

from tapeline.readers.tape.coverage import Coverage
from tapeline.readers.tape.file import FileHeader, TapeFile
from tapeline.readers.tape.history import HistoryIndex
from tapeline.readers.tape.notes import Definitions
from tapeline.schema.health import HealthCode
from tapeline.schema.layout import ChunkKind, FileFlag, FileState, Loss

_MORE_ROOM = "Record to a disk with more room, or with a larger --ring."
_LOSSES = {
    Loss.TEXT_CUT: (
        HealthCode.TEXT_CUT,
        "Very long names were cut, and such shapes or arguments left out.",
    ),
    Loss.TOO_MANY_OPEN_SPANS: (
        HealthCode.TOO_MANY_OPEN_SPANS,
        "Spans were dropped: a thread had 262,144 open at once.",
    ),
    Loss.STACK_CUT: (
        HealthCode.STACK_CUT,
        "Stacks deeper than 2,048 frames lost their outer frames.",
    ),
    Loss.TORN_SAMPLE: (
        HealthCode.TORN_SAMPLE,
        "Stacks changed while being sampled; their time went to the next sample.",
    ),
    Loss.INTERNAL_ERROR: (
        HealthCode.INTERNAL_ERROR,
        "Events were dropped after a fault in tapeline, such as lack of memory.",
    ),
    Loss.NO_ROOM_IN_RING: (
        HealthCode.RING_TOO_SMALL,
        f"Source, names or live allocations found no room. {_MORE_ROOM}",
    ),
    Loss.DISK_NEARLY_FULL: (
        HealthCode.DISK_NEARLY_FULL,
        "The tape stopped growing, since nine tenths of the space that was free at the start had "
        "been used.",
    ),
    Loss.CLOCK_JUMP: (
        HealthCode.CLOCK_JUMPED,
        "The machine slept or was moved during the run. That time is left out.",
    ),
}


def state_of(file: FileHeader) -> str:
    if file.state == FileState.RECORDING:
        return "died" if not file.is_live else "paused" if file.is_paused else "live"
    return "exited" if file.state == FileState.EXITED else "stopped"


def health_of(
    file: TapeFile, definitions: Definitions, coverage: Coverage, history: HistoryIndex | None
) -> Iterator[tuple[str, int, str]]:
    has_events = file.latest or file.count(ChunkKind.SAMPLES)
    # A pool ends its workers straight after their last task, which may not be copied by then.
    may_lack_tasks = file.flags & FileFlag.IS_COPIED and definitions.process.get("pool")
    is_worth_telling = (may_lack_tasks and not file.is_live) or (
        has_events and not _was_dismissed(file, definitions)
    )
    if file.is_live and has_events:
        yield HealthCode.LIVE, 1, "Still recording: this is what it had written so far."
    elif file.state == FileState.RECORDING and is_worth_telling:
        kept = "Finished spans are kept."
        if file.flags & FileFlag.IS_COPIED:
            kept = "Its last moments may not have reached the network filesystem."
        yield HealthCode.DIED, 1, f"Ended abruptly (killed, crashed or os._exit). {kept}"
    elif file.state == FileState.FAILED:
        is_full = file.error in (errno.ENOSPC, errno.EDQUOT)
        yield (
            HealthCode.DISK_FULL if is_full else HealthCode.WRITE_FAILED,
            1,
            f"Recording stopped early: {os.strerror(file.error)}. The program ran on.",
        )
    elif file.state == FileState.FULL and not _option(definitions, "max_size"):
        yield (
            HealthCode.RING_TOO_SMALL,
            1,
            f"Recording stopped: its threads filled its file. {_MORE_ROOM}",
        )
    elif file.state == FileState.FULL:
        yield HealthCode.SIZE_LIMIT, 1, "Recording stopped at max_size. The program ran on."
    yield from _gaps(file, definitions, coverage)
    slowest = history.slowest if history else []
    if missed := [step.number for step in slowest if not step.sections and not step.is_warm_up]:
        yield (
            HealthCode.SLOW_STEPS_DROPPED,
            len(missed),
            f"Of the slowest steps that were dropped, {len(missed)} found no room to stay whole: "
            f"{', '.join(map(str, sorted(missed)))}. They keep their times. {_MORE_ROOM}",
        )
    if file.is_cut_short:
        yield (
            HealthCode.CUT_SHORT,
            1,
            f"{file.path.name} is cut short. Copy it again to see the rest.",
        )
    if file.lost_bytes or definitions.damaged:
        yield (
            HealthCode.DAMAGED,
            file.lost_bytes // 4096 + definitions.damaged or 1,
            f"Parts of {file.path.name} are damaged, and were skipped.",
        )
    for loss, (code, message) in _LOSSES.items():
        # No time is lost with a torn sample, and a few move no figure.
        harmless = max(5, file.count(ChunkKind.SAMPLES) // 50) if loss == Loss.TORN_SAMPLE else 0
        if file.losses[loss] > harmless:
            yield code, file.losses[loss] % 2**63, message
    for (stated, message), count in definitions.health.items():
        yield stated, count, message


def health_of_job(files: Sequence[TapeFile]) -> Iterator[tuple[str, int, str]]:
    # Each file has its host's count, as it stood when that process last asked for room.
    files = sorted(files, key=lambda file: file.dropped_files)
    of_hosts = {file.clock_id or file.path: file.dropped_files for file in files}
    if count := sum(of_hosts.values()) % 2**63:
        yield (
            HealthCode.PROCESSES_DROPPED,
            count,
            "To stay within its size, the tape left out the recordings that had ended first.",
        )


def _option(definitions: Definitions, name: str) -> object:
    config = definitions.process.get("config")
    return config.get(name) if isinstance(config, dict) else None


def _gaps(
    file: TapeFile, definitions: Definitions, coverage: Coverage
) -> Iterator[tuple[str, int, str]]:
    if file.horizon:
        cause = "The tape reached its bound, and dropped the oldest events. To keep them all, "
        cause += "record with --max-size unlimited."
        if _option(definitions, "ring"):
            cause = "The ring has dropped the oldest events."
        if not file.alive_wall_ns and file.version > 1:  # which the native recorder states
            cause += " The portable recorder keeps nothing of the steps that it drops."
        counts = " Hits and times from --lines are those of the whole run."
        yield HealthCode.RING, 1, cause + counts * bool(_option(definitions, "lines"))
    steps, counted = _option(definitions, "steps"), definitions.process.get("steps_counted")
    stalls = file.losses[Loss.STALL] % 2**63
    pauses = len(coverage.pauses) + (not steps and bool(file.is_paused))
    if stalls:
        yield (
            HealthCode.STALLED,
            stalls,
            "Recording paused until its file could be written again, so that the program need not "
            "wait. What happened meanwhile is left out. Record to a local disk.",
        )
    if steps and coverage.is_empty and counted:
        yield (
            HealthCode.STEPS_NOT_REACHED,
            1,
            f"Steps {steps} never came: the program ran {counted}.",
        )
    elif not steps and coverage.is_empty:
        yield (
            HealthCode.PAUSED,
            1,
            "Paused from the start, so nothing is recorded. Use `tapeline resume`.",
        )
    elif pauses > stalls:
        yield (
            HealthCode.PAUSED,
            pauses - stalls,
            "Recording was paused. What happened meanwhile is left out.",
        )


def _was_dismissed(file: TapeFile, definitions: Definitions) -> bool:
    """Idle workers are ended with a signal, and a fork on its way to an exec just vanishes."""
    facts = definitions.process
    is_idle = not any(slots["start"].any() for slots in file.open_spans.values())
    is_bare_fork = facts.get("forked") and not file.count(ChunkKind.SPANS)
    return is_idle and bool(facts.get("pool") or facts.get("worker") or is_bare_fork)
