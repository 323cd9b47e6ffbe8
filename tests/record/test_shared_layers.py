"""A layer that several parents hold is charged to the one that called it."""

import gc
import threading

import pytest
import torch
from support import column, rows, wait_until
from torch import nn
from torch.utils.checkpoint import checkpoint

import tapeline

pytestmark = pytest.mark.usefixtures("torch")

X = torch.ones(2, 4, requires_grad=True)
PRODUCT_FLOPS = 2 * 2 * 4 * 4
EACH_BLOCK = [f"blocks.{n}.shared" for n in range(4)]


class Block(nn.Module):
    def __init__(self, shared):
        super().__init__()
        self.shared, self.norm = shared, nn.LayerNorm(4)

    def forward(self, x):
        return self.norm(self.shared(x))


class Net(nn.Module):
    def __init__(self, shared=None):
        super().__init__()
        shared = nn.Linear(4, 4) if shared is None else shared
        self.blocks = nn.ModuleList(Block(shared) for _ in range(4))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class Calling(Net):
    """Runs each of its blocks in a given way."""

    def __init__(self, call, shared=None):
        super().__init__(shared)
        self.call = call

    def forward(self, x):
        for block in self.blocks:
            x = self.call(block, x)
        return x


def trained(model, x=X, passes=1):
    with tapeline.profile() as recording:
        for _ in range(passes):
            model(x).sum().backward()
    return recording.trace


def layers(trace, name="aten::addmm"):
    return column(trace, f"select module from spans where name = '{name}' order by start_ns")


def tree(trace, key):
    return {row["module"]: row[key] for row in trace.top("module").data}


def test_each_block_has_its_own_forward_and_backward_work():
    trace = trained(Net(), passes=2)
    assert layers(trace) == EACH_BLOCK * 2
    assert layers(trace, "AddmmBackward0") == EACH_BLOCK[::-1] * 2
    flops, classes = tree(trace, "flops"), tree(trace, "class_name")
    assert [flops[f"blocks.{n}"] for n in range(4)] == [2 * 3 * PRODUCT_FLOPS] * 4
    assert flops[""] == 4 * 2 * 3 * PRODUCT_FLOPS
    assert [classes[path] for path in EACH_BLOCK] == ["Linear"] * 4


def test_each_block_has_its_own_activations_and_the_weights_count_once():
    trace = trained(Net())
    held = """select module, sum(bytes) from allocations
        where module like '%shared' and role = '{}' group by 1 order by 1"""
    assert rows(trace, held.format("parameter")) == [(EACH_BLOCK[0], (4 * 4 + 4) * 4)]
    assert rows(trace, held.format("activation")) == [(path, X.nbytes) for path in EACH_BLOCK]


@pytest.mark.parametrize(
    ("call", "expected"),
    [(nn.Module.__call__, EACH_BLOCK), (Block.forward, ["blocks.*.shared"] * 4)],
    ids=["called", "by a method"],
)
def test_samples_follow_the_calls(call, expected):
    def sampled():
        tree = tapeline.load("run.tape").top("module").data
        return {row["module"] for row in tree if row["python_ns"] and "shared" in row["module"]}

    class Waits(nn.Module):
        def forward(self, x):
            y, path = x.exp(), paths.pop(0)
            wait_until(lambda: path in sampled())
            return y

    paths = list(expected)
    gc.disable()  # a collection would count as the layer's Python too
    try:
        with tapeline.profile("run.tape"):
            Calling(call, Waits())(X)
    finally:
        gc.enable()
    assert sampled() == set(expected)


def test_the_layers_inside_a_shared_one_move_with_it():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.named = nn.ModuleDict({"first": nn.Linear(4, 4)})
            self.listed = nn.ModuleList([nn.Linear(4, 4)])

        def forward(self, x):
            return nn.Sigmoid()(self.listed[0](self.named["first"](x)))

    trace = trained(Net(Experts()))
    inner = ("named.first", "listed.0")
    assert layers(trace) == [f"{path}.{name}" for path in EACH_BLOCK for name in inner]
    assert layers(trace, "aten::sigmoid") == EACH_BLOCK
    assert tree(trace, "class_name")["blocks.3.shared.listed"] == "ModuleList"


