"""How often `tapeline diff` is wrong about real reruns, each in a process and folder of its own.

"Quiet" adds no load, so nothing else should be running. "Busy" starts neighbours for each run,
from half as many as there are cores to twice as many, which work in bursts.
"""

import argparse
import contextlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from harness import check, show

import tapeline

PAIRS = 20
LIMIT = 10  # percent
CORES = len(os.sched_getaffinity(0))
PROGRAM = Path(__file__).with_name("diff_workload.py").read_text()
NEIGHBOUR = """
import os, random, time
parent, block = os.getppid(), bytes(1 << 22)
while os.getppid() == parent:
    work = random.choice([lambda: sum(range(9000)), lambda: bytearray(block)])
    until = time.monotonic() + random.uniform(0, 0.4)
    while time.monotonic() < until:
        work()
    time.sleep(random.uniform(0, 0.1))
"""


class Plant(NamedTuple):
    """Code that takes the place of other text, and makes the step 30% slower."""

    replaces: str
    code: str
    module: str | None = None


def in_one_line(number: int) -> Plant:
    block = f"blocks.{number % 3}"
    in_block = f"for _ in budget if self is model.blocks[{number % 3}] else ():"
    return [
        Plant("# in a block", f"{in_block} square @ square", block),
        Plant("# in a block", f"{in_block} sum(range(9000))", block),
        Plant("# in the loop", "for _ in budget: square.sort()"),
        Plant("# in the loop", "time.sleep(budget.seconds)"),
    ][number % 4]


def plants(number: int) -> dict[str, Plant]:
    return {
        "one line": in_one_line(number),
        "most of the step": Plant("loss.backward()", "with budget.spread(): loss.backward()"),
        "every operator": Plant("# before the loop", "drag.start_drag(0.3)"),
    }


@contextlib.contextmanager
def neighbours(count: int) -> Iterator[None]:
    started = [subprocess.Popen([sys.executable, "-S", "-c", NEIGHBOUR]) for _ in range(count)]
    try:
        yield
    finally:
        for process in started:
            process.kill()
            process.wait()


class Recorder(NamedTuple):
    folder: Path
    drag: Path
    steps: int
    is_busy: bool

    def record(self, name: str, program: str) -> Path:
        tape, script = self.folder / name / "run.tape", self.folder / name / "train.py"
        if tape.exists():
            return tape
        script.parent.mkdir(parents=True, exist_ok=True)
        script.write_text(program)
        command = [sys.executable, script, tape, str(self.steps), self.drag]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
            run.stdout.readline()
            with neighbours(random.randint((CORES + 1) // 2, 2 * CORES) if self.is_busy else 0):
                run.communicate()
        if run.returncode:
            sys.exit(f"{script} ended with status {run.returncode}.")
        return tape


def has_changed_rows(found: dict[str, Any]) -> bool:
    return any(
        row["verdict"] != "noise"
        for section in (found["time"], found["memory"])
        for rows in section.values()
        for row in (rows if isinstance(rows, list) else [rows])
    )


def is_blamed(found: dict[str, Any], planted: Plant) -> bool:
    line, module = found["time"]["lines"][0], found["time"]["modules"][0]
    is_right = line["verdict"] == "slower" and (line["source"] or "").strip() == planted.code
    if planted.module:
        return is_right and (module["name"], module["verdict"]) == (planted.module, "slower")
    return is_right


def compare_reruns(recorder: Recorder) -> dict[str, list[dict[str, Any]]]:
    found = defaultdict(list)
    for number in range(PAIRS):
        before = tapeline.load(recorder.record(f"{number} before", PROGRAM))
        programs = {"unchanged": PROGRAM}
        for kind, plant in plants(number).items():
            moved = "# Every line has moved.\n" * (number + 1)
            programs[kind] = moved + PROGRAM.replace(plant.replaces, plant.code)
        for kind, program in programs.items():
            after = recorder.record(f"{number} {kind}", program)
            found[kind].append(before.diff(after, fail_over=LIMIT).data)
    return found


def report(found: dict[str, list[dict[str, Any]]]) -> None:
    def count(kind: str, verdict: str) -> int:
        return sum(one["gate"]["verdict"] == verdict for one in found[kind])

    def changes(kind: str) -> list[float]:
        steps = [one["time"]["total"] for one in found[kind]]
        return sorted(step["change_ns"] / step["before_ns"] for step in steps)

    unchanged, of_pairs = found["unchanged"], f" of {PAIRS}"
    steps = [one["time"]["total"] for one in unchanged]
    waits = sorted(
        one["after"]["core_wait_ns"] / (one["after"]["core_wait_ns"] + step["after_ns"])
        for one, step in zip(unchanged, steps, strict=True)
    )
    show("the loop's waits for a core", f"{waits[0]:.0%} to {waits[-1]:.0%} of its time")
    low, *_, high = changes("unchanged")
    show("unchanged: the step changed by", f"{low:+.0%} to {high:+.0%}")
    widths = [(step["high_ns"] - step["low_ns"]) / 2 / step["before_ns"] for step in steps]
    show("unchanged: the step's interval, median", f"±{statistics.median(widths):.1%}")
    check("unchanged: the gate fails", count("unchanged", "failed"), of_pairs, at_most=1)
    show("unchanged: the gate cannot judge", f"{count('unchanged', 'unknown')}{of_pairs}")
    changed = sum(map(has_changed_rows, unchanged))
    show("unchanged: any row at all is called a change", f"{changed}{of_pairs}")
    for kind in plants(0):
        what = f"30% slower in {kind}"
        show(f"{what}: median change", f"{statistics.median(changes(kind)):+.0%}")
        check(f"{what}: the gate fails", count(kind, "failed"), of_pairs, at_least=19)
        check(f"{what}: the gate passes", count(kind, "passed"), of_pairs, at_most=0)
    blamed = sum(is_blamed(one, in_one_line(n)) for n, one in enumerate(found["one line"]))
    check("30% slower in one line: right line and module", blamed, of_pairs, at_least=19)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["quiet", "busy"])
    parser.add_argument("--steps", type=int, default=100, help="in each run")
    parser.add_argument("--keep", type=Path, help="a folder of recordings to keep, and to reuse")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        drag, source = Path(scratch, "drag.so"), Path(__file__).with_name("diff_drag.c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", drag, "-lrt"], check=True)
        for machine in [options.only] if options.only else ["quiet", "busy"]:
            show(machine, f"--fail-over {LIMIT}, {options.steps} steps, {CORES} cores")
            folder = (options.keep or Path(scratch)) / machine
            report(compare_reruns(Recorder(folder, drag, options.steps, machine == "busy")))


if __name__ == "__main__":
    main()
