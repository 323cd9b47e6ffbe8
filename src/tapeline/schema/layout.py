"""The names and numbers that the recorder and the reader share. See `native/core/format.h`."""

import struct
from enum import IntEnum, IntFlag

FORMAT_VERSION = 2
ATTACH_VERSION = 1  # of what `tapeline attach` and the job's own tapeline say to each other
FILE_MAGIC = b"TAPELINE"
CHUNK_MAGIC = b"CHNK"
FILE_HEADER = struct.Struct("<8sIIIi10q16Q3q32q")
FILE_HEADER_END = struct.Struct("<5Qq2Qq")  # follows it, and may be all zero
CHUNK_HEADER = struct.Struct("<4sIIIIIqQ24x")
CHUNK_RANGE = struct.Struct("<40xqq")  # the same header, for its first and last tick
NOTE_HEADER = struct.Struct("<IHBB")

# For the ticks that a span's children cover, where its slot does not keep that up to date.
UNKNOWN_COVER = (1 << 56) - 1

PROCESS_SUFFIX = ".tapeline"
# Left by a Python that could not load the recorder. Holds the reason, as text.
SKIPPED_SUFFIX = ".tapeline-skipped"
# Beside a process's file: torch's own JSON, in which tapeline's spans are named by label id.
KINETO_SUFFIX = ".tapeline-kineto"
# Says whether to record: one file for `tapeline pause`, and one for the option `steps`.
SWITCH_SUFFIX = ".tapeline-switch"
# While a job runs: what its processes on one host have taken of the disk.
LEDGER_SUFFIX = ".tapeline-job"
FORWARDED_SPAN = "tapeline label "

# The default bound of a job on one host. See `native/core/budget.h`.
MOST_JOB_BYTES = 4_000_000_000
SHARE_OF_FREE = 10

# Names of tapeline's own spans around a DataLoader's batches.
FETCH_SPAN = "DataLoader fetch"
RECEIVE_SPAN = "DataLoader receive"
# And around the start and the end of an epoch's workers.
WORKERS_START_SPAN = "DataLoader start"
WORKERS_END_SPAN = "DataLoader shutdown"
# Around each call of a model, and each backward pass, where operators are not recorded.
FORWARD_SPAN = "forward pass"
BACKWARD_SPAN = "backward pass"
# The mark with which a stand-in for torch's profiler says that it is ready.
PROFILE_START_MARK = "profiler start"
# How the names begin that prompts and notebooks give to what is typed into them.
CELL_FILES = ("<ipython-input-", "<python-input-", "<stdin", "<cell")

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
# Each followed by a number: a DataLoader's settings, and a count of torch's threads.
LOADER_FACT = "loader "
THREADS_FACT = "threads "


class FileState(IntEnum):
    RECORDING = 0
    EXITED = 1
    STOPPED = 2
    FAILED = 3
    FULL = 4


class FileFlag(IntFlag):
    IS_LOCKED = 1
    IS_COPIED = 2


class Loss(IntEnum):
    """What a file's header counts."""

    TEXT_CUT = 0
    TOO_MANY_OPEN_SPANS = 1
    STACK_CUT = 2
    TORN_SAMPLE = 3
    INTERNAL_ERROR = 4
    NO_ROOM_IN_RING = 5
    DISK_NEARLY_FULL = 6
    STALL = 7
    CLOCK_JUMP = 8


class Limit(IntEnum):
    """What bounds a file. See `native/core/budget.h`."""

    JOB_BOUND = 0
    RING = 1
    MAX_SIZE = 2
    UNLIMITED = 3


class RecorderTask(IntEnum):
    """What the recorder times of its own. A file's header has the ticks and the count of each."""

    BEGIN_OPERATOR = 0
    END_OPERATOR = 1
    ALLOCATE = 2
    FREE = 3
    BEGIN_SPAN = 4
    END_SPAN = 5
    BEGIN_CALL = 6
    END_CALL = 7
    ADD_CHUNK = 8


class ChunkKind(IntEnum):
    UNUSED = 0
    NOTES = 1
    OPEN_SPANS = 2
    SPANS = 3
    POINTS = 4
    SAMPLES = 5
    LINE_COUNTS = 6
    ALLOCATIONS = 7
    FREES = 8
    CORE_USE = 9
    AWAITS = 10
    BUNDLE = 11
    STEPS = 12
    STEP_RANGES = 13
    CROSSING_SPANS = 14
    WORK = 16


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
    HISTORY = 14
    SLOW_STEP = 15
    STEP_EDGE = 16
    STREAM = 32


class LabelKind(IntEnum):
    OPERATOR = 0
    BACKWARD = 1
    USER = 2
    PYTHON = 3
    GARBAGE_COLLECTION = 4
    COMPILE = 5
    SCRIPT = 6
    OTHER = 7
    MARK = 8
    COUNTER = 9
    STEP = 10
    RESIDENT = 11
    BUSY_THREADS = 12
    STEP_COUNT = 13
    UNIT = 14
    TURN = 15
    LIBRARY = 16
    BATCH = 17
    RUNTIME = 32
    KERNEL = 33
    MEMCPY = 34
    MEMSET = 35
    BETWEEN_EVENTS = 36


class SampleReason(IntEnum):
    """Why a sampled thread was where it was."""

    UNKNOWN = 0
    PYTHON = 1
    LIBRARY = 2
    AUTOGRAD = 3
    OPERATOR = 4
    DISK = 5
    NETWORK = 6
    LOCK = 7
    GIL = 8
    SLEEP = 9
    STARVED = 10
    PIPE = 11
    CHILD = 12


class AwaitState(IntEnum):
    """Of a coroutine or generator that has a span open."""

    UNKNOWN = 0
    AWAITING = 1
    RUNNING = 2
    YIELDED = 3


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


def is_beside_process_file(name: str) -> bool:
    """Whether a file of a tape stands for no process of its own."""
    return name.lower().endswith((KINETO_SUFFIX, SWITCH_SUFFIX, LEDGER_SUFFIX))


def is_tape_file(name: str) -> bool:
    return name.lower().endswith(
        (PROCESS_SUFFIX, SKIPPED_SUFFIX, KINETO_SUFFIX, SWITCH_SUFFIX, LEDGER_SUFFIX)
    ) and not name.startswith("._")
