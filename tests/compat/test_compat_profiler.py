"""The same programs under torch's profiler and under its stand-in."""

import collections
import contextlib
import gc
import gzip
import itertools
import json
import re
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import column, execute, line_of, record, rows

import tapeline
from tapeline.compat import autograd, profiler

pytestmark = pytest.mark.usefixtures("torch")
OPTIONS = dict.fromkeys(["record_shapes", "profile_memory", "with_flops"], True)
ACTIONS = ["NONE", "WARMUP", "RECORD", "RECORD_AND_SAVE"]


def training(torch, model, data):
    optimizer = torch.optim.AdamW(model.parameters())
    for (batch,) in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(data), 2):
        with torch.profiler.record_function("forward", "some arguments"):
            loss = torch.cat([model(batch), model(batch)]).square().mean()
        with profiler.record_function("backward"):
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def convolutional(torch):
    nn = torch.nn
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    training(torch, nn.Sequential(*layers, nn.Linear(36, 2)), torch.randn(4, 3, 8, 8))


def transformer(torch):
    training(torch, torch.nn.TransformerEncoderLayer(8, 2, 16), torch.randn(4, 3, 8))


def nested_ranges(torch):
    def again(depth, width):
        with profiler.record_function("again"):
            for _ in range(width):
                again(depth - 1, width) if depth else leaf()

    @profiler.record_function("leaf")
    def leaf():
        torch.ones(3).sum()

    again(3, 1)
    again(2, 2)


@pytest.fixture(scope="module", params=[convolutional, transformer, nested_ranges])
def both(request, torch):
    request.param(torch)
    profiles = []
    for module in (torch.profiler, profiler):
        gc.collect()
        with module.profile(activities=[torch.profiler.ProfilerActivity.CPU], **OPTIONS) as prof:
            request.param(torch)
            gc.collect()
        profiles.append(prof)
    return profiles


def headings(table):
    """The unit of FLOPs follows the smallest count, and so which operators are counted."""
    return re.split(r"\s\s+", re.sub(r"\w?FLOPs", "FLOPs", table.splitlines()[1].strip()))


def counts(prof):
    return {row.key: row.count for row in prof.key_averages()}


def test_events_have_the_same_names_shapes_parents_and_children(both):
    def described(prof):
        return [
            (
                event.name,
                event.cpu_parent and event.cpu_parent.name,
                [child.name for child in event.cpu_children],
                event.scope,
                event.is_user_annotation,
                None if event.is_user_annotation else flat(event.input_shapes),
            )
            for event in prof.events()
            if event.name != "[memory]"
        ]

    def flat(shapes):
        return [[] if shape and isinstance(shape[0], list) else shape for shape in shapes]

    theirs, ours = map(described, both)
    assert len(ours) > 30
    assert ours == theirs


def test_averages_have_the_same_rows_counts_and_memory(both):
    theirs, ours = (
        [
            (row.key, row.count, row.cpu_memory_usage, row.self_cpu_memory_usage)
            for row in prof.key_averages()
        ]
        for prof in both
    )
    assert sorted(ours) == sorted(theirs)
    assert [row for row in ours if row[0] != "[memory]"] == [
        row for row in theirs if row[0] != "[memory]"
    ]


def test_groups_by_shape_are_the_same(both):
    theirs, ours = (
        {
            (row.key, str(row.input_shapes)): row.count
            for row in prof.key_averages(group_by_input_shape=True)
            if not row.is_user_annotation and row.key not in ("aten::cat", "aten::stack")
        }
        for prof in both
    )
    assert ours == theirs


def test_tables_have_the_same_columns_and_top_level_rows(both):
    def shown(prof):
        by_shape = prof.key_averages(True).table(row_limit=1)
        top_level = prof.key_averages().table(top_level_events_only=True).splitlines()[5:-2]
        return headings(by_shape), sorted(row[:55].strip().split("  ")[0] for row in top_level)

    assert shown(both[1]) == shown(both[0])
    assert "# of Calls" in both[1].events().table()


@pytest.mark.parametrize("options", [{}, {"group_by_input_shape": True}])
def test_the_quick_averages_equal_those_of_the_events(both, options):
    prof = both[1]
    quick, slow = prof.key_averages(**options), prof.events().key_averages(bool(options))
    fields = ["count", "cpu_time_total", "self_cpu_time_total", "self_cpu_memory_usage", "flops"]
    quick, slow = (
        {(row.key, str(row.input_shapes), name): getattr(row, name) for row in r for name in fields}
        for r in (quick, slow)
    )
    assert quick == pytest.approx(slow, abs=1e-3)
    assert prof.total_average().count == len(prof.events())


