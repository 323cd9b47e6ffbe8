"""Records operators through torch's own profiler, into a JSON file beside the process's file.

Everything else still goes to the tape, and the reader puts the two together. `auto` never chooses
this: torch keeps every event in memory, and only the profiled thread can stop it, between calls.
"""

import contextlib
import errno
import os
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from tapeline import _native
from tapeline.errors import RecordingError
from tapeline.record import notes
from tapeline.record.config import Config
from tapeline.record.engines import kineto_file
from tapeline.record.errands import Errands
from tapeline.record.hidden_thread import is_on_hidden_thread
from tapeline.record.patches import Patches
from tapeline.schema.health import HealthCode
from tapeline.schema.layout import FORWARDED_SPAN, KINETO_SUFFIX, PROCESS_SUFFIX

_TAKEN = "The program runs a profiler of torch's itself, and the Kineto engine cannot share it."
_SWAPS = (
    "The program swaps tensors, which torch forbids once its profiler has seen them. "
    "Begin after that, as with --steps 2:20, or add --no-shapes --no-stacks."
)
_OTHER_THREAD = (
    "Only the thread that started torch's profiler can stop it. "
    "Record on that thread with tapeline.profile(), or add --no-memory."
)


class KinetoEngine:
    """Runs from when it is made. Raises RecordingError if it cannot."""

    def __init__(
        self, torch: ModuleType, config: Config, patches: Patches, file: str, errands: Errands
    ) -> None:
        if torch.autograd._profiler_enabled():
            raise RecordingError(_TAKEN)
        if config.steps and isinstance(threading.current_thread(), threading._DummyThread):
            # This is the thread that watches the switch, and torch would profile it alone.
            raise RecordingError("The Kineto engine cannot follow the steps of another process.")
        self.can_pause = False  # a second profile would replace the first
        self._torch, self._errands = torch, errands
        self._path = file.removesuffix(PROCESS_SUFFIX) + KINETO_SUFFIX
        self._open_ranges: weakref.WeakSet[Any] = weakref.WeakSet()
        self._has_muted_torch = False
        options = _options(torch, config)
        self._thread = None if "experimental_config" in options else threading.get_ident()
        self._profiler: Any = torch.profiler.profile(**options)
        with _silenced():
            self._profiler.start()
        self._tracer = sys.getprofile() if options["with_stack"] else None
        notes.describe_process(engine="kineto", kineto_start_ns=time.time_ns())
        # As ranges of torch's too, spans are on its clock and so nest exactly with its operators.
        _native.forward_spans(self._range_for)
        for owner, name, wrap in (
            (torch.autograd.profiler.profile, "_prepare_trace", self._giving_way),
            (torch.autograd.profiler, "_enable_profiler", self._giving_way),  # as emit_nvtx does
            (torch.autograd.profiler_legacy, "_enable_profiler_legacy", self._giving_way),
            (torch._C, "_swap_tensor_impl", self._letting_go),
        ):
            if hasattr(owner, name):
                patches.wrap(owner, name, wrap)

    def _range_for(self, label: int) -> Any:
        made = self._torch.autograd.profiler.record_function(f"{FORWARDED_SPAN}{label}")
        self._open_ranges.add(made)
        return made

    def _giving_way(self, start: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **keywords: Any) -> Any:
            self._end_early(_TAKEN)
            return start(*args, **keywords)

        return wrapper

    def _letting_go(self, swap: Callable[..., Any]) -> Callable[..., Any]:
        """For shapes and for stacks, torch keeps a weak reference to each tensor that it sees."""

        def wrapper(*tensors: Any) -> Any:
            try:
                return swap(*tensors)
            except RuntimeError as error:
                if "weakref" not in str(error) or not self._end_early(_SWAPS):
                    raise
            return swap(*tensors)

        return wrapper

    def _end_early(self, reason: str) -> bool:
        if not self._profiler or not self._can_stop():
            return False
        message = f"Later operators and steps are not recorded. {reason}"
        notes.report(HealthCode.NO_OPERATORS, message, aloud=True)
        self.finish()
        return True

    def _can_stop(self) -> bool:
        return self._thread in (None, threading.get_ident())

    def finish(self) -> None:
        if self._has_muted_torch:
            self._torch.autograd._enable_record_function(True)
        if not self._profiler:
            return
        if not self._can_stop():
            self._abandon()
            return _report_loss(_OTHER_THREAD)
        with notes.contained("save torch's profile"), _reporting_loss():
            profile = kineto_file.without_values(self._stop_and_export())
            self._errands.run("save torch's profile", lambda: self._save(profile))

    def _stop_and_export(self) -> str:
        profiler = self._leave()
        # Ending one under a later profiler would write to this one's memory, which is freed.
        for opened in list(self._open_ranges):
            if opened.record is not None:
                opened.__exit__(None, None, None)
                opened.run_callbacks_on_exit = False
        with _silenced():
            profiler.stop()
            try:
                return kineto_file.exported(profiler.export_chrome_trace)
            finally:
                # Now, and not at the next collection: this holds the references to tensors.
                profiler.profiler = None

    def _save(self, profile: bytearray) -> None:
        # Nobody waits for this, so it outlasts a server that is silent for a while.
        while is_on_hidden_thread() and _native.flush() == errno.ETIMEDOUT:
            pass
        if _native.reserve_room(len(profile)):
            with _reporting_loss():
                kineto_file.write(self._path, profile)
            return
        _report_loss(
            f"The tape has no room for their {len(profile) / 1e6:,.1f} MB. "
            "Record fewer with --steps, or pass --max-size unlimited."
        )

    def continue_in_child(self) -> None:
        self.can_pause = True  # the profile stays the parent's
        if self._profiler:
            self._abandon()
            # The child's copy would gather events for as long as it lives.
            self._torch.autograd._enable_record_function(False)
            self._has_muted_torch = True
            if sys.getprofile() is self._tracer:
                sys.setprofile(None)
        if self._has_muted_torch:
            notes.report(
                HealthCode.NO_OPERATORS, "The Kineto engine records no operators after a fork."
            )

    def _abandon(self) -> None:
        # Kept, because destroying it would stop a profiler from where that is not safe.
        self._abandoned = self._leave()

    def _leave(self) -> Any:
        _native.forward_spans(None)
        profiler, self._profiler = self._profiler, None
        return profiler


