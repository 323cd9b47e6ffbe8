"""The examples under transformers.Trainer and Lightning, with the stand-in in a callback."""

import re

import pytest
from support import ROOT, cli, column, rows

import tapeline

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("torch")]
EXAMPLES = ROOT / "examples"


def run(name):
    """Calls by name from the callback's table, the rest of the output, and the whole trace."""
    arguments = ("run", "-o", "run.tape", EXAMPLES / name, "--profile")
    done = cli(*arguments, env={"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""})
    table = re.findall(r"^ *(\S.*?)  .*% .* (\d+) +$", done.stdout, re.M)
    calls = {key: int(count) for key, count in table}
    trace = tapeline.load("run.tape")
    assert rows(trace, "from health") == []
    assert "by optimizer steps" in done.stderr
    profiled = "select parent.name from spans join spans parent on spans.parent_id = parent.id"
    steps = column(trace, f"{profiled} where spans.name like 'Optimizer.step#%' order by spans.id")
    assert steps == ["ProfilerStep#2", "ProfilerStep#3", "ProfilerStep#4"]
    # Which operators are the slowest depends on the machine. Their counts do not.
    window = """select name, count(*) from spans, (
            select min(start_ns) as first, max(start_ns + dur_ns) as last from spans
            where name like 'ProfilerStep#%')
        where start_ns between first and last and name in ('aten::mm', 'aten::addmm')
        group by all"""
    products = {name: count for name, count in rows(trace, window) if name in calls}
    assert len(calls) == 5
    assert products == {name: calls[name] for name in products} != {}
    return done.stdout, trace


def test_under_the_trainer_of_transformers():
    printed, trace = run("train_with_transformers.py")
    assert "GPT2LMHeadModel" in printed
    # Two batches are accumulated in each of the 8 steps.
    query = """select step, count(*) from spans
        where name = 'aten::addmm' and module = 'transformer.h.1.mlp.c_fc'
        group by all order by 1"""
    assert rows(trace, query) == [(step, 2) for step in range(8)]
    query = "select distinct phase from spans where stack[-1] like '%clip_grad.py%' and kind = 'op'"
    assert column(trace, query) == ["optimizer"]


def test_under_lightning():
    printed, trace = run("train_with_lightning.py")
    assert "encoder.0" in printed
    assert column(trace, "select count(*) from steps") == [12]
    # Lightning runs both passes inside the optimizer's step.
    source = (EXAMPLES / "train_with_lightning.py").read_text().splitlines()
    line = source.index("        code = self.encoder(batch)") + 1
    query = f"""select phase, name, count(*) from spans
        where module = 'encoder.0' and line = {line} and flops > 0 group by all order by 1"""
    assert rows(trace, query) == [("backward", "aten::mm", 12), ("forward", "aten::addmm", 12)]
    weights = 2 * (512 * 256 + 256 * 16) + 256 + 16 + 256 + 512
    query = "select sum(bytes) from allocations where role = 'parameter'"
    assert column(trace, query) == [4 * weights]
