"""Connects a recording to devices: through CUPTI or events, and to CUDA's allocator."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from tapeline import _native, system
from tapeline.errors import RecordingError
from tapeline.record import devices, notes
from tapeline.record.config import Config, engine_of
from tapeline.record.hooks import gpu_support
from tapeline.record.patches import Patches
from tapeline.schema.health import HealthCode

_attached: "GpuHooks | None" = None
# CUDA starts on one thread, and a pause can come on another.
_lock = threading.RLock()


class GpuHooks:
    """Starts and stops the timing of devices, and the watch on their memory."""

    def __init__(self, config: Config, patches: Patches) -> None:
        self._config, self._patches = config, patches
        self._is_wanted = config.gpu != "off" and engine_of(config).writes_tape
        self._torch: ModuleType | None = None
        self._has_cuda = self._has_cupti = False
        self._timed: dict[str, tuple[object, list[int]]] = {}
        # Only a recording's very start may wait for a device. A resume comes within the steps.
        self._may_synchronize = not (config.paused or config.steps)

    def install(self) -> None:
        self._may_synchronize &= not notes.fact("attached")  # which comes within the steps too
        if self._is_wanted and self._config.gpu != "cupti":
            devices.listeners.append(self._time_registered)
            self._time_registered()

    def attach(self, torch: ModuleType) -> None:
        global _attached
        if not self._is_wanted:
            return
        with notes.contained("attach to torch's devices"):
            with _lock:
                self._torch, _attached = torch, self
            if self._config.gpu != "cupti":
                self._time_registered()
                self._time_accelerator()
                self._patches.wrap(torch, "_register_device_module", self._noticing_backends)
            if torch.cuda.is_initialized():
                self.on_cuda_ready()
            elif torch.version.cuda or torch.version.hip:
                _await_cuda(torch)

    def remove(self) -> None:
        global _attached
        with contextlib.suppress(ValueError):
            devices.listeners.remove(self._time_registered)
        with _lock:
            self._torch, _attached = None, None
            self._has_cuda = self._may_synchronize = False
            self._stop_cupti()
            _native.stop_timing()
            self._timed.clear()
            _native.watch_cuda_memory(None, False)

    def flush(self) -> None:
        """Put all the work that is queued into the tape, as stopping does, and record on."""
        with _lock:
            if self._has_cupti and self._torch:
                _native.stop_cupti(False)
                if reason := _native.start_cupti():
                    self._has_cupti = False
                    self._do_without_cupti(self._torch, reason)
            _native.stop_timing()
            for name, (hooks, in_use) in self._timed.items():
                _native.time_device(name, hooks, in_use, True)

    def _time(self, name: str, hooks: object, in_use: list[int]) -> None:
        self._timed[name] = hooks, in_use
        _native.time_device(name, hooks, in_use, self._may_synchronize)

    def _time_registered(self) -> None:
        for name, device in devices.registered.items():
            self._time(name, device, [])

    def _time_accelerator(self) -> None:
        name = self._torch and gpu_support.accelerator(self._torch)
        if name and name != "cuda" and name not in devices.registered:
            in_use = []
            with contextlib.suppress(AttributeError):
                if (module := getattr(self._torch, name)).is_initialized():
                    in_use = [int(module.current_device())]
            self._time(name, None, in_use)

    def _noticing_backends(self, register: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result = register(*args, **kwargs)
            with notes.contained("time a new device"):
                self._time_accelerator()
            return result

        return wrapper

    def on_cuda_ready(self) -> None:
        with _lock:
            torch = self._torch
            if not torch or self._has_cuda:
                return
            self._has_cuda = True
            # A registered "cuda" is timed already.
            if "cuda" not in devices.registered or self._config.gpu == "cupti":
                if self._config.gpu == "events" or torch.version.hip:
                    self._time_cuda(torch)
                else:
                    self._start_cupti(torch)
            if self._config.memory:
                _watch_memory(torch, bool(self._config.every))

    def _start_cupti(self, torch: ModuleType) -> None:
        if torch.autograd._profiler_enabled():
            return self._do_without_cupti(torch, "the program is running torch.profiler")
        if reason := gpu_support.load_cupti() or _native.start_cupti():
            return self._do_without_cupti(torch, reason)
        self._has_cupti = True
        self._patches.wrap(torch.autograd.profiler.profile, "_prepare_trace", self._giving_way)

    def _stop_cupti(self) -> None:
        if self._has_cupti:
            self._has_cupti = False
            # The variable by which torch's profiler is asked the same.
            _native.stop_cupti(os.environ.get("TEARDOWN_CUPTI") == "1")

    def _giving_way(self, prepare: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any) -> Any:
            with _lock, notes.contained("hand CUPTI to torch.profiler"):
                if self._has_cupti and self._torch:
                    self._stop_cupti()
                    self._do_without_cupti(self._torch, "the program started torch.profiler")
            return prepare(*args)

        return wrapper

    def _do_without_cupti(self, torch: ModuleType, reason: str) -> None:
        if self._config.gpu == "cupti":
            return notes.report(
                HealthCode.NO_DEVICE_TIME, f"Kernels are missing: {reason}.", aloud=True
            )
        notes.report(
            HealthCode.EVENTS_FALLBACK, f"The GPU is timed by operator, not by kernel: {reason}."
        )
        self._time_cuda(torch)

    def _time_cuda(self, torch: ModuleType) -> None:
        count = torch._C._cuda_getDeviceCount()
        self._time("cuda", None, [n for n in range(count) if torch._C._cuda_hasPrimaryContext(n)])
        graph = torch.cuda.CUDAGraph
        self._patches.wrap(graph, "capture_begin", _beginning_capture)
        self._patches.wrap(graph, "capture_end", _ending_capture)
        self._patches.wrap(graph, "replay", _timing_replay)


@functools.cache
def _await_cuda(torch: ModuleType) -> None:
    """Once in a process: torch keeps what is to be called, and has no way to withdraw it."""

    def on_ready() -> None:
        with notes.contained("attach to CUDA"):
            if hooks := _attached:
                hooks.on_cuda_ready()

    torch.cuda._lazy_call(on_ready)


def _watch_memory(torch: ModuleType, skips_steps: bool) -> None:
    reason: str | None = "ROCm's allocator is not supported."
    if not torch.version.hip:
        try:
            shim = _memory_shim_for(os.path.dirname(torch.__file__ or ""))
            reason = _native.watch_cuda_memory(os.fsencode(shim), skips_steps)
        except RecordingError as error:
            reason = str(error)
    if reason:
        notes.report(HealthCode.NO_DEVICE_MEMORY, f"GPU memory is not recorded. {reason}")


@functools.cache
def _memory_shim_for(torch_folder: str) -> str:
    from tapeline.record.engines import shim

    return shim.load(shim.ensure_cuda_memory_built(Path(torch_folder)))


def _beginning_capture(begin: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        _native.note_capture(True)
        try:
            return begin(*args, **kwargs)
        except BaseException:
            _native.note_capture(False)
            raise

    return wrapper


def _ending_capture(end: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return end(*args, **kwargs)
        finally:
            _native.note_capture(False)

    return wrapper


def _timing_replay(replay: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with _native.operator_span("CUDA graph"):
            return replay(*args, **kwargs)

    return wrapper


def _forget_lock() -> None:
    global _lock
    _lock = threading.RLock()


system.at_fork(after_in_child=_forget_lock)
