"""How much work a step or a model's call holds, with the shim and without."""

import collections
import gc
import json
import threading
import time
import weakref

import numpy as np
import pytest
from point_support import points
from support import codes, column, record

import tapeline
from tapeline.errors import ArgumentError, RecordingError
from tapeline.events import SpanFlag
from tapeline.events.kinds import Kind
from tapeline.record.engines import native

Batch = collections.namedtuple("Batch", "mode shape dtype items")


def batches(tape):
    events, found = points(tape, Kind.BATCH)
    labels = [events.labels[label] for label in found.label]
    return [
        Batch(one.name, *json.loads(one.shapes or "[null]"), *json.loads(one.dtypes or "[null]"), n)
        for one, n in zip(labels, found.value.tolist(), strict=True)
    ]


@pytest.fixture(params=["shim", "no shim", "kineto"])
def profile(request, torch, monkeypatch):
    def refuse(_):
        raise RecordingError("There is no compiler.")

    if request.param == "no shim":
        monkeypatch.setattr(native, "_loaded_shim", refuse)
    engine = "kineto" if request.param == "kineto" else "auto"
    return lambda **options: tapeline.profile("run.tape", engine=engine, **options)


@pytest.fixture
def model(torch):
    class TakesAnything(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.x = torch.nn.Linear(2, 2), torch.ones(99, 2)

        def forward(self, *args, **keywords):
            return self.layer(self.x)

    return TakesAnything()


def test_the_input_is_found_among_the_arguments(torch, profile, model):
    class Encoding(collections.UserDict):
        def __getitem__(self, key):
            raise AssertionError("the program's code was run")

    x, ids, labels = torch.ones(5, 7), torch.ones(6, 9).long(), torch.ones(4).long()
    image, scalar = torch.ones(3, 8, 8), torch.tensor(0.5)
    of_x, of_ids = ([5, 7], "float32", 5), ([6, 9], "int64", 6)
    calls = [
        ((x, ids), {}, of_x),
        (("text", None, ids), {"y": x}, of_ids),
        ((), {"labels": labels, "attention_mask": x, "input_ids": ids}, of_ids),
        ((), {"cache_position": labels, "input_ids": None, "inputs_embeds": x}, of_x),
        ((), {"labels": labels, "mask": x}, ([4], "int64", 4)),
        (({"label": labels, "image": x},), {}, of_x),
        ((Encoding(token_type_ids=x, input_ids=ids),), {}, of_ids),
        (((x, labels), 0), {}, of_x),
        (([x, labels], 0), {}, of_x),
        (([x, torch.ones(5, 1)],), {}, of_x),
        (([image, torch.ones(3, 9, 9)],), {}, ([3, 8, 8], "float32", 2)),
        (([x, torch.ones(6, 7)],), {}, ([5, 7], "float32", 2)),
        (([ids] * 40,), {}, ([6, 9], "int64", 40)),
        ((scalar, x), {}, of_x),
        ((scalar,), {}, ([], "float32", 1)),
        ((torch.ones(7).bfloat16(),), {}, ([7], "bfloat16", 1)),
        ((torch.nn.Parameter(x),), {}, of_x),
        ((torch.ones(0, 3),), {}, ([0, 3], "float32", 0)),
        ((torch.nested.nested_tensor([x, x], layout=torch.jagged),), {}, (None, None, 0)),
        (([], {}, [[x]], {1: 2}), {}, (None, None, 0)),
        ((), {}, (None, None, 0)),
    ]
    with profile():
        for args, keywords, _ in calls:
            model(*args, **keywords)
    assert batches("run.tape") == [("training", *expected) for _, _, expected in calls]
    assert "internal_error" not in codes(tapeline.load("run.tape"))


def test_each_call_has_the_mode_of_its_moment(torch, profile, model):
    x = torch.ones(2, 2)
    scripted = torch.jit.script(torch.nn.Linear(2, 2))
    compiled = torch.compile(torch.nn.Linear(2, 2), backend="eager")
    compiled(x), compiled.eval()(x)
    modes = [True, True, False, False, True]
    with profile():
        for called in (model, scripted, compiled, torch.nn.DataParallel(model)):
            for mode in modes:
                getattr(called, "module", called).training = mode
                called(x)
        for mode in modes:  # each is likely to get the address of the last
            torch.nn.ReLU().train(mode)(x)
    assert [one.mode == "training" for one in batches("run.tape")] == modes * 5


def test_without_shapes_only_the_count_is_kept(torch, profile, model):
    with profile(shapes=False):
        model(torch.ones(5, 7))
    assert batches("run.tape") == [("training", None, None, 5)]


def test_the_arguments_are_left_alone(torch, profile, model):
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, *args, **keywords):
            seen.append(function)

    x = torch.ones(5, 7).as_subclass(Watched)
    alive = weakref.ref(x)
    with profile():
        gc.disable()
        try:
            model({"x": x})
            del x
            assert (alive(), seen) == (None, [])
        finally:
            gc.enable()
    assert batches("run.tape") == [("training", [5, 7], "float32", 5)]


