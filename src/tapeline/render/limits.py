"""Which rows a limit keeps, in text and in JSON alike. A limit of 0 or None keeps them all."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tapeline.analysis.time.modules import ModuleTime, parent_path, ranked_ns
from tapeline.errors import ArgumentError

if TYPE_CHECKING:
    from tapeline.analysis.diff.rows import Breakdown, Change, Diff
    from tapeline.analysis.ranks.rows import Rank


def printed_rows(limit: int | None, default: int) -> int:
    """Text is cut even if no limit was given, which JSON is not."""
    if limit is None:
        return default
    if not hasattr(limit, "__index__") or limit < 0:
        raise ArgumentError(f"The limit cannot be {limit!r}. Give a number of rows, or 0 for all.")
    return limit


def slowest_modules(rows: Sequence[ModuleTime], limit: int | None) -> list[ModuleTime]:
    """Still a tree, in the same order: no layer is kept without its parent."""
    ns = ranked_ns(rows)
    times: dict[tuple[str, str], tuple[int, int]] = {}
    for row in rows:
        own = ns(row), row.total_ns
        times[row.model, row.module] = min(
            own, times.get((row.model, parent_path(row.module)), own)
        )
    # A parent is ahead of its children in `rows`, and the sort is stable.
    kept = set(sorted(times, key=times.__getitem__, reverse=True)[: limit or None])
    return [row for row in rows if (row.model, row.module) in kept]


def most_telling_ranks(ranks: "list[Rank]", limit: int | None) -> "list[Rank]":
    """The latest ones and those in trouble, and one that waits the most, in order of rank."""
    if not limit or len(ranks) <= limit:
        return ranks
    order = sorted(ranks, key=lambda row: (-(row.late_ns or 0), row.wait_ns or 0))
    troubled = [row for row in ranks if row.status not in ("ok", "live")][: limit // 2]
    chosen = list(dict.fromkeys(map(id, [order[0], *troubled, order[-1], *order])))[:limit]
    return [row for row in ranks if id(row) in chosen]


def largest_changes(found: "Diff", limit: int | None) -> "Diff":
    """The first rows of each table, which are those beyond noise if it has any."""
    kept = slice(limit or None)

    def cut(tables: "Breakdown[Change]") -> "Breakdown[Change]":
        return replace(
            tables,
            phases=tables.phases[kept],
            modules=tables.modules[kept],
            lines=tables.lines[kept],
            operators=tables.operators[kept],
        )

    return replace(
        found,
        time=cut(found.time),
        device=cut(found.device) if found.device else None,
        memory=cut(found.memory) if found.memory else None,
    )
