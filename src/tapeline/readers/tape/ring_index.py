"""Finds what is new in a ring that turns, without going through all of its chunks."""

from collections.abc import Iterator
from typing import BinaryIO

from tapeline.readers.tape.chunks import Chunk, chunks_in
from tapeline.schema.layout import ChunkKind


class RingIndex:
    """A full chunk whose records reach past the horizon is settled: it cannot have been reused."""

    def __init__(self, first_chunk: int) -> None:
        self.settled: dict[tuple[int, int], Chunk] = {}  # by offset and sequence
        self._first_chunk, self._horizon = first_chunk, 0
        self._between: list[tuple[int, int]] = []

    def unsettled(self, file: BinaryIO, horizon: int) -> Iterator[Chunk]:
        """Each chunk comes at least once before it is left out."""
        if horizon != self._horizon:
            self._horizon = horizon
            self.settled = {
                key: one for key, one in self.settled.items() if one.last_tick >= horizon
            }
            self._between = list(self._gaps())
        for start, end in self._between:
            for chunk in filter(None, chunks_in(file, start)):
                if chunk.offset >= end:
                    break
                if chunk.last_tick >= horizon and chunk.kind != ChunkKind.UNUSED:
                    self.settled[chunk.offset, chunk.sequence] = chunk
                yield chunk

    def _gaps(self) -> Iterator[tuple[int, int]]:
        start = self._first_chunk
        for key in sorted(self.settled):
            chunk = self.settled[key]
            if chunk.offset > start:
                yield start, chunk.offset
            start = chunk.offset + chunk.length
        yield start, 2**63
