"""The process's one recording: starts it, stops it, and carries it across forks and to the exit."""

import atexit
import errno
import os
import sys
import threading
import time
from typing import Any

from tapeline import _native, system
from tapeline.errors import RecordingError
from tapeline.record import exits, folder, notes, process, sources
from tapeline.record.config import Config, engine_of
from tapeline.record.destination import Destination
from tapeline.record.detail import Detail
from tapeline.record.errands import Errands
from tapeline.record.hooks import Hook
from tapeline.record.hooks.groups import group_notes
from tapeline.record.hooks.loader_settings import LoaderSettings
from tapeline.record.hooks.loader_spans import LoaderSpans
from tapeline.record.hooks.python import PythonHooks
from tapeline.record.hooks.thread_counts import ThreadCounts
from tapeline.record.hooks.torch import TorchHooks
from tapeline.record.invitations import Envelope, Invitation, spawn_invitations
from tapeline.record.step_counter import StepCounter
from tapeline.record.switch import Switch
from tapeline.schema.health import HealthCode
from tapeline.schema.steps import Sign


class Session:
    """One recording in this process: its file, its switch and its hooks."""

    is_attached = False  # by `tapeline attach`: it ends by itself, and gives way to any other

    def __init__(
        self,
        tape: str,
        config: Config,
        owner: object = None,
        claimed: Destination | None = None,
        leader: str = "",
    ) -> None:
        """`owner` is the program's handle on it; None when the environment asked for it.

        `claimed` is given if no launcher has claimed the tape, but this process. `leader` is the
        file of another process, with whose recording this one ends.
        """
        self.claimed = claimed
        self.tape = tape
        self.config = config
        self.owner = owner
        self.python = PythonHooks(config)
        self.is_hooked = False
        self._is_remote = not _native.is_local(os.fsencode(tape))
        self.errands = Errands(self._is_remote)
        self._torch = TorchHooks(config, self.errands)
        self._lasting: list[Hook] = []  # these stay through a pause
        self._loaders = LoaderSettings(config.stacks)
        self._batches = LoaderSpans(self._invitation, self._on_fetch)
        self._threads = ThreadCounts(config.stacks)
        self._switch = Switch(tape, config, self.errands)
        self._detail = Detail(config)
        self.steps = StepCounter(self._on_count, config)
        self.file = ""  # this process's, within the tape
        self.leader = leader
        self._false_starts = 0  # that the file need not be told of

    def open(self) -> None:
        if not engine_of(self.config).writes_tape:
            return self._torch.install("")
        sources.configure(self.config.source)
        _native.hold_watching(True)
        # Before the look, so that no change is missed in between.
        _native.watch([os.fsencode(path) for path in self._switch.paths], _on_switch)
        self._switch.look()
        self._open_file()
        opened_ns = time.monotonic_ns()
        if self.leader:
            notes.describe_process(invited=True)
        # The file must be there to tell of an early death, and to take the place of a claim.
        if (error := _native.flush()) and self.claimed:
            raise folder.unwritable(self.tape, OSError(error, _reason_for(error)))
        self._lasting = [
            exits.exit_hooks(self.errands),
            group_notes(),
            self._loaders,
            self._batches,
            spawn_invitations(self._invitation),
            self._threads,
            self.steps,
        ]
        for hook in self._lasting:
            hook.install()
        self._set_hooks(_native.is_recording())
        notes.describe_process(ready_after_ns=time.monotonic_ns() - opened_ns)

    def open_in_child(self) -> None:
        if not engine_of(self.config).writes_tape:
            return
        self.leader = self._leader_of_children()
        self.python.remove()
        self.steps.continue_in_child()
        self._detail.start_over()
        self.claimed = None
        self.errands.continue_in_child()
        self._switch.continue_in_child()
        self._open_file()
        _native.hold_watching(False)
        notes.describe_process(forked=True)
        self._loaders.continue_in_child()
        self._batches.continue_in_child()
        self._threads.continue_in_child()
        self._torch.continue_in_child(self.file)
        if self.is_hooked and _native.is_recording():
            self.python.install()
        self._set_hooks(_native.is_recording())

    def close(self, *, at_exit: bool) -> None:
        if not engine_of(self.config).writes_tape:
            return self._torch.remove()
        try:
            with notes.contained("finish the recording"):
                _native.hold_watching(True)
                self._set_hooks(False)
                self._detail.start_over()
                for hook in reversed(self._lasting):  # some wrap the same function
                    hook.remove()
                self._switch.close()
                if self.config.steps:
                    notes.describe_process(steps_counted=self.steps.finished)
                self.errands.finish()
        finally:
            error = _native.stop(at_exit)
        if error == errno.ETIMEDOUT:
            self.claimed = None  # giving it up would wait for ever, and the next job clears it
        if error:
            notes.say(f"recording to {self.tape} stopped early: {_reason_for(error)}.")

    def flush_devices(self) -> None:
        with _lock, notes.contained("collect the devices' work"):
            self._torch.flush_devices()

    def learn_switch(self, contents: list[bytes]) -> None:
        self._switch.learn(contents)
        self.follow_switch()

    def follow_switch(self) -> None:
        if self._switch.false_starts > self._false_starts:
            self._void_what_is_recorded()
        is_on = self._switch.is_on()
        is_pause = not is_on and not self._switch.has_left_steps
        if is_pause and not self._torch.can_pause:
            return notes.report(
                HealthCode.NOT_PAUSED, "The Kineto engine cannot pause, and recorded on."
            )
        try:
            # The hooks go also when the tape has ended or stalled by itself. After a stall they
            # are set anew, which finds the tensors that are alive by then.
            self._set_hooks(self.is_hooked and _native.is_recording())
            self._set_hooks(is_on and _native.resume())
        finally:
            if not is_on:
                _native.pause()

    def _leader_of_children(self) -> str:
        """When the program stops its recording, workers that live on stop theirs."""
        return self.leader or (self.file if self.owner else "")

    def _invitation(self) -> Envelope:
        return Invitation(self.tape, self.config.to_dict(), self._leader_of_children())

    def _void_what_is_recorded(self) -> None:
        self._false_starts = self._switch.false_starts
        self._set_hooks(False)
        _native.pause()
        self._torch.start_over()
        notes.describe_process(false_starts=self._false_starts)

    def _open_file(self) -> None:
        notes.begin_file()
        self._false_starts = self._switch.false_starts
        is_paused = not self._switch.is_on()
        self.file = process.open_file(
            self.tape, self.config, self.leader, self._is_remote, is_paused
        )

    def _set_hooks(self, wanted: bool) -> None:
        was_hooked, self.is_hooked = self.is_hooked, wanted
        if wanted and not was_hooked:
            process.name_threads()
            self._torch.install(self.file)
            self.python.install()
            self._detail.restate()
        elif was_hooked and not wanted:
            self.python.remove()
            self._torch.remove()
            process.name_threads()
            if self.config.source:
                sources.store_remaining()

    def _on_count(self, sign: Sign, count: float) -> int:
        with _lock:
            if self is not _current:
                return 0
            if self._detail.is_in_full:
                self._threads.look()
            was_recording = _native.is_recording()
            if self._switch.move_to_step(int(count)):
                if was_recording and self._switch.has_left_steps and sign == Sign.OPTIMIZER_STEPS:
                    _native.end_optimizer_step()
                _native.count_steps(sign.count_name(), count)
                self.follow_switch()
            # After a resume, this marks the start of the first step, without tapeline's set-up.
            self._detail.count(sign.count_name(), count)
            return self._detail.timed_until(int(count))

    def _on_fetch(self) -> None:
        if self.config.every:
            with _lock, notes.contained("count a batch"):
                if self is _current:
                    self._detail.note_fetch()


