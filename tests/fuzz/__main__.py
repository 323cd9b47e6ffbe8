import argparse
import contextlib
import itertools
import resource
import sys
import tempfile
import time
from pathlib import Path

import fuzz
from fuzz import cases

SHARED = ["hta/mi250_minitoy.json", "hta/cpu_only_rank34.json", "catapult/nestable_async.json"]
SHARED += ["tensorflow/gpu_timeline.json", "viztracer/logging_integration.json"]


def main():
    parser = argparse.ArgumentParser("fuzz", description=fuzz.__doc__)
    parser.add_argument("--seed", type=int, default=int(time.time()), help="of the first case")
    parser.add_argument("--cases", type=int, help="stop after this many")
    parser.add_argument("--seconds", type=float, default=120, help="stop after this long")
    parser.add_argument("traces", nargs="*", type=Path, help="small ones to start from too")
    options = parser.parse_args()
    # A case that asks for too much gets MemoryError, and the machine lives.
    resource.setrlimit(resource.RLIMIT_DATA, (4 * cases.MEMORY_BYTES,) * 2)
    shared = Path(__file__).resolve().parents[3] / "shared" / "traces"
    others = [shared / name for name in SHARED if shared.is_dir()]
    others += [path.absolute() for path in options.traces]
    seen, count, opened = set(), 0, 0
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        starts = cases.originals(others)
        deadline = time.monotonic() + options.seconds
        for seed in itertools.islice(itertools.count(options.seed), options.cases):
            has_opened, faults = cases.faults_of(cases.write_case(seed, starts))
            count, opened = count + 1, opened + has_opened
            for fault in faults.keys() - seen:
                print(f"seed {seed}: {fault}\n{faults[fault]}", flush=True)
            seen |= faults.keys()
            if time.monotonic() > deadline:
                break
    print(f"{count} cases from seed {options.seed}; {opened} opened; {len(seen)} distinct faults")
    return bool(seen)


sys.exit(main())
