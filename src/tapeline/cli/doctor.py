import dataclasses
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import typer
from rich.text import Text

from tapeline import _native
from tapeline.cli.output import JsonOption, console, write_json
from tapeline.errors import Error
from tapeline.record import environment
from tapeline.record.config import Config
from tapeline.record.engines import shim
from tapeline.record.hooks import gpu_support
from tapeline.render.text import printable
from tapeline.scratch import Scratch

_ONLY_KINETO = "only --engine kineto records operators."


@dataclasses.dataclass(frozen=True)
class Check:
    name: str
    status: str  # ok; off, for what is merely absent; or failed
    detail: str


def doctor(as_json: JsonOption = False) -> None:
    """What works on this machine, and how to fix the rest. Builds the torch shim."""
    checks = list(_checks())
    if as_json:
        write_json([dataclasses.asdict(check) for check in checks])
    for check in () if as_json else checks:
        style = {"ok": "green", "off": "yellow", "failed": "bold red"}[check.status]
        line = Text.assemble(
            (f"{check.status:7}", style), f"{check.name:10}", printable(check.detail)
        )
        console().print(line, soft_wrap=True)
    raise typer.Exit(any(check.status == "failed" for check in checks))


def _checks() -> Iterator[Check]:
    if not _native.IS_NATIVE:
        yield from _portable_checks()
        return
    version = sys.version.split()[0]
    if _native.KNOWS_FRAMES:
        yield Check("python", "ok", f"{version}: lines and layers are recorded")
    else:
        yield Check("python", "failed", f"{version}: no lines or layers. Use 3.11 to 3.14.")
    yield Check("clock", "ok", "the CPU's counter" if _native.USES_CPU_COUNTER else "monotonic")
    if _native.can_sample():
        yield Check("sampler", "ok", "Python time is sampled")
    elif _native.KNOWS_FRAMES:
        remedy = "In Docker, add --cap-add SYS_PTRACE."
        yield Check("sampler", "failed", f"process_vm_readv is forbidden here. {remedy}")
    torch = shim.find_torch()
    if not torch:
        yield Check("torch", "off", "not installed for this Python: only Python is recorded")
        return
    yield Check("torch", "ok", str(torch))
    try:
        yield Check("shim", "ok", str(shim.ensure_built(torch).path))
        yield _operator_trial("auto")
    except Error as error:
        yield Check("shim", "failed", f"{error} Until then, {_ONLY_KINETO}")
    if reason := gpu_support.why_no_nvtx():
        yield Check("nvtx", "off", reason)
    else:
        yield Check("nvtx", "ok", "--nvtx sends ranges to Nsight")
    yield from _gpu_checks(torch)


def _portable_checks() -> Iterator[Check]:
    yield Check("recorder", "off", f"not built, as it needs Linux: {_ONLY_KINETO}")
    if shim.find_torch():
        yield _operator_trial("kineto")
    else:
        yield Check("torch", "off", "not installed for this Python: only spans are recorded")


def _operator_trial(engine: str) -> Check:
    program = "import torch; torch.ones(2).sum()"
    return _trial("trial", program, "name = 'aten::sum'", "an operator", engine)


def _gpu_checks(torch: Path) -> Iterator[Check]:
    no_cupti, no_events = gpu_support.why_no_cupti(), gpu_support.why_no_events()
    if no_cupti and no_events:
        if gpu_support.torch_build("cuda"):
            cause = "this machine has no NVIDIA driver"
        else:
            cause = "this torch was built without GPU support"
        yield Check("gpu", "off", f"{cause}. {gpu_support.UNPROVEN}")
        return
    how = "operators are timed by device events" if no_cupti else "kernels are timed by CUPTI"
    yield Check("gpu", "ok", f"{how}. {gpu_support.UNPROVEN}")
    if not gpu_support.torch_build("cuda"):
        return
    if no_cupti:
        yield Check("cupti", "off", no_cupti)
    try:
        yield Check("gpu shim", "ok", str(shim.ensure_cuda_memory_built(torch).path))
    except Error as error:
        yield Check("gpu shim", "failed", f"{error} Until then, GPU memory is not recorded.")
    program = "import torch; torch.ones(2, device='cuda').exp().cpu()"
    yield _trial("gpu trial", program, "kind = 'kernel'", "work on the GPU")


def _trial(name: str, program: str, wanted: str, what: str, engine: str = "auto") -> Check:
    """In a process of its own, in case it crashes."""
    from tapeline.api.reading import load

    with Scratch(".tape") as scratch:
        tape = scratch.path
        done = subprocess.run(
            [sys.executable, "-c", program],
            env=environment.for_command(tape, Config(engine=engine), os.environ),
            capture_output=True,
            text=True,
        )
        reasons = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        if done.returncode == 0:
            trace = load(tape)
            if trace.sql(f"from spans where {wanted}").fetchall():
                return Check(name, "ok", f"recorded {what} and read it back")
            reasons += [
                message for (message,) in trace.sql("select message from health").fetchall()
            ]
    return Check(name, "failed", f"could not record {what}: {reasons[-1]}")
