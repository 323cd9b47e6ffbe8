"""What the bytes that are alive at one moment are for, and which lines and layers they are of."""

import itertools
from collections import Counter
from dataclasses import dataclass

import numpy as np

from tapeline.analysis.memory.heaps import Peak
from tapeline.analysis.time.lines import source_line
from tapeline.events import NONE, Column
from tapeline.events.kinds import Kind
from tapeline.events.sums import Sums
from tapeline.model.blocks import Blocks
from tapeline.model.skeleton import Skeleton
from tapeline.schema.layout import Role


@dataclass(frozen=True)
class RoleBytes:
    role: str
    bytes: int


@dataclass(frozen=True)
class LineBytes:
    file: str | None
    line: int | None
    source: str | None
    bytes: int


@dataclass(frozen=True)
class ModuleBytes:
    model: str | None
    module: str | None
    bytes: int


@dataclass(frozen=True)
class Alive:
    """Each of the three groupings adds up to `bytes`."""

    device: str
    time_ns: int
    step: int | None
    bytes: int
    resident_bytes: int | None
    by_role: list[RoleBytes]
    by_line: list[LineBytes]
    by_module: list[ModuleBytes]
    reserved_bytes: int | None = None  # what a device's allocator held, in use or not


def alive_at_peak(skeleton: Skeleton, peak: Peak) -> Alive:
    return alive_at(skeleton, peak.device, max(peak.time_ns, skeleton.process.start_ns), peak.alive)


def alive_at(skeleton: Skeleton, device: str, time_ns: int, blocks: Blocks) -> Alive:
    events, sizes = skeleton.events, blocks.bytes
    lines: Counter[tuple[str, int] | None] = Counter()
    for site, size in Sums({"site": blocks.site}, size=sizes).rows():
        line = skeleton.glossary.place(site).line
        lines[(line.file, line.line) if line else None] += size
    modules: Counter[tuple[str, str] | tuple[None, None]] = Counter()
    for index, size in Sums({"module": blocks.module}, size=sizes).rows():
        modules[events.modules[index].name] += size
    roles = Counter(dict(Sums({"role": blocks.role}, size=sizes).rows()))

    # Pages become resident as they are written, so look until something of this is freed.
    large = blocks.freed_ns[(blocks.freed_ns != NONE) & (sizes * 10 >= sizes.max(initial=0))]
    until = large.min(initial=skeleton.process.end_ns)
    return Alive(
        device,
        time_ns,
        skeleton.step_at(time_ns),
        int(sizes.sum()),
        highest(*resident(skeleton, device), np.array([time_ns, until + 1]))[0],
        [RoleBytes(Role(role).name.lower(), size) for role, size in roles.most_common()],
        [
            LineBytes(*place, source_line(events.sources, *place), size)
            if place
            else LineBytes(None, None, None, size)
            for place, size in lines.most_common()
        ],
        [ModuleBytes(model, path, size) for (model, path), size in modules.most_common()],
        highest(*reserved(skeleton, device), np.array([time_ns, time_ns]))[0],
    )


def resident(skeleton: Skeleton, device: str) -> tuple[Column, Column]:
    """The host's memory says nothing about a device's."""
    points = skeleton.points(Kind.RESIDENT).take(slice(None if device == "cpu" else 0))
    return points.time_ns, points.value


def reserved(skeleton: Skeleton, device: str) -> tuple[Column, Column]:
    points, labels = skeleton.points(Kind.COUNTER), skeleton.events.labels
    used = np.unique(points.label).tolist()
    wanted = [one for one in used if labels[one].name == f"{device} reserved bytes"]
    points = points.take(np.isin(points.label, wanted))
    return points.time_ns, points.value


def highest(times: Column, values: Column, edges: Column) -> list[int | None]:
    """Between each edge and the next, for a value that holds until its next change."""
    firsts = np.searchsorted(times, edges, "right")
    parts = (values[max(a - 1, 0) : b] for a, b in itertools.pairwise(firsts))
    return [int(np.nan_to_num(part.max()).clip(0, 2**62)) if len(part) else None for part in parts]
