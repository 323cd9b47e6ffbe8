"""What both kinds of `profile` have in common: their cycles, and the answers about them."""

import os
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from tapeline.compat import _capture, _files, _metadata, _torch
from tapeline.compat._capture import Capture
from tapeline.compat._config import Request
from tapeline.errors import ArgumentError, RecordingError

if TYPE_CHECKING:
    from tapeline.api.reading import Trace
    from tapeline.compat._events import Listing

_DEVICE_METRICS = [f"self_{name}_time_total" for name in ("device", "cuda", "xpu", "privateuse1")]
_NOT_HONOURED = {
    "experimental_config": "tapeline always records every thread, and stacks",
    "post_processing_timeout_s": "tapeline's results are always whole",
    "activity_filters": "tapeline records all of each activity",
    "use_python_export": "tapeline has one exporter",
    "group_by_overload_name": "tapeline does not record overload names",
    "include_python_functions": "calls are no events here. Use `tapeline run --calls`",
}


def warn_about(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None and value is not False:
            _torch.warn(f"{name} has no effect: {_NOT_HONOURED[name]}.")


def usable_device(device: str | None) -> str | None:
    if device and not _torch.devices_of(device):
        _torch.warn(f"{device.upper()} is not available, so only the CPU is profiled.")
        return None
    return device


class Results:
    """The finished cycles of a profile, and what can be asked of them."""

    def __init__(
        self, request: Request, acc_events: bool, trace_id_callback: Callable[[], str] | None
    ) -> None:
        # Its result types named their fields after CUDA until then.
        if (version := _torch.module().__version__) < "2.4":
            raise RecordingError(
                f"This profile needs torch 2.4 or newer, and torch is {version}. "
                "Upgrade torch, or use tapeline.profile()."
            )
        config = request.config
        self.use_device, self.acc_events = request.device, acc_events
        self.record_shapes, self.profile_memory = request.wants_shapes, config.profile_memory
        self.with_stack, self.with_flops = config.with_stack, config.with_flops
        self.with_modules = config.with_modules
        self.custom_trace_id_callback = trace_id_callback
        self.trace_id = ""
        self._request = request
        self._running: Capture | None = None
        self._cycles: list[Capture] = []
        self._facts: dict[str, Any] = {}
        self._metadata: dict[str, Any] = {}
        self._events: Any = None

    def _begin(self) -> None:
        self._running = Capture(self._request, "profile()")

    def _end(self) -> None:
        capture, self._running = self._running, None
        if not capture:
            return
        capture.stop()
        self._cycles = [*self._cycles, capture] if self.acc_events else [capture]
        self._events = None
        self.trace_id = (self.custom_trace_id_callback or _new_trace_id)()
        self._facts = {**_metadata.describe(self._request), "trace_id": self.trace_id}

    def _finished(self) -> list[Capture]:
        if self._cycles:
            return self._cycles
        if self._running and self._running is _capture.running:
            raise RecordingError("The profile is still running. Ask for results after it stops.")
        raise RecordingError(
            "The profile has recorded nothing. Start it, and step() into its schedule's "
            "active steps if it has one."
        )

    def _listings(self) -> list["Listing"]:
        return [capture.listing for capture in self._finished()]

    @property
    def trace(self) -> "Trace":
        """The last cycle as a tapeline.Trace; inside another recording, that one so far."""
        return self._finished()[-1].trace

    @property
    def function_events(self) -> Any:
        from tapeline.compat._events import event_list

        if self._events is None:
            events = (event for listing in self._listings() for event in listing.events)
            self._events = event_list(events, self._request)
        return self._events

    def key_averages(
        self,
        group_by_input_shape: bool = False,
        group_by_stack_n: int = 0,
        group_by_overload_name: bool = False,
        include_python_functions: bool = False,
    ) -> Any:
        """Totals by name, and by shapes or by the innermost frames if asked."""
        from tapeline.compat._events import event_list

        warn_about(
            group_by_overload_name=group_by_overload_name,
            include_python_functions=include_python_functions,
        )
        if group_by_input_shape and not self.record_shapes:
            _torch.warn("There are no shapes to group by. Profile with record_shapes=True.")
        by_stack = group_by_stack_n > 0
        parts = (part for listing in self._listings() for part in listing.averages(by_stack))
        return event_list(parts, self._request).key_averages(group_by_input_shape, group_by_stack_n)

    def total_average(self) -> Any:
        return self.key_averages().total_average()

    @property
    def self_cpu_time_total(self) -> float:
        return self.key_averages().self_cpu_time_total

    def table(self, *positional: Any, **keywords: Any) -> str:
        """A row for each event. Takes the arguments of `key_averages().table`."""
        return self.function_events.table(*positional, **keywords)

    def export_chrome_trace(
        self, path: "str | os.PathLike[str]", use_python_export: bool = False
    ) -> None:
        """Write the last cycle as torch would; compressed if the name ends in `.gz`."""
        from tapeline.compat._chrome import TorchDialect

        warn_about(use_python_export=use_python_export)
        dialect = TorchDialect(self._finished()[-1].excerpt)
        metadata = {**self._facts, "traceName": os.fspath(path), **self._metadata}
        _files.write(path, dialect.chunks(metadata))

    def export_stacks(
        self, path: "str | os.PathLike[str]", metric: str = "self_cpu_time_total"
    ) -> None:
        """Write folded stacks, for a flame graph."""
        if metric in _DEVICE_METRICS:
            metric = _DEVICE_METRICS[0]
        elif metric != "self_cpu_time_total":
            raise ArgumentError(
                f"There is no metric {metric!r}. Use self_cpu_time_total or {_DEVICE_METRICS[0]}."
            )
        lines = list(_files.folded_stacks(self._listings(), metric))
        if not lines:
            _torch.warn(f"{os.fspath(path)} is empty: no event has any {metric}.")
        _files.write(path, (line.encode() for line in lines))

    def toggle_collection_dynamic(self, *_: object, **__: object) -> NoReturn:
        raise RecordingError(
            "tapeline cannot switch activities during a profile. Use a schedule, or stop() and "
            "start() with acc_events=True."
        )


def _new_trace_id() -> str:
    return uuid.uuid4().hex.upper()
