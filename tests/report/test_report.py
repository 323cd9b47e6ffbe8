"""What the report is made of, and its command. `test_report_page.py` has it in a browser."""

import itertools
import re
from collections import Counter
from importlib import resources
from pathlib import Path

import numpy as np
import pytest
from export_support import cut_at, gpu_trace, made, span
from hypothesis import given
from hypothesis import strategies as st
from support import TESTS, cli, cli_json, refusal, value

import tapeline
from tapeline.analysis.memory.heaps import peaks_of
from tapeline.events import NONE, Frame, Label, Process, SpanFlag
from tapeline.model.selected import Selected
from tapeline.model.selection import Selection
from tapeline.report import assembly
from tapeline.report.contents import curves, detail
from tapeline.report.contents.flame import flames
from tapeline.report.contents.heaps import heap_curves
from tapeline.report.contents.tracks import tracks_of
from tapeline.schema.layout import Origin

TAPE = TESTS / "data" / "format-1.tape"
# Machado, Oliveira and Fernandes (2009), at full severity, on linear RGB.
SIGHTS = {
    "usual": np.eye(3),
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}
forests = st.recursive(st.just([]), lambda inner: st.lists(inner, max_size=5), max_leaves=40)


@pytest.fixture(scope="module")
def trace(torch):
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Tanh(), torch.nn.Linear(256, 1))
    optimizer = torch.optim.Adam(model.parameters())
    with tapeline.profile() as recording:
        for _ in range(12):
            optimizer.zero_grad()
            model(torch.ones(32, 64)).sum().backward()
            optimizer.step()
    return recording.trace


def nested(forest):
    """Spans with a gap before and after each child, and the depth of each."""
    spans, depths, clock = [], [], itertools.count(0, 7)

    def add(children, parent, depth):
        for child in children:
            row, start = len(spans), next(clock)
            spans.append(None)
            depths.append(depth)
            add(child, row, depth + 1)
            spans[row] = span("a", start, next(clock), parent)

    add(forest, NONE, 0)
    return spans, depths


@given(forests, st.integers(0, 12), st.lists(st.integers(0, 200), max_size=3))
def test_each_span_is_in_one_box_at_its_depth_and_boxes_never_overlap(forest, most, cuts):
    spans, depths = nested(forest)
    everything = Selected(cut_at(made(spans), cuts)._run)
    rest = detail.lengths_beside(everything, detail._none)
    boxes = tracks_of(everything, detail._none, rest, most).boxes
    sizes = np.maximum(boxes.merged, 1)
    assert boxes.id.tolist() == (np.cumsum(sizes) - sizes).tolist()
    assert sizes.sum() == len(spans)
    assert np.count_nonzero(boxes.merged == 0) <= most
    assert boxes.lane.tolist() == [depths[row] for row in boxes.id]
    ends = boxes.start_ns + boxes.dur_ns
    for first, size, end in zip(boxes.id, sizes, ends, strict=True):
        assert end == max(one["start_ns"] + one["dur_ns"] for one in spans[first : first + size])
    for lane in set(boxes.lane):
        assert (boxes.start_ns[boxes.lane == lane][1:] >= ends[boxes.lane == lane][:-1]).all()


def test_spans_that_overlap_get_lanes_beneath_those_that_nest():
    loose = {"flags": SpanFlag.OVERLAPS}
    spans = [span("a", 0, 50, **loose), span("in a", 5, 9, 0), span("b", 10, 90, **loose)]
    spans.append(span("c", 60, 99, **loose))
    assert detail.fitted_timeline(made(spans)._run, 10).tracks.boxes.lane.tolist() == [
        1,
        0,
        2,
        1,
    ]


