"""Work that torch hands to threads of its own keeps its line and layer."""

import threading

import pytest
import torch
from support import line_of, rows
from torch import nn

import tapeline

pytestmark = [pytest.mark.usefixtures("torch"), pytest.mark.filterwarnings("ignore")]

X = torch.ones(2, 4)


def here(marker):
    return line_of(__file__, marker)


@pytest.fixture
def _two_threads(torch):
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


class Upsample(nn.Module):
    """In doubles, this selects each item of the batch on a thread of the pool."""

    def __init__(self):
        super().__init__()
        self.up = nn.ConvTranspose2d(2, 2, 3, dtype=torch.double)

    def forward(self, x):
        return self.up(x)  # upsample


BATCH = torch.ones(32, 2, 4, 4, dtype=torch.double)


def in_pool(trace, columns):
    return rows(
        trace,
        f"""select distinct {columns} from spans where name in ('aten::select', 'aten::as_strided')
        and tid != {threading.get_native_id()} order by all""",
    )


@pytest.mark.usefixtures("_two_threads")
def test_the_intra_op_pool():
    model = nn.Sequential(Upsample(), Upsample())
    with tapeline.profile() as recording:
        for _ in range(3):
            model(BATCH)
    assert in_pool(recording.trace, "name, module, line") == [
        (name, f"{n}.up", here("upsample"))
        for name in ("aten::as_strided", "aten::select")
        for n in (0, 1)
    ]
    assert rows(recording.trace, "select step from steps") == [(0,), (1,), (2,)]


@pytest.mark.usefixtures("_two_threads")
def test_the_pool_does_not_guess_between_two_threads_that_are_in_operators():
    inside, may_leave = threading.Event(), threading.Event()

    class Stays(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            inside.set()
            may_leave.wait()
            return x

    other = threading.Thread(target=Stays.apply, args=[X])
    during, after = Upsample(), nn.Sequential(Upsample())
    with tapeline.profile() as recording:
        other.start()
        try:
            inside.wait()
            during(BATCH)
        finally:
            may_leave.set()
            other.join()
        after(BATCH)
    assert in_pool(recording.trace, "module") == [("0.up",), (None,)]


class Branch(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        x = self.fc(x)  # fc
        return x.tanh()  # tanh


class Ensemble(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList([Branch(), Branch()])
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        futures = [torch.jit.fork(branch, x) for branch in self.branches]
        return self.fc(torch.stack([torch.jit.wait(future) for future in futures]))  # join


def forked(trace, name):
    query = (
        f"select module, line, count(*) from spans where name = '{name}' group by all order by all"
    )
    return rows(trace, query)


@pytest.mark.parametrize(
    ("model", "prefix"),
    [
        (lambda: torch.jit.script(Ensemble()), ""),
        (lambda: nn.Sequential(torch.jit.script(Ensemble())), "0."),
        (lambda: torch.jit.script(nn.Sequential(Ensemble())), "0."),
    ],
    ids=["alone", "in a Python module", "in a scripted module"],
)
def test_a_forked_module_and_what_follows_the_wait(model, prefix):
    model = model()
    with tapeline.profile() as recording, torch.no_grad():
        for _ in range(20):
            model(X)
    branches = [f"{prefix}branches.{n}" for n in (0, 1)]
    assert forked(recording.trace, "aten::tanh") == [(path, here("tanh"), 20) for path in branches]
    assert forked(recording.trace, "aten::addmm") == [
        *((f"{path}.fc", here("fc"), 20) for path in branches),
        (f"{prefix}fc", here("join"), 20),
    ]
    assert len(rows(recording.trace, "from steps")) == 20


def test_a_forked_module_that_forks_and_waits_itself():
    class Outer(Ensemble):
        def __init__(self):
            super().__init__()
            self.branches = nn.ModuleList([Ensemble(), Ensemble(), Ensemble()])

    model = torch.jit.script(Outer())
    with tapeline.profile() as recording, torch.no_grad():
        for _ in range(20):
            model(X)
    linear = sorted(path for path, _ in model.named_modules() if path.endswith("fc"))
    assert [(path, calls) for path, _, calls in forked(recording.trace, "aten::linear")] == [
        (path, 20) for path in linear
    ]


def test_without_inputs_a_forked_module_counts_as_the_scripted_one():
    model = nn.Sequential(torch.jit.script(Ensemble()))
    with tapeline.profile(shapes=False) as recording, torch.no_grad():
        model(X)
    assert forked(recording.trace, "aten::addmm") == [
        ("0", here("fc"), 2),
        ("0.fc", here("join"), 1),
    ]
