"""A lock that a mapping holds: programs close descriptors that they do not know."""

import functools
import mmap
import os
from collections.abc import Callable

from tapeline import system


def hold(path: str) -> Callable[[], object] | None:
    """Make a locked file, and return what unlocks it. Where no lock lasts, there is no file."""
    trial = f"{path}.trial"
    try:
        import ctypes

        # Python's own mmap keeps a descriptor.
        libc = ctypes.CDLL(None)
        libc.mmap.restype = ctypes.c_ssize_t
        length, offset = ctypes.c_size_t(1), ctypes.c_long(0)
        with open(trial, "x+b") as file:
            if not system.try_lock(file, shared=False):
                return None
            at = libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), offset)
        if at == -1:
            return None
    except (ImportError, OSError, TypeError, AttributeError):
        return None
    unlock = functools.partial(libc.munmap, ctypes.c_void_p(at), length)
    # On overlayfs it has gone with the descriptor.
    if not is_held(trial):
        unlock()
        return None
    os.rename(trial, path)
    return unlock


def is_held(path: str) -> bool | None:
    """None if there is no such lock."""
    try:
        with open(path, "rb") as file:
            return system.try_lock(file, shared=True) is not True
    except FileNotFoundError:
        return None
