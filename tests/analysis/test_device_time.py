"""A device's busy and idle time, on a timeline small enough to work out by hand."""

import json
from pathlib import Path

import pytest
from rich.console import Console
from support import rows

import tapeline
from tapeline.analysis.device import HostActivity, device_use
from tapeline.analysis.scope import scopes
from tapeline.render.device import devices

US = 1000


def span(cat, name, ts, end, pid=100, tid=100, **args):
    place = {"pid": pid, "tid": tid, "ts": ts, "dur": end - ts}
    return {"ph": "X", "cat": cat, "name": name, **place, "args": args}


def launched(number, at, cat, name, ts, end, stream=7, gpu=0):
    return [
        span("cuda_runtime", "cudaLaunchKernel", at, at + 1, correlation=number),
        span(cat, name, ts, end, gpu, stream, correlation=number),
    ]


def uses(trace):
    return device_use(trace._run, scopes(trace._run)[0])


def load(*events):
    Path("trace.json").write_text(json.dumps(events))
    return tapeline.load("trace.json")


@pytest.fixture
def trace():
    return load(
        span("cpu_op", "aten::mm", 0, 8),
        *launched(1, 1, "kernel", "gemm", 10, 50),
        *launched(2, 3, "kernel", "ncclKernel_AllReduce", 40, 70, stream=9),
        *launched(3, 5, "kernel", "gemm", 73, 100),  # queued for the 3 before it
        span("user_annotation", "load batch", 90, 170),
        span("cpu_op", "aten::stack", 140, 160),
        span("cpu_op", "aten::to", 180, 220),
        span("cpu_op", "aten::copy_", 185, 215),
        *launched(4, 200, "gpu_memcpy", "Memcpy HtoD", 204, 210),  # 100 unlaunched, 4 queued
        span("kernel", "[bold]\x1b[2J", 230, 240, 0, 7),  # no launch for the 20 before it
        span("gpu_user_annotation", "ProfilerStep#4", 10, 300, 0, 7),
        span("cuda_sync", "Stream Sync", 240, 300, 0, 7),
        *launched(5, 300, "gpu_memset", "Memset", 310, 315, gpu=1),
    )


def test_device_time_is_a_union_over_streams_for_each_device(trace):
    assert rows(trace, "from device_time") == [
        (0, "cuda:0", *(us * US for us in (230, 103, 127, 77, 30, 10))),
        (0, "cuda:1", *(us * US for us in (5, 5, 0, 0, 0, 0))),
    ]


def test_idle_time_is_split_by_its_reason(trace):
    use, _ = uses(trace)
    assert (use.unlaunched_ns, use.queued_ns, use.unexplained_ns) == (100 * US, 7 * US, 20 * US)
    assert use.host[0] == HostActivity("load batch", 50 * US)
    assert set(use.host[1:]) == {
        HostActivity("aten::stack", 20 * US),
        HostActivity("aten::to", 20 * US),
        HostActivity("code outside operators", 10 * US),
    }


def test_kernels_are_ranked_with_the_innermost_operator_that_launched_them(trace):
    ranked = [tuple(row.values()) for row in trace.top("kernel").data]
    assert ranked[0] == ("gemm", "kernel", 2, 67 * US, 33_500, 40 * US, "aten::mm")
    assert ranked[3:] == [
        ("Memcpy HtoD", "memcpy", 1, 6 * US, 6 * US, 6 * US, "aten::copy_"),
        ("Memset", "memset", 1, 5 * US, 5 * US, 5 * US, None),
    ]


def test_the_text_gives_the_largest_reason_first_and_fits_80_columns(trace):
    console = Console(width=80, record=True)
    for part in devices(uses(trace)):
        console.print(part)
    lines = [line.rstrip() for line in console.export_text().splitlines()]
    assert lines[0] == "Device cuda:0 was busy 45% of 230 µs, and idle for 127 µs"
    assert lines[2] == "  idle 100 µs (79%): the host had not launched the next kernel yet"
    assert lines[3].startswith("    it was in: load batch 50.0 µs, ")
    assert lines[6].startswith("Device cuda:1 ")
    assert any(line.startswith("[bold]\\x1b[2J") for line in lines)


def test_a_trace_with_no_device_says_so():
    trace = load(span("cpu_op", "aten::mm", 0, 8))
    assert uses(trace) == rows(trace, "from device_time") == []
    assert "no device work" in str(trace.top("kernel"))
