"""A training loop whose tape is a ring, or is on a remote filesystem, against a plain local one.

Also measures what a ring keeps of the steps that it drops.
The remote filesystem is FUSE with 20 ms for each flush, which needs root and libfuse.
"""

import contextlib
import functools
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from harness import seconds, show

import tapeline
from tapeline.readers.tape.chunks import PAGE, SLOW_STEP_LANE, chunks_in
from tapeline.schema.layout import ChunkKind

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import mounts

ROUNDS, STEPS = 9, 3000
torch.set_num_threads(1)
model = torch.nn.Sequential(*[torch.nn.Linear(16, 16) for _ in range(8)])
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)


def train() -> None:
    for _ in range(STEPS):
        model(torch.ones(4, 16)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def recorded(path: object, **options: str) -> float:
    with tapeline.profile(f"{path}/run.tape", force=True, **options):
        return seconds(train)


def show_history(ring: str) -> None:
    """In whole chunks, as they count against the ring's size."""
    with tapeline.profile("run.tape", force=True, ring=ring) as recording:
        for _ in range(4):
            train()
    (path,) = Path("run.tape").glob("*.tapeline")
    with path.open("rb") as file:
        bundles = [one for one in chunks_in(file, PAGE) if one and one.kind == ChunkKind.BUNDLE]
    slow_bytes = sum(one.length for one in bundles if one.lane == SLOW_STEP_LANE)
    row_bytes = sum(one.length for one in bundles) - slow_bytes
    steps = recording.trace.summary().data["earlier_steps"]["count"]
    show(
        f"the history in a ring of {ring}, for each of {steps:,} dropped steps",
        f"{row_bytes / steps:.0f} bytes in rows, "
        f"{(row_bytes + slow_bytes) / steps:.0f} with the slowest ({slow_bytes / 1e3:.0f} kB)",
    )


with (
    tempfile.TemporaryDirectory() as folder,
    contextlib.chdir(folder),
    contextlib.ExitStack() as mounted,
):
    show_history("16MB")
    show_history("2MB")
    candidates = {
        "the default bound": functools.partial(recorded, "."),
        "a ring of 16MB": functools.partial(recorded, ".", ring="16MB"),
        "a ring of 2MB": functools.partial(recorded, ".", ring="2MB"),
    }
    try:
        remote, _ = mounted.enter_context(mounts.remote("--flush-ms", "20"))
        candidates["a remote filesystem"] = functools.partial(recorded, remote)
    except mounts.CannotMountError as error:
        show("a remote filesystem", f"not measured: {error}")
    ratios: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(ROUNDS):
        for name, candidate in candidates.items():
            ratios[name].append(candidate() / recorded(".", max_size="unlimited"))
    for name, found in ratios.items():
        low, middle, high = statistics.quantiles(found)
        show(
            f"{name}, against unlimited on a local disk", f"{middle:.2f}x ({low:.2f} to {high:.2f})"
        )