def test_backward_nodes_have_the_sequence_numbers_of_the_same_operators(both):
    def makers(prof):
        forward = {e.sequence_nr: e.name for e in prof.events() if e.name.startswith("aten::")}
        return [(e.name, forward.get(e.sequence_nr)) for e in prof.events() if e.scope == 1]

    theirs, ours = ([pair for pair in makers(prof) if "Accumulate" not in pair[0]] for prof in both)
    assert ours == theirs


def test_the_exports_hold_the_same_events(both):
    def exported(prof, name):
        prof.export_chrome_trace(name)
        events = json.loads(Path(name).read_text())["traceEvents"]
        spans = [e for e in events if e.get("cat") in ("cpu_op", "user_annotation")]
        changes = [e["args"]["Bytes"] for e in events if e["name"] == "[memory]"]

        def tensors(args):
            inputs = zip(args.get("Input Dims", ()), args.get("Input type", ()), strict=True)
            return [one for one in inputs if one[1] not in ("", "Scalar", "ScalarList")]

        return changes, [
            (
                e["ph"],
                e["cat"],
                e["name"],
                e["tid"],
                "Sequence number" in e["args"],
                tensors(e["args"]),
            )
            for e in sorted(spans, key=lambda event: (event["ts"], -event["dur"]))
        ]

    assert exported(both[1], "ours.json") == exported(both[0], "theirs.json")


@pytest.mark.parametrize(
    "key",
    [
        *("cpu_time", "cpu_time_total", "self_cpu_time_total", "count", "flops"),
        *("cpu_memory_usage", "self_cpu_memory_usage", "device_time_total", "cuda_time"),
        *("cuda_time_total", "self_cuda_time_total", "self_cuda_memory_usage"),
    ],
)
def test_sort_keys(key, torch):
    with profiler.profile(**OPTIONS) as prof:
        torch.ones(9, 9) @ torch.ones(9, 9)
    averages = prof.key_averages()
    first = max(averages, key=lambda row: getattr(row, key.replace("cuda", "device")))
    assert averages.table(sort_by=key).splitlines()[3].split()[0] == first.key


def run_schedule(module, torch, schedule, steps, acc_events=False):
    """The action at each step, and when the handler was called with what."""
    seen = []

    def handle(prof):
        sizes = [e.input_shapes[0][0] for e in prof.events() if e.name == "aten::neg"]
        seen.append(("ready", prof.step_num, sorted(sizes), counts(prof).get("ProfilerStep*")))

    inputs = [torch.ones(step + 1) for step in range(steps)]
    options = {"record_shapes": True, "acc_events": acc_events}
    with (
        warnings.catch_warnings(action="ignore"),
        module.profile(schedule=schedule, on_trace_ready=handle, **options) as prof,
    ):
        for data in inputs:
            seen.append((prof.step_num, prof.current_action))
            data.neg()
            prof.step()
    return seen


@pytest.mark.filterwarnings("ignore:Profiler won't be using warmup")
@given(
    st.fixed_dictionaries(
        {
            **dict.fromkeys(["wait", "warmup", "repeat", "skip_first"], st.integers(0, 2)),
            "active": st.integers(1, 3),
            "skip_first_wait": st.integers(0, 1),
        }
    ),
    st.integers(0, 12),
    st.booleans(),
)
@settings(max_examples=30)
def test_schedules_act_alike(torch, arguments, steps, acc_events):
    theirs, ours = (
        run_schedule(module, torch, module.schedule(**arguments), steps, acc_events)
        for module in (torch.profiler, profiler)
    )
    assert ours == theirs


@given(st.lists(st.sampled_from(ACTIONS), min_size=1, max_size=8))
@settings(max_examples=30)
def test_a_schedule_of_any_actions_acts_alike(torch, names):
    # From here torch goes on to start a profiler that it has not prepared.
    if ("RECORD", "WARMUP") in itertools.pairwise(names):
        names = [name for name in names if name != "WARMUP"]

    def schedule(step):
        return torch.profiler.ProfilerAction[names[step]]

    theirs, ours = (
        run_schedule(module, torch, schedule, len(names) - 1)
        for module in (torch.profiler, profiler)
    )
    assert ours == theirs


