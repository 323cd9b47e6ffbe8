"""The launcher's calls to Windows, against a stand-in for kernel32 with the real C signatures."""

import ctypes
import os
import signal
import struct
import sys
from ctypes import CFUNCTYPE, c_int, c_uint32, c_void_p
from types import SimpleNamespace

import pytest

from tapeline.cli import child

JOB, PROCESS = 0x7000_0000_0001, 0x7000_0000_0002  # too wide for an int
SIGNATURES = {
    "CreateJobObjectW": (c_void_p, c_void_p, c_void_p),
    "SetInformationJobObject": (c_int, c_void_p, c_int, c_void_p, c_uint32),
    "OpenProcess": (c_void_p, c_uint32, c_int, c_uint32),
    "AssignProcessToJobObject": (c_int, c_void_p, c_void_p),
    "CloseHandle": (c_int, c_void_p),
}
PROGRAM = "import os, sys; open('pid', 'w').write(str(os.getpid())); sys.exit(3)"


@pytest.fixture
def run(monkeypatch):
    """Returns the calls that running PROGRAM made, of which the one named fails."""

    def with_failing(failing=None):
        calls, callbacks, kernel32 = [], [], SimpleNamespace()

        def answer(name, *arguments):
            if name == "SetInformationJobObject":
                arguments = (*arguments[:2], ctypes.string_at(*arguments[2:]))
            if name == "CloseHandle":
                assert os.path.exists("pid") or failing  # else the close would have killed it
            calls.append((name, *arguments))
            return (name != failing) * {"CreateJobObjectW": JOB, "OpenProcess": PROCESS}.get(
                name, 1
            )

        for name, signature in SIGNATURES.items():
            callbacks.append(CFUNCTYPE(*signature)(lambda *given, name=name: answer(name, *given)))
            # As a library hands it out: with no types declared.
            setattr(
                kernel32,
                name,
                ctypes.CDLL(None)._FuncPtr(ctypes.cast(callbacks[-1], c_void_p).value),
            )
        monkeypatch.setattr(ctypes, "WinDLL", {"kernel32": kernel32}.get, raising=False)
        monkeypatch.delattr(signal, "pthread_sigmask")
        assert child.run_command([sys.executable, "-c", PROGRAM], dict(os.environ)) == 3
        return calls

    return with_failing


def test_the_program_alone_is_in_a_job_that_dies_with_the_launcher(run):
    calls = run()
    # winnt.h on 64 bits: 144 bytes, with LimitFlags at 16. The flags kill, and let children out.
    limits = struct.pack("<16xI124x", 0x2000 | 0x1000 | 0x800)
    with open("pid") as file:
        pid = int(file.read())
    assert calls == [
        ("CreateJobObjectW", None, None),
        ("SetInformationJobObject", JOB, 9, limits),
        ("OpenProcess", 0x101, 0, pid),
        ("AssignProcessToJobObject", JOB, PROCESS),
        ("CloseHandle", PROCESS),
        ("CloseHandle", JOB),
    ]


@pytest.mark.parametrize(
    ("failing", "closed"),
    [
        ("CreateJobObjectW", []),
        ("SetInformationJobObject", [JOB]),
        ("OpenProcess", [JOB]),
        ("AssignProcessToJobObject", [PROCESS, JOB]),
    ],
)
def test_the_program_runs_whichever_call_fails(run, failing, closed):
    calls = run(failing)
    assert calls[len(calls) - len(closed) :] == [("CloseHandle", handle) for handle in closed]
    assert calls[-len(closed) - 1][0] == failing
