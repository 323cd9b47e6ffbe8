"""The settings under which a process ran, from its facts."""

from collections.abc import Iterator
from typing import Annotated, TypeVar

import msgspec
import numpy as np

from tapeline.events import Column, Events, Loader, ThreadCount
from tapeline.events.kinds import Kind
from tapeline.readers.tape.clock import Clock
from tapeline.readers.tape.file import TapeFile
from tapeline.readers.tape.notes import Definitions
from tapeline.readers.tape.spans import spans_from
from tapeline.schema.layout import LOADER_FACT, THREADS_FACT, ChunkKind

_MOST_FACTS = 1024  # of one kind; far more than a recorder writes
_MOST_CHUNKS_READ = 16  # of one lane, so that opening a long tape stays quick
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_Positive = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]


class _Placed(msgspec.Struct, kw_only=True):
    file: str | None = None
    line: _Positive | None = None

    def place(self, definitions: Definitions) -> tuple[str, int] | tuple[None, None]:
        if self.file is None or self.line is None:
            return None, None
        return definitions.name_of_file(self.file), self.line


class _LoaderFact(_Placed):
    num_workers: _Count
    pin_memory: bool
    persistent_workers: bool


class _ThreadsFact(_Placed):
    threads: _Positive | None
    on_main: bool
    since_ns: Annotated[int, msgspec.Meta(ge=0, lt=2**62)]


_Fact = TypeVar("_Fact", bound=_Placed)


def loaders_of(definitions: Definitions) -> tuple[Loader, ...]:
    found = (
        Loader(one.num_workers, one.pin_memory, one.persistent_workers, *one.place(definitions))
        for one in _facts(definitions, LOADER_FACT, _LoaderFact)
    )
    return tuple(dict.fromkeys(found))


def thread_count_of(
    events: Events, file: TapeFile, definitions: Definitions, clock: Clock
) -> ThreadCount | None:
    """The one under which the recorded operators spent most time. With none, the last."""
    facts = sorted(_facts(definitions, THREADS_FACT, _ThreadsFact), key=lambda one: one.since_ns)
    counts = [
        ThreadCount(one.threads, *one.place(definitions)) if one.threads else None for one in facts
    ]
    worked = dict.fromkeys(reversed(counts), 0.0)
    if len(worked) > 1:
        shift_ns = float(clock.offset_ns - file.start.monotonic_ns)
        since = np.array([one.since_ns + shift_ns for one in facts])
        for is_main, start_ns, self_ns in _operators(events, file, definitions, clock):
            # Once the main thread has worked, only it can change its count.
            rows = np.flatnonzero([one.on_main or not is_main for one in facts])
            spent = np.bincount(since[rows].searchsorted(start_ns, "right"), self_ns)
            for row, ns in zip(rows, spent[1:], strict=False):
                worked[counts[row]] += ns
    return max(worked, key=worked.__getitem__, default=None)


def _facts(definitions: Definitions, prefix: str, form: type[_Fact]) -> list[_Fact]:
    found = []
    for name, value in definitions.process.items():
        if name.startswith(prefix):
            try:
                found.append(msgspec.convert(value, form))
            except (msgspec.ValidationError, UnicodeError):
                definitions.damaged += 1
    definitions.damaged += len(found[_MOST_FACTS:])
    return found[:_MOST_FACTS]


def _operators(
    events: Events, file: TapeFile, definitions: Definitions, clock: Clock
) -> Iterator[tuple[bool, Column, Column]]:
    """For each lane: whether it is the main thread's, and its operators' starts and own times.

    Of a long lane, evenly spaced chunks stand for all.
    """
    main = definitions.process.get("main_thread")
    for lane in file.lanes(ChunkKind.SPANS):
        chunks = range(len(file.ranges(ChunkKind.SPANS, lane)))
        stride = len(chunks) // (_MOST_CHUNKS_READ + 1) + 1
        records = file.records(ChunkKind.SPANS, lane, list(chunks[stride // 2 :: stride]))
        spans, _ = spans_from(records, None, definitions, clock)
        spans = spans.take(events.labels.are(Kind.OPERATOR)[spans.label])
        is_main = any(tid == main for _, tid in definitions.tenures.get(lane, ()))
        yield is_main, spans.start_ns, spans.self_ns * float(stride)
