"""Memory and time at 1 and 10 million operators, each of which allocates. All defaults."""

import tempfile

from harness import best_of, check, in_new_process, show

MIB = 1 << 20
SIZES = (1_000_000, 10_000_000)
# A thousand operators a step, each with a line, inside a module.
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


def scaling(title: str, question: str, tapes: dict[int, str]) -> int:
    """Returns the peak memory at the larger size. Starting Python is left out of the times."""
    peaks = {}

    def run(size: int) -> float:
        code = f"import tapeline.api.reading; trace = tapeline.load({tapes[size]!r}); {question}"
        elapsed, peaks[size] = in_new_process(code)
        return elapsed

    runs = {str(size): lambda size=size: run(size) for size in SIZES}
    best = best_of(2, {**runs, "start": lambda: in_new_process("import tapeline.api.reading")[0]})
    small, large = (best[str(size)] - best["start"] for size in SIZES)
    show(f"{title}: 1 million, 10 million", f"{small:.2f} s, {large:.2f} s")
    check(f"{title}, 10 million against 1 million", large / small, "x", at_most=12)
    return peaks[SIZES[1]]


with tempfile.TemporaryDirectory() as folder:
    tapes = {size: f"{folder}/{size}.tape" for size in SIZES}
    _, bare = in_new_process(PROGRAM.format(start="", count=SIZES[0]))
    in_new_process("import torch, tapeline; tapeline.start()")  # builds the shim
    for size, tape in tapes.items():
        _, peak = in_new_process(PROGRAM.format(start=f"tapeline.start({tape!r})", count=size))
        check(
            f"extra resident memory at {size:,} operators", (peak - bare) / MIB, " MiB", at_most=64
        )
    peak = scaling("summary", "str(trace.summary())", tapes)
    check("summary of 10 million spans, memory", peak / MIB / 1024, " GiB", at_most=2)
    scaling("memory peak", "str(trace.memory())", tapes)
