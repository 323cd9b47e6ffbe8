"""The report, in real Chromium."""

import base64
import json
import re
import textwrap
import zlib
from pathlib import Path
from types import SimpleNamespace

import pytest
from browser_support import VIEWS, Visit, chromium
from export_support import gpu_trace, made, span
from support import MS, NAP, cli, line_of, record, rows, value

import tapeline
from tapeline import units
from tapeline.analysis.ranks import ranks_of
from tapeline.events import Frame, Health, Label, Process, Thread
from tapeline.report import assembly
from tapeline.schema.layout import Origin

PROGRAM = """
import time, torch, tapeline
from torch import nn
from torch.utils.data import DataLoader
torch.set_num_threads(1)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(96, 512), nn.ReLU())
        self.head = nn.Linear(512, 7)
    def forward(self, x):
        hidden = self.body(x)  # body
        return self.head(hidden)
net, kept = Net(), []
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
for batch in DataLoader(torch.ones(8 * 48, 96), 48, num_workers=1, multiprocessing_context="fork"):
    loss = net(batch).sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    kept.append(torch.ones(1 << 18).exp())  # leak
    tapeline.counter("loss", loss.item())
tapeline.mark("done")
"""
MARKUP = "</script><img src=x onerror=alert(1)><b id=planted>&amp;\"'`<!--"


@pytest.fixture(scope="module")
def tab():
    with chromium() as browser:
        yield Visit(browser)


@pytest.fixture
def visit(tab):
    tab.faults.clear()
    yield tab
    tab.settle()
    assert tab.faults == []


