"""A device's busy and idle time, and its kernels."""

import re
from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from tapeline.analysis.device import DeviceUse, KernelTime
from tapeline.events.traits import short_name
from tapeline.render.text import Column, Table, heading, plain, printable
from tapeline.units import duration, share

_NOISE = re.compile(r"^void |at::native::|\(anonymous namespace\)::")
_LONGEST_ACTIVITY = 22


def kernel_name(row: KernelTime) -> str:
    """Without what most of torch's kernels have in common."""
    return _NOISE.sub("", row.name)


def kernels(rows: Sequence[KernelTime], shown: slice) -> Table[KernelTime]:
    whole = sum(row.total_ns for row in rows)
    return Table(
        rows[shown],
        [
            Column("kernel", kernel_name, is_text=True, keeps_start=True),
            Column("total", lambda row: duration(row.total_ns)),
            Column("%", lambda row: share(row.total_ns, whole)),
            Column("calls", lambda row: f"{row.calls:,}"),
            Column("mean", lambda row: duration(row.mean_ns), spare=2),
            Column("longest", lambda row: duration(row.max_ns), spare=3),
            Column("operator", lambda row: row.operator or "", is_text=True, spare=1),
        ],
    )


def devices(uses: Sequence[DeviceUse]) -> Iterator[RenderableType]:
    """The busiest device in full, a line for each of the others, then the former's kernels."""
    if not uses:
        return
    yield _headline(uses[0])
    yield from (Padding(plain(line), (0, 0, 0, 2), expand=False) for line in _details(uses[0]))
    yield from map(_headline, uses[1:])
    yield Text()
    yield Table(
        uses[0].kernels,
        [
            Column("Kernels", kernel_name, is_text=True, keeps_start=True),
            Column("per step" if uses[0].steps else "time", lambda row: duration(row.total_ns)),
            Column("calls", lambda row: f"{row.calls:,}"),
        ],
    )


def _headline(use: DeviceUse) -> Text:
    busy = share(use.busy_ns, use.span_ns) or "0%"
    return heading(
        printable(f"Device {use.device or ''}".rstrip()),
        f"was busy {busy} of {duration(use.span_ns)}{' per step' * bool(use.steps)}, "
        f"and idle for {duration(use.idle_ns)}",
    )


def _details(use: DeviceUse) -> Iterator[str]:
    if use.comm_ns:
        hidden = share(use.overlap_ns, use.comm_ns)
        yield (
            f"compute {duration(use.compute_ns)}, communication {duration(use.comm_ns)} "
            f"({hidden} of it hidden by compute)"
        )
    reasons = [
        (use.unlaunched_ns, "the host had not launched the next kernel yet"),
        (use.queued_ns, "the next kernel was launched but had not begun"),
        (use.unexplained_ns, "the trace lacks the launches that would say why"),
    ]
    for number in sorted(range(len(reasons)), key=lambda index: -reasons[index][0]):
        ns, reason = reasons[number]
        if ns and ns * 100 >= use.idle_ns and use.idle_ns * 100 >= use.span_ns:
            yield f"idle {duration(ns)} ({share(ns, use.idle_ns)}): {reason}"
            if number == 0 and use.host:
                yield _host_line(use)


def _host_line(use: DeviceUse) -> str:
    """As many of its activities as fit on one line."""
    line = "  it was in:"
    for activity in use.host:
        name = short_name(activity.name)
        if len(name) > _LONGEST_ACTIVITY:
            name = name[: _LONGEST_ACTIVITY - 1] + "…"
        part = f" {name} {duration(activity.ns)},"
        if len(line + part) > 76:
            return line + " …"
        line += part
    return line.rstrip(",")
