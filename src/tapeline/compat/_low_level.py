"""The low-level interface: one switch for the process, and lists of events for each thread."""

import threading
from collections.abc import Iterable

from tapeline import _native
from tapeline.compat import _capture, _torch
from tapeline.compat._capture import Capture
from tapeline.compat._config import (
    ActiveProfilerType,
    ActivityType,
    ProfilerConfig,
    ProfilerState,
    Request,
)
from tapeline.compat._low_level_event import ProfilerEvent
from tapeline.errors import RecordingError

_OWNER = "_enable_profiler()"
_KINETO = (ProfilerState.KINETO, ProfilerState.KINETO_GPU_FALLBACK)
_NEED_CUDA = (ProfilerState.CUDA, ProfilerState.NVTX, ProfilerState.KINETO_GPU_FALLBACK)


def request_for(
    config: ProfilerConfig, activities: Iterable[ActivityType] | None = None
) -> Request:
    state = config.state
    if state is ProfilerState.Disabled:
        raise RecordingError("Disabled cannot be enabled. To stop, call _disable_profiler().")
    names = None if activities is None else {activity.name for activity in activities}
    if names is not None and state is not ProfilerState.KINETO:
        if names != {"CPU", "CUDA" if state in _NEED_CUDA else "CPU"}:
            _torch.warn(f"activities has no effect: the state {state.name} decides them.")
        names = None
    needs_cuda = state in _NEED_CUDA or "CUDA" in (names or ())
    may_use_cuda = needs_cuda or (state is ProfilerState.KINETO and names is None)
    device = _torch.main_device() if may_use_cuda else None
    if needs_cuda and not device:
        raise RecordingError(
            f"{state.name} profiling needs CUDA, which is not available. Use ProfilerState.CPU."
        )
    return Request(config, device, names is None or "CPU" in names)


def _enable_profiler(
    state_or_config: ProfilerState | ProfilerConfig,
    activities: Iterable[ActivityType] | None = None,
) -> None:
    """Record every thread. `activities` narrows KINETO, which otherwise takes all there are."""
    config = state_or_config
    if not isinstance(config, ProfilerConfig):
        config = ProfilerConfig(config)
    with _capture.lock:
        running = _capture.running
        if not running or config.state is ProfilerState.Disabled:
            Capture(request_for(config, activities), _OWNER)
            return
        current = running.request.config
        if current.state is not config.state:
            raise RecordingError(
                f"Cannot change the kind of profiling from {current.state.name} to "
                f"{config.state.name} while it runs. Call _disable_profiler() first."
            )
        if current != config and config is state_or_config:
            _torch.warn("The profiler runs already, and keeps the options that it started with.")
        if not profiler_enabled():
            running.threads.append(threading.current_thread())


def _disable_profiler() -> list[list[ProfilerEvent]]:
    """Stop, and return each thread's events in order. The enabling thread's list is first."""
    with _capture.lock:
        running = _capture.running
        if not running:
            raise RecordingError("The profiler is not running. Call _enable_profiler() first.")
        if running.owner != _OWNER:
            raise RecordingError(f"{running.owner} started this profile. Stop it there.")
        running.stop()
    if running.request.config.state is ProfilerState.NVTX:
        return []
    from tapeline.compat._low_level_lists import lists_of

    return lists_of(running.excerpt, running.threads[0].native_id or 0)


def _push_range(name: str) -> None:
    """Open a range on this thread. Does nothing when the profiler is off."""
    if running := _capture.running:
        vars(running.local).setdefault("ranges", []).append(_native.span(name).__enter__())


def _pop_range() -> None:
    """Close this thread's newest range. One that was pushed while off has nothing to close."""
    if (running := _capture.running) and (ranges := vars(running.local).get("ranges")):
        ranges.pop().__exit__(None, None, None)


def _enabled_here() -> ProfilerConfig | None:
    running = _capture.running
    is_here = running and threading.current_thread() in running.threads
    return running.request.config if running and is_here else None


def profiler_enabled() -> bool:
    """Whether this thread enabled the profiler. The others are recorded all the same."""
    return _enabled_here() is not None


def profiler_type() -> ActiveProfilerType:
    if not (config := _enabled_here()):
        return ActiveProfilerType.NONE
    return ActiveProfilerType.KINETO if config.state in _KINETO else ActiveProfilerType.LEGACY


def get_profiler_config() -> ProfilerConfig:
    if not (config := _enabled_here()):
        raise RecordingError("This thread has not enabled the profiler. Check profiler_enabled().")
    return config
