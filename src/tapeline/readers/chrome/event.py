"""One event as the decoder gives it, and a second, lenient try at what the decoder rejects."""

import contextlib
import json
import re
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Raw

from tapeline.readers.chrome.losses import Losses
from tapeline.schema.health import HealthCode

Id = int | str | None
NULL = Raw(b"null")
REJECTED = (msgspec.DecodeError, ValueError)


class ScopedId(msgspec.Struct, frozen=True, gc=False, rename={"anywhere": "global"}):
    local: Id = None
    anywhere: Id = None


class Event(msgspec.Struct, gc=False):
    """Times stay text, as a float cannot hold 19 digits. Arguments stay text, as most repeat."""

    ph: str = ""
    cat: str | None = None
    name: str | None = None
    pid: Id = None
    tid: Id = None
    ts: Raw = NULL
    dur: float | None = None
    args: dict[str, Raw] = {}
    id: Id = None
    id2: ScopedId | None = None
    scope: str | None = None
    bp: str | None = None
    bind_id: Id = None
    flow_in: bool | None = None
    flow_out: bool | None = None


decode_events = msgspec.json.Decoder(list[Event]).decode
encode = msgspec.json.Encoder(decimal_format="number").encode
_decode_event = msgspec.json.Decoder(Event, strict=False).decode
_decode_exactly = msgspec.json.Decoder(float_hook=Decimal).decode
_STRING_OR_SLIP = re.compile(r'("(?:[^"\\]|\\.)*+"?)|,\s*+(?=[\]}])', re.DOTALL)
_ESCAPE = re.compile(r'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|\\')


def salvage(text: bytes, losses: Losses) -> Event | None:
    with contextlib.suppress(*REJECTED):
        return _decode_event(text)
    try:
        fields = lenient(text, losses)
    except ValueError:
        losses.add(HealthCode.DAMAGED)
        return None
    if isinstance(fields, dict):
        args = fields.pop("args", None)
        fields["args"] = args if isinstance(args, dict) else {} if args is None else {"value": args}
        for name in ("name", "cat", "pid", "tid", "id", "scope", "bind_id"):
            value = fields.get(name)
            if isinstance(value, Decimal) and name.endswith("id") and value.adjusted() < 20:
                value = int(value) if value == int(value) else value
            if value is not None and not isinstance(value, str):
                fields[name] = encode(value).decode()
        fields.update({name: bool(fields.get(name)) for name in ("flow_in", "flow_out")})
        for _ in range(2):
            with contextlib.suppress(*REJECTED):
                return _decode_event(encode(fields))
            fields["dur"] = None
    losses.add(HealthCode.NOT_AN_EVENT)
    return None


def lenient(text: bytes, losses: Losses) -> Any:
    """Takes what Python's json module, careless writers and hands produce. Raises ValueError."""
    with contextlib.suppress(*REJECTED, ArithmeticError):
        return _decode_exactly(text)
    mended = _STRING_OR_SLIP.sub(r"\1", text.decode(errors="backslashreplace"))
    mended = _ESCAPE.sub(lambda found: found[1] or "\\\\", mended)
    try:
        value = json.loads(mended, strict=False, parse_float=Decimal, parse_constant=str)
    except ArithmeticError:
        raise ValueError("a number is out of range") from None
    losses.add(HealthCode.REPAIRED)
    return _without_surrogates(value)


def _without_surrogates(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, list):
        return [_without_surrogates(item) for item in value]
    if isinstance(value, dict):
        return {_without_surrogates(key): _without_surrogates(item) for key, item in value.items()}
    return value


def whole(value: object, limit: int = 2**63) -> int | None:
    """The value if it is an integer that a column can hold."""
    return value if type(value) is int and -limit <= value < limit else None


def text_of(value: object) -> str | None:
    return value if isinstance(value, str) else None
