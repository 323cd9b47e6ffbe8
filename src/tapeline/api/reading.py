"""Reading a trace: `load`, and a method for each reading verb.

The larger verbs import their modules when called, so that no command waits for the others'.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import RenderableType

from tapeline import _native
from tapeline.analysis import memory, summary, where
from tapeline.analysis.time.costs import CostsByPlace, costs_of
from tapeline.analysis.time.in_library import in_library
from tapeline.analysis.time.lines import annotated_lines
from tapeline.analysis.time.rankings import RANKINGS
from tapeline.errors import ArgumentError
from tapeline.escaping import printable
from tapeline.events import Events
from tapeline.model.coverage import coverage_of
from tapeline.model.job.loading import as_one_job
from tapeline.model.run import Run
from tapeline.model.whole import Whole
from tapeline.readers.installed import SourcesAtHand
from tapeline.readers.opening import open_trace
from tapeline.render import device as draw_device
from tapeline.render import memory as draw_memory
from tapeline.render import source as draw_source
from tapeline.render import summary as draw_summary
from tapeline.render import top as draw_top
from tapeline.render import where as draw_where
from tapeline.render.answer import Answer
from tapeline.render.text import Paragraph, plain

if TYPE_CHECKING:
    import duckdb

    from tapeline.tables.database import Database

# For each ranking: its table, and what to do when it has no rows.
_NO_SPANS = "The trace has no spans: the program ran no torch operator and no tapeline.span()."
_NO_LINES = (
    "The trace has no lines of your own code. Record a run that is long enough to be sampled, "
    "without --no-stacks and --no-sample."
)
_NO_MODULES = "No operator ran inside an nn.Module, or the trace was recorded with --no-stacks."
_NO_STACKS = "The trace has no operators and no samples. Record a longer run, without --no-sample."
_NO_KERNELS = "The trace has no device work: no kernels, copies or fills."
_DRAWINGS: dict[str, tuple[Callable[..., RenderableType], str]] = {
    "op": (draw_top.operators, _NO_SPANS),
    "shape": (draw_top.shapes, _NO_SPANS),
    "module": (draw_top.modules, _NO_MODULES),
    "class": (draw_top.classes, _NO_MODULES),
    "line": (draw_top.lines, _NO_LINES),
    "function": (draw_top.functions, _NO_LINES),
    "package": (draw_top.packages, _NO_STACKS),
    "kernel": (draw_device.kernels, _NO_KERNELS),
    "thread": (draw_top.threads, _NO_SPANS),
}


class Trace:
    """A recording, as tables. Get one from `load`, or as `recording.trace`."""

    def __init__(self, events: Events, path: str) -> None:
        self.path = path
        self._events, self._location = events, Path(path).absolute()

    @cached_property
    def _run(self) -> Run:
        # Not at loading: this reads every rank's spans, which `ranks` and `where` must not.
        return as_one_job(self._events)

    @cached_property
    def _whole(self) -> Whole:
        return Whole(self._run)

    @cached_property
    def _database(self) -> "Database":
        from tapeline.tables import database_of

        return database_of(self._whole)

    def _answer(self, found: object, draw: Callable[[], Iterable[RenderableType]]) -> Answer:
        """For a verb that shows no health, and so would not say that it has only a part."""
        coverage = coverage_of(self._run.events.processes)
        return Answer(found, lambda: [*draw(), *([Paragraph(coverage, 0)] if coverage else [])])

    def sql(self, query: str) -> "duckdb.DuckDBPyRelation":
        """Ask anything of the tables, in DuckDB's SQL."""
        return self._database.sql(query)

    def summary(self) -> Answer:
        """Steps, where the time went, peak memory, health and findings."""
        found = summary.summarize(self._run)
        return Answer(found, lambda: draw_summary.summary(found, self.path))

    def top(self, by: str = "op", *, limit: int | None = 20, library: bool | None = None) -> Answer:
        """Rank by op, shape, module, class, line, function, package, kernel or thread.

        `limit` is how many rows are printed; `data` has them all. With `library`, lines and
        functions are those of any library too. By default they are if most of the time is there.
        """
        if by.lower() not in RANKINGS:
            raise ArgumentError(f"Cannot rank by {by!r}. Choose from {', '.join(RANKINGS)}.")
        is_code = by.lower() in ("line", "function")
        if library and not is_code:
            raise ArgumentError(f"library applies to lines and functions, and not to {by!r}.")
        draw, when_empty = _DRAWINGS[by.lower()]
        opened = in_library(costs_of(self._run)) if is_code and library is None else None
        rows = RANKINGS[by.lower()](self._run, bool(library or opened))

        def drawn() -> Iterator[RenderableType]:
            yield draw(rows, slice(limit or None)) if rows else plain(when_empty)
            if limit and len(rows) > limit:
                yield plain(f"and {len(rows) - limit:,} more (a limit of 0 shows all)", "dim")
            if opened:
                yield draw_top.opened(opened)

        return self._answer(rows, drawn)

    def tree(
        self, *, depth: int | None = None, percent: float | None = None, fold: bool = True
    ) -> Answer:
        """The calls from your lines into any library, down to operators and waits.

        It has `depth` levels at most, and no call under `percent` of the time; by default, what
        fits on a screen or two. Without `fold`, it has every frame.
        """
        from tapeline.analysis.time.tree import call_tree
        from tapeline.render import tree as draw_tree

        found = call_tree(self._run, depth, percent, fold)
        return self._answer(found, lambda: draw_tree.tree(found) if found.calls else [_NO_STACKS])

    def lines(self, file: "str | os.PathLike[str] | None" = None) -> Answer:
        """Source with each line's cost: of your own files, or of the file whose path ends so."""
        costs, sources = self._run.results(CostsByPlace()), SourcesAtHand(self._run.events)
        rows = annotated_lines(costs, sources, None if file is None else os.fspath(file))
        return self._answer(
            rows, lambda: draw_source.annotated(rows, sources) if rows else [_NO_LINES]
        )

    def memory(
        self, *, process: int | None = None, device: str | None = None, end: bool = False
    ) -> Answer:
        """What was alive at the peak, or at the `end`: by default, on the fullest GPU if any."""
        found = memory.memory_of(self._whole, process, device)
        return self._answer(found, lambda: draw_memory.memory(found, end))

    def where(self) -> Answer:
        """What each thread is inside, or was when it died. Like ones are grouped."""
        places = where.places(self._events)
        return Answer(places, lambda: draw_where.places(places, self.path))

    def ranks(self, *, ray: str | None = None, limit: int | None = 16) -> Answer:
        """Ranks side by side, and who is late. `ray` is the address of a cluster to read them on.

        `limit` is how many ranks are printed; `data` has them all.
        """
        from tapeline.execution import ranks_at
        from tapeline.render.ranks import ranks_answer

        return ranks_answer(ranks_at(self._location, ray), self.path, limit)

    def diff(
        self,
        after: "Trace | str | os.PathLike[str]",
        *,
        fail_over: float | None = None,
        limit: int | None = 5,
    ) -> Answer:
        """What changed from this run to a later one, and whether it is noise.

        `data["gate"]["failed"]` is true unless the step was shown to be at most `fail_over` percent
        slower. `data["gate"]["verdict"]` is passed, failed or unknown.
        """
        from tapeline.analysis.diff import compare
        from tapeline.render import diff as draw_diff

        later = after if isinstance(after, Trace) else load(after)
        found = compare(self._whole, later._whole, (self.path, later.path), fail_over)
        return Answer(found, lambda: draw_diff.diff(found, limit))

    def export(
        self,
        path: "str | os.PathLike[str]",
        *,
        force: bool = False,
        steps: str | None = None,
        time: str | None = None,
        table: str | None = None,
    ) -> Path:
        """Write a `.json`, `.json.gz`, `.pftrace`, `.folded` or `.parquet` file.

        `steps` ("10:20") or `time` ("1.5s:2s") limits it, and `table` chooses Parquet's table.
        Only `force` replaces a file.
        """
        from tapeline.writers.export import export

        export(self._whole, self._location, Path(path), force, steps=steps, time=time, table=table)
        return Path(path)

    def report(
        self,
        path: "str | os.PathLike[str] | None" = None,
        *,
        force: bool = False,
        steps: str | None = None,
        against: "Trace | str | os.PathLike[str] | None" = None,
    ) -> Path:
        """Write one self-contained HTML page, by default named after the trace.

        `steps` ("10:20") are shown span by span however long the run is. `against` is an earlier
        run, and adds what changed since. Only `force` replaces a file.
        """
        from tapeline.report import assembly

        target = assembly.target_of(self.path, path, force)
        before = against if against is None or isinstance(against, Trace) else load(against)
        earlier = assembly.Subject(before._whole, before.path) if before else None
        assembly.write(assembly.Subject(self._whole, self.path), target, force, steps, earlier)
        return target

    def __repr__(self) -> str:
        return f"<tapeline.Trace of {printable(self.path)}>"

    def _repr_html_(self) -> str:
        from tapeline.report import assembly

        return assembly.inline(assembly.Subject(self._whole, self.path))


def load(path: "str | os.PathLike[str]") -> Trace:
    """Open a tape, a Chrome JSON file, or a folder of either.

    It may be of a program that died, or that still runs.
    """
    _native.flush()  # it may be this very process's recording, on its way to a server
    return Trace(open_trace(Path(path)), os.fspath(path))
