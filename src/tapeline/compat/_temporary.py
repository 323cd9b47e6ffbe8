"""A tape that lasts only as long as something needs it."""

import os
import shutil
import tempfile
import weakref
from typing import TYPE_CHECKING

from tapeline.record import session

if TYPE_CHECKING:
    from tapeline.reading import Trace


class TemporaryTape:
    """Removed when it and every trace loaded from it are gone, or else at exit."""

    def __init__(self) -> None:
        self.path = tempfile.mkdtemp(prefix="tapeline-", suffix=".tape")
        weakref.finalize(self, _remove, self.path, os.getpid())

    def load(self) -> "Trace":
        from tapeline.reading import load

        trace = load(self.path)
        # A trace reads its files as questions come, and a finalizer keeps its arguments alive.
        weakref.finalize(trace, id, self)
        return trace


def _remove(path: str, maker: int) -> None:
    if os.getpid() == maker:
        session.end_if_into(path)
        shutil.rmtree(path, ignore_errors=True)
