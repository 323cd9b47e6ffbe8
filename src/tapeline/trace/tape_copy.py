"""Copies a ring while its writer reuses chunks, so that the copy is whole."""

import mmap
from typing import BinaryIO

import numpy as np

from tapeline.trace.events import Column

_PAGE = 4096
_HEAD_WORDS = 16  # of a chunk's header, as uint32: magic, kind, bytes and so on
_MAGIC = int.from_bytes(b"CHNK", "little")
_HORIZON = slice(240, 248)
_NOTES, _OPEN_SPANS = 1, 2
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
        ring.update(kinds == _OPEN_SPANS)
        kinds, is_changed = ring.look()
        ring.update(is_changed & (kinds != _OPEN_SPANS))
        kinds, is_changed = ring.look()
        ring.update(is_changed & (kinds == _NOTES))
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
        return np.where(is_chunk, live[:, 1], 0), is_chunk & (live != copied).any(axis=1)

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
