"""Who this process is, and its file in a tape."""

import os
import sys
import threading
from collections.abc import Mapping
from typing import Any

from tapeline import _native, system
from tapeline.record import folder, notes, sources
from tapeline.record.config import Config, limit_of
from tapeline.record.invocation import invocation
from tapeline.schema.layout import RANK_VARIABLES


def open_file(tape: str, config: Config, leader: str, is_remote: bool, is_paused: bool) -> str:
    """Start recording into a new file of the tape, and return its path."""
    path = folder.new_file_in(tape)
    file, ledger = os.fsencode(path), os.fsencode(folder.ledger_of(tape))
    try:
        _native.start(
            file,
            ledger,
            os.fsencode(leader),
            config.stacks,
            *limit_of(config),
            is_remote,
            is_paused,
        )
    except OSError as error:
        raise folder.unwritable(tape, error) from None
    notes.describe_process(
        pid=os.getpid(),
        main_thread=_main_thread_id(),
        parent=os.getppid(),
        host=system.host_name(),
        name="Ray worker" if is_ray_worker() else invocation().name,
        pool=is_ray_worker(),  # Ray ends idle workers with a signal
        **launched_as(),
        cores=system.usable_cores(),
        python=sys.version.split()[0],
        torch=str(getattr(sys.modules.get("torch"), "__version__", "")) or None,
        config=config.to_dict(),
    )
    if config.source:
        sources.store_command()
    name_threads()
    return path


def _main_thread_id() -> int | None:
    main = threading.main_thread()
    if main.ident == threading.get_ident():  # `current_thread` would register a foreign thread
        return threading.get_native_id()
    # In a forked child, `native_id` can still be the parent's.
    return main.native_id if os.getpid() == _first_pid else None


def launched_as() -> dict[str, object]:
    """The rank that a launcher gave, which init_process_group may later correct."""
    # A DataLoader's workers, and other children, inherit the variables but are no ranks.
    if os.getpid() != _first_pid or _is_from_multiprocessing():
        return {}
    return rank_in(os.environ)


def rank_in(environment: Mapping[str, str]) -> dict[str, Any]:
    for variable, size_variable in RANK_VARIABLES.items():
        rank, size = (_number(environment.get(name, "")) for name in (variable, size_variable))
        # A scheduler numbers even the one task of a plain job.
        if rank is not None and (variable == "RANK" or size != 1):
            return {"rank": rank, "rank_from": variable, "world_size": size}
    return {}


def _is_from_multiprocessing() -> bool:
    is_server = invocation().command.startswith("from multiprocessing.forkserver ")
    # A fork may have come before tapeline did.
    is_child = getattr(sys.modules.get("multiprocessing.process"), "_parent_process", None)
    return is_server or bool(is_child) or "--multiprocessing-fork" in sys.orig_argv


def _number(text: str) -> int | None:
    text = text.strip()
    return int(text) if text.isdecimal() and len(text) < 10 else None


def is_ray_worker() -> bool:
    return bool(sys.argv) and sys.argv[0].endswith("/ray/_private/workers/default_worker.py")


def name_threads() -> None:
    for thread in threading.enumerate():
        if thread.native_id:
            notes.name_thread(thread.native_id, thread.name)


_first_pid = os.getpid()
