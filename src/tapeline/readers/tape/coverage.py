"""The stretches of a process's life that its file covers, in ticks."""

import itertools
from collections.abc import Sequence

import numpy as np

from tapeline.events import Column
from tapeline.readers.tape.file import TapeFile
from tapeline.schema.layout import FileState


class Coverage:
    """When the process was recorded, and when it was paused or its events were dropped."""

    def __init__(
        self,
        file: TapeFile,
        switches: list[tuple[int, bool]],
        last_tick: int,
        slow_steps: Sequence[tuple[int, int]] = (),
    ) -> None:
        """`slow_steps` are what a ring has kept from before its horizon, in order."""
        born = file.start.tick
        edges = [born]
        for tick, is_resume in sorted(switches):
            if is_resume == (len(edges) % 2 == 0):
                edges.append(max(tick, born))
        last_tick = max(last_tick, edges[-1])
        ends_recording = len(edges) % 2 == 1 and file.state not in (
            FileState.FULL,
            FileState.FAILED,
        )
        edges += [last_tick] * (len(edges) % 2)
        self._starts, self._ends = np.array(edges[::2]), np.array(edges[1::2])

        kept = [
            (max(start, file.kept_from), end)
            for start, end in zip(edges[::2], edges[1::2], strict=True)
            if end > max(start, file.kept_from) or not switches
        ]
        self.is_empty = not kept
        kept = kept or [(file.horizon, file.horizon) if slow_steps else (born, born)]
        self.horizon, self.last_tick = kept[0][0], kept[-1][1]
        self.pauses = [(before[1], after[0]) for before, after in itertools.pairwise(kept)]
        before = [(born, born), *slow_steps, kept[0]]
        self.first_tick = before[1][0]
        self.gaps = [
            *((one[1], later[0]) for one, later in itertools.pairwise(before) if later[0] > one[1]),
            *self.pauses,
            *([] if ends_recording else [(self.last_tick, last_tick)]),
        ]

    def end_of(self, ticks: Column) -> Column:
        """When the recording that ran at each tick was paused, or ended."""
        return self._ends.take(np.searchsorted(self._starts, ticks, "right") - 1, mode="clip")
