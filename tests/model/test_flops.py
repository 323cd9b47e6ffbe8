import pytest
import torch
from support import rows, value
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import tapeline
from tapeline.events import Label
from tapeline.model.flops import flops_of

pytestmark = pytest.mark.usefixtures("torch")


def ones(*shape):
    return torch.ones(shape, requires_grad=True)


def math_attention():
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        return functional.scaled_dot_product_attention(
            ones(2, 3, 5, 8), ones(2, 3, 7, 8), ones(2, 3, 7, 4)
        )


CASES = {
    "linear": lambda: nn.Linear(5, 7)(ones(2, 3, 5)),
    "broadcast matmul": lambda: ones(2, 1, 3, 4) @ ones(5, 4, 6),
    "einsum": lambda: torch.einsum("bij,bkj->bik", ones(2, 3, 4), ones(2, 5, 4)),
    "baddbmm": lambda: torch.baddbmm(ones(2, 3, 5), ones(2, 3, 4), ones(2, 4, 5)),
    "conv1d": lambda: nn.Conv1d(2, 4, 3, stride=2, dilation=2)(ones(3, 2, 17)),
    "conv2d": lambda: nn.Conv2d(3, 4, (3, 2), stride=(2, 1), padding=1)(ones(2, 3, 9, 8)),
    "conv2d, same": lambda: nn.Conv2d(3, 4, 3, padding="same")(ones(3, 9, 8)),
    "conv2d, frozen input": lambda: nn.Conv2d(3, 4, 3)(torch.ones(1, 3, 5, 5)),
    "conv3d": lambda: nn.Conv3d(2, 3, 2)(ones(1, 2, 4, 5, 6)),
    "grouped": lambda: nn.Conv2d(4, 8, 3, groups=2)(ones(2, 4, 6, 6)),
    "transposed": lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2)(ones(2, 4, 5, 5)),
    "attention": math_attention,
}


@pytest.mark.parametrize("case", CASES)
def test_forward_and_backward_equal_flop_counter_mode(case):
    with FlopCounterMode(display=False) as forward:
        output = CASES[case]().sum()
    with FlopCounterMode(display=False) as backward:
        output.backward()
    with tapeline.profile() as recording:
        CASES[case]().sum().backward()
    found = "select phase, sum(flops) from spans where flops is not null group by 1 order by 1"
    assert rows(recording.trace, found) == [
        ("backward", backward.get_total_flops()),
        ("forward", forward.get_total_flops()),
    ]


def test_the_rate_is_over_the_whole_of_the_operator():
    with tapeline.profile() as recording:
        nn.Conv2d(8, 8, 3)(ones(4, 8, 32, 32))
    rate = value(recording.trace, "select flops / dur_ns * 1e9 from spans where flops is not null")
    assert recording.trace.top("module").data[0]["flops_per_s"] == pytest.approx(rate)


def test_fused_attention_on_the_cpu():
    q = ones(1, 12, 64, 64)
    with tapeline.profile() as recording:
        functional.scaled_dot_product_attention(q, q, q).sum().backward()
    flops = "select sum(flops) from spans where phase = "
    assert value(recording.trace, flops + "'forward'") == 12_582_912
    assert value(recording.trace, flops + "'backward'") == 12_582_912 * 5 // 2


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_the_formulas_for_gpu_attention_equal_torchs(kernel):
    pytest.importorskip("torch", "2.13", "its formulas know no grouped queries")
    from torch.utils import flop_counter

    q, k, v, out = [2, 8, 5, 16], [2, 4, 7, 16], [2, 4, 7, 32], [2, 8, 5, 32]
    name = f"aten::_scaled_dot_product_{kernel}_attention"
    assert flops_of(Label("op", name, str([q, k, v]))) == flop_counter.sdpa_flop_count(q, k, v)
    backward = flops_of(Label("op", f"{name}_backward", str([out, q, k, v])))
    assert backward == flop_counter.sdpa_backward_flop_count(out, q, k, v)
