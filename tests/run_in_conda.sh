#!/usr/bin/env bash
# Runs the tests in a conda-forge environment: tests/run_in_conda.sh python=3.13 pytorch=2.9
# Without a pytorch spec, it gets the newest. TESTS chooses others than those that read Python's
# frames, and MARKS is pytest's -m.
set -euo pipefail
cd "$(dirname "$0")/.."

prefix=${XDG_CACHE_HOME:-$HOME/.cache}/tapeline-environments/$(echo "$*" | tr -c 'a-z0-9.\n' -)
if [ ! -e "$prefix/.ready" ]; then
  micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge "$@" pytorch-cpu "pip>=25.1"
  touch "$prefix/.ready"
fi
"$prefix/bin/python" -m pip install --quiet --group test .
# shellcheck disable=SC2086
"$prefix/bin/python" -m pytest -q -m "${MARKS:-not slow}" ${TESTS:-tests/record/test_annotations.py \
  tests/record/test_attribution.py tests/record/test_python_time.py \
  tests/record/test_reasons.py tests/record/test_recording.py tests/record/test_shared_layers.py \
  tests/record/test_other_threads.py tests/record/test_heap.py tests/analysis/test_where_threads.py}
