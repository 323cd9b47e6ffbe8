"""span, push, pop, mark, counter and step, with no torch."""

import asyncio
import contextlib
import dataclasses
import enum
import inspect
import json
import threading
import time
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import MS, codes, column, rows, value

import tapeline
from tapeline import _native, span

USER_SPANS = "(from spans where kind = 'user')"


def losses(trace):
    """But for what the portable recorder, which these tests also run with, always lacks."""
    always = () if _native.IS_NATIVE else ("no_operators", "no_sampler")
    return [code for code in codes(trace) if code not in always]


def parents(trace):
    return dict(
        rows(
            trace,
            f"select a.name, b.name from {USER_SPANS} a left join spans b on a.parent_id = b.id",
        )
    )


@pytest.mark.alone
def test_planted_sleeps_come_back_as_total_and_self_time():
    with tapeline.profile(sample=False) as recording:
        before = time.perf_counter_ns()
        with span("outer"):
            time.sleep(0.02)
            with span("inner"):
                time.sleep(0.03)
        elapsed = time.perf_counter_ns() - before
    (outer, outer_self), (inner, inner_self) = rows(
        recording.trace, "select dur_ns, self_ns from spans order by start_ns"
    )
    assert 50 * MS <= outer <= elapsed * 1.001
    assert inner == inner_self >= 30 * MS
    assert outer_self == outer - inner >= 20 * MS


def test_times_are_on_the_wall_clock():
    with tapeline.profile() as recording:
        time.sleep(0.05)
        before = time.time_ns()
        tapeline.mark("now")
        after = time.time_ns()
    moment = value(recording.trace, "select epoch_ns + time_ns from marks, processes")
    assert before - MS <= moment <= after + MS


def test_marks_counters_and_arguments():
    with tapeline.profile() as recording:
        with span("load", batch=3, files=("a", None), ratio=float("nan")):
            tapeline.mark("saved", path="x.pt")
        tapeline.counter("loss", 0.25)
    trace = recording.trace
    args = json.loads(value(trace, f"select args from {USER_SPANS}"))
    assert args == {"batch": 3, "files": ["a", None], "ratio": "nan"}
    assert rows(trace, "select name, args->>'path' from marks") == [("saved", "x.pt")]
    assert rows(trace, "select name, value from counters") == [("loss", 0.25)]
    assert losses(trace) == []


def test_arguments_say_what_a_thing_is_and_not_what_it_holds(torch):
    @dataclasses.dataclass
    class Batch:
        ids: object

    class Broken(dict):
        def items(self):
            raise ValueError(ids)

    ids = torch.tensor([90125, 90125])
    given = {
        "tensor": (ids, "Tensor[2]"),
        "array": (ids.numpy(), "ndarray[2]"),
        "batch": (Batch(ids), "Batch"),
        "many": ({90125}, "set[1]"),
        "raw": (b"90125", "bytes[5]"),
        "error": (ValueError(ids), "ValueError"),
        "by_tensor": ({(ids, 1): 1}, {"['Tensor[2]', 1]": 1}),
        "environment": ({"HF_TOKEN": "90125", "HOME": "/h"}, {"HF_TOKEN": "***", "HOME": "/h"}),
        "url": ("s3://me:90125@data/x", "s3://***@data/x"),
        "path": (Path("a/b.pt"), "a/b.pt"),
        "mode": (enum.Enum("Mode", {"TRAIN": ids}).TRAIN, "Mode.TRAIN"),
        "dtypes": ((ids.dtype, ids.numpy().dtype), ["torch.int64", "int64"]),
        "device": (ids.device, "cpu"),
    }
    with tapeline.profile("run.tape", source=False) as recording:
        tapeline.mark("given", **{name: pair[0] for name, pair in given.items()})
        tapeline.mark("broken", value=Broken())
    args = value(recording.trace, "select args from marks where name = 'given'")
    assert json.loads(args) == {name: pair[1] for name, pair in given.items()}
    message = value(recording.trace, "select message from health where code = 'args_dropped'")
    assert "ValueError at test_annotations.py:" in message
    assert "90125" not in message


