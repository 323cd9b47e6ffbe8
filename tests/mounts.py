"""Real filesystems for a test, each mounted in the current folder while a block lasts."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path


class CannotMountError(Exception):
    """This takes root, and FUSE takes libfuse too."""


@contextlib.contextmanager
def _mounted(kind, options):
    Path(kind).mkdir()
    done = subprocess.run(["mount", "-t", kind, "-o", options, "none", kind], capture_output=True)
    if done.returncode:
        raise CannotMountError(done.stderr.decode())
    try:
        yield Path(kind)
    finally:
        subprocess.run(["umount", "--lazy", kind], check=True)


def small_disk(size):
    return _mounted("tmpfs", f"size={size}")


def overlay():
    layers = {"lowerdir": "lower", "upperdir": "upper", "workdir": "work"}
    for folder in layers.values():
        Path(folder).mkdir()
    return _mounted("overlay", ",".join(map("=".join, layers.items())))


@contextlib.contextmanager
def remote(*options, folder="served"):
    """The mount and its server."""
    mount = Path("remote")
    for made in (mount, Path(folder)):
        made.mkdir(exist_ok=True)
    program = Path(__file__).with_name("remote_filesystem.py")
    with subprocess.Popen([sys.executable, program, folder, mount, *options]) as server:
        while not os.path.ismount(mount):
            if server.poll() is not None:
                raise CannotMountError("the FUSE server ended")
            time.sleep(0.02)
        try:
            yield mount, server
        finally:
            server.send_signal(signal.SIGCONT)
            server.terminate()
