"""Makes the directory that a recording goes into, and keeps two jobs out of one.

A job's ledger, which the recorder keeps its bound in, is also its claim: a launcher holds a lock on
it, so the tape is seen to be in use before the job's first Python has started.
"""

import contextlib
import enum
import itertools
import os
import time
from collections.abc import Callable, Iterator

from tapeline import system
from tapeline.errors import ArgumentError, RecordingError
from tapeline.liveness import is_being_written, pid_of_writer
from tapeline.record import notes
from tapeline.schema.layout import LEDGER_SUFFIX, PROCESS_SUFFIX, SWITCH_SUFFIX, is_tape_file
from tapeline.system import host_in_file_names

_PATIENCE_SECONDS = 2


class UnwritableError(RecordingError):
    """A recording's path cannot be opened."""


class Existing(enum.Enum):
    """What to do with a recording that is there already."""

    REFUSE = enum.auto()
    REPLACE = enum.auto()
    APPEND = enum.auto()
    # The processes of one job all start alike. These join it while it runs, and else refuse.
    JOIN_RANKS = enum.auto()
    JOIN_GROUP = enum.auto()  # only if it is this process group's
    CONTINUE = enum.auto()  # as the same job and within its bound, though none of it runs now

    @classmethod
    def chosen(cls, force: bool, append: bool) -> "Existing":
        if force and append:
            raise ArgumentError("force replaces a recording and append joins it. Choose one.")
        return cls.REPLACE if force else cls.APPEND if append else cls.REFUSE


@contextlib.contextmanager
def claim(path: "str | os.PathLike[str]", existing: Existing, remedy: str) -> Iterator[str]:
    """The absolute path of a tape that is ready for new files, and in use while the block lasts."""
    _sweep()
    path = os.fspath(path)
    if os.path.lexists(path) and not os.path.isdir(path):
        raise RecordingError(f"{path} is a file, and a tape is a folder. Choose another path.")
    tape = os.path.abspath(path)
    with contextlib.ExitStack() as held:
        try:
            os.makedirs(path, mode=0o700, exist_ok=True)
            own = f"{host_in_file_names()}-{os.getpid()}-"
            if existing is Existing.REPLACE and any(n.startswith(own) for n in os.listdir(tape)):
                wait_for_workers(tape)
            with locked(tape):
                _clear(path, existing, remedy)
                held.callback(release, tape)
                ledger = open(ledger_of(tape), "a+b", opener=system.open_private)  # noqa: SIM115
                system.try_lock(held.enter_context(ledger), shared=True)
        except OSError as error:
            raise unwritable(path, error) from None
        yield tape


def wait_for_workers(tape: str) -> None:
    """Those that outlive this process's recording take a moment to stop theirs."""
    with contextlib.suppress(OSError):
        _wait_until(lambda: not is_in_use(tape))


def release(tape: str) -> None:
    """Remove this host's ledger, unless the job runs on."""
    with contextlib.suppress(OSError), locked(tape):
        if not is_in_use(tape, host_in_file_names()):
            os.remove(ledger_of(tape))


def new_path(stem: str) -> str:
    """Make a tape in the current folder, under a name that nothing has yet."""
    stem += time.strftime("-%Y%m%d-%H%M%S")
    for number in itertools.count(1):
        path = f"{stem}.tape" if number == 1 else f"{stem}-{number}.tape"
        try:
            os.mkdir(path, mode=0o700)
            break
        except FileExistsError:
            continue
        except OSError as error:
            raise unwritable(path, error) from None
    return path


def new_file_in(tape: str) -> str:
    # Containers share host names and pids, and a pid comes again after an exec.
    return os.path.join(
        tape, f"{host_in_file_names()}-{os.getpid()}-{os.urandom(4).hex()}{PROCESS_SUFFIX}"
    )


def ledger_of(tape: str) -> str:
    return os.path.join(tape, host_in_file_names() + LEDGER_SUFFIX)


def unwritable(path: str, error: OSError) -> RecordingError:
    return UnwritableError(f"Can't open trace file {path}: {error.strerror}. Choose another path.")


def in_use(path: str) -> RecordingError:
    return RecordingError(
        f"A running job is recording to {path}. Choose another path, or end that job first."
    )


