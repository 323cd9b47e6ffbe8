"""A profiler for PyTorch programs. The names in `__all__` are the public API."""

from typing import TYPE_CHECKING

from tapeline import _native
from tapeline._native import counter, is_recording, mark, pop, push, span
from tapeline.api.recording import Recording, profile, start, stop
from tapeline.errors import Error
from tapeline.record import annotations as _annotations
from tapeline.record import environment as _environment
from tapeline.record import optimizer_steps as _optimizer_steps
from tapeline.record.annotations import step
from tapeline.record.config import Config
from tapeline.record.devices import register_device

if TYPE_CHECKING:
    from tapeline.api.reading import Trace, load
    from tapeline.record.line_profile import LineProfile

__all__ = [
    "Config",
    "Error",
    "LineProfile",
    "Recording",
    "Trace",
    "counter",
    "is_recording",
    "load",
    "mark",
    "pop",
    "profile",
    "push",
    "register_device",
    "span",
    "start",
    "step",
    "stop",
]

# Reading needs DuckDB and NumPy, which a recorded program should not have to load.
_LAZY = {"Trace": "api.reading", "load": "api.reading", "LineProfile": "record.line_profile"}


def __getattr__(name: str) -> object:
    if name == "__version__":
        from importlib.metadata import version

        return version(__name__)
    if name in _LAZY:
        from importlib import import_module

        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def load_ipython_extension(shell: object) -> None:
    """What `%load_ext tapeline` calls."""
    from tapeline.api import notebook

    notebook.register(shell)


if _native.is_first_interpreter():
    _annotations.install()
    # `tapeline attach` sets this before it runs the file, in a program that is to stay as it is.
    if not globals().get("_is_uninvited"):
        _optimizer_steps.install()
        _environment.start_if_asked()
else:
    _environment.note_subinterpreter()
