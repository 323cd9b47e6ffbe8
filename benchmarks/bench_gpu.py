"""Time added to a launch-bound model on a GPU, and kernel totals, beside torch.profiler.

Each measurement has a process of its own: torch keeps CUPTI once it has used it.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from harness import check, seconds, show
from torch import nn
from torch.profiler import profile

import tapeline
from tapeline.readers.tape import Tape

ROUNDS, STEPS, REPEATS = 3, 10, 15
PROFILERS: dict[str, Callable[[], Any]] = {
    "bare": contextlib.nullcontext,
    "tapeline, CUPTI": lambda: tapeline.profile(gpu="cupti"),
    "tapeline, events": lambda: tapeline.profile(gpu="events"),
    "tapeline, host only": lambda: tapeline.profile(gpu="off"),
    "torch, default": profile,
}


def launch_bound_model(device: str) -> Callable[[], None]:
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.randn(4, 16, 64, device=device)

    def run() -> None:
        for _ in range(STEPS):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        torch.get_device_module(device).synchronize()

    return run


def kernel_times_ns(profiler: Any) -> list[float]:
    """Without DuckDB, which a GPU machine may lack."""
    if isinstance(profiler, tapeline.Recording):
        tape = Tape(sorted(Path(profiler.path).iterdir()))
        kinds = (tape.labels[label].kind for label in tape.spans.label)
        times = tape.spans.dur_ns.tolist()
        return [ns for kind, ns in zip(kinds, times, strict=True) if kind == "kernel"]
    if profiler is None:
        return []
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    return [event["dur"] * 1000 for event in events if event.get("cat") == "kernel"]


def measure(name: str, device: str) -> None:
    work = launch_bound_model(device)
    work()
    with PROFILERS[name]() as profiler:
        step = min(seconds(work) for _ in range(REPEATS)) / STEPS
    times = kernel_times_ns(profiler)
    print(json.dumps({"step": step, "kernels": len(times), "kernel_ns": sum(times)}))


def compare() -> None:
    best: dict[str, dict[str, float]] = {}
    for name in list(PROFILERS) * ROUNDS:
        command = [sys.executable, __file__, name, "cuda"]
        done = subprocess.run(command, stdout=subprocess.PIPE, check=True)
        found = json.loads(done.stdout.splitlines()[-1])
        best[name] = {key: min(found[key], best.get(name, found)[key]) for key in found}
    added = {name: found["step"] - best["bare"]["step"] for name, found in best.items()}
    print(
        f" {torch.cuda.get_device_name()}: a step takes {best['bare']['step'] * 1e3:.2f} ms, bare"
    )
    for name in list(PROFILERS)[1:]:
        show(f"added by {name}", f"{added[name] * 1e3:.2f} ms")
    ours, theirs = best["tapeline, CUPTI"], best["torch, default"]
    ratio = added["tapeline, CUPTI"] / added["torch, default"]
    check("time added, against torch's default", ratio, "x", at_most=0.5)
    miscounted = abs(ours["kernels"] - theirs["kernels"])
    check(f"difference from torch's {theirs['kernels']:,} kernels", miscounted, "", at_most=0)
    error = abs(ours["kernel_ns"] / theirs["kernel_ns"] - 1) * 100
    check("difference from torch's total kernel time", error, "%", at_most=2)


if sys.argv[1:]:
    measure(*sys.argv[1:])
elif torch.cuda.is_available():
    compare()
else:
    print(" skipped: there is no NVIDIA GPU")
