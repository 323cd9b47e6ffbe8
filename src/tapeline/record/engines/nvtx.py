"""NVTX in both directions: operators and spans go out, and the program's own ranges come in."""

import contextlib
import os
import threading
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any

from tapeline import _native
from tapeline.errors import ArgumentError
from tapeline.record import devices, imports, notes
from tapeline.record.config import Config, engine_of
from tapeline.record.patches import Patches

_TOOL = "NVTX_INJECTION64_PATH"  # by which a tool puts its library into a process
NO_TAPE = "NVTX"  # where a session would have its tape
Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]


def sends_to_nvtx(config: Config) -> bool:
    return config.nvtx or engine_of(config).sends_to_nvtx


def check_tapeless(path: str | None) -> None:
    """Before the nvtx engine starts."""
    if path is not None:
        raise ArgumentError(
            f"The nvtx engine writes no tape, so nothing would go to {path}. "
            "For both ranges and a tape, use the option nvtx."
        )
    if not os.environ.get(_TOOL) and not _annotators():
        notes.say("no tool is collecting NVTX ranges, so nothing is recorded. Run under nsys.")


def _annotators() -> list[devices.Registered]:
    return [device for device in devices.registered.values() if device.annotates]


class NvtxHooks:
    """Starts and stops the sending and the receiving of NVTX ranges."""

    def __init__(self, config: Config, patches: Patches) -> None:
        self._config, self._patches = config, patches
        # The program's open ranges: each thread's stack, and each range that has an id.
        self._open: dict[Hashable, list[_native.Span]] = {}

    def install(self) -> None:
        if sends_to_nvtx(self._config):
            devices.listeners.append(self._send)
            self._send()
        if engine_of(self._config).writes_tape:
            imports.when_imported("nvtx", _listen_to_package)

    def _send(self) -> None:
        _native.start_nvtx(_annotators())

    def attach(self, torch: ModuleType) -> None:
        if not engine_of(self._config).writes_tape:
            return
        # Not the public functions, which a program may have imported by name already.
        bindings = torch.cuda.nvtx._nvtx
        wrappers = {
            "rangePushA": self._opening(lambda _: threading.current_thread()),
            "rangePop": self._closing(threading.current_thread),
            "rangeStartA": self._opening(lambda range_id: range_id),
            "rangeEnd": self._closing(lambda range_id: range_id),
            "markA": _marking,
        }
        for name, wrapper in wrappers.items():
            if hasattr(bindings, name):
                self._patches.wrap(bindings, name, wrapper)

    def remove(self) -> None:
        with contextlib.suppress(ValueError):
            devices.listeners.remove(self._send)
        imports.cancel("nvtx", _listen_to_package)
        _native.stop_nvtx()
        self._open.clear()

    def _opening(self, key_of: Callable[[Any], Hashable]) -> Wrapper:
        def wrap(begin: Callable[..., Any]) -> Callable[..., Any]:
            def wrapper(text: Any) -> Any:
                result = begin(text)
                span = _native.nvtx_span(_name(text)).__enter__()
                self._open.setdefault(key_of(result), []).append(span)
                return result

            return wrapper

        return wrap

    def _closing(self, key_of: Callable[..., Hashable]) -> Wrapper:
        def wrap(end: Callable[..., Any]) -> Callable[..., Any]:
            def wrapper(*args: Any) -> Any:
                result = end(*args)
                key = key_of(*args)
                if spans := self._open.get(key):
                    spans.pop().__exit__()
                    if not spans:
                        self._open.pop(key, None)
                return result

            return wrapper

        return wrap


def _listen_to_package(package: ModuleType) -> None:
    """Each library looks for a tool once, at its first call. Only this one is to find tapeline:
    NCCL and its like would add a range for each of their calls.
    """
    if hasattr(package, "get_domain") and _TOOL not in os.environ and _native.has_nvtx():
        os.putenv(_TOOL, _native.__file__)
        try:
            package.get_domain()
        finally:
            os.unsetenv(_TOOL)


def _marking(mark: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(text: Any) -> Any:
        result = mark(text)
        _native.nvtx_mark(_name(text))
        return result

    return wrapper


def _name(text: Any) -> str:
    return text.decode(errors="replace") if isinstance(text, bytes) else str(text)
