"""Is the first finding the one that works? Scores it on the programs in `advice/`.

`advice/tuning` has the programs that the rules may be fitted to, and `advice/held_out` those that
were written without a look at the rules. A program is one script that does not import tapeline.

- It prints `clock SECONDS`, from `time.perf_counter()`, after each batch of its work, or at least
  once after warm-up and once at the end. Its time is the last reading less the first.
- A faulty one has `# cause: CODE` on each statement that a right first finding may name. Given the
  argument `fixed`, it does the same work with the fault mended. A healthy one has no mark.

What a fix saves is measured without tapeline, in runs that take turns: by the program's clock, or
by its peak resident size if the cause is `memory_peak` or `memory_growth`.

    ADVICE_ONLY=gan_*,held_out/*   only these programs
    ADVICE_KEEP=folder             keep tapes and savings there, and use those that it has;
                                   a program whose text has changed is run again
    ADVICE_BUSY=0                  leave out the runs beside busy programs
    ADVICE_ROUNDS=3                bare runs of each variant, of which the best counts (2)
"""

import ast
import hashlib
import importlib.util
import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from subprocess import PIPE

from harness import check, show

PROGRAMS = Path(__file__).resolve().parent / "advice"
TAPELINE = Path(sys.executable).with_name("tapeline")
INSTALL = f"{Path(sys.executable).with_name('pip')} install --group advice"
LIMIT_S = 180
MEMORY_CODES = {"memory_peak", "memory_growth"}
# It ends by itself if the benchmark is killed.
SPIN = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): sum(range(100_000))"


class NotRun(Exception):
    """A program was skipped or failed, which counts against every score that it is part of."""


@dataclass(frozen=True)
class Program:
    path: Path
    causes: list[tuple[str, range]]  # a code, and the lines of its statement

    @property
    def name(self) -> str:
        return f"{self.path.parent.name}/{self.path.stem}"

    @property
    def is_about_memory(self) -> bool:
        return any(code in MEMORY_CODES for code, _ in self.causes)

    def is_explained_by(self, finding: dict) -> bool:
        return Path(finding["file"] or "").name == self.path.name and any(
            finding["code"] == code and finding["line"] in lines for code, lines in self.causes
        )

    def kept(self, folder: Path, suffix: str) -> Path:
        version = hashlib.sha256(self.path.read_bytes()).hexdigest()[:8]
        return folder / f"{self.path.parent.name}-{self.path.stem}-{version}{suffix}"


@dataclass
class Score:
    """Starts as the worst, which is what a program that did not run gets."""

    program: Program
    is_right: bool = False
    error: float = 1  # of the promise, as a share of what the fix saves
    beside_busy: set[str] | None = None


def read_program(path: Path) -> Program:
    source = path.read_text()
    statements = [
        range(node.lineno, node.end_lineno + 1)
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.stmt) and not hasattr(node, "body")
    ]
    causes = []
    for number, line in enumerate(source.splitlines(), 1):
        if mark := re.search(r"# cause: (\w+)", line):
            lines = next((one for one in statements if number in one), range(number, number + 1))
            causes.append((mark[1], lines))
    return Program(path, causes)


def chosen_programs() -> list[Program]:
    patterns = os.environ.get("ADVICE_ONLY", "*").split(",")
    chosen = [
        program
        for program in map(read_program, sorted(PROGRAMS.glob("*/*.py")))
        if any(fnmatch(program.name, one) or fnmatch(program.path.stem, one) for one in patterns)
    ]
    if not chosen:
        sys.exit(f"ADVICE_ONLY matches no program. Choose from the names in {PROGRAMS}.")
    return chosen


