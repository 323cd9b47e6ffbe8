"""A file's text as blocks of UTF-8, however it was compressed or encoded."""

import codecs
import itertools
import json
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from tapeline.readers.chrome import limits
from tapeline.readers.chrome.losses import Losses

GZIP_MAGIC = b"\x1f\x8b"
# Small enough that a block's decoded events stay in the processor's cache.
BLOCK_BYTES = 1 << 18


def text_blocks(file: BinaryIO, losses: Losses) -> Iterator[bytes]:
    start, blocks = _peek(iter(lambda: file.read(BLOCK_BYTES), b""))
    # Twice, because a browser or an upload often compresses a .gz file again.
    for _ in range(2):
        if start.startswith(GZIP_MAGIC):
            start, blocks = _peek(_limited(_inflated(blocks, losses), file))
    if start[257:262] == b"ustar" or start.startswith(b"PK\x03\x04"):
        raise limits.NotATrace("is an archive. Unpack it, and give the trace in it.")
    encoding = json.detect_encoding(start)
    if encoding.startswith("utf-8"):
        return itertools.chain([next(blocks).removeprefix(codecs.BOM_UTF8)], blocks)
    decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
    return (decoder.decode(block).encode() for block in blocks)


def _peek(blocks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    start = b""
    while len(start) < 512 and (block := next(blocks, b"")):
        start += block
    return start, itertools.chain([start], blocks)


def _inflated(blocks: Iterator[bytes], losses: Losses) -> Iterator[bytes]:
    """Unlike the gzip module, gives all that comes before a cut."""
    inflater = zlib.decompressobj(wbits=31)
    for data in blocks:
        is_draining = False
        while data or is_draining:
            if inflater.eof:
                data = data.lstrip(b"\0")
                if not data:
                    break
                inflater = zlib.decompressobj(wbits=31)
            try:
                text = inflater.decompress(data, BLOCK_BYTES)
            except zlib.error:
                losses.add("damaged")
                return
            data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            is_draining = len(text) == BLOCK_BYTES and not inflater.eof
            if text:
                yield text
    if not inflater.eof:
        losses["cut_short"] = 1


def _limited(blocks: Iterator[bytes], file: BinaryIO) -> Iterator[bytes]:
    total = 0
    for block in blocks:
        total += len(block)
        if total > max(limits.EXPANSION_GRACE_BYTES, limits.EXPANSION * file.tell()):
            raise limits.expands_too_much()
        yield block
