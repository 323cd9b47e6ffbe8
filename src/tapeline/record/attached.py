"""A recording that `tapeline attach` began in a running program, and that ends by itself."""

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from tapeline import _native, system
from tapeline.errors import RecordingError
from tapeline.liveness import is_being_written
from tapeline.record import imports, notes, optimizer_steps, session
from tapeline.record.config import Config
from tapeline.record.engines import checks, shim
from tapeline.record.engines.native import why_no_shim
from tapeline.record.hidden_thread import HiddenThread
from tapeline.record.hooks import loader_spans
from tapeline.record.invitations import Envelope, after_running
from tapeline.schema.layout import ATTACH_VERSION, SKIPPED_SUFFIX

_NS_BETWEEN_LOOKS = 500_000_000  # at whether the command still wants it
_PATIENCE_SECONDS = 10


class Request(Protocol):
    """That of `bootstrap/_tapeline_attach.py`."""

    terms: dict[str, Any]

    def is_wanted(self) -> bool: ...
    def answer(self, word: str, detail: object = None) -> None: ...
    def fail(self, error: BaseException) -> None: ...


class _Invitation(NamedTuple):
    terms: dict[str, Any]

    def around(self, message: object, **details: object) -> object:
        return after_running(self.terms["source"], {"terms": {**self.terms, **details}}, message)


class AttachedSession(session.Session):
    """It prints nothing, and never waits for a compiler. Children get the same end."""

    is_attached = True

    def __init__(self, request: Request) -> None:
        terms = request.terms
        self.request = request
        self._until_ns: int = terms.get("until_ns", 0)
        config = Config.from_dict(terms["options"])
        super().__init__(terms["tape"], config, leader=terms.get("leader", ""))

    def open(self) -> None:
        self._keep_to_itself(True)
        super().open()
        self._until_ns = self._until_ns or time.monotonic_ns() + self.request.terms["for_ns"]
        self._set_alarm()
        multiprocessing = sys.modules.get("multiprocessing.process")
        if name := self.request.terms.get("name"):
            session.follow_multiprocessing(self, name)
        elif multiprocessing and multiprocessing.parent_process():
            session.follow_multiprocessing(self, None)

    def open_in_child(self) -> None:
        super().open_in_child()
        self._set_alarm()

    def close(self, *, at_exit: bool) -> None:
        _native.set_alarm(0)
        try:
            if (torch := sys.modules.get("torch")) and self.is_hooked:
                with notes.contained("count torch's threads"):
                    torch.get_num_threads()  # until then, this thread has OpenMP's default
            super().close(at_exit=at_exit)
        finally:
            if vars(sys.modules["tapeline"]).get("_is_uninvited"):
                imports.withdraw()
            self._keep_to_itself(False)
            self.request.answer("ended", at_exit)

    def learn_switch(self, contents: list[bytes]) -> None:
        if not self.ends_if_over():
            super().learn_switch(contents)

    def ends_if_over(self) -> bool:
        """On another thread, since the watching one cannot end itself."""
        self._set_alarm()
        has_leader = not self.leader or is_being_written(self.leader)
        if time.monotonic_ns() < self._until_ns and has_leader and self.request.is_wanted():
            return False
        _run_apart(lambda: session.end_attached(self))
        return True

    def _keep_to_itself(self, is_on: bool) -> None:
        notes.is_muted, optimizer_steps.may_add_hooks = is_on, not is_on
        shim.why_not_built = self.request.terms["why_no_shim"] if is_on else ""

    def _open_file(self) -> None:
        super()._open_file()
        notes.describe_process(attached=True)

    def _set_alarm(self) -> None:
        next_ns = (now_ns := time.monotonic_ns()) + _NS_BETWEEN_LOOKS
        _native.set_alarm(self._until_ns if now_ns < self._until_ns < next_ns else next_ns)

    def _leader_of_children(self) -> str:
        return self.leader or self.file

    def _invitation(self) -> Envelope:
        terms = {
            "act": "join",
            "leader": self._leader_of_children(),
            "until_ns": self._until_ns,
            "parent": os.getpid(),
            "note": (os.path.join(self.tape, f"{system.host_in_file_names()}-"), SKIPPED_SUFFIX),
        }
        own = {key: one for key, one in self.request.terms.items() if key not in ("name", "batch")}
        return _Invitation(own | terms)


def prepare(terms: dict[str, Any]) -> dict[str, object]:
    """In a process beside the job: all that takes long, or could refuse."""
    found: dict[str, object] = {"version": ATTACH_VERSION, "is_native": bool(_native.IS_NATIVE)}
    if "t" in sys.abiflags:
        refusal = "The job's Python is free-threaded, and loading tapeline would turn its GIL on."
        return found | {"refusal": f"{refusal} Start the job with `tapeline run`."}
    notes.is_muted = terms["quiet"]
    shim.why_not_built = why_no_shim() or ""
    try:
        checks.build_shims(Config.from_dict(terms["options"]), quiet=False)
    except RecordingError as error:
        return found | {"refusal": str(error)}
    return found | {"why_no_shim": shim.why_not_built or "Its shim was not in the cache."}


def wait_for_torch() -> None:
    imports.imported("torch")


def start(request: Request) -> None:
    """The main thread calls this from anywhere in the program, and so leaves it to another."""

    def begin() -> None:
        try:
            if request.is_wanted():
                session.begin_attached(attached := AttachedSession(request))
                request.answer("started", attached.file)
        except Exception as error:
            request.fail(error)

    request.answer("starting")
    _run_apart(begin)


def join(request: Request) -> None:
    """A new process comes with a `name`, and a worker with the number of its next `batch`."""
    terms = request.terms
    with _gate:
        current = session.current()
        if current and not current.is_attached:
            return
        if (
            not current
            or current.tape != terms["tape"]
            or current.leader not in ("", terms["leader"])
        ):
            if not is_being_written(terms["leader"]):
                return  # it has ended while the invitation was on its way
            session.begin_attached(AttachedSession(request))
            notes.describe_process(parent=terms["parent"])  # and not the forkserver
    if "batch" in terms:
        loader_spans.number_next_fetch(terms["batch"])


# Held while a recording begins or ends. A fork must not come in the middle of either.
_gate = threading.RLock()
_threads: list[HiddenThread] = []


def _run_apart(work: Callable[[], None]) -> None:
    def run() -> None:
        with _gate, contextlib.suppress(Exception):  # there is nowhere left to tell of it
            work()

    _threads[:] = [HiddenThread(run)]


def _before_fork() -> None:
    _native.hold_watching(True)  # or it could yet start the ending
    _join_threads()
    # In a program that forks all the time, the watching thread never gets to look.
    with contextlib.suppress(RuntimeError):  # no thread can be started
        if isinstance(current := session.current(), AttachedSession) and current.ends_if_over():
            _join_threads()
    _gate.acquire(timeout=_PATIENCE_SECONDS)


def _join_threads() -> None:
    for thread in _threads[:]:
        if thread.join(_PATIENCE_SECONDS):
            thread.join_before_fork()


def _after_fork_in_parent() -> None:
    with contextlib.suppress(RuntimeError):  # it had waited in vain
        _gate.release()


def _after_fork_in_child() -> None:
    global _gate
    _gate = threading.RLock()
    _threads.clear()


# These run before the session's own, which were registered earlier. After the exit, none begins.
atexit.register(lambda: _gate.acquire(timeout=_PATIENCE_SECONDS))
system.at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)

IS_WHOLE = True  # another thread may be looking at this module while it loads
