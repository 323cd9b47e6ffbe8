"""Starts and stops the tape, and turns down what only the native recorder can do."""

import os
from collections.abc import Callable
from typing import Any

from tapeline import system
from tapeline.record.portable.annotations import begin_gap, leave_open_spans, state
from tapeline.record.portable.chunks import ChunkFile, now, take_anchor
from tapeline.record.portable.disks import is_local as is_local
from tapeline.record.portable.room import Room
from tapeline.record.portable.tape import PortableTape
from tapeline.schema.layout import FileState, Limit, NoteKind, Origin, SampleReason

IS_NATIVE = KNOWS_FRAMES = USES_CPU_COUNTER = 0

_closers: list[Callable[[], None]] = []  # of files that a fork has inherited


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
    begun = take_anchor()

    def open_file() -> ChunkFile:
        while _closers:
            _closers.pop()()
        room = Room(os.fsdecode(path), os.fsdecode(ledger), limit == Limit.UNLIMITED)
        return ChunkFile(path, room, begun, is_copied=is_remote)

    tape = PortableTape(path, open_file, is_remote, leader)
    if not is_remote and (error := tape.writer.error):
        raise OSError(error, os.strerror(error))
    state.tape, state.has_stacks, state.is_paused = tape, stacks, False
    if is_paused:
        state.is_paused = True
        state.tape.note(NoteKind.PAUSE, (0,))


def stop(at_exit: bool, /) -> int:
    tape, state.tape = state.tape, None
    if not tape:
        return 0
    leave_open_spans()
    return tape.close(FileState.EXITED if at_exit else FileState.STOPPED, state.code_settings)


def flush() -> int:
    return state.tape.writer.flush() if state.tape else 0


def hold_keeper(held: bool, /) -> None:
    if state.tape:
        state.tape.writer.hold_keeper(held)


def call_after_fork(function: Callable[[], None], /) -> None:
    function()  # it starts no thread here: the keeper returns with the next record


def pause() -> None:
    if state.tape and not state.is_paused:
        state.is_paused = True
        begin_gap(state.tape)


def resume() -> bool:
    if state.tape and state.is_paused:
        if not state.tape.is_stalled:
            state.tape.note(NoteKind.RESUME, (now(),))
        state.is_paused = False
    # Also during a stall: the hooks must be there when it ends, which nothing here announces.
    return bool(state.tape and not state.tape.writer.has_ended)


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
    tape = state.tape
    return bool(tape and tape.files.get(file) == Origin.USER and file not in tape.sources.found)


def expect_exit(is_expected: bool, /) -> None:
    if state.tape and is_expected:
        state.tape.writer.tell(lambda file: file.set_state(FileState.EXITED))
        flush()
    elif state.tape:
        state.tape.writer.tell(lambda file: file.set_state(FileState.RECORDING))


def reserve_room(count: int, /) -> bool:
    return bool(state.tape and state.tape.reserve_beside(count))


def is_first_interpreter() -> bool:
    return True  # each has a recorder of its own


def take_unchecked_sources() -> list[tuple[str, bytes, dict[int, str]]]:
    if state.tape:
        state.tape.sources.store_arrived()
    return []


def load_cupti(library: bytes, /) -> str:
    return "this tapeline has no native recorder"


def _absent(*arguments: object) -> None:
    pass


can_sample = start_sampling = stop_sampling = watch = hold_watching = _absent
detach_torch = end_optimizer_step = has_nvtx = stop_nvtx = has_nvidia_driver = _absent
time_device = stop_timing = watch_cuda_memory = watch_sources = objects_of_types = _absent
begin_coasting = coast_on = _absent


def end_coasting() -> int:
    return 0


def limits() -> tuple[int, int]:
    return 2**32 - 1, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def wait_of_thread(pid: int, tid: int, /) -> tuple[int, int]:
    return SampleReason.UNKNOWN, 0


def _forget_parent() -> None:
    if state.tape:
        _closers.append(state.tape.writer.abandon())
    state.tape = None


system.at_fork(after_in_child=_forget_parent)
