"""Stands in for `torch.profiler`: `from tapeline.compat import profiler`."""

import json
import os
import time
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, Self

from tapeline import _native, system
from tapeline.compat import _metadata, _torch
from tapeline.compat._config import ProfilerConfig, ProfilerState, Request
from tapeline.compat._results import Results, usable_device, warn_about
from tapeline.errors import ArgumentError, RecordingError

# These record nothing by themselves, and torch's own work as they are.
_LENT = dict.fromkeys(
    ["DeviceType", "ProfilerAction", "ProfilerActivity", "record_function", "schedule"],
    "torch.profiler",
)
__all__ = ["profile", "supported_activities", "tensorboard_trace_handler"]
__all__ += _LENT

_DEVICES = ("CUDA", "XPU", "MTIA", "HPU", "PrivateUse1")
_RECORDS = ("RECORD", "RECORD_AND_SAVE")


def __getattr__(name: str) -> Any:
    return _torch.lend(__name__, name, _LENT)


def supported_activities() -> set[Any]:
    """The CPU, and each kind of device that this machine has."""
    known = _torch.module("torch.profiler").ProfilerActivity.__members__
    present = [name for name in _DEVICES if name in known and _torch.devices_of(_device_of(name))]
    return {known[name] for name in ("CPU", *present)}


def tensorboard_trace_handler(
    dir_name: "str | os.PathLike[str]",
    worker_name: str | None = None,
    use_gzip: bool = False,
    use_python_export: bool = False,
) -> Callable[[Any], None]:
    """An `on_trace_ready` that writes each cycle to a new file in this folder."""
    warn_about(use_python_export=use_python_export)

    def save(finished: Any) -> None:
        worker = worker_name or f"{system.host_name()}_{os.getpid()}"
        name = f"{worker}.{time.time_ns()}.pt.trace.json{'.gz' if use_gzip else ''}"
        finished.export_chrome_trace(os.path.join(dir_name, name))

    return save


class profile(Results):
    """Takes the arguments of `torch.profiler.profile`."""

    def __init__(
        self,
        *,
        activities: Iterable[Any] | None = None,
        schedule: Callable[[int], Any] | None = None,
        on_trace_ready: Callable[..., object] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        experimental_config: object = None,
        execution_trace_observer: object = None,
        acc_events: bool = False,
        use_cuda: bool | None = None,
        custom_trace_id_callback: Callable[[], str] | None = None,
        post_processing_timeout_s: float | None = None,
    ) -> None:
        if execution_trace_observer is not None:
            raise ArgumentError("tapeline writes no execution trace. Use torch.profiler for that.")
        warn_about(
            experimental_config=experimental_config,
            post_processing_timeout_s=post_processing_timeout_s,
        )
        self.activities = _activities(activities, use_cuda)
        names = set(map(_name_of, self.activities))
        usable = [usable_device(_device_of(name)) for name in _DEVICES if name in names]
        device = next(filter(None, usable), None)
        flags = map(bool, (record_shapes, profile_memory, with_stack, with_flops, with_modules))
        request = Request(
            ProfilerConfig(ProfilerState.KINETO, *flags), device, "CPU" in names or not device
        )
        super().__init__(request, acc_events, custom_trace_id_callback)
        self.schedule, self.on_trace_ready = schedule, on_trace_ready
        self.step_num = 0
        self.current_action = self._action_at(0)
        self._is_started = False
        self._step_span: _native.Span | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> None:
        if self._is_started:
            raise RecordingError("This profile has started already. Call stop() first.")
        self._open_step()
        self._is_started = True

    def stop(self) -> None:
        if not self._is_started:
            return
        self._is_started = False
        self._close_step()
        if self._running:
            self._hand_over()
        elif self.current_action.name == "WARMUP" and not self._cycles:
            _torch.warn("The profile is empty: it stopped before its schedule's active steps.")
            self._begin()
            self._end()

    def step(self) -> None:
        """End one step and begin the next."""
        ended, self.current_action = self.current_action.name, self._action_at(self.step_num + 1)
        self.step_num += 1
        self._close_step()
        if self._running:
            self._running.end_step()
            if ended == "RECORD_AND_SAVE":
                self._hand_over()
            elif self.current_action.name not in _RECORDS:
                _torch.warn(
                    f"The schedule went from RECORD to {self.current_action.name}, so "
                    "on_trace_ready is not called. End each cycle with RECORD_AND_SAVE."
                )
                self._end()
        if self._is_started:
            self._open_step()

    def _action_at(self, step: int) -> Any:
        actions = _torch.module("torch.profiler").ProfilerAction
        action = self.schedule(step) if self.schedule else actions.RECORD
        if not isinstance(action, actions) or action.name not in ("NONE", "WARMUP", *_RECORDS):
            raise ArgumentError(
                f"The schedule returned {action!r} for step {step}. Return the ProfilerAction "
                "NONE, WARMUP, RECORD or RECORD_AND_SAVE."
            )
        return action

    def _open_step(self) -> None:
        if self.current_action.name not in _RECORDS:
            return
        if not self._running:
            self._begin()
        if self.schedule:
            self._step_span = _native.span(f"ProfilerStep#{self.step_num}").__enter__()

    def _close_step(self) -> None:
        span, self._step_span = self._step_span, None
        if span:
            span.__exit__(None, None, None)

    def _hand_over(self) -> None:
        self._end()
        if self.on_trace_ready:
            self.on_trace_ready(self)

    def events(self) -> Any:
        """Every event, with its parent and children. They are made when first asked for."""
        return self.function_events

    @property
    def profiler(self) -> Results:
        """Where torch keeps the results, for scripts that reach in."""
        return self

    def add_metadata(self, key: str, value: str) -> None:
        """Add a string to the top level of each file that is exported from now on."""
        self.add_metadata_json(key, json.dumps(str(value)))

    def add_metadata_json(self, key: str, value: str) -> None:
        """The same for a value that is JSON text."""
        self._metadata[key] = _metadata.parsed(key, value)

    preset_metadata_json = add_metadata_json

    def get_trace_id(self) -> str | None:
        return self.trace_id or None

    def set_custom_trace_id_callback(self, callback: Callable[[], str]) -> None:
        self.custom_trace_id_callback = callback

    def export_memory_timeline(self, *_: object, **__: object) -> NoReturn:
        raise RecordingError("tapeline has no export_memory_timeline. Use prof.trace.memory().")


def _device_of(activity: str) -> str:
    if activity == "PrivateUse1":
        return _torch.module()._C._get_privateuse1_backend_name()
    return activity.lower()


def _name_of(activity: Any) -> str:
    """Not its `name` alone, which a backend that renames PrivateUse1 changes too."""
    for name, member in _torch.module("torch.profiler").ProfilerActivity.__members__.items():
        if member.name == getattr(activity, "name", None):
            return name
    raise ArgumentError(f"{activity!r} is not an activity. Use ProfilerActivity.")


def _activities(given: Iterable[Any] | None, use_cuda: bool | None) -> set[Any]:
    known = _torch.module("torch.profiler").ProfilerActivity.__members__
    chosen = set()
    for item in supported_activities() if given is None else given:
        is_filtered = isinstance(item, dict)
        warn_about(activity_filters=is_filtered)
        for activity in item if is_filtered else [item]:
            chosen.add(known[_name_of(activity)])
    if use_cuda is not None:
        (chosen.add if use_cuda else chosen.discard)(known["CUDA"])
    if not chosen:
        raise ArgumentError("There is nothing to profile. Pass activities=[ProfilerActivity.CPU].")
    return chosen
