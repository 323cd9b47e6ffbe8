"""Runs py-spy, and is the one place that knows its output. It is never asked for locals."""

import os
import re
import shutil
import subprocess
import sysconfig
from typing import Any, NamedTuple

import orjson

from tapeline.errors import ArgumentError

_PATIENCE_SECONDS = 30  # a thread that waits for a dead disk cannot be paused
_ATTEMPTS = 3  # a stack that changes as it is read can be unreadable


class SpyError(Exception):
    pass


class Frame(NamedTuple):
    file: str
    function: str
    line: int


class Thread(NamedTuple):
    ident: int
    tid: int | None
    name: str | None
    is_active: bool
    holds_gil: bool
    frames: list[Frame]  # Python's, innermost first
    native: list[str] | None  # those within the innermost of Python's


def command() -> str:
    folders = [sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]
    if found := shutil.which("py-spy", path=os.pathsep.join(folders)):
        return found
    raise ArgumentError("`where --pid` needs py-spy. Run: pip install py-spy")


def dump(command: str, pid: int, with_native: bool) -> list[Thread]:
    """Native frames take a pause of the process, which the kernel ends if py-spy dies."""
    words = [command, "dump", "--json", "--pid", str(pid)]
    words.append("--native" if with_native else "--nonblocking")
    for _ in range(_ATTEMPTS):
        try:
            done = subprocess.run(
                words,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_PATIENCE_SECONDS,
                env={**os.environ, "RUST_BACKTRACE": "0", "RUST_LOG": "off"},
            )
            if not done.returncode:
                return [_thread(one, with_native) for one in orjson.loads(done.stdout)]
        except subprocess.TimeoutExpired:
            raise SpyError(f"py-spy gave no answer in {_PATIENCE_SECONDS} s") from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SpyError(f"{command} does not work ({error}). Upgrade py-spy") from None
    said = done.stderr.decode(errors="replace").strip().partition("\n")[0]
    raise SpyError(f"py-spy says: {said.removeprefix('Error: ').rstrip('.') or 'nothing'}")


def _thread(found: dict[str, Any], with_native: bool) -> Thread:
    frames: list[Frame] = []
    native = []
    for frame in found["frames"]:
        if not frame["module"]:
            frames.append(Frame(frame["filename"], frame["name"], frame["line"]))
        elif not frames:
            native.append(f"{_short(frame['name'])} ({os.path.basename(frame['module'])})")
    about = (
        found[key] for key in ("thread_id", "os_thread_id", "thread_name", "active", "owns_gil")
    )
    return Thread._make((*about, frames, native if with_native else None))


def _short(symbol: str) -> str:
    """Without a template's arguments, which can fill a screen."""
    if template := re.fullmatch(r"([^<]+)(?<!operator)<.*?(::[\w~]+)?", symbol):
        return f"{template[1]}<…>{template[2] or ''}"
    return "?" if symbol.startswith("0x") else symbol
