"""The tables and verbs as a contract, and tapes that are not as they were written."""

import contextlib
import gzip
import io
import json
import random
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, TESTS, cli, cli_json, column, execute, refusal, rows, value, verb

import tapeline
from tapeline import progress
from tapeline.events import Events
from tapeline.model.landmarks import Landmark
from tapeline.readers.tape.chunks import chunks_in
from tapeline.readers.tape.file import RECORDS, FileHeader, Note, first_ticks, last_ticks
from tapeline.readers.tape.notes import Definitions
from tapeline.schema.layout import (
    CHUNK_HEADER,
    FORMAT_VERSION,
    ChunkKind,
    LabelKind,
    NoteKind,
    SampleReason,
)

# Written by program.py in the same folder. The folder names in its stacks are made up.
FORMAT_1 = TESTS / "data" / "format-1.tape"
DOCS = ROOT / "docs"
RANKINGS = ["op", "shape", "module", "class", "line", "function", "package", "thread"]


@pytest.fixture
def copied():
    """The one file of a copy of the tape."""
    (file,) = Path(shutil.copytree(FORMAT_1, "copy.tape")).iterdir()
    return file


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_tape_of_each_format_opens_whole(version):
    path = FORMAT_1.with_name(f"format-{version}.tape")
    assert FileHeader(path / "example.tapeline").version == version
    trace = tapeline.load(path)
    assert rows(trace, "select name, complete from processes") == [("program.py", True)]
    assert rows(
        trace, "select step, module, line, flops from spans where name = 'aten::addmm' order by id"
    ) == [(step, "0", 13, 2 * 2 * 4 * 8) for step in range(3)]
    pauses = column(trace, "select args->>'step' from spans where name = 'pause' order by id")
    assert pauses == ["0", "1", "2"]
    assert column(trace, "select value from counters") == [0, 1, 2]
    assert column(trace, "select name from marks") == ["done"]
    assert value(trace, "select count(*) from flows where kind = 'backward'") == 12
    assert value(trace, "select sum(bytes) from allocations where role = 'parameter'") == 160
    assert value(trace, "select hits from lines where line = 13") == 3
    assert value(trace, "select sum(weight_ns) from samples where line = 16") > 1e8
    assert rows(trace, "from health") == []
    assert "time.sleep(0.05)" in str(trace.lines())


def test_format_2_has_each_chunks_times_each_spans_unit_and_each_samples_reason():
    data = bytearray((TESTS / "data/format-2.tape/example.tapeline").read_bytes())
    stated = 0
    for chunk in chunks_in(io.BytesIO(data), 4096):
        if (dtype := RECORDS.get(chunk.kind)) is None:
            continue
        count, offset = chunk.used // dtype.itemsize, chunk.offset + CHUNK_HEADER.size
        records = np.frombuffer(data, dtype, count, offset)
        if chunk.last_tick:
            assert chunk.first_tick == first_ticks(records).min()
            assert chunk.last_tick == last_ticks(records).max()
            stated += 1
        if chunk.kind == ChunkKind.SAMPLES:
            records["reason"] = SampleReason.DISK
    assert stated

    # A label's kind comes just before the length of its name. These two become a unit and a turn.
    for name, kind in ((b"pause", LabelKind.UNIT), (b"aten::relu", LabelKind.TURN)):
        for found in re.finditer(re.escape(len(name).to_bytes(4, "little") + name), bytes(data)):
            data[found.start() - 8] = kind
    Path("changed.tapeline").write_bytes(data)
    run = tapeline.load("changed.tapeline")._run
    assert set(run.events.samples.reason.tolist()) == {SampleReason.DISK}
    units = run.skeleton(0).units
    assert ((units.end_ns - units.start_ns)[units.step_count :] >= 50_000_000).tolist() == [
        True
    ] * 3
    assert len(run.skeleton(0).landmarks.marks(Landmark.TURN)) == 3


@pytest.fixture
def long_job():
    """Written by long_job.py in the same folder."""
    packed = FORMAT_1.with_name("format-1-ring.tapeline.gz")
    Path("ring.tapeline").write_bytes(gzip.decompress(packed.read_bytes()))
    return tapeline.load("ring.tapeline")


