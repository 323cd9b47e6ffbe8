"""Source files, with each line's cost in the margin."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.syntax import Syntax
from rich.text import Text

from tapeline.analysis.time.lines import AnnotatedLine
from tapeline.render.text import plain, printable
from tapeline.units import duration, flops, size

_CONTEXT = 1
_Margins = dict[str, Callable[[AnnotatedLine], str]]
_MARGINS: _Margins = {
    "hits": lambda row: "" if row.hits is None else f"{row.hits:,}",
    "time": lambda row: duration(row.time_ns),
    "forward": lambda row: duration(row.forward_ns),
    "backward": lambda row: duration(row.backward_ns),
    "FLOPs": lambda row: flops(row.flops).removesuffix("FLOP").rstrip(),
    "alloc": lambda row: size(row.alloc_bytes),
}
# The host's forward and backward time is that of queueing, and would pass for the device's.
_DEVICE_MARGINS: _Margins = {
    "hits": _MARGINS["hits"],
    "device": lambda row: duration(row.device_ns),
    "host": lambda row: duration(_host_ns(row) or None),
    **{title: _MARGINS[title] for title in ("FLOPs", "alloc")},
}


def annotated(
    rows: Sequence[AnnotatedLine], sources: Mapping[str, str]
) -> Iterator[RenderableType]:
    on_device = any(row.device_ns for row in rows)
    for number, (file, lines) in enumerate(itertools.groupby(rows, lambda row: row.file)):
        if number:
            yield Text()
        yield plain(file + ("" if file in sources else " (its source is not in the trace)"), "bold")
        yield from _file({row.line: row for row in lines}, sources.get(file), on_device)


def _file(
    rows: dict[int, AnnotatedLine], source: str | None, on_device: bool
) -> Iterator[RenderableType]:
    values = _DEVICE_MARGINS if on_device else _MARGINS
    weights = {n: (row.device_ns or 0) if on_device else _host_ns(row) for n, row in rows.items()}
    texts = _highlighted(source) if source else []
    margins = {
        title: max(len(title), *(len(value(row)) for row in rows.values()))
        for title, value in values.items()
        if any(map(value, rows.values()))
    }
    nearby = {n for line in rows for n in range(line - _CONTEXT, line + _CONTEXT + 1)}
    shown = sorted(
        {n for n in nearby if 0 < n <= len(texts) and texts[n - 1].plain.strip()} | {*rows}
    )
    digits = max(4, len(str(shown[-1])))
    highest = max(weights.values())
    yield _line(
        Text(" ".join([*(t.rjust(w) for t, w in margins.items()), "line".rjust(digits)]), "bold")
    )
    for previous, number in zip([None, *shown], shown, strict=False):
        if previous and any(text.plain.strip() for text in texts[previous : number - 1]):
            yield _line(Text("⋮".rjust(sum(margins.values()) + len(margins) + digits), "dim"))
        row = rows.get(number)
        margin = " ".join((values[t](row) if row else "").rjust(w) for t, w in margins.items())
        style = "bold red" if weights.get(number, 0) > highest / 4 else ""
        text = texts[number - 1] if 0 < number <= len(texts) else Text()
        head = Text.assemble((margin, style), (f" {number:>{digits}} ", "dim"))
        if weights.get(number, 0) > highest / 100:
            yield _Wrapped(head, text)
        else:
            yield _line(head + text)


class _Wrapped:
    """A line that matters is shown whole, continuing under its own start."""

    def __init__(self, head: Text, text: Text) -> None:
        self._head, self._text = head, text

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        indent = len(self._text.plain) - len(self._text.plain.lstrip())
        head = self._head + Text(" " * indent)
        parts = self._text[indent:].wrap(console, max(options.max_width - len(head), 20))
        for number, part in enumerate(parts):
            yield _line((Text(" " * len(head)) if number else head) + part)


def _host_ns(row: AnnotatedLine) -> int:
    return max(row.time_ns or 0, (row.forward_ns or 0) + (row.backward_ns or 0))


def _line(text: Text) -> Text:
    text.rstrip()
    text.no_wrap, text.overflow = True, "ellipsis"
    return text


def _highlighted(source: str) -> list[Text]:
    safe = "\n".join(printable(line.expandtabs(4)) for line in source.split("\n"))
    return list(
        Syntax("", "python", theme="ansi_dark").highlight(safe).split("\n", allow_blank=True)
    )
