"""Connects a recording to the interpreter: the sampler, the collector and the exact modes."""

import contextlib
import gc
import sys
import threading

from tapeline import _native
from tapeline.record import notes
from tapeline.record.config import Config
from tapeline.record.hooks import rehearsal
from tapeline.record.hooks.thread_names import ThreadNames
from tapeline.schema.health import HealthCode

_TAKEN = "The option {} is off: a debugger, coverage tool or other profiler is using {}."
_DISPLACED = "The program called {}, which ended the option {} early."


class PythonHooks:
    """Starts and stops the sampler, and the hooks on collections, calls and lines."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._samples = self._calls = self._lines = False
        self._names = ThreadNames()

    def install(self) -> None:
        config = self._config
        if config.sample:
            gc.callbacks.append(_native.on_collection)
        if _native.KNOWS_FRAMES:
            self._install_frame_readers()
        elif not _native.IS_NATIVE:
            notes.report(
                HealthCode.NO_SAMPLER,
                "Python time, calls and lines are not recorded: that needs Linux.",
                aloud=config.calls or config.lines,
            )
        elif asked := [
            name for name in ("stacks", "sample", "calls", "lines") if vars(config)[name]
        ]:
            notes.report(
                HealthCode.UNKNOWN_PYTHON,
                f"tapeline cannot read the frames of Python {sys.version.split()[0]}, so these "
                f"options are off: {', '.join(asked)}. Use Python 3.11 to 3.14, with the GIL.",
                aloud=True,
            )
        self.start_sampler()

    def _install_frame_readers(self) -> None:
        self._samples = self._config.sample and _native.can_sample()
        if self._samples:
            self._names.install()
        elif self._config.sample:
            notes.report(
                HealthCode.NO_SAMPLER,
                "Python time is not sampled: this system forbids process_vm_readv. "
                "In Docker, add --cap-add SYS_PTRACE.",
            )
        if self._config.calls:
            notes.describe_process(call_ns=rehearsal.call_ns())
        if self._config.lines:
            notes.describe_process(line_ns=rehearsal.line_ns())
            if hook := _native.trace_lines(True):
                self._lines = True
                threading.settrace(hook)
            else:
                notes.report(
                    HealthCode.HOOK_TAKEN, _TAKEN.format("lines", "sys.settrace"), aloud=True
                )
        if self._config.calls:
            if hook := _native.trace_calls():
                self._calls = True
                threading.setprofile(hook)
            else:
                notes.report(
                    HealthCode.HOOK_TAKEN, _TAKEN.format("calls", "sys.setprofile"), aloud=True
                )

    def start_sampler(self) -> None:
        _native.start_sampling(self._samples, self._config.memory, (self._config.every or 1) > 1)

    def remove(self) -> None:
        self._names.remove()
        if self._calls:
            threading.setprofile(None)
            if not _native.untrace_calls():
                notes.report(HealthCode.HOOK_TAKEN, _DISPLACED.format("sys.setprofile", "calls"))
        if self._lines:
            threading.settrace(None)
            if not _native.untrace_lines()[0]:
                notes.report(HealthCode.HOOK_TAKEN, _DISPLACED.format("sys.settrace", "lines"))
        self._calls = self._lines = False
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(_native.on_collection)
