"""Starts and stops the tape, and turns down what only the native recorder can do."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

from tapeline import system
from tapeline.record.portable.annotations import leave_open_spans, state
from tapeline.record.portable.chunks import now
from tapeline.record.portable.room import Room
from tapeline.record.portable.tape import PortableTape
from tapeline.schema.layout import FileState, Limit, NoteKind

IS_NATIVE = KNOWS_FRAMES = USES_CPU_COUNTER = 0


def start(
    path: bytes,
    ledger: bytes,
    leader: bytes,
    stacks: bool,
    limit: int,
    limit_bytes: int,
    is_remote: bool,
    is_paused: bool,
    /,
) -> None:
    tape = PortableTape(
        path, Room(os.fsdecode(path), os.fsdecode(ledger), limit == Limit.UNLIMITED)
    )
    state.tape, state.has_stacks, state.is_paused = tape, stacks, False
    if is_paused:
        state.is_paused = True
        state.tape.note(NoteKind.PAUSE, (0,))


def stop(at_exit: bool, /) -> int:
    tape, state.tape = state.tape, None
    if not tape:
        return 0
    leave_open_spans()
    with contextlib.suppress(OSError):
        tape.define_profiled_files(state.code_settings)
        tape.close(FileState.EXITED if at_exit else FileState.STOPPED)
    return tape.error


def pause() -> None:
    if state.tape and not state.is_paused:
        state.is_paused = True
        leave_open_spans()
        state.tape.note(NoteKind.PAUSE, (now(),))


def resume() -> bool:
    if state.tape and state.is_paused:
        state.tape.note(NoteKind.RESUME, (now(),))
        state.is_paused = False
    return bool(state.tape and not state.tape.error)


def note(kind: int, number: int, first: str, second: str, /) -> None:
    has_number = kind in (NoteKind.THREAD_NAME, NoteKind.HEALTH)
    has_second = kind in (NoteKind.SOURCE, NoteKind.HEALTH)
    if state.tape:
        state.tape.note(NoteKind(kind), [number] * has_number, first, *[second] * has_second)


def set_annotation_helpers(*helpers: Callable[..., Any]) -> None:
    state.encode_args, state.decorate, state.on_unmatched_pop, state.on_bad_counter = helpers


def forward_spans(to: Callable[[int], Any] | None, /) -> None:
    state.forward_to = to


def set_code_origins(prefixes: dict[str, int], store_source: bool, /) -> None:
    state.code_settings = prefixes, store_source


def is_source_missing(file: str, /) -> bool:
    return bool(state.tape and file in state.tape.files and not os.path.exists(file))


def expect_exit(is_expected: bool, /) -> None:
    if state.tape:
        state.tape.expect_exit(is_expected)


def reserve_room(count: int, /) -> bool:
    return bool(state.tape and state.tape.reserve_beside(count))


def is_local(path: bytes, /) -> bool:
    return True


def is_first_interpreter() -> bool:
    return True  # each has a recorder of its own


def take_unchecked_sources() -> list[tuple[str, bytes, dict[int, str]]]:
    if state.tape:
        state.tape.sources.report_reloaded()
    return []


def load_cupti(library: bytes, /) -> str:
    return "this tapeline has no native recorder"


def _absent(*arguments: object) -> None:
    pass


can_sample = start_sampling = stop_sampling = watch = hold_watching = hold_keeper = flush = _absent
detach_torch = end_optimizer_step = has_nvtx = stop_nvtx = has_nvidia_driver = _absent
time_device = stop_timing = watch_cuda_memory = watch_sources = _absent


def _forget_parent() -> None:
    if state.tape:
        state.tape.abandon()
    state.tape = None


system.at_fork(after_in_child=_forget_parent)
