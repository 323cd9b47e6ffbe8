"""Stands in for `torch.autograd.profiler`, and for the low-level interface beneath it."""

from collections.abc import Callable
from typing import Any, Self

from tapeline.compat import _torch
from tapeline.compat._capture import Capture
from tapeline.compat._config import (
    ActiveProfilerType,
    ActivityType,
    ProfilerConfig,
    ProfilerState,
    Request,
)
from tapeline.compat._low_level import (
    _disable_profiler,
    _enable_profiler,
    _pop_range,
    _push_range,
    get_profiler_config,
    profiler_enabled,
    profiler_type,
    request_for,
)
from tapeline.compat._low_level_event import ProfilerEvent
from tapeline.compat._results import Results, usable_device, warn_about
from tapeline.errors import ArgumentError, RecordingError

_LENT = {"record_function": "torch.autograd.profiler"}
__all__ = [
    "ActiveProfilerType",
    "ActivityType",
    "ProfilerConfig",
    "ProfilerEvent",
    "ProfilerState",
    "_disable_profiler",
    "_enable_profiler",
    "_pop_range",
    "_push_range",
    "emit_nvtx",
    "get_profiler_config",
    "profile",
    "profiler_enabled",
    "profiler_type",
]
__all__ += _LENT


def __getattr__(name: str) -> Any:
    return _torch.lend(__name__, name, _LENT)


class profile(Results):
    """Takes the arguments of `torch.autograd.profiler.profile`."""

    def __init__(
        self,
        enabled: bool = True,
        *,
        use_cuda: bool = False,
        use_device: str | None = None,
        record_shapes: bool = False,
        with_flops: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_modules: bool = False,
        use_kineto: bool = False,
        use_cpu: bool = True,
        experimental_config: object = None,
        acc_events: bool = False,
        custom_trace_id_callback: Callable[[], str] | None = None,
        post_processing_timeout_s: float | None = None,
        activity_filters: object = None,
    ) -> None:
        self.enabled = enabled
        warn_about(
            experimental_config=experimental_config,
            post_processing_timeout_s=post_processing_timeout_s,
            activity_filters=activity_filters,
        )
        device = usable_device("cuda" if use_cuda else use_device) if enabled else None
        if enabled and not use_cpu and not (device and use_kineto):
            raise ArgumentError("use_cpu=False needs a device, and use_kineto=True.")
        by_events = device and not use_kineto
        state = ProfilerState.KINETO_GPU_FALLBACK if by_events else ProfilerState.KINETO
        flags = map(bool, (record_shapes, profile_memory, with_stack, with_flops, with_modules))
        request = Request(ProfilerConfig(state, *flags), device, use_cpu)
        super().__init__(request, acc_events, custom_trace_id_callback)

    def __enter__(self) -> Self | None:
        if not self.enabled:
            return None
        self._begin()
        return self

    def __exit__(self, *exception: object) -> None:
        self._end()

    def __str__(self) -> str:
        return self.table() if self._cycles else "<unfinished tapeline.compat.autograd.profile>"


class emit_nvtx:
    """Makes each operator and range an NVTX range, for Nsight. Nothing is recorded."""

    def __init__(self, enabled: bool = True, record_shapes: bool = False) -> None:
        self.enabled, self.record_shapes = enabled, record_shapes
        self._running: Capture | None = None

    def __enter__(self) -> Self | None:
        if not self.enabled:
            return None
        if self._running:
            raise RecordingError("This emit_nvtx has been entered already. Leave it first.")
        config = ProfilerConfig(ProfilerState.NVTX, bool(self.record_shapes))
        self._running = Capture(request_for(config), "emit_nvtx()")
        return self

    def __exit__(self, *exception: object) -> None:
        capture, self._running = self._running, None
        if capture:
            capture.stop()
