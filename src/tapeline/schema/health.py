"""Every code of the `health` table. `docs/health.md` says what each means."""

from enum import StrEnum, auto


class HealthCode(StrEnum):
    """Tapes store the value, which is the name in lower case, so none may be renamed."""

    # The run
    LIVE = auto()
    DIED = auto()
    PAUSED = auto()
    NOT_PAUSED = auto()
    STEPS_NOT_REACHED = auto()
    EVERY = auto()
    CLOCK_JUMPED = auto()
    OWN_RECORDING = auto()
    NOT_RECORDED = auto()
    WORKERS_NOT_RECORDED = auto()
    SUBINTERPRETER = auto()

    # The disk
    RING = auto()
    PROCESSES_DROPPED = auto()
    RING_TOO_SMALL = auto()
    SLOW_STEPS_DROPPED = auto()
    SIZE_LIMIT = auto()
    DISK_NEARLY_FULL = auto()
    DISK_FULL = auto()
    WRITE_FAILED = auto()
    STALLED = auto()

    # The recorder
    NO_OPERATORS = auto()
    NO_SAMPLER = auto()
    UNKNOWN_PYTHON = auto()
    HOOK_TAKEN = auto()
    TORN_SAMPLE = auto()
    STACK_CUT = auto()
    TEXT_CUT = auto()
    TOO_MANY_OPEN_SPANS = auto()
    UNMATCHED_POP = auto()
    ARGS_DROPPED = auto()
    BAD_COUNTER = auto()
    SETTINGS_DROPPED = auto()
    INTERNAL_ERROR = auto()

    # Source
    SOURCE_CHANGED = auto()
    SOURCE_UNCHECKED = auto()
    SOURCE_UNREADABLE = auto()

    # Devices
    EVENTS_FALLBACK = auto()
    NO_DEVICE_TIME = auto()
    NO_DEVICE_MEMORY = auto()
    DEVICE_RECORDS_DROPPED = auto()
    DEVICE_WORK_UNFINISHED = auto()
    DEVICE_CLOCK = auto()
    NO_LAUNCH = auto()
    NO_RANGES = auto()

    # Ranks
    MISSING_RANKS = auto()
    COLLECTIVE_UNFINISHED = auto()
    REPEATED_RANKS = auto()
    COLLECTIVES_INFERRED = auto()
    COLLECTIVES_UNTIMED = auto()

    # Any file
    CUT_SHORT = auto()
    DAMAGED = auto()
    NOT_READ = auto()
    MEMORY_UNREAD = auto()
    NOT_A_TRACE = auto()

    # Imported files
    NOT_AN_EVENT = auto()
    REPAIRED = auto()
    NO_TIMESTAMP = auto()
    NO_DURATION = auto()
    UNSUPPORTED_EVENT = auto()
    UNMATCHED_BEGIN = auto()
    UNMATCHED_END = auto()
    UNMATCHED_FLOW = auto()
    MISMATCHED_END = auto()
    OVERLAPPING_SPANS = auto()
    GUESSED_NESTING = auto()
    GUESSED_FREE = auto()
    UNSEEN_FREE = auto()
    TRAILER_SKIPPED = auto()
