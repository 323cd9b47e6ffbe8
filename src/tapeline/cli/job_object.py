"""Has Windows end the program when the launcher dies, as PR_SET_PDEATHSIG does on Linux."""

import contextlib
import ctypes
from collections.abc import Iterator
from ctypes import c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

_EXTENDED_LIMIT_INFORMATION = 9
_BREAKAWAY_OK, _SILENT_BREAKAWAY_OK, _KILL_ON_JOB_CLOSE = 0x800, 0x1000, 0x2000
_PROCESS_TERMINATE, _PROCESS_SET_QUOTA = 0x1, 0x100


class _BasicLimits(ctypes.Structure):
    """JOBOBJECT_BASIC_LIMIT_INFORMATION"""

    _fields_ = (
        ("process_time", c_int64),
        ("job_time", c_int64),
        ("flags", c_uint32),
        ("least_working_set", c_size_t),
        ("most_working_set", c_size_t),
        ("most_processes", c_uint32),
        ("affinity", c_size_t),
        ("priority_class", c_uint32),
        ("scheduling_class", c_uint32),
    )


class _ExtendedLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION"""

    _fields_ = (("basic", _BasicLimits), ("io_counters", c_uint64 * 6), ("memory", c_size_t * 4))


@contextlib.contextmanager
def tied_to_this_process(pid: int) -> Iterator[None]:
    """While the block lasts, that process dies with this one. If Windows refuses, it does not."""
    with contextlib.ExitStack() as handles:
        with contextlib.suppress(OSError, AttributeError):
            _tie(ctypes.WinDLL("kernel32"), pid, handles)  # type: ignore[attr-defined]
        yield


def _tie(kernel32: Any, pid: int, handles: contextlib.ExitStack) -> None:
    def opened(function: Any, *arguments: object) -> c_void_p:
        function.restype = c_void_p
        if not (handle := c_void_p(function(*arguments))):
            raise OSError
        handles.callback(kernel32.CloseHandle, handle)
        return handle

    # No process inherits this handle, so it closes when the launcher ends.
    job = opened(kernel32.CreateJobObjectW, None, None)
    # The program's own children stay outside, and so outlive it as they would without tapeline.
    flags = _KILL_ON_JOB_CLOSE | _BREAKAWAY_OK | _SILENT_BREAKAWAY_OK
    limits = _ExtendedLimits(_BasicLimits(flags=flags))
    kind, size = c_int(_EXTENDED_LIMIT_INFORMATION), c_uint32(ctypes.sizeof(limits))
    if kernel32.SetInformationJobObject(job, kind, ctypes.byref(limits), size):
        rights = c_uint32(_PROCESS_TERMINATE | _PROCESS_SET_QUOTA)
        process = opened(kernel32.OpenProcess, rights, c_int(False), c_uint32(pid))
        kernel32.AssignProcessToJobObject(job, process)
