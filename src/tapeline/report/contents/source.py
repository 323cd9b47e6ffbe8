"""Each file that has a cost: the text of its costly functions, and what each line ran."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tapeline.analysis.time.costs import Costs, CostsByPlace
from tapeline.analysis.time.lines import (
    AnnotatedLine,
    FileLine,
    LineCost,
    annotated_lines,
    line_costs,
)
from tapeline.analysis.time.totals import summed
from tapeline.events import NONE
from tapeline.events.sums import Sums, add_up
from tapeline.model.glossary import Line
from tapeline.model.run import Reduction, Run
from tapeline.model.skeleton import Skeleton
from tapeline.model.window import Need, Window
from tapeline.report.contents.excerpts import excerpts_of
from tapeline.report.contents.highlight import Highlighted, highlighted

_OPERATORS = 6
_LIBRARY_FILES = 20
_CHARACTERS = 8_000_000

_Operator = tuple[str, int, int, int]  # name, calls, self time and device time


@dataclass(frozen=True)
class SourceFile:
    file: str
    is_library: bool
    excerpts: list[Highlighted]
    lines: list[AnnotatedLine]
    own_ns: dict[int, int]  # by line, without callees: the device's time if there is any
    operators: dict[int, list[_Operator]]  # by line


def source_files(run: Run) -> list[SourceFile]:
    """The user's files, costliest first, and then those of libraries that hold a model's code."""
    costs, sources = run.results(CostsByPlace()), run.events.sources
    own = {
        file: list(lines)
        for file, lines in itertools.groupby(annotated_lines(costs, sources), lambda row: row.file)
    }
    in_libraries: Counter[str] = Counter()
    for place, totals in Costs.together(costs).by_place.items():
        if place.layer and (line := place.library_line) and not line.is_own and totals.host_ns:
            in_libraries[line.file] += totals.host_ns
    names = [name for name, _ in in_libraries.most_common(_LIBRARY_FILES) if name not in own]
    files = own | {name: annotated_lines(costs, sources, name) for name in names}
    charged = [line_costs(Costs.together(costs), library) for library in (False, True)]
    operators, room, found = _operators(run), _CHARACTERS, []
    for file, lines in files.items():
        text = sources.get(file)
        excerpts = excerpts_of(text, (row.line for row in lines)) if text else []
        room -= sum(len(excerpt.text) for excerpt in excerpts)
        shown = list(map(highlighted, excerpts)) if room >= 0 else []
        own_ns = _own_ns(charged[file not in own], file)
        found.append(SourceFile(file, file not in own, shown, lines, own_ns, dict(operators[file])))
    return found


def _own_ns(lines: dict[FileLine, LineCost], file: str) -> dict[int, int]:
    totals = {line: row.totals for (name, line), row in lines.items() if name == file}
    on_device = any(one.device_ns for one in totals.values())
    return {line: one.device_ns if on_device else one.host_ns for line, one in totals.items()}


class _Amounts(NamedTuple):
    calls: int
    self_ns: int
    device_ns: int


_ByLine = dict[tuple[Line, str], _Amounts]


@dataclass(frozen=True)
class OperatorsByLine(Reduction[Sums, _ByLine]):
    needs = Need.ACCOUNT

    def reduce(self, window: Window) -> Sums:
        structure, spans, entries = window.structure, window.spans, window.account
        launches = structure.launches
        is_launched = window.is_own[launches.work] & (launches.launcher != NONE)
        in_span = entries.span != NONE
        amounts = (
            window.is_own.astype(np.int64),
            add_up(entries.span[in_span], entries.ns[in_span], len(spans)),
            add_up(
                launches.launcher[is_launched], spans.dur_ns[launches.work[is_launched]], len(spans)
            ),
        )
        calls, self_ns, device_ns = (one[structure.is_operator] for one in amounts)
        keys = {"place": window.glossary.place_of_site[window.site], "label": spans.label}
        keys = {name: column[structure.is_operator] for name, column in keys.items()}
        return Sums(keys, calls=calls, self_ns=self_ns, device_ns=device_ns)

    def finish(self, partial: Sums, skeleton: Skeleton) -> _ByLine:
        places, labels = skeleton.glossary.places, skeleton.events.labels
        return summed(
            ((line, labels[row.label].name), _Amounts(row.calls, row.self_ns, row.device_ns))
            for row in partial.rows()
            for line in {places[row.place].line, places[row.place].library_line}
            if line
        )


def _operators(run: Run) -> dict[str, dict[int, list[_Operator]]]:
    totals = summed(
        ((line.file, line.line, name), amounts)
        for one in run.results(OperatorsByLine())
        for (line, name), amounts in one.items()
    )
    found: dict[str, dict[int, list[_Operator]]] = defaultdict(lambda: defaultdict(list))
    for (file, line, name), (calls, self_ns, device_ns) in sorted(
        totals.items(), key=lambda item: (-item[1].device_ns, -item[1].self_ns, item[0])
    ):
        if len(listed := found[file][line]) < _OPERATORS:
            listed.append((name, calls, self_ns, device_ns))
    return found
