"""Saves torch's profile into the tape, without the values and variables that torch puts in it."""

import contextlib
import itertools
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from tapeline import system
from tapeline.record import notes
from tapeline.schema.health import HealthCode
from tapeline.schema.layout import KINETO_SUFFIX
from tapeline.scratch import Scratch

# Lists of what may stay, since each version of torch adds something.
_HEADER = ("schemaVersion", "baseTimeNanoseconds", "distributedInfo", "deviceProperties")
_OPERATOR_ARGS = frozenset(
    {
        *("External id", "Sequence number", "Fwd thread id", "finished"),
        *("Input Dims", "Input type", "Input Strides"),
        *("Collective name", "dtype", "In msg nelems", "Out msg nelems", "Group size", "Seq"),
        *("Process Group Name", "Process Group Ranks", "Rank", "Src Rank", "Dst Rank"),
    }
)
_OPERATORS = ("cpu_op", "user_annotation", "gpu_user_annotation")
_EVENTS_START = re.compile(r'"traceEvents"\s*:\s*\[')
_EVENT_START = re.compile(r'(?<!"args": )\{\s*"(?:ph|name)"\s*:')
_NAME = re.compile(r'(?<="name": )"(.*?)"(?=,\s*"(?:pid|ts)")', re.DOTALL)
_decode = json.JSONDecoder(strict=False).raw_decode
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def exported(export: Callable[[str], None]) -> str:
    """What `export` writes. It goes to a file with no name, of which a kill leaves nothing."""
    with _nameless_file() as file, Scratch(".kineto") as scratch:
        path = Path(scratch.path, "profile")
        # Kineto writes to this name, and renames it. Where that fails, the folder is private.
        if os.path.exists(target := f"/dev/fd/{file.fileno()}"):
            with contextlib.suppress(OSError):
                path.with_suffix(".tmp").symlink_to(target)
        export(str(path))
        if not path.is_symlink():
            return path.read_text("utf-8", "backslashreplace")
        file.seek(0)
        return file.read().decode(errors="backslashreplace")


def _nameless_file() -> IO[bytes]:
    # In memory if possible: a disk's room may be the job's.
    if hasattr(os, "memfd_create"):
        with contextlib.suppress(OSError):
            return open(os.memfd_create("profile"), "rb")
    return tempfile.TemporaryFile()


def without_values(text: str) -> bytearray:
    """The profile with one event a line. Raises ValueError if it is not whole."""
    if not text.rstrip().endswith(("}", "]")):
        raise ValueError("torch's export is cut short")
    # A torch that was built without Kineto writes a bare list.
    start = found.end() if (found := _EVENTS_START.search(text)) else 0
    header = _header(text[:start] + text[text.rfind("]") :]) if start else {}
    kept = bytearray(_encode(header | {"traceEvents": []}).removesuffix("]}").encode())
    for number, event in enumerate(_events(text, start)):
        kept += (",\n" if number else "\n").encode() + _encode(_cleaned(event)).encode()
    kept += b"\n]}\n"
    return kept


def _header(text: str) -> dict[str, Any]:
    """Key by key, since what the program added to it need not be JSON."""
    header = {}
    for key in (*_HEADER, *re.findall(r'"(xpu\w*_version)"', text)):
        if found := re.search(rf'"{key}"\s*:\s*', text):
            with contextlib.suppress(ValueError):
                header[key] = _decode(text, found.end())[0]
    return header


def _events(text: str, at: int) -> Iterator[dict[str, Any]]:
    """One by one, so that a malformed event costs no others."""
    unreadable = 0
    starts = (found.start() for found in _EVENT_START.finditer(text, at))
    for start, end in itertools.pairwise(itertools.chain(starts, [len(text)])):
        try:
            yield _parsed(text[start:end])
        except ValueError:
            unreadable += 1
    if unreadable:
        notes.report(
            HealthCode.DAMAGED, f"torch wrote {unreadable:,} events that are not valid JSON."
        )


def _parsed(text: str) -> dict[str, Any]:
    try:
        return _decode(text)[0]
    except ValueError:
        # torch does not escape the quotes in a name.
        return _decode(_NAME.sub(lambda name: _encode(name[1]), text, count=1))[0]


def _cleaned(event: dict[str, Any]) -> dict[str, Any]:
    name, args = str(event.get("name")), event.get("args")
    if not isinstance(args, dict):
        return event
    # The system's names for a process and its threads, which a program can set to its arguments.
    if (event.get("ph"), name) == ("M", "process_name"):
        args["name"] = "python"
    elif (event.get("ph"), name) == ("M", "thread_name"):
        args["name"] = str(args.get("name")).partition(" (")[0]
    elif event.get("cat") in _OPERATORS:
        event["args"] = {key: value for key, value in args.items() if key in _OPERATOR_ARGS}
        # Strides, padding and groups, which its FLOPs need.
        if name.startswith("aten::") and "convolution" in name and "Concrete Inputs" in args:
            event["args"]["Concrete Inputs"] = args["Concrete Inputs"]
    return event


def write(path: str, profile: bytearray) -> None:
    """For its owner alone, and whole or not at all."""
    draft = f"{path.removesuffix(KINETO_SUFFIX)}.draft{KINETO_SUFFIX}"
    try:
        with open(draft, "xb", opener=system.open_private) as file:
            file.write(profile)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            os.remove(draft)
