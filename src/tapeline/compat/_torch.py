"""torch, for a caller who is standing in for it, and the names that are lent from it."""

import importlib
import sys
import warnings
from collections.abc import Mapping
from typing import Any

from tapeline.errors import RecordingError
from tapeline.escaping import printable
from tapeline.record import devices
from tapeline.record.hooks import gpu_support


def module(name: str = "torch") -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise RecordingError(
            "This stands in for torch's profiler, and torch is not installed. "
            "Install it, or use tapeline.profile()."
        ) from None


def lend(borrower: str, name: str, owners: Mapping[str, str]) -> Any:
    """torch's own object, so that it equals the one that another library took from torch."""
    if name not in owners:
        raise AttributeError(f"module {borrower!r} has no attribute {name!r}")
    return getattr(module(owners[name]), name)


def devices_of(kind: str) -> list[int]:
    """The numbers of this machine's devices of a kind such as "cuda"."""
    if registered := devices.registered.get(kind):
        return registered.each_device() if registered.enabled() else []
    backend: Any = getattr(module(), kind, None)
    is_there = hasattr(backend, "is_available") and backend.is_available()
    return list(range(getattr(backend, "device_count", lambda: 1)())) if is_there else []


def main_device() -> str | None:
    """CUDA, or else whatever takes its place on this machine."""
    kinds = ("cuda", gpu_support.accelerator(module()))
    return next((kind for kind in kinds if kind and devices_of(kind)), None)


def is_profiling_itself() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and torch.autograd._profiler_enabled())


def warn(message: str) -> None:
    """At the caller's line, however deep in tapeline this is."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("tapeline."):
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(message), stacklevel=level)
