"""Keeps a name or a path from moving the cursor, changing colours or reordering a line."""

import re

# JSON's writers escape the first 32 controls. These are the second 32, and the marks of direction.
_RAW_IN_JSON = re.compile("[\x80-\x9f\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """With Python's escapes for all that does not print."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def printable_json(json: bytes) -> bytes:
    """JSON of the same value. DEL stays, since Perfetto would show its escape as such."""
    json = json.replace(b"\r", b" ")  # which can only stand between tokens
    if json.isascii():
        return json
    return _RAW_IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", json.decode()).encode()