def require_libraries(program: Program) -> None:
    for node in ast.walk(ast.parse(program.path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = (getattr(node, "module", None) or node.names[0].name).partition(".")[0]
            if not importlib.util.find_spec(package):
                raise NotRun(f"skipped, for want of {package}: {INSTALL}")


def output_of(*command: object) -> str:
    # In a group of its own, so that ranks and workers can be ended with it.
    with subprocess.Popen(
        list(map(str, command)), stdout=PIPE, stderr=PIPE, text=True, process_group=0
    ) as process:
        try:
            output, errors = process.communicate(timeout=LIMIT_S)
        except subprocess.TimeoutExpired:
            raise NotRun(f"FAILED: still running after {LIMIT_S} s") from None
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        last = errors.strip().rpartition("\n")[2]
        raise NotRun(f"FAILED with status {process.returncode}: {last}")
    return output


def summary_of(program: Program, tape: Path) -> dict:
    if not tape.exists():
        require_libraries(program)
        # So that a run which failed or was interrupted is never taken for a kept one.
        partial = tape.with_suffix(".partial.tape")
        shutil.rmtree(partial, ignore_errors=True)
        output_of(TAPELINE, "run", "-q", "-o", partial, program.path)
        partial.rename(tape)
    return json.loads(output_of(TAPELINE, "summary", "--json", tape))


def bare_runs(program: Program, folder: Path) -> tuple[float, float]:
    """Seconds, or bytes at the peak, with the fault and with the fix."""
    path = program.kept(folder, ".json")
    if not path.exists():
        require_libraries(program)
        rounds = os.environ.get("ADVICE_ROUNDS", "2")
        output_of(sys.executable, PROGRAMS / "bare.py", program.path, rounds, path)
    runs = json.loads(path.read_text())
    measure = "peak_bytes" if program.is_about_memory else "seconds"
    return min(run[measure] for run in runs["faulty"]), min(run[measure] for run in runs["fixed"])


def promise_of(finding: dict, summary: dict, in_bytes: bool) -> float:
    """Over the whole loop, in bytes or seconds. A promise of the other kind counts as none."""
    kinds = summary["steps"]["kinds"] if summary["steps"] else []
    steps = sum(one["count"] for one in kinds if one["kind"] == kinds[0]["kind"]) or 1
    if in_bytes:
        return (finding["cost_bytes"] or 0) * (steps if finding["code"] == "memory_growth" else 1)
    return (finding["cost_ns"] or 0) * (steps if summary["per_step"] else 1) / 1e9


def label(program: Program, finding: dict) -> str:
    file = Path(finding["file"] or program.path).name
    return f"{finding['code']}:{f'{file}:' * (file != program.path.name)}{finding['line'] or '-'}"


def judge_faulty(score: Score, folder: Path) -> str:
    program = score.program
    summary = summary_of(program, program.kept(folder, ".tape"))
    faulty, fixed = bare_runs(program, folder)
    saved, promised, found = faulty - fixed, 0.0, "nothing"
    if summary["findings"]:
        first = summary["findings"][0]
        promised, found = promise_of(first, summary, program.is_about_memory), label(program, first)
        score.is_right = program.is_explained_by(first)
    score.error = abs(promised - saved) / saved if saved > 0 else float("inf")
    expected = f"{program.causes[0][0]}:{','.join(str(at.start) for _, at in program.causes)}"
    scale, unit = (2**20, "MiB") if program.is_about_memory else (1, "s")
    return (
        f"{'right' if score.is_right else 'WRONG'}  expected {expected:<21} found {found:<18} "
        f"promised {promised / scale:.2f} {unit}, saved {saved / scale:.2f} "
        f"of {faulty / scale:.2f} {unit} ({score.error:.0%} off)"
    )


def judge_healthy(score: Score, folder: Path) -> str:
    findings = summary_of(score.program, score.program.kept(folder, ".tape"))["findings"]
    score.is_right = not findings
    return verdict(score.is_right, score.program, findings)


def judge_beside_busy(score: Score, folder: Path) -> str:
    tape = score.program.kept(folder, "-busy.tape")
    with busy_programs(0 if tape.exists() else 2):
        findings = summary_of(score.program, tape)["findings"]
    score.beside_busy = {finding["code"] for finding in findings}
    return verdict(score.beside_busy <= {"starved"}, score.program, findings) + " (beside busy)"


def verdict(is_right: bool, program: Program, findings: list[dict]) -> str:
    found = ", ".join(label(program, finding) for finding in findings) or "nothing"
    return f"{'right' if is_right else 'WRONG'}  healthy, found {found}"


@contextmanager
def busy_programs(count: int) -> Iterator[None]:
    """They and the program share two cores, or on a larger machine they would never meet."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])
    busy = [subprocess.Popen([sys.executable, "-c", SPIN, str(os.getpid())]) for _ in range(count)]
    try:
        yield
    finally:
        for process in busy:
            process.kill()
            process.wait()
        os.sched_setaffinity(0, cores)


def report(title: str, scores: list[Score], with_busy: bool) -> None:
    faulty = [score for score in scores if score.program.causes]
    healthy = [score for score in scores if not score.program.causes]
    print(f"{title}: {len(faulty)} faulty and {len(healthy)} healthy programs")
    if faulty:
        right = [score for score in faulty if score.is_right]
        share = 100 * len(right) / len(faulty)
        check("the first finding has the right cause and line", share, "%", at_least=90)
        error = 100 * statistics.median(score.error for score in faulty)
        check("median error of its promised saving", error, "%", at_most=20)
        if right:
            error = 100 * statistics.median(score.error for score in right)
            show("  where it is right", f"{error:.4g}%")
    if healthy:
        wrong = sum(not score.is_right for score in healthy)
        check("healthy programs with any finding, or not run", wrong, "", at_most=0)
    if healthy and with_busy:
        found = [score.beside_busy for score in healthy]
        wrong = sum(codes is None or bool(codes - {"starved"}) for codes in found)
        check("beside two busy programs: any but starved, or not run", wrong, "", at_most=0)
        show("  with starved", str(sum("starved" in (codes or ()) for codes in found)))


def main() -> None:
    scores = [Score(program) for program in chosen_programs()]
    with_busy = os.environ.get("ADVICE_BUSY") != "0"
    trials = [(one, judge_faulty if one.program.causes else judge_healthy) for one in scores]
    trials += [(one, judge_beside_busy) for one in scores if with_busy and not one.program.causes]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(os.environ.get("ADVICE_KEEP") or scratch).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        for score, judge in trials:
            try:
                outcome = judge(score, folder)
            except NotRun as reason:
                outcome = str(reason)
            print(f"  {score.program.name:<34} {outcome}", flush=True)
    groups = sorted({score.program.path.parent.name for score in scores})
    for group in groups:
        report(group, [one for one in scores if one.program.path.parent.name == group], with_busy)
    if len(groups) > 1:
        report("together", scores, with_busy)


if __name__ == "__main__":
    main()
