"""Exact line counts for a section of a program, kept in memory, with no tape."""

import copy
import io
import linecache
import re
import sys
import threading
import tokenize
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Self

from tapeline import _native
from tapeline.errors import RecordingError
from tapeline.escaping import printable
from tapeline.masking import mask_source
from tapeline.record import notes, source_check, sources
from tapeline.record.invocation import invocation


@dataclass
class LineStats:
    count: int = 0
    duration_ns: int = 0


@dataclass
class FunctionStats:
    """`counts` says what each line's count is of: "hits", or TorchScript's "instructions"."""

    name: str
    file: str
    first_line: int
    source: str
    counts: str
    lines: dict[int, LineStats] = field(default_factory=dict)

    def __str__(self) -> str:
        texts = dict(enumerate(self.source.removesuffix("\n").split("\n"), self.first_line))
        rows = [
            f"{self.name} ({self.file}:{self.first_line})",
            f"{'line':>6} {self.counts:>12} {'time':>13}",
        ]
        for number in sorted(texts.keys() | self.lines.keys()):
            line = self.lines.get(number)
            cost = f"{line.count:>12,} {line.duration_ns / 1e6:>10.3f} ms" if line else ""
            rows.append(f"{number:>6} {cost:26}  {texts.get(number, '')}".rstrip())
        return "\n".join(printable(row.expandtabs(4)) for row in rows)


class Stats(list[FunctionStats]):
    """One entry for each function that ran. Prints as annotated source."""

    def __str__(self) -> str:
        return "\n\n".join(map(str, self))


class LineProfile:
    """Counts and times each line of your own Python and TorchScript functions."""

    def __init__(self) -> None:
        self._functions: dict[tuple[str, int, str, str], FunctionStats] = {}
        self._codes: dict[tuple[str, int, str, str], CodeType] = {}
        self._enabled = False
        self._script_profile: Any = None

    def enable(self) -> None:
        if self._enabled:
            return
        if not _native.KNOWS_FRAMES:
            raise RecordingError("LineProfile needs Linux, and Python 3.11 to 3.14 with the GIL.")
        if not _native.is_recording():
            sources.configure(store_source=False)
        hook = _native.trace_lines(False)
        if not hook:
            raise RecordingError(
                "Lines are being traced already, by a debugger, a coverage tool, lines=True or "
                "another LineProfile. Stop that first."
            )
        self._enabled = True
        threading.settrace(hook)
        if torch := sys.modules.get("torch"):
            self._script_profile = torch.classes.profiling._ScriptProfile()
            self._script_profile.enable()

    def disable(self) -> None:
        if not self._enabled:
            return
        _, rows = _native.untrace_lines()
        threading.settrace(None)
        self._enabled = False
        codes = defaultdict(set)
        for code, *_ in rows:
            codes[code.co_filename].add(code)
        ran = {file: _lines_that_ran(file, of_file) for file, of_file in codes.items()}
        for code, line, hits, duration_ns in rows:
            key = (code.co_filename, code.co_firstlineno, code.co_qualname, "hits")
            if key not in self._functions:
                self._add_function(key, _source_of(code, ran[code.co_filename]))
            elif self._codes[key] != code:  # reloaded, and both versions ran
                self._functions[key].source = ""
            self._codes.setdefault(key, code)
            self._add_line(key, line, hits, duration_ns)
        if (profile := self._script_profile) is not None:
            profile.disable()
            self._script_profile = None
            for function in profile._dump_stats():
                self._add_script_function(function)

    def dump_stats(self) -> Stats:
        """Everything counted so far, over all sections."""
        if self._enabled:
            raise RecordingError("dump_stats() was called inside a section. Call disable() first.")
        return Stats(copy.deepcopy(self._functions[key]) for key in sorted(self._functions))

    def __enter__(self) -> Self:
        self.enable()
        return self

    def __exit__(self, *exception: object) -> None:
        self.disable()

    def _add_function(self, key: tuple[str, int, str, str], source: str) -> None:
        file, first_line, name, counts = key
        self._functions[key] = FunctionStats(name, file, first_line, source, counts)

    def _add_line(self, key: tuple[str, int, str, str], line: int, count: int, ns: int) -> None:
        stats = self._functions[key].lines.setdefault(line, LineStats())
        stats.count += count
        stats.duration_ns += ns

    def _add_script_function(self, function: Any) -> None:
        source, first_line = function.source().text(), function.source().starting_lineno()
        name = re.search(r"\bdef\s+(\w+)", source)
        key = ("<TorchScript>", first_line, name[1] if name else "", "instructions")
        if key not in self._functions:
            self._add_function(key, mask_source(source))
        for line, stats in function.line_map().items():
            self._add_line(key, line, stats.count(), stats.duration_ns())


def _lines_that_ran(file: str, codes: set[CodeType]) -> dict[CodeType, list[str]]:
    """The file's masked lines, for each of these codes that was compiled from them."""
    cached = linecache.cache.get(file, ())
    if file == "<string>":
        text, is_proved = invocation().command, False
    elif len(cached) == 4 and cached[1] is None:  # a cell
        text, is_proved = "".join(cached[2]), True
    else:
        try:
            with tokenize.open(file) as source:
                text, is_proved = source.read(), source_check.is_unchanged(file)
        except (OSError, SyntaxError, ValueError):
            return {}
    fitting = codes if is_proved else codes & source_check.compiled_from(text)
    if fitting != codes and file != "<string>":
        notes.say(f"{file} is not the text that ran, so LineProfile leaves some source out.")
    return dict.fromkeys(fitting, io.StringIO(mask_source(text)).readlines())


def _source_of(code: CodeType, lines: dict[CodeType, list[str]]) -> str:
    last = max((end or 0 for _, end, _, _ in code.co_positions()), default=0)
    return "".join(lines.get(code, [])[code.co_firstlineno - 1 : last])