def test_times_are_those_that_were_planted():
    with profiler.profile() as prof:
        began = time.perf_counter()
        with profiler.record_function("outer"):
            time.sleep(0.01)
            with profiler.record_function("inner"):
                time.sleep(0.02)
        elapsed_us = (time.perf_counter() - began) * 1e6
    outer, inner = prof.key_averages()
    assert inner.cpu_time_total >= 19_900
    assert outer.self_cpu_time_total >= 9_900
    assert outer.cpu_time_total == pytest.approx(outer.self_cpu_time_total + inner.cpu_time_total)
    assert outer.cpu_time_total <= elapsed_us * 1.01


def test_the_first_step_leaves_out_the_recorders_start():
    with profiler.profile(profile_memory=True) as prof:
        prof.step()
    query = "select start_ns = time_ns from steps, marks where name = 'profiler start'"
    assert column(prof.trace, query) == [True]


def test_flops_of_products_and_convolutions_are_torchs(torch):
    a, image, kernel = torch.ones(5, 7), torch.ones(2, 3, 8, 8), torch.ones(4, 3, 3, 3)
    totals = []
    for module in (torch.profiler, profiler):
        with module.profile(with_flops=True) as prof:
            a @ a.T, torch.conv2d(image, kernel)
        totals.append(sorted(row.flops for row in prof.key_averages() if row.flops))
    assert totals[1] == totals[0] == [2 * 5 * 7 * 5, 2 * 2 * 36 * 4 * 27]


def test_stacks_name_the_running_line_and_the_layer(torch):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    with profiler.profile(with_stack=True, with_modules=True) as prof:
        for _ in range(2):
            model(torch.ones(2))  # twice
        model(torch.ones(2)).sum().backward()  # once
    twice, once = (line_of(__file__, marker) for marker in ("twice", "once"))
    function = "test_stacks_name_the_running_line_and_the_layer"
    groups = {(row.key, row.stack[-1]): row for row in prof.key_averages(group_by_stack_n=5)}
    assert groups["aten::linear", f"{__file__}({twice}): {function}"].count == 2
    assert groups["aten::linear", f"{__file__}({once}): {function}"].count == 1
    (node,) = [event for event in prof.events() if event.name == "TBackward0"]
    assert node.stack[1] == "nn.Module: Sequential.0"
    assert "Source Location" in headings(prof.key_averages(group_by_stack_n=1).table())
    prof.export_chrome_trace("trace.json")
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    args = next(event["args"] for event in events if event["name"] == "aten::linear")
    assert args["Module Hierarchy"] == "Sequential.0"
    assert f"({twice}): {function};" in args["Call stack"]


def test_exported_stacks_need_no_flag_and_add_up():
    with profiler.profile() as prof, profiler.record_function("a nap; short"):  # nap
        time.sleep(0.01)
    prof.export_stacks("new/stacks.txt")
    ((stack, microseconds),) = map(str.split, Path("new/stacks.txt").read_text().splitlines())
    assert stack.endswith(";a_nap__short")
    assert f"({line_of(__file__, 'nap')}):_test_exported" in stack
    assert int(microseconds) == round(prof.key_averages().self_cpu_time_total)
    with pytest.warns(UserWarning, match="no event has any self_device_time_total"):
        prof.export_stacks("device.txt", "self_cuda_time_total")


def test_exporting_twice_into_a_new_folder_with_metadata(torch):
    prof = profiler.profile(custom_trace_id_callback=lambda: "mine")
    prof.add_metadata("early", 'a "quoted" \\ line\n')
    with prof:
        prof.add_metadata_json("sizes", "[1, 2]")
        torch.ones(2).exp()
    for _ in range(2):
        prof.export_chrome_trace("a/b/trace.json")
        prof.export_chrome_trace(Path("a/b/trace.json.gz"))
    plain = json.loads(Path("a/b/trace.json").read_text())
    packed = json.loads(gzip.decompress(Path("a/b/trace.json.gz").read_bytes()))
    assert plain["traceEvents"] == packed["traceEvents"]
    assert (plain["early"], plain["sizes"]) == ('a "quoted" \\ line\n', [1, 2])
    assert plain["trace_id"] == prof.get_trace_id() == "mine"
    (event,) = [event for event in plain["traceEvents"] if event["name"] == "aten::exp"]
    assert 0 < time.time() - (plain["baseTimeNanoseconds"] / 1e9 + event["ts"] / 1e6) < 300
    with pytest.raises(tapeline.Error, match=r"Cannot write a/b: Is a directory"):
        prof.export_chrome_trace("a/b")


