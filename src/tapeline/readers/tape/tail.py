"""Follows one process's file while it is written, and reads only what is new."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from tapeline.events import Column
from tapeline.liveness import is_being_written
from tapeline.readers.tape.chunks import PAGE, RESTATED_LANE, Chunk, chunk_at, chunks_in
from tapeline.readers.tape.file import FileHeader, Note, last_ticks, notes_in
from tapeline.readers.tape.ring_copy import horizon_in
from tapeline.schema.layout import CHUNK_HEADER, ChunkKind, FileState


class News(NamedTuple):
    """A span that has begun is among the open ones, or the records of this or an earlier poll.

    It can be both. Whatever a record refers to is defined by these notes, or by earlier ones.
    """

    notes: list[Note]  # a count of health that is raised later is not seen again
    records: dict[tuple[ChunkKind, int], Column]  # by kind and lane; none is empty
    open_spans: dict[int, Column]  # each lane's slots that hold one
    has_gap: bool  # a ring has dropped events that were not read


@dataclass
class _Followed:
    chunk: Chunk
    read: int = 0  # bytes


class FileTail(FileHeader):
    """The header's fields are those of the latest poll. Raises TraceError if the file has gone."""

    def __init__(self, path: Path, kinds: Collection[ChunkKind]) -> None:
        """`kinds` are those of the records that are wanted. None may be updated in place."""
        super().__init__(path)
        self._kinds = {*kinds, ChunkKind.NOTES, ChunkKind.OPEN_SPANS}
        self._growing: dict[tuple[int, int], _Followed] = {}  # by offset and sequence
        self._full: set[tuple[int, int]] = set()
        self._scanned_to = self._first_chunk
        self._newest_tick = self._last_horizon = 0
        self._read_until = 0  # by the polls before this one

    def poll(self, most_bytes: int | None = None) -> News:
        """With `most_bytes`, each kind and lane gives only its latest chunks that hold so much."""
        # Before the rest, so that the poll which says that the writer has ended has all it wrote.
        is_written = is_being_written(self.path)
        with self._open() as file:
            self._read_header(file.read(PAGE))
            self.is_live = self.state == FileState.RECORDING and is_written
            self._read_until = max(self._newest_tick, self._last_horizon)
            if not self._growing:
                self._look(file)
            open_spans = self._open_spans(file)
            self._look(file)
            records = self._records(file, most_bytes)
            self._last_horizon = self._look(file)
            notes = list(self._notes(file))
        return News(notes, records, open_spans, has_gap=self._last_horizon > self._read_until)

    def _look(self, file: BinaryIO) -> int:
        """Find new chunks: at the end, or anywhere in a ring that turns. Returns its horizon."""
        file.seek(0)
        horizon = horizon_in(file.read(PAGE))
        present = set()
        for chunk in chunks_in(file, self._first_chunk if horizon else self._scanned_to):
            if not chunk:
                continue
            self._scanned_to = chunk.offset + chunk.length
            present.add(key := (chunk.offset, chunk.sequence))
            is_stale = (
                chunk.lane == RESTATED_LANE and not chunk.latest == horizon > self._read_until
            )
            if chunk.kind in self._kinds and not (is_stale or key in self._full):
                self._growing.setdefault(key, _Followed(chunk))
        if horizon:
            self._full &= present
            self._growing = {key: one for key, one in self._growing.items() if key in present}
        return horizon

    def _streams(self, *kinds: int) -> dict[tuple[int, int], list[_Followed]]:
        streams = defaultdict(list)
        for one in sorted(self._growing.values(), key=lambda one: one.chunk):
            if one.chunk.kind in kinds:
                streams[one.chunk.kind, one.chunk.lane].append(one)
        return streams

    def _open_spans(self, file: BinaryIO) -> dict[int, Column]:
        found = {}
        for (_, lane), chunks in self._streams(ChunkKind.OPEN_SPANS).items():
            data = b"".join(self._news_of(file, _Followed(one.chunk)) for one in chunks)
            slots = self._as_records(ChunkKind.OPEN_SPANS, data)
            if slots["start"].any():
                found[lane] = slots[slots["start"] != 0]
        return found

    def _records(
        self, file: BinaryIO, most_bytes: int | None
    ) -> dict[tuple[ChunkKind, int], Column]:
        found = {}
        wanted = self._kinds - {ChunkKind.NOTES, ChunkKind.OPEN_SPANS}
        for (kind, lane), chunks in self._streams(*wanted).items():
            parts: list[bytes] = []
            size = 0
            for one in reversed(chunks):
                if most_bytes is None or size < most_bytes:
                    parts.append(self._news_of(file, one))
                    size += len(parts[-1])
                if one is not chunks[-1] or lane == RESTATED_LANE:
                    self._retire(one)
            records = self._as_records(ChunkKind(kind), b"".join(reversed(parts)))
            ticks = last_ticks(records)
            if self._last_horizon and lane != RESTATED_LANE:  # a stale chunk can show again
                records = records[ticks >= self._last_horizon]
            if len(records):
                found[ChunkKind(kind), lane] = records
                if kind != ChunkKind.WORK:
                    self._newest_tick = max(self._newest_tick, int(ticks.max()))
        return found

    def _notes(self, file: BinaryIO) -> Iterator[Note]:
        """A lane can fill two chunks of notes side by side, so none is known to be full."""
        streams = self._streams(ChunkKind.NOTES)
        for kind, lane in sorted(streams, key=lambda key: key[1] != RESTATED_LANE):
            for one in streams[kind, lane]:
                yield from notes_in(self._news_of(file, one), lane)[0]
                if lane == RESTATED_LANE:
                    self._retire(one)

    def _retire(self, one: _Followed) -> None:
        del self._growing[key := (one.chunk.offset, one.chunk.sequence)]
        self._full.add(key)

    def _news_of(self, file: BinaryIO, one: _Followed) -> bytes:
        """What it has gained. Nothing, if a ring has reused its room."""

        def still_there() -> Chunk | None:
            now = chunk_at(file, one.chunk.offset)
            return now if now and now[:4] == one.chunk[:4] else None

        if not (now := still_there()) or now.used <= one.read:
            return b""
        file.seek(now.offset + CHUNK_HEADER.size + one.read)
        data = file.read(now.used - one.read)
        if len(data) < now.used - one.read or not still_there():
            return b""
        one.read = now.used
        return data

    def _as_records(self, kind: ChunkKind, data: bytes) -> Column:
        dtype = self.dtypes[kind]
        return np.frombuffer(data, dtype, len(data) // dtype.itemsize)
