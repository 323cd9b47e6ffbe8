"""The tree of calls."""

import pytest
from device_support import Machine
from library_support import Program, ms
from support import TESTS, cli_json, refusal, verb

import tapeline

TRAIN = "train.py:9 <module>", "hf/trainer.py:10 Trainer.train"
CALL = (
    "torch/nn/modules/module.py:1 Module._wrapped_call_impl",
    "torch/nn/modules/module.py:2 Module._call_impl",
)
MODEL = (*TRAIN, *CALL, "hf/utils.py:3 checked.<locals>.wrapper", "hf/gpt.py:5 GPT.forward @:GPT")
THREAD = "std/threading.py:1 Thread._bootstrap", "std/threading.py:2 Thread.run"


def outline(trace, **options):
    calls = trace.tree(**options).data["calls"]
    return [f"{'  ' * call['depth']}{call['name']} {ms(call['total_ns'])}" for call in calls]


def training():
    linear = *CALL, "torch/nn/modules/linear.py:7 Linear.forward @fc:Linear"
    backward = *TRAIN, "torch/_tensor.py:1 Tensor.backward", "torch/autograd/__init__.py:1 backward"
    return (
        Program()
        .operator(200, *MODEL, *linear, name="aten::linear", link=1)
        .operator(400, *backward, name="MmBackward0", link=1)
        .sampled(250, *TRAIN, "hf/data.py:1 collate", reason="library", library="numpy")
        .sampled(100, *TRAIN, "hf/data.py:2 collate", reason="disk")
        .sampled(50, "train.py:10 <module>")
        .trace()
    )


def test_it_leads_from_the_users_line_through_a_library_to_operators_and_waits():
    assert outline(training()) == [
        "train.py 1000",
        "  <module> 950",
        "    Trainer.train 950",
        "      GPT.forward 600",
        "        MmBackward0 400",
        "        aten::linear 200",
        "      collate 350",
        "        library 250",
        "        disk 100",
        "  <module> 50",
        "    python 50",
    ]


def test_only_a_branch_is_indented():
    assert [line[14:] for line in str(training().tree()).split("\n")[1:-1]] == [
        "train.py",
        "├ train.py:9  in <module>",
        "│ Trainer.train  hf trainer.py:10",
        "│ ├ GPT.forward  hf gpt.py:5",
        "│ │ ├ MmBackward0 (backward)",
        "│ │ └ aten::linear",
        "│ └ collate  hf data.py:1",
        "│   ├ [native: numpy]",
        "│   └ [waiting: disk]",
        "└ train.py:10  in <module>",
        "  [python]",
    ]


def test_what_is_left_out_is_still_counted():
    assert outline(training(), percent=30) == [
        "train.py 1000",
        "  <module> 950",
        "    Trainer.train 950",
        "      GPT.forward 600",
        "        MmBackward0 400",
        "        the rest 200",
        "      collate 350",
        "  the rest 50",
    ]
    assert outline(training(), depth=1) == ["train.py 1000", "  <module> 950", "  <module> 50"]


def test_without_folding_it_has_every_frame():
    names = [line.split()[0] for line in outline(training(), fold=False)]
    assert names.count("Module._call_impl") == names.count("collate") == 2
    assert {"checked.<locals>.wrapper", "Linear.forward"} < set(names)


def test_a_chain_in_one_package_shows_its_way_in_and_its_end():
    chain = [f"hf/a.py:{n} step{n}" for n in range(5)]
    trace = Program().sampled(100, "train.py:1 main", *chain).trace()
    calls = trace.tree().data["calls"]
    assert [(call["name"], call["folded"]) for call in calls[2:4]] == [("step0", 0), ("step4", 3)]


def test_imports_are_by_package():
    def imported(path):
        return "std/importlib/_bootstrap.py:1 _find_and_load", f"{path}:1 <module>"

    inner = "train.py:1 <module>", *imported("big/__init__.py"), *imported("big/part.py")
    program = Program().sampled(60, *inner, "big/part.py:5 register")
    assert outline(program.sampled(40, *inner, *imported("other/__init__.py")).trace())[2:] == [
        "    import big 100",
        "      import other 40",
        "      the rest 60",
    ]


