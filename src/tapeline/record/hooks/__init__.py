"""Connects a recording to Python, to torch and to devices."""

from typing import Protocol


class Hook(Protocol):
    """Something that a recording puts into the program, and takes out again."""

    def install(self) -> None: ...

    def remove(self) -> None:
        """Does nothing if it is not installed."""
