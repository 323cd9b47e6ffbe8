"""Reading long runs, and the recorder's memory in them. All defaults, but for the tape's bound.

The largest tape takes 9 GB of the temporary folder.
"""

import resource
import shutil
import statistics
import tempfile
from typing import NamedTuple

from harness import check, in_new_process, interleaved, show

MIB = 1 << 20
# A thousand operators a step, each with a line and an allocation, inside a module.
PROGRAM = """
import torch, tapeline
class Model(torch.nn.Module):
    def forward(self, x):
        for _ in range(1000):
            y = torch.add(x, x)
model, x = Model(), torch.ones(4)
{start}
for _ in range({count} // 1000):
    model(x)
"""
SHAPES = """
import torch, tapeline
from torch import nn
model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
tapeline.start({tape!r})
for step in range(15_000):
    model(torch.ones({shape}, 2)).sum().backward()
    optimizer.step()
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    mib: float


def command(*arguments: str) -> Cost:
    """Of the whole command, from the start of its Python."""
    code = f"from tapeline.cli.main import app; app({arguments!r}, standalone_mode=False)"
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    seconds, peak = in_new_process(code)
    return Cost(seconds, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, peak / MIB)


def record(tape: str, count: int, bare: int) -> None:
    start = f"tapeline.start({tape!r}, max_size='unlimited')"
    _, peak = in_new_process(PROGRAM.format(start=start, count=count))
    check(f"extra resident memory at {count:,} operators", (peak - bare) / MIB, " MiB", at_most=64)


def long_runs(folder: str) -> None:
    tape, (_, bare) = f"{folder}/long.tape", in_new_process(PROGRAM.format(start="", count=10**6))
    in_new_process("import torch, tapeline; tapeline.start()")  # builds the shim
    record(tape, 20_000_000, bare)
    short = command("summary", tape)
    check("summary of 20 million spans, CPU", short.cpu_seconds, " s", at_most=8)
    check("summary of 20 million spans, memory", short.mib, " MiB", at_most=500)
    shutil.rmtree(tape)

    record(tape, 100_000_000, bare)
    long = command("summary", tape)
    check("100 million against 20, CPU", long.cpu_seconds / short.cpu_seconds, "x", at_most=6)
    check("summary of 100 million spans, memory", long.mib, " MiB", at_most=500)
    for steps in ("100:102", "90000:90002"):
        for verb, *more in (["summary"], ["export", "-o", f"{folder}/part.json", "--force"]):
            seconds = [command(verb, tape, "--steps", steps, *more).seconds for _ in range(5)]
            check(f"{verb} --steps {steps} of those", statistics.median(seconds), " s", at_most=2)


def changing_shapes(folder: str) -> None:
    fixed, changing = f"{folder}/fixed.tape", f"{folder}/changing.tape"
    in_new_process(SHAPES.format(tape=fixed, shape="75, 50"))
    in_new_process(SHAPES.format(tape=changing, shape="step % 150 + 1, step // 150 + 1"))
    pairs = interleaved(9, lambda: command("summary", changing), lambda: command("summary", fixed))
    ratios = [new.cpu_seconds / same.cpu_seconds for new, same in pairs]
    check(
        "new shapes in every step against fixed ones", statistics.median(ratios), "x", at_most=1.5
    )
    show("the same, memory", f"{pairs[0][0].mib:.0f} MiB against {pairs[0][1].mib:.0f}")


for measure in (changing_shapes, long_runs):
    with tempfile.TemporaryDirectory() as folder:
        measure(folder)
