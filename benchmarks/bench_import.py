"""Loading torch.profiler's JSON and ranking its kernels, against json.load and against HTA.

HolisticTraceAnalysis brings many dependencies, so it is run from an environment of its own:
set HTA_PYTHON to that Python. Give `small` or `large` to run one half only.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import best_of, check, in_new_process, seconds, show

import tapeline

MB = 10**6
HOST = '"pid": 4100, "tid": 4100'
STREAM = '"pid": 0, "tid": 7'
OPERATORS = ["addmm", "mm", "bmm", "add_", "mul", "gelu", "softmax", "layer_norm", "copy_", "sum"]
HEADER = """{
  "schemaVersion": 1,
  "deviceProperties": [{"id": 0, "name": "Generated GPU"}],
  "distributedInfo": {"backend": "nccl", "rank": 0, "world_size": 1},
  "baseTimeNanoseconds": 1711964646000000000,
  "traceEvents": ["""
FOOTER = """
  {"name": "Record Window End", "ph": "i", "s": "g", "pid": "", "tid": "", "ts": %s}
  ],
  "traceName": "generated.json"
}"""

# Imports are not timed, on either side.
HTA = """
import logging, sys, time
from hta.trace_analysis import TraceAnalysis
logging.disable(logging.CRITICAL)
start = time.perf_counter()
TraceAnalysis(trace_dir=sys.argv[1]).get_gpu_kernel_breakdown(visualize=False)
print(time.perf_counter() - start)
"""
OURS = """
import time, tapeline.api.reading
start = time.perf_counter()
assert tapeline.load({path!r}).top("kernel").data
open({result!r}, "w").write(str(time.perf_counter() - start))
"""


def us(ns):
    return f"{ns // 1000}.{ns % 1000:03d}"


def complete(cat, name, track, start, dur, args):
    return f"""
  {{
    "ph": "X", "cat": "{cat}", "name": "{name}", {track},
    "ts": {us(start)}, "dur": {us(dur)},
    "args": {{
      {args}
    }}
  }},"""


def arrow(ph, number, track, time):
    binding = ', "bp": "e"' * (ph == "f")
    return f"""
  {{
    "ph": "{ph}", "id": {number}, {track}, "ts": {us(time)},
    "cat": "ac2g", "name": "ac2g"{binding}
  }},"""


def layers(rng, with_shapes):
    """A step's 1,000 operators, with 300 sets of shapes and 80 kernels between them."""
    sorts = []
    for number in range(300):
        shapes = [[rng.choice([8, 64, 512, 1024]) for _ in range(2)] for _ in range(3)]
        inputs = (
            f'"Concrete Inputs": ["", "", ""], "Input type": ["float", "float", "float"], '
            f'"Input Strides": {[[shape[1], 1] for shape in shapes]}, "Input Dims": {shapes}, '
        ) * with_shapes
        kernel = (
            f"void at::native::vectorized_elementwise_kernel<4, at::native::Functor{number % 80}"
            "<float>, at::detail::Array<char*, 3> >(int, at::detail::Array<char*, 3>)"
        )
        launch = (
            f'"registers per thread": 32, "shared memory": 0, "blocks per SM": {number / 7:.6f}, '
            f'"warps per SM": {number / 3:.6f}, "grid": [{number + 1}, 1, 1], '
            '"block": [128, 1, 1], "est. achieved occupancy %": 50'
        )
        sorts.append((OPERATORS[number % len(OPERATORS)], inputs, kernel, launch))
    return [rng.choice(sorts) for _ in range(1000)]


def generate(path, size, with_shapes=True):
    """A GPU training run, laid out as torch.profiler lays it out."""
    rng = random.Random(0)
    step_layers = layers(rng, with_shapes)
    now, number, step = 4_458_676_456_914_077, 0, 0
    with path.open("w") as file:
        file.write(HEADER)
        while file.tell() < size:
            host, device, began = [], [], now
            for name, inputs, kernel, launch in step_layers:
                number += 1
                now += rng.randrange(40_000, 60_000)
                ids = f'"External id": {number}, "correlation": {number}'
                for depth, inner in enumerate([name, "empty", f"_{name}"]):
                    args = (
                        f'"External id": {number}, "Sequence number": {number}, "Fwd thread id": 0'
                        f', "Record function id": 0, {inputs}"Ev Idx": {3 * number + depth}'
                    )
                    start, dur = now + (0, 1000, 6000)[depth], (30_000, 3000, 20_000)[depth]
                    dur += rng.randrange(1000)
                    host.append(complete("cpu_op", f"aten::{inner}", HOST, start, dur, args))
                called, ran = now + 10_000, now + 18_000
                args = f'{ids}, "queued": 0, "device": 0, "context": 1, "stream": 7, {launch}'
                call = f'{ids}, "cbid": 211'
                device += [
                    complete("kernel", kernel, STREAM, ran, rng.randrange(2000, 39_000), args),
                    arrow("f", number, STREAM, ran),
                    complete("cuda_runtime", "cudaLaunchKernel", HOST, called, 6000, call),
                    arrow("s", number, HOST, called),
                ]
            now += 100_000
            step += 1
            name, args = f"ProfilerStep#{step}", f'"External id": {10**9 + step}'
            file.write(complete("user_annotation", name, HOST, began, now - began, args))
            file.writelines(host + device)
        file.write(FOOTER % us(now))
    return path


def against_others(path, title):
    def plain():
        with path.open() as file:
            json.load(file)

    def hta():
        command = [os.environ["HTA_PYTHON"], "-c", HTA, path.parent]
        return float(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1])

    def ours():
        return seconds(lambda: tapeline.load(path).top("kernel").data)

    best = best_of(5, {"tapeline": ours, "json.load": lambda: seconds(plain)})
    show(f"100 MB {title}: load and rank kernels", f"{best['tapeline']:.2f} s")
    check("against json.load alone", best["tapeline"] / best["json.load"], "x", at_most=1)
    if "HTA_PYTHON" not in os.environ:
        show("faster than HolisticTraceAnalysis", "not measured: HTA_PYTHON is not set")
        return
    best = best_of(2, {"tapeline": ours, "hta": hta})
    check("faster than HolisticTraceAnalysis", best["hta"] / best["tapeline"], "x", at_least=5)


def scaling(small, large):
    peaks = {}

    def timed(path):
        result = path.with_suffix(".seconds")
        _, peaks[path] = in_new_process(OURS.format(path=str(path), result=str(result)))
        return float(result.read_text())

    best = best_of(3, {"small": lambda: timed(small), "large": lambda: timed(large)})
    show("1 GB: load and rank kernels", f"{best['large']:.1f} s")
    check("against 100 MB", best["large"] / best["small"], "x", at_most=12)
    check("peak memory", peaks[large] / 2**30, " GiB", at_most=2)


def main(halves):
    with tempfile.TemporaryDirectory() as folder:
        small = generate(Path(folder, "small.json"), 100 * MB)
        if "small" in halves:
            against_others(small, "with shapes")
            # The harder case: more events, and none of the many small lists that slow json.load.
            bare = Path(folder, "bare", "small.json")
            bare.parent.mkdir()
            against_others(generate(bare, 100 * MB, with_shapes=False), "without shapes")
        if "large" in halves:
            scaling(small, generate(Path(folder, "large.json"), 1000 * MB))


if __name__ == "__main__":
    main(sys.argv[1:] or ["small", "large"])
