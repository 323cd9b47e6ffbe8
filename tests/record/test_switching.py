"""`steps`, `paused`, and the verbs `pause` and `resume`."""

import contextlib
import gc
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import MS, TAPELINE, cli, column, record, refusal, rows, value, wait_until

import tapeline
from tapeline.record import switch


@pytest.fixture(autouse=True)
def without_earlier_optimizers():
    """One that an earlier test left behind would say that this program trains."""
    gc.freeze()
    yield
    gc.unfreeze()


def steps_and_counters(trace):
    """Each step's number, and the program's own count of it."""
    return rows(
        trace,
        """select step, value::int from steps left join counters on steps.process = counters.process
        and time_ns between start_ns and start_ns + dur_ns order by step""",
    )


@pytest.mark.parametrize(
    ("steps", "expected"),
    [("3:6", [3, 4, 5]), (":2", [0, 1]), ("8:", [8, 9]), ("1:2", [1]), (" 9 : 50 ", [9])],
)
@pytest.mark.parametrize(
    "sign", ["step()", "optimizer", "two optimizers", "both", "backward", "model calls"]
)
def test_only_the_chosen_steps_are_recorded(torch, sign, steps, expected):
    model = torch.nn.Linear(3, 3)
    # With an operator after the counter, since the last model call ends with its last operator.
    model.register_forward_hook(lambda _, x, y: tapeline.counter("step", step) or 2 * y)
    count = {"optimizer": 1, "both": 1, "two optimizers": 2}.get(sign, 0)
    optimizers = [torch.optim.SGD([one], lr=0.1) for one in model.parameters()][:count]
    with tapeline.profile(steps=steps) as recording:
        for step in range(10):
            loss = model(torch.ones(step + 1, 3)).sum()
            if sign != "model calls":
                loss.backward()
            for optimizer in optimizers:
                optimizer.step()
            if sign in ("step()", "both"):
                tapeline.step()
    trace = recording.trace
    assert steps_and_counters(trace) == [(step, step) for step in expected]
    assert rows(
        trace, "select step, shapes->>'$[0][0]' from spans where name = 'aten::linear' order by id"
    ) == [(step, str(step + 1)) for step in expected]
    assert column(trace, "select name from spans where not finished") == []
    assert column(trace, "select code from health") == []


def numbers_in_part_and_whole(program, steps="10:13", **options):
    found = []
    for chosen in (steps, None):
        with tapeline.profile(steps=chosen, **options) as recording:
            program()
        found.append(steps_and_counters(recording.trace))
        assert column(recording.trace, "select code from health") == []
    return found


def counted(*steps):
    return [(step, step) for step in range(*steps)]


@pytest.mark.parametrize("engine", ["native", "kineto"])
@pytest.mark.parametrize("new", ["optimizer", "optimizer, kept", "model", "pair of optimizers"])
def test_a_new_optimizer_for_each_step_counts_as_the_same(torch, new, engine):
    def train():
        model, kept = torch.nn.Linear(2, 2), []
        for step in range(15):
            model = torch.nn.Linear(2, 2) if new == "model" else model
            groups = [[model.weight], [model.bias]] if "pair" in new else [model.parameters()]
            optimizers = [torch.optim.SGD(group, lr=0.1) for group in groups]
            kept += optimizers * ("kept" in new)
            model(torch.ones(2)).sum().backward()
            tapeline.counter("step", step)
            for optimizer in optimizers:
                optimizer.step()

    torch.optim.SGD([torch.ones(1)])  # the first imports much, which keeps it alive for a while
    assert numbers_in_part_and_whole(train, engine=engine) == [counted(10, 13), counted(15)]


def test_a_second_pair_of_optimizers_takes_over_without_losing_a_step(torch):
    def train():
        weights = [torch.ones(2, requires_grad=True) for _ in range(4)]
        optimizers = [torch.optim.SGD([weight]) for weight in weights]
        for step in range(15):
            first, second = optimizers[:2] if step < 6 else optimizers[2:]
            first.step()
            tapeline.counter("step", step)
            second.step()

    assert numbers_in_part_and_whole(train) == [counted(10, 13), counted(15)]


