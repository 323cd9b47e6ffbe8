"""Sorts pieces into the rows of each table, and puts the rows in order."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from tapeline.analysis.diff.matching import Matching
from tapeline.analysis.diff.rows import Breakdown, Change, Part
from tapeline.analysis.diff.timings import Piece, View

Members = tuple[list[int], list[int]]  # indices into each run's pieces
Groups = dict[str, dict[Part, Members]]

_NEARLY_ALL = 0.75


def group(pieces: Sequence[Sequence[Piece]], matching: Matching, total: str) -> Groups:
    """For each field of a `Breakdown`, its rows."""
    found: Groups = {
        table: defaultdict(lambda: ([], []))
        for table in ("total", "phases", "modules", "lines", "operators")
    }
    for side, of_run in enumerate(pieces):
        for index, piece in enumerate(of_run):
            parts: dict[str, list[Part]] = {}
            if View.STEP in piece.views:
                parts.update(total=[Part(total)], phases=[Part(piece.phase)])
            if View.CODE in piece.views:
                parts["modules"] = matching.modules(side, piece.model, piece.module)
                parts["lines"] = matching.line(side, piece.file, piece.line)
            if View.OPERATOR in piece.views and piece.name:
                parts["operators"] = [Part(piece.name)]
            for table, rows in parts.items():
                for part in rows:
                    found[table][part][side].append(index)
    return found


def ordered(
    rows: dict[str, list[Change]], matching: Matching, change: Callable[[Change], int]
) -> Breakdown[Change]:
    def is_real(row: Change) -> bool:
        return row.verdict not in ("noise", "unknown")

    modules = {row.name: row for row in rows["modules"]}
    for row in filter(is_real, rows["modules"]):
        for name in matching.holders[row.name]:
            holder = modules.get(name)
            if holder and is_real(holder) and change(row) / change(holder) >= _NEARLY_ALL:
                del modules[name]

    def ranked(table: list[Change]) -> list[Change]:
        return sorted(table, key=lambda row: (not is_real(row), -abs(change(row)), row.name))

    tables = rows["phases"], list(modules.values()), rows["lines"], rows["operators"]
    return Breakdown(rows["total"][0], *map(ranked, tables))