def test_a_long_run_keeps_every_span_of_a_typical_step(trace):
    total = value(trace, "select count(*) from spans")
    timeline = detail.fitted_timeline(trace._run, total // 2)
    boxes, (start, end) = timeline.tracks.boxes, timeline.whole_ns
    assert len(boxes.id) < total // 2
    assert np.count_nonzero(boxes.merged == 0) + timeline.tracks.merged == total
    in_step = trace.sql(f"select id from spans where start_ns >= {start} and start_ns < {end}")
    assert {row for (row,) in in_step.fetchall()} < set(boxes.id[boxes.merged == 0])


def test_chosen_steps_are_whole_with_the_kernels_that_they_launched(monkeypatch):
    monkeypatch.setattr(detail, "_AROUND_CHOSEN", 0)
    timeline = detail.chosen_timeline(Selected(gpu_trace()._run, Selection("1:2")))
    boxes, links = timeline.tracks.boxes, timeline.tracks.links
    assert boxes.id[boxes.merged == 0].tolist() == [0, 3, 4, 8, 10]
    assert (boxes.id[links.source].tolist(), boxes.id[links.target].tolist()) == ([4], [8])
    assert timeline.whole_ns == (1000, 2000)
    monkeypatch.setattr(detail, "_MOST_CHOSEN", 4)
    with pytest.raises(tapeline.Error, match="have 5 spans, and a page holds 4"):
        gpu_trace().report(steps="1:2")


def test_a_page_of_spans_with_large_arguments_shrinks_to_fit(monkeypatch):
    noise = np.random.default_rng(0)
    labels = [Label("user", "a", args=f'{{"x": "{noise.bytes(200).hex()}"}}') for _ in range(2000)]
    trace = made([span(label, 9000 * n, 9000 * n + n) for n, label in enumerate(labels)])
    whole = trace.report("whole.html").stat().st_size
    monkeypatch.setattr(assembly, "_SMALL_FILE", (2000, 100_000))
    monkeypatch.setattr(assembly, "_FEWEST_SPANS", 100)
    assert trace.report("less.html").stat().st_size < whole - 400_000


@pytest.mark.parametrize("points", [40, 10**6])
def test_the_memory_curve_is_exact_at_each_moment_and_has_the_peak(trace, points):
    (curve,) = heap_curves(trace._run, peaks_of(trace._run)[:1], points)
    assert curve.is_thinned == (points == 40)
    assert len(curve.time_ns) <= points + 4
    assert sum(curve.by_role.values()).max() == trace.memory().data["peak"]["bytes"]
    for row in range(0, len(curve.time_ns), len(curve.time_ns) // 8):
        ns = curve.time_ns[row]
        alive = trace.sql(f"""select role, sum(bytes) from allocations
            where coalesce(alloc_ns <= {ns}, true) and coalesce(free_ns > {ns}, true) group by 1""")
        shown = {role: sizes[row] for role, sizes in curve.by_role.items() if sizes[row]}
        assert shown == dict(alive.fetchall())


def test_a_long_counter_keeps_its_spikes():
    values = [5.0] * 1000
    values[333], values[777] = 99.0, -1.0
    trace = made([], points=[(Label("counter", "loss"), ns, v) for ns, v in enumerate(values)])
    (curve,), _ = curves.counter_curves(trace._run, 10, 20)
    kept = dict(zip(curve.time_ns.tolist(), curve.values, strict=True))
    assert len(kept) < 25
    assert (kept[333], kept[777]) == (99, -1)


def test_the_flame_graph_charges_each_line_as_the_ranking_does(trace):
    flame = flames(trace._run)[0]
    own = Counter()
    for node, ns in zip(flame.nodes, flame.total_ns, strict=True):
        if node.kind == "frame":
            own[node.file, node.line] += ns
            above = flame.nodes[node.parent]
            while above.kind == "library":
                above = flame.nodes[above.parent]
            own[above.file, above.line] -= ns
    ranked = Counter({(row["file"], row["line"]): row["self_ns"] for row in trace.top("line").data})
    # Each rounds down the samples of its own rows.
    assert +own == pytest.approx(+ranked, abs=100)


def test_library_frames_fold_into_one_and_torch_s_are_left_out():
    frames = [
        Frame(0, "/a/train.py", "main", 3, Origin.USER),
        Frame(1, "/env/site-packages/transformers/trainer.py", "train", 4, Origin.LIBRARY),
        Frame(2, "/env/site-packages/torch/nn/module.py", "call", 5, Origin.RUNTIME),
        Frame(3, "/env/site-packages/transformers/gpt2.py", "forward", 6, Origin.LIBRARY),
    ]
    spans = [
        span(Label("op", "linear"), 0, 90, stack=4),
        span(Label("op", "mm"), 9, 69, 0, stack=4),
    ]
    trace = made(spans, frames=frames, processes=[Process(0, pid=10, end_ns=90)])
    folded, unfolded = flames(trace._run)
    assert [node.name for node in folded.nodes] == ["all", "main", "transformers", "linear", "mm"]
    assert folded.total_ns == [90, 90, 90, 90, 60]
    assert [node.name for node in unfolded.nodes][1:4] == ["main", "train", "forward"]


def test_device_work_is_under_what_launched_it():
    device = flames(gpu_trace()._run)[-1]
    assert [node.name for node in device.nodes][:5] == [
        "all",
        "loop",
        "host0",
        "launch0",
        "kernel0",
    ]
    assert device.total_ns[:5] == [900, 900, 300, 300, 300]


@pytest.mark.parametrize("sight", SIGHTS)
@pytest.mark.parametrize(
    "names",
    [
        "data forward backward optimizer comm other",
        "parameter gradient optimizer activation temporary other",
    ],
    ids=["phases", "roles"],
)
def test_colour_blind_readers_can_tell_the_colours_apart(names, sight):
    style = resources.files("tapeline.report.page").joinpath("css", "theme.css").read_text()
    hexes = [found for name in names.split() for found in re.findall(f"--{name}: #(\\w+);", style)]
    assert len(hexes) == 6  # so both themes have the same
    rgb = np.array([list(bytes.fromhex(one)) for one in hexes]) / 255
    seen = (((rgb + 0.055) / 1.055) ** 2.4 @ np.transpose(SIGHTS[sight])).clip(0, 1)
    to_xyz = [[0.434, 0.376, 0.190], [0.213, 0.715, 0.072], [0.018, 0.109, 0.873]]
    x, y, z = np.cbrt(seen @ np.transpose(to_xyz)).T
    lab = np.stack([116 * y, 500 * (x - y), 200 * (y - z)], axis=1)
    # In CIELAB, 2.3 is just noticeable.
    assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(lab, 2)) > 15


def test_the_command_names_the_page_after_the_trace_and_replaces_it_only_by_force():
    Path("format-1.html").write_text("mine")
    assert "--force" in refusal("report", TAPE)
    assert Path("format-1.html").read_text() == "mine"
    written = cli_json("report", TAPE, "--force")
    assert written == {"path": "format-1.html", "bytes": Path("format-1.html").stat().st_size}


def test_open_hands_the_page_to_the_browser(script):
    browser = Path(script('#!/bin/sh\necho "$1" > opened', "browser")).absolute()
    browser.chmod(0o755)
    cli("report", TAPE, "-o", "a b.html", "--open", env={"BROWSER": str(browser)})
    assert Path("opened").read_text().strip() == Path("a b.html").absolute().as_uri()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": "run.json"}, "End run.json in .html"),
        ({"steps": "7:9"}, "The trace has 3 steps"),
        ({"steps": "soon"}, "Cannot read the steps"),
        ({"against": "missing.tape"}, "missing.tape"),
        ({"path": "x" * 300 + ".html"}, "Cannot write"),
    ],
)
def test_bad_options_are_refused_and_leave_no_file(options, message):
    with pytest.raises(tapeline.Error, match=message):
        gpu_trace().report(**options)
    assert not list(Path().iterdir())
