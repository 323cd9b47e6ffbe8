"""Writes the files that a profile exports."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tapeline.escaping import printable
from tapeline.writing import explaining_errors, whole_or_not_at_all, write_chunks

if TYPE_CHECKING:
    from tapeline.compat._events import Listing

_SEPARATORS = str.maketrans(" ;\t\r\n", "_____")


def write(path: "str | os.PathLike[str]", chunks: Iterable[bytes]) -> None:
    """As torch does, this replaces the file: handlers write one name again and again."""
    target = Path(path)
    with explaining_errors(target), contextlib.ExitStack() as stack:
        real = Path(os.path.realpath(target))
        # A pipe or a device, or a file in a folder that is read-only, cannot be replaced.
        if not target.exists() or (real.is_file() and os.access(real.parent, os.W_OK)):
            file = stack.enter_context(whole_or_not_at_all(real, force=True))
        else:
            file = target
        write_chunks(chunks, file, target.suffix.lower() == ".gz")


def folded_stacks(listings: Iterable["Listing"], metric: str) -> Iterator[str]:
    """Outermost frame first and the event's name last, with microseconds."""
    totals: Counter[str] = Counter()
    for listing in listings:
        for average in listing.averages(by_stack=True):
            # A kernel's time stands on the operator that launched it too.
            if average.device_type.name == "CPU":
                entries = [*reversed(average.stack), average.key]
                stack = ";".join(printable(entry.translate(_SEPARATORS)) for entry in entries)
                totals[stack] += getattr(average, metric)
    return (f"{stack} {max(round(total), 1)}\n" for stack, total in totals.items() if total > 0)
