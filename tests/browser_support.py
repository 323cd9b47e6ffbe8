"""A report in real Chromium. A page that logs an error or asks for anything fails its test."""

import contextlib
import os
import shutil
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
VIEWS = ["Overview", "Timeline", "Layers", "Source", "Flame graph", "Memory", "Tables"]


@contextlib.contextmanager
def chromium():
    if not (path := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


class Visit:
    """One tab, which the tests of a file share, since a new one takes long to start."""

    def __init__(self, browser):
        self.page = browser.new_page()
        self.page.set_default_timeout(30_000)
        self.faults, self._opened = [], set()
        self.page.on("console", lambda message: self.faults.append(message.text))
        self.page.on("pageerror", lambda error: self.faults.append(error.stack or error.message))
        self.page.on("request", self._requested)

    def _requested(self, request):
        if request.url.partition("#")[0] not in self._opened:
            self.faults.append(f"asked for {request.url}")

    def open(self, file, *, width=1280, scheme="light", ready="main > *", **state):
        address = Path(file).absolute().as_uri()
        self._opened.add(address)
        self.page.goto("about:blank")
        self.page.set_viewport_size({"width": width, "height": 800})
        self.page.emulate_media(color_scheme=scheme)
        self.page.goto(f"{address}#{urlencode(state)}")
        self.page.wait_for_selector(ready)
        return self.page

    def settle(self):
        """Until what is due has been drawn."""
        self.page.evaluate("new Promise(r => requestAnimationFrame(() => setTimeout(r)))")

    def show(self, view):
        self.page.locator(".top nav a", has_text=view).dispatch_event("click")
        self.settle()
        return self.text()

    def text(self, selector="main"):
        return self.page.inner_text(selector)

    def state(self):
        """The address follows a change within a view a moment later."""
        self.page.evaluate("new Promise(r => setTimeout(r, 360))")
        return dict(parse_qsl(urlsplit(self.page.evaluate("location.href")).fragment))

    def table(self, selector="main table"):
        """Each row as a dict by column title."""
        titles, *rows = self.page.locator(selector).first.evaluate(
            "table => [...table.rows].map(row => [...row.cells].map(cell => cell.textContent))"
        )
        return [dict(zip(titles, row, strict=False)) for row in rows]

    def pixels(self, color, columns=()):
        """How many pixels of the view's canvas have this colour of the style sheet."""
        self.settle()
        return self.page.locator("canvas").evaluate(
            """(canvas, [name, left = 0, right = canvas.width]) => {
                const hex = getComputedStyle(canvas).getPropertyValue(`--${name}`);
                const wanted = [1, 3, 5].map(at => parseInt(hex.slice(at, at + 2), 16));
                const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
                copy.drawImage(canvas, 0, 0);
                const { data } = copy.getImageData(left, 0, right - left, canvas.height);
                let count = 0;
                for (let at = 0; at < data.length; at += 4)
                    count += wanted.every((one, part) => Math.abs(data[at + part] - one) < 4);
                return count;
            }""",
            [color, *columns],
        )
