"""The header's names, against what the native recorder writes."""

import os
from pathlib import Path

import tapeline
from tapeline import system
from tapeline.schema.file_header import HEADER_BYTES, Header
from tapeline.schema.layout import FileState


def test_each_field_is_where_the_native_recorder_puts_it():
    with tapeline.profile("run.tape", ring=2_000_000):
        tapeline.mark("one")
    (file,) = Path("run.tape").iterdir()
    data = file.read_bytes()
    header = Header.unpack(data)
    assert (header.state, header.ring_bytes) == (FileState.STOPPED, 2_000_000)
    assert header.file_bytes == len(data)
    assert header.calibration.tick < header.start.tick < header.end.tick
    assert (header.writer.boot, header.writer.pid) == (system.boot_id(), os.getpid())
    assert header.start.wall_ns <= header.alive_wall_ns
    assert header.pack() == data[:HEADER_BYTES]