_lock = threading.RLock()
_current: Session | None = None
_interrupted: Session | None = None  # the environment's, while the program runs its own


def current() -> Session | None:
    return _current


def was_started_by_program() -> bool:
    return _current is not None and _current.owner is not None


def check_can_begin() -> None:
    if not _native.is_first_interpreter():
        raise RecordingError("A subinterpreter cannot start a recording. Start it in the main one.")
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
                HealthCode.OWN_RECORDING,
                "The program started a recording of its own; what it did meanwhile is there.",
            )
            closed = _close(at_exit=not _current.is_attached)
            _interrupted = None if closed.is_attached else closed
        try:
            session.open()
        except BaseException:
            session.close(at_exit=False)
            _resume_interrupted()
            raise
        _current = session


def join(session: Session, name: str | None) -> bool:
    """Leave any earlier recording for another process's, and return whether that was needed.

    `name` is multiprocessing's for this process, if it has yet to begin its work.
    """
    global _interrupted
    with _lock:
        if _current:
            is_own = _current.owner and not _current.leader
            if is_own or (_current.tape, _current.leader) == (session.tape, session.leader):
                return False
            _interrupted = None
            _finish(at_exit=False)
        begin(session)
    follow_multiprocessing(session, name)
    return True


def follow_multiprocessing(session: Session, name: str | None) -> None:
    """In one of its children. `name` is as for `join`."""
    if name is None:
        _in_multiprocessing_child(session)
    else:
        _describe_child(name)
        sys.modules["multiprocessing.util"].register_after_fork(session, _in_multiprocessing_child)


