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


def main():
    parser = argparse.ArgumentParser("fuzz", description=fuzz.__doc__)
    parser.add_argument("--seed", type=int, default=int(time.time()), help="of the first case")
    parser.add_argument("--cases", type=int, help="stop after this many")
    parser.add_argument("--seconds", type=float, default=120, help="stop after this long")
    options = parser.parse_args()
    # A case that asks for too much gets MemoryError, and the machine lives.
    resource.setrlimit(resource.RLIMIT_DATA, (4 * cases.MEMORY_BYTES,) * 2)
    shared = Path(__file__).resolve().parents[3] / "shared"
    seen, count, opened = set(), 0, 0
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        starts = cases.originals(shared if shared.is_dir() else None)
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
