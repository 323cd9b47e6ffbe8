"""How often `tapeline diff` is wrong about real reruns, each in a process and folder of its own.

`bench_diff.py FOLDER` keeps the recordings there, and uses those that it finds.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from harness import check, show

import tapeline

PAIRS = 20
PROGRAM = Path(__file__).with_name("diff_workload.py").read_text()


class Plant(NamedTuple):
    """A line that takes the place of a comment, and makes the step 30% slower."""

    comment: str
    code: str
    module: str | None


def plant(number: int) -> Plant:
    block = f"blocks.{number % 3}"
    in_block = f"for _ in budget if self is model.blocks[{number % 3}] else ():"
    return [
        Plant("# in a block", f"{in_block} square @ square", block),
        Plant("# in a block", f"{in_block} sum(range(9000))", block),
        Plant("# in the loop", "for _ in budget: square.sort()", None),
        Plant("# in the loop", "time.sleep(budget.seconds)", None),
    ][number % 4]


def record(folder: Path, program: str, steps: int) -> Path:
    tape = folder / "run.tape"
    if not tape.exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "train.py").write_text(program)
        subprocess.run([sys.executable, folder / "train.py", tape, str(steps)], check=True)
    return tape


def record_round(folder: Path, number: int) -> tuple[Path, Path, Path]:
    comment, code, _ = plant(number)
    planted = "# Every line has moved.\n" * (number + 1) + PROGRAM.replace(comment, code)
    return (
        record(folder / f"{number}-before", PROGRAM, 50),
        record(folder / f"{number}-again", PROGRAM, 40),
        record(folder / f"{number}-planted", planted, 40),
    )


def alarms(found: dict[str, Any]) -> list[str]:
    """Whatever is called a change, in time or memory."""
    return [
        row["name"]
        for section in (found["time"], found["memory"])
        for rows in section.values()
        for row in (rows if isinstance(rows, list) else [rows])
        if row["verdict"] != "noise"
    ]


def is_blamed(found: dict[str, Any], planted: Plant) -> bool:
    line, module = found["time"]["lines"][0], found["time"]["modules"][0]
    is_right = line["verdict"] == "slower" and (line["source"] or "").strip() == planted.code
    if planted.module:
        return is_right and (module["name"], module["verdict"]) == (planted.module, "slower")
    return is_right


def measure(folder: Path) -> None:
    unchanged, planted, loads = [], [], []
    for number in range(PAIRS):
        first, again, slower = record_round(folder, number)
        loads.append(os.getloadavg()[0])
        before = tapeline.load(first)
        unchanged.append(before.diff(again, fail_over=0).data)
        planted.append(before.diff(slower, fail_over=10).data)

    steps = [found["time"]["total"] for found in unchanged]
    raw = sorted(step["after_ns"] / step["before_ns"] - 1 for step in steps)
    show(f"load average on {os.cpu_count()} cores", f"{min(loads):.1f} to {max(loads):.1f}")
    show("unchanged: the step as measured changed by", f"{raw[0]:+.0%} to {raw[-1]:+.0%}")
    widths = sorted((step["high_ns"] - step["low_ns"]) / 2 / step["before_ns"] for step in steps)
    show("unchanged: the step's interval, median", f"±{widths[PAIRS // 2]:.1%}")
    of_pairs = f" of {PAIRS}"
    failed = sum(found["gate"]["failed"] for found in unchanged)
    check("unchanged: --fail-over 0 fails", failed, of_pairs, at_most=1)
    alarmed = sum(bool(alarms(found)) for found in unchanged)
    check("unchanged: any row at all is called a change", alarmed, of_pairs, at_most=1)
    caught = sum(
        found["gate"]["failed"] and is_blamed(found, plant(number))
        for number, found in enumerate(planted)
    )
    check("30% slower: --fail-over 10 fails, right line and module", caught, of_pairs, at_least=19)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(sys.argv[1] if sys.argv[1:] else scratch))