@settings(max_examples=15)
@given(order=st.lists(st.integers(0, 2), min_size=12, max_size=30), first=st.integers(1, 3))
def test_a_step_holds_the_same_work_in_a_part_as_in_the_whole(torch, order, first):
    optimizers = [torch.optim.SGD([torch.ones(1)]) for _ in range(3)]
    found = []
    for steps in (f"{first}:{first + 3}", None):
        with tapeline.profile(steps=steps, memory=False) as recording:
            for index, optimizer in enumerate([0, 0, *order, 0, 0]):
                tapeline.counter("index", index)
                optimizers[optimizer].step()
        found.append(set(steps_and_counters(recording.trace)))
    part, whole = found
    numbers = {step for step, _ in part}
    assert numbers
    assert part == {(step, index) for step, index in whole if step in numbers}


def test_an_optimizer_that_never_steps_leaves_the_count_to_model_calls(torch):
    model = torch.nn.Linear(2, 2)
    model.register_forward_hook(lambda _, inputs, __: tapeline.counter("step", inputs[0][0]))
    model.unused = torch.optim.SGD(model.parameters())

    def evaluate():
        for batch in torch.arange(15.0).expand(2, 15).T.unbind():
            model(batch)

    part, whole = numbers_in_part_and_whole(evaluate)
    assert (part, whole[:14]) == (counted(10, 13), counted(14))


@pytest.mark.parametrize("engine", ["native", "kineto"])
@pytest.mark.parametrize(("steps", "expected"), [("3:5", [3, 4]), ("4:", [4, 5]), (":2", [0, 1])])
def test_calls_before_training_begins_are_not_taken_for_its_steps(torch, steps, expected, engine):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    with tapeline.profile(steps=steps, engine=engine) as recording:
        for _ in range(8):
            model(torch.ones(7, 2)).exp()
        for step in range(6):
            model(torch.ones(2)).sum().backward()
            tapeline.counter("step", step)
            optimizer.step()
    trace = recording.trace
    assert steps_and_counters(trace) == [(step, step) for step in expected]
    assert value(trace, "select count(*) from spans where name = 'aten::exp'") == 8 * (
        0 in expected
    )
    if engine == "native":  # torch's profiler keeps sizes by address from one profile to the next
        made = value(trace, "select count(*) from allocations where bytes = 56")
        assert made == 24 * (0 in expected)
    assert column(trace, "select code from health") == []


def test_a_call_that_is_slow_to_reach_its_first_operator_keeps_its_number(torch):
    class Late(torch.nn.Linear):
        def forward(self, x, step):
            time.sleep(0.05 * (step == 12))
            x = super().forward(x)
            tapeline.counter("step", step)
            return x.neg()

    def infer():
        model, x = Late(2, 2), torch.ones(2)
        for step in range(13):
            model(x, step)

    assert numbers_in_part_and_whole(infer, "10:") == [counted(10, 13), counted(13)]


@pytest.mark.parametrize("at_once", [False, True])
def test_calls_on_a_pool_of_threads_are_numbered_as_they_begin(torch, at_once):
    begun = []

    class Model(torch.nn.Linear):
        def forward(self, x, step):
            x = super().forward(x)
            tapeline.counter("step", step)
            begun[step].set()
            if at_once and step < 15:
                begun[step + 1].wait()
            return x.neg()

    def serve():
        model, x = Model(2, 2), torch.ones(2)
        begun[:] = [threading.Event() for _ in range(16)]
        with ThreadPoolExecutor(1) as even, ThreadPoolExecutor(1) as odd:
            for step in range(16):
                call = (odd if step % 2 else even).submit(model, x, step)
                begun[step].wait() if at_once else call.result()

    part, whole = numbers_in_part_and_whole(serve, "6:12")
    # Calls that overlap do not follow one another, so the steps are those of one thread.
    expected = [(step - step % 2 * at_once, step) for step in range(16)]
    assert (sorted(part), sorted(whole)) == (expected[6:12], expected)


def test_one_step_is_chosen_as_it_is_for_an_export():
    with tapeline.profile(steps="2") as recording:
        for step in range(4):
            tapeline.counter("step", step)
            tapeline.step()
    assert steps_and_counters(recording.trace) == [(2, 2)]


