"""Runs a program with its fault and with its fix in turns: `bare.py PROGRAM ROUNDS RESULT.json`.

Each run is forked from this process, which has done the program's imports and nothing else. No
operator has run, so there is no pool of threads for a fork to lose.
"""

import ast
import importlib
import json
import os
import runpy
import sys
import tempfile
import traceback
from pathlib import Path
from typing import NoReturn


def import_for(program: Path) -> None:
    source = program.read_text()
    imports = [n for n in ast.parse(source).body if isinstance(n, ast.Import | ast.ImportFrom)]
    exec(compile(ast.Module(imports, []), program, "exec"), {})
    if "optim" in source:
        # The first optimizer would import it in every run.
        importlib.import_module("torch._dynamo")


def become(program: Path, arguments: list[str]) -> NoReturn:
    status = 1
    try:
        sys.argv = [str(program), *arguments]
        runpy.run_path(str(program), run_name="__main__")
        status = 0
    except Exception:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


def measure(program: Path, arguments: list[str]) -> dict[str, float]:
    with tempfile.TemporaryFile("w+") as output:
        if not (child := os.fork()):
            os.dup2(output.fileno(), 1)
            become(program, arguments)
        _, status, usage = os.wait4(child, 0)
        output.seek(0)
        clock = [float(line.split()[1]) for line in output if line.startswith("clock ")]
    if status:
        sys.exit(1)
    if len(clock) < 2:
        sys.exit(f"{program.name} must print `clock SECONDS` after warm-up and at the end.")
    return {
        "seconds": clock[-1] - clock[0],
        "peak_bytes": usage.ru_maxrss * 1024,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,  # with set-up; for judging a noisy run
    }


def main(program: Path, rounds: int, result: Path) -> None:
    import_for(program)
    runs = {"faulty": [], "fixed": []}
    for number in range(rounds):
        for variant in sorted(runs, reverse=number % 2 == 1):
            runs[variant].append(measure(program, ["fixed"] if variant == "fixed" else []))
    result.write_text(json.dumps(runs))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
