"""Spells Chrome's trace events, one to a line. A dialect chooses their fields and arguments.

Every event brings the comma before it.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import orjson

from tapeline.escaping import printable_json
from tapeline.events import Column
from tapeline.writers.timeline import for_perfetto

LEFT_OPEN = orjson.Fragment(b"")  # the last argument of a head, whose value differs by event
_MOST_BYTES = 8 << 20  # joined at once, however long the names are
_FRACTIONS_THEN_DUR = np.array([b'.%03d,"dur":' % ns for ns in range(1000)], object)
_FRACTIONS_THEN_END = np.array([b".%03d}" % ns for ns in range(1000)], object)


def document(
    header: bytes, events: Iterable[bytes], trailer: Mapping[str, object] = {}
) -> Iterator[bytes]:
    """`header` is a JSON object, to which the events and then the trailer's keys are added."""
    yield header[:-1] + b',"traceEvents":['
    events = filter(None, events)
    yield next(events, b"")[1:]
    yield from events
    yield b"\n]" + (b"," + orjson.dumps(trailer)[1:] if trailer else b"}") + b"\n"


def event(**fields: object) -> bytes:
    return b",\n" + for_perfetto(printable_json(orjson.dumps(fields)))


def head(phase: str, name: str, category: str, args: Mapping[str, object]) -> bytes:
    """An event up to the end of its last argument. `middle` goes on from there."""
    return event(ph=phase, name=name, cat=category, args=args)[:-2]


def place(pid: int, tid: int) -> bytes:
    return b'"pid":%d,"tid":%d' % (pid, tid)


def middle(rest_of_args: bytes, place: bytes) -> bytes:
    return b'%b},%b,"ts":' % (rest_of_args, place)


def complete_events(
    heads: list[bytes], middles: list[bytes], start_ns: Column, dur_ns: Column
) -> Iterator[bytes]:
    """An X event for each row, joined from six columns of text with no loop over rows."""
    start_us, start_ns = np.divmod(start_ns, 1000)
    dur_us, dur_ns = np.divmod(dur_ns, 1000)
    pieces = [b""] * (6 * len(heads))
    pieces[0::6], pieces[1::6] = heads, middles
    pieces[2::6] = _digits(start_us)
    pieces[3::6] = _FRACTIONS_THEN_DUR[start_ns].tolist()
    pieces[4::6] = _digits(dur_us)
    pieces[5::6] = _FRACTIONS_THEN_END[dur_ns].tolist()
    at_once = 6 * min(1024, max(1, _MOST_BYTES // max(map(len, set(heads)))))
    for first in range(0, len(pieces), at_once):
        yield b"".join(pieces[first : first + at_once])


def flow_title(name: str, category: str) -> bytes:
    return orjson.dumps({"name": name, "cat": category})[1:-1]


def flow_ends(
    titles: Sequence[bytes],
    ids: Sequence[int],
    places: Sequence[bytes],
    time_ns: Column,
    *,
    is_start: bool,
) -> list[bytes]:
    """Each stands for the innermost span at its place and time."""
    phase = b'"s"' if is_start else b'"f","bp":"e"'
    form = b',\n{"ph":' + phase + b',%b,"id":%d,%b,"ts":%d.%03d}'
    times = (part.tolist() for part in np.divmod(time_ns, 1000))
    return [form % values for values in zip(titles, ids, places, *times, strict=True)]


def microseconds(ns: int) -> bytes:
    return b"%d.%03d" % divmod(ns, 1000)


def timestamp(ns: int) -> orjson.Fragment:
    return orjson.Fragment(microseconds(ns))


def _digits(numbers: Column) -> list[bytes]:
    """Several times faster than formatting each number in Python."""
    return orjson.dumps(numbers, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1].split(b",")
