"""Writes a file so that it appears whole or not at all."""

import contextlib
import gzip
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from tapeline.errors import TraceError
from tapeline.scratch import Scratch

_ACCESS_LIST = "system.posix_acl_access"


@contextlib.contextmanager
def whole_or_not_at_all(path: Path, force: bool) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` only if all goes well."""
    with explaining_errors(path):
        check_free(path, force)
        # Beside the target, since a rename cannot cross filesystems; its folder is made last.
        near = next(folder for folder in path.absolute().parents if os.path.lexists(folder))
        with Scratch(".partial", within=str(near)) as scratch:
            partial = Path(scratch.path, "partial")
            yield partial
            check_free(path, force)
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_file():
                _copy_permissions(path, partial)
            partial.replace(path)


@contextlib.contextmanager
def explaining_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TraceError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None


@contextlib.contextmanager
def explaining_lack_of_room() -> Iterator[None]:
    """Around the use of files in the temporary folder that stand in for memory."""
    try:
        yield
    except OSError as error:
        raise TraceError(
            f"Cannot keep a large trace's rows in the temporary folder: {error.strerror}. "
            "Set TMPDIR to a folder with more room."
        ) from None


def check_free(path: Path, force: bool) -> None:
    if path.is_dir():
        raise TraceError(f"{path} is a folder. Choose another path.")
    if os.path.lexists(path) and not force:
        raise TraceError(f"{path} exists. Choose another path, or pass --force to replace it.")


def write_chunks(chunks: Iterable[bytes], path: Path, compress: bool = False) -> None:
    with path.open("wb", 1 << 16) as file:
        if not compress:
            file.writelines(chunks)
            return
        # With no name, or some tools would unpack it under that of the partial file.
        with gzip.GzipFile("", "wb", 3, file, mtime=0) as packed:
            packed.writelines(chunks)


def _copy_permissions(old: Path, new: Path) -> None:
    """Nobody may read the new file who could not read the old."""
    status = old.stat()
    mode = stat.S_IMODE(status.st_mode)
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with contextlib.suppress(OSError, AttributeError):
            os.chown(new, owner, group)
    # With an access list, the mode's bits for the group are the most that anyone listed may do.
    with contextlib.suppress(OSError, AttributeError):
        os.removexattr(new, _ACCESS_LIST)
    with contextlib.suppress(OSError, AttributeError):
        os.setxattr(new, _ACCESS_LIST, os.getxattr(old, _ACCESS_LIST))
    if new.stat().st_gid != status.st_gid:
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    if stat.S_IMODE(new.stat().st_mode) != mode:  # some filesystems have one mode, and refuse this
        new.chmod(mode)