def test_recursion_is_counted_once_however_deep():
    program = Program()
    for depth in (1, 3000):
        walk = ["sym/a.py:1 expand", "sym/a.py:9 visit"] * depth
        program.sampled(50, "train.py:1 main", *walk, "sym/b.py:1 add")
        program.sampled(50, "train.py:1 main", *walk)
    trace = program.trace()
    assert outline(trace)[2:] == [
        "    expand 200",
        "      visit 200",
        "        add 100",
        "          python 100",
        "        python 100",
    ]
    assert "expand (recursive)" in str(trace.tree())
    assert len(outline(trace, fold=False)) > 6000


def test_a_dispatcher_is_no_recursion():
    hook = "pluggy/hooks.py:1 call"
    trace = Program().sampled(10, hook, "runner/a.py:1 loop", hook, "train.py:1 test").trace()
    assert [line.split()[0] for line in outline(trace)[1:5]] == ["call", "loop", "call", "test"]


def test_a_pools_threads_share_a_tree_without_their_idle_time():
    program = Program(("main", "pool_0", "pool_1", "monitor"))
    program.sampled(100, "train.py:1 main", reason="lock")
    for thread in (1, 2):
        program.sampled(70, *THREAD, "train.py:5 fetch", reason="network", thread=thread)
        program.sampled(30, *THREAD, "std/queue.py:1 Queue.get", reason="lock", thread=thread)
    program.sampled(100, *THREAD, "bar/a.py:1 watch", reason="sleep", thread=3)
    assert outline(program.trace()) == [
        "train.py 100",
        "  main 100",
        "    lock 100",
        "2 threads pool_* of train.py 140",
        "  fetch 140",
        "    network 140",
    ]


def test_a_backward_pass_on_autograds_thread_is_under_its_forward_line():
    program = Program(("main", "autograd")).operator(10, "train.py:1 main", link=1)
    program.operator(20, name="aten::add", thread=1)
    program.operator(70, name="MmBackward0", link=1, thread=1)
    assert outline(program.trace())[1:4] == ["  main 80", "    MmBackward0 70", "    aten::mm 10"]


def test_device_time_leads_where_there_is_some():
    def step(machine, _):
        with machine.line(1):
            machine.python(900)
            machine.kernel(100, "aten::add")
        with machine.line(2):
            machine.kernel(400, "aten::mm")

    trace = Machine(True).run(step).trace()
    calls = [call for call in trace.tree().data["calls"] if call["kind"] == "op"]
    assert [call["name"] for call in calls[:2]] == ["aten::mm", "aten::add"]
    assert calls[0]["device_ns"] == 4 * calls[1]["device_ns"]
    assert str(trace.tree()).split()[:3] == ["device", "%", "host"]


def test_an_imported_models_forward_methods_are_told_apart(shared):
    trace = tapeline.load(shared / "traces/tracelens/h100_bert_small.json.gz")
    calls = {call["name"]: call for call in trace.tree(percent=2).data["calls"]}
    classes = {row["name"]: row for row in trace.top("class").data}
    assert calls["BertAttention.forward"]["device_ns"] == classes["BertAttention"]["device_ns"] > 0
    assert not calls["BertAttention.forward"]["is_recursive"]


def test_the_verb_agrees_with_the_rankings():
    tape = TESTS / "data" / "format-2.tape"
    calls = cli_json("tree", tape, "--percent", 0)["calls"]
    ranked = {row["line"]: row["total_ns"] for row in cli_json("top", tape, "--by", "line")}
    outermost = [call for call in calls if call["depth"] == 1 and call["kind"] == "line"]
    assert outermost
    for call in outermost:
        assert call["total_ns"] == pytest.approx(ranked[call["line"]], rel=0.01, abs=100)
    assert "--percent" in verb("tree", tape).stdout


@pytest.mark.parametrize(
    ("option", "remedy"),
    [("--depth=0", "1 or more"), ("--percent=nan", "0 to 100"), ("--percent=-1", "0 to 100")],
)
def test_a_bad_option_is_refused(option, remedy):
    assert remedy in refusal("tree", TESTS / "data" / "format-2.tape", option)
