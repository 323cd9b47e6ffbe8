#!/usr/bin/env bash
# Runs the GPU tests and the GPU benchmark on real hardware, with no network and no DuckDB.
# PYTHON must have a CUDA build of torch, and NumPy, Rich, Typer, pytest, hypothesis, pip,
# scikit-build-core and CMake. Nothing is installed into it. The tapes stay in build/gpu/tapes.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
home=$PWD/build/gpu

if ! "$python" -c "import sys, torch; sys.exit(not torch.cuda.is_available())"; then
  echo "$python has no torch that sees an NVIDIA GPU. Set PYTHON to one that does." >&2
  exit 2
fi

"$python" -m venv --clear --without-pip "$home/venv"
packages=$("$home/venv/bin/python" -c "import sysconfig; print(sysconfig.get_path('platlib'))")
"$python" -c "import site; print(*site.getsitepackages(), sep='\n')" >"$packages/borrowed.pth"
PATH=$("$python" -c "import sysconfig; print(sysconfig.get_path('scripts'))"):$PATH
"$home/venv/bin/python" -m pip install --quiet --no-index --no-deps --no-build-isolation \
  --ignore-installed .

status=0
TAPELINE_TEST_GPU=1 "$home/venv/bin/python" -m pytest tests/gpu --basetemp "$home/tapes" "$@" ||
  status=$?
"$home/venv/bin/python" benchmarks/bench_gpu.py
exit "$status"