def test_a_small_model_that_is_called_more_often_does_not_set_the_steps_numbers(torch):
    class Slow(torch.nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            tapeline.counter("step", step)
            return (x @ torch.ones(3, 1000) @ torch.ones(1000, 1000)).sum()

    scale, model, found = torch.nn.Tanh(), Slow(3, 3), []
    for steps in (None, "12:15"):
        with tapeline.profile(steps=steps) as recording, torch.no_grad():
            for step in range(16):  # noqa: B007
                model(scale(scale(scale(torch.ones(1000, 3)))))
        found.append(steps_and_counters(recording.trace))
    assert found[0][12:15] == found[1] == [(12, 12), (13, 13), (14, 14)]


@pytest.mark.parametrize("resumes_after", [0, 1])
def test_steps_keep_their_ends_when_a_recording_resumes_between_two_optimizers(
    torch, resumes_after
):
    weights = [torch.ones(2, requires_grad=True) for _ in range(2)]
    optimizers = [
        kind([w]) for kind, w in zip((torch.optim.SGD, torch.optim.Adam), weights, strict=True)
    ]
    with tapeline.profile(paused=True) as recording:
        for step in range(8):
            for index, (weight, optimizer) in enumerate(zip(weights, optimizers, strict=True)):
                tapeline.counter("step", step)
                weight.sum().backward()
                optimizer.step()
                if (step, index) == (3, resumes_after):
                    switch.turn(recording.path, True)
                    wait_until(tapeline.is_recording)
                    time.sleep(0.3)  # for the hooks, which the watching thread sets
    pairs = steps_and_counters(recording.trace)
    assert pairs[-6:] == [(step, step) for step in (5, 5, 6, 6, 7, 7)]


@pytest.mark.parametrize("threads", ["a pool", "two loops"])
def test_steps_on_several_threads_keep_their_numbers(torch, threads):
    models = [torch.nn.Linear(2, 2) for _ in range(2)]
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in models]

    def train(index, step):
        models[index](torch.ones(2)).sum().backward()
        tapeline.counter(f"step of {index}", step)
        optimizers[index].step()

    with (
        ThreadPoolExecutor(1) as first,
        ThreadPoolExecutor(1) as second,
        tapeline.profile(steps="5:8") as recording,
    ):
        for step in range(10):
            (second if threads == "a pool" and step % 2 else first).submit(train, 0, step).result()
            for inner in (2 * step, 2 * step + 1) if threads == "two loops" else ():
                second.submit(train, 1, inner).result()
    numbers = """select name[9:]::int, step, value::int from counters join steps
        on time_ns between start_ns and start_ns + dur_ns
        where (select count(distinct tid) from steps) = 1 or steps.tid = counters.tid
        order by all"""
    expected = [(0, step, step) for step in (5, 6, 7)]
    expected += [(1, step, step) for step in range(9, 14)] * (threads == "two loops")
    assert rows(recording.trace, numbers) == expected


def test_counting_model_calls_leaves_torch_compile_alone(torch, recwarn):
    graphs = []
    layers = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ReLU())
    model = torch.compile(
        layers, backend=lambda graph, _: graphs.append(1) or graph, fullgraph=True
    )
    call = torch.nn.Module._call_impl
    with tapeline.profile(steps="2:4") as recording, torch.no_grad():
        for _ in range(6):
            model(torch.ones(3))
    assert column(recording.trace, "select step from steps") == [2, 3]
    assert (graphs, torch.nn.Module._call_impl) == ([1], call)
    assert not [warning for warning in recwarn if "hook" in str(warning.message)]


@pytest.mark.parametrize("way", ["whole", "function", "in place", "each layer"])
def test_counting_model_calls_gives_the_compiler_nothing_to_compile(torch, way):
    def frames_compiled(**options):
        torch._dynamo.reset()
        before = torch._dynamo.utils.counters["frames"]["total"]
        model = call = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ReLU())
        optimizer = torch.optim.SGD(model.parameters())
        if way in ("whole", "function"):
            call = torch.compile(model if way == "whole" else lambda x: model(x), backend="eager")
        for layer in {"in place": [model], "each layer": model}.get(way, []):
            layer.compile(backend="eager")
        with tapeline.profile(**options) as recording:
            for _ in range(6):
                for _ in range(4):
                    call(torch.ones(3)).sum().backward()
                optimizer.step()
        assert column(recording.trace, "select code from health") == []
        steps = column(recording.trace, "select step from steps")
        return torch._dynamo.utils.counters["frames"]["total"] - before, steps

    frames_compiled()  # torch skips some frames for good once it has seen them
    frames, steps = frames_compiled()
    assert frames_compiled(steps="2:4") == (frames, steps[2:4])


