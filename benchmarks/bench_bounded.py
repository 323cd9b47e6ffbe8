"""Each verb's peak memory at two lengths of run, and at two numbers of processes.

Give a number to use that many millions of spans for the longer run, in place of 8.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from harness import check, in_new_process, show

MIB = 1 << 20
LONG = int(float(sys.argv[1]) * 1e6) if sys.argv[1:] else 8_000_000
SPANS_IN_STEP = 2_000  # about
# Training, so that there are backward links, allocations, and a span around the whole run.
PROGRAM = """
import torch, tapeline
torch.set_num_threads(1)
layers = [one for _ in range(40) for one in (torch.nn.Linear(4, 4), torch.nn.ReLU())]
model, x = torch.nn.Sequential(*layers), torch.ones(2, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
with tapeline.profile({tape!r}, max_size="unlimited"), tapeline.span("epoch"):
    for _ in range({steps}):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""
VERBS = {
    "summary": "trace.summary().data",
    "memory": "trace.memory().data",
    "diff": "trace.diff(trace).data",
    "sql": "trace.sql('select name, sum(self_ns) from spans group by name').fetchall()",
    **{
        f"export .{suffix}": f"trace.export('out.{suffix}', force=True)"
        for suffix in ("json", "pftrace", "folded", "parquet")
    },
    "export --steps": "trace.export('out.json', steps='100:102', force=True)",
    "report": "trace.report('out.html', force=True)",
    "where --steps": "trace.where(steps='-2').data",
}
# With no pool, so that the one process that is measured does all the work.
ALONE = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "


def compare(title: str, question: str, small: str, large: str, start: str = "") -> None:
    code = "import tapeline; trace = tapeline.load({!r}); "
    runs = [in_new_process(start + code.format(path) + question) for path in (small, large)]
    show(title, "; ".join(f"{peak / MIB:.0f} MiB in {seconds:.1f} s" for seconds, peak in runs))
    check("  memory, with 4 times as much", runs[1][1] / runs[0][1], "x", at_most=1.3)


def write_json(path: str, operators: int) -> None:
    """In torch.profiler's form: passes of forward operators that allocate, and of their nodes."""
    where = {"pid": 1, "tid": 1}

    def events(number: int) -> list[dict[str, object]]:
        step, layer = divmod(number, SPANS_IN_STEP // 2)
        ts, back = (
            10 * (SPANS_IN_STEP * step + layer),
            10 * (SPANS_IN_STEP * (step + 1) - 1 - layer),
        )
        args = {"Sequence number": number}
        block = {"Addr": 512 * layer, "Device Type": 0, "Device Id": -1}
        return [
            {"ph": "X", "cat": "cpu_op", "name": "aten::mm", "ts": ts, "dur": 5, "args": args},
            {"ph": "X", "cat": "cpu_op", "name": "MmBackward0", "ts": back, "dur": 5},
            {"ph": "s", "cat": "fwdbwd", "id": number, "ts": ts},
            {"ph": "f", "cat": "fwdbwd", "id": number, "ts": back, "bp": "e"},
            {"ph": "i", "name": "[memory]", "ts": ts + 1, "args": block | {"Bytes": 64}},
            {"ph": "i", "name": "[memory]", "ts": back + 1, "args": block | {"Bytes": -64}},
        ]

    with open(path, "w") as file:
        file.write("[")
        for first in range(0, operators // 2, 1000):
            some = [one | where for number in range(first, first + 1000) for one in events(number)]
            file.write("," * (first > 0) + json.dumps(some)[1:-1])
        file.write("]")


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    for tape, spans in (("short.tape", LONG // 4), ("long.tape", LONG)):
        in_new_process(PROGRAM.format(tape=tape, steps=spans // SPANS_IN_STEP))
    print(f"  A tape of about {LONG // 4:,} spans, and one of {LONG:,}")
    for verb, question in VERBS.items():
        compare(verb, question, "short.tape", "long.tape")

    print(f"  4 processes and 16, each with about {LONG // 16:,} spans")
    in_new_process(PROGRAM.format(tape="one.tape", steps=LONG // 16 // SPANS_IN_STEP))
    (recorded,) = Path("one.tape").glob("*.tapeline")
    for count in (4, 16):
        os.mkdir(f"{count}.tape")
        for number in range(count):
            shutil.copy(recorded, f"{count}.tape/{number}.tapeline")
    for verb in ("summary", "memory", "sql", "export .json"):
        compare(verb, VERBS[verb], "4.tape", "16.tape", ALONE)

    print(f"  Chrome JSON with {LONG // 4:,} operators and {LONG:,}, and 3 events for each")
    write_json("short.json", LONG // 4)
    write_json("long.json", LONG)
    for verb in ("summary", "sql"):
        compare(verb, VERBS[verb], "short.json", "long.json")