def test_annotations_do_nothing_when_off():
    assert not tapeline.is_recording()
    with span("before"):
        tapeline.pop()
        tapeline.push("pushed before")
        tapeline.mark("m")
        tapeline.counter("c", object())
        tapeline.step()
        recording = tapeline.start(sample=False)
        assert tapeline.is_recording()
        tapeline.pop()
    assert tapeline.stop() is recording
    assert rows(recording.trace, "select name from spans union all select name from marks") == []


def test_an_exception_closes_the_span_and_passes_through():
    with tapeline.profile() as recording:
        with pytest.raises(KeyError), span("failing"):
            raise KeyError
        with span("after"):
            pass
    assert parents(recording.trace) == {"failing": None, "after": None}
    assert column(recording.trace, f"select finished from {USER_SPANS}") == [True, True]


def test_interleaved_tasks_keep_their_own_children():
    async def task(name, pause):
        with span(name):
            await asyncio.sleep(pause)
            tapeline.push(f"{name} child")
            await asyncio.sleep(0.02)
            tapeline.pop()

    async def both():
        await asyncio.gather(task("a", 0.01), task("b", 0.02))

    with tapeline.profile() as recording, span("loop"):
        asyncio.run(both())
    expected = {"loop": None, "a": "loop", "b": "loop", "a child": "a", "b child": "b"}
    assert parents(recording.trace) == expected
    times = {
        n: (d, s) for n, d, s in rows(recording.trace, "select name, dur_ns, self_ns from spans")
    }
    assert min(times["a child"][0], times["b child"][0]) >= 20 * MS
    # The two tasks overlap, and the time that they cover is taken from the loop once.
    assert 0 < times["loop"][1] <= times["loop"][0] - times["b"][0] + 1000


def test_a_suspended_generator_does_not_enclose_its_consumer():
    def produce():
        with span("producer"):
            yield
            with span("second item"):
                pass
            yield

    with tapeline.profile() as recording:
        items = produce()
        next(items)
        with span("consumer"):
            list(items)
    assert parents(recording.trace) == {
        "producer": None,
        "consumer": None,
        "second item": "producer",
    }


def test_a_context_manager_made_from_a_generator_encloses_its_block():
    @contextlib.contextmanager
    def timed():
        with span("manager"):
            yield

    @contextlib.asynccontextmanager
    async def timed_async():
        with span("async manager"):
            yield

    async def main():
        async with timed_async():
            with span("async body"):
                pass

    with tapeline.profile() as recording:
        with timed(), span("body"):
            pass
        asyncio.run(main())
    found = parents(recording.trace)
    assert (found["body"], found["async body"]) == ("manager", "async manager")


def test_decorated_functions_keep_their_kind_and_are_timed_until_done():
    @span("function", size=1)
    def function(x):
        """Doc."""
        time.sleep(0.01)
        return x

    @span("generator")
    def generator():
        time.sleep(0.01)
        return (yield 1)

    @span("coroutine")
    async def coroutine():
        await asyncio.sleep(0.01)
        return 3

    @span("async generator")
    async def async_generator():
        await asyncio.sleep(0.01)
        try:
            yield (yield 4)
        except KeyError:
            yield "caught"

    async def consume():
        items = async_generator()
        found = [await anext(items), await items.asend(5), await items.athrow(KeyError())]
        await items.aclose()
        return found

    with tapeline.profile() as recording:
        assert function(7) == 7
        items = generator()
        assert next(items) == 1
        with pytest.raises(StopIteration, match="2"):
            items.send(2)
        assert asyncio.run(coroutine()) == 3
        assert asyncio.run(consume()) == [4, 5, "caught"]
    assert (function.__name__, function.__doc__) == ("function", "Doc.")
    assert inspect.isgeneratorfunction(generator)
    assert inspect.iscoroutinefunction(coroutine)
    assert inspect.isasyncgenfunction(async_generator)
    timed = column(
        recording.trace, f"select name from {USER_SPANS} where finished and dur_ns >= 1e7"
    )
    assert sorted(timed) == ["async generator", "coroutine", "function", "generator"]


