"""Exporting, against torch's `export_chrome_trace` on the same program, with shapes on both."""

import tempfile
from pathlib import Path

import torch
from harness import best_of, check, seconds, show

import tapeline

STEPS = 100
ROUNDS = 5


def train(steps: int) -> None:
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.randn(4, 16, 32)
    for _ in range(steps):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


def main(folder: Path) -> None:
    torch.set_num_threads(1)
    train(2)
    tape, theirs = folder / "run.tape", folder / "torch.json"
    with tapeline.profile(tape):
        train(STEPS)
    queried = tapeline.load(tape)
    ((spans,),) = queried.sql("select count(*) from spans").fetchall()

    def with_torch() -> float:
        # A profile can be exported only once.
        with torch.profiler.profile(record_shapes=True) as profile:
            train(STEPS)
        theirs.unlink(missing_ok=True)
        taken = seconds(lambda: profile.export_chrome_trace(str(theirs)))
        return taken / theirs.read_bytes().count(b'"ph": "X"')

    def with_tapeline(suffix: str, trace: tapeline.Trace | None = None) -> float:
        path = folder / f"run{suffix}"
        path.unlink(missing_ok=True)
        return seconds(lambda: (trace or tapeline.load(tape)).export(path)) / spans

    suffixes = (".json", ".json.gz", ".pftrace", ".folded", ".parquet")
    best = best_of(
        ROUNDS,
        {
            "torch": with_torch,
            "loaded": lambda: with_tapeline(".json", tapeline.load(tape)),
            "queried": lambda: with_tapeline(".json", queried),
            **{suffix: lambda suffix=suffix: with_tapeline(suffix) for suffix in suffixes},
        },
    )
    sizes = {suffix: (folder / f"run{suffix}").stat().st_size for suffix in suffixes}
    show("spans", f"{spans:,}")
    show("export_chrome_trace, per span", f"{best['torch'] * 1e9:,.0f} ns")
    for suffix in suffixes:
        measured = f"{best[suffix] * 1e9:,.0f} ns, {sizes[suffix] / spans:.3g} bytes"
        show(f"load the tape and export {suffix}, per span", measured)
    # torch builds its events when it stops, which is not timed; tapeline does so on first use.
    for what, name in (
        ("a trace that was queried before", "queried"),
        ("a trace just loaded", "loaded"),
        ("loading the tape too", ".json"),
    ):
        check(f"JSON against torch: {what}", best["torch"] / best[name], "x", at_least=3)
    check(".pftrace size against JSON", sizes[".pftrace"] / sizes[".json"], "x", at_most=0.2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