def test_a_batch_comes_just_before_its_call(torch, model):
    with tapeline.profile("run.tape"):
        for size in range(1, 5):
            model(torch.ones(size, 2))
    events, found = points("run.tape", Kind.BATCH)
    calls = events.spans.take(events.spans.has(SpanFlag.STARTS_MODEL_CALL))
    assert found.value.tolist() == [1, 2, 3, 4]
    assert (found.time_ns <= calls.start_ns).all()
    assert (found.time_ns[1:] > calls.start_ns[:-1]).all()
    assert found.thread.tolist() == calls.thread.tolist()


def test_another_thread_may_change_the_arguments_and_the_module(torch, profile, model):
    images, named, done = [torch.ones(3, 2, 2)], {"x": torch.ones(1, 2)}, threading.Event()
    spare = torch.ones(3, 2, 2)

    def change():
        while not done.is_set():
            images[:] = [spare] * 50
            images[1:] = []
            for changed in (named, vars(model)):
                changed.update(dict.fromkeys(range(50)))
                for key in range(50):
                    del changed[key]
            time.sleep(0)

    thread = threading.Thread(target=change)
    with profile():
        thread.start()
        for _ in range(100):
            model(images), model(named)
        done.set()
        thread.join()
    found = batches("run.tape")
    assert {one.items for one in found[::2]} <= {1, 50}
    assert found[1::2] == [("training", [1, 2], "float32", 1)] * 100


def test_a_step_says_how_many_items_it_had():
    with tapeline.profile("run.tape"):
        for items in (32, None, np.int64(7), 2.5, 0):
            tapeline.step(items=items)
        tapeline.step()
    assert points("run.tape", Kind.STEP)[1].value.tolist() == [32, 0, 7, 2.5, 0, 0]


def test_bad_items_are_refused_and_no_tensor_is_read(torch):
    bad = (-1, float("nan"), float("inf"), 10**400, "3", [3], torch.tensor(3))
    with tapeline.profile() as recording:
        for items in bad:
            with pytest.raises(ArgumentError, match="items"):
                tapeline.step(items=items)
    assert column(recording.trace, "select name from spans where kind = 'op'") == []


def test_bad_items_do_not_stop_a_program_that_runs_without_tapeline(script):
    trace = record(script("import tapeline\nfor items in (4, -1): tapeline.step(items=items)"))
    assert points("run.tape", Kind.STEP)[1].value.tolist() == [4, 0]
    assert codes(trace) == ["bad_counter"]


def test_items_do_not_break_a_compiled_graph(torch):
    @torch.compile(backend="eager", fullgraph=True)
    def double(x):
        tapeline.step(items=len(x))
        return 2 * x

    with tapeline.profile():
        assert double(torch.ones(3)).tolist() == [2, 2, 2]
