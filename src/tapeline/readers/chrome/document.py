"""Cuts a file's text into batches of whole events, so that it is never in memory at once."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Any

from tapeline.readers.chrome import limits
from tapeline.readers.chrome.event import REJECTED, Event, decode_events, lenient, salvage
from tapeline.readers.chrome.losses import Losses
from tapeline.readers.chrome.outline import outline_of
from tapeline.schema.health import HealthCode
from tapeline.schema.stream import HEAD_BYTES, HEADER_IN_START

_EVENTS_KEY = re.compile(rb'"traceEvents"\s*:\s*\[')
_BETWEEN_OBJECTS = re.compile(rb"\}\s*,\s*\{")
_SEPARATORS = b", \t\r\n\0"
_EXPECTED = "Give a Chrome trace-event JSON file, or the NAME.tape folder of `tapeline run`."


class Document:
    """`header` holds the top-level keys; those after the events only once all are read."""

    def __init__(self, blocks: Iterator[bytes], losses: Losses) -> None:
        self.header: dict[str, Any] = {}
        self._blocks, self._losses = blocks, losses
        self._text = b""
        self._is_object = self._is_lines = False
        self._find_events()

    def _read_more(self) -> bool:
        """Doubles what is held, so that a large value is looked at only a few times."""
        parts, added = [self._text], 0
        for block in self._blocks:
            parts.append(block)
            added += len(block)
            if added > len(self._text) or added + len(self._text) > limits.EVENT_BYTES:
                break
        self._text = b"".join(parts)
        return added > 0

    def _find_events(self) -> None:
        while not self._text and self._read_more():
            self._text = self._text.lstrip()
        if not self._text and +self._losses:
            raise limits.NotATrace("is a damaged or cut-off gzip file. Copy it again.")
        if not self._text:
            raise limits.NotATrace(f"is empty. {_EXPECTED}")
        if self._text.startswith(b"["):
            self._text = self._text[1:]
            if streamed := HEADER_IN_START.search(self._text, 0, HEAD_BYTES):
                self._add_to_header(streamed[1])
            return
        while self._text.startswith(b"{"):
            for found in itertools.islice(_EVENTS_KEY.finditer(self._text), 16):
                # The key may also be that of some inner object, and then this is not valid.
                if self._add_to_header(self._text[: found.end()] + b"]}"):
                    self._text, self._is_object = self._text[found.end() :], True
                    return
            if values := outline_of(self._text).values:
                if self._is_lines_of_events(values[0][1]):
                    return
                if found_late := _EVENTS_KEY.search(self._text):
                    self._skip_header(found_late.end())
                    return
                raise limits.NotATrace(f"is JSON with no `traceEvents` list. {_EXPECTED}")
            if found_late := _EVENTS_KEY.search(self._text):
                if len(self._text) - found_late.end() > limits.EVENT_BYTES // 16:
                    self._skip_header(found_late.end())
                    return
            elif len(self._text) > limits.EVENT_BYTES:
                size = limits.EVENT_BYTES >> 20
                raise limits.NotATrace(f"has no `traceEvents` in its first {size} MiB. {_EXPECTED}")
            if not self._read_more():
                if not found_late:
                    raise limits.NotATrace(f"ends before any `traceEvents`. {_EXPECTED}")
                self._skip_header(found_late.end())
                return
        start = ascii(self._text[:12].decode(errors="replace"))
        raise limits.NotATrace(f"is not a trace: it starts with {start}, not [ or {{. {_EXPECTED}")

    def _is_lines_of_events(self, first_end: int) -> bool:
        first = salvage(self._text[:first_end], Losses())
        self._is_lines = bool(first and first.ph)
        return self._is_lines

    def _skip_header(self, end: int) -> None:
        self._losses.add(HealthCode.DAMAGED)
        self._text, self._is_object = self._text[end:], True

    def _add_to_header(self, text: bytes) -> bool:
        try:
            self.header.update(lenient(text, Losses()))
        except ValueError:
            return False
        return True

    def batches(self) -> Iterator[list[Event]]:
        has_more = True
        while True:
            if events := self._take_at_a_guess():
                yield events
            else:
                values, end = outline_of(self._text)
                if values:
                    yield self._decode(values)
                done = values[-1][1] if values else 0
                if end is not None:
                    self._losses.add(
                        HealthCode.NOT_AN_EVENT, bool(self._text[done:end].strip(_SEPARATORS))
                    )
                    self._text = self._text[end + 1 :]
                    return self._read_trailer()
                self._text = self._text[done:].lstrip(_SEPARATORS)
                if len(self._text) > limits.EVENT_BYTES:
                    raise limits.too_large()
                if not has_more:
                    if self._text or not self._is_lines:
                        self._losses[HealthCode.CUT_SHORT] = 1
                    return None
            has_more = self._read_more()

    def _take_at_a_guess(self) -> list[Event]:
        """The last `},{` nearly always lies between two events. If not, the decoder says so."""
        text = self._text
        place = len(text)
        for _ in range(64 if place <= limits.EVENT_BYTES else 0):
            place = text.rfind(b"}", 0, place)
            if place < 0:
                break
            if found := _BETWEEN_OBJECTS.match(text, place):
                with contextlib.suppress(*REJECTED):
                    events = decode_events(b"[%b]" % text[: place + 1].lstrip(_SEPARATORS))
                    self._text = text[found.end() - 1 :]
                    return events
                break
        return []

    def _decode(self, values: list[tuple[int, int]]) -> list[Event]:
        text = self._text
        if any(end - start > limits.EVENT_BYTES for start, end in values):
            raise limits.too_large()
        with contextlib.suppress(*REJECTED):
            return decode_events(b"[%b]" % text[: values[-1][1]].lstrip(_SEPARATORS))
        gaps = zip([0, *(end for _, end in values)], (start for start, _ in values), strict=False)
        self._losses.add(
            HealthCode.NOT_AN_EVENT, sum(bool(text[a:b].strip(_SEPARATORS)) for a, b in gaps)
        )
        events = (salvage(text[start:end], self._losses) for start, end in values)
        return [event for event in events if event]

    def _read_trailer(self) -> None:
        while len(self._text) <= limits.EVENT_BYTES and self._read_more():
            pass
        text = self._text.strip(_SEPARATORS)
        if len(self._text) > limits.EVENT_BYTES:
            self._losses.add(HealthCode.TRAILER_SKIPPED)
        elif not self._is_object:
            self._losses.add(HealthCode.DAMAGED, bool(text))
        elif not self._add_to_header(b"{" + text):
            if outline_of(text).end is None:
                self._losses[HealthCode.CUT_SHORT] = 1
                self._add_to_header(b"{%b}" % text)
            else:
                self._losses.add(HealthCode.DAMAGED)
