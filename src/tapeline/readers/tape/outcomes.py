"""What became of each allocation in a process's file, found a block of time at a time."""

import itertools
from dataclasses import dataclass

import numpy as np

from tapeline.events import NONE, AllocationOutcomes, Column, Columns, Int64s, Uint8s
from tapeline.events.cursor import cuts_among
from tapeline.events.nesting import EVER, at
from tapeline.readers.tape import lifetimes
from tapeline.readers.tape.device import devices_of
from tapeline.readers.tape.lifetimes import LateFrees
from tapeline.readers.tape.process import ProcessReader
from tapeline.schema.layout import ChunkKind, Role

BLOCK = 1 << 17  # allocations


@dataclass
class _Moments(Columns):
    """Allocations or frees, in order of time."""

    time_ns: Int64s
    address: Int64s
    device: Uint8s
    number: Int64s  # of an allocation, among all of the file's


class Outcomes:
    """Asked in order of time. A free may lie any distance ahead, so those that lie beyond their
    allocation's block are found first, in a pass of their own.
    """

    def __init__(self, reader: ProcessReader) -> None:
        self._reader = reader
        self._roles = np.array(reader.definitions.roles, np.int64).reshape(-1, 4)
        self._role_ns = reader.clock.ns(self._roles[:, 0])
        self._blocks_read = self._count = 0
        self._made, self._found = _Moments.of(), AllocationOutcomes.of()  # not yet asked for

    def between(self, start_ns: int, end_ns: int) -> AllocationOutcomes:
        """Row for row with the cursor's allocations."""
        if (start_ns, end_ns) == (-EVER, EVER):
            made = self._read(ChunkKind.ALLOCATIONS, -EVER, EVER)
            found = self._outcomes(made, self._local_frees(made, -EVER, EVER), EVER)
        else:
            self._read_until(end_ns)
            first, last = np.searchsorted(self._made.time_ns, [start_ns, end_ns])
            made, found = self._made.take(slice(first, last)), self._found.take(slice(first, last))
            self._made = self._made.take(slice(last, None))
            self._found = self._found.take(slice(last, None))
        sort_by(made.device, *vars(found).values())
        return found

    def _read_until(self, end_ns: int) -> None:
        late = self._reader.late_frees = self._reader.late_frees or self._late_frees()
        while late.edges[self._blocks_read] < end_ns:
            times = late.edges[self._blocks_read : self._blocks_read + 2]
            made = self._read(ChunkKind.ALLOCATIONS, *times)
            free_ns, replaced_ns = self._local_frees(made, *times), np.full(len(made), EVER)
            mine = slice(*np.searchsorted(late.number, [self._count, self._count + len(made)]))
            rows = late.number[mine] - self._count
            free_ns[rows], replaced_ns[rows] = late.free_ns[mine], late.replaced_ns[mine]
            found = self._outcomes(made, free_ns, replaced_ns)
            self._blocks_read += 1
            self._count += len(made)
            self._made = _Moments.drained([self._made, made])
            self._found = AllocationOutcomes.drained([self._found, found])

    def _read(self, kind: ChunkKind, start_ns: int, end_ns: int) -> _Moments:
        reader, parts = self._reader, []
        for lane in reader.file.lanes(kind):
            records = reader.records_between(kind, lane, start_ns, end_ns)
            is_made = kind == ChunkKind.ALLOCATIONS
            parts.append(
                _Moments.of(
                    len(records),
                    time_ns=reader.alloc_ns(records["tick"]),
                    address=records["address"].copy(),
                    device=devices_of(reader.events, records["bytes"]) if is_made else 0,
                )
            )
        found = _Moments.drained(parts)
        sort_by(found.time_ns, found.time_ns, found.address, found.device)
        return found

    def _local_frees(self, made: _Moments, start_ns: int, end_ns: int) -> Column:
        freed = self._read(ChunkKind.FREES, start_ns, end_ns)
        free = lifetimes.match(made.time_ns, made.address, freed.time_ns, freed.address)
        return at(freed.time_ns, free, NONE)

    def _late_frees(self) -> LateFrees:
        file, kind = self._reader.file, ChunkKind.ALLOCATIONS
        ranges = [file.ranges(kind, lane) for lane in file.lanes(kind)]
        _, last, counts = np.concatenate([np.zeros((0, 3), np.int64), *ranges]).T
        edges = [-EVER, *cuts_among(self._reader.alloc_ns(last), counts, BLOCK), EVER]
        alive, count, found = _Moments.of(), 0, [np.zeros((3, 0), np.int64)]
        for times in itertools.pairwise(edges if len(edges) > 2 else ()):
            made, old = self._read(kind, *times), len(alive)
            made.number, count = np.arange(len(made)) + count, count + len(made)
            made = _Moments.drained([alive, made])
            free_ns, replaced_ns = self._local_frees(made, *times), np.full(len(made), EVER)
            unfreed = np.flatnonzero(free_ns == NONE)
            replaced_ns[unfreed] = _replaced_ns(made, unfreed)
            is_alive = (free_ns == NONE) & (replaced_ns == EVER)
            ended = np.flatnonzero(~is_alive[:old])
            found.append(np.stack([made.number[ended], free_ns[ended], replaced_ns[ended]]))
            alive = made.take(is_alive)
        late = np.concatenate(found, axis=1)
        return LateFrees(edges, *late[:, np.argsort(late[0])])

    def _outcomes(
        self, made: _Moments, free_ns: Column, replaced_ns: Column | int
    ) -> AllocationOutcomes:
        reader, found = self._reader, AllocationOutcomes.of(len(made), free_ns=free_ns)
        # A resume states what is alive anew, so whatever was alive before it ends at the pause.
        for paused, resumed in reader.coverage.pauses:
            paused_ns, resumed_ns = reader.clock.ns_at(paused), reader.clock.ns_at(resumed)
            earlier = found.free_ns[: np.searchsorted(made.time_ns, resumed_ns)]
            earlier[(earlier == NONE) | (earlier >= resumed_ns)] = paused_ns

        _, address, role, module = self._roles.T
        rows = lifetimes.alive_at(made.time_ns, made.address, self._role_ns, address)
        until_ns = np.where(found.free_ns == NONE, np.subtract(replaced_ns, 1), found.free_ns)
        applies = (rows != NONE) & (self._role_ns <= at(until_ns, rows))
        applies &= (role > 0) & (role <= Role.OPTIMIZER)
        # Backwards, so that the first note that knows is the one that stays.
        for column, values in ((found.role, role), (found.module, module)):
            notes = np.flatnonzero(applies & (values != 0))[::-1]
            column[rows[notes]] = values[notes]
        return found


def _replaced_ns(made: _Moments, rows: Column) -> Column:
    """When the address of each of these rows was next given out."""
    same = np.flatnonzero(np.isin(made.address, made.address[rows]))
    same = same[np.argsort(made.address[same], kind="stable")]
    following = np.full(len(made), EVER)
    is_same = made.address[same[1:]] == made.address[same[:-1]]
    following[same[:-1][is_same]] = made.time_ns[same[1:][is_same]]
    return following[rows]


def sort_by(key: Column, *columns: Column) -> None:
    """In place, and one column at a time."""
    if (key[1:] < key[:-1]).any():
        order = np.argsort(key, kind="stable")
        for column in columns:
            column[:] = column[order]
