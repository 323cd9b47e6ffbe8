"""The process's one recording: starts it, stops it, and carries it across forks and to the exit."""

import atexit
import os
import sys
import threading
from typing import Any

from tapeline import _native
from tapeline.errors import RecordingError
from tapeline.record import notes, process, sources
from tapeline.record.config import Config
from tapeline.record.python_hooks import PythonHooks
from tapeline.record.torch_hooks import TorchHooks


class Session:
    def __init__(self, tape: str, config: Config, owner: object = None) -> None:
        """`owner` is the program's handle on it; None when the environment asked for it."""
        self.tape = tape
        self.config = config
        self.owner = owner
        self.python = PythonHooks(config)
        self._torch = TorchHooks(config)
        self._file = self._leader = ""

    def open(self) -> None:
        sources.configure(self.config.source)
        self._file = process.open_file(self.tape, self.config, leader="")
        self._torch.install(self._file)
        self.python.install()

    def open_in_child(self) -> None:
        # When the program stops its recording, workers that live on stop theirs.
        self._leader = self._leader or (self._file if self.owner else "")
        self.python.remove()
        self._file = process.open_file(self.tape, self.config, self._leader)
        notes.describe_process(forked=True)
        self._torch.continue_in_child(self._file)
        self.python.install()

    def close(self, *, at_exit: bool) -> None:
        try:
            with notes.contained("finish the recording"):
                self.python.remove()
                self._torch.remove()
                process.name_threads()
                if self.config.source:
                    sources.store_cells()
        finally:
            error = _native.stop(at_exit)
        if error:
            notes.say(f"recording to {self.tape} stopped early: {os.strerror(error)}.")


_lock = threading.RLock()
_current: Session | None = None
_interrupted: Session | None = None  # the environment's, while the program runs its own


def was_started_by_program() -> bool:
    return _current is not None and _current.owner is not None


def check_can_begin() -> None:
    if _current and _current.owner:
        raise RecordingError(
            f"tapeline is already recording to {_current.tape}. Call tapeline.stop() first."
        )


def begin(session: Session) -> None:
    global _current, _interrupted
    with _lock:
        check_can_begin()
        if _current:
            notes.report(
                "own_recording",
                "The program started a recording of its own; what it did meanwhile is there.",
            )
            _interrupted = _close(at_exit=True)
        try:
            session.open()
        except BaseException:
            session.close(at_exit=False)
            _resume_interrupted()
            raise
        _current = session


def end() -> object:
    """Stop the program's recording, and return its owner."""
    with _lock:
        if not was_started_by_program():
            raise RecordingError("There is no recording to stop. Call tapeline.start() first.")
        owner = _close(at_exit=False).owner
        _resume_interrupted()
        return owner


def end_if_into(tape: str) -> None:
    if _current and _current.tape == tape:
        end()


def is_open(owner: object) -> bool:
    return _current is not None and _current.owner is owner


def _close(*, at_exit: bool) -> Session:
    global _current
    assert _current
    session, _current = _current, None
    session.close(at_exit=at_exit)
    return session


def _resume_interrupted() -> None:
    global _interrupted
    if _interrupted:
        session, _interrupted = _interrupted, None
        with notes.contained("resume the outer recording"):
            begin(session)


def _at_exit() -> None:
    with _lock:
        if _current:
            _close(at_exit=True)


def _before_fork() -> None:
    # The child would inherit whatever lock the sampler held, and Python warns about such forks.
    _native.stop_sampling()


def _after_fork_in_parent() -> None:
    if _current:
        _current.python.start_sampler()


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    if not _current:
        return
    with notes.contained("record a forked process"):
        _current.open_in_child()
        if util := sys.modules.get("multiprocessing.util"):
            util.register_after_fork(_current, _in_multiprocessing_child)


def _in_multiprocessing_child(_: Any) -> None:
    """These children leave by os._exit, which skips atexit but comes after their finalizers."""
    name = sys.modules["multiprocessing"].current_process().name
    notes.describe_process(name=name, pool="PoolWorker" in name)
    sys.modules["multiprocessing.util"].Finalize(None, _at_exit, exitpriority=-sys.maxsize)


atexit.register(_at_exit)
os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
