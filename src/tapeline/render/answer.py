"""A verb's result: data for programs, text for terminals and HTML for notebooks."""

import dataclasses
import io
import shutil
from collections.abc import Callable, Iterable
from typing import Any

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult

_PAGE = '<pre style="font-family:monospace;line-height:1.25;overflow-x:auto">{code}</pre>'


class Answer:
    """Print it, or take `data`: the lists and dicts that the verb's `--json` prints."""

    def __init__(self, found: Any, draw: Callable[[], Iterable[RenderableType]]) -> None:
        self._found, self._draw = found, draw

    @property
    def data(self) -> Any:
        if isinstance(self._found, list):
            return [dataclasses.asdict(row) for row in self._found]
        return dataclasses.asdict(self._found)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield from self._draw()

    def __str__(self) -> str:
        width = shutil.get_terminal_size((100, 0)).columns
        return "\n".join(
            line.rstrip() for line in self._printed(width).export_text().split("\n")[:-1]
        )

    __repr__ = __str__

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {"text/plain": str(self), "text/html": self._repr_html_()}

    def _repr_html_(self) -> str:
        return self._printed(110).export_html(code_format=_PAGE, inline_styles=True)

    def _printed(self, width: int) -> Console:
        console = Console(file=io.StringIO(), record=True, width=width, force_jupyter=False)
        console.print(self, crop=False)
        return console
