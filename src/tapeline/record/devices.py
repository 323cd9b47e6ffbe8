"""Devices that the program registers, with timing hooks of its own."""

import re
from collections.abc import Callable
from typing import Any

from tapeline.errors import ArgumentError
from tapeline.record import notes
from tapeline.schema.health import HealthCode

_REQUIRED = ("record", "is_finished", "elapsed", "synchronize")

registered: dict[str, "Registered"] = {}
# Called at each registration, for the recording that is running.
listeners: list[Callable[[], None]] = []


def register_device(name: str, hooks: object) -> None:
    """Time a kind of device through `hooks`, from now on and in every later recording.

    If `name` is one of torch's device types, its operators are timed. Otherwise each innermost
    `tapeline.span` is. `hooks` has these methods, where `index` is the 0 of "npu:0":

    - `record(index)` queues an event on the current stream, and returns it without waiting.
    - `is_finished(event)` says whether the device has reached it, without waiting.
    - `elapsed(start, end)` gives the milliseconds between two finished events.
    - `synchronize(index)` waits for the device.

    It may also have `enabled()`, `devices()`, `current()` and `stream(index)`; and `mark(text)`,
    `push(text)` and `pop()`, which get what NVTX gets.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]{1,64}", name) or name == "cpu":
        raise ArgumentError(
            f'Cannot register a device named {name!r}. Give its type in letters, such as "npu".'
        )
    needed = [*_REQUIRED, *(("push", "pop") * (hasattr(hooks, "push") or hasattr(hooks, "pop")))]
    if missing := [method for method in needed if not callable(getattr(hooks, method, None))]:
        raise ArgumentError(
            f"The hooks for {name} lack {', '.join(f'{method}()' for method in missing)}. "
            "See help(tapeline.register_device)."
        )
    if name in registered:
        if registered[name].hooks is hooks:
            return
        raise ArgumentError(f"A device named {name} is registered already. Choose another name.")
    registered[name] = Registered(name, hooks)
    for listener in list(listeners):
        listener()


class Registered:
    """Fills in what the hooks leave out, and gives the recorder results of the types it expects."""

    def __init__(self, name: str, hooks: Any) -> None:
        self.name, self.hooks = name, hooks
        self.annotates = hasattr(hooks, "push") or hasattr(hooks, "mark")
        self.record, self.synchronize = hooks.record, hooks.synchronize

    def _optional(self, method: str, default: object, *arguments: object) -> Any:
        function = getattr(self.hooks, method, None)
        return function(*arguments) if function else default

    def enabled(self) -> bool:
        return bool(self._optional("enabled", True))

    def each_device(self) -> list[int]:
        return [_number(index, 31) for index in self._optional("devices", [self.current()])]

    def current(self) -> int:
        return _number(self._optional("current", 0), 31)

    def stream(self, index: int) -> int:
        return _number(self._optional("stream", 0, index), 63)

    def is_finished(self, event: object) -> bool:
        return bool(self.hooks.is_finished(event))

    def elapsed(self, start: object, end: object) -> float:
        milliseconds = float(self.hooks.elapsed(start, end))
        if not abs(milliseconds) < 1e11:
            raise ValueError(f"{milliseconds} is not a time in milliseconds")
        return milliseconds

    def mark(self, text: bytes) -> None:
        self._annotate("mark", text.decode(errors="replace"))

    def push(self, text: bytes) -> None:
        self._annotate("push", text.decode(errors="replace"))

    def pop(self) -> None:
        self._annotate("pop")

    def _annotate(self, method: str, *arguments: str) -> None:
        if self.annotates:
            try:
                self._optional(method, None, *arguments)
            except Exception as error:
                self.annotates = False
                message = f"{self.name} gets no more ranges: its {method}() raised"
                notes.report(HealthCode.NO_RANGES, f"{message} {notes.describe(error)}")
                notes.say(f"{message} {error!r}")


def _number(value: Any, bits: int) -> int:
    if int(value) not in range(2**bits):
        raise ValueError(f"{value!r} is not the number of a device or a stream")
    return int(value)