def may_join(tape: str, existing: Existing) -> bool:
    """Whether this process is a part of the job that is recording to it."""
    if existing is Existing.JOIN_GROUP:
        return not _has_other_group(tape)
    return existing not in (Existing.REFUSE, Existing.REPLACE)


def _sweep() -> None:
    with notes.contained("remove what ended processes left"):
        from tapeline import scratch  # a process that only joins a job does without its imports

        scratch.sweep()


def _clear(path: str, existing: Existing, remedy: str) -> None:
    names = os.listdir(path)
    ours = [name for name in names if is_tape_file(name)]
    is_running = is_in_use(path)
    # With no lock on it, this host's ledger is that of a job that was killed.
    recorded = [name for name in ours if name != host_in_file_names() + LEDGER_SUFFIX]
    if existing is Existing.JOIN_GROUP and _has_other_group(path):
        existing = Existing.REFUSE
    elif existing in (Existing.JOIN_RANKS, Existing.JOIN_GROUP):
        is_done = not is_running and any(
            not name.endswith((LEDGER_SUFFIX, SWITCH_SUFFIX)) for name in ours
        )
        names = [name for name in names if not name.startswith(".")]
        existing = Existing.REFUSE if is_done or (names and not ours) else Existing.APPEND
    if existing in (Existing.REFUSE, Existing.REPLACE):
        if names and not ours:
            raise RecordingError(f"{path} is a folder of other files. Choose a new path.")
        if is_running:
            raise in_use(path)
        if recorded and existing is Existing.REFUSE:
            raise RecordingError(f"{path} already holds a recording. {remedy}")
    _check_writable(path)
    for name in recorded if existing is Existing.REPLACE else ():
        os.remove(os.path.join(path, name))
    # A new job has a bound of its own, and so never removes an earlier one's files.
    if existing is not Existing.CONTINUE and not (
        is_running and is_in_use(path, host_in_file_names())
    ):
        with contextlib.suppress(FileNotFoundError):
            os.remove(ledger_of(path))


def is_in_use(tape: str, host: str | None = None) -> bool:
    names = os.listdir(tape)
    if host:
        names = [name for name in names if name.startswith((f"{host}-", host + LEDGER_SUFFIX))]
    ledgers = (os.path.join(tape, name) for name in names if name.endswith(LEDGER_SUFFIX))
    files = (os.path.join(tape, name) for name in names if name.endswith(PROCESS_SUFFIX))
    return any(map(_is_held, ledgers)) or any(map(is_being_written, files))


def _has_other_group(tape: str) -> bool:
    """Whether processes write to it, and none of them is of this process group."""
    files = (name for name in os.listdir(tape) if name.endswith(PROCESS_SUFFIX))
    writers = [name for name in files if is_being_written(os.path.join(tape, name))]
    for name in writers if hasattr(os, "getpgid") else ():
        with contextlib.suppress(OSError, OverflowError):
            if (pid := pid_of_writer(name)) and os.getpgid(pid) == os.getpgrp():
                return False
    return bool(writers) and hasattr(os, "getpgid")


def _is_held(ledger: str) -> bool:
    with contextlib.suppress(OSError), open(ledger, "r+b") as file:
        return system.try_lock(file, shared=False) is False
    return False


@contextlib.contextmanager
def locked(path: str, seconds: float = _PATIENCE_SECONDS) -> Iterator[None]:
    """Against the others on this host. Windows cannot open a folder, and goes without."""
    try:
        folder = os.open(path, os.O_RDONLY)
    except PermissionError:
        yield
        return
    try:
        _wait_until(lambda: system.try_lock(folder, shared=False) is not False, seconds)
        yield
    finally:
        os.close(folder)


def _wait_until(condition: Callable[[], bool], seconds: float = _PATIENCE_SECONDS) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)


def _check_writable(folder: str) -> None:
    import tempfile

    # Hidden, since on a network filesystem the other hosts see it for a moment.
    with tempfile.TemporaryFile(dir=folder, prefix=".", buffering=0) as probe:
        # A mounted object store may take each byte only once, or give none back.
        for _ in range(2):
            probe.write(b"\0")
            probe.seek(0)
        probe.read(1)
