"""What a tape's raw records say of reasons and cores, which no table shows."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from tapeline.readers.tape.chunks import PAGE, chunks_in
from tapeline.readers.tape.file import TapeFile
from tapeline.schema.layout import CHUNK_HEADER, ChunkKind, NoteKind, SampleReason

UNKNOWN = 2**32 - 1
_CORE_FIELDS = "interval_us cores own_us busy_us stolen_us throttled_us quota_millicores unused"
_CORE_USE = np.dtype([("tick", "<i8"), *((name, "<u4") for name in _CORE_FIELDS.split())])


class Sample(NamedTuple):
    tid: int
    functions: set[str]
    reason: str
    library: str | None
    weight_ns: int
    queued_ns: int | None


def samples_in(tape):
    found = []
    for path in Path(tape).glob("*.tapeline"):
        file = TapeFile(path)
        defining = (NoteKind.LABEL, NoteKind.CODE, NoteKind.FRAME)
        notes = {note.numbers[0]: note for note in file.notes if note.kind in defining}
        for lane in file.lanes(ChunkKind.SAMPLES):
            found += [_sample(one, notes) for one in file.records(ChunkKind.SAMPLES, lane)]
    return found


def _sample(record, notes):
    functions, frame = set(), record["stack"]
    while frame:
        _, frame, code, *_ = notes[frame].numbers
        functions.add(notes[code].texts[1].decode())
    knows_queued = record["unused"] & 1
    return Sample(
        int(record["tid"]),
        functions,
        SampleReason(record["reason"]).name.lower(),
        notes[record["library"]].texts[0].decode() if record["library"] else None,
        int(record["weight_ns"]),
        int(record["queued_us"]) * 1000 if knows_queued else None,
    )


def core_use_in(tape):
    (path,) = Path(tape).glob("*.tapeline")
    data = path.read_bytes()
    with path.open("rb") as file:
        chunks = sorted(one for one in chunks_in(file, PAGE) if one.kind == ChunkKind.CORE_USE)
    records = b"".join(data[one.offset + CHUNK_HEADER.size :][: one.used] for one in chunks)
    return np.frombuffer(records, _CORE_USE)
