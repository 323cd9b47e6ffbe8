"""A device for a test's program: the simulated one, or CUDA under `make test-gpu`.

The program must have the variables of `build.environment`.
"""

import ctypes
import os
import types

import torch

IS_REAL = os.environ.get("TAPELINE_TEST_GPU") == "1"
DEVICE = "cuda" if IS_REAL else "sim"
_PARTS = os.environ["RIG"].split()
_libraries = []


def _load(file):
    _libraries.append(ctypes.CDLL(os.path.join(os.environ["RIG_FOLDER"], file), os.RTLD_GLOBAL))
    return _libraries[-1]


def setting(name, kind=ctypes.c_int):
    """One of the stand-ins' variables. Read and write its `value`."""
    return kind.in_dll(ctypes.CDLL(None), name)


def _add_simulated_device():
    module = types.ModuleType("sim")
    module.is_available = module.is_initialized = lambda: True
    module.device_count = lambda: 2
    module.current_device = lambda: 0
    module._is_in_bad_fork = lambda: False
    module.manual_seed_all = lambda seed: None
    torch.utils.rename_privateuse1_backend("sim")
    library = _load("libsim.so")
    torch._register_device_module("sim", module)
    return library


def _pretend_to_have_cuda():
    """Just enough for torch.cuda's own initialisation to run, when `start_cuda` asks for it."""
    for file in ("libcuda.so.1", "libcupti-stand-in.so", "allocator.so"):
        _load(file)
    torch.version.cuda = "13.0"
    torch.cuda._cudart = object()
    torch.cuda._queued_calls.clear()
    torch._C._cuda_getDeviceCount = lambda: 0
    torch._C._cuda_init = lambda: setattr(setting("cuda_is_initialized"), "value", 1)


def _add_nvtx_bindings():
    library = _load("nvtx_client.so")

    def bound(function):
        return lambda *args: function(*(a.encode() if isinstance(a, str) else a for a in args))

    for name in ("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA"):
        setattr(torch.cuda.nvtx._nvtx, name, bound(getattr(library, name)))


if "sim" in _PARTS or "cupti" in _PARTS:
    _sim = _add_simulated_device()
if "cupti" in _PARTS:
    _pretend_to_have_cuda()
if "nvtx" in _PARTS and not torch.version.cuda:
    _add_nvtx_bindings()

_cycles_per_ms = 0


def start_cuda():
    """Initialise it, where there is one. The real one is warmed up, and its speed measured."""
    global _cycles_per_ms
    if IS_REAL or "cupti" in _PARTS:
        torch.cuda.init()
    if IS_REAL:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(10**9)
        start.record()
        torch.cuda._sleep(10**8)
        end.record()
        end.synchronize()
        _cycles_per_ms = 10**8 / start.elapsed_time(end)


def launch(ms, name="_Z4spinIfEvPT_", index=0):
    """Queue a kernel with no operator around it."""
    if IS_REAL:
        with torch.cuda.device(index):
            torch.cuda._sleep(int(ms * _cycles_per_ms))
    else:
        _sim.sim_launch(index, name.encode(), ctypes.c_int64(int(ms * 1e6)))


def synchronize(index=0):
    torch.accelerator.synchronize(index)


_library = torch.library.Library("rig", "DEF")
_library.define("work(Tensor x, float ms) -> ()")
_library.impl(
    "work", lambda x, ms: launch(ms, index=x.device.index), "CUDA" if IS_REAL else "PrivateUse1"
)
work = torch.ops.rig.work


class Slow(torch.autograd.Function):
    """The identity, with planted device times in both directions."""

    @staticmethod
    def forward(context, x, forward_ms, backward_ms):
        context.ms = backward_ms
        work(x, forward_ms)
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        work(gradient, context.ms)
        return gradient, None, None