@pytest.fixture(scope="module")
def run(tab, torch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    program, tape = folder / "train.py", folder / "run.tape"
    program.write_text(textwrap.dedent(PROGRAM))
    cli("run", "-q", "-o", tape, program)
    trace = tapeline.load(tape)
    return SimpleNamespace(trace=trace, program=program, page=trace.report(folder / "run.html"))


def stretch(visit):
    return tuple(int(ns) for ns in visit.state()["t"].split(":"))


def test_every_view_of_a_recorded_run_has_the_terminal_s_numbers(visit, run):
    visit.open(run.page)
    summary = run.trace.summary().data
    assert f"A step takes\n{units.duration(summary['steps']['mean_ns'])}" in visit.text()
    assert "Nothing was lost" in visit.text() or summary["health"][0]["code"] in visit.text()
    assert visit.pixels("forward") > 0

    visit.show("Timeline")
    assert min(map(visit.pixels, ["forward", "backward", "data", "counter"])) > 0

    visit.show("Layers")
    modules = run.trace.top("module").data
    assert [(row["forward"], row["backward"], row["work"]) for row in visit.table()] == [
        (
            *(units.duration(m[key] or None) for key in ("forward_ns", "backward_ns")),
            units.flops(m["flops"]),
        )
        for m in modules
    ]

    visit.show("Source")
    listed = [row for row in visit.table() if "line" in row]  # not the gaps
    shown = {row["line"]: row["time"] for row in listed if row["time"]}
    lines = run.trace.lines().data
    assert shown == {str(r["line"]): units.duration(r["time_ns"]) for r in lines if r["time_ns"]}

    assert "<module>" in visit.show("Flame graph")

    peak = run.trace.memory().data["peak"]
    assert f"{units.size(peak['bytes'])} of tensors at the peak" in visit.show("Memory")
    assert visit.table()[0]["size"] == units.size(peak["by_line"][0]["bytes"])
    assert visit.pixels("parameter") > 0

    visit.show("Tables")
    assert [(row["self"], row["calls"]) for row in visit.table()] == [
        (units.duration(row["self_ns"] or None), f"{row['calls']:,}")
        for row in run.trace.top().data
    ]


def test_a_finding_leads_to_its_line_and_its_spans_and_back(visit, run):
    page, line = visit.open(run.page), line_of(run.program, "leak")
    page.locator(".finding", has_text="memory_growth").get_by_text(f"train.py:{line}").click()
    assert "kept.append" in visit.text("tr.chosen")
    page.get_by_text("Its spans on the timeline").click()
    count = value(run.trace, f"select count(*) from spans where line = {line}")
    assert f"of {count} spans" in visit.text(".found")
    state = visit.state()
    assert value(run.trace, f"select line from spans where id = {state['span']}") == line

    details = visit.text(".details")
    page.reload()
    assert visit.text(".details") == details
    page.locator(".details").get_by_text(f"train.py:{line}").first.click()
    assert "memory_growth" in visit.text("tr.details")
    for view in ("timeline", "source", "overview"):
        page.go_back()
        page.wait_for_selector(f"main.{view}")


def test_a_span_shows_its_shapes_module_line_and_stack_and_leads_to_its_backward(visit, run):
    ((forward, backward, ns),) = rows(
        run.trace,
        """select id, to_id, dur_ns from spans join flows on id = from_id
        where step = 3 and module = 'body.0' and name = 'aten::addmm'""",
    )
    page = visit.open(run.page, view="timeline", span=forward)
    details = visit.text(".details")
    for fact in ("48×96", "96×512", "float32", "body.0", "hidden = self.body(x)", "Net.forward"):  # noqa: RUF001
        assert fact in details
    assert units.duration(ns) in details
    page.keyboard.press("]")
    assert visit.state()["span"] == str(backward)
    page.locator(".details").get_by_text("body.0").click()
    assert "body.0" in visit.text("tr.chosen")


def test_a_batch_leads_to_the_worker_that_made_it(visit, run):
    fetch, wait = rows(run.trace, "select from_id, to_id from flows where kind = 'batch'")[2]
    page = visit.open(run.page, view="timeline", span=wait)
    page.get_by_role("button", name="DataLoader fetch").click()
    assert visit.state()["span"] == str(fetch)
    assert "DataLoader worker" in visit.text(".details")


def test_the_timeline_pans_and_zooms_by_mouse_trackpad_and_keys(visit):
    processes = [Process(0, pid=10, name="train", end_ns=1000 * MS)]
    trace = made(
        [span("early", 0, 450 * MS), span("late", 550 * MS, 1000 * MS)], processes=processes
    )
    page = visit.open(trace.report(), view="timeline", t=f"{400 * MS}:{600 * MS}")
    box = page.locator("canvas").bounding_box()
    left, width, y = box["x"] + 148, box["width"] - 148, box["y"] + 84

    page.mouse.click(left + width * 0.9, y)
    assert visit.text(".details h2").startswith("late")
    page.mouse.move(left + width * 0.75, y)
    page.mouse.down()
    page.mouse.move(left + width * 0.25, y, steps=3)
    page.mouse.up()
    assert stretch(visit) == pytest.approx((500 * MS, 700 * MS), abs=MS)
    page.mouse.wheel(-width / 2, 0)
    visit.settle()
    assert stretch(visit) == pytest.approx((400 * MS, 600 * MS), abs=MS)
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    visit.settle()
    page.keyboard.up("Control")
    start, end = stretch(visit)
    assert end - start < 150 * MS
    assert start + (end - start) / 4 == pytest.approx(450 * MS, abs=MS)  # under the pointer

    for key, (grows, moves) in {"w": (-1, 0), "d": (0, 1), "a": (0, -1), "s": (1, 0)}.items():
        page.keyboard.press(key)
        before, (start, end) = (start, end), stretch(visit)
        change = (end - start) - (before[1] - before[0])
        assert change * grows > 0 if grows else abs(change) <= 1 and (start - before[0]) * moves > 0
    page.keyboard.press(",")
    page.keyboard.press("f")
    assert visit.text(".details h2").startswith("early")
    start, end = stretch(visit)
    assert start <= 0 < 450 * MS <= end < 700 * MS


def test_the_keyboard_alone_reaches_views_searches_and_zooms_the_flame_graph(visit, run):
    page = visit.open(run.page)
    page.keyboard.type("2/relu")
    count = value(run.trace, "select count(*) from spans where name ilike '%relu%'")
    assert f"{count} spans" in visit.text(".found")
    page.keyboard.press("Enter")
    assert "relu" in visit.text(".details h2").lower()
    page.keyboard.press("Escape")
    page.keyboard.press("5")
    for _ in range(12):
        if not page.locator("div.flame :focus").count():
            page.keyboard.press("Tab")
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    zoomed = page.locator("div.flame :focus")
    assert zoomed.bounding_box()["width"] == page.locator("div.flame").bounding_box()["width"]
    assert int(visit.state()["node"]) > 0


def test_a_table_sorts_and_filters_and_its_address_keeps_both(visit, run):
    page = visit.open(run.page, view="tables")
    page.get_by_role("button", name="calls").click()
    page.get_by_role("searchbox").fill("ATEN::S")
    visit.state()
    page.reload()
    operators = [row for row in run.trace.top().data if "aten::s" in row["name"]]
    operators.sort(key=lambda row: -row["calls"])
    assert [row["name"] for row in visit.table()] == [row["name"] for row in operators]


def test_the_theme_follows_the_system_until_it_is_switched(visit, run):
    def is_dark():
        background = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(re.findall(r"\d+", background)[0]) < 64

    page = visit.open(run.page, scheme="dark", view="timeline")
    assert is_dark()
    page.get_by_label("Switch between light and dark").click()
    assert visit.pixels("card") > 40_000  # the canvas was drawn again
    visit.show("Memory")
    page.reload()
    page.wait_for_selector("main > *")
    assert not is_dark()


def test_no_view_is_wider_than_a_narrow_window(visit, run):
    page = visit.open(run.page, width=360)
    for view in VIEWS:
        visit.show(view)
        widths = page.evaluate(
            "[...document.querySelectorAll('html, main')].map(n => n.scrollWidth)"
        )
        assert max(widths) <= 360, view


def test_the_page_holds_only_functions_with_a_cost_and_no_secret(visit, script):
    program = f'''
        import time

        def unused():
            return "trade-secret"
        def wait(password="made-up"):
            """Two
            lines."""
            {NAP}
        wait()
    '''
    record(script(program)).report("run.html")
    packs = re.findall(r'text/plain">([^<]*)<', Path("run.html").read_text())
    data = b"".join(zlib.decompress(base64.b64decode(pack)) for pack in packs)
    assert b"lines." in data
    assert not re.search(b"trade-secret|made-up", data)
    visit.open("run.html", view="source")
    texts = {row["line"]: row[""] for row in visit.table() if "line" in row}
    assert texts["5"] == 'def wait(password="***"):'
    assert texts["8"] == f"    {NAP}"
    assert "4" not in texts


def test_a_damaged_address_opens_every_view(visit, run):
    keys = "t span node heap process table sort file line model measure theme"
    page = visit.open(run.page)
    for view in ("constructor", "timeline", "layers", "source", "flame", "memory", "tables"):
        for junk in ("__proto__", "-1e99:5"):
            state = "&".join(f"{key}={junk}" for key in keys.split())
            page.evaluate("hash => { location.hash = hash }", f"view={view}&{state}")
            visit.settle()
            assert visit.text()


def test_every_view_of_a_real_gpu_trace(visit, shared):
    trace = tapeline.load(shared / "traces/tracelens/h100_qwen.json.gz")
    page = visit.open(trace.report())
    assert "cuda:0 was busy" in visit.text()
    for view in VIEWS:
        visit.show(view)
        assert not page.locator(".empty").count(), view
    page.get_by_role("link", name="Kernels").click()
    kernels = trace.top("kernel").data
    assert [row["total"] for row in visit.table()] == [
        units.duration(k["total_ns"]) for k in kernels
    ]
    page.locator("td a").first.click()
    assert "cuda:0 stream 7" in visit.text(".details")
    page.keyboard.press("[")
    assert visit.text(".details h2").startswith(kernels[0]["operator"])
    visit.show("Layers")
    assert visit.table()[0]["device"] == units.duration(trace.top("module").data[0]["device_ns"])


def test_the_ranks_view_names_the_late_rank_and_leads_to_its_timeline(visit, shared):
    trace = tapeline.load(shared / "traces/param/dlrm_8_ranks")
    found, page = ranks_of(trace._run), visit.open(trace.report(), width=360)
    page.locator(".finding", has_text="straggler").get_by_role("link", name="Ranks").click()
    assert f"Rank {found.straggler.rank} is late" in visit.text()
    shown = [row["waiting"] for row in visit.table("table:has(.stretch)")]
    assert shown == [units.duration(rank.wait_ns) for rank in found.ranks]
    assert page.evaluate("document.querySelector('main').scrollWidth") <= 360
    page.get_by_role("link", name="rank 5").click()
    page.locator("canvas").click(position={"x": 200, "y": 105})
    assert "of rank 5" in visit.text(".details")


def test_a_page_against_an_earlier_run_opens_at_what_changed(visit):
    def steps(slow_ms):
        spans, ends, now = [], [], 0
        for step in range(20):
            for name, ms in (("same", 5), ("also the same", 5), (MARKUP, slow_ms)):
                spans.append(span(Label("op", name), now, now := now + ms * MS + step * 1000))
            ends.append((Label("step", "step"), now, 0))
        return made(spans, processes=[Process(0, pid=10, end_ns=now)], points=ends)

    before, after = steps(10), steps(20)
    page = visit.open(after.report(against=before))
    assert visit.text("h2") == str(before.diff(after)).split("\n")[0]
    row = visit.table(".card:last-child table")[0]
    assert [row[key] for key in ("name", "change", "verdict")] == [MARKUP, "+10.0 ms", "slower"]
    page.get_by_role("link", name=MARKUP).click()
    assert "of 20 spans" in visit.text(".found")


def test_an_arrow_joins_the_selected_span_to_its_kernel(visit):
    def ink(**state):
        visit.open("made.html", view="timeline", t="0:3500", **state)
        # After the launch ends and before its kernel starts.
        return visit.pixels("text", columns=(300, 500))

    gpu_trace().report()
    assert ink(span=10) == ink() < ink(span=2)
    assert "launches\nkernel0" in visit.text(".details")


def test_each_view_of_an_empty_trace_says_how_to_record_it(visit):
    with tapeline.profile(sample=False, memory=False) as recording:
        pass
    visit.open(recording.trace.report("empty.html"))
    for view in VIEWS:
        visit.show(view)
        assert re.search("[Rr]ecord", visit.text(".empty p")), view


def test_markup_stays_text_everywhere(visit):
    file = f"/{MARKUP.replace('/', '')}.py"
    label = Label(
        "op", MARKUP, json.dumps([[MARKUP]]), json.dumps([MARKUP]), json.dumps({MARKUP: MARKUP})
    )
    trace = made(
        [span(label, 0, 900, stack=1), span(Label("kernel", MARKUP), 100, 800, thread=1)],
        processes=[Process(0, pid=10, name=MARKUP, host=MARKUP, end_ns=1000)],
        threads=[Thread(0, 10, MARKUP), Thread(0, 7, MARKUP, MARKUP, 7)],
        frames=[Frame(0, file, MARKUP, 1, Origin.USER, module=1)],
        flows=[(0, 1, "launch")],
        points=[(Label("mark", MARKUP), 5, 0), (Label("counter", MARKUP), 5, float("nan"))],
    )
    events, trace.path = trace._run.events, MARKUP.replace("/", "")
    events.modules.add(events.modules[0]._make((MARKUP, MARKUP, MARKUP)))
    events.sources[file] = f"x = 1  # {MARKUP}"
    events.health.append(Health(0, MARKUP, 1, MARKUP))
    page = visit.open(trace.report("page.html"), view="timeline", span=0, q=MARKUP)
    assert page.title().startswith(trace.path)
    for view in (view for view in VIEWS if view != "Memory"):
        assert MARKUP in visit.show(view), view
        assert not page.locator("img, #planted").count()


def test_the_page_can_neither_fetch_nor_make_markup(visit, run):
    page = visit.open(run.page)
    assert page.evaluate("fetch('data:,').then(() => 'fetched', () => 'refused')") == "refused"
    assert page.evaluate("() => { try { document.body.innerHTML = 'x' } catch { return true } }")
    visit.settle()
    visit.faults.clear()  # the browser has reported both


def test_a_notebook_shows_the_same_page_in_a_sandbox(visit, run):
    Path("notebook.html").write_text(
        f"<!doctype html><link rel=icon href=data:,>{run.trace._repr_html_()}"
    )
    page = visit.open("notebook.html", ready="iframe")
    frame = page.frame_locator("iframe")
    frame.locator(".finding", has_text="memory_growth").get_by_text("train.py").click()
    frame.get_by_text("Its spans on the timeline").click()
    assert "kept.append" in frame.locator(".details").inner_text()
    assert visit.state() == {}
    assert page.evaluate("document.querySelector('iframe').contentDocument") is None


def test_a_page_with_less_detail_says_so_and_names_the_option(visit, run, monkeypatch):
    monkeypatch.setattr(assembly, "_SMALL_FILE", (10, 10**9))
    monkeypatch.setattr(assembly, "_LARGE_FILE", (400, 10**9))
    visit.open(run.trace.report("less.html"), view="timeline")
    assert re.search(
        r"are merged.*exact.*tapeline report run.tape --steps \d+:\d+", visit.text(".note")
    )
    visit.show("Tables")
    assert visit.table()[0]["self"] == units.duration(run.trace.top().data[0]["self_ns"])


def test_quantities_are_written_as_the_terminal_writes_them(visit):
    times = [1, 999, 1000, 1125, 1375, 2675, 9994, 9995, 10250, 99950, 100500, 999499, 999500]
    times += [10**9 - 1, 1234 * 10**9, 2**45 + 1]
    spans = [span(f"{ns:020}", 0, ns, thread=index) for index, ns in enumerate(times)]
    trace = made(spans, threads=[Thread(0, tid, None) for tid in range(len(times))])
    visit.open(trace.report(), view="tables", sort="name")
    assert [row["self"] for row in visit.table()] == [units.duration(ns) for ns in times]
