"""The course of an attachment: each process is described, prepared, loaded, started and ended."""

import contextlib
import enum
import math
import shlex
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tapeline import progress
from tapeline.cli.attach.mailbox import Mailbox
from tapeline.cli.attach.preparer import Preparer
from tapeline.cli.attach.target import BusyError, Target
from tapeline.errors import RecordingError
from tapeline.liveness import is_being_written
from tapeline.schema.file_header import HEADER_BYTES, Header
from tapeline.schema.layout import PROCESS_SUFFIX, FileState
from tapeline.units import duration, plural

_POLL_SECONDS = 0.02
_TOGETHER_SECONDS = 1  # for the ranks of a job to get ready
_LATE_SECONDS = 3  # to answer at all when others are done, or to stop when its time is up
_WORK_SECONDS = 120  # for one that has answered to load or start, as while it imports torch
_ENDING_SECONDS = 10


class Stage(enum.Enum):
    ASKED = enum.auto()  # it has a script to run
    WORKING = enum.auto()
    READY = enum.auto()
    RECORDING = enum.auto()
    DONE = enum.auto()


_UNDER_WAY = (Stage.ASKED, Stage.WORKING, Stage.READY, Stage.RECORDING)


class Visit:
    """To one process. `failure` says why it was not recorded."""

    def __init__(self, target: Target, preparer: Preparer) -> None:
        self.target, self._preparer = target, preparer
        self.failure: RecordingError | None = None
        self.file = ""
        self.has_answered = self.has_exited = self._is_withdrawn = False
        self._held = contextlib.ExitStack()
        self._mailbox: Mailbox | None = None
        self._terms: dict[str, Any] = {}
        self._enter(Stage.ASKED)

    def _enter(self, stage: Stage) -> None:
        self.stage, self.since = stage, time.monotonic()

    def attempt(self, action: Callable[["Visit"], None]) -> None:
        try:
            action(self)
        except RecordingError as error:
            self.give_up(error)

    def open(self) -> None:
        self._held.enter_context(self.target.reserved())
        self._was_helper = self.target.is_helper()  # and so was asked for by its own number
        self._mailbox = Mailbox(self.target)
        self._held.callback(self._mailbox.close)
        self._send("describe")

    def start(self, tape: str, seconds: float) -> None:
        if not self._was_helper and self.target.is_helper():  # a worker that had only just begun
            return self._enter(Stage.DONE)
        if not self.target.sees(tape):
            raise RecordingError(
                f"Process {self.target.pid} does not see the folder {tape}. With -o, choose a "
                "path that is the same for both."
            )
        self._send("start", tape=tape, for_ns=round(seconds * 1e9))

    def _send(self, act: str, **terms: object) -> None:
        assert self._mailbox
        self._mailbox.send(act, **self._terms, **terms)
        self._enter(Stage.ASKED)

    def listen(self) -> None:
        assert self._mailbox
        is_running = self.target.is_running()  # first, so that its last words are read
        for word, detail in self._mailbox.answers():
            self._hear(word, detail)
        if self.stage == Stage.RECORDING and not (is_running and _is_same_program(self.file)):
            self._hear("ended", True)
        elif self.stage != Stage.DONE and not is_running:
            raise self.target.ended()

    def _hear(self, word: str, detail: Any) -> None:
        pid, self.has_answered = self.target.pid, True
        match word:
            case "described" if self._is_withdrawn:
                pass
            case "described" if detail["records_to"]:
                tape = shlex.quote(detail["records_to"])
                raise BusyError(
                    f"Process {pid} is recording already. Read that with `tapeline summary {tape}`"
                    ", after `tapeline resume` if it is paused."
                )
            case "described":
                self._terms = self._preparer.terms_for(self.target, detail)
                self._enter(Stage.READY) if detail["is_loaded"] else self._send("load")
            case "loading" | "starting":
                self._enter(Stage.WORKING)
            case "loaded":
                self._enter(Stage.READY)
            case "started":
                self.file = detail
                self._enter(Stage.RECORDING)
            case "ended" if self.file:
                self.has_exited = detail
                self._enter(Stage.DONE)
            case "failed":
                raise RecordingError(f"Process {pid} could not begin to record. {detail}")

    def give_up(self, error: RecordingError) -> None:
        self.failure = error
        self._enter(Stage.DONE)
        self.withdraw()

    def unanswered(self) -> RecordingError:
        pid, waited = self.target.pid, duration((time.monotonic() - self.since) * 1e9)
        if self.target.is_stopped():
            return RecordingError(f"Process {pid} is stopped. Continue it with `kill -CONT {pid}`.")
        cause = "its main thread ran no Python, as in a wait or a long native call"
        if self.stage == Stage.WORKING:
            cause = "it is held up in an import, or by a thread that keeps the GIL"
        return RecordingError(
            f"Process {pid} was not ready after {waited}: {cause}. `tapeline where --pid {pid}` "
            "shows where it is, and --wait waits longer."
        )

    def withdraw(self) -> None:
        self._is_withdrawn = True
        if self._mailbox:
            self._mailbox.withdraw()

    def close(self) -> None:
        self._held.close()


