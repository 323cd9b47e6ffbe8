"""Walks the chain of chunks in a process's file."""

import os
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from tapeline.schema.layout import CHUNK_HEADER, CHUNK_MAGIC, CHUNK_RANGE, FILE_HEADER

PAGE = 4096
LATEST_CHUNKS = slice(-2, None)  # of a lane; the very last may be empty
RESTATED_LANE, ROWS_LANE, SLOW_STEP_LANE = 2**32 - 2, 2**32 - 3, 2**32 - 4


class Chunk(NamedTuple):
    sequence: int
    offset: int
    kind: int
    lane: int
    used: int  # bytes of records, as far as the file has them
    latest: int
    first_tick: int
    last_tick: int  # 0 where the chunk does not state its range of time
    length: int  # in the file, with its header


def chunks_in(file: BinaryIO, first_chunk: int) -> Iterator[Chunk | None]:
    """None stands for a damaged page."""
    size, offset = file.seek(0, os.SEEK_END), max(first_chunk, FILE_HEADER.size)
    while offset + CHUNK_HEADER.size <= size:
        chunk = chunk_at(file, offset, size)
        yield chunk
        # Chunks start on page boundaries, so the next good one can be found again.
        offset += chunk.length if chunk else PAGE


def sections_in(bundle: Chunk, records: BinaryIO) -> Iterator[Chunk]:
    """`records` is at the start of the bundle's. Each section's offset is its place in the file."""
    at = 0
    while at + CHUNK_HEADER.size <= bundle.used:
        section = _chunk_from(
            records.read(CHUNK_HEADER.size), bundle.offset + CHUNK_HEADER.size + at
        )
        if not section or (at := at + section.length) > bundle.used:
            return
        yield section._replace(sequence=bundle.sequence)
        records.seek(section.length - CHUNK_HEADER.size, os.SEEK_CUR)


def chunk_at(file: BinaryIO, offset: int, file_size: int = 2**63) -> Chunk | None:
    file.seek(offset)
    chunk = _chunk_from(file.read(CHUNK_HEADER.size), offset)
    if not chunk or chunk.length % PAGE:
        return None
    room = file_size - offset - CHUNK_HEADER.size
    return chunk if chunk.used <= room else chunk._replace(used=room)


def _chunk_from(head: bytes, offset: int) -> Chunk | None:
    if len(head) < CHUNK_HEADER.size:
        return None
    magic, kind, length, used, lane, _, latest, sequence = CHUNK_HEADER.unpack(head)
    if magic != CHUNK_MAGIC or not CHUNK_HEADER.size + used <= length:
        return None
    first_tick, last_tick = CHUNK_RANGE.unpack_from(head)
    return Chunk(sequence, offset, kind, lane, used, latest, first_tick, last_tick, length)
