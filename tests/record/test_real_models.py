"""Models from `transformers`, at their real sizes, beside torch.profiler and in Perfetto."""

import collections

import pytest
import torch
from support import perfetto, rows, value

import tapeline

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("torch")]


def training(model, **inputs):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)

    def work():
        for _ in range(2):
            optimizer.zero_grad()
            model(**inputs).loss.backward()
            optimizer.step()

    return work, 2


@pytest.fixture(scope="module")
def gpt2():
    import transformers

    return transformers.GPT2LMHeadModel(transformers.GPT2Config())


@pytest.fixture
def gpt2_training(gpt2):
    tokens = torch.arange(32)[None]
    return training(gpt2.train(), input_ids=tokens, labels=tokens)


@pytest.fixture
def gpt2_generation(gpt2):
    settings = {"min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    return lambda: gpt2.eval().generate(torch.arange(1, 9)[None], **settings), 6


@pytest.fixture
def resnet50():
    import transformers

    model = transformers.ResNetForImageClassification(transformers.ResNetConfig())
    return training(model, pixel_values=torch.randn(2, 3, 64, 64), labels=torch.tensor([0, 1]))


@pytest.mark.parametrize("job", ["gpt2_training", "gpt2_generation", "resnet50"])
def test_counts_steps_attribution_and_export(job, request, shared):
    work, steps = request.getfixturevalue(job)
    work()
    with torch.profiler.profile() as theirs:
        work()
    with tapeline.profile() as recording:
        work()
    trace = recording.trace
    names = [event.name() for event in theirs.profiler.kineto_results.events()]
    expected = collections.Counter(name for name in names if name.startswith("aten::"))
    calls = {row["name"]: row["calls"] for row in trace.top().data}
    assert {name: count for name, count in calls.items() if name.startswith("aten::")} == expected
    assert value(trace, "select count(*) from steps") == steps
    ((known, whole),) = rows(
        trace,
        """select sum(self_ns) filter (line is not null and module is not null), sum(self_ns)
        from spans where kind = 'op' and phase in ('forward', 'backward')""",
    )
    assert known >= 0.95 * whole
    operators = "select count(*) as count from slice where name like 'aten::%'"
    assert perfetto(shared, trace.export("run.json"), operators) == [[{"count": expected.total()}]]