@pytest.mark.parametrize("ours", [True, False], ids=["our handler", "torch's handler"])
def test_each_cycle_is_saved_and_leaves_no_tape(torch, tmp_path, monkeypatch, ours):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    save = (profiler if ours else torch.profiler).tensorboard_trace_handler("logs", "w", True)
    tapes, kept = [], []

    def handle(prof):
        save(prof)
        kept[:] = kept or [prof.trace]
        assert prof.trace.summary().data
        prof.events()
        tapes.append(len(list(tmp_path.glob("*.tape"))))

    plan = torch.profiler.schedule(wait=0, warmup=1, active=2)
    with contextlib.ExitStack() as stack:
        stack.callback(gc.enable)
        gc.disable()
        with profiler.profile(schedule=plan, on_trace_ready=handle) as prof:
            for _ in range(12):
                torch.ones(2).exp()
                prof.step()
        assert tapes == [1, 2, 2, 2]
        # It stopped in a warm-up step, where torch has thrown the last cycle away.
        assert counts(prof)["aten::exp"] == 2
        del prof
        query = "select step, name from spans where name like 'Profiler%' order by id"
        assert rows(kept.pop(), query) == [(0, "ProfilerStep#1"), (1, "ProfilerStep#2")]
        assert not list(tmp_path.glob("*.tape"))
    files = sorted(Path("logs").glob("w.*.pt.trace.json.gz"))
    assert [len(column(tapeline.load(file), "select step from steps")) for file in files] == [2] * 4


def test_other_threads_are_listed_and_worker_processes_are_not(torch):
    class Data:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return torch.ones(2).sin()

    with profiler.profile() as prof:
        thread = threading.Thread(target=lambda: torch.ones(2).cos())
        thread.start()
        thread.join()
        list(torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork"))
    assert [e.thread for e in prof.events() if e.name == "aten::cos"] == [thread.native_id]
    assert not {"aten::sin", "DataLoader receive"} & set(counts(prof))
    assert rows(prof.trace, "select count(*) from spans where name = 'aten::sin'") == [(2,)]


def test_a_range_that_is_open_across_a_step_or_the_stop_is_still_listed(torch):
    plan = profiler.schedule(wait=0, warmup=1, active=5)
    prof = profiler.profile(schedule=plan)
    prof.start()
    prof.step()
    with profiler.record_function("across"):
        torch.ones(1).exp()
        prof.step()
        torch.ones(1).exp()
    with profiler.record_function("open"):
        prof.stop()
    found = counts(prof)
    assert [found[key] for key in ("ProfilerStep*", "across", "open", "aten::exp")] == [2, 1, 1, 2]
    assert min(event.self_cpu_time_total for event in prof.events()) >= 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"experimental_config": object()}, "experimental_config has no effect"),
        ({"post_processing_timeout_s": 0}, "post_processing_timeout_s has no effect"),
    ],
)
def test_an_argument_with_no_effect_warns_at_the_callers_line(options, message):
    for module in (profiler, autograd):
        with pytest.warns(UserWarning, match=message) as caught:
            module.profile(**options)
        assert caught[0].filename == __file__


def test_what_cannot_be_honoured_is_said(torch):
    kinds = profiler.ProfilerActivity
    with pytest.warns(UserWarning, match="activity_filters"):
        profiler.profile(activities=[{kinds.CPU: ["CPU_OP"]}])
    with pytest.warns(UserWarning, match="MTIA is not available"):
        prof = profiler.profile(activities=[kinds.MTIA])
    with prof:
        torch.ones(1)
        for ask, message in [
            (prof.key_averages, "still running"),
            (prof.start, "started already"),
            (profiler.profile().start, "is profiling already"),
            (profiler.profile().events, "recorded nothing"),
            (lambda: prof.toggle_collection_dynamic(False, [kinds.CPU]), "Use a schedule"),
            (lambda: prof.export_memory_timeline("m.html"), r"trace\.memory"),
            (lambda: prof.add_metadata_json("key", "{oops"), "'key' is not JSON"),
            (lambda: prof.add_metadata("traceEvents", ""), "needs the key"),
            (lambda: prof.export_stacks("stacks.txt", "count"), "no metric 'count'"),
            (lambda: profiler.profile(activities=[]), "nothing to profile"),
            (lambda: profiler.profile(activities=["cpu"]), "'cpu' is not an activity"),
            (lambda: profiler.profile(schedule=lambda step: 2), "returned 2 for step 0"),
            (lambda: profiler.profile(execution_trace_observer=object()), "no execution trace"),
        ]:
            with pytest.raises(tapeline.Error, match=message):
                ask()
    assert counts(prof)["aten::ones"] == 1
    with pytest.warns(UserWarning, match="overload names"):
        prof.key_averages(group_by_overload_name=True)
    with pytest.warns(UserWarning, match="record_shapes=True"):
        prof.key_averages(group_by_input_shape=True)


