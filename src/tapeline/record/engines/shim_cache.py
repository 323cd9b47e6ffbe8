"""Keeps compiled shims on disk, and loads them so that nothing there can harm the program.

A cached shim ends in a checksum, and only a private copy of its checked bytes is ever mapped:
a mapped file that is cut short or overwritten kills the process with SIGBUS.
"""

import contextlib
import hashlib
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_copies = itertools.count(1)


def path_of(name: str) -> Path:
    if chosen := os.environ.get("TAPELINE_CACHE"):
        folder = Path(os.path.expanduser(chosen)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        return folder / name
    if usual := _usual_folder():
        with contextlib.suppress(OSError):
            usual.mkdir(parents=True, exist_ok=True)
            if os.access(usual, os.W_OK) or read(usual / name):
                return usual / name
    # Containers often have no home. Code is loaded from here, so it must be the user's alone.
    spare = Path(tempfile.gettempdir(), f"tapeline-cache-{os.getuid()}")
    spare.mkdir(mode=0o700, exist_ok=True)
    if spare.lstat().st_uid != os.getuid() or spare.lstat().st_mode & 0o022:
        raise PermissionError(f"others can write to {spare}")
    return spare / name


def _usual_folder() -> Path | None:
    if (base := Path(os.environ.get("XDG_CACHE_HOME", ""))).is_absolute():
        return base / "tapeline"
    home = os.path.expanduser("~")
    return Path(home, ".cache", "tapeline") if os.path.isabs(home) and os.path.isdir(home) else None


def read(library: Path) -> bytes | None:
    """Its code, or None if it is missing or not as it was built."""
    try:
        stored = library.read_bytes() if library.is_file() else b""
    except OSError:
        return None
    code = stored[:-_CHECKSUM_BYTES]
    return code if stored[-_CHECKSUM_BYTES:] == _checksum(library, code) else None


def _checksum(library: Path, code: bytes) -> bytes:
    # With the name, so that a whole shim for another torch does not pass either.
    return hashlib.sha256(os.fsencode(library.name) + code).digest()


def fill(library: Path, build: Callable[[Path], None]) -> bytes:
    """Its code. If need be, `build` is asked to write that to the path that it is given."""
    if code := read(library):
        return code
    # Eight ranks start at once: one builds, and the others wait for it.
    with _locked(library.with_suffix(".lock")) as is_alone:
        if code := read(library):
            return code
        for left_by_a_killed_build in library.parent.glob(f"{library.stem}.*.partial"):
            if is_alone:
                left_by_a_killed_build.unlink(missing_ok=True)
        with replacing(library) as partial:
            build(partial)
            code = partial.read_bytes()
            with partial.open("ab") as file:
                file.write(_checksum(library, code))
        return code


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A new name to write to, which then takes the place of `path`, even of a link."""
    partial = path.with_suffix(f".{os.urandom(6).hex()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[bool]:
    """The lock only saves work, so a link in its place, or a filesystem with none, is no error."""
    import fcntl

    with contextlib.ExitStack() as stack:
        is_held = False
        with contextlib.suppress(OSError):
            lock = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX)
            is_held = True
        yield is_held


def load(library: Path, code: bytes) -> str:
    """Load a private copy, and return the name by which dlopen knows it from now on."""
    import ctypes

    errors = []
    # Some systems forbid running code from memory, and others from their temporary folder.
    for copy in (
        _copy_in_memory(library.name),
        _copy_in_file(library.name, None),
        _copy_in_file(library.name, library.parent),
    ):
        try:
            with copy as path:
                Path(path).write_bytes(code)
                ctypes.CDLL(path)
                return path
        except OSError as error:
            errors.append(error)
    raise errors[0]


@contextlib.contextmanager
def _copy_in_memory(name: str) -> Iterator[str]:
    if not hasattr(os, "memfd_create"):
        raise OSError("this Python has no memfd_create")
    descriptor = os.memfd_create(name)
    try:
        # dlopen goes by name, and the number comes again: for the next shim, or for the program.
        yield f"/proc/self/fd/{'./' * next(_copies)}{descriptor}"
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _copy_in_file(name: str, folder: Path | None) -> Iterator[str]:
    with tempfile.NamedTemporaryFile(prefix=f"{name}.", dir=folder) as file:
        yield file.name
