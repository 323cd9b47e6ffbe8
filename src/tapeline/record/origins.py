"""Whose code a file is, and which of the user's lines is running."""

import functools
import os
import re
import sys
from types import FrameType
from typing import NamedTuple

from tapeline.record.invocation import invocation
from tapeline.schema.layout import CELL_FILES, Origin


def known_prefixes() -> dict[str, int]:
    """Anything under site-packages is a library; anything else that is not listed, the user's."""
    folders = {
        os.path.dirname(os.__file__): Origin.RUNTIME,
        os.path.join(sys.prefix, "bin"): Origin.LIBRARY,
        os.path.dirname(os.path.dirname(__file__)): Origin.TAPELINE,
    }
    # Code with no file was generated, unless a person typed it.
    typed = (*CELL_FILES, "<string>") if users_command() else CELL_FILES
    prefixes: dict[str, int] = {"<": Origin.RUNTIME, **dict.fromkeys(typed, Origin.USER)}
    if torch := sys.modules.get("torch"):
        folders[os.path.dirname(torch.__file__ or "")] = Origin.RUNTIME
        # Where torch.compile writes the Python that it generates.
        generated = os.path.join(os.environ.get("TMPDIR") or "/tmp", "torchinductor_")
        prefixes[os.environ.get("TORCHINDUCTOR_CACHE_DIR") or generated] = Origin.RUNTIME
    prefixes.update({os.path.join(folder, ""): origin for folder, origin in folders.items()})
    return prefixes


def users_command() -> str:
    """The user's program, if it was given with `-c`."""
    text = invocation().command
    return "" if text.startswith("from multiprocessing.") else text


def origin_of(file: str, prefixes: dict[str, int]) -> int:
    """The longest match decides."""
    matches = [
        (len(prefix), origin) for prefix, origin in prefixes.items() if file.startswith(prefix)
    ]
    if in_packages := re.match(r".*[/\\](site|dist)-packages[/\\]", file):
        matches.append((in_packages.end(), Origin.LIBRARY))
    return max(matches, default=(0, Origin.USER))[1]


class Line(NamedTuple):
    file: str
    line: int


class UserLines:
    """Finds lines for facts about the process. Without stacks, a tape has no lines of any kind."""

    def __init__(self, is_wanted: bool) -> None:
        self._is_wanted = is_wanted
        known = functools.partial(origin_of, prefixes=known_prefixes())
        self._origin_of = functools.lru_cache(maxsize=1024)(known)

    def is_users(self, frame: FrameType) -> bool:
        return self._origin_of(frame.f_code.co_filename) == Origin.USER

    def innermost(self, frame: FrameType | None) -> Line | None:
        if not self._is_wanted:
            return None
        while frame and not self.is_users(frame):
            frame = frame.f_back
        return Line(frame.f_code.co_filename, frame.f_lineno) if frame and frame.f_lineno else None
