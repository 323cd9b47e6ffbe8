"""However a run is cut into windows, what shows each event shows the same."""

import gc
import json
import os
import random
import warnings
import zlib
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
from export_support import cut_at, gpu_trace
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace
from support import cli, rows
from test_windows import JOB, awkward_times, random_run

import tapeline
from tapeline.analysis.memory.heaps import peaks_of
from tapeline.events import NONE
from tapeline.model import run as run_module
from tapeline.readers.tape import outcomes
from tapeline.readers.tape.file import TapeFile
from tapeline.report.contents.detail import fitted_timeline, span_count
from tapeline.report.contents.heaps import heap_curves
from tapeline.tables import spilling
from tapeline.writers.timeline import ExportWarning


def chrome(trace, **options):
    """Its events, with each flow's two ends as one; and the nesting that is read back."""
    with warnings.catch_warnings(action="ignore", category=ExportWarning):
        path = trace.export("out.json", force=True, **options)
    groups = defaultdict(list)
    for number, event in enumerate(json.loads(path.read_text())["traceEvents"]):
        groups[event.pop("id", -number)].append(json.dumps(event))
    nesting = """select a.tid, a.start_ns, a.dur_ns, a.self_ns, b.start_ns, b.dur_ns
        from spans a left join spans b on b.id = a.parent_id order by all"""
    return sorted(groups.values()), rows(tapeline.load(path), nesting)


def perfetto(trace, **options):
    """The begins and ends on each thread's track, in the file's order; and each flow's spans."""
    data = trace.export("out.pftrace", force=True, **options).read_bytes()
    threads, slices, flows = {}, defaultdict(list), defaultdict(list)
    for outer in Trace.FromString(data).packet[1:]:
        for packet in Trace.FromString(zlib.decompress(outer.compressed_packets)).packet:
            track, event = packet.track_descriptor, packet.track_event
            if track.HasField("thread"):
                threads[track.uuid] = track.thread.pid, track.thread.tid
            if event.track_uuid in threads:
                slices[threads[event.track_uuid]].append((packet.timestamp, event.type))
            for flow in event.flow_ids:
                flows[flow].append((packet.timestamp, threads.get(event.track_uuid, ())))
    return slices, sorted(map(sorted, flows.values()))


def shown(trace, **options):
    tables = ("spans", "flows", "samples", "allocations", "collectives")
    found = {name: trace.sql(f"from {name} order by all", **options).fetchall() for name in tables}
    folded = trace.export("out.folded", force=True, **options).read_text().splitlines()
    found |= {"chrome": chrome(trace, **options), "perfetto": perfetto(trace, **options)}
    found |= {"folded": sorted(folded), "where": trace.where(**options).data}
    if found["allocations"]:
        found["memory"] = trace.memory(**options).data
    return found | {"diff": trace.diff(trace, **options).data}


def drawn(trace):
    """The report's timeline and memory, whole and thinned."""
    run, found = trace._run, []
    for most in (span_count(run), span_count(run) // 3):
        tracks = fitted_timeline(run, most).tracks
        found += [one.tolist() for one in vars(tracks.boxes).values()]
        found.append(sorted(zip(tracks.links.source, tracks.links.target, strict=True)))
        for curve in heap_curves(run, peaks_of(run), most // 4):
            found += [one.tolist() for one in (curve.time_ns, *curve.by_role.values())]
    return found


def check(trace, *steps, count=10):
    cut = cut_at(trace, list(awkward_times(trace, random.Random(1), count)))
    # These are read in one piece, and by other code.
    spans = trace._run.events.spans
    listed = f"select start_ns, self_ns, coalesce(parent_id, {NONE}) from spans order by id"
    expected = np.stack([spans.start_ns, spans.self_ns, spans.parent], 1).tolist()
    assert list(map(list, rows(cut, listed))) == expected
    assert drawn(cut) == drawn(trace)
    for some in (*steps, None):
        whole = shown(trace, steps=some)
        assert shown(cut, steps=some) == whole
    return whole


@pytest.mark.parametrize("options", [(), ("--ring", "1MB")], ids=" ".join)
def test_a_recorded_job(script, options, monkeypatch):
    monkeypatch.setattr(outcomes, "BLOCK", 100)
    monkeypatch.setattr(spilling, "MOST_ROWS_HELD", 2000)
    cli("run", "-q", "-o", "job.tape", *options, script(JOB), 100 if options else 8, "die")
    whole = check(tapeline.load("job.tape"), *([] if options else ["2::3"]))
    assert "backward" in {kind for _, _, kind in whole["flows"]}
    assert whole["memory"]["peak"]["bytes"] > 20 << 20


def test_a_device_that_lags_its_host():
    assert len(check(gpu_trace(), "1")["flows"]) == 3


def test_two_ranks_of_a_real_job(shared):
    assert check(tapeline.load(shared / "traces" / "hta" / "two_ranks"), count=4)["collectives"]


@pytest.mark.parametrize("seed", range(3))
def test_random_runs(seed):
    assert check(random_run(random.Random(seed)))["flows"]


@pytest.fixture
def long_tape(script, monkeypatch):
    program = script("""
        import torch, tapeline
        weight = torch.ones(4, requires_grad=True)
        with tapeline.span("all"):
            for _ in range(3000):
                (weight * 2).sum().backward()
                tapeline.step()
    """)
    cli("run", "-q", "-o", "long.tape", program)
    monkeypatch.setattr(run_module, "EVENTS_IN_WINDOW", 5000)
    monkeypatch.setattr(outcomes, "BLOCK", 5000)
    return "long.tape"


def test_no_verb_has_a_long_tape_in_memory_whole(long_tape, monkeypatch):
    sizes, records = Counter(), TapeFile.records

    def counting(*arguments):
        sizes[len(found := records(*arguments))] += 1
        return found

    monkeypatch.setattr(TapeFile, "records", counting)
    trace = tapeline.load(long_tape)
    for suffix in ("json", "pftrace", "folded", "parquet"):
        trace.export(f"out.{suffix}")
    trace.report(), trace.memory(), trace.diff(trace), trace.where(steps="-1")
    trace.sql("from spans, flows, samples, allocations")
    ((count, self_ns, dur_ns),) = rows(
        trace, "select count(*), sum(self_ns), sum(dur_ns) filter (parent_id is null) from spans"
    )
    assert self_ns == dur_ns
    assert max(sizes) < count / 3


def test_a_large_table_lies_in_the_temporary_folder_while_a_result_needs_it(monkeypatch):
    monkeypatch.setattr(spilling, "MOST_ROWS_HELD", 0)
    os.mkdir("odd [1]*")
    monkeypatch.setattr("tempfile.tempdir", os.path.abspath("odd [1]*"))
    result = gpu_trace().sql("select count(*) from spans")
    gc.collect()
    assert any(Path().rglob("*.parquet"))
    assert result.fetchall() == [(11,)]
    del result
    gc.collect()
    assert not any(Path().rglob("*.parquet"))


def test_a_temporary_folder_that_cannot_be_used_is_named_as_the_cause(monkeypatch):
    monkeypatch.setattr(spilling, "MOST_ROWS_HELD", 0)
    monkeypatch.setattr("tempfile.tempdir", os.path.abspath("missing"))
    with pytest.raises(tapeline.Error, match=r"temporary folder: No such file.*Set TMPDIR"):
        gpu_trace().export("out.parquet")
