"""Reads a streamed file as another tool would, and holds it against the tape that it came from."""

import contextlib
import json
import os
import threading
from pathlib import Path

import pytest
from support import rows, wait_until

import tapeline


def events_in(path="t.json"):
    """Of a file that may still grow. Anything but whole events fails."""
    text = Path(path).read_text()
    return json.loads(text + "]") if text.startswith("[") else json.loads(text)["traceEvents"]


def phases_of(name, path="t.json"):
    return [event["ph"] for event in events_in(path) if event.get("name") == name]


def wait_for_writer():
    wait_until(lambda: not list(Path().glob(".tapeline-*")))


@contextlib.contextmanager
def keeping_the_tape():
    """In kept.tape. A link keeps all that a file gains later."""
    ended = threading.Event()

    def keep():
        while not ended.wait(0.005):
            with contextlib.suppress(OSError):
                for file in Path().glob(".tapeline-*/*/*.tapeline"):
                    if not Path("kept.tape", file.name).exists():
                        os.link(file, Path("kept.tape", file.name))

    os.mkdir("kept.tape")
    (keeper := threading.Thread(target=keep)).start()
    try:
        yield
    finally:
        ended.set()
        keeper.join()


SAME = (
    """select a.process, a.tid, a.name, a.kind, a.shapes, a.dtypes, a.args, a.file, a.line,
        a.module, a.phase, a.step, a.flops, a.device, a.finished, a.stack, b.name
       from spans a left join spans b on b.id = a.parent_id order by all""",
    "select process, pid, rank, name from processes order by all",
    "select process, step, kind, items from steps order by all",
    "select process, tid, name, args from marks order by all",
    "select process, name, value from counters order by all",
    "select process, tid, file, line, reason, library, weight_ns from samples order by all",
    "select kind, count(*) from flows group by all order by all",
    "select process, code, count from health order by all",
)
TIMES = "select dur_ns, self_ns from spans order by process, tid, name, start_ns"


def assert_as_the_tape(path="t.json", tape="kept.tape"):
    streamed, recorded = tapeline.load(path), tapeline.load(tape)
    for query in SAME:
        assert rows(streamed, query) == rows(recorded, query), query
    for mine, (dur_ns, self_ns) in zip(rows(streamed, TIMES), rows(recorded, TIMES), strict=True):
        assert mine == pytest.approx((dur_ns, self_ns), abs=dur_ns / 500 + 1000)
    return streamed
