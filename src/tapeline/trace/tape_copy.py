"""Copies a ring while its writer reuses chunks, so that the copy is whole."""

import mmap
from typing import BinaryIO

import numpy as np

from tapeline.layout import CHUNK_MAGIC, ChunkKind
from tapeline.trace.events import Column

_PAGE = 4096
_HEAD_WORDS = 16  # of a chunk's header, as uint32: magic, kind, bytes and so on
_KIND, _USED, _SEQUENCE = 1, 3, 8  # among those words
_MAGIC = int.from_bytes(CHUNK_MAGIC, "little")
_HORIZON = slice(240, 248)
_MOST_ROUNDS = 10_000


def copy_of_ring(file: BinaryIO) -> bytes | None:
    """None if the ring never stood still for long enough.

    Until the horizon moves, only chunks that hold nothing of value are reused. Each round copies
    just what has changed, so soon one is over before the horizon moves again.
    """
    ring = _Ring(file)
    for _ in range(_MOST_ROUNDS):
        ring.copy[:_PAGE] = ring.live[:_PAGE]
        # In this order, so that a span is found open or finished, and its label defined.
        kinds, is_changed = ring.look()
        ring.update(kinds == ChunkKind.OPEN_SPANS)
        newest = ring.newest_sequence()
        kinds, is_changed = ring.look()
        ring.update(is_changed & (kinds != ChunkKind.OPEN_SPANS))
        kinds, is_changed = ring.look()
        ring.update(is_changed & (kinds == ChunkKind.NOTES))
        # The chunk before a later one may have been copied when it was not yet full.
        ring.empty_records_after(newest)
        if ring.copy[_HORIZON] == ring.live[_HORIZON]:
            return bytes(ring.copy)
    return None


class _Ring:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.live = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.copy = bytearray(self.live)

    def look(self) -> tuple[Column, Column]:
        """For each page, the kind of chunk that starts there, or 0, and if its header is new."""
        if self.live.size() > len(self.live):
            self.live = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
            self.copy += bytes(len(self.live) - len(self.copy))
        live, copied = _heads(self.live), _heads(self.copy)
        is_chunk = live[:, 0] == _MAGIC
        return np.where(is_chunk, live[:, _KIND], 0), is_chunk & (live != copied).any(axis=1)

    def newest_sequence(self) -> int:
        return int(_sequences(_heads(self.live)).max(initial=0))

    def empty_records_after(self, sequence: int) -> None:
        heads = _heads(self.copy)
        holds_records = ~np.isin(heads[:, _KIND], (ChunkKind.NOTES, ChunkKind.OPEN_SPANS))
        heads[holds_records & (_sequences(heads) > sequence), _USED] = 0

    def update(self, is_chosen: Column) -> None:
        for page in np.flatnonzero(is_chosen).tolist():
            # The header first: it must not count a record that the copy lacks.
            start = page * _PAGE
            head = self.live[start : start + 4 * _HEAD_WORDS]
            chunk = (
                head + self.live[start + len(head) : start + int.from_bytes(head[8:12], "little")]
            )
            self.copy[start : start + len(chunk)] = chunk


def _heads(data: bytearray | mmap.mmap) -> Column:
    pages = len(data) // _PAGE
    return np.frombuffer(data, "<u4", pages * _PAGE // 4).reshape(pages, _PAGE // 4)[
        :, :_HEAD_WORDS
    ]


def _sequences(heads: Column) -> Column:
    low, high = (heads[:, word].astype(np.uint64) for word in (_SEQUENCE, _SEQUENCE + 1))
    return np.where(heads[:, 0] == _MAGIC, high << np.uint64(32) | low, 0)
