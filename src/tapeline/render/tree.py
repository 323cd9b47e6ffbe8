"""The tree of calls. Only a branch is indented, so that a deep one still fits the screen."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.text import Text

from tapeline.analysis.time.tree import Call, Tree
from tapeline.model.packages import STANDARD_LIBRARY, home_of
from tapeline.render.text import Paragraph, printable
from tapeline.schema.layout import Origin
from tapeline.units import duration, place, share

_WAITS = {"starved": "no core", "sleep": "sleep", "unknown": "waiting", "gil": "waiting: GIL"}
_NARROWEST_NAME = 32


class _Row(NamedTuple):
    call: Call
    root: Call
    guide: str


def tree(found: Tree) -> Iterator[RenderableType]:
    yield _Drawn(list(_rows(found)))
    if found.percent:
        yield Paragraph(f"Calls under {found.percent:g}% are left out; --percent changes that.", 0)


def _rows(found: Tree) -> Iterator[_Row]:
    calls = _worth_a_row(found)
    # From the end, since a guide depends on whether a sibling follows.
    is_last, has_sibling = [], set[int]()
    for call in reversed(calls):
        is_last.append(call.depth not in has_sibling)
        has_sibling = {depth for depth in has_sibling if depth < call.depth} | {call.depth}
    guides: list[str] = []
    root, previous = calls[0], -1
    for call, last in zip(calls, reversed(is_last), strict=True):
        root, above = root if call.depth else call, "".join(guides[: call.depth])
        is_alone = not call.depth or (last and previous < call.depth)
        yield _Row(call, root, above + ("" if is_alone else "└ " if last else "├ "))
        guides[call.depth :] = ["" if is_alone else "  " if last else "│ "]
        previous = call.depth


def _worth_a_row(found: Tree) -> list[Call]:
    """Without a rest that is as short as what was left out anyway, or an import's own time."""
    roots = [call for call in found.calls if not call.depth]
    least_ns = found.percent / 100 * max(root.total_ns for root in roots)
    least_device_ns = found.percent / 100 * sum(root.device_ns or 0 for root in roots)
    shown, kinds = [], list[str]()
    for call in found.calls:
        kinds[call.depth :] = [call.kind]
        is_long = call.total_ns > least_ns or (call.device_ns or 0) > least_device_ns
        if call.kind != "rest" or (is_long and kinds[-2] != "import"):
            shown.append(call)
    return shown


class _Drawn:
    def __init__(self, rows: Sequence[_Row]) -> None:
        self._rows, self._on_device = rows, any(row.call.device_ns for row in rows)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        titles = ("device", "%", "host") if self._on_device else ("time", "%")
        figures = list(map(self._figures, self._rows))
        widths = [max(map(len, column)) for column in zip(titles, *figures, strict=True)]
        room = options.max_width - sum(widths) - len(widths) - 1
        yield Text(" ".join(map(str.rjust, titles, widths)), "bold")
        for number, (row, texts) in enumerate(zip(self._rows, figures, strict=True)):
            if number and not row.call.depth:
                yield Text()
            most = max(room - _NARROWEST_NAME, 2)
            guide = row.guide if len(row.guide) <= most else "…" + row.guide[1 - most :]
            line = Text.assemble(" ".join(map(str.rjust, texts, widths)), "  ", (guide, "dim"))
            line += _name(row.call, room - len(guide))
            line.no_wrap, line.overflow = True, "ellipsis"
            line.truncate(options.max_width)
            yield line

    def _figures(self, row: _Row) -> tuple[str, ...]:
        call, root, _ = row
        if not self._on_device:
            return duration(call.total_ns), share(call.total_ns, root.total_ns)
        part = share(call.device_ns, root.device_ns or 0) if call.device_ns else ""
        return duration(call.device_ns), part, duration(call.total_ns or None)


def _name(call: Call, room: int) -> Text:
    name, again = printable(call.name), " (recursive)" * call.is_recursive
    match call.kind:
        case "thread":
            return Text(name, "bold")
        case "line":
            text = printable((call.source or "").strip()) or f"in {name}"
            where = printable(place(call.file, call.line))
            return Text.assemble((where, "bold cyan"), (again, "dim"), "  ", text)
        case "function":
            name = "… " * bool(call.folded) + name.replace(".<locals>", "")
            where = _where(call, room - cell_len(name + again) - 2)
            return Text.assemble(name, (f"{again}  {where}".rstrip(), "dim"))
        case "running" | "waiting":
            return Text(f"[{printable(_state(call))}]", "yellow")
        case "rest":
            return Text("[shorter calls]", "dim")
        case "import":
            return Text(name)
    return Text.assemble((name, "green"), (" (backward)" * bool(call.phase), "dim"))


def _where(call: Call, room: int) -> str:
    """As much as fits of its package, file and line."""
    package, file = (
        call.package,
        os.path.basename(call.file or "") + f":{call.line}" * bool(call.line),
    )
    if package == STANDARD_LIBRARY:
        package = home_of(call.file or "", Origin.RUNTIME).path.rpartition("/")[0]
    choices = (f"{package} {file}" if package else file, package or file)
    return next((one for one in map(printable, choices) if cell_len(one) <= room), "")


def _state(call: Call) -> str:
    if call.kind == "waiting":
        inside = f" in {call.library}" * bool(call.library)
        return _WAITS.get(call.name, f"waiting: {call.name}") + inside
    if call.name == "library":
        return f"native: {call.library}" if call.library else "native"
    return {"unknown": "running", "autograd": "autograd engine"}.get(call.name, call.name)
