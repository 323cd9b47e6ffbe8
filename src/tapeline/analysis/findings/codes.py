"""Every code of the `findings` table. `docs/method.md` says when each is given."""

from enum import StrEnum, auto


class FindingCode(StrEnum):
    DATA_WAIT = auto()
    PYTHON_BOUND = auto()
    HOT_MODULE = auto()
    TINY_OPS = auto()
    GC_PAUSE = auto()
    RECOMPILE = auto()
    SLOW_STEP = auto()
    CHECKPOINT = auto()
    STARVED = auto()
    DISK_WAIT = auto()
    LIBRARY_BOUND = auto()
    UNBATCHED = auto()
    NEEDLESS_GRAD = auto()
    SLOW_OPTIMIZER = auto()
    SLOW_PATH = auto()
    RECOMPUTATION = auto()
    OVERSUBSCRIBED = auto()
    DEVICE_IDLE = auto()
    LAUNCH_BOUND = auto()
    HOST_SYNC = auto()
    PAGEABLE_COPY = auto()
    STRAGGLER = auto()
    MEMORY_PEAK = auto()
    MEMORY_GROWTH = auto()
