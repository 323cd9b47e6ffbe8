"""Compiles the torch shim against the user's torch, once, into a per-user cache."""

import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from tapeline import _native
from tapeline.errors import RecordingError
from tapeline.record import notes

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


def find_torch() -> Path | None:
    """The folder of the torch that this Python would import. Does not import it."""
    spec = importlib.util.find_spec("torch")
    return Path(spec.origin).parent if spec and spec.origin else None


def find_compiler() -> list[str] | None:
    """The command in CXX, else the first C++ compiler on the PATH."""
    named = shlex.split(os.environ.get("CXX", ""))
    candidates = [named] if named else [["c++"], ["g++"], ["clang++"]]
    return next((command for command in candidates if shutil.which(command[0])), None)


def ensure_built(torch: Path, *, quiet: bool = False) -> Path:
    return _ensure_built(torch, "shim", lambda: ["-ltorch_cpu"], quiet)


def ensure_cuda_memory_built(torch: Path, *, quiet: bool = False) -> Path:
    """The shim that watches CUDA's caching allocator."""

    def options() -> list[str]:
        libraries = _folder_with(torch, "lib", "libc10.so")
        # torch's wheels leave the generated header out of builds that have no CUDA.
        found = ["-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"]
        found += [f"-isystem{folder}" for folder in _cuda_headers(torch)]
        return found + ["-lc10_cuda"] * (libraries / "libc10_cuda.so").exists()

    return _ensure_built(torch, "cuda_memory", options, quiet)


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


def _ensure_built(torch: Path, name: str, options: Callable[[], list[str]], quiet: bool) -> Path:
    if not _native.IS_NATIVE:
        raise RecordingError("This tapeline has no native recorder, which needs Linux.")
    import fcntl

    try:
        library = _cache_folder() / f"{name}-{_build_key(torch)}.so"
        if not library.exists():
            # Eight ranks start at once: one builds, and the others wait for it.
            with library.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not library.exists():
                    for left_by_a_killed_build in library.parent.glob(f"{library.stem}.*.partial"):
                        left_by_a_killed_build.unlink(missing_ok=True)
                    _build(torch, name, library, options(), quiet)
    except OSError as error:
        raise RecordingError(
            f"Cannot build the torch shim: {error}. Set TAPELINE_CACHE to a writable folder."
        ) from None
    return library


def _cache_folder() -> Path:
    if chosen := os.environ.get("TAPELINE_CACHE"):
        Path(chosen).mkdir(parents=True, exist_ok=True)
        return Path(chosen).absolute()
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tapeline")
    try:
        home.mkdir(parents=True, exist_ok=True)
        return home
    except OSError:
        # Containers often have no home. Code is loaded from here, so it must be the user's alone.
        spare = Path(tempfile.gettempdir(), f"tapeline-cache-{os.getuid()}")
        spare.mkdir(mode=0o700, exist_ok=True)
        if spare.lstat().st_uid != os.getuid() or spare.lstat().st_mode & 0o022:
            raise
        return spare


def _build_key(torch: Path) -> str:
    digest = hashlib.sha256(repr((sys.version, os.uname().machine, _FLAGS)).encode())
    for source in (torch / "version.py", *sorted(_SOURCE.glob("*/*"))):
        digest.update(source.read_bytes())
    for name in ("libc10.so", "libtorch_cpu.so"):
        digest.update(b"%d " % (_folder_with(torch, "lib", name) / name).stat().st_size)
    return digest.hexdigest()[:20]


def _folder_with(torch: Path, folder: str, file: str) -> Path:
    # Wheels keep headers and libraries in the package; conda-forge and Debian, in the prefix.
    for root in (torch, Path(sys.prefix), *torch.parents):
        if (root / folder / file).exists():
            return root / folder
    raise RecordingError(f"The torch in {torch} has no {folder}/{file}. Reinstall torch.")


def _build(torch: Path, name: str, library: Path, options: list[str], quiet: bool) -> None:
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
    partial = library.with_suffix(f".{os.getpid()}.partial")
    command = [
        *compiler,
        *_FLAGS,
        f"-D_GLIBCXX_USE_CXX11_ABI={int(new_abi)}",
        *("-iquote", str(_SOURCE)),
        *("-isystem", str(_folder_with(torch, "include", "ATen/record_function.h"))),
        str(_SOURCE / "torch" / f"{name}.cpp"),
        *("-o", str(partial), "-L", str(libraries), "-lc10", *options),
    ]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode:
            log = library.with_suffix(".log")
            log.write_bytes(os.fsencode(shlex.join(command)) + b"\n" + done.stdout + done.stderr)
            raise RecordingError(
                f"{compiler[0]} could not compile the torch shim; its output is in {log}. "
                "Set CXX to a compiler with C++20, such as g++ 10 or newer."
            )
        partial.replace(library)
    finally:
        partial.unlink(missing_ok=True)
