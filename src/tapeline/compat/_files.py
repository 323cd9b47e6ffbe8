"""Writes the files that a profile exports."""

import gzip
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tapeline.errors import TraceError

if TYPE_CHECKING:
    from tapeline.compat._events import Listing

_SEPARATORS = str.maketrans(" ;\t\r\n", "_____")


def write(path: "str | os.PathLike[str]", chunks: Iterable[str]) -> None:
    """As torch does, this replaces the file: handlers write one name again and again."""
    target = Path(path)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        is_packed = target.suffix.lower() == ".gz"
        with gzip.open(target, "wb", 3) if is_packed else target.open("wb") as file:
            file.writelines(chunk.encode() for chunk in chunks)
    except OSError as error:
        raise TraceError(f"Cannot write {target}: {error.strerror}. Choose another path.") from None


def folded_stacks(listings: Iterable["Listing"], metric: str) -> Iterator[str]:
    """Outermost frame first and the event's name last, with microseconds."""
    totals: Counter[str] = Counter()
    for listing in listings:
        for average in listing.averages(by_stack=True):
            # A kernel's time stands on the operator that launched it too.
            if average.device_type.name == "CPU":
                entries = [*reversed(average.stack), average.key]
                stack = ";".join(entry.translate(_SEPARATORS) for entry in entries)
                totals[stack] += getattr(average, metric)
    return (f"{stack} {max(round(total), 1)}\n" for stack, total in totals.items() if total > 0)
