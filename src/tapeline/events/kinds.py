"""The kinds of event, and of link between spans. The values are those of the public tables."""

from enum import StrEnum


class Kind(StrEnum):
    """What a span or a point is."""

    OPERATOR = "op"
    USER = "user"  # a named range
    PYTHON = "python"  # a traced call
    GARBAGE_COLLECTION = "gc"
    COMPILE = "compile"
    RUNTIME = "runtime"  # a call into a device's runtime or driver
    KERNEL = "kernel"
    MEMCPY = "memcpy"
    MEMSET = "memset"
    OTHER = "other"

    MARK = "mark"
    COUNTER = "counter"
    STEP = "step"  # the end of one
    RESIDENT = "resident"
    BUSY_THREADS = "busy"
    STEP_COUNT = "count"  # how many steps the program had finished, recorded or not
    BATCH = "batch"  # what an outermost module is being called with


SPAN_KINDS = tuple(Kind)[: tuple(Kind).index(Kind.MARK)]
DEVICE_WORK = (Kind.KERNEL, Kind.MEMCPY, Kind.MEMSET)
HOST_WORK = (Kind.OPERATOR, Kind.COMPILE, Kind.GARBAGE_COLLECTION)  # measured, and not sampled


class FlowKind(StrEnum):
    """Why one span leads to another."""

    LAUNCH = "launch"
    BACKWARD = "backward"
    BATCH = "batch"
    OTHER = "other"


FLOW_KINDS = tuple(FlowKind)