def _is_same_program(file: str) -> bool:
    """After an exec the process lives on, and nothing is left in it to answer."""
    with contextlib.suppress(OSError), open(file, "rb") as header:
        return Header.unpack(header.read(HEADER_BYTES)).state != FileState.EXITED
    return True


class Attachment:
    """To a job. Each of its processes records for the time asked, and then stops by itself."""

    def __init__(self, targets: list[Target], preparer: Preparer, patience: float) -> None:
        self.visits = [Visit(target, preparer) for target in targets]
        self._patience = patience

    def _at(self, *stages: Stage) -> list[Visit]:
        return [visit for visit in self.visits if visit.stage in stages]

    def get_ready(self) -> None:
        """Until all are ready, or some are and the others do not answer. Raises if none is."""
        for visit in self.visits:
            visit.attempt(Visit.open)
        while awaited := self._at(Stage.ASKED, Stage.WORKING):
            progress.announce(f"waiting for process {awaited[0].target.pid}")
            self._listen()
            quiet_for = time.monotonic() - max(visit.since for visit in self.visits)
            is_decided = self._at(Stage.READY) and quiet_for > _TOGETHER_SECONDS
            if self._busy() or (is_decided and not self._at(Stage.WORKING)):
                break
        if busy := self._busy():
            raise busy
        if not self._at(Stage.READY):
            raise self.first_failure()

    def _busy(self) -> BusyError | None:
        failures = (visit.failure for visit in self.visits)
        return next((one for one in failures if isinstance(one, BusyError)), None)

    def record(self, tape: str, seconds: float, is_interrupted: Callable[[], bool]) -> None:
        """Those that get ready meanwhile join late."""
        while self._at(*_UNDER_WAY) and not is_interrupted():
            for visit in self._at(Stage.READY):
                visit.attempt(lambda one: one.start(tape, seconds))
            self._listen()
            now = time.monotonic()
            if recording := self._at(Stage.RECORDING):
                left = max(visit.since for visit in recording) + seconds - now
                if left < -_LATE_SECONDS:
                    return
                count = plural(len(recording), "process")
                progress.announce(f"recording {count}", 1 - max(0, left) / seconds)
            elif any(visit.file for visit in self.visits):
                for visit in self._at(Stage.ASKED):
                    if now > visit.since + _LATE_SECONDS and not visit.has_answered:
                        visit.give_up(visit.unanswered())

    def end(self, tape: str) -> list[Target]:
        """Waits for all that record, workers too. Returns those that have not stopped yet."""
        for visit in self.visits:
            visit.withdraw()
        deadline = time.monotonic() + _ENDING_SECONDS
        while True:
            progress.announce("waiting for the recording to end")
            self._listen()
            files = Path(tape).glob(f"*{PROCESS_SUFFIX}")
            is_busy = self._at(Stage.WORKING, Stage.RECORDING) or any(map(is_being_written, files))
            if not is_busy or time.monotonic() > deadline:
                break
        for visit in self._at(Stage.ASKED, Stage.WORKING):
            visit.give_up(visit.unanswered())
        return [visit.target for visit in self._at(Stage.RECORDING)]

    def _listen(self) -> None:
        time.sleep(_POLL_SECONDS)
        limits = {Stage.ASKED: self._patience, Stage.WORKING: max(self._patience, _WORK_SECONDS)}
        for visit in self._at(*_UNDER_WAY):
            visit.attempt(Visit.listen)
            if time.monotonic() - visit.since > limits.get(visit.stage, math.inf):
                visit.give_up(visit.unanswered())

    def first_failure(self) -> RecordingError:
        """A launcher that only waits never answers, and its ranks have more to say."""
        failed = sorted(self.visits, key=lambda visit: not visit.has_answered)
        failures = (visit.failure for visit in failed if visit.failure)
        return next(failures, RecordingError("The job was only just starting. Attach again."))

    def close(self) -> None:
        for visit in self.visits:
            visit.close()
