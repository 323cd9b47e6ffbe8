"""Copies a ring while its writer reuses chunks, so that the copy is whole."""

from collections import defaultdict
from collections.abc import Callable
from typing import BinaryIO

from tapeline.readers.tape.chunks import LATEST_CHUNKS, PAGE, RESTATED_LANE, Chunk, chunks_in
from tapeline.schema.layout import CHUNK_HEADER, ChunkKind

_MOST_ROUNDS = 10_000
_NEEDED_WHOLE = (ChunkKind.NOTES, ChunkKind.OPEN_SPANS, ChunkKind.SAMPLES, ChunkKind.AWAITS)


def horizon_in(header: bytes) -> int:
    return int.from_bytes(header[240:248], "little", signed=True)


def copy_of_ring(
    file: BinaryIO, first_chunk: int, only_latest: bool
) -> tuple[bytes, dict[Chunk, bytes]] | None:
    """The header, and each chunk with its records. None if the ring never stood still.

    Until the horizon moves, only chunks that hold nothing of value are reused. Each round copies
    just what has changed, so soon one is over before the horizon moves again.
    """
    ring = _Ring(file, first_chunk, only_latest)
    for _ in range(_MOST_ROUNDS):
        if copy := ring.copy():
            return copy
    return None


def _is_rewritten(chunk: Chunk) -> bool:
    """By the ring itself, which numbers such chunks apart from the others."""
    return chunk.lane == RESTATED_LANE or chunk.kind == ChunkKind.BUNDLE


def _latest(chunks: list[Chunk]) -> list[Chunk]:
    lanes: dict[tuple[int, int], list[Chunk]] = defaultdict(list)
    for chunk in sorted(chunks):
        lanes[chunk.kind, chunk.lane].append(chunk)
    return [
        chunk
        for (kind, _), lane in lanes.items()
        if kind != ChunkKind.BUNDLE
        for chunk in (lane if kind in _NEEDED_WHOLE else lane[LATEST_CHUNKS])
    ]


class _Ring:
    def __init__(self, file: BinaryIO, first_chunk: int, only_latest: bool) -> None:
        self._file, self._first_chunk, self._only_latest = file, first_chunk, only_latest
        self._records: dict[Chunk, bytes] = {}

    def copy(self) -> tuple[bytes, dict[Chunk, bytes]] | None:
        header = self._read(0, PAGE)
        # In this order, so that a span is found open or finished, and its label defined.
        chunks = self._fetch(lambda chunk: chunk.kind == ChunkKind.OPEN_SPANS, is_new=True)
        # The chunk before a later one may be found when it is not yet full, or not found at all.
        newest = max((one.sequence for one in self._look() if not _is_rewritten(one)), default=0)
        chunks += self._fetch(
            lambda chunk: (
                chunk.kind not in (ChunkKind.OPEN_SPANS, ChunkKind.NOTES)
                and (chunk.sequence <= newest or _is_rewritten(chunk))
            )
        )
        chunks += self._fetch(lambda chunk: chunk.kind == ChunkKind.NOTES)
        self._records = {chunk: self._records[chunk] for chunk in chunks}
        if horizon_in(self._read(0, PAGE)) != horizon_in(header):
            return None
        return header, self._records

    def _look(self) -> list[Chunk]:
        return [chunk for chunk in chunks_in(self._file, self._first_chunk) if chunk]

    def _fetch(self, is_chosen: Callable[[Chunk], bool], is_new: bool = False) -> list[Chunk]:
        chunks = [one for one in self._look() if one.kind != ChunkKind.UNUSED and is_chosen(one)]
        chunks = _latest(chunks) if self._only_latest else chunks
        for chunk in chunks:
            if is_new or chunk not in self._records:
                self._records[chunk] = self._read(chunk.offset + CHUNK_HEADER.size, chunk.used)
        return chunks

    def _read(self, offset: int, count: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(count)
