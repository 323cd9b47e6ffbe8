"""Who this process is, and its file in a tape."""

import itertools
import os
import sys
import threading

from tapeline import _native
from tapeline.layout import PROCESS_SUFFIX, RANK_VARIABLES
from tapeline.record import folder, notes, sources
from tapeline.record.config import Config, most_bytes


def open_file(tape: str, config: Config, leader: str, is_paused: bool) -> str:
    """Start recording into a new file of the tape, and return its path."""
    host = os.uname().nodename
    stem = os.path.join(tape, _file_stem(host))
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
    notes.describe_process(
        pid=os.getpid(),
        parent=os.getppid(),
        host=host,
        name="Ray worker" if is_ray_worker() else program_name(),
        pool=is_ray_worker(),  # Ray ends idle workers with a signal
        **launched_as(),
        cores=len(os.sched_getaffinity(0)),
        python=sys.version.split()[0],
        torch=str(getattr(sys.modules.get("torch"), "__version__", "")) or None,
        config=config.to_dict(),
    )
    if config.source:
        sources.store_command()
    name_threads()
    return path


def _file_stem(host: str) -> str:
    # Containers share host names and pids, and their folders may be copied into one.
    return f"{host.replace(os.sep, '_')}-{os.getpid()}-{os.urandom(2).hex()}"


def launched_as() -> dict[str, object]:
    """The rank that a launcher gave, which init_process_group may later correct."""
    # A DataLoader's workers, and other children, inherit the variables but are no ranks.
    if os.getpid() != _first_pid or "--multiprocessing-fork" in sys.orig_argv:
        return {}
    for variable, size_variable in RANK_VARIABLES.items():
        rank, size = _number_in(variable), _number_in(size_variable)
        # A scheduler numbers even the one task of a plain job.
        if rank is not None and (variable == "RANK" or size != 1):
            return {"rank": rank, "rank_from": variable, "world_size": size}
    return {}


def _number_in(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() and len(text) < 10 else None


def is_ray_worker() -> bool:
    return bool(sys.argv) and sys.argv[0].endswith("/ray/_private/workers/default_worker.py")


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


_first_pid = os.getpid()
