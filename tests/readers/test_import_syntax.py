"""JSON as writers, editors, crashes and hands leave it."""

import gzip
import json
import zlib
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import column, refusal, rows, value

import tapeline
from tapeline.errors import TraceError
from tapeline.readers.chrome import limits, source
from tapeline.readers.opening import open_trace

EVENTS = [
    {"ph": "X", "name": "naïve 日本", "pid": 1, "tid": 2, "ts": 10, "dur": 20},
    {"ph": "X", "name": 'a\\"},{"b]', "pid": 1, "tid": 2, "ts": 11.5, "dur": 2.25},
    {"ph": "X", "name": "c", "pid": 1, "tid": 2, "ts": 15, "dur": 1, "args": {"l": [{}, {"a": 1}]}},
]
SPANS = [("naïve 日本", 0, 20_000), ('a\\"},{"b]', 1500, 2250), ("c", 5000, 1000)]
ARRAY = json.dumps(EVENTS, ensure_ascii=False)
OBJECT = json.dumps({"traceEvents": EVENTS}, ensure_ascii=False, indent=2)
in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def write(content, name="trace.json"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(name)


def load(content, name="trace.json"):
    return tapeline.load(write(content, name))


def spans(trace):
    return rows(trace, "select name, start_ns, dur_ns from spans order by id")


def health(trace):
    return dict(rows(trace, "select code, count from health"))


def event(name="a", ts=0, more=""):
    return f'{{"ph":"X","name":"{name}","pid":1,"tid":1,"ts":{ts},"dur":1{more}}}'


def with_nested_argument(depth):
    return "[" + event(more=',"args":{"a":' + "[" * depth + "]" * depth + "}") + ",{}]"


FORMS = {
    "array": ARRAY,
    "object": OBJECT,
    "trailing comma": ARRAY[:-1] + ",\n]",
    "leading comma": "[," + ARRAY[1:],
    "no commas": "[" + "\n".join(map(json.dumps, EVENTS)) + "]",
    "one event a line": "\n".join(map(json.dumps, EVENTS)) + "\n",
    "bom": OBJECT.encode("utf-8-sig"),
    "crlf": OBJECT.replace("\n", "\r\n"),
    "utf-16": OBJECT.encode("utf-16"),
    "utf-16 with no bom": OBJECT.encode("utf-16-be"),
    "utf-32": ARRAY.encode("utf-32"),
    "gzip": gzip.compress(OBJECT.encode()),
    "gzip of utf-16": gzip.compress(OBJECT.encode("utf-16")),
    "gzip twice": gzip.compress(gzip.compress(OBJECT.encode())),
    "gzip in two members": gzip.compress(ARRAY[:9].encode()) + gzip.compress(ARRAY[9:].encode()),
    "the key inside another": f'{{"x": {{"traceEvents": [1]}}, "traceEvents": {ARRAY}}}',
    "objects after the events": f'{{"traceEvents": {ARRAY}, "samples": [{{}}, {{"ph": "X"}}]}}',
    "numbers as text": json.dumps(
        [{**e, "ts": str(e["ts"]), "dur": str(e["dur"])} for e in EVENTS]
    ),
    "null args": json.dumps([{"args": None, **e} for e in EVENTS]),
    "exponents": ARRAY.replace("11.5", "1.15e1").replace('"pid": 1', '"pid": 1.0', 1),
}


@pytest.mark.parametrize("block", [7, 64, source.BLOCK_BYTES])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_spans_wherever_blocks_end(form, block, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_BYTES", block)
    padded = FORMS[form]
    if isinstance(padded, str):
        padded = " " * 600 + padded  # past what is read at once to tell the encoding
    events = open_trace(write(padded, "no_suffix"))
    names = [events.labels[label].name for label in events.spans.label]
    assert list(zip(names, events.spans.start_ns, events.spans.dur_ns, strict=True)) == SPANS
    assert events.spans.parent.tolist() == [-1, 0, 0]
    skipped = [("unsupported_event", 2)] if form == "objects after the events" else []
    assert [(row.code, row.count) for row in events.health] == skipped


@pytest.mark.parametrize("text", [ARRAY, json.dumps({"traceEvents": EVENTS}, ensure_ascii=False)])
def test_a_cut_at_any_byte_keeps_each_whole_event(text):
    data = text.encode()
    wholes = [json.dumps(one, ensure_ascii=False).encode() for one in EVENTS]
    for size in range(len(data)):
        if count := sum(whole in data[:size] for whole in wholes):
            events = open_trace(write(data[:size]))
            assert (len(events.spans), events.processes[0].complete) == (count, False)
            assert [row.code for row in events.health] == ["cut_short"]
        else:
            with pytest.raises(TraceError):
                open_trace(write(data[:size]))


def test_a_cut_gzip_keeps_all_that_can_be_inflated():
    data = gzip.compress(f"[{','.join(event(ts=n * 7919) for n in range(20_000))}]".encode())
    data = data[: len(data) * 2 // 3]
    trace = load(data)
    assert len(spans(trace)) == zlib.decompressobj(31).decompress(data).count(b"}") > 10_000
    assert health(trace) == {"cut_short": 1}


def test_zeros_after_a_crash_are_not_damage():
    trace = load(ARRAY[:-1].encode() + b",\n" + bytes(5000))
    assert (spans(trace), health(trace)) == (SPANS, {"cut_short": 1})


@pytest.mark.parametrize(
    ("first", "second", "apart"),
    [
        ("1712195495519689.047", "1712195495519689.048", 1),
        ("1712195495519689", "1712195495519690.1", 1100),
        ("1712195495519689.0004", "1.712195495519689002e15", 2),
        ('"1712195495519689.047"', '"1712195495519689.050"', 3),
        ("8796093022207.998", "8796093022208.001", 3),
        ("-1.5", "0.001", 1501),
    ],
)
def test_timestamps_are_exact_to_the_nanosecond(first, second, apart):
    trace = load(f"[{event(ts=first)},{event(ts=second)}]")
    assert column(trace, "select start_ns from spans order by 1") == [0, apart]


def test_the_time_base_may_follow_the_events():
    base = 1_700_000_000_000_000_001
    write(f'{{"baseTimeNanoseconds": "{base}", "traceEvents": [{event("a", 5)}]}}', "run/1.json")
    write(
        f'{{"traceEvents": [{event("b", 1)}], "baseTimeNanoseconds": {base + 9000}}}', "run/2.json"
    )
    trace = tapeline.load("run")
    assert spans(trace) == [("a", 0, 1000), ("b", 5000, 1000)]
    assert column(trace, "select distinct epoch_ns from processes") == [base + 5000]


@pytest.mark.parametrize(
    ("bad", "kept", "code"),
    [
        (event(more=',"args":{"loss":NaN}'), "a", "repaired"),
        (event(more=","), "a", "repaired"),
        (event("C:\\Users\\x"), "C:\\Users\\x", "repaired"),
        (event("\\ud800"), "\\ud800", "repaired"),
        (event("tab\there"), "tab\there", "repaired"),
        (event("caf\xe9").encode("latin-1"), "caf\\xe9", "repaired"),
        (event(more=',"args":{"a":"caf\xe9"}').encode("latin-1"), "a", "repaired"),
        (event().replace(":1}", ":-3}"), "a", "no_duration"),
        (event().replace(":1}", ":[]}"), "a", "no_duration"),
        (event('say "hi"'), None, "damaged"),
        ('{"ph":"X",\n"name":"odd"quote",\n"ts":1\n}', None, "damaged"),
        (event(ts="null"), None, "no_timestamp"),
        (event(ts='"soon"'), None, "no_timestamp"),
        (event(ts="1e300"), None, "no_timestamp"),
        (event(ts="1e999"), None, "no_timestamp"),
        ("17", None, "not_an_event"),
        ("[1]", None, "not_an_event"),
        ('{"name":"no phase"}', None, "not_an_event"),
        ('{"ph":"P","ts":1}', None, "unsupported_event"),
    ],
)
def test_one_bad_event_is_counted_and_spoils_no_other(bad, kept, code):
    bad = bad.encode() if isinstance(bad, str) else bad
    trace = load(b"[%b,\n%b,\n%b]" % (event("first", -9).encode(), bad, event("last", 9).encode()))
    assert [name for name, *_ in spans(trace)] == ["first", *[kept] * bool(kept), "last"]
    assert health(trace) == {code: 1}


def test_a_folder_names_what_it_passed_over():
    for rank in (10, 9):
        write(
            f'{{"distributedInfo": {{"rank": {rank}}}, "traceEvents": {ARRAY}}}',
            f"run/r{rank}.json",
        )
    write(gzip.compress(Path("run/r9.json").read_bytes()), "run/r9.json.gz")
    write('{"lr": 0.1}', "run/config.json")
    write("notes", "run/README.txt")
    write(b"\0\5\26\7", "run/._r9.json")
    write(ARRAY, "run/extra.trace")
    trace = tapeline.load("run")
    assert rows(trace, "select rank, source from processes") == [
        (9, "r9.json"),
        (10, "r10.json"),
        (None, "extra.trace"),
    ]
    health = dict(rows(trace, "select code, message from health"))
    assert health.pop("not_a_trace") == "config.json is JSON with no `traceEvents` list."
    assert "ranks 0-8" in health.pop("missing_ranks")
    assert health == {}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        ("hello", "is not a trace"),
        ('{"a": 1}', "no `traceEvents`"),
        ('{"traceEvents": []}', "no trace events"),
        (b"PK\x03\x04....", "archive"),
        (b"\x1f\x8b\x08 not really gzip", "gzip"),
        (f"[{event(ts=1_700_000_000_000_000_000)}]", "microseconds"),
        ("[" * 1_000_000, "200 levels"),
        ('{"a":' * 1_000_000, "200 levels"),
        (with_nested_argument(300), "200 levels"),
        (with_nested_argument(9999), "200 levels"),
    ],
    ids=lambda one: str(one)[:20],
)
def test_what_cannot_be_read_is_refused_with_the_reason(content, words):
    with pytest.raises(TraceError, match=words) as caught:
        load(content)
    assert str(caught.value).startswith("trace.json ")
    assert "\n" not in str(caught.value)


def test_the_command_refuses_a_gzip_bomb_in_one_line():
    write(gzip.compress(b"[" + b" " * (1 << 20)) + gzip.compress(b" " * (1 << 22)) * 2000)
    assert "400 times" in refusal("summary", "trace.json")


def test_an_event_may_be_large_up_to_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "EVENT_BYTES", 2 << 20)
    assert value(load(f"[{event('x' * 2_000_000)}]"), "select length(name) from spans") == 2_000_000
    for size in (2_100_000, 9_000_000):
        with pytest.raises(TraceError, match="over 2 MiB"):
            load(f"[{event('x' * size)},{event()}]")