def test_a_ring_of_format_1_opens_whole(long_job):
    assert column(long_job, "select code from health order by 1") == ["died", "paused", "ring"]
    numbers = column(
        long_job, "select args.number::int from spans where name = 'filler' order by id"
    )
    assert numbers == list(range(numbers[0], 3000))
    assert 0 < numbers[0] < 2900
    assert rows(long_job, "select name, line from spans where not finished order by id") == [
        ("until the pause", 39),
        ("until the kill", 46),
    ]
    work = "select name, device, dur_ns from spans where kind = 'kernel' order by id desc limit 1"
    assert rows(long_job, work) == [("encode", "dsp:0", 2_000_000)]
    assert long_job.summary().data["overhead"]["events"][0]["event"] == "span"


def documented(page):
    """For each heading that is a name in code, the first two cells of its table's rows."""
    sections = re.findall(r"^#+ `([^`]+)`\n(.*?)(?=^#|\Z)", (DOCS / page).read_text(), re.M | re.S)
    return {name: re.findall(r"^\| (`.*?`) \| (.*?) \|", text, re.M) for name, text in sections}


def test_the_tables_are_as_the_manual_says():
    trace = tapeline.load(FORMAT_1)
    expected = {
        table: {name: kind for names, kind in cells for name in re.findall(r"\w+", names)}
        for table, cells in documented("tables.md").items()
    }
    tables = column(trace, "show tables")
    found = {table: {n: t for n, t, *_ in rows(trace, f"describe {table}")} for table in tables}
    assert found == expected


def test_the_json_of_each_verb_is_as_the_manual_says(long_job):
    trace = tapeline.load(FORMAT_1)
    summary, memory = trace.summary().data, trace.memory().data
    found = {f"top --by {by}": trace.top(by).data[0] for by in RANKINGS} | {
        "summary": summary,
        "summary.steps": summary["steps"],
        "summary.overhead": (overhead := long_job.summary().data["overhead"]),
        "summary.overhead.events": overhead["events"][0],
        "where": (where := long_job.where().data[0]),
        "where.verdict": where["verdict"],
        "tree": (tree := trace.tree().data),
        "tree.calls": tree["calls"][0],
        "lines": trace.lines().data[0],
        "memory": memory,
        "memory.peak": memory["peak"],
        **{f"memory.peak.by_{k}": memory["peak"][f"by_{k}"][0] for k in ("role", "line", "module")},
        "memory.curve": memory["curve"][0],
    }
    manual = dict(
        re.findall(r"^\| `([^`]+)` \| .*? \| (.*) \|$", (DOCS / "json.md").read_text(), re.M)
    )
    for name, example in found.items():
        assert list(example) == re.findall(r"`(\w+)`", manual[name]), name


@pytest.mark.parametrize(
    "command", ["summary", "tree", "lines", "memory", *(f"top --by {by}" for by in RANKINGS)]
)
def test_each_verb_fits_80_columns(command, copied):
    shown = verb(*command.split(), "copy.tape").stdout.splitlines()
    assert len(shown) > 1
    assert max(map(len, shown)) <= 80


def test_json_equals_the_python_result():
    shown = cli("summary", FORMAT_1, "--json").stdout
    assert json.loads(shown) == tapeline.load(FORMAT_1).summary().data


def test_sql_prints_rows():
    query = (
        "select name, shapes, 0.5 as half, null as nothing from "
        "spans where name = 'aten::relu' limit 1"
    )
    assert cli_json("sql", FORMAT_1, query) == [
        {"name": "aten::relu", "shapes": [[2, 8]], "half": 0.5, "nothing": None}
    ]
    assert cli("sql", FORMAT_1, query).stdout.split("\n")[1].split() == [
        "aten::relu",
        "[[2,8]]",
        "0.5",
        "NULL",
    ]
    assert cli_json("sql", FORMAT_1, "from health") == []


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("selec 1", "selec"),
        ("select nme from spans", "nme"),
        ("from span", "The tables are processes, spans"),
        ("select name::int from spans", "onver"),
        (" ", "empty"),
    ],
)
def test_wrong_sql_gets_one_line(query, message):
    assert message in refusal("sql", FORMAT_1, query)


def test_wrong_sql_raises_our_error():
    with pytest.raises(tapeline.Error, match="nme"):
        tapeline.load(FORMAT_1).sql("select nme from spans")


def test_wrong_arguments_get_one_line():
    assert "Choose from op, shape" in refusal("top", FORMAT_1, "--by", "colour")
    assert "Choose from program.py" in refusal("lines", FORMAT_1, "other.py")


