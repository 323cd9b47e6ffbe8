"""Who this process is, and its file in a tape."""

import itertools
import os
import sys
import threading

from tapeline import _native
from tapeline.layout import PROCESS_SUFFIX
from tapeline.record import folder, notes, sources
from tapeline.record.config import Config, most_bytes


def open_file(tape: str, config: Config, leader: str, is_paused: bool) -> str:
    """Start recording into a new file of the tape, and return its path."""
    host = os.uname().nodename
    stem = os.path.join(tape, f"{host.replace(os.sep, '_')}-{os.getpid()}")
    # A pid comes again after an exec, on a second run, and in another container.
    for number in itertools.count(1):
        path = (stem if number == 1 else f"{stem}-{number}") + PROCESS_SUFFIX
        try:
            limit = most_bytes(config), config.ring is not None
            _native.start(os.fsencode(path), os.fsencode(leader), config.stacks, *limit, is_paused)
            break
        except FileExistsError:
            continue
        except OSError as error:
            raise folder.unwritable(tape, error) from None
    rank = os.environ.get("RANK") or os.environ.get("OMPI_COMM_WORLD_RANK") or ""
    notes.describe_process(
        pid=os.getpid(),
        parent=os.getppid(),
        host=host,
        name=program_name(),
        rank=int(rank) if rank.isdecimal() else None,
        cores=len(os.sched_getaffinity(0)),
        python=sys.version.split()[0],
        torch=str(getattr(sys.modules.get("torch"), "__version__", "")) or None,
        config=config.to_dict(),
    )
    if config.source:
        sources.store_command()
    name_threads()
    return path


def name_threads() -> None:
    for thread in threading.enumerate():
        if thread.native_id:
            notes.name_thread(thread.native_id, thread.name)


def program_name() -> str:
    """The script or module alone: arguments can hold secrets."""
    first = sys.argv[0] if sys.argv else ""
    if first == "-m" or first.endswith("__main__.py"):
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") if sys.orig_argv else "python"
    return "python" if first in ("", "-", "-c") else os.path.basename(first)
