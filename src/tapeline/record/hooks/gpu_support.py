"""Which GPU modes this machine can give. Nothing here imports torch or initialises a device.

Each `why_no_...` returns None when the mode works, and else a sentence that says why not.
"""

import contextlib
import glob
import os
import re
import sys
from types import ModuleType

from tapeline import _native
from tapeline.errors import RecordingError
from tapeline.record import devices
from tapeline.record.config import Config, engine_of

UNPROVEN = (
    "GPU recording is tested on a simulated device only; "
    'engine="kineto" (torch\'s own profiler) is the proven path.'
)


def check(config: Config) -> None:
    """Raise if the options ask for what is not there. `auto` asks for nothing."""
    if config.nvtx or engine_of(config).sends_to_nvtx:
        _refuse("Cannot send NVTX ranges", why_no_nvtx())
    if config.gpu == "cupti":
        _refuse("Cannot record with CUPTI", why_no_cupti())
        torch = sys.modules.get("torch")
        # Only then is it safe to try: before, trying could initialise CUDA.
        if torch and torch.cuda.is_initialized() and engine_of(config).uses_shim:
            _refuse("Cannot record with CUPTI", _why_taken())
    if config.gpu == "events":
        _refuse("Cannot record device events", why_no_events())


def _refuse(what: str, reason: str | None) -> None:
    if reason:
        raise RecordingError(f"{what}: {reason}")


def why_no_nvtx() -> str | None:
    if _native.has_nvtx():
        return None
    if not _native.IS_NATIVE:
        return "this tapeline has no native recorder, which needs Linux."
    return (
        "tapeline was built without NVTX's headers. Install nvidia-nvtx, and then tapeline again."
    )


def why_no_cupti() -> str | None:
    reason = load_cupti()
    if not reason and not torch_build("cuda"):
        reason = "this Python has no torch that was built with CUDA"
    return reason and f'{reason}. With gpu="auto", tapeline records what it can.'


def _why_taken() -> str | None:
    # A recording that the environment asked for has it, and is about to give way.
    if _native.is_recording():
        return None
    reason = _native.start_cupti()
    _native.stop_cupti(False)
    return reason and f'{reason}. Use gpu="events".'


def why_no_events() -> str | None:
    torch = sys.modules.get("torch")
    kind = accelerator(torch) if torch else _likely_accelerator()
    if kind == "cuda" and not torch_build("hip") and not _native.has_nvidia_driver():
        kind = None
    if kind or devices.registered:
        return None
    return (
        'torch has no GPU or other device here. With gpu="auto", tapeline times any device '
        "that the program adds later."
    )


def accelerator(torch: ModuleType) -> str | None:
    """The type of device that this torch was built or extended for.

    `torch.accelerator` is not asked. Its first call takes locks in C++, and a process that was
    forked during that call, as a DataLoader's worker may be, would wait for them for ever.
    """
    extension = str(torch._C._get_privateuse1_backend_name())
    is_there = {
        extension: extension != "privateuseone",  # its name until a backend claims it
        "cuda": torch._C._has_cuda,
        "xpu": getattr(torch._C, "_has_xpu", False),
        "mps": torch._C._has_mps,
        "hpu": "hpu" in vars(torch),
    }
    return next(filter(is_there.get, is_there), None)


def _likely_accelerator() -> str | None:
    from importlib.metadata import entry_points

    if torch_build("cuda") or torch_build("hip"):
        return "cuda"
    if torch_build("xpu"):
        return "xpu"
    return next((backend.name for backend in entry_points(group="torch.backends")), None)


def torch_build(platform: str) -> str | None:
    """The version of cuda, hip or xpu that torch was built with."""
    if torch := sys.modules.get("torch"):
        return getattr(torch.version, platform, None)
    from tapeline.record.engines import shim

    with contextlib.suppress(OSError):
        if folder := shim.find_torch():
            text = (folder / "version.py").read_text()
            found = re.search(rf"^{platform}\b[^=\n]*= *['\"](.+)['\"]", text, re.M)
            return found[1] if found else None
    return None


def load_cupti() -> str | None:
    return _native.load_cupti(os.fsencode(_find_cupti()))


def _find_cupti() -> str:
    """The copy that torch has loaded, if any: two copies in one process would clash."""
    with contextlib.suppress(OSError), open("/proc/self/maps", errors="surrogateescape") as maps:
        if loaded := re.search(r" (/.*/libcupti[-.][^/\n]*so[.\d]*)$", maps.read(), re.M):
            return loaded[1]
    name = f"libcupti.so.{(torch_build('cuda') or '13').partition('.')[0]}"
    toolkit = os.environ.get("CUDA_HOME") or "/usr/local/cuda"
    patterns = [
        os.path.join(glob.escape(entry), "nvidia", "*", "lib") for entry in sys.path if entry
    ]
    patterns += [
        os.path.join(glob.escape(toolkit), part) for part in ("lib64", "extras/CUPTI/lib64")
    ]
    found = (path for pattern in patterns for path in glob.glob(os.path.join(pattern, name)))
    return next(found, name)
