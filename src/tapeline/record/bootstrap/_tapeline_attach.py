"""What `tapeline attach` has a process run, by `sys.remote_exec` or in an invitation to a worker.

It travels as text, since the process may not be able to import tapeline yet, and runs with `terms`
among its globals. Python runs it on the main thread, between any two instructions of the program:
in an import, a backward pass or a compiled function. So it does little there, imports only what
every interpreter has loaded, and lets no error out.

`terms["folder"]` belongs to one request. The command holds a lock on the file `lock` there for as
long as it wants anything done, and reads what is added to the file `answers`.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

terms: "dict[str, Any]"

_ATTACHED = "tapeline.record.attached"
_FORK_PATIENCE_SECONDS = 10
# They say where the shim's cache is.
_VARIABLES = ("TAPELINE_CACHE", "XDG_CACHE_HOME", "HOME", "TMPDIR")


class Request:
    """The process's end of the line to the command."""

    def __init__(self, terms: "dict[str, Any]") -> None:
        self.terms = terms

    def is_wanted(self) -> bool:
        """The kernel lifts the lock however the command ends."""
        try:
            with open(os.path.join(self.terms["folder"], "lock"), "rb", 0) as lock:
                os.lockf(lock.fileno(), os.F_TEST, 0)
        except OSError as error:
            return isinstance(error, (BlockingIOError, PermissionError))
        return False

    def answer(self, word: str, detail: object = None) -> None:
        if os.getpid() != self.terms["pid"]:  # a child, whose parent speaks for it
            return
        try:
            with open(os.path.join(self.terms["folder"], "answers"), "ab", 0) as answers:
                answers.write(ascii((word, detail)).encode() + b"\n")
        except OSError:
            pass

    def fail(self, error: BaseException) -> None:
        self.answer("failed", str(error) or type(error).__name__)


def _describe(request: Request) -> None:
    """All that the command needs to decide whether to go on. It changes nothing."""
    session = getattr(sys.modules.get("tapeline.record.session"), "_current", None)
    is_own = session and not getattr(session, "is_attached", False)
    packages = {
        name: getattr(sys.modules.get(name), "__file__", None) for name in ("tapeline", "torch")
    }
    facts = {
        "python": sys.executable,
        "path": [entry for entry in sys.path if type(entry) is str],
        "variables": {name: os.environ.get(name) for name in _VARIABLES},
        "packages": packages,
        "records_to": session.tape if session and is_own else None,
        "is_loaded": hasattr(sys.modules.get(_ATTACHED), "IS_WHOLE") and _has_whole_torch(),
    }
    request.answer("described", facts)


def _has_whole_torch() -> bool:
    return not getattr(getattr(sys.modules.get("torch"), "__spec__", None), "_initializing", False)


def _import_tapeline(package: str) -> None:
    """From the folder that the command has checked, which may not be on the path."""
    import importlib

    # As in an ordinary import, so that one by the program waits for the whole module.
    with sys.modules["_frozen_importlib"]._ModuleLockManager("tapeline"):
        if "tapeline" not in sys.modules:
            _run_package(os.path.join(package, "__init__.py"))
    importlib.import_module(_ATTACHED)


def _run_package(file: str) -> None:
    import importlib.util

    spec: Any = importlib.util.find_spec("tapeline")
    if not spec or spec.origin != file:
        spec = importlib.util.spec_from_file_location("tapeline", file)
    module = importlib.util.module_from_spec(spec)
    vars(module)["_is_uninvited"] = spec._initializing = True
    sys.modules["tapeline"] = module
    try:
        spec.loader.exec_module(module)
    except BaseException:
        for name in [name for name in list(sys.modules) if name.split(".")[0] == "tapeline"]:
            del sys.modules[name]
        raise
    finally:
        spec._initializing = False


def _load(request: Request) -> None:
    """On a thread of its own, so that the program goes on, and may hold any lock."""
    import threading  # whose first import takes its thread for the main one
    import time

    has_loaded = threading.Event()

    def load() -> None:
        try:
            try:
                _import_tapeline(request.terms["package"])
            finally:
                has_loaded.set()
            sys.modules[_ATTACHED].wait_for_torch()
            request.answer("loaded")
        except BaseException as error:
            request.fail(error)

    def before_fork() -> None:
        """A child would get modules that are half loaded, and their locks."""
        if not has_loaded.is_set():
            has_loaded.wait(_FORK_PATIENCE_SECONDS)
            has_loaded.set()
            time.sleep(0.05)  # for the thread to end, or Python warns of it

    request.answer("loading")
    # The thread inherits that, and so gets none of the program's signals.
    blocked = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    try:
        _thread.start_new_thread(load, ())
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, blocked)
    os.register_at_fork(before=before_fork)


def _start(request: Request) -> None:
    sys.modules[_ATTACHED].start(request)


def _join(request: Request) -> None:
    """In a worker or a spawned process, which is between two pieces of work."""
    try:
        _import_tapeline(request.terms["package"])
        sys.modules[_ATTACHED].join(request)
    except Exception as error:
        note = str(os.getpid()).join(request.terms["note"])
        with open(os.open(note, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            file.write(f"Process {os.getpid()} could not join ({type(error).__name__}).")


def _rehearse(request: Request) -> "dict[str, Any]":
    """In a new process of the same Python: finds a tapeline that serves, and builds the shim."""
    import importlib.util
    from importlib.machinery import PathFinder

    facts, own_path = request.terms["facts"], sys.path
    sys.path = facts["path"]
    file, torch = (
        facts["packages"][name] or getattr(importlib.util.find_spec(name), "origin", None)
        for name in ("tapeline", "torch")
    )
    sys.path = own_path
    package = os.path.dirname(file) if file else request.terms["package"]
    chosen = {"package": package, "is_borrowed": not file}
    try:
        _import_tapeline(package)
    except (ImportError, OSError):
        return chosen
    hiding = None
    for name in sys.stdlib_module_names.intersection(sys.modules):
        specs = sys.modules[name].__spec__, PathFinder.find_spec(name, facts["path"])
        files = [str(spec.origin) for spec in specs if spec and spec.has_location]
        if len(files) == 2 and not os.path.samefile(*files):
            hiding = files[1]
    sys.path = [os.path.dirname(os.path.dirname(torch)), *own_path] if torch else own_path
    return {**chosen, "hiding": hiding, **sys.modules[_ATTACHED].prepare(request.terms)}


def _serve(request: Request) -> None:
    try:
        # A fork inherits a call that is pending, and the number may have passed to another.
        is_meant = request.terms["act"] == "join" or os.getpid() == request.terms["pid"]
        if is_meant and request.is_wanted():
            acts = {"describe": _describe, "load": _load, "start": _start, "join": _join}
            acts[request.terms["act"]](request)
    except Exception as error:
        request.fail(error)


if terms["act"] == "rehearse":  # noqa: F821
    print(ascii(_rehearse(Request(terms))))  # noqa: F821
else:
    # Within a compiled function, torch.compile would take up every call.
    _set_compiler = getattr(sys.modules.get("torch._C._dynamo.eval_frame"), "set_eval_frame", bool)
    _compiler = _set_compiler(None)
    try:
        _serve(Request(terms))  # noqa: F821
    finally:
        _set_compiler(_compiler)
