"""Plain columns and bars for a terminal. Text from a trace is never taken as markup or control."""

import os
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from rich.cells import cell_len, set_cell_size
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from tapeline.escaping import printable as printable

Row = TypeVar("Row")

_GAP = "  "
_NARROWEST_TEXT = 14


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style)


def heading(title: str, rest: str = "") -> Text:
    return Text.assemble((title, "bold"), " " * bool(rest), printable(rest))


class Paragraph:
    def __init__(self, text: str, indent: int = 2) -> None:
        self._text, self._indent = printable(text), " " * indent

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width = min(options.max_width, 100) - len(self._indent)
        for line in textwrap.wrap(self._text, max(width, 20), break_long_words=False):
            yield Text(self._indent + line, no_wrap=True, overflow="ignore")


def bar(part: float, whole: float, width: int = 30) -> str:
    return "█" * round(width * min(part / whole, 1)) if whole else ""


def file_names(files: Iterable[str | None]) -> dict[str | None, str]:
    """Each file's shortest ending that tells it from the others."""
    parts = {file: file.split(os.sep) for file in files if file is not None}
    names: dict[str | None, str] = {}
    for file, mine in parts.items():
        count = 1
        while sum(other[-count:] == mine[-count:] for other in parts.values()) > 1:
            count += 1
        names[file] = os.sep.join(mine[-count:])
    return names


@dataclass(frozen=True)
class Column(Generic[Row]):
    """Numbers are aligned right and never cut. Text is aligned left, and cut to fit.

    Where the screen is too narrow, columns with a `spare` rank go, the highest first.
    """

    title: str
    value: Callable[[Row], str]
    is_text: bool = False
    spare: int = 0
    style: str = ""
    keeps_start: bool = False  # cut at the end, and not in the middle
    yields: bool = False  # cut before the others


class Table(Generic[Row]):
    """Leaves out columns that are empty."""

    def __init__(self, rows: Sequence[Row], columns: Sequence[Column[Row]]) -> None:
        cells = ((column, [printable(column.value(row)) for row in rows]) for column in columns)
        self._columns = [(column, [column.title, *texts]) for column, texts in cells if any(texts)]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        columns, widths = self._fit(options.max_width)
        for number, texts in enumerate(zip(*(texts for _, texts in columns), strict=True)):
            line = Text(_GAP, no_wrap=True, overflow="ignore").join(
                Text(_fitted(text, width, column), style=column.style if number else "bold")
                for (column, _), width, text in zip(columns, widths, texts, strict=True)
            )
            line.rstrip()
            if number or line.plain:
                yield line

    def _fit(self, room: int) -> tuple[list[tuple[Column[Row], list[str]]], list[int]]:
        columns = list(self._columns)
        while True:
            widths = [max(map(cell_len, texts)) for _, texts in columns]
            excess = sum(widths) + len(_GAP) * (len(widths) - 1) - room
            can_go = [entry for entry in columns if entry[0].spare]
            # Sooner lose a spare column than most of a name.
            narrowest = 2 * _NARROWEST_TEXT if can_go else _NARROWEST_TEXT
            for index in sorted(
                range(len(columns)), key=lambda i: (not columns[i][0].yields, -widths[i])
            ):
                if columns[index][0].is_text:
                    cut = max(0, min(excess, widths[index] - narrowest))
                    widths[index], excess = widths[index] - cut, excess - cut
            if excess <= 0 or not can_go:
                return columns, widths
            columns.remove(max(can_go, key=lambda entry: entry[0].spare))


def _fitted(text: str, width: int, column: Column[Row]) -> str:
    if not column.is_text:
        return " " * (width - cell_len(text)) + text
    if cell_len(text) > width:
        head = width - 1 if column.keeps_start else width // 3
        tail = set_cell_size(text[::-1], width - 1 - head)[::-1]
        text = f"{set_cell_size(text, head)}…{tail}"
    return set_cell_size(text, width)
