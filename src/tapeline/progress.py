"""Long work says what it is doing, to whoever listens."""

from collections.abc import Callable
from contextvars import ContextVar

listener: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)


def announce(activity: str) -> None:
    if listen := listener.get():
        listen(activity)