def test_steps_that_never_come_are_reported():
    with tapeline.profile(steps="100:110") as recording:
        for _ in range(7):
            tapeline.step()
    assert column(recording.trace, "select message from health") == [
        "Steps 100:110 never came: the program ran 7."
    ]
    assert "never came" in str(recording.trace.summary())


def test_a_program_with_no_sign_of_steps_is_reported(script):
    trace = record("--steps", "2:4", script("print('no steps')"))
    assert column(trace, "select code from health") == ["steps_not_reached"]
    assert "tapeline.step()" in str(trace.summary())


def test_a_launcher_that_sees_no_steps_is_not(script):
    script("import tapeline\nfor _ in range(6): tapeline.step()", "rank.py")
    program = script("""
        import os, subprocess, sys
        for rank in "01":
            settings = {"RANK": rank, "WORLD_SIZE": "2"}
            subprocess.run([sys.executable, "rank.py"], env=os.environ | settings)
    """)
    trace = record("--steps", "2:4", program)
    assert column(trace, "select step from steps") == [2, 3, 2, 3]
    assert "never came" not in str(trace.summary()) + cli("ranks", trace.path).stdout


def test_loader_workers_follow_the_steps_of_their_parent(script):
    program = script("""
        import time, torch, tapeline
        class Data(torch.utils.data.Dataset):
            def __len__(self): return 40
            def __getitem__(self, index):
                with tapeline.span("item", index=index):
                    return torch.ones(1)
        torch.multiprocessing.set_start_method("fork")
        for batch in torch.utils.data.DataLoader(Data(), num_workers=1):
            time.sleep(0.06)
            tapeline.step()
    """)
    trace = record("--steps", "10:25", program)
    assert column(trace, "select step from steps") == list(range(10, 25))
    items = column(trace, "select args.index::int from spans where name = 'item'")
    assert 10 <= min(items) <= 22 <= max(items) < 39
    assert value(trace, "select count(*) from processes where name like 'DataLoader worker%'") == 1
    # Both sides still count batches from the start of the epoch.
    links = rows(
        trace,
        """select item.args.index::int, got.step from flows
        join spans item on item.parent_id = from_id join spans got on got.id = to_id
        where flows.kind = 'batch' and item.name = 'item'""",
    )
    assert links
    assert all(index == step for index, step in links)
    assert not list(Path("run.tape").glob("*switch"))


def test_a_workers_own_modules_and_its_parents_false_start_leave_no_trace(script):
    program = script("""
        import time, torch, tapeline
        class Data(torch.utils.data.Dataset):
            transform = torch.nn.Tanh()
            def __len__(self): return 400
            def __getitem__(self, index):
                with tapeline.span("item", index=index):
                    return self.transform(torch.ones(2))
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters())
        loader = torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork")
        for index, batch in zip(range(60), loader):
            model(batch).sum().backward()
            time.sleep(0.06)
            if index >= 30:
                optimizer.step()
    """)
    trace = record("--steps", "5:25", program)
    assert column(trace, "select step from steps") == list(range(5, 25))
    items = column(trace, "select args.index::int from spans where name = 'item'")
    assert 35 <= min(items) < max(items)
    assert column(trace, "select code from health") == []


def test_a_worker_does_not_look_for_an_optimizer_at_each_call_of_a_module(script):
    program = script("""
        import torch, tapeline
        searches, search = [], tapeline._native.objects_of_types
        tapeline._native.objects_of_types = lambda *args: searches.append(1) or search(*args)
        class Data(torch.utils.data.Dataset):
            transform = torch.nn.Tanh()
            def __len__(self): return 6
            def __getitem__(self, index):
                before = len(searches)
                self.transform(torch.ones(2))
                return len(searches) - before
        for count in torch.utils.data.DataLoader(Data(), None, num_workers=1):
            tapeline.counter("searches", count)
    """)
    trace = record("--steps", ":9", program)
    assert column(trace, "select value from counters order by time_ns")[1:] == [0] * 5


