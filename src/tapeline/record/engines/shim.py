"""Compiles the torch shim against the user's torch, once, into a per-user cache."""

import functools
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tapeline import _native
from tapeline.errors import RecordingError
from tapeline.record import notes
from tapeline.record.engines import shim_cache

_SOURCE = Path(_native.__file__).with_name("shim_source")
_OLDEST_TORCH = (2, 1)
_FLAGS = [
    "-std=c++20",
    "-O2",
    "-DNDEBUG",
    "-fPIC",
    "-shared",
    "-fvisibility=hidden",
    "-fno-plt",
    "-w",
]


# Set where a running job must not wait for the compiler: what to say if the cache has no shim.
why_not_built = ""


class Shim(NamedTuple):
    path: Path
    code: bytes  # as checked: the file can change at any moment


def find_torch() -> Path | None:
    """The folder of the torch that this Python would import. Does not import it."""
    spec = importlib.util.find_spec("torch")
    return Path(spec.origin).parent if spec and spec.origin else None


def find_compiler() -> list[str] | None:
    """The command in CXX, else the first C++ compiler on the PATH."""
    try:
        named = shlex.split(os.environ.get("CXX", ""))
    except ValueError:  # a quote is left open
        return None
    candidates = [named] if named else [["c++"], ["g++"], ["clang++"]]
    return next((command for command in candidates if shutil.which(command[0])), None)


def ensure_built(torch: Path, *, quiet: bool = False) -> Shim:
    return _ensure_built(torch, "shim", lambda: ["-ltorch_cpu"], quiet)


def ensure_cuda_memory_built(torch: Path, *, quiet: bool = False) -> Shim:
    """The shim that watches CUDA's caching allocator."""

    def options() -> list[str]:
        libraries = _folder_with(torch, "lib", "libc10.so")
        # torch's wheels leave the generated header out of builds that have no CUDA.
        found = ["-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"]
        found += [f"-isystem{folder}" for folder in _cuda_headers(torch)]
        return found + ["-lc10_cuda"] * (libraries / "libc10_cuda.so").exists()

    return _ensure_built(torch, "cuda_memory", options, quiet)


@functools.cache
def load(shim: Shim) -> str:
    """The name to give to the native recorder. torch must be imported."""
    try:
        return shim_cache.load(*shim)
    except OSError as error:
        raise RecordingError(
            f"Cannot load the torch shim: {error}. Remove {shim.path} to build it again."
        ) from None


def _cuda_headers(torch: Path) -> list[Path]:
    """NVIDIA's wheels split the headers among them, and torch does not depend on all of those."""
    roots = [torch.parent, *(Path(entry) for entry in sys.path if entry)]
    in_wheels = ("nvidia/cu13", "nvidia/cuda_runtime", "nvidia/cuda_nvcc", "triton/backends/nvidia")
    candidates = [root / folder for folder in in_wheels for root in roots]
    candidates += [Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")]
    candidates += Path(sys.prefix).glob("targets/*")
    folders = []
    for header in ("cuda_runtime_api.h", "crt/host_defines.h"):
        holders = (one / "include" for one in candidates if (one / "include" / header).exists())
        if not (folder := next(holders, None)):
            raise RecordingError(
                f"CUDA's header {header} was not found. Set CUDA_HOME to a CUDA toolkit, "
                "or install triton, which has a copy."
            )
        folders.append(folder)
    return folders


def _ensure_built(torch: Path, name: str, options: Callable[[], list[str]], quiet: bool) -> Shim:
    if not _native.IS_NATIVE:
        raise RecordingError("This tapeline has no native recorder, which needs Linux.")

    def build(output: Path) -> None:
        if why_not_built:
            raise RecordingError(why_not_built)
        _build(torch, name, output, library.with_suffix(".log"), options(), quiet)

    try:
        library = shim_cache.path_of(f"{name}-{_build_key(torch)}.so")
        return Shim(library, shim_cache.fill(library, build))
    except OSError as error:
        raise RecordingError(
            f"Cannot build the torch shim: {error}. Set TAPELINE_CACHE to a writable folder."
        ) from None


def _build_key(torch: Path) -> str:
    digest = hashlib.sha256(repr((sys.version, os.uname().machine, _FLAGS)).encode())
    for source in (torch / "version.py", *sorted(_SOURCE.glob("*/*"))):
        digest.update(source.read_bytes())
    for name in ("libc10.so", "libtorch_cpu.so"):
        digest.update(b"%d " % (_folder_with(torch, "lib", name) / name).stat().st_size)
    return digest.hexdigest()[:24]


def _folder_with(torch: Path, folder: str, file: str) -> Path:
    # Wheels keep headers and libraries in the package; conda-forge and Debian, in the prefix.
    for root in (torch, Path(sys.prefix), *torch.parents):
        if (root / folder / file).exists():
            return root / folder
    raise RecordingError(f"The torch in {torch} has no {folder}/{file}. Reinstall torch.")


def _build(
    torch: Path, name: str, output: Path, log: Path, options: list[str], quiet: bool
) -> None:
    version = re.search(r"__version__ = .(\d+)\.(\d+)", (torch / "version.py").read_text())
    if version and (int(version[1]), int(version[2])) < _OLDEST_TORCH:
        raise RecordingError(
            f"The native recorder needs torch {'.'.join(map(str, _OLDEST_TORCH))} or newer, "
            f"and this is {version[1]}.{version[2]}. Upgrade torch."
        )
    compiler = find_compiler()
    if not compiler:
        named = os.environ.get("CXX")
        cause = f"CXX names {named}, which was not found" if named else "none was found"
        raise RecordingError(
            f"Recording operators needs a C++ compiler, and {cause}. "
            "Install g++ 10 or newer, or set CXX."
        )
    if not quiet:
        what = "recorder" if name == "shim" else "recorder of CUDA memory"
        notes.say(f"compiling the {what} for this torch (once, about 10 s)")
    libraries = _folder_with(torch, "lib", "libc10.so")
    # What torch._C._GLIBCXX_USE_CXX11_ABI says, without the seconds that importing torch takes.
    new_abi = b"SourceLocationENSt7__cxx11" in (libraries / "libc10.so").read_bytes()
    command = [
        *compiler,
        *_FLAGS,
        f"-D_GLIBCXX_USE_CXX11_ABI={int(new_abi)}",
        *("-iquote", str(_SOURCE)),
        *("-isystem", str(_folder_with(torch, "include", "ATen/record_function.h"))),
        str(_SOURCE / "torch" / f"{name}.cpp"),
        *("-o", str(output), "-L", str(libraries), "-lc10", *options),
    ]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        with shim_cache.replacing(log) as text:
            text.write_bytes(os.fsencode(shlex.join(command)) + b"\n" + done.stdout + done.stderr)
        raise RecordingError(
            f"{compiler[0]} could not compile the torch shim; its output is in {log}. "
            "Set CXX to a compiler with C++20, such as g++ 10 or newer."
        )
