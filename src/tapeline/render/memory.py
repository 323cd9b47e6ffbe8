"""What was alive, and the curve over time."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.text import Text

from tapeline.analysis.memory import CurvePoint, FailedRequest, Memory
from tapeline.analysis.memory.alive import Alive, LineBytes, ModuleBytes
from tapeline.analysis.time.modules import display_name
from tapeline.render.text import Column, Paragraph, Table, bar, file_names, heading, plain
from tapeline.render.top import source_column
from tapeline.units import duration, share, size

_ROWS = 8
_LEVELS = " ▁▂▃▄▅▆▇█"


def memory(
    found: Memory, at_end: bool, whose: str, others: Sequence[int]
) -> Iterator[RenderableType]:
    """`others` are the processes that could have been shown instead, the fullest first."""
    yield heading("Memory", f"of {whose}")
    if others:
        count = len(others) + 1
        yield plain(
            f"One of {count:,} processes with tensors. For another, add --process {others[0]}."
        )
    if found.out_of_memory:
        yield from _failure(found.out_of_memory)
    if not at_end:
        yield heading("At the peak:", describe(found.peak))
        yield from _groups(found.peak)
        yield Text()
    if at_end or not found.complete:
        yield heading("At the end:", describe(found.end))
        # A program that ran out of memory usually ends at its peak.
        if at_end or found.end.bytes != found.peak.bytes:
            yield from _groups(found.end)
        yield Text()
    yield from _curves(found.curve)
    if devices := [one for one in found.devices if one.device != found.peak.device]:
        peaks = ", ".join(f"{size(one.bytes)} on {one.device}" for one in devices)
        yield Text()
        yield Paragraph(f"Other peaks: {peaks}. Choose with --device {devices[0].device}.", 0)


def _failure(requests: Sequence[FailedRequest]) -> Iterator[RenderableType]:
    last = requests[-1]
    which = " (the last of several)" * (len(requests) > 1)
    yield heading("Out of memory", f"on {last.device} {_when(last)}{which}")
    asker = f"{file_names([last.file])[last.file]}:{last.line}" if last.file else "The program"
    held = f"Tensors held {size(last.allocated_bytes)}"
    if last.reserved_bytes:
        held += f" of the {size(last.reserved_bytes)} that torch had reserved"
    yield Paragraph(
        f"{asker} asked for {size(last.bytes)}. {held}, and the device had "
        f"{size(last.free_bytes)} free."
    )
    if last.source:
        yield Paragraph(last.source.strip(), 4)
    if (last.reserved_bytes or 0) - last.allocated_bytes >= last.bytes:
        yield Paragraph(
            "Enough was reserved, but not in one piece. Try "
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
        )
    yield Text()


def _when(moment: Alive | FailedRequest) -> str:
    return f"at {duration(moment.time_ns)}" if moment.step is None else f"in step {moment.step}"


def describe(alive: Alive) -> str:
    resident = f"; {size(alive.resident_bytes)} resident" if alive.resident_bytes else ""
    reserved = f"; {size(alive.reserved_bytes)} reserved" if alive.reserved_bytes else ""
    where = "" if alive.device == "cpu" else f" on {alive.device}"
    return f"{size(alive.bytes)} of tensors{where} {_when(alive)}{resident}{reserved}"


def _groups(alive: Alive) -> Iterator[RenderableType]:
    if not alive.bytes:
        return
    amounts: list[Column] = [  # type: ignore[type-arg]
        Column("size", lambda row: size(row.bytes)),
        Column("%", lambda row: share(row.bytes, alive.bytes)),
    ]
    bars: Column = Column("", lambda row: bar(row.bytes, alive.bytes), True, style="cyan")  # type: ignore[type-arg]
    yield Text()
    yield Table(alive.by_role, [Column("role", lambda row: row.role, is_text=True), *amounts, bars])

    lines = alive.by_line[:_ROWS]
    names = file_names(row.file for row in lines)
    labels = {
        row: f"{names[row.file]}:{row.line}" if row.file else "(no line known)" for row in lines
    }
    if rest := alive.by_line[_ROWS:]:
        labels[LineBytes("", 0, None, sum(row.bytes for row in rest))] = f"({len(rest)} more)"
    yield Text()
    yield Table(list(labels), [Column("line", labels.__getitem__, True), *amounts, source_column()])

    several = len({row.model for row in alive.by_module if row.model}) > 1
    modules = {row: _module_name(row, several) for row in alive.by_module[:_ROWS]}
    if others := alive.by_module[_ROWS:]:
        modules[ModuleBytes("", "", sum(row.bytes for row in others))] = f"({len(others)} more)"
    if any(row.model for row in modules):
        yield Text()
        yield Table(list(modules), [Column("module", modules.__getitem__, is_text=True), *amounts])


def _module_name(row: ModuleBytes, with_model: bool) -> str:
    if row.model is None:
        return "(outside any module)"
    return display_name(row.model, row.module or "", with_model)


def _curves(curve: Sequence[CurvePoint]) -> Iterator[Text]:
    start, end = curve[0].time_ns, 2 * curve[-1].time_ns - curve[-2].time_ns
    yield heading("Over time", f"({duration(end - start)}; each line on its own scale)")
    for title, values in (
        ("tensors", [point.bytes for point in curve]),
        ("resident", [point.resident_bytes or 0 for point in curve]),
        ("reserved", [point.reserved_bytes or 0 for point in curve]),
    ):
        if highest := max(values):
            levels = "".join(_LEVELS[-(-value * 8 // highest)] for value in values)
            yield Text.assemble(f"{title:9}", (levels, "cyan"), f" {size(highest)}", no_wrap=True)
