"""How a reader has several files read, without knowing where that happens."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

_GZIP_RATIO = 15

# It is given a file, and a temporary folder if there is one that it can use.
Read = Callable[[Path, str | None], Any]
EachFile = Callable[[Read, Sequence[Path], str | None], Iterable[tuple[Path, Any]]]


def here(read: Read, paths: Sequence[Path], room: str | None) -> Iterator[tuple[Path, Any]]:
    """Each file with its result. Others give them in any order."""
    return ((path, read(path, room)) for path in paths)


def weight_of(path: Path) -> int:
    """About how many bytes there are to read."""
    try:
        return path.stat().st_size * (_GZIP_RATIO if path.suffix.lower() == ".gz" else 1)
    except OSError:
        return 0
