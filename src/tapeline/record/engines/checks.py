"""Refuses, before the job starts, the options that this machine cannot honour."""

import contextlib

from tapeline import _native
from tapeline.errors import RecordingError
from tapeline.record.config import Config, engine_of, limit_of
from tapeline.record.engines.native import why_no_shim
from tapeline.record.hooks import gpu_support


def _needs_shim(config: Config) -> bool:
    """Whether it asks for something that a recording with no operators cannot give."""
    if not engine_of(config).is_a_preference:
        return engine_of(config).uses_shim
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
    from tapeline.record.engines import shim

    _check_options(config)
    torch = shim.find_torch()
    if not torch or not engine_of(config).uses_shim:
        return
    try:
        shim.ensure_built(torch, quiet=quiet)
        wants_gpu_memory = config.memory and config.gpu != "off" and engine_of(config).writes_tape
        if wants_gpu_memory and gpu_support.torch_build("cuda") and _native.has_nvidia_driver():
            with contextlib.suppress(RecordingError):
                shim.ensure_cuda_memory_built(torch, quiet=quiet)
    except RecordingError:
        # Otherwise the process that imports torch says what it does without, if any does.
        if _needs_shim(config):
            raise
