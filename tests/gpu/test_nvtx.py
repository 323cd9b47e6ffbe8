"""NVTX, as a tool that is injected into the process receives it."""

import sys

import pytest
from support import TAPELINE, cli, line_of, refusal, rows, value

import tapeline
from gpu.reading import Run, simulated_only

PROGRAM = """
    from torch.cuda.nvtx import range_pop, range_push

    def phase(name):
        print(0, "phase", name, file=open("nvtx.log", "a"), flush=True)

    def batches():
        with tapeline.span("suspended"):
            yield

    a = torch.ones(2, 3, requires_grad=True)
    phase("both")
    with tapeline.profile("both.tape", nvtx=True):
        with tapeline.span("layer"):
            b = torch.mm(a, a.T)
        b.sum().backward()
        tapeline.mark("saved")
        list(batches())

    phase("unordered")
    with tapeline.profile(engine="nvtx", shapes=False):
        first, second = (torch.profiler.record_function(name) for name in ("first", "second"))
        first.__enter__(), second.__enter__()
        first.__exit__(None, None, None), second.__exit__(None, None, None)
        torch.ones(2).exp()

    phase("own")
    with tapeline.profile("own.tape", nvtx=True):
        range_pop()
        range_push("outer")
        with torch.cuda.nvtx.range("inner {}", 1):
            torch.ones(2)
        handle = torch.cuda.nvtx.range_start("handed over")
        range_pop()
        thread = threading.Thread(target=torch.cuda.nvtx.range_end, args=(handle,))
        thread.start(), thread.join()
        torch.cuda.nvtx.mark("moment")

    class Hooks:
        record = is_finished = elapsed = synchronize = print
        push = mark = lambda self, text: facts.setdefault("hooks", []).append(text)
        pop = lambda self: self.push("pop")

    phase("registered")
    tapeline.register_device("fpga", Hooks())
    with tapeline.profile(engine="nvtx", shapes=False), tapeline.span("job"):
        tapeline.mark("half")
        torch.empty(2)

    phase("off")
    with tapeline.profile(gpu="off"), tapeline.span("quiet"):
        torch.ones(2)
"""


def received(folder):
    """The calls of each phase of the program."""
    phases = {"": []}
    calls = phases[""]
    for line in (folder / "nvtx.log").read_text().splitlines():
        _, call, text = line.split(" ", 2)
        if call == "phase":
            calls = phases[text] = []
        else:
            calls.append(f"{call} {text}".strip())
    return phases


def is_balanced(calls):
    return sum(call.startswith("push") for call in calls) == calls.count("pop") > 0


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("nvtx"), PROGRAM, "nvtx")


def test_operators_and_spans_go_out_as_well_as_into_the_tape(run):
    calls = received(run.folder)["both"]
    assert calls[0] == "push layer"
    assert is_balanced(calls)
    forward = next(call for call in calls if call.startswith("push aten::mm"))
    name, number, sizes = forward.split(", ", 2)
    assert (name, sizes) == ("push aten::mm", "sizes = [[2, 3], [3, 2]]")
    assert f"push MmBackward0, {number}, sizes = [[2, 2]]" in calls
    assert calls[-3:] == ["mark saved", "start suspended", "end 1"]
    assert run.read("both.tape").named("aten::mm")[0].parent.name == "layer"


def test_ranges_that_end_out_of_order_leave_the_stack_whole(run):
    calls = received(run.folder)["unordered"]
    assert is_balanced(calls)
    assert is_balanced(calls[: next(n for n, call in enumerate(calls) if "aten::ones" in call)])
    assert not [call for call in calls if "sizes" in call]


def test_the_programs_own_ranges_become_spans_and_reach_the_tool_once(run):
    tape = run.read("own.tape")
    (ones,) = tape.named("aten::ones")
    assert (ones.parent.name, ones.parent.parent.name) == ("inner 1", "outer")
    assert tape.named("handed over")[0].end_ns > tape.named("outer")[0].end_ns
    assert len(tape.points("moment")) == 1
    calls = received(run.folder)["own"]
    assert [calls.count(call) for call in ("push outer", "start handed over", "mark moment")] == [
        1
    ] * 3


@simulated_only
def test_ranges_of_the_nvtx_package_become_spans(script):
    program = script("""
        import os, nvtx, tapeline

        @nvtx.annotate()
        def load():
            with nvtx.annotate("read", domain="io"), tapeline.span("mine"):  # read
                nvtx.mark("opened")

        nvtx.pop_range()
        handle = nvtx.start_range("whole")
        load()
        nvtx.end_range(handle), nvtx.end_range(handle)
        os.system("printenv NVTX_INJECTION64_PATH")
    """)
    assert cli("run", "-q", "-o", "run.tape", program).stdout == ""
    trace = tapeline.load("run.tape")
    nesting = """select a.name, b.name from spans a join spans b on b.parent_id = a.id
        where b.kind = 'user' order by b.id"""
    assert rows(trace, nesting) == [("whole", "load"), ("load", "read"), ("read", "mine")]
    assert value(trace, "select line from spans where name = 'read'") == line_of(program, "read")
    assert value(trace, "select name from marks") == "opened"


def test_a_registered_device_gets_the_ranges_too(run):
    assert run.facts["hooks"] == ["job", "half", "aten::empty", "pop", "pop"]


def test_nothing_goes_out_unless_asked(run):
    assert received(run.folder)["off"] == []


def test_the_nvtx_engine_follows_the_program_and_writes_no_tape(tmp_path):
    program = """
        if not os.fork():
            torch.ones(2).cos()
            os._exit(0)
        os.wait()
        tapeline.span("mine")(torch.ones(2).exp)()
    """
    launcher = (TAPELINE, "run", "--engine", "nvtx", "--", sys.executable)
    done = Run(tmp_path, program, "nvtx", launcher=launcher).done
    names = {call.partition(",")[0] for call in received(tmp_path)[""]}
    assert {"push mine", "push aten::exp", "push aten::cos"} <= names
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "facts.json",
        "nvtx.log",
        "program.py",
    ]
    assert "tapeline" not in done.stderr


@simulated_only
def test_the_nvtx_engine_says_what_it_cannot_do(script, capsys):
    program = script("raise SystemExit(3)")
    assert "no tool is collecting" in cli("run", "--engine=nvtx", program, status=3).stderr
    assert "nothing would go to x.tape" in refusal("run", "--engine=nvtx", "-o", "x.tape", program)
    assert "ring needs one" in refusal("run", "--engine=nvtx", "--ring=8MB", program)
    assert "needs the native engine" in refusal("run", "--engine=kineto", "--nvtx", program)
    with tapeline.profile(engine="nvtx") as recording:
        pass
    assert "no tool is collecting" in capsys.readouterr().err
    with pytest.raises(tapeline.Error, match="writes no tape"):
        recording.trace  # noqa: B018
