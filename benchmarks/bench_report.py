"""The report's size at 1 and 10 million spans of real training, and its timeline's frame rate."""

import shutil
import statistics
import tempfile
from pathlib import Path

import torch
from harness import check, in_new_process, seconds, show
from playwright.sync_api import Page, sync_playwright
from workloads import small_transformer

import tapeline

FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-gpu"]
# Each frame turns the wheel once, so each must be drawn anew. Gives every frame's milliseconds.
SWEEP = """async (turns) => {
    const canvas = document.querySelector("canvas");
    const times = [];
    let last = await new Promise(requestAnimationFrame);
    for (const turn of turns) {
        canvas.dispatchEvent(new WheelEvent("wheel", { clientX: 900, cancelable: true, ...turn }));
        const now = await new Promise(requestAnimationFrame);
        times.push(now - last);
        last = now;
    }
    return times;
}"""
ZOOM_IN, ZOOM_OUT = ({"deltaY": turn, "ctrlKey": True} for turn in (-10, 10))
LEFT, RIGHT = {"deltaX": -12}, {"deltaX": 12}
# From the whole run down to single operators, panning at six depths on the way, and back.
TURNS = ([ZOOM_IN] * 20 + [RIGHT] * 20 + [LEFT] * 20) * 6 + [ZOOM_OUT] * 120


def record(path: Path, steps: int) -> int:
    train = small_transformer(steps)
    with tapeline.profile(path) as recording:
        train()
    return recording.trace.summary().data["spans"] if steps < 100 else 0


def frame_rate(page: Page, title: str) -> None:
    page.get_by_role("button", name="Whole run").click()
    times = page.evaluate(SWEEP, TURNS)
    check(f"{title}, frames a second", 1000 / statistics.mean(times), "", at_least=30)
    slowest = max(statistics.mean(times[at : at + 20]) for at in range(0, len(times), 20))
    check(f"{title}, in its slowest 20 frames", 1000 / slowest, "", at_least=30)


torch.set_num_threads(1)
with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
    folder = Path(name)
    per_step = (record(folder / "20.tape", 20) - record(folder / "10.tape", 10)) / 10
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
    for millions, most_mb in ((1, 15), (10, 30)):
        tape, file = folder / f"{millions}m.tape", folder / f"{millions}m.html"
        record(tape, round(millions * 1e6 / per_step))
        elapsed, peak = in_new_process(f"import tapeline; tapeline.load('{tape}').report('{file}')")
        page = browser.new_page(viewport={"width": 1600, "height": 900})
        page.set_default_timeout(120_000)
        page.goto(file.as_uri())
        title = page.get_by_text("spans").first.inner_text()
        check(f"{title}, size of the page", file.stat().st_size / 1e6, " MB", at_most=most_mb)
        show(f"{title}, to write it", f"{elapsed:.1f} s, {peak / 2**30:.2f} GiB")

        def open_timeline(page: Page = page, file: Path = file) -> None:
            page.goto("about:blank")
            page.goto(f"{file.as_uri()}#view=timeline")
            page.wait_for_selector(".help")

        show(f"{title}, to open its timeline", f"{seconds(open_timeline):.1f} s")
        frame_rate(page, title)
        page.get_by_role("searchbox").fill("aten")
        frame_rate(page, f"{title}, searched")
        page.close()
