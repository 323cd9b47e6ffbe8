"""The parts of a file that a page may hold. A page is made to be sent, so it gets no more."""

import ast
import bisect
import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_BLOCKS = (ast.stmt, ast.ExceptHandler, ast.match_case)


class Excerpt(NamedTuple):
    first_line: int
    text: str


def excerpts_of(text: str, costly: Iterable[int]) -> list[Excerpt]:
    """Each function with a costly line. Outside functions, only such statements and their heads."""
    lines, costly = text.split("\n"), sorted(costly)
    shown = set(costly)
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
        shown.update(n for statement in tree.body for n in _shown(statement, costly, False))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        pass  # a newer Python's syntax, of which the costly lines are still shown
    numbers = [n for n in range(1, len(lines) + 1) if n in shown or not lines[n - 1].strip()]
    found = []
    for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        if kept := [number for _, number in run if number in shown]:
            found.append(Excerpt(kept[0], "\n".join(lines[kept[0] - 1 : kept[-1]])))
    return found


def _shown(node: Any, costly: list[int], in_shown_function: bool) -> Iterator[int]:
    span = _span(node)
    children = [child for child in ast.iter_child_nodes(node) if isinstance(child, _BLOCKS)]
    is_function = isinstance(node, _FUNCTIONS)
    if not _has_cost(span, costly) and (is_function or not in_shown_function):
        return
    if is_function:
        # The head's cost is that of defining it, in the code around it.
        body = range(_span(children[0]).start, span.stop)
        in_shown_function = _has_cost(body, costly)
    start = span.start
    for child in children:
        if in_shown_function or child is children[0]:
            yield from range(start, _span(child).start)
        yield from _shown(child, costly, in_shown_function)
        start = _span(child).stop
    yield from range(start, span.stop)


def _span(node: Any) -> range:
    if isinstance(node, ast.match_case):
        return range(node.pattern.lineno, _span(node.body[-1]).stop)
    first = min(one.lineno for one in (node, *getattr(node, "decorator_list", ())))
    return range(first, node.end_lineno + 1)


def _has_cost(span: range, costly: list[int]) -> bool:
    return bisect.bisect_left(costly, span.start) < bisect.bisect_left(costly, span.stop)
