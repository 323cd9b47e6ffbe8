"""Classes of layer, and models of one class."""

from pathlib import Path

import pytest
from library_support import Program, ms
from support import line_of, record

from tapeline.analysis.time.classes import telling_classes
from tapeline.analysis.time.costs import costs_of


def layers(*entered):
    return [f"model.py:1 forward @{layer}" for layer in (":Net", *entered)]


def transformer(blocks, slowest=1, in_block=0):
    program = Program().operator(15, *layers("head:Linear"))
    for n in range(blocks):
        block, times = ("h:ModuleList", f"h.{n}:Block"), slowest if n == 2 else 1
        program.operator(4, *layers(*block, f"h.{n}.attn:Attention"))
        program.operator(2, *layers(*block, f"h.{n}.attn:Attention", f"h.{n}.attn.qkv:Linear"))
        program.operator(10 * times, *layers(*block, f"h.{n}.mlp:MLP", f"h.{n}.mlp.fc:Linear"))
        if in_block:
            program.operator(in_block, *layers(*block))
    return program.trace()


def figures(trace):
    rows = trace.top("class").data
    return [(row["name"], row["count"], ms(row["total_ns"]), ms(row["self_ns"])) for row in rows]


def test_all_attention_stands_against_all_mlp():
    trace = transformer(10)
    assert figures(trace) == [
        ("Net", 1, 175, 0),
        ("Block", 10, 160, 0),
        ("Linear", 21, 135, 135),
        ("MLP", 10, 100, 0),
        ("Attention", 10, 60, 40),
    ]
    assert trace.top("class").data[2]["modules"] == ["h.*.mlp.fc", "h.*.attn.qkv", "head"]


def test_a_layer_inside_one_of_its_class_counts_once():
    outer = "a:Stage", "a.b:Norm"
    program = Program().operator(5, *layers(outer[0])).operator(7, *layers(*outer, "a.b.c:Stage"))
    assert figures(program.trace()) == [("Net", 1, 12, 0), ("Stage", 2, 12, 12), ("Norm", 1, 7, 0)]


def test_a_class_has_its_backward_pass():
    program = Program().operator(5, *layers("fc:Linear"), link=1)
    program.operator(9, "train.py:1 main", name="MmBackward0", link=1)
    row = program.trace().top("class").data[0]
    assert (row["name"], ms(row["forward_ns"]), ms(row["backward_ns"])) == ("Linear", 5, 9)


def telling(trace):
    rows = telling_classes(costs_of(trace._run), trace._events.modules)
    return [(row.name, row.count, *row.modules, ms(row.total_ns)) for row in rows]


def test_many_like_blocks_are_told_by_their_parts():
    assert telling(transformer(30)) == [
        ("MLP", 30, "h.*.mlp", 300),
        ("Attention", 30, "h.*.attn", 180),
        ("Linear", 1, "head", 15),
    ]


def test_a_block_that_does_its_own_work_stays_whole():
    assert telling(transformer(5, in_block=20)) == [
        ("Block", 5, "h.*", 180),
        ("Linear", 1, "head", 15),
    ]


@pytest.mark.parametrize("model", [{"blocks": 3}, {"blocks": 30, "slowest": 4}], ids=str)
def test_few_blocks_or_a_slow_one_are_told_by_name(model):
    assert telling(transformer(**model)) == []


def test_models_of_one_class_say_where_each_was_made(script):
    program = script("""
        import copy, torch

        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.fc = torch.nn.Linear(4, 4)

            def forward(self, x):
                return self.fc(x.to(self.fc.weight.dtype))

        def build():
            return Net()

        student = build()  # Net
        teacher = build()  # Net#2
        average = copy.deepcopy(student)  # Net#3
        wide = Net()  # Net#4
        alone = torch.nn.Linear(4, 4)
        wide.double()
        for model in (student, teacher, average, wide, alone):
            model(torch.ones(4))  # call
    """)
    trace = record(program)
    made = {row["model"]: row["made_line"] for row in trace.top("module").data if not row["depth"]}
    names = ("Net", "Net#2", "Net#3", "Net#4")
    assert made == {name: line_of(program, name) for name in names} | {"Linear": None}
    said = " ".join(str(trace.top("module")).split())
    assert f"Net#2 was made at {Path(program).name}:{made['Net#2']};" in said

    unknown = record("--no-memory", program).top("module").data
    assert {row["made_line"] for row in unknown} == {None}
    assert {row["called_line"] for row in unknown} == {None, line_of(program, "call")}