def _options(torch: ModuleType, config: Config) -> dict[str, Any]:
    options: dict[str, Any] = {"record_shapes": config.shapes, "profile_memory": config.memory}
    if config.gpu == "off":
        options["activities"] = [torch.profiler.ProfilerActivity.CPU]
    # torch's stacks come from the interpreter's one profile hook, which `calls` needs too.
    options["with_stack"] = config.stacks and not config.calls
    if options["with_stack"] and sys.getprofile():
        options["with_stack"] = False
        message = "Operators have no lines or layers: another profiler is using sys.setprofile."
        notes.report(HealthCode.HOOK_TAKEN, message, aloud=True)
    # torch sees either allocations or every thread, and older versions never the latter.
    with contextlib.suppress(TypeError):
        if not config.memory:
            everywhere = torch.profiler._ExperimentalConfig(profile_all_threads=True)
            options["experimental_config"] = everywhere
    return options


def _report_loss(reason: str) -> None:
    notes.report(HealthCode.NO_OPERATORS, f"Operators are missing. {reason}", aloud=True)


@contextlib.contextmanager
def _reporting_loss() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        _report_loss(f"Could not save them: {error.strerror}.")


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """The program's stderr is its own, and Kineto announces each start and stop there."""
    is_ours = "KINETO_LOG_LEVEL" not in os.environ
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        if is_ours:
            del os.environ["KINETO_LOG_LEVEL"]
