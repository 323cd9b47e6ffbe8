"""Ranks side by side."""

import shlex
from collections.abc import Callable, Iterator

from rich.console import RenderableType
from rich.text import Text

from tapeline.analysis.findings.codes import FindingCode
from tapeline.analysis.ranks.rows import Cause, CollectiveTime, Rank, Ranks, Straggler
from tapeline.events import Process
from tapeline.events.identity import rank_list
from tapeline.model.account.entries import PARTS
from tapeline.model.choosing import titled
from tapeline.render.limits import most_telling_ranks
from tapeline.render.text import Column, Paragraph, Table, heading, plain, printable
from tapeline.units import duration, place, plural, size

_COLLECTIVES = 6
_NOTABLE_OFFSET_NS = 1_000_000
_NO_RANKS = (
    "The trace has no ranks: no process of it called init_process_group, or had a rank from "
    "torchrun, SLURM or MPI. Record with: tapeline run -- torchrun ..."
)


def ranks(
    found: Ranks, path: str, limit: int | None, steps: str | None, only: Process | None
) -> Iterator[RenderableType]:
    if not found.ranks:
        yield Paragraph(_NO_RANKS, 0)
        yield from _health(found)
        return
    yield from _verdict(found)
    yield Text()
    yield _title(found, steps, only)
    shown = most_telling_ranks(found.ranks, limit)
    yield _side_by_side(shown, found)
    if len(shown) < len(found.ranks):
        more = len(found.ranks) - len(shown)
        yield plain(f"and {more:,} more, none later than these (a limit of 0 shows all)", "dim")
    if found.collectives:
        yield Text()
        yield _collectives(found.collectives[:_COLLECTIVES])
        if len(found.ranks) > 1:
            yield plain("Each is the mean over the ranks that make the call.", "dim")
        if more := len(found.collectives[_COLLECTIVES:]):
            yield plain(f"and {more:,} more (--json has all)", "dim")
    yield from _health(found)
    yield Text()
    command = f"sql {shlex.quote(path)} 'from collectives order by wait_ns desc limit 9'"
    if all(row.transfer_ns is None for row in found.collectives):  # the table has no exchanges
        command = f"top {shlex.quote(path)}"
    if any(rank.status in ("died", "live") for rank in found.ranks):
        command = f"where {shlex.quote(path)}"
    next_command = printable(f"tapeline {command}")
    yield Text.assemble(("Next: ", "dim"), next_command, overflow="ignore", no_wrap=True)


def _title(found: Ranks, steps: str | None, only: Process | None) -> Text:
    present = len({rank.rank for rank in found.ranks})
    count = max(present + len(found.missing), found.world_size or 0)
    title = f"{present:,} of " * (present < count) + plural(count, "rank")
    hosts = {rank.host for rank in found.ranks} - {None}
    rest = f"on {plural(len(hosts), 'host')}, " * (len(hosts) > 1)
    if steps is not None:
        rest += f"in a mean step of --steps {steps}"
    else:
        rest += "in a mean step past warm-up" if found.per_step else "over the run"
    return heading(f"Process {printable(titled(only))}" if only else title, rest)


def _verdict(found: Ranks) -> Iterator[RenderableType]:
    late = found.straggler
    if not late:
        is_known = any(rank.late_ns is not None for rank in found.ranks)
        yield heading(
            f"No rank {'in the trace ' * bool(found.missing)}holds the others up."
            if is_known
            else "Who is late is unknown: the trace has no communication between two ranks."
        )
        return
    at = f" at {place(late.file, late.line)}" * bool(late.file)
    yield Text.assemble(
        (FindingCode.STRAGGLER, "bold yellow"), printable(f": rank {late.rank}{at}")
    )
    yield Paragraph(late.message)
    if late.causes:
        yield Text()
        yield _causes(late)


def _causes(late: Straggler) -> Table[Cause]:
    return Table(
        late.causes,
        [
            Column("Lost at", lambda row: place(row.file, row.line) or row.name, is_text=True),
            Column(f"rank {late.rank}", lambda row: duration(row.ns)),
            Column("others", lambda row: duration(row.usual_ns) if row.usual_ns else "0"),
            Column("", lambda row: row.source or "", True, keeps_start=True, yields=True),
        ],
    )


def _side_by_side(shown: list[Rank], found: Ranks) -> Table[Rank]:
    several_hosts = len({rank.host for rank in found.ranks}) > 1
    asides = sorted({name for row in shown for name in row.parts_ns} - set(PARTS))
    late = found.straggler.rank if found.straggler else None

    def part(name: str, spare: int) -> Column[Rank]:
        is_large = any(row.parts_ns.get(name, 0) * 20 > row.step_ns for row in shown)
        return Column(
            name, _when(is_large, lambda row: duration(row.parts_ns.get(name))), spare=spare
        )

    def remark(row: Rank) -> str:
        words = ["late"] * (row.rank == late) + [row.status.replace("_", " ")] * (
            row.status != "ok"
        )
        return ", ".join(words)

    return Table(
        shown,
        [
            Column("rank", lambda row: str(row.rank)),
            Column("host", _when(several_hosts, lambda row: row.host or ""), is_text=True),
            Column("step" if found.per_step else "time", lambda row: duration(row.step_ns)),
            part("data", 2),
            part("forward", 4),
            part("backward", 5),
            part("optimizer", 7),
            part("other", 3),
            *(part(name, 3) for name in asides),
            Column("waiting", lambda row: duration(row.wait_ns)),
            Column("transfer", lambda row: duration(row.transfer_ns)),
            Column("clock", _clock, spare=6),
            Column("", remark, is_text=True, style="yellow"),
        ],
    )


def _when(condition: bool, value: Callable[[Rank], str]) -> Callable[[Rank], str]:
    return value if condition else lambda _: ""


def _clock(row: Rank) -> str:
    offset = row.clock_offset_ns or 0
    return "+" * (offset > 0) + duration(offset) if abs(offset) >= _NOTABLE_OFFSET_NS else ""


def _collectives(rows: list[CollectiveTime]) -> Table[CollectiveTime]:
    several_groups = len({row.group_name for row in rows}) > 1

    def group(row: CollectiveTime) -> str:
        return (row.group_name or "")[:8] * several_groups

    return Table(
        rows,
        [
            Column("Each call of", lambda row: row.name, is_text=True),
            Column("at", lambda row: place(row.file, row.line), is_text=True),
            Column("group", group, is_text=True),
            Column("calls", lambda row: f"{row.calls:,}", spare=2),
            Column("size", lambda row: size(row.bytes), spare=1),
            Column("waiting", lambda row: duration(row.wait_ns)),
            Column("for", lambda row: "" if row.late_rank is None else f"rank {row.late_rank}"),
            Column("transfer", lambda row: duration(row.transfer_ns)),
        ],
    )


def _health(found: Ranks) -> Iterator[RenderableType]:
    if found.health:
        yield Text()
        yield heading("Health")
    for problem in found.health:
        is_named = not problem.ranks or rank_list(problem.ranks) in problem.message
        who = "" if is_named else f" ({rank_list(problem.ranks)})"
        yield Paragraph(f"{problem.code}{who}: {problem.message}")
