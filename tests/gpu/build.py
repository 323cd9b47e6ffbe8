"""Compiles the stand-ins once, into the checkout's build folder."""

import fcntl
import hashlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
FOLDER = HERE.parents[1] / "build" / "stand-ins"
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


def _build(file, source, options):
    source, stamp = HERE / f"{source}.cpp", FOLDER / f"{file}.stamp"
    flags = ["-std=c++20", "-DNDEBUG", "-fPIC", "-shared", "-w", f"-Wl,-soname,{file}"]
    command = ["c++", *flags, source, *options, "-o", file]
    inputs = b"".join(
        one.read_bytes() for one in (source, HERE / "streams.h", TORCH / "version.py")
    )
    digest = hashlib.sha256(inputs + repr(command).encode()).hexdigest()
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / f"{file}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != digest:
            subprocess.run(command, cwd=FOLDER, check=True)
            stamp.write_text(digest)


def environment(*names):
    """For a program that imports `gpu.rig`. The names are sim, cupti (with sim) and nvtx.

    Under `make test-gpu` the real device and CUPTI stand in for the first two.
    """
    names = [name for name in names if name == "nvtx" or not IS_REAL]
    for name in names:
        for recipe in _recipes(name):
            _build(*recipe)
    path = os.pathsep.join(filter(None, (str(HERE.parent), os.environ.get("PYTHONPATH"))))
    found = {"PYTHONPATH": path, "RIG": " ".join(names), "RIG_FOLDER": str(FOLDER)}
    if "nvtx" in names:
        found |= {"NVTX_INJECTION64_PATH": str(FOLDER / "nvtx_tool.so"), "NVTX_LOG": "nvtx.log"}
    return {**found, "OMP_NUM_THREADS": "1"}
