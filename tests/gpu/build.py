"""Compiles the stand-ins once, into the checkout's build folder."""

import fcntl
import functools
import hashlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
IS_REAL = os.environ.get("TAPELINE_TEST_GPU") == "1"
TORCH = Path(importlib.util.find_spec("torch").origin).parent


def nvidia(file):
    """The folder of one of NVIDIA's wheels, or of the toolkit, that has this file."""
    folders = [Path(entry, "nvidia", part) for entry in sys.path for part in _WHEELS]
    folders.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")))
    for folder in folders:
        if (folder / file).exists():
            return folder
    raise FileNotFoundError(f"{file} is missing. Install the dev dependency group.")


_WHEELS = ("cu13", "cuda_cupti", "nvtx")


def _recipes(name):
    """Each library's file, source and options, in the order in which they need each other."""
    if name == "nvtx":
        headers = f"-isystem{nvidia('include/nvtx3/nvToolsExt.h') / 'include'}"
        return [(f"{source}.so", source, [headers]) for source in ("nvtx_tool", "nvtx_client")]
    torch = [f"-isystem{TORCH / 'include'}", f"-L{TORCH / 'lib'}", "-lc10"]
    device = ("libsim.so", "device", [*torch, "-ltorch_cpu"])
    if name == "sim":
        return [device]
    cuda = [f"-isystem{nvidia('include/cuda.h') / 'include'}", "-L.", "-lsim"]
    real = nvidia("lib/libcupti.so.13") / "lib" / "libcupti.so.13"
    return [
        device,
        ("libcuda.so.1", "driver", cuda),
        ("libcupti-stand-in.so", "cupti", [*cuda, "-l:libcuda.so.1", f'-DREAL_CUPTI="{real}"']),
        (
            "allocator.so",
            "caching_allocator",
            [*torch, *cuda, "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"],
        ),
    ]


@functools.cache
def _folder():
    sources = [TORCH / "version.py", Path(__file__), *sorted(HERE.glob("*.[ch]*"))]
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources))
    folder = HERE.parents[1] / "build" / f"stand-ins-{digest.hexdigest()[:12]}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _build(file, source, options):
    with (_folder() / f"{file}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (_folder() / file).exists():
            flags = ["-std=c++20", "-DNDEBUG", "-fPIC", "-shared", "-w", f"-Wl,-soname,{file}"]
            command = ["c++", *flags, HERE / f"{source}.cpp", *options, "-o", f"{file}.partial"]
            subprocess.run(command, cwd=_folder(), check=True)
            (_folder() / f"{file}.partial").rename(_folder() / file)


def environment(*names):
    """For a program that imports `gpu.rig`. The names are sim, cupti (with sim) and nvtx.

    Under `make test-gpu` the real device and CUPTI stand in for the first two.
    """
    names = [name for name in names if name == "nvtx" or not IS_REAL]
    for name in names:
        for recipe in _recipes(name):
            _build(*recipe)
    path = os.pathsep.join(filter(None, (str(HERE.parent), os.environ.get("PYTHONPATH"))))
    found = {"PYTHONPATH": path, "RIG": " ".join(names), "RIG_FOLDER": str(_folder())}
    if "nvtx" in names:
        found |= {"NVTX_INJECTION64_PATH": str(_folder() / "nvtx_tool.so"), "NVTX_LOG": "nvtx.log"}
    return {**found, "OMP_NUM_THREADS": "1"}
