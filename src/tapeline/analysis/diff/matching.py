"""Which file, line and model of the first run is which of the second."""

import difflib
import functools
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from tapeline.analysis.diff.rows import Part
from tapeline.analysis.scope import Scope
from tapeline.analysis.time.lines import source_line
from tapeline.analysis.time.modules import display_name
from tapeline.events import Column
from tapeline.model.run import Reduction, Run
from tapeline.model.skeleton import Skeleton
from tapeline.model.window import Need, Window
from tapeline.units import place

Place = tuple[str, int]
Item = TypeVar("Item", str, int)

_LEAST_LIKENESS = 0.5
_MOST_EDITED_PAIRS = 2_500  # in one stretch; past that it was rewritten, and not edited


class Matching:
    """Gives the lines and modules of both runs names under which they can be compared.

    `side` is 0 for the first run, and 1 for the second.
    """

    def __init__(self, runs: tuple[Run, Run], scopes: tuple[Scope, Scope]) -> None:
        self._runs = before, after = runs
        old, new = _functions(before), _functions(after)
        self._files = _match_files(old, new, before.events.sources, after.events.sources)
        self._moved: dict[Place, Place] = {}
        self.lacks_source = False
        for file, new_file in self._files.items():
            texts = before.events.sources.get(file), after.events.sources.get(new_file)
            if texts[0] is None or texts[1] is None:
                self.lacks_source |= old[file] != new[new_file]
                lines = _match_by_order(old[file], new[new_file])
            else:
                lines = match_lines(texts[0], texts[1])
            self._moved.update({(file, a): (new_file, b) for a, b in lines.items()})
        self._came_from = {new: old for old, new in self._moved.items()}
        models = [{module.model for module in one.events.modules[1:]} for one in self._runs]
        gone, came = models[0] - models[1], models[1] - models[0]
        self._renamed = {min(gone): min(came)} if len(gone) == len(came) == 1 else {}
        self._has_several = len(models[1] | (models[0] - set(self._renamed))) > 1
        # What only one run recorded would all look new.
        pairs = zip(runs, scopes, strict=True)
        placed = [run.result(PlacesOperators(), scope.process) for run, scope in pairs]
        self.has_lines, self.has_modules = (
            a == b or None in (a, b) for a, b in zip(*placed, strict=True)
        )
        self.line, self.modules = functools.cache(self._line), functools.cache(self._modules)
        self.holders: dict[str, list[str]] = {}  # of each module that has been named

    def _line(self, side: int, file: str | None, line: int | None) -> list[Part]:
        if file is None or line is None or not self.has_lines:
            return []
        here = file, line
        old, new = (self._came_from.get(here), here) if side else (here, self._moved.get(here))
        source = source_line(self._runs[bool(new)].events.sources, *(new or here))
        (file, line), (old_file, old_line) = new or (None, None), old or (None, None)
        return [Part(place(*(new or here)), file, line, old_file, old_line, source)]

    def _modules(self, side: int, model: str | None, path: str | None) -> list[Part]:
        """The module and those that hold it, outermost first."""
        if model is None or not self.has_modules:
            return []
        model, steps = model if side else self._renamed.get(model, model), (path or "").split(".")
        paths = dict.fromkeys(".".join(steps[:depth]) for depth in range(len(steps) + 1))
        names = [display_name(model, one, self._has_several) for one in paths]
        self.holders.update({name: names[:depth] for depth, name in enumerate(names)})
        return [Part(name) for name in names]


@dataclass(frozen=True)
class PlacesOperators(Reduction[Column, tuple[bool | None, bool | None]]):
    """Whether any operator has a line, and whether any has a module; None with no operators."""

    needs = Need.NOTHING

    def reduce(self, window: Window) -> Column:
        stacks = window.spans.stack[window.structure.is_operator & window.is_own]
        known = (window.structure.by_site(field, stacks) for field in ("own", "module"))
        return np.array([len(stacks), *map(np.count_nonzero, known)])

    def finish(self, partial: Column, skeleton: Skeleton) -> tuple[bool | None, bool | None]:
        operators, with_line, with_module = partial.tolist()
        return (with_line > 0, with_module > 0) if operators else (None, None)