def answers_or_refuses(content):
    try:
        trace = load(content)
    except TraceError as error:
        return "\n" not in str(error)
    tables = "spans, marks, counters, flows, allocations, device_time, steps, processes"
    for table in tables.split(", "):
        rows(trace, f"from {table}")
    return all(map(str, (trace.summary(), trace.top("shape"), trace.top("kernel"))))


@in_one_folder
@given(st.lists(st.tuples(st.integers(0, len(OBJECT)), st.binary(max_size=3)), max_size=4))
def test_no_damage_gives_a_traceback(edits):
    data = bytearray(OBJECT.encode())
    for place, replacement in edits:
        data[place : place + 1] = replacement
    assert answers_or_refuses(bytes(data))


_ODD = st.sampled_from(
    [None, True, -1, 0, 1, 2, 2**63, -(2**70), 1.5, 1e308, "", "1", "x", [], [[2]], {}]
)
_KEYS = ["correlation", "Sequence number", "Input Dims", "Input type", "Call stack", "name"]
_KEYS += ["Bytes", "Addr", "Device Type", "Device Id", "Concrete Inputs", "kind", "line", "file"]
_CATEGORIES = ["cpu_op", "kernel", "cuda_runtime", "python_function", "ac2g", "fwdbwd", "op", None]
_NAMES = ["[memory]", "aten::convolution", "ProfilerStep#1", "nn.Module: A_0", "thread_name"]
ODD_EVENTS = st.lists(
    st.fixed_dictionaries(
        {
            "ph": st.sampled_from("XXXBEbestfiCM"),
            "cat": st.sampled_from(_CATEGORIES),
            "name": st.sampled_from(_NAMES) | _ODD,
            "ts": st.integers(0, 5),
        },
        optional={
            **dict.fromkeys(["pid", "tid", "dur", "id", "id2"], _ODD),
            "args": st.dictionaries(st.sampled_from(_KEYS), _ODD) | _ODD,
        },
    ),
    min_size=1,
    max_size=12,
)


@in_one_folder
@given(ODD_EVENTS, st.sampled_from([{}, {"tapeline": {"format": 1}}]))
def test_no_odd_value_gives_a_traceback(events, header):
    assert answers_or_refuses(json.dumps({**header, "traceEvents": events}))
