"""The names and numbers that the recorder and the reader share. See `native/core/format.h`."""

import os
from enum import IntEnum

PROCESS_SUFFIX = ".tapeline"
# Left by a Python that could not load the recorder. Holds the reason, as text.
SKIPPED_SUFFIX = ".tapeline-skipped"
# Beside a process's file: torch's own JSON, in which tapeline's spans are named by label id.
KINETO_SUFFIX = ".tapeline-kineto"
# Says whether to record: one file for `tapeline pause`, and one for the option `steps`.
SWITCH_SUFFIX = ".tapeline-switch"
FORWARDED_SPAN = "tapeline label "

# Names of tapeline's own spans around a DataLoader's batches.
FETCH_SPAN = "DataLoader fetch"
RECEIVE_SPAN = "DataLoader receive"

# Where launchers put a process's rank and the job's size, surest first.
RANK_VARIABLES = {
    "RANK": "WORLD_SIZE",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_RANK": "MV2_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "SLURM_PROCID": "SLURM_NTASKS",
}
# Followed by a process group's name, the fact that lists its members.
GROUP_FACT = "group "


class NoteKind(IntEnum):
    PROCESS = 1
    THREAD = 2
    THREAD_NAME = 3
    ANCHOR = 4
    HEALTH = 5
    LABEL = 6
    CODE = 7
    MODULE = 8
    FRAME = 9
    SOURCE = 10
    ROLE = 11
    PAUSE = 12
    RESUME = 13
    STREAM = 32


class Origin(IntEnum):
    """Whose code a file is. RUNTIME is Python's standard library and torch."""

    USER = 0
    LIBRARY = 1
    RUNTIME = 2
    TAPELINE = 3


class Role(IntEnum):
    """What an allocation is for. The recorder knows the first four; the reader infers the rest."""

    OTHER = 0
    PARAMETER = 1
    GRADIENT = 2
    OPTIMIZER = 3
    ACTIVATION = 4
    TEMPORARY = 5


def is_tape_file(name: str) -> bool:
    return name.lower().endswith(
        (PROCESS_SUFFIX, SKIPPED_SUFFIX, KINETO_SUFFIX, SWITCH_SUFFIX)
    ) and not name.startswith("._")


def has_live_writer(path: "str | os.PathLike[str]") -> bool:
    """Whether the process that writes this file still runs. It holds a lock for that long."""
    import fcntl

    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False
