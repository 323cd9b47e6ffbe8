"""Looks at Python processes that run without tapeline: py-spy reads stacks, and Linux the rest."""

import functools
import os
import re
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from tapeline import _native, progress, system
from tapeline.errors import ArgumentError
from tapeline.events import Events, Frame, Process
from tapeline.events.identity import settle_ranks
from tapeline.liveness import Presence, halt_of
from tapeline.permission import why_not_permitted
from tapeline.readers.installed import unchanged_text
from tapeline.readers.running import spy
from tapeline.readers.running.processes import Target, family_of
from tapeline.record.origins import origin_of
from tapeline.schema.layout import CELL_FILES, Origin, SampleReason

_LOOKS, _LOOK_SECONDS = 7, 0.15  # at what each thread waits for, between the two at its stack
_MOST_AT_ONCE = 16
_OWN_FOLDER = os.path.join(os.path.dirname(system.__file__), "")
_RUNTIME = re.compile(r".*/(?:lib(?:64)?/python\d[^/]*|(?:site|dist)-packages/torch)/")


@dataclass
class ObservedThread:
    tid: int | None
    name: str | None
    stack: int
    native: list[str] | None
    holds_gil: bool
    is_active: bool
    has_moved: bool
    has_woken: bool
    waits: list[SampleReason | None]  # at each look; None where it ran


@dataclass
class Observed:
    process: Process  # whose number is its pid
    events: Events = field(default_factory=Events)  # with its frames and source
    threads: list[ObservedThread] = field(default_factory=list)
    for_ns: int = 0  # between the looks
    cpu_ns: int = 0  # that all of its threads used meanwhile
    problem: str | None = None


def observe(pid: int) -> list[Observed]:
    """The process and its descendants, as far as they are Python's."""
    if sys.platform != "linux":
        raise ArgumentError(
            f"`where --pid` needs Linux. Here, try `py-spy dump --pid {pid}`, or record the job "
            "with `tapeline run`."
        )
    status = system.process_status(pid)
    if not status or status.state == "Z":
        raise ArgumentError(f"No process {pid} is running here. `ps -e` lists those that are.")
    command, family = spy.command(), family_of(pid)
    targets = [one for one in family if one.is_python]
    if not any(one.is_reachable for one in targets):
        if refused := [one for one in targets + family if not one.is_reachable]:
            raise ArgumentError(why_not_permitted(refused[0].pid))
        raise ArgumentError(
            f"Process {pid} is not Python, and neither is any process that it has started. "
            "Give the id of the job's Python process."
        )
    found: list[Observed] = []
    with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
        for one in pool.map(functools.partial(_observe, command), targets):
            progress.announce(f"looking at process {len(found) + 1:,} of {len(targets):,}")
            found.append(one)
    if not any(one.threads for one in found):
        raise ArgumentError(found[0].problem or f"Process {pid} runs no Python code just now.")
    settle_ranks([one.process for one in found])
    return found


def _observe(command: str, target: Target) -> Observed:
    observed, pid = Observed(target.described()), target.pid
    if not target.is_reachable:
        observed.problem = why_not_permitted(pid)
        return observed
    try:
        before = spy.dump(command, pid, with_native=False)
        turns = {one.tid: target.turns_of(one.tid) for one in before if one.tid}
        waits = _watch(target, before, observed)
        woken = {tid for tid, earlier in turns.items() if target.turns_of(tid) != earlier}
        halt = halt_of(system.process_status(pid))
        observed.process.presence = Presence(time.time_ns(), halt=halt)
        after = before if halt else _with_native_frames(command, pid, observed)
    except spy.SpyError as error:
        observed.problem = f"Cannot read process {pid}: {error}."
        if not system.is_running(pid, target.status.started):
            observed.process.state, observed.problem = "exited", f"Process {pid} has just ended."
        return observed
    earlier = {thread.ident: thread.frames for thread in before}
    for thread in sorted(after, key=lambda one: (one.tid != pid, one.tid or 0)):
        if thread.frames:
            observed.threads.append(
                ObservedThread(
                    thread.tid,
                    thread.name or ("MainThread" if thread.tid == pid else None),
                    _stack(observed.events, target, thread.frames),
                    thread.native,
                    thread.holds_gil,
                    thread.is_active,
                    has_moved=earlier.get(thread.ident) != thread.frames,
                    has_woken=thread.tid in woken,
                    waits=waits[thread.tid],
                )
            )
    if any(_is_loader_worker(frame) for frame in observed.events.frames):
        observed.process.name, observed.process.is_worker = "DataLoader worker", True
    return observed


def _watch(
    target: Target, threads: list[spy.Thread], observed: Observed
) -> dict[int | None, list[SampleReason | None]]:
    waits: dict[int | None, list[SampleReason | None]] = defaultdict(list)
    start_ns, cpu_ns = time.monotonic_ns(), target.cpu_ns()
    for _ in range(_LOOKS):
        time.sleep(_LOOK_SECONDS)
        for tid in filter(None, (thread.tid for thread in threads)):
            reason, futex = _native.wait_of_thread(target.pid, tid)
            if target.is_in_interpreter(futex):  # no other lock is among the interpreter's globals
                reason = SampleReason.GIL
            is_running = not reason and (one := system.process_status(tid)) and one.state == "R"
            waits[tid].append(None if is_running else SampleReason(reason))
    observed.for_ns, observed.cpu_ns = time.monotonic_ns() - start_ns, target.cpu_ns() - cpu_ns
    return waits


def _with_native_frames(command: str, pid: int, observed: Observed) -> list[spy.Thread]:
    try:
        return spy.dump(command, pid, with_native=True)
    except spy.SpyError as error:
        observed.problem = f"Process {pid} is shown without native frames: {error}."
        return spy.dump(command, pid, with_native=False)


def _stack(events: Events, target: Target, frames: list[spy.Frame]) -> int:
    stack = 0
    for file, function, line in reversed(frames):
        origin = _origin_of(file, target)
        stack = events.frames.add(Frame(stack, file, function, line, origin))
        if (
            origin == Origin.USER
            and file not in events.sources
            and (text := _text_of(file, target))
        ):
            events.sources[file] = text
    return stack


def _origin_of(file: str, target: Target) -> Origin:
    typed = (*CELL_FILES, "<string>") if target.command else CELL_FILES
    prefixes: dict[str, int] = {"<": Origin.RUNTIME, **dict.fromkeys(typed, Origin.USER)}
    prefixes[_OWN_FOLDER] = Origin.TAPELINE
    if runtime := _RUNTIME.match(file):
        prefixes[runtime[0]] = Origin.RUNTIME
    if os.path.basename(os.path.dirname(file)) == "bin" and not file.endswith(".py"):
        prefixes[file] = Origin.LIBRARY  # a package's command
    return Origin(origin_of(file, prefixes))


def _text_of(file: str, target: Target) -> str | None:
    if file == "<string>":
        return target.command
    # Code can name any file as its own, and the reader may have more rights than the process.
    return unchanged_text(target.path_of(file), target.loaded_ns) if file.endswith(".py") else None


def _is_loader_worker(frame: Frame) -> bool:
    return frame.function == "_worker_loop" and frame.file.endswith("/worker.py")