@pytest.mark.parametrize("goes_on", [True, False])
def test_a_span_can_end_on_another_thread(goes_on):
    with tapeline.profile() as recording:
        handed_over = span("handed over").__enter__()
        closer = threading.Timer(0.02, handed_over.__exit__, (None, None, None))
        closer.start()
        closer.join()
        closed = time.time_ns()
        time.sleep(0.02)
        if goes_on:
            with span("later"):
                pass
    ((tid, finished, dur_ns, end),) = rows(
        recording.trace,
        """select tid, finished, dur_ns, epoch_ns + s.start_ns + dur_ns
        from spans s, processes where s.name = 'handed over'""",
    )
    assert (tid, finished) == (threading.get_native_id(), True)
    assert dur_ns >= 20 * MS
    assert end <= closed + MS
    assert parents(recording.trace).get("later") is None


def test_one_span_object_can_be_entered_again_and_by_several_threads():
    shared = span("shared")

    def work():
        with shared, shared:
            time.sleep(0.01)

    with tapeline.profile() as recording:
        threads = [threading.Thread(target=work, name=f"worker {n}") for n in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    found = rows(
        recording.trace,
        f"select thread, count(*), count(parent_id) from {USER_SPANS} "
        "where finished and dur_ns >= 1e7 group by 1 order by 1",
    )
    assert found == [(f"worker {n}", 2, 1) for n in range(3)]


def test_declared_steps():
    with tapeline.profile() as recording:
        for _ in range(3):
            with span("work"):
                time.sleep(0.005)
            tapeline.step()
        with span("afterwards"):
            pass
    trace = recording.trace
    assert column(trace, f"select step from {USER_SPANS} order by start_ns") == [0, 1, 2, None]
    assert column(trace, "select step from steps where dur_ns >= 5e6") == [0, 1, 2]


@given(st.lists(st.text(st.characters(exclude_categories=["Cs"])), min_size=1, max_size=5))
@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_any_name_survives(names):
    names = [*names, "\0\x1b[31m'\"\\\n😀"]
    with tapeline.profile(sample=False) as recording:
        for name in names:
            with span(name, text=name):
                pass
    found = rows(recording.trace, "select name, args from spans order by id")
    assert [(name, json.loads(args)["text"]) for name, args in found] == [(n, n) for n in names]
    assert "\x1b" not in str(recording.trace.top())


@pytest.mark.stress
def test_a_lone_surrogate_is_spelled_out_and_a_huge_name_is_cut():
    with tapeline.profile(sample=False) as recording, span("bad \udc80"), span("x" * 10_000_000):
        pass
    assert column(recording.trace, "select name from spans order by id") == [
        "bad \\udc80",
        "x" * 65536,
    ]
    assert losses(recording.trace) == ["text_cut"]


trees = st.recursive(st.just([]), lambda children: st.lists(children, max_size=4), max_leaves=30)


@given(trees)
@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_any_tree_reads_back_and_its_self_times_add_up(tree):
    expected = {}

    def walk(children, name, parent):
        expected[name] = parent
        with span(name):
            for number, child in enumerate(children):
                walk(child, f"{name}.{number}", name)

    with tapeline.profile(sample=False) as recording:
        walk(tree, "root", None)
    assert parents(recording.trace) == expected
    ((total, own),) = rows(recording.trace, "select max(dur_ns), sum(self_ns) from spans")
    assert total == own


@pytest.mark.stress
def test_nesting_100_000_deep():
    with tapeline.profile(sample=False) as recording:
        for depth in range(100_000):
            tapeline.push(f"level {depth % 1000}")
        for _ in range(100_000):
            tapeline.pop()
    assert value(recording.trace, "select count(*) from spans where parent_id = id - 1") == 99_999
    whole = value(recording.trace, "select max(dur_ns) from spans")
    assert 0 < max(row["total_ns"] for row in recording.trace.top().data) <= whole


def test_a_name_must_be_a_string():
    with pytest.raises(TypeError, match="takes a name"):
        span(print)
