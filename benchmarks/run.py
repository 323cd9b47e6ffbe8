"""Runs every benchmark, or those named: `python benchmarks/run.py overhead scale`."""

import os
import subprocess
import sys
from pathlib import Path

scripts = {
    path.stem.removeprefix("bench_"): path for path in Path(__file__).parent.glob("bench_*.py")
}
for name in sys.argv[1:] or sorted(scripts):
    if name not in scripts:
        sys.exit(f"There is no benchmark {name}. Choose from {', '.join(sorted(scripts))}.")
    print(name, flush=True)
    # Each in a process of its own, so that none inherits another's heap or callbacks.
    quiet = {"KINETO_LOG_LEVEL": "6", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    subprocess.run([sys.executable, scripts[name]], check=True, env=os.environ | quiet)
