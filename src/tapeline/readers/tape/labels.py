"""The notes that define labels, a chunk at a time. Shapes that keep changing make millions."""

import contextlib
import functools
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np

from tapeline.events import Column, Label
from tapeline.events.kinds import Kind
from tapeline.events.traits import TURN, UNIT
from tapeline.schema.layout import NOTE_HEADER, LabelKind, NoteKind

_KINDS: dict[int, Kind] = {
    **{LabelKind[kind.name]: kind for kind in Kind},
    **dict.fromkeys((LabelKind.BACKWARD, LabelKind.SCRIPT), Kind.OPERATOR),
    LabelKind.BETWEEN_EVENTS: Kind.KERNEL,
}
_CATEGORIES: dict[int, str] = {
    LabelKind.BETWEEN_EVENTS: "device_events",
    LabelKind.UNIT: UNIT,
    LabelKind.TURN: TURN,
}
_DTYPES = {
    **{"Byte": "uint8", "Char": "int8", "Short": "int16", "Int": "int32", "Long": "int64"},
    **{"Half": "float16", "Float": "float32", "Double": "float64"},
    **{"ComplexHalf": "complex32", "ComplexFloat": "complex64", "ComplexDouble": "complex128"},
}
_DEEPEST_JSON = 100
_NUMBERS, _TEXTS = 2, 4
_LENGTH = struct.Struct("<I")
_AFTER_LENGTH = _LENGTH.unpack(NOTE_HEADER.pack(0, NoteKind.LABEL, _NUMBERS, _TEXTS)[4:])[0]
_DAMAGED = "?"  # which is no JSON


class LabelNotes(NamedTuple):
    """Their fields, as columns."""

    ids: Sequence[int]
    kinds: Sequence[int]
    names: Sequence[bytes]
    shapes: Sequence[bytes]
    dtypes: Sequence[bytes]
    args: Sequence[bytes]

    @classmethod
    def of(cls, notes: Iterable[tuple[Sequence[int], Sequence[bytes]]]) -> Self:
        """From the numbers and texts of each. One that has too few is left out."""
        rows: list[tuple[Any, ...]] = [
            (*numbers[:_NUMBERS], *texts[:_TEXTS]) for numbers, texts in notes
        ]
        whole = [row for row in rows if len(row) == len(cls._fields)]
        return cls(*(zip(*whole, strict=True) if whole else [()] * len(cls._fields)))

    def labels(self) -> tuple[Column, list[Label]]:
        """With their ids. A damaged one is left out, so that it does not fail a later query."""
        texts = [
            _converted(column, convert)
            for column, convert in (
                (self.shapes, functools.partial(_checked, _SHAPES)),
                (self.dtypes, _python_dtypes),
                (self.args, functools.partial(_checked, _ARGS)),
            )
        ]
        fields = zip(
            _converted(self.kinds, lambda kind: _KINDS.get(kind, Kind.OTHER)),
            _converted(self.names, text_of),
            *texts,
            map(_CATEGORIES.get, self.kinds),
            map(LabelKind.BACKWARD.value.__eq__, self.kinds),
            strict=True,
        )
        ids, labels = np.array(self.ids, np.int64), list(map(_new_label, fields))
        if any(_DAMAGED in column for column in texts):
            rows = [row for row, one in enumerate(zip(*texts, strict=True)) if _DAMAGED not in one]
            return ids[rows], [labels[row] for row in rows]
        return ids, labels


def split_labels(data: bytes) -> tuple[LabelNotes, bytes]:
    """A chunk's notes that define labels, and the rest of it."""
    edges = np.array([*_edges(data)])
    # Room to read past the end, where a note is too short.
    padded = data + bytes(NOTE_HEADER.size + 8 * _NUMBERS + _LENGTH.size)
    words, numbers = (
        np.ndarray(len(padded) - size + 1, code, padded, strides=(1,))
        for code, size in (("<u4", 4), ("<i8", 8))
    )
    first = edges[:-1] + NOTE_HEADER.size
    ends = [first + 8 * _NUMBERS]
    for _ in range(_TEXTS):
        ends.append(ends[-1] + _LENGTH.size + words[ends[-1].clip(max=len(data))])
    is_label = (words[edges[:-1] + _LENGTH.size] == _AFTER_LENGTH) & (ends[-1] == edges[1:])

    def between(start: Column, end: Column) -> list[bytes]:
        return list(map(data.__getitem__, map(slice, start.tolist(), end.tolist())))

    rest = b"".join(between(edges[:-1][~is_label], edges[1:][~is_label])) + data[edges[-1] :]
    first, ends = first[is_label], [one[is_label] for one in ends]
    texts = (between(ends[index] + _LENGTH.size, ends[index + 1]) for index in range(_TEXTS))
    return LabelNotes(numbers[first].tolist(), numbers[first + 8].tolist(), *texts), rest


def _edges(data: bytes) -> Iterator[int]:
    """Where each note starts, and where the last whole one ends."""
    at, size, read = 0, len(data), _LENGTH.unpack_from
    yield at
    while at + NOTE_HEADER.size <= size:
        (length,) = read(data, at)
        if length < NOTE_HEADER.size or (at := at + length) > size:
            return
        yield at


def text_of(data: bytes) -> str:
    """SQL and JSON have no lone surrogates, so those are spelled as escapes."""
    if data.isascii():
        return data.decode()
    with contextlib.suppress(UnicodeDecodeError):
        return without_surrogates(data.decode(errors="surrogatepass"))
    return data.decode(errors="backslashreplace")


def without_surrogates(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


_new_label: Callable[[tuple[Any, ...]], Label] = functools.partial(tuple.__new__, Label)
_SHAPES, _DTYPE_NAMES, _ARGS = map(
    msgspec.json.Decoder, (list[list[Any]], list[Any], dict[str, Any])
)


def _converted(column: Sequence[Any], convert: Callable[[Any], Any]) -> list[Any]:
    """Each distinct value once."""
    known = {one: convert(one) for one in set(column)}
    return list(map(known.__getitem__, column))


def _checked(form: "msgspec.json.Decoder[Any]", data: bytes) -> str | None:
    if not data:
        return None
    try:
        value = form.decode(text := text_of(data))
        # Queries and exports nest it further, and so need room.
        is_deep = len(text) > _DEEPEST_JSON and _depth(value) > _DEEPEST_JSON
    except (msgspec.DecodeError, RecursionError):
        return _DAMAGED
    return _DAMAGED if is_deep else text


def _depth(value: object) -> int:
    items = list(value.values()) if isinstance(value, dict) else value
    return 1 + max(map(_depth, items), default=0) if isinstance(items, list) else 0


@functools.lru_cache(maxsize=1024)
def _python_dtypes(data: bytes) -> str | None:
    text = _checked(_DTYPE_NAMES, data)
    return text and re.sub(r'(?<=")\w+(?=")', lambda n: _DTYPES.get(n[0], n[0].lower()), text)
