import contextlib
import json
import signal
import sys
import time
import urllib.parse
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.control import Control

from tapeline.cli.output import (
    JsonOption,
    ProcessOption,
    RayOption,
    TraceArgument,
    console,
    opened,
    show,
    showing_progress,
)
from tapeline.errors import ArgumentError
from tapeline.record import notes

if TYPE_CHECKING:
    from tapeline.analysis.watch import Watcher
    from tapeline.analysis.watch.rows import Status

_Show = Callable[["Status"], None]
# For a recording to appear, where nobody looks on; and for a job's next process to begin.
PATIENCE_SECONDS, _GRACE_SECONDS = 30, 2
_INTERVALS = 0.05, 3600


def watch(
    path: TraceArgument,
    once: Annotated[bool, typer.Option("--once", help="Print one view, and end.")] = False,
    metrics: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Serve the figures to Prometheus, until Ctrl-C."),
    ] = None,
    interval: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Between refreshes; usually 1.")
    ] = None,
    steps: Annotated[
        str | None, typer.Option(metavar="A:B", help="Print one view, of these steps.")
    ] = None,
    process: ProcessOption = None,
    ray: RayOption = None,
    as_json: JsonOption = False,
) -> None:
    """Follow a running job: steps, lines, layers, memory, ranks and findings."""
    from tapeline.analysis.watch import Watcher
    from tapeline.render.watch import answer

    if metrics is not None and (once or steps is not None):
        raise ArgumentError("--metrics keeps serving. Leave out --once and --steps, or --metrics.")
    if interval is not None and not _INTERVALS[0] <= interval <= _INTERVALS[1]:
        raise ArgumentError(
            "Give --interval a number of seconds from {} to {:,}.".format(*_INTERVALS)
        )
    if steps is not None:
        with opened(path, ray, warn=False) as trace:
            found = trace.watch(steps=steps, process=process)
        return show(found, as_json)
    watcher = Watcher(Path(path), process)
    if once:
        with showing_progress():
            status = watcher.status(at_once=True)
        return show(answer(status, path, watcher.title), as_json)

    is_screen = sys.stdout.isatty() and not as_json and not console().is_dumb_terminal
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        stack.enter_context(_ending_on_sigterm())
        shows = [] if metrics is None else [stack.enter_context(_served(metrics))]
        with showing_progress():
            first = watcher.status()
        if is_screen:
            shows.append(stack.enter_context(_screen(path)))
        else:
            shows.append(_print_json if as_json else _log(path))
        for status in _statuses(watcher, first, interval, is_screen, metrics is not None):
            for one in shows:
                one(status)


def _statuses(
    watcher: "Watcher", status: "Status", interval: float | None, is_screen: bool, is_served: bool
) -> Iterator["Status"]:
    """Until the job has ended."""
    from tapeline.analysis.watch.rows import RUNNING, WAITING

    since, has_run = time.monotonic(), False  # that it was last seen to run
    while True:
        yield status
        now = time.monotonic()
        if status.state in RUNNING:
            since, has_run = now, True
        elif status.state != WAITING and not is_served:
            if not has_run or now - since > _GRACE_SECONDS:
                return
        elif not (is_screen or is_served) and now - since > PATIENCE_SECONDS:
            status = watcher.status(at_once=True)  # which says what is missing
            continue
        time.sleep(interval or watcher.interval)
        status = watcher.status()


@contextlib.contextmanager
def _ending_on_sigterm() -> Iterator[None]:
    """As on Ctrl-C, so that the terminal is put back."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextlib.contextmanager
def _screen(path: str) -> Iterator[_Show]:
    """The last view stays behind."""
    from tapeline.render.watch import Screen, answer

    terminal, last = console(), list["Status"]()

    def draw(status: "Status") -> None:
        last[:] = [status]
        terminal.control(Control.home())
        screen.update(Screen(status, path))

    try:
        with terminal.screen() as screen:
            yield draw
    finally:
        for status in last:
            if status.stretch:
                show(answer(status, path), as_json=False)


def _log(path: str) -> _Show:
    from tapeline.analysis.watch.rows import NOTHING_YET
    from tapeline.render.watch import line

    earlier = NOTHING_YET

    def write(status: "Status") -> None:
        nonlocal earlier
        print(time.strftime("%Y-%m-%d %H:%M:%S"), line(status, earlier, path), flush=True)
        earlier = status

    return write


def _print_json(status: "Status") -> None:
    print(json.dumps(asdict(status)), flush=True)


@contextlib.contextmanager
def _served(address: str) -> Iterator[_Show]:
    import prometheus_client

    from tapeline.render.metrics import Metrics

    host, port = _parse_address(address)
    registry, metrics = prometheus_client.CollectorRegistry(), Metrics()
    registry.register(metrics)
    try:
        server, _ = prometheus_client.start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or "not a host's name"
        raise ArgumentError(
            f"Cannot serve metrics at {address}: {reason}. Choose another port, or an address "
            "of this machine."
        ) from None
    shown = f"[{host}]" if ":" in host else host
    notes.say(f"serving metrics at http://{shown}:{server.server_port}/metrics")
    with server:
        try:
            yield lambda status: setattr(metrics, "status", status)
        finally:
            server.shutdown()


def _parse_address(address: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(f"//{address}")
        if (
            parts.hostname
            and parts.port is not None
            and parts.netloc == address
            and "@" not in address
        ):
            return parts.hostname, parts.port
    raise ArgumentError(
        f"Cannot read the address {address!r}. Give HOST:PORT, as in 127.0.0.1:9400 for this "
        "machine alone, or 0.0.0.0:9400 for any."
    )