def end() -> object:
    """Stop the program's recording, and return its owner."""
    with _lock:
        if not was_started_by_program():
            raise RecordingError("There is no recording to stop. Call tapeline.start() first.")
        owner = _finish(at_exit=False).owner
        _resume_interrupted()
        return owner


def end_attached(only: Session | None = None) -> None:
    with _lock:
        if _current and _current.is_attached and only in (None, _current):
            _finish(at_exit=False)


def begin_attached(session: Session) -> None:
    """In the place of an earlier attachment, but of no other recording."""
    with _lock:
        end_attached()
        if _current:
            raise RecordingError(f"It has begun to record to {_current.tape}.")
        begin(session)


def end_if_into(tape: str) -> None:
    if _current and _current.tape == tape:
        end()


def is_open(owner: object) -> bool:
    return _current is not None and _current.owner is owner


def finish_errands() -> None:
    if _current:
        _current.errands.finish()


def note_declared_step() -> None:
    if _current:
        _current.steps.note_declared()


def _on_switch(contents: list[bytes]) -> bool:
    # Whoever holds the lock may be waiting for this thread to end.
    if not _lock.acquire(blocking=False):
        return False
    try:
        with notes.contained("pause or resume"):
            if _current:
                _current.learn_switch(contents)
    finally:
        _lock.release()
    return True


def _close(*, at_exit: bool) -> Session:
    global _current
    assert _current
    session, _current = _current, None
    session.close(at_exit=at_exit)
    return session


def _finish(*, at_exit: bool) -> Session:
    session = _close(at_exit=at_exit)
    if session.claimed:
        folder.release(session.tape)
        session.claimed.finish(with_workers=not at_exit)
    return session


def _reason_for(error: int) -> str:
    return {
        errno.ENOENT: "its file was removed",
        errno.ESTALE: "its file was truncated or overwritten, or its disk failed",
        errno.ETIMEDOUT: "its filesystem stopped answering",
    }.get(error) or os.strerror(error)


def _resume_interrupted() -> None:
    global _interrupted
    if _interrupted:
        session, _interrupted = _interrupted, None
        with notes.contained("resume the outer recording"):
            begin(session)


def _at_exit() -> None:
    with _lock:
        if _current:
            _finish(at_exit=True)


def _before_fork() -> None:
    # The child would inherit whatever lock these threads held, and Python warns about such forks.
    _native.hold_watching(True)
    _native.stop_sampling()
    if _current:
        _current.errands.before_fork()
    _native.hold_keeper(True)


def _after_fork_in_parent() -> None:
    # Some Pythons, such as 3.13.0, count the threads only after these hooks.
    _native.call_after_fork(_restart_threads)


def _restart_threads() -> None:
    with notes.contained("carry on after a fork"):
        _native.hold_keeper(False)
        if _current:
            _native.hold_watching(False)
            if _current.is_hooked:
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
    _describe_child(sys.modules["multiprocessing"].current_process().name)
    sys.modules["multiprocessing.util"].Finalize(None, _at_exit, exitpriority=-sys.maxsize)


def _describe_child(name: str) -> None:
    notes.describe_process(name=name, pool="PoolWorker" in name)


atexit.register(_at_exit)
system.at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
