"""Spells Chrome's trace events, one to a line. A dialect chooses their fields and arguments.

Every event brings the comma before it.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import orjson

from tapeline.escaping import printable_json
from tapeline.events import Column, Label
from tapeline.events.kinds import Kind
from tapeline.writers.timeline import Json, for_perfetto

LEFT_OPEN = orjson.Fragment(b"")  # the last argument of a head, whose value differs by event
_MOST_BYTES = 8 << 20  # joined at once, however long the names are
_FRACTIONS_THEN_DUR = np.array([b'.%03d,"dur":' % ns for ns in range(1000)], object)
_FRACTIONS_THEN_END = np.array([b".%03d}" % ns for ns in range(1000)], object)


def document(
    header: bytes, events: Iterable[bytes], trailer: Callable[[], Mapping[str, object]] = dict
) -> Iterator[bytes]:
    """`header` is a JSON object, to which the events and then the trailer's keys are added."""
    yield opening(header)
    events = filter(None, events)
    yield next(events, b"")[1:]
    yield from events
    yield closing(trailer())


def opening(header: bytes) -> bytes:
    return header[:-1] + b',"traceEvents":['


def closing(trailer: Mapping[str, object]) -> bytes:
    keys = orjson.dumps(trailer, option=orjson.OPT_SERIALIZE_NUMPY)
    return b"\n]" + (b"," + keys[1:] if trailer else b"}") + b"\n"


def event(**fields: object) -> bytes:
    return b",\n" + for_perfetto(printable_json(orjson.dumps(fields)))


def head(phase: str, name: str, category: str, args: Mapping[str, object]) -> bytes:
    """An event up to the end of its last argument. `middle` goes on from there."""
    return event(ph=phase, name=name, cat=category, args=args)[:-2]


def known(**fields: object) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}


def arguments(details: Mapping[str, str | int | None]) -> dict[str, object]:
    def spelled(value: str | int | None) -> object:
        is_too_long = isinstance(value, int) and abs(value) >= 2**63  # for orjson
        return orjson.Fragment(str(value)) if is_too_long or isinstance(value, Json) else value

    return {name: spelled(value) for name, value in details.items()}


def point(label: Label, value: float, pid: int, tid: int, time_ns: int) -> bytes:
    """A mark, or a counter's value."""
    where = {"pid": pid, "tid": tid, "ts": timestamp(time_ns)}
    if label.kind == Kind.MARK:
        args = known(args=label.args and orjson.Fragment(label.args))
        return event(ph="i", s="t", name=label.name, cat="mark", **where, **args)
    # JSON has no NaN or infinity, but Perfetto reads them from text.
    number = value if math.isfinite(value) else str(value)
    return event(ph="C", name=label.name, **where, args={"value": number})


def place(pid: int, tid: int) -> bytes:
    return b'"pid":%d,"tid":%d' % (pid, tid)


def middle(rest_of_args: bytes, place: bytes) -> bytes:
    return b'%b},%b,"ts":' % (rest_of_args, place)


def end_of_pair(place: bytes, identifier: bytes, time_ns: int) -> bytes:
    """What follows the head of a begin or an end event."""
    return b'},%b,"id2":{"local":%b},"ts":%b}' % (place, identifier, microseconds(time_ns))


def complete_events(
    heads: list[bytes], middles: list[bytes], start_ns: Column, dur_ns: Column
) -> Iterator[bytes]:
    """An X event for each row, joined from six columns of text with no loop over rows."""
    start_us, start_ns = np.divmod(start_ns, 1000)
    dur_us, dur_ns = np.divmod(dur_ns, 1000)
    pieces = [b""] * (6 * len(heads))
    pieces[0::6], pieces[1::6] = heads, middles
    pieces[2::6] = digits(start_us)
    pieces[3::6] = _FRACTIONS_THEN_DUR[start_ns].tolist()
    pieces[4::6] = digits(dur_us)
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


def flow(
    title: bytes, number: int, source: bytes, start_ns: int, target: bytes, end_ns: int
) -> bytes:
    """Both ends of one."""
    (start,) = flow_ends([title], [number], [source], np.array([start_ns]), is_start=True)
    (end,) = flow_ends([title], [number], [target], np.array([end_ns]), is_start=False)
    return start + end


def microseconds(ns: int) -> bytes:
    return b"%d.%03d" % divmod(ns, 1000)


def timestamp(ns: int) -> orjson.Fragment:
    return orjson.Fragment(microseconds(ns))


def digits(numbers: Column) -> list[bytes]:
    """Several times faster than formatting each number in Python."""
    return orjson.dumps(numbers, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1].split(b",")