def _functions(run: Run) -> dict[str, dict[int, str]]:
    """For each of the user's files, the function of each line that ran."""
    found: dict[str, dict[int, str]] = defaultdict(dict)
    for site in run.glossary.sites:
        if site.own:
            frame = run.events.frames[site.own]
            found[frame.file].setdefault(frame.line, frame.function)
    return found


def _match_files(
    old: Iterable[str],
    new: Iterable[str],
    old_texts: Mapping[str, str],
    new_texts: Mapping[str, str],
) -> dict[str, str]:
    """By how much of the path's end agrees; then, for a file that was renamed, by content."""

    def shared_end(a: str, b: str) -> float:
        pairs = zip(reversed(a.split(os.sep)), reversed(b.split(os.sep)), strict=False)
        return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))

    def shared_text(a: str, b: str) -> float:
        first, second = (Counter(_stripped(text)) for text in (old_texts[a], new_texts[b]))
        del first[""], second[""]
        return 2 * (first & second).total() / max(1, first.total() + second.total())

    found = _best_pairs(sorted(old), sorted(new), shared_end, 1)
    gone = [file for file in sorted(old) if file in old_texts and file not in found]
    came = [file for file in sorted(set(new) - set(found.values())) if file in new_texts]
    return found | _best_pairs(gone, came, shared_text, _LEAST_LIKENESS)


def _best_pairs(
    old: list[Item], new: list[Item], likeness: Callable[[Item, Item], float], least: float
) -> dict[Item, Item]:
    pairs = [(score, a, b) for a in old for b in new if (score := likeness(a, b)) >= least]
    found: dict[Item, Item] = {}
    taken = set()
    for _, a, b in sorted(pairs, key=lambda pair: -pair[0]):
        if a not in found and b not in taken:
            found[a] = b
            taken.add(b)
    return found


def _stripped(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n")]


def match_lines(old_text: str, new_text: str) -> dict[int, int]:
    """Lines that stayed in order, then those that moved elsewhere, then those that were edited."""
    old, new = _stripped(old_text), _stripped(new_text)
    if old == new:
        return {number: number for number in range(1, len(old) + 1)}
    found: dict[int, int] = {}
    changed = []
    for tag, a, a_end, b, b_end in difflib.SequenceMatcher(None, old, new).get_opcodes():
        if tag == "equal":
            found.update(zip(range(a, a_end), range(b, b_end), strict=True))
        else:
            changed.append((range(a, a_end), range(b, b_end)))

    came: dict[str, list[int]] = defaultdict(list)
    for b in reversed([b for _, lines in changed for b in lines]):
        came[new[b]].append(b)
    found.update({a: came[old[a]].pop() for lines, _ in changed for a in lines if came[old[a]]})

    def likeness(a: int, b: int) -> float:
        return difflib.SequenceMatcher(None, old[a][:200], new[b][:200]).ratio()

    taken = set(found.values())
    for old_lines, new_lines in changed:
        gone, left = [a for a in old_lines if a not in found], sorted(set(new_lines) - taken)
        if len(gone) * len(left) <= _MOST_EDITED_PAIRS:
            found |= _best_pairs(gone, left, likeness, _LEAST_LIKENESS)
    return {a + 1: b + 1 for a, b in found.items()}


def _match_by_order(old: dict[int, str], new: dict[int, str]) -> dict[int, int]:
    """Without source: a function's lines in order if as many ran, and else by number."""
    found: dict[int, int] = {}
    for function in set(old.values()):
        a, b = (sorted(n for n in lines if lines[n] == function) for lines in (old, new))
        found.update(zip(a, b, strict=True) if len(a) == len(b) else ((n, n) for n in a if n in b))
    return found
