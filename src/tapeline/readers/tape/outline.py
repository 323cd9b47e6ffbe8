"""Where a text defines its functions, to hold against where the recorded code says it does.

This catches moved lines that no recorder saw: in an older tape, or in code that came as a pickle.
"""

import re
from collections import defaultdict

_DEFINITION = re.compile(r"[ \t\f]*+(?:async[ \t]++)?(?:def|class)[ \t]++(\w+)")


class Outline:
    """The lines on which a text defines each of its functions."""

    def __init__(self, text: str) -> None:
        self._lines = text.split("\n")
        self._starts: dict[str, set[int]] = defaultdict(set)
        decorators = []  # a function starts at its first, and one can take many lines
        for number, line in enumerate(self._lines, 1):
            if line.lstrip().startswith("@"):
                decorators.append(number)
            elif found := _DEFINITION.match(line):
                self._starts[found[1]].update([number, *decorators])
                decorators.clear()

    def has(self, function: str, first_line: int) -> bool:
        """`first_line` is 0 where the recorder did not know it."""
        name = function.rpartition(".")[2]
        if not first_line:
            return name in self._starts or name.startswith("<")
        if not name.startswith("<"):
            return first_line in self._starts.get(name, ())
        # A comprehension can start on a line with nothing but a bracket.
        line = "".join(self._lines[first_line - 1 : first_line])
        return bool(line) and (name != "<lambda>" or "lambda" in line)

    def contradicts(self, function: str, first_line: int) -> bool:
        """Compilers make functions that are in no text, so only a known name counts."""
        is_known = function.rpartition(".")[2] in self._starts
        return is_known and not self.has(function, first_line)
