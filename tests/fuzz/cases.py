"""The traces to start from, and what must hold for every mutation of them."""

import contextlib
import functools
import inspect
import json
import random
import resource
import shutil
import signal
import traceback
import warnings
from pathlib import Path

from device_support import Machine
from support import cli

import tapeline
from fuzz import chrome, tapes
from tapeline.writers.timeline import ExportWarning

CPU_SECONDS, MEMORY_BYTES = 10, 1 << 30  # for one question about a trace of under 1 MB
RANKINGS = ["op", "shape", "module", "class", "line", "function", "package", "kernel", "thread"]
KILLED = """
import os, threading, time, tapeline
def work(name):
    for number in range(3):
        with tapeline.span(name, number=number), tapeline.span("inner"):
            time.sleep(0.01)
        tapeline.counter("loss", number)
        tapeline.step()
with tapeline.span("job"):
    if not os.fork():
        work("child")
        os._exit(0)
    os.wait()
    thread = threading.Thread(target=work, args=["helper"])
    thread.start()
    thread.join()
    with tapeline.span("last"):
        os.kill(os.getpid(), 9)
"""
TURNING = """
import time, tapeline
with tapeline.span("job"):
    for step in range(1500):
        with tapeline.span("work", step=step, padding="x" * 800):
            time.sleep(0.05 * (step == 3))
        tapeline.step()
"""


def originals(others=()):
    """Each is a suffix and its files. Some are made in the current folder."""
    Path("killed.py").write_text(KILLED)
    cli("run", "-q", "-o", "killed.tape", "killed.py", status=None)
    job = {"RANK": "1", "WORLD_SIZE": "2"}
    cli("run", "-q", "-o", "part.tape", "--steps", "1:", "killed.py", status=None, env=job)
    Path("turning.py").write_text(TURNING)
    cli("run", "-q", "-o", "ring.tape", "--ring", "1MB", "turning.py")
    found = [
        *sorted((Path(__file__).parents[1] / "data").glob("*.tape")),
        *sorted(Path().glob("*.tape")),
    ]
    found.append(tapeline.load(found[0]).export("training.json", force=True))
    found += [Machine().run(_step, 6).trace().export("device.json", force=True), Path("made.json")]
    Path("streamed.py").write_text(KILLED.replace("os.kill(os.getpid(), 9)", "pass"))
    cli("run", "-q", "-o", "streamed.json", "streamed.py")
    found += [Path("streamed.json"), *others]
    return [
        (path.suffix, [file.read_bytes() for file in (sorted(path.glob("*.tapeline")) or [path])])
        for path in found
    ]


def _step(machine, _):
    with machine.line(1), machine.module("Net_0"):
        machine.python(3000)
        machine.copy(900, "HtoD", "Pageable")
        for number in range(3):
            with machine.module(f"Block_{number}"):
                machine.kernel(900, "aten::mm", **{"Input Dims": [[2, 3], [3, 4]]})
        machine.item()


def write_case(seed, starts):
    """Into a folder of its own. Even seeds are tapes, and odd ones JSON."""
    chance, is_tape = random.Random(seed), seed % 2 == 0
    _, files = chance.choice([start for start in starts if (start[0] == ".tape") == is_tape])
    folder = Path("case")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    mutated, suffix = (tapes.mutated, "tapeline") if is_tape else (chrome.mutated, "json")
    for number, data in enumerate(files * chance.choice([1, 1, 1, 2])):
        (folder / f"{number}.{suffix}").write_bytes(mutated(data, chance))
    return folder


def faults_of(path):
    """Whether the trace opened; and each distinct fault, by where it arose, with its traceback."""
    faults, trace = {}, None
    with _watched(faults):
        trace = tapeline.load(path)
    for ask in _questions(trace) if trace else ():
        with _watched(faults):
            answer = ask()
            if hasattr(answer, "data"):
                json.dumps(answer.data, allow_nan=False)
                assert "\x1b" not in str(answer).encode().decode()
    return trace is not None, faults


def _questions(trace):
    def read(table):
        return trace.sql(f"from {table}").fetchall()

    for (table,) in trace.sql("show tables").fetchall():
        yield functools.partial(read, table)
    for name, verb in inspect.getmembers(type(trace), inspect.isfunction):
        needs = [p for p in inspect.signature(verb).parameters.values() if p.default is p.empty]
        if not name.startswith("_") and len(needs) == 1:
            yield getattr(trace, name)
    if hasattr(trace, "diff"):
        yield functools.partial(trace.diff, trace)
    yield functools.partial(trace.summary, steps="3")
    for by in RANKINGS[1:]:
        yield functools.partial(trace.top, by)
    for suffix in ("json", "pftrace", "folded"):
        yield functools.partial(trace.export, f"out.{suffix}", force=True)
    yield functools.partial(trace.export, "part.folded", force=True, steps="1:")


class TooSlowError(Exception):
    pass


def _too_slow(*_):
    raise TooSlowError(f"over {CPU_SECONDS} s of CPU")


def _peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


@contextlib.contextmanager
def _watched(faults):
    before, handler = _peak_bytes(), signal.signal(signal.SIGPROF, _too_slow)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)  # NumPy's overflows
            warnings.simplefilter("ignore", ExportWarning)
            try:
                yield
            except tapeline.Error as error:
                if "\n" in str(error) or str(error).startswith("The query failed"):
                    raise
        assert _peak_bytes() - before < MEMORY_BYTES, "too much memory"
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        ours = [frame for frame in frames if "/tapeline/" in frame.filename] or frames
        place = f"{Path(ours[-1].filename).name}:{ours[-1].lineno}"
        faults.setdefault(f"{type(error).__name__} at {place}", traceback.format_exc())
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