def test_what_is_no_trace_gets_one_line(copied):
    Path("empty").mkdir()
    Path("notes.txt").write_text("hello")
    assert "does not exist" in refusal("summary", "missing.tape")
    assert "holds no" in refusal("summary", "empty")
    assert "not a trace" in refusal("summary", "notes.txt")
    assert "Unpack" in refusal("summary", shutil.make_archive("packed", "gztar", ".", "copy.tape"))
    data = copied.read_bytes()
    copied.write_bytes(data[:8] + b"\3" + data[9:])
    assert "format 3" in refusal("summary", "copy.tape")
    copied.unlink()
    Path(f"{copied}.gz").write_bytes(gzip.compress(data))
    assert "gunzip" in refusal("summary", "copy.tape")


def test_a_renamed_tape_its_file_and_a_folder_of_tapes_all_open(copied):
    count = "select count(*) from spans"
    expected = value(tapeline.load(FORMAT_1), count)
    upper = copied.rename(copied.with_name(copied.name.upper()))
    assert [value(tapeline.load(path), count) for path in ("copy.tape", upper)] == [expected] * 2
    shutil.copytree("copy.tape", "the same again.tape")
    with tapeline.profile("second.TAPE", sample=False), tapeline.span("one more"):
        pass
    assert value(tapeline.load("."), count) == expected + 1


def test_a_tape_that_is_cut_short_gives_what_it_holds_and_says_so(copied):
    data = copied.read_bytes()
    for length in (len(data) - 5000, data.rindex(b"CHNK")):
        copied.write_bytes(data[:length])
        trace = tapeline.load("copy.tape")
        assert column(trace, "select code from health") == ["cut_short"]
        assert value(trace, "select count(*) from spans") > 0
    assert "cut_short" in cli("top", "copy.tape").stderr


def test_an_unknown_kind_of_chunk_is_skipped(copied):
    chunk = b"CHNK" + b"".join(number.to_bytes(4, "little") for number in (99, 4096, 100))
    copied.write_bytes(copied.read_bytes() + chunk.ljust(4096, b"\0"))
    assert tapeline.load("copy.tape").top().data == tapeline.load(FORMAT_1).top().data


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(12))
def test_damage_gives_a_result_or_our_error(copied, seed):
    chance, data = random.Random(seed), bytearray(copied.read_bytes())
    written = [at for at, byte in enumerate(data) if byte]
    for at in chance.sample(written, 40):
        data[at + chance.randrange(4)] = chance.randrange(256)
    copied.write_bytes(data)
    with contextlib.suppress(tapeline.Error):
        trace = tapeline.load("copy.tape")
        assert "ran for" in str(trace.summary())
        assert json.dumps([trace.lines().data, trace.memory().data])


def test_an_empty_recording_answers_every_verb():
    with tapeline.profile(sample=False, memory=False) as recording:
        pass
    trace = recording.trace
    assert [trace.top(by).data for by in RANKINGS] == [[]] * len(RANKINGS)
    assert "no spans" in str(trace.top())
    assert "0 spans" in str(trace.summary())
    assert "no lines" in str(trace.lines())


def test_markup_in_a_name_stays_text_in_a_notebook():
    with tapeline.profile() as recording, tapeline.span("<img src=x>[bold]"):
        pass
    page = recording.trace.summary()._repr_html_()
    assert "&lt;img src=x&gt;[bold]" in page
    assert "<img" not in page


def test_tables_are_built_when_asked_for_and_say_so():
    said = []
    token = progress.listener.set(lambda activity, _: said.append(activity))
    try:
        trace = tapeline.load(FORMAT_1)
        trace.sql("select name from spans")
        assert any("spans" in activity for activity in said)
        assert not any("allocations" in activity for activity in said)
        trace.sql("from allocations")
        assert any("allocations" in activity for activity in said)
    finally:
        progress.listener.reset(token)


def test_reading_needs_no_torch():
    program = f"""import sys; sys.modules["torch"] = None
import tapeline; print(tapeline.load({str(FORMAT_1)!r}).summary())"""
    assert "aten::addmm" in execute(sys.executable, "-c", program).stdout


@pytest.mark.parametrize(("code", "damaged"), [(0, 0), (9, 1)])
def test_a_frame_whose_code_came_as_the_tape_ended_is_no_damage(code, damaged):
    """The recorder gives the id 0 to what it could not define, as when a worker's leader stops."""
    notes = [
        Note(1, NoteKind.CODE, (1, 1, 0), [b"train.py", b"main"]),
        Note(1, NoteKind.FRAME, (2, 0, 1, 7, 0), []),
        Note(1, NoteKind.FRAME, (3, 2, code, 451, 0), []),
    ]
    definitions = Definitions(Events(), notes, has_dropped_notes=False)
    assert definitions.damaged == damaged
    assert definitions.frames[3] == (0 if damaged else definitions.frames[2] or -1)
