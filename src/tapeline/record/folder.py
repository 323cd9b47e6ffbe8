"""Makes the directory that a recording goes into."""

import itertools
import os
import time

from tapeline.errors import ArgumentError, RecordingError
from tapeline.layout import is_tape_file


def prepare(
    path: "str | os.PathLike[str]",
    *,
    force: bool = False,
    append: bool = False,
    remedy: str = "Choose another path, or pass force=True to replace it, append=True to join it.",
) -> str:
    """Return the absolute path of a tape that is ready for new files."""
    path = os.fspath(path)
    if force and append:
        raise ArgumentError("force replaces a recording and append joins it. Choose one.")
    if os.path.lexists(path) and not os.path.isdir(path):
        raise RecordingError(f"{path} is a file, and a tape is a folder. Choose another path.")
    try:
        os.makedirs(path, exist_ok=True)
        names = os.listdir(path)
        recorded = [name for name in names if is_tape_file(name)]
        if names and not recorded and not append:
            raise RecordingError(f"{path} is a folder of other files. Choose a new path.")
        if recorded and not (force or append):
            raise RecordingError(f"{path} already holds a recording. {remedy}")
        _check_writable(path)
        for name in recorded if force else ():
            os.remove(os.path.join(path, name))
    except OSError as error:
        raise unwritable(path, error) from None
    return os.path.abspath(path)


def prepare_new(stem: str) -> str:
    """Make a tape in the current folder, under a name that nothing has yet."""
    stem += time.strftime("-%Y%m%d-%H%M%S")
    for number in itertools.count(1):
        path = f"{stem}.tape" if number == 1 else f"{stem}-{number}.tape"
        try:
            os.mkdir(path)
            break
        except FileExistsError:
            continue
        except OSError as error:
            raise unwritable(path, error) from None
    return prepare(path)


def unwritable(path: str, error: OSError) -> RecordingError:
    return RecordingError(f"Cannot record to {path}: {error.strerror}. Choose another path.")


def _check_writable(folder: str) -> None:
    import tempfile

    # Hidden, since on a network filesystem the other hosts see it for a moment.
    with tempfile.TemporaryFile(dir=folder, prefix=".", buffering=0) as probe:
        probe.write(b"\0")