def test_every_argument_of_torchs_is_known(torch):
    from inspect import signature

    for ours, theirs in [
        (profiler.profile, torch.profiler.profile),
        (profiler.profile.key_averages, torch.profiler.profile.key_averages),
        (profiler.tensorboard_trace_handler, torch.profiler.tensorboard_trace_handler),
        (autograd.profile, torch.autograd.profiler.profile),
        (autograd.emit_nvtx, torch.autograd.profiler.emit_nvtx),
    ]:
        known = list(signature(theirs).parameters)
        assert [name for name in signature(ours).parameters if name in known] == known
    if not torch.accelerator.is_available():
        assert profiler.supported_activities() == {profiler.ProfilerActivity.CPU}


def test_inside_a_recording_it_reads_its_own_part_of_that(torch):
    x = torch.ones(256)
    with tapeline.profile(calls=True) as recording, tapeline.span("around"):
        x.sin()
        with profiler.profile(profile_memory=True) as prof:
            kept = x.cos()
        del kept
        x.tan()
        (row,) = prof.key_averages()
    assert (row.key, row.cpu_memory_usage, row.cpu_parent) == ("aten::cos", 1024, None)
    query = "select name from spans where kind = 'op' order by id"
    assert column(recording.trace, query) == ["aten::sin", "aten::cos", "aten::tan"]
    for name, value in (("shapes", False), ("paused", True), ("ring", 1 << 20)):
        with tapeline.profile(**{name: value}), pytest.raises(tapeline.Error, match=name):
            profiler.profile(record_shapes=True).start()


def test_under_tapeline_run_both_get_everything(script):
    program = script("""
        import torch
        from tapeline.compat import profiler

        def show(prof):
            print(sum(row.count for row in prof.key_averages() if row.key == "aten::exp"))

        weight = torch.ones(2, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.001)
        plan = profiler.schedule(wait=1, warmup=1, active=3)
        with profiler.profile(schedule=plan, on_trace_ready=show, record_shapes=True) as prof:
            for _ in range(10):
                weight.exp().sum().backward()
                optimizer.step()
                prof.step()
        with profiler.profile() as prof:
            weight.exp()
        show(prof)
        """)
    done = execute(sys.executable, "-m", "tapeline", "run", "-q", "-o", "run.tape", program)
    assert (done.stdout.split(), done.stderr) == (["3", "3", "1"], "")
    trace = tapeline.load("run.tape")
    assert rows(trace, "select count(*) from spans where name = 'aten::exp'") == [(11,)]
    assert rows(trace, "select count(*), count(distinct process) from steps") == [(10, 1)]
    assert rows(trace, "from health") == []


def test_it_takes_over_from_a_run_that_lacks_what_it_needs(script):
    program = script("""
        import torch
        from tapeline.compat import profiler

        with profiler.profile(record_shapes=True) as prof:
            torch.ones(2).exp()
        assert prof.events()[-1].input_shapes == [[2]]
        torch.ones(2).sin()
        """)
    trace = record("--no-shapes", program)
    assert column(trace, "select code from health") == ["own_recording"]
    assert rows(trace, "select count(*) from spans where name = 'aten::sin'") == [(1,)]


def test_importing_loads_nothing_heavy_and_the_exit_removes_the_tape(tmp_path):
    code = (
        "import sys; from tapeline.compat import autograd, profiler\n"
        "autograd._enable_profiler(autograd.ProfilerState.CPU)\n"
        "print(*{'duckdb', 'numpy', 'rich', 'torch'} & set(sys.modules))"
    )
    done = execute(sys.executable, "-c", code, env={"TMPDIR": str(tmp_path)})
    assert (done.stdout, done.stderr) == ("\n", "")
    assert not list(tmp_path.iterdir())


def test_the_autograd_profile_lists_what_torchs_does(torch):
    found = []
    for module in (torch.autograd.profiler, autograd):
        with module.profile(enabled=False) as nothing:
            assert nothing is None
        with module.profile(record_shapes=True) as prof, module.record_function("range"):
            torch.ones(3, requires_grad=True).exp().sum().backward()
        assert prof.self_cpu_time_total == pytest.approx(prof.function_events[0].cpu_time_total)
        names = collections.Counter(event.name for event in prof.function_events)
        found.append((names, counts(prof), headings(str(prof)), prof.total_average().count))
    assert found[1] == found[0]
