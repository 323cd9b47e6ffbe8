"""Connects a recording to torch, whenever the program imports it."""

import contextlib
import functools
import gc
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from tapeline import _native
from tapeline.errors import RecordingError
from tapeline.layout import Role
from tapeline.record import compiler_spans, gpu_support, imports, notes, sources
from tapeline.record.config import Config, limit_of
from tapeline.record.gpu_hooks import GpuHooks
from tapeline.record.kineto import KinetoEngine
from tapeline.record.nvtx import NvtxHooks, sends_to_nvtx
from tapeline.record.patches import Patches
from tapeline.record.phase_spans import PhaseSpans

if TYPE_CHECKING:
    from tapeline.record.shim import Shim

_MISSING = "Operators, tensor memory, device work and layers' backward time are not recorded."
_BY_KINETO = "torch's own profiler can record a few steps: --engine kineto --steps 10:20."


class TorchHooks:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._patches = Patches()
        self._file = ""
        self._kineto: KinetoEngine | None = None
        self._phases: PhaseSpans | None = None
        self._why_no_operators = ""  # once known, a resume does not try again
        self._gpu = GpuHooks(config, self._patches)
        self._nvtx = NvtxHooks(config, self._patches)
        self._callbacks: dict[str, Callable[[ModuleType], None]] = {
            "torch": self._attach,
            "torch._dynamo": functools.partial(compiler_spans.time_compiling, self._patches),
            "torch._inductor.output_code": functools.partial(
                compiler_spans.time_compiled_regions, self._patches
            ),
        }

    def install(self, file: str) -> None:
        self._file = file
        self._nvtx.install()
        self._gpu.install()
        for name, callback in self._callbacks.items():
            imports.when_imported(name, callback)

    def continue_in_child(self, file: str) -> None:
        self._file = file
        if self._kineto:
            self._kineto.abandon_in_child()
        elif self._why_no_operators:
            notes.report("no_operators", self._why_no_operators)

    def flush_devices(self) -> None:
        self._gpu.flush()

    def remove(self) -> None:
        for name, callback in self._callbacks.items():
            imports.cancel(name, callback)
        self._gpu.remove()
        self._nvtx.remove()
        _native.detach_torch()
        self._patches.undo()
        if self._phases:
            self._phases.remove()
        if self._kineto:
            self._kineto.finish()

    def _attach(self, torch: ModuleType) -> None:
        notes.describe_process(torch=str(torch.__version__))
        sources.configure(self._config.source)
        self._nvtx.attach(torch)
        if not self._why_no_operators:
            try:
                return self._start_engine(torch)
            except (RecordingError, OSError) as error:
                remedy = f" {_BY_KINETO}" * (self._config.engine == "auto")
                self._why_no_operators = f"{_MISSING} {error}{remedy}"
                notes.report("no_operators", self._why_no_operators, aloud=not notes.fact("forked"))
        if self._config.engine != "nvtx":
            names_layers = bool(_native.KNOWS_FRAMES and self._config.stacks)
            if names_layers:
                _know_modules(torch)
            self._phases = PhaseSpans(torch, names_layers)

    def _start_engine(self, torch: ModuleType) -> None:
        if self._config.engine == "kineto":
            self._kineto = KinetoEngine(torch, self._config, self._patches, self._file)
        else:
            self._attach_shim(torch)

    def _attach_shim(self, torch: ModuleType) -> None:
        shim = _loaded_shim(torch)
        if sends_to_nvtx(self._config):
            _native.send_operators_to_nvtx(shim, self._config.shapes)
        if self._config.engine == "nvtx":
            return
        _know_modules(torch)
        _native.attach_torch(
            shim,
            vars(torch.Tensor.__base__)["_cdata"],
            self._config.shapes,
            self._config.memory,
        )
        # Before the tensors are adopted: a role belongs to a block that is known already.
        self._gpu.attach(torch)
        if self._config.memory:
            _adopt_tensors(torch)


def _know_modules(torch: ModuleType) -> None:
    call = getattr(torch.nn.Module, "_wrapped_call_impl", None)
    _native.know_modules(torch.nn.Module, getattr(call, "__code__", None))


def why_no_shim() -> str | None:
    """Builds it if need be, without importing torch."""
    from tapeline.record import shim

    try:
        if torch := shim.find_torch():
            _shim_for(str(torch))
    except RecordingError as error:
        return str(error)
    return None


def _needs_shim(config: Config) -> bool:
    """Whether it asks for something that a recording with no operators cannot give."""
    if config.engine != "auto":
        return config.engine != "kineto"
    return config.nvtx or config.gpu in ("cupti", "events")


def _check_options(config: Config) -> None:
    for name in () if _native.IS_NATIVE else ("paused", "ring", "max_size", "calls", "lines"):
        if getattr(config, name) and (name != "max_size" or limit_of(config)[1]):
            raise RecordingError(
                f"The option {name} needs the native recorder, and so Linux. Leave it out."
            )
    gpu_support.check(config)


def check_engine(config: Config) -> None:
    """Asking for an engine or a GPU mode where it cannot work is an error, and an early one."""
    _check_options(config)
    if _needs_shim(config) and (reason := why_no_shim()):
        raise RecordingError(reason)


def build_shims(config: Config, quiet: bool) -> None:
    """For a launcher: now, and not while the program waits in `import torch`."""
    from tapeline.record import shim

    _check_options(config)
    torch = shim.find_torch()
    if not torch or config.engine == "kineto":
        return
    try:
        shim.ensure_built(torch, quiet=quiet)
        wants_gpu_memory = config.memory and config.gpu != "off" and config.engine != "nvtx"
        if wants_gpu_memory and gpu_support.torch_build("cuda") and _native.has_nvidia_driver():
            with contextlib.suppress(RecordingError):
                shim.ensure_cuda_memory_built(torch, quiet=quiet)
    except RecordingError:
        # Otherwise the process that imports torch says what it does without, if any does.
        if _needs_shim(config):
            raise


@functools.cache
def _shim_for(torch_folder: str) -> "Shim":
    from tapeline.record import shim

    return shim.ensure_built(Path(torch_folder))


def _loaded_shim(torch: ModuleType) -> bytes:
    from tapeline.record import shim

    return os.fsencode(shim.load(_shim_for(os.path.dirname(torch.__file__ or ""))))


def _with_subclasses(base: Any) -> Iterator[type]:
    yield base
    for subclass in base.__subclasses__():
        yield from _with_subclasses(subclass)


def _adopt_tensors(torch: ModuleType) -> None:
    """Count the tensors that are alive already, and arrange to see them freed."""
    # By exact type: isinstance() would wake every lazy proxy on the heap.
    optimizers = set(_with_subclasses(torch.optim.Optimizer))
    parameters = set(_with_subclasses(torch.nn.Parameter))
    wanted = optimizers.union(_with_subclasses(torch.Tensor))
    wanted_ids = set(map(id, wanted))
    found: Any
    for found in [item for item in gc.get_objects() if id(type(item)) in wanted_ids]:
        if type(found) not in optimizers:
            _native.adopt_tensor(found, Role.PARAMETER if type(found) in parameters else Role.OTHER)
            continue
        with contextlib.suppress(AttributeError, KeyError):
            for state in list(vars(found)["state"].values()):
                for value in state.values():
                    _native.adopt_tensor(value, Role.OPTIMIZER)
