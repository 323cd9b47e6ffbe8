"""A model has the same names whatever is put around it."""

import abc

import pytest
import torch
import torch.distributed as dist
from support import rows
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.nn.utils import parametrize

import tapeline

pytestmark = [pytest.mark.usefixtures("torch"), pytest.mark.filterwarnings("ignore")]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(4))
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return self.fc(x * self.scale)


class AbstractNet(Net, abc.ABC):
    """With a metaclass, the classes that torch derives from it claim to be from `abc`."""


class OwnDDP(DistributedDataParallel):
    def forward(self, x):
        return super().forward(x)


class OwnDataParallel(DataParallel):
    def __init__(self, module):
        super().__init__(module)
        self.loss = nn.MSELoss()


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    fully_shard(model.fc)
    return fully_shard(model)


def replicated(model):
    from torch.distributed._composable import replicate

    return replicate(model)


def parametrized(model):
    parametrize.register_parametrization(model.fc, "weight", nn.Identity())
    return parametrize.register_parametrization(model, "scale", nn.Identity())


def checkpointed(model):
    model.fc = checkpoint_wrapper(model.fc)
    return model


def compiled(model):
    """The wrapper stays, and what it holds runs as it is."""
    model.forward = torch._dynamo.disable(model.forward)
    return torch.compile(model, backend="eager")


def under_fabric(model):
    return pytest.importorskip("lightning").Fabric(accelerator="cpu", devices=1).setup(model)


@pytest.fixture(scope="module", autouse=True)
def _process_group():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def names_of(model):
    """The model, path and class of the layer that multiplies matrices."""
    with tapeline.profile() as recording:
        model(torch.ones(2, 4))
    (place,) = rows(recording.trace, "select model, module from spans where name = 'aten::linear'")
    tree = recording.trace.top("module").data
    return *place, *(row["class_name"] for row in tree if (row["model"], row["module"]) == place)


@pytest.mark.parametrize(
    "wrappers",
    [
        *([wrap] for wrap in (DistributedDataParallel, OwnDDP, DataParallel, OwnDataParallel)),
        *([wrap] for wrap in (sharded, replicated, parametrized, checkpointed, compiled)),
        [checkpoint_wrapper, OwnDDP],
        [checkpointed, sharded],
        [parametrized, replicated],
        [sharded, compiled],
        pytest.param([under_fabric], marks=pytest.mark.slow),
    ],
    ids=lambda wrappers: " ".join(wrap.__name__ for wrap in wrappers),
)
def test_names_do_not_change(wrappers):
    model = Net()
    for wrap in wrappers:
        model = wrap(model)
    assert names_of(model) == ("Net", "fc", "Linear")


def test_a_model_with_a_metaclass():
    assert names_of(sharded(AbstractNet())) == ("AbstractNet", "fc", "Linear")


class WideNet(Net):
    pass


def test_a_subclass_keeps_its_own_name():
    class DeepNet(Net):
        pass

    in_script = type("ScriptNet", (Net,), {"__module__": "__main__"})
    with_forward = type("OtherNet", (Net,), {"forward": lambda self, x: self.fc(x)})
    for kind in (WideNet, DeepNet, in_script, with_forward):
        assert names_of(replicated(kind())) == (kind.__name__, "fc", "Linear")


def test_a_child_named_module_does_not_make_a_wrapper():
    model = nn.Sequential()
    model.module = Net()
    assert names_of(model) == ("Sequential", "module.fc", "Linear")