def test_a_block_that_is_entered_by_a_method():
    trace = trained(Calling(Block.forward), passes=2)
    assert layers(trace) == EACH_BLOCK * 2


def test_a_block_that_is_called_alone_or_on_another_thread():
    model = Net()
    with tapeline.profile() as recording:
        model(X)
        model.blocks[2](X)
        thread = threading.Thread(target=model.blocks[1], args=[X])
        thread.start()
        thread.join()
    assert layers(recording.trace) == [*EACH_BLOCK, EACH_BLOCK[2], EACH_BLOCK[1]]


def test_no_block_is_blamed_for_what_a_grandparent_calls():
    class Grandparent(Net):
        def forward(self, x):
            for block in self.blocks:
                x = block.norm(block.shared(x))
            return x

    trace = trained(Grandparent())
    assert layers(trace) == ["blocks.*.shared"] * 4
    assert layers(trace, "aten::layer_norm") == [f"blocks.{n}.norm" for n in range(4)]
    assert tree(trace, "flops")["blocks"] == 4 * 3 * PRODUCT_FLOPS


def test_a_layer_that_its_caller_does_not_hold_stays_with_its_owner():
    class Borrower(nn.Module):
        def forward(self, layer, x):
            return layer(x)

    class Owner(Block):
        def __init__(self, shared):
            super().__init__(shared)
            self.borrower = Borrower()

        def forward(self, x):
            return self.borrower(self.shared, x)

    shared = nn.Linear(4, 4)
    assert layers(trained(nn.Sequential(Owner(shared), Owner(shared)))) == ["0.shared", "1.shared"]


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("entry", ["__call__", "forward"])
def test_what_a_checkpoint_recomputes(entry, reentrant):
    model = Calling(lambda block, x: checkpoint(getattr(block, entry), x, use_reentrant=reentrant))
    trace = trained(model)
    assert layers(trace) == EACH_BLOCK + EACH_BLOCK[::-1]
    assert layers(trace, "AddmmBackward0") == EACH_BLOCK[::-1]


def test_tied_embeddings():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            embedding = nn.Embedding(8, 4)
            self.encoder, self.decoder = Block(embedding), Block(embedding)
            self.embedding, self.head = embedding, nn.Linear(4, 8, bias=False)
            self.head.weight = embedding.weight

        def forward(self, tokens):
            return self.head(self.embedding(tokens) + self.encoder(tokens) + self.decoder(tokens))

    trace = trained(Tied(), torch.arange(2))
    assert layers(trace, "aten::embedding") == ["embedding", "encoder.shared", "decoder.shared"]
    assert layers(trace, "aten::linear") == ["head"]
    weights = """select module from allocations
        where role = 'parameter' and model = 'Tied' and bytes = 8 * 4 * 4"""
    assert column(trace, weights) == ["encoder.shared"]


def test_a_layer_that_is_shared_after_the_first_call():
    model = Net()
    model.blocks = model.blocks[:1]
    with tapeline.profile() as recording:
        model(X)
        model.blocks.append(Block(model.blocks[0].shared))
        model(X)
    assert layers(recording.trace) == [EACH_BLOCK[n] for n in (0, 0, 1)]


def test_a_layer_that_holds_its_model_or_calls_itself():
    class Recursive(nn.Linear):
        def forward(self, x, depth=1):
            return self(super().forward(x), depth - 1) if depth else super().forward(x)

    model = Net(Recursive(4, 4))
    model.blocks[0].shared.owner = model
    assert layers(trained(model)) == [path for path in EACH_BLOCK for _ in range(2)]


@pytest.mark.filterwarnings("ignore")
def test_torchscript():
    assert layers(trained(torch.jit.script(Net()))) == EACH_BLOCK
    scripted = torch.jit.script(nn.Sequential(nn.Linear(4, 4)))
    assert layers(trained(Net(scripted))) == [f"{path}.0" for path in EACH_BLOCK]
