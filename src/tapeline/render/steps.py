"""The headline step, and the other kinds."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from tapeline.analysis.summary import StepTime
from tapeline.analysis.time.kinds import DEVICE_LAG, KindTime
from tapeline.render.text import Column, Paragraph, Table, bar, heading
from tapeline.units import duration, plural, quantity, share, unit_noun

_KINDS = 5


def headline(steps: StepTime) -> Text:
    first = steps.kinds[0]
    has_peers = any(one.kind == first.kind and one.model != first.model for one in steps.kinds)
    warm_up = f" after {steps.warm_up} of warm-up" * bool(steps.warm_up)
    whose = f"of {first.model} " * bool(has_peers and first.model)
    method = f"mean of {steps.count:,}{warm_up}; by {steps.found_by}"
    return heading("A step", f"{whose}takes {duration(steps.mean_ns)} ({method})")


def parts(steps: StepTime) -> Iterator[RenderableType]:
    first, device = steps.kinds[0], steps.device_parts_ns or {}
    width = 28 if device else 40
    whole_ns = first.in_full_mean_ns
    if first.in_full < first.count:
        were = (
            "was recorded in full, and took"
            if first.in_full == 1
            else "were recorded in full, and took"
        )
        yield Paragraph(
            f"{first.in_full:,} of them {were} {duration(whole_ns)}. What follows is of "
            + ("that one." if first.in_full == 1 else "those.")
        )
    on_host = {part: ns for part, ns in steps.parts_ns.items() if part != DEVICE_LAG}
    yield Table(
        [part for part in on_host.items() if part[1] or device.get(part[0])],
        [
            Column("", lambda part: f"  {part[0]}", is_text=True),
            Column("device", lambda part: duration(device.get(part[0]) or None)),
            Column("host" * bool(device), lambda part: duration(part[1] or None)),
            Column("", lambda part: share(part[1], whole_ns)),
            Column("", lambda part: bar(part[1], whole_ns, width), True, style="cyan"),
        ],
    )
    if first.paced_by == "device":
        host = duration(sum(on_host.values()))
        yield Paragraph(f"The device sets the pace: the host queues a step in {host}.")
    if first.items_per_s:
        yield Paragraph(
            f"{quantity(first.items_per_s)} items a second: {quantity(first.items)} a step, "
            f"{first.counted}."
        )


def other_kinds(steps: StepTime) -> Iterator[RenderableType]:
    others = sorted(steps.kinds[1:], key=lambda one: -one.count * one.mean_ns)
    if not others:
        return
    several = len({one.model for one in steps.kinds} - {None}) > 1
    yield Text()
    yield Table(
        others[:_KINDS],
        [
            Column("Apart from it", lambda one: _name(one, several), is_text=True),
            Column("times", lambda one: f"{one.count:,}"),
            Column("each", lambda one: duration(one.mean_ns)),
            Column("items/s", lambda one: quantity(one.items_per_s)),
        ],
    )
    if more := others[_KINDS:]:
        yield Text(f"and {plural(len(more), 'more kind')} in --json", "dim")


def _name(kind: KindTime, with_model: bool) -> str:
    noun = "call" if kind.kind == "call" else unit_noun(kind.kind)
    return noun + f" of {kind.model}" * bool(with_model and kind.model)