def turn(is_on):
    switch.turn("run.tape", is_on)
    wait_until(lambda: tapeline.is_recording() == is_on)
    time.sleep(0.01)
    with tapeline.record.session._lock:  # until the hooks are in place
        pass


def test_a_pause_leaves_a_gap_and_no_wrong_figure(torch):
    with tapeline.profile("run.tape", paused=True) as recording:
        old = torch.zeros(1111, dtype=torch.uint8)
        assert not tapeline.is_recording()
        for _ in range(2):
            turn(True)
            with tapeline.span("across"):
                for _ in range(4):
                    torch.ones(1).neg()
                    tapeline.step()
                freed_unseen = torch.zeros(2222, dtype=torch.uint8)
                turn(False)
                del freed_unseen
                torch.ones(1).exp()
                tapeline.step()
                time.sleep(1)
    del old
    trace = recording.trace
    names = "select name, count(*) from spans where name in ('aten::neg', 'aten::exp') group by 1"
    assert rows(trace, names) == [("aten::neg", 8)]
    # The first step after each resume began before it.
    assert column(trace, "select step from steps") == [1, 2, 3, 6, 7, 8]
    assert value(trace, "select max(dur_ns) from steps") < 900 * MS
    (first_end, _), (_, second_start) = rows(
        trace, "select start_ns + dur_ns, start_ns from spans where name = 'across' order by id"
    )
    assert second_start - first_end > 1000 * MS
    assert column(trace, "select finished from spans where name = 'across'") == [False, False]
    for size in (1111, 2222):
        query = f"select alloc_ns, free_ns from allocations where bytes = {size}"
        lives = rows(trace, f"{query} order by alloc_ns nulls first")
        assert len(lives) == 2
        assert lives[0][1] == first_end < lives[1][0]
    assert rows(trace, "select code, count from health") == [("paused", 2)]


JOB = """
    import multiprocessing, os, time, tapeline
    def work(rank):
        while not os.path.exists("end"):
            with tapeline.span("work", phase=len(os.listdir("phases"))):
                open(f"ran-{rank}-{len(os.listdir('phases'))}-{tapeline.is_recording()}", "w")
            time.sleep(0.01)
    if __name__ == "__main__":
        others = [multiprocessing.get_context(how).Process(target=work, args=(how,))
                  for how in ("fork", "spawn")]
        for other in others: other.start()
        work("main")
"""


@contextlib.contextmanager
def running(*arguments):
    with subprocess.Popen([TAPELINE, "run", "-q", "-o", "run.tape", *arguments]) as job:
        try:
            yield
        finally:
            Path("end").touch()
    assert job.returncode == 0


def test_every_process_follows_pause_and_resume(script):
    def next_phase(number, is_recording):
        Path(f"phases/{number}").touch()
        wait_until(lambda: len(list(Path().glob(f"ran-*-{number}-{is_recording}"))) == 3)
        time.sleep(0.1)
        Path(f"phases/between-{number}").touch()

    Path("phases").mkdir()
    with running("--paused", script(JOB)):
        next_phase(1, False)
        assert "tapeline resume run.tape" in cli("where", "run.tape").stdout
        assert cli("resume", "run.tape").stdout == "Resumed 3 processes.\n"
        next_phase(3, True)
        assert cli("pause", "run.tape").stdout == "Paused 3 processes.\n"
        next_phase(5, False)
    found = rows(
        tapeline.load("run.tape"),
        """select args.phase::int, count(distinct process) from spans
        where name = 'work' and args.phase::int % 2 = 1 group by 1""",
    )
    assert found == [(3, 3)]
    assert "has ended" in refusal("resume", "run.tape")


def test_pause_needs_a_tape():
    assert "holds no recording" in refusal("pause", "nothing.tape")


def test_a_paused_recording_leaves_no_callback_in_torch(script):
    program = script("""
        import gc, sys, threading, torch, tapeline
        before = list(gc.callbacks), threading.enumerate()
        with tapeline.profile(paused=True, calls=True):
            assert (list(gc.callbacks), threading.enumerate()) == before
            assert sys.getprofile() is None
            assert "shim" not in open("/proc/self/maps").read()
    """)
    assert cli("run", "-q", "--paused", program).returncode == 0
