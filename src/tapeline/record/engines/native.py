"""Records operators through the shim, or sends them to NVTX from it."""

import contextlib
import functools
import os
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from tapeline import _native
from tapeline.errors import RecordingError
from tapeline.record.config import Config, engine_of
from tapeline.record.engines.nvtx import sends_to_nvtx
from tapeline.record.heap import objects_of, with_subclasses
from tapeline.record.hooks.gpu import GpuHooks
from tapeline.schema.layout import Role

if TYPE_CHECKING:
    from tapeline.record.engines.shim import Shim


class NativeEngine:
    """The shim, attached to this process's torch."""

    can_pause = True

    def __init__(self, torch: ModuleType, config: Config, gpu: GpuHooks) -> None:
        shim = _loaded_shim(torch)
        if sends_to_nvtx(config):
            _native.send_operators_to_nvtx(shim, config.shapes)
        if not engine_of(config).writes_tape:
            return
        know_modules(torch)
        _native.attach_torch(
            shim, vars(torch.Tensor.__base__)["_cdata"], config.shapes, config.memory
        )
        # Before the tensors are adopted: a role belongs to a block that is known already.
        gpu.attach(torch)
        if config.memory:
            _adopt_tensors(torch)

    def continue_in_child(self) -> None:
        """The shim's callback is inherited."""

    def finish(self) -> None:
        """Every operator is in the tape already."""


def know_modules(torch: ModuleType) -> None:
    call = getattr(torch.nn.Module, "_wrapped_call_impl", None)
    _native.know_modules(torch.nn.Module, getattr(call, "__code__", None))


def why_no_shim() -> str | None:
    """Builds it if need be, without importing torch."""
    from tapeline.record.engines import shim

    try:
        if torch := shim.find_torch():
            _shim_for(str(torch))
    except RecordingError as error:
        return str(error)
    return None


@functools.cache
def _shim_for(torch_folder: str) -> "Shim":
    from tapeline.record.engines import shim

    return shim.ensure_built(Path(torch_folder))


def _loaded_shim(torch: ModuleType) -> bytes:
    from tapeline.record.engines import shim

    return os.fsencode(shim.load(_shim_for(os.path.dirname(torch.__file__ or ""))))


def _adopt_tensors(torch: ModuleType) -> None:
    """Count the tensors that are alive already, and arrange to see them freed."""
    optimizers = with_subclasses(torch.optim.Optimizer)
    parameters = with_subclasses(torch.nn.Parameter)
    for found in objects_of(optimizers | with_subclasses(torch.Tensor)):
        if type(found) not in optimizers:
            _native.adopt_tensor(found, Role.PARAMETER if type(found) in parameters else Role.OTHER)
            continue
        with contextlib.suppress(AttributeError, KeyError):
            for state in list(vars(found)["state"].values()):
                for value in state.values():
                    _native.adopt_tensor(value, Role.OPTIMIZER)
