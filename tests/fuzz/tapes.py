"""Mutations of a process's file: of its header, chunks, records and notes."""

import re
import struct

import numpy as np

from tapeline.readers.tape.file import RECORDS
from tapeline.schema.layout import ChunkKind

PAGE, CHUNK_HEADER = 4096, 64
NUMBERS = [0, 1, 2, 3, 7, 255, -1, -2, 2**24 - 1, 2**31 - 1, 2**31, 2**32 - 1, 2**48, 2**56, 2**62]
NUMBERS += [2**63 - 1, -(2**63), -(2**62)]
TEXTS = [
    *(b"", b"\0", b"\xff\xfe", b"\xed\xa0\x80", b"\x1b[2J\n", b"'\"\\", b"a." * 3000, b"<string>"),
    *(b"null", b"1", b'"x"', b"[]", b"{}", b"[1]", b"[null]", b'["x"]', b"[[[1]], 2]", b"NaN"),
    *(b"[[-1, 99999999999999999999], [2, 3]]", b'[["x"], [999999999999, 999999999999]]'),
    *(b'{"batch": [], "pid": {}}', b'{"inputs": 5}', b'{"x": NaN}', b'["\\ud800"]', b"[" * 5000),
    *(b'{"rank": -1, "cores": 0, "false_starts": 2000000000, "config": {"sample": []}}',),
    *(b'{"engine": "kineto"}', b'{"worker": true}', b"# coding: rot13\nx", b"# coding: hex\nx"),
    *(b"Optimizer.step#", b"enumerate(DataLoader)#", b"DataLoader fetch", b"DataLoader receive"),
    *(b"autograd::engine::evaluate_function", b"aten::mm", b"c10d::allreduce_", b"recompile"),
]


def mutated(data, chance):
    data = bytearray(data)
    chunks = [found.start() for found in re.finditer(b"CHNK", data[: -PAGE // 2])]  # sections too
    for _ in range(chance.choice([1, 3, 10, 30]) if chunks else 0):
        (mutate,) = chance.choices(
            [_records, _notes, _rows, _header, _chunk, _bytes], [12, 12, 3, 1, 1, 1]
        )
        mutate(data, chunks, chance)
    return bytes(data[: chance.randrange(len(data))] if chance.random() < 0.05 else data)


def _number(chance, old, others=()):
    near = [
        old + chance.choice([-1, 1]) * 10 ** chance.randrange(13),
        old ^ 1 << chance.randrange(64),
    ]
    return chance.choice(chance.choice([NUMBERS, near, others or near]))


def _poke(data, at, size, chance):
    new = _number(chance, int.from_bytes(data[at : at + size], "little"))
    data[at : at + size] = (new % 256**size).to_bytes(size, "little")


def _header(data, _, chance):
    if chance.random() < 0.3:
        _poke(data, chance.choice([12, 16, 20]), 4, chance)
    else:
        _poke(data, 24 + 8 * chance.randrange(32), 8, chance)


def _chunk(data, chunks, chance):
    at = chance.choice(chunks)
    if chance.random() < 0.3:
        data += data[at : at + min(struct.unpack_from("<I", data, at + 8)[0], 1 << 20)]
    else:
        offset, size = chance.choice([(4, 4), (8, 4), (12, 4), (16, 4), (24, 8), (32, 8)])
        _poke(data, at + offset, size, chance)


def _bytes(data, chunks, chance):
    at = chance.choice(chunks) + chance.randrange(PAGE - 16)
    data[at : at + 16] = chance.randbytes(16)


def _body(data, chunks, chance, kinds):
    """A chunk of one of these kinds: its kind, and its body's start, use and size."""
    heads = [(at, *struct.unpack_from("<III", data, at + 4)) for at in chunks]
    heads = [(at, kind, length, used) for at, kind, length, used in heads if kind in kinds]
    heads = [head for head in heads if 0 < head[3] < head[2] <= len(data) - head[0]]
    at, kind, length, used = chance.choice(heads or [(0, None, 0, 0)])
    return kind, at + CHUNK_HEADER, used, length - CHUNK_HEADER


def _records(data, chunks, chance):
    kind, at, used, room = _body(data, chunks, chance, RECORDS)
    if not kind or not (count := min(used, room) // RECORDS[kind].itemsize):
        return
    records = np.frombuffer(bytes(data), RECORDS[kind], count, at).copy()
    name = chance.choice([n for n in records.dtype.names if records.dtype[n].kind in "iuf"])
    # Open spans have slots for many, and use the first few.
    row = chance.randrange(min(count, 4) if kind == ChunkKind.OPEN_SPANS else count)
    rows = chance.choice([slice(row, row + 1)] * 3 + [slice(row, None)])
    column = records[name]
    if column.dtype.kind == "f":
        column[rows] = chance.choice([float("nan"), float("inf"), -float("inf"), -1, 1e308, 0.5])
    else:
        new = _number(chance, int(column[row]), column.tolist())
        column[rows] = np.array(new % 2**64, np.uint64).astype(column.dtype)
    data[at : at + records.nbytes] = records.tobytes()


def _rows(data, chunks, chance):
    kind, at, used, _ = _body(data, chunks, chance, [ChunkKind.STEPS, ChunkKind.STEP_RANGES])
    if kind and used >= 8:
        _poke(data, at + 8 * chance.randrange(used // 8), 8, chance)


def _notes(data, chunks, chance):
    found, at, used, room = _body(data, chunks, chance, [ChunkKind.NOTES])
    notes, place = [], at
    while found and place + 8 <= at + used and (length := _length(data, place)) >= 8:
        notes.append(bytes(data[place : place + length]))
        place += length
    if not notes:
        return
    kind = chance.choice(sorted({note[4] for note in notes}))
    index = chance.choice([index for index, note in enumerate(notes) if note[4] == kind])
    changed = _note(notes[index], chance)
    notes[index : index + 1] = chance.choice([[changed]] * 4 + [[], [notes[index], changed]])
    if len(body := b"".join(notes)) <= room:
        data[at : at + len(body)] = body
        struct.pack_into("<I", data, at - CHUNK_HEADER + 12, len(body))


def _length(data, at):
    length = int.from_bytes(data[at : at + 4], "little")
    return length if at + length <= len(data) else 0


def _note(note, chance):
    _, kind, number_count, text_count = struct.unpack_from("<IHBB", note)
    at, texts = 8 + 8 * number_count, []
    numbers = bytearray(note[8:at])
    for _ in range(text_count):
        end = at + 4 + int.from_bytes(note[at : at + 4], "little")
        texts.append(note[at + 4 : end])
        at = end
    if chance.random() < 0.05:
        kind = chance.randrange(16)
    elif texts and chance.random() < 0.6:
        texts[chance.randrange(len(texts))] = chance.choice(TEXTS)
    elif len(numbers) >= 8:
        _poke(numbers, 8 * chance.randrange(len(numbers) // 8), 8, chance)
    body = numbers + b"".join(struct.pack("<I", len(text)) + text for text in texts)
    return struct.pack("<IHBB", 8 + len(body), kind, number_count, text_count) + body
