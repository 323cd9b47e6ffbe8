"""Reads what a ring has kept of the steps that it dropped. `native/core/format.h` says how."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from tapeline.events import Column
from tapeline.events.history import DroppedSteps
from tapeline.readers.tape.chunks import RESTATED_LANE, ROWS_LANE, SLOW_STEP_LANE, Chunk
from tapeline.readers.tape.columns import ToNs
from tapeline.readers.tape.file import Note, TapeFile
from tapeline.readers.tape.labels import LabelNotes
from tapeline.schema.layout import ChunkKind, NoteKind
from tapeline.schema.steps import Sign

_HAS_COMPILED = 1
_MOST_STEPS = 2**31


class SlowStep(NamedTuple):
    """In ticks."""

    start: int
    end: int
    loop: int
    number: int
    flags: int
    sections: list[Chunk]  # none if it found no room

    @property
    def is_warm_up(self) -> bool:
        return not self.number or bool(self.flags & _HAS_COMPILED)


class HistoryIndex:
    """Says where the rows and the slow steps are, as of the ring's horizon."""

    def __init__(self, file: TapeFile, index: list[Chunk], notes: list[Note]) -> None:
        self._file, self._index, self._notes = file, index, notes
        sign, first_block, next_block = notes[-1].numbers
        self.sign, self._blocks = Sign(sign), range(first_block, next_block)
        bundles = file.bundles(SLOW_STEP_LANE)
        self.slowest = sorted(
            SlowStep(start, end, loop, number, flags, bundles.get(bundle, []))
            for bundle, loop, number, start, end, flags in self._numbers(NoteKind.SLOW_STEP, 6)
            if file.start.tick <= start < min(end, file.horizon)
        )

    @classmethod
    def of(cls, file: TapeFile) -> Self | None:
        """None if the file has dropped no step, or has no whole index."""
        index = file.bundles(RESTATED_LANE).get(file.horizon, [])
        notes = [one for one in file.notes_of(index) if isinstance(one, Note)]
        try:
            return cls(file, index, notes) if notes and notes[-1].kind == NoteKind.HISTORY else None
        except ValueError:
            file.lost_bytes += 1
            return None

    def _numbers(self, kind: NoteKind, count: int) -> list[tuple[int, ...]]:
        return [one.numbers for one in self._notes if (one.kind, len(one.numbers)) == (kind, count)]

    @property
    def kept(self) -> list[SlowStep]:
        return [step for step in self.slowest if step.sections]

    def notes(self) -> Iterator[Note | LabelNotes]:
        """The anchors of the clock over the whole run, and what the slow steps refer to."""
        yield from (note for note in self._notes if note.kind == NoteKind.ANCHOR)
        yield from self._file.notes_of([one for step in self.kept for one in step.sections])

    def forget_before(self, tick: int) -> None:
        self.slowest = [step for step in self.slowest if step.start >= tick]

    def device_work(self) -> Column:
        sections = [one for step in self.kept for one in step.sections]
        return self._file.read(
            ChunkKind.WORK, [one for one in sections if one.kind == ChunkKind.WORK]
        )

    def steps(self, since: int, ns: ToNs) -> DroppedSteps:
        """Those that began at the tick `since` or later."""
        blocks = self._file.bundles(ROWS_LANE)
        sections = [one for key in sorted(blocks) if key in self._blocks for one in blocks[key]]
        ranges, rows = (
            self._file.read(kind, [one for one in sections + self._index if one.kind == kind])
            for kind in (ChunkKind.STEP_RANGES, ChunkKind.STEPS)
        )
        both = {name: np.append(ranges[name], rows[name]) for name in rows.dtype.names or ()}
        count = np.append(ranges["count"].clip(1, _MOST_STEPS), np.ones(len(rows), np.int64))
        start, end = both["start"], both["end"]
        steps = DroppedSteps.of(
            len(start),
            loop=both["loop"],
            number=both["number"] % _MOST_STEPS,
            step_count=count,
            start_ns=ns(start),
            end_ns=ns(end),
            has_compiled=both["flags"] & _HAS_COMPILED,
            is_slowest=np.isin(start, [step.start for step in self.slowest]) & (count == 1),
            is_kept=np.isin(start, [step.start for step in self.kept]) & (count == 1),
        )
        order = np.argsort(steps.loop, kind="stable")
        is_sound = (start >= since) & (start < np.minimum(end, self._file.horizon))
        return steps.take(order[is_sound[order]])

    def edges(self, since: int) -> Column:
        """A row for each: its loop, its number, its tick and its lane."""
        edges = np.array(self._numbers(NoteKind.STEP_EDGE, 4), np.int64).reshape(-1, 4)
        return edges[
            (edges[:, 2] >= since) & (edges[:, :2] < _MOST_STEPS).all(1) & (edges >= 0).all(1)
        ]
