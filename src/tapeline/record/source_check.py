"""Whether a file's text is the one that the running code was compiled from."""

import builtins
import functools
import gc
import os
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType

from tapeline import system

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC
_MADE_BY_DYNAMO = ("torch_dynamo_resume_in", "<resume in")


@functools.cache
def process_start_ns() -> int:
    """On the wall clock, a time before which Python read no module. 0 where that is not known."""
    status = system.process_status(os.getpid())
    # A fork has the modules of its parent.
    while status and status.flags & _FORKED_WITHOUT_EXEC:
        status = system.process_status(status.parent)
    if not status or not hasattr(os, "sysconf"):
        return 0
    # The kernel rounds down, and a script is often written just before it is run.
    since_boot_ns = (status.started + 1) * 10**9 // os.sysconf("SC_CLK_TCK")
    return time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME) + since_boot_ns


def is_unchanged(file: str) -> bool:
    """Since the process began. Ask after reading it, so that a change meanwhile counts."""
    try:
        return os.path.isabs(file) and os.stat(file).st_ctime_ns <= process_start_ns()
    except OSError:
        return False


def compiled_from(text: str | bytes) -> set[CodeType]:
    """Code objects are equal if their instructions, constants, names, lines and columns are."""
    import warnings  # only now: it must be in sys.modules, which start-up has taken it out of

    try:
        with warnings.catch_warnings(module=warnings, action="ignore"):
            return set(_with_nested(compile(text, "<source>", "exec", dont_inherit=True)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return set()


def compiles_to(text: str | bytes, codes: Iterable[CodeType]) -> bool:
    compiled = compiled_from(text)
    return all(code in compiled or code.co_name.startswith(_MADE_BY_DYNAMO) for code in codes)


def running_codes() -> list[CodeType]:
    # Python 3.11 can collect while it makes an object for another thread's frame. If a callback
    # or a finalizer then lets go of the GIL, and that thread ends, Python deadlocks or crashes.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        stacks = map(traceback.walk_stack, sys._current_frames().values())
        return [frame.f_code for stack in stacks for frame, _ in stack]
    finally:
        if was_enabled:
            gc.enable()


def live_codes(files: set[str], also: Iterable[CodeType] = ()) -> dict[str, dict[int, CodeType]]:
    """Those of each file's functions and running frames, by address."""
    # Functions refer to the builtins. Unlike get_objects(), this copies few of a fork's pages.
    holders = gc.get_referrers(vars(builtins))
    codes = [holder.__code__ for holder in holders if type(holder) is FunctionType]
    found: dict[str, dict[int, CodeType]] = defaultdict(dict)
    for code in (*codes, *running_codes(), *also):
        if code.co_filename in files:
            found[code.co_filename] |= {id(one): one for one in _with_nested(code)}
    return found


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _with_nested(constant)
