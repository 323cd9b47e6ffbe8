"""A file's text as blocks of UTF-8, however it was compressed or encoded."""

import codecs
import gzip
import io
import itertools
import json
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from tapeline.readers.chrome import limits
from tapeline.readers.chrome.losses import Losses
from tapeline.schema.health import HealthCode

GZIP_MAGIC = b"\x1f\x8b"
# Small enough that a block's decoded events stay in the processor's cache.
BLOCK_BYTES = 1 << 18


def text_blocks(file: io.BufferedReader, losses: Losses) -> Iterator[bytes]:
    stream = file
    # Twice, because a browser or an upload often compresses a .gz file again.
    for _ in range(2):
        if stream.peek().startswith(GZIP_MAGIC):
            stream = io.BufferedReader(_Inflated(stream, file, losses))
    start = stream.read(max(512, BLOCK_BYTES))
    if start[257:262] == b"ustar" or start.startswith(b"PK\x03\x04"):
        raise limits.NotATrace("is an archive. Unpack it, and give the trace in it.")
    rest, encoding = iter(lambda: stream.read(BLOCK_BYTES), b""), json.detect_encoding(start)
    if encoding.startswith("utf-8"):
        return itertools.chain([start.removeprefix(codecs.BOM_UTF8)], rest)
    texts = codecs.iterdecode(itertools.chain([start], rest), encoding, "replace")
    return (text.encode() for text in texts)


class _Inflated(io.RawIOBase):
    """A gzip stream that ends where it is cut or damaged, and counts that."""

    def __init__(self, stream: BinaryIO, file: BinaryIO, losses: Losses) -> None:
        self._gzip, self._file, self._losses = gzip.GzipFile(fileobj=stream), file, losses
        self._total, self._has_ended = 0, False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = 0
        try:
            count = 0 if self._has_ended else self._gzip.readinto1(buffer)
        except EOFError:
            self._losses[HealthCode.CUT_SHORT] = 1
        except (gzip.BadGzipFile, zlib.error):
            self._losses.add(HealthCode.DAMAGED)
        self._total, self._has_ended = self._total + count, not count
        if self._total > max(limits.EXPANSION_GRACE_BYTES, limits.EXPANSION * self._file.tell()):
            raise limits.expands_too_much()
        return count
