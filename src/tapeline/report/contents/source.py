"""Each file that has a cost: the text of its costly functions, and what each line ran."""

import itertools
from collections import defaultdict
from dataclasses import dataclass

from tapeline.analysis.time.lines import AnnotatedLine, annotated_lines
from tapeline.events.kinds import Kind
from tapeline.model.tables import Tables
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


def source_files(tables: Tables) -> list[SourceFile]:
    """The user's files, costliest first, and then those of libraries that hold a model's code."""
    own = {
        file: list(lines)
        for file, lines in itertools.groupby(annotated_lines(tables), lambda row: row.file)
    }
    in_libraries = tables.rows(f"""
        select library_file from _costs join _sites using (site)
        where library_file is distinct from file and library_file is not null
        group by all order by sum(ns) desc, library_file limit {_LIBRARY_FILES}""")
    files = own | {f: annotated_lines(tables, f) for (f,) in in_libraries if f not in own}
    operators, room, found = _operators(tables), _CHARACTERS, []
    for file, lines in files.items():
        text = tables.events.sources.get(file)
        excerpts = excerpts_of(text, (row.line for row in lines)) if text else []
        room -= sum(len(excerpt.text) for excerpt in excerpts)
        shown = list(map(highlighted, excerpts)) if room >= 0 else []
        own_ns = _own_ns(tables, "_lines" if file in own else "_library_lines", file)
        found.append(SourceFile(file, file not in own, shown, lines, own_ns, dict(operators[file])))
    return found


def _own_ns(tables: Tables, table: str, file: str) -> dict[int, int]:
    query = f"select line, sum(self_ns), sum(device_ns) from {table} where file = $file group by 1"
    rows = tables.rows(query, file=file)
    on_device = any(device_ns for _, _, device_ns in rows)
    return {line: (device_ns if on_device else self_ns) or 0 for line, self_ns, device_ns in rows}


def _operators(tables: Tables) -> dict[str, dict[int, list[_Operator]]]:
    device_ns = "sum(device_ns)" if tables.structure.launches.any else "0"
    rows = tables.rows(f"""
        with times as (
            select site, label, count(*) as calls, sum(self_ns) as ns, {device_ns} as device_ns
            from _spans where not compiling group by all
        ), places as (
            select site, file, line from _sites
            union select site, library_file, library_line from _sites
        )
        select file, line, name, sum(calls), sum(ns) as self_ns, sum(device_ns) as device
        from times join places using (site) join _labels using (label)
        where file is not null and kind = {Kind.OPERATOR.sql} group by file, line, name
        qualify row_number() over (
            partition by file, line order by device desc, self_ns desc, name) <= {_OPERATORS}
        order by device desc, self_ns desc, name""")
    found: dict[str, dict[int, list[_Operator]]] = defaultdict(lambda: defaultdict(list))
    for file, line, name, calls, self_ns, device in rows:
        found[file][line].append((name, calls, self_ns, device))
    return found
