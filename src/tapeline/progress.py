"""Long work says what it is doing, to whoever listens."""

from collections.abc import Callable
from contextvars import ContextVar

listener: ContextVar[Callable[[str, float | None], None] | None] = ContextVar(
    "listener", default=None
)


def announce(activity: str, done: float | None = None) -> None:
    """`done` is the share of that activity that is over, where it is known."""
    if listen := listener.get():
        listen(activity, done)
