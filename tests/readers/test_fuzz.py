"""A short slice of `make fuzz`, and inputs of the kinds that it has found or that cost too much."""

import contextlib
import json
import struct
from pathlib import Path

import pytest
from fuzz import cases
from support import TESTS, column, rows

import tapeline
from tapeline.schema.layout import ChunkKind, NoteKind

FORMAT_1 = TESTS / "data" / "format-1.tape"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("originals")):
        return cases.originals()


@pytest.mark.parametrize("seed", range(8))
def test_a_mutation_gives_answers_or_a_clear_error(originals, seed):
    assert cases.faults_of(cases.write_case(seed, originals))[1] == {}


def test_a_fault_is_noticed(monkeypatch):
    monkeypatch.setattr(tapeline, "load", lambda _: [][0], raising=False)
    (fault,) = cases.faults_of(FORMAT_1)[1]
    assert fault.startswith("IndexError")


def note(kind, numbers, texts):
    body = struct.pack(f"<{len(numbers)}q", *numbers)
    body += b"".join(struct.pack("<I", len(text)) + text for text in texts)
    return struct.pack("<IHBB", 8 + len(body), kind, len(numbers), len(texts)) + body


def test_a_note_whose_json_is_not_what_the_recorder_writes_is_counted_as_damage():
    odd = [b"[" * 5000, b'["\\ud800"]', b"NaN", b"1", b'{"a":%b}' % (b"[" * 500 + b"]" * 500)]
    notes = [note(NoteKind.PROCESS, [], [text]) for text in (odd[0], b"[[1, 2]]")]
    for text in odd:
        for texts in ([text, b"", b""], [b"", text, b""], [b"", b"", text]):
            notes.append(note(NoteKind.LABEL, [999, 0], [b"name", *texts]))
    body = b"".join(notes)
    chunk = struct.pack("<4sIII48x", b"CHNK", ChunkKind.NOTES, 1 << 16, len(body)) + body
    (original,) = FORMAT_1.iterdir()
    Path("one.tapeline").write_bytes(original.read_bytes() + chunk.ljust(1 << 16, b"\0"))
    trace = tapeline.load("one.tapeline")
    assert column(trace, "select count from health where code = 'damaged'") == [len(notes)]


def test_very_deep_calls_keep_their_lines_at_a_bounded_cost():
    calls = [
        {"ph": "X", "cat": "python_function", "name": f"f.py({n}): f", "ts": n, "dur": 3000 - 2 * n}
        for n in range(1200)
    ]
    Path("deep.json").write_text(json.dumps(calls))
    trace = tapeline.load("deep.json")
    assert rows(trace, "select line, len(stack) from spans where id = 1199") == [(1199, 301)]
    assert column(trace, "select code from health") == ["stack_cut"]
    folded = [line.rpartition(" ") for line in trace.export("out.folded").read_text().splitlines()]
    assert max(stack.count(";") + 1 for stack, _, _ in folded) == 1000
    assert sum(int(ns) for _, _, ns in folded) == 3_000_000


def test_odd_shapes_layers_batches_and_lines_give_answers():
    def span(name, cat="op", **args):
        return {"ph": "X", "name": name, "cat": cat, "ts": 0, "dur": 1, "pid": 1, "args": args}

    events = [
        span("aten::mm", shapes=[[10**6, 10**6], [[1], [2]]]),
        span("aten::add", model="Net", module="a." * 5000, file="<string>", line=0),
        span("DataLoader fetch", "other", args={"batch": []}),
    ]
    sources = {"files": {"<string>": ["pass", 1]}}
    document = {"tapeline": {}, "file_info": sources, "traceEvents": events}
    Path("odd.json").write_text(json.dumps(document))
    assert cases.faults_of("odd.json") == (True, {})
