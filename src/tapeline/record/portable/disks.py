"""Whether a folder is surely on a local disk. Any doubt makes it remote, which is always safe."""

import contextlib
import os
import re
import sys

# As in `native/core/file.cpp`.
_LOCAL_TYPES = re.compile("ext[234]|xfs|btrfs|tmpfs|ramfs|overlay|zfs|f2fs|bcachefs")


def is_local(path: bytes, /) -> bool:
    with contextlib.suppress(OSError, KeyError, ValueError):
        folder = os.path.realpath(os.fsdecode(path))
        device = os.stat(folder).st_dev
        if sys.platform == "linux":
            return bool(_LOCAL_TYPES.fullmatch(_type_of(device)))
        if sys.platform == "darwin":
            return device == os.stat("/System/Volumes/Data").st_dev  # the start-up disk's
        if sys.platform == "win32":
            # A share on a machine that was cloned from this one has its volume's number too.
            root = os.environ["SYSTEMROOT"]
            drives = {os.path.splitdrive(one)[0].upper() for one in (folder, root)}
            return len(drives) == 1 and device == os.stat(root).st_dev
    return False


def _type_of(device: int) -> str:
    number = f"{os.major(device)}:{os.minor(device)}"
    with open("/proc/self/mountinfo", errors="replace") as mounts:
        types = (
            line.partition(" - ")[2].split()[0] for line in mounts if line.split()[2] == number
        )
        return next(types, "")
