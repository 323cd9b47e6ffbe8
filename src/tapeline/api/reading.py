"""Reading a trace: `load`, and a method for each reading verb.

The larger verbs import their modules when called, so that no command waits for the others'.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rich.console import RenderableType

from tapeline import _native
from tapeline.analysis import memory, summary
from tapeline.analysis.memory.heaps import peaks_of
from tapeline.analysis.scope import scopes
from tapeline.analysis.time.costs import CostsByPlace, costs_of
from tapeline.analysis.time.in_library import in_library
from tapeline.analysis.time.lines import annotated_lines
from tapeline.analysis.time.rankings import RANKINGS
from tapeline.errors import ArgumentError
from tapeline.escaping import printable
from tapeline.events import Events
from tapeline.execution.imports import each_file
from tapeline.execution.processes import InWorkers
from tapeline.model.choosing import choose, counterpart, described, process_numbered, rank_numbered
from tapeline.model.coverage import extent_of
from tapeline.model.job.loading import as_one_job
from tapeline.model.run import Run
from tapeline.model.selected import Selected
from tapeline.model.selection import Selection
from tapeline.readers.installed import SourcesAtHand
from tapeline.readers.opening import open_trace
from tapeline.readers.tape import Tape
from tapeline.render import device as draw_device
from tapeline.render import memory as draw_memory
from tapeline.render import source as draw_source
from tapeline.render import summary as draw_summary
from tapeline.render import top as draw_top
from tapeline.render import whose
from tapeline.render.answer import Answer
from tapeline.render.limits import largest_changes, printed_rows, slowest_modules
from tapeline.render.text import Paragraph, plain
from tapeline.schema.steps import parse_steps

if TYPE_CHECKING:
    import duckdb

    from tapeline.analysis.watch import Watcher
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


_Drawing = Callable[[], Iterable[RenderableType]]


class _Part(NamedTuple):
    """What a question is about."""

    run: Run
    title: str | None  # None for everything

    def nothing(self, in_any_part: str) -> RenderableType:
        """What to say in place of an empty table."""
        return plain(
            "There is nothing to show. Choose more of the trace." if self.title else in_any_part
        )

    def note(self, rows: Sequence[object] = ()) -> str | None:
        """Whose figures are, that are added up over processes. `rows` may have some per step."""
        if len(self.run.processes) < 2:
            return whose.only(self.title)
        has_steps = any("per_step" in name for row in rows[:1] for name in vars(row))
        stepping = {scope.process for scope in scopes(self.run) if scope.loop and has_steps}
        every = self.run.events.processes
        return whose.added_up(every, [every[one] for one in sorted(stepping)], self.title)


def _part_of(run: Run, steps: str | None, process: int | None, name: str = "The trace") -> _Part:
    selection = choose(run, steps, process, name=name)
    if selection.is_everything:
        return _Part(run, None)
    return _Part(run.only(selection), described(run, selection))


def _noted(found: object, draw: _Drawing, note: str | None) -> Answer:
    return Answer(found, lambda: [*([Paragraph(note, 0)] if note else []), *draw()])


class Trace:
    """A recording, as tables. Get one from `load`, or as `recording.trace`.

    Each method can be kept to some `steps`, as in "10:20", and to one `process`, by its number.
    """

    def __init__(self, events: Events, path: str, ray: str | None = None) -> None:
        self.path, self._ray = path, ray
        self._events, self._location = events, Path(path).absolute()
        self._databases: dict[tuple[str | None, int | None], Database] = {}
        self._last_around: Run | None = None
        self._watchers: dict[int | None, Watcher] = {}

    @cached_property
    def _run(self) -> Run:
        # Not at loading: this reads every rank's spans, which `ranks` and `where` must not.
        return self._as_job(self._events)

    def _as_job(self, events: Events) -> Run:
        if not isinstance(events, Tape):  # what was imported has been brought here already
            return as_one_job(events)
        return as_one_job(events, spread=InWorkers(events, self._ray))

    def _run_around(self, steps: str | None, process: int | None) -> Run:
        """It may lack the other steps, and so what is alive in these."""
        events = self._events if steps is None else self._events.around(parse_steps(steps))
        if events is not self._events:
            with contextlib.suppress(ArgumentError):  # a refusal lists all the steps that there are
                choose(run := self._as_job(events), steps, process)
                self._last_around = run
                return run
        return self._run

    @property
    def _run_at_hand(self) -> Run:
        """The whole, unless only some steps have been read."""
        return self._last_around if self._last_around and "_run" not in vars(self) else self._run

    def _part(self, steps: str | None, process: int | None) -> _Part:
        return _part_of(self._run_around(steps, process), steps, process)

    def _answer(self, found: object, draw: _Drawing, note: str | None = None) -> Answer:
        """For a verb that shows no health, and so would not say that it has only a part."""
        coverage = extent_of(self._events.processes)
        return _noted(
            found, lambda: [*draw(), *([Paragraph(coverage, 0)] if coverage else [])], note
        )

    def sql(
        self, query: str, *, steps: str | None = None, process: int | None = None
    ) -> "duckdb.DuckDBPyRelation":
        """Ask anything of the tables, in DuckDB's SQL. They hold only what is selected."""
        from tapeline.tables import database_of

        selection = choose(self._run, steps, process, needs_events=False)
        if (steps, process) not in self._databases:
            # The whole trace's stays, with what its queries have made, and the latest part's.
            kept = {key: one for key, one in self._databases.items() if key == (None, None)}
            self._databases = kept | {(steps, process): database_of(Selected(self._run, selection))}
        return self._databases[steps, process].sql(query)

    def summary(self, *, steps: str | None = None, process: int | None = None) -> Answer:
        """Steps, where the time went, peak memory, health and findings."""
        part = self._part(steps, process)
        found = summary.summarize(part.run)
        return _noted(found, lambda: draw_summary.summary(found, self.path), whose.only(part.title))

    def top(
        self,
        by: str = "op",
        *,
        limit: int | None = None,
        library: bool | None = None,
        steps: str | None = None,
        process: int | None = None,
    ) -> Answer:
        """Rank by op, shape, module, class, line, function, package, kernel or thread.

        `limit` is how many rows are kept, or 0 for all. Without it, 20 are printed and `data` has
        all. With `library`, lines and functions are those of any library too. By default they are
        if most of the time is there.
        """
        if by.lower() not in RANKINGS:
            raise ArgumentError(f"Cannot rank by {by!r}. Choose from {', '.join(RANKINGS)}.")
        is_code = by.lower() in ("line", "function")
        if library and not is_code:
            raise ArgumentError(f"library applies to lines and functions, and not to {by!r}.")
        printed = printed_rows(limit, 20)
        draw, when_empty = _DRAWINGS[by.lower()]
        part = self._part(steps, process)
        opened = in_library(costs_of(part.run)) if is_code and library is None else None
        rows = RANKINGS[by.lower()](part.run, bool(library or opened))

        def drawn() -> Iterator[RenderableType]:
            yield draw(rows, slice(printed or None)) if rows else part.nothing(when_empty)
            if printed and len(rows) > printed:
                yield plain(f"and {len(rows) - printed:,} more (a limit of 0 shows all)", "dim")
            if opened:
                yield draw_top.opened(opened)

        kept = slowest_modules(rows, limit) if by.lower() == "module" else rows[: limit or None]
        # A thread's row names its process.
        is_sum = bool(rows) and by.lower() != "thread"
        return self._answer(kept, drawn, part.note(rows) if is_sum else whose.only(part.title))

    def tree(
        self,
        *,
        depth: int | None = None,
        percent: float | None = None,
        fold: bool = True,
        steps: str | None = None,
        process: int | None = None,
    ) -> Answer:
        """The calls from your lines into any library, down to operators and waits.

        It has `depth` levels at most, and no call under `percent` of the time; by default, what
        fits on a screen or two. Without `fold`, it has every frame.
        """
        from tapeline.analysis.time.tree import call_tree
        from tapeline.render import tree as draw_tree

        part = self._part(steps, process)
        found = call_tree(part.run, depth, percent, fold)
        return self._answer(
            found,
            lambda: draw_tree.tree(found) if found.calls else [part.nothing(_NO_STACKS)],
            whose.only(part.title),  # each root names its processes
        )

    def lines(
        self,
        file: "str | os.PathLike[str] | None" = None,
        *,
        steps: str | None = None,
        process: int | None = None,
    ) -> Answer:
        """Source with each line's cost: of your own files, or of the file whose path ends so."""
        part = self._part(steps, process)
        costs, sources = part.run.results(CostsByPlace()), SourcesAtHand(part.run.events)
        rows = annotated_lines(costs, sources, None if file is None else os.fspath(file))
        return self._answer(
            rows,
            lambda: draw_source.annotated(rows, sources) if rows else [part.nothing(_NO_LINES)],
            part.note() if rows else whose.only(part.title),
        )

    def memory(
        self,
        *,
        process: int | None = None,
        device: str | None = None,
        end: bool = False,
        steps: str | None = None,
    ) -> Answer:
        """What was alive at the peak, or at the `end`: by default, on the fullest GPU if any."""
        choose(self._run, steps, process)
        # Every process stays in, so that a refusal can name those that have tensors.
        part = _part_of(self._run, steps, None).run
        found = memory.memory_of(self._run, part, process, device)
        title = described(self._run, Selection(steps, processes=[found.process])) or ""
        every = peaks_of(part) if process is None else []
        others = [one.process for one in every if one.process != found.process]
        return self._answer(
            found, lambda: draw_memory.memory(found, end, title, list(dict.fromkeys(others)))
        )

    def where(self, *, steps: str | None = None, process: int | None = None) -> Answer:
        """What each thread is inside, or was when it died or as the last of `steps` ended.

        Like ones are grouped. The first row has the verdict on a hang.
        """
        from tapeline.api.where import in_trace

        # Without steps, no more than the end of each file is read.
        return in_trace(
            Run(self._events) if steps is None else self._run, self.path, steps, process
        )

    def watch(self, *, steps: str | None = None, process: int | None = None) -> Answer:
        """How the job stands now. Unlike the other methods, each call reads what is new.

        With `steps`, it is the view of those, among the steps that were there at loading.
        """
        from tapeline.analysis.watch import Watcher
        from tapeline.analysis.watch.loaded import status_of
        from tapeline.render.watch import answer

        if steps is not None:
            part = self._part(steps, process)
            return answer(status_of(part.run, is_whole_run=False), self.path, part.title)
        _native.flush()
        watcher = self._watchers.setdefault(process, Watcher(self._location, process))
        return answer(watcher.status(at_once=True), self.path, watcher.title)

    def ranks(
        self,
        *,
        ray: str | None = None,
        limit: int | None = None,
        steps: str | None = None,
        process: int | None = None,
    ) -> Answer:
        """Ranks side by side, and who is late. `ray` is the address of a cluster to read them on.

        `limit` is how many ranks are kept, or 0 for all. Without it, 16 are printed and `data` has
        all. With `process`, all ranks are still compared, and the rows are that one's.
        """
        from tapeline.api.ranks import ranks_answer

        only = None if process is None else rank_numbered(self._events.processes, process)
        return ranks_answer(self._location, self.path, ray or self._ray, limit, steps, only)

    def diff(
        self,
        after: "Trace | str | os.PathLike[str]",
        *,
        fail_over: float | None = None,
        limit: int | None = None,
        steps: str | None = None,
        process: int | None = None,
    ) -> Answer:
        """What changed from this run to a later one, and whether it is noise.

        `data["gate"]["failed"]` is true unless the step was shown to be at most `fail_over` percent
        slower. `data["gate"]["verdict"]` is passed, failed or unknown. `process` is a number in
        this run; if that is a rank, it is compared with the same rank. `limit` is how many rows
        each table keeps, or 0 for all. Without it, 5 are printed and `data` has all.
        """
        from tapeline.analysis.diff import compare
        from tapeline.render import diff as draw_diff

        printed = printed_rows(limit, 5)
        later = after if isinstance(after, Trace) else load(after, ray=self._ray)
        old = _part_of(self._run, steps, process, self.path)
        new = _part_of(later._run, steps, self._number_in(later, process), later.path)
        found = compare(old.run, new.run, (self.path, later.path), fail_over)
        return _noted(
            largest_changes(found, limit),
            lambda: draw_diff.diff(found, printed),
            whose.both(old.title, new.title),
        )

    def _number_in(self, other: "Trace", process: int | None) -> int | None:
        if process is None:
            return None
        mine = process_numbered(self._events.processes, process, self.path)
        return counterpart(mine, other._events.processes, other.path)

    def export(
        self,
        path: "str | os.PathLike[str]",
        *,
        force: bool = False,
        steps: str | None = None,
        time: str | None = None,
        table: str | None = None,
        process: int | None = None,
    ) -> Path:
        """Write a `.json`, `.json.gz`, `.pftrace`, `.folded` or `.parquet` file.

        `steps` ("10:20"), `time` ("1.5s:2s") or `process` limits it, and `table` chooses Parquet's
        table. Only `force` replaces a file.
        """
        from tapeline.writers.export import export, needs_only_its_steps

        is_local = needs_only_its_steps(self._events, Path(path), table)
        run = self._run_around(steps, process) if is_local else self._run
        selection = choose(run, steps, process, time, needs_events=table != "steps")
        export(run, self._location, Path(path), force, selection, table)
        return Path(path)

    def report(
        self,
        path: "str | os.PathLike[str] | None" = None,
        *,
        force: bool = False,
        steps: str | None = None,
        against: "Trace | str | os.PathLike[str] | None" = None,
        process: int | None = None,
    ) -> Path:
        """Write one self-contained HTML page, by default named after the trace.

        `steps` ("10:20") are shown span by span however long the run is. With `process`, the
        figures are that one's. `against` is an earlier run, and adds what changed since. Only
        `force` replaces a file.
        """
        from tapeline.report import assembly

        target = assembly.target_of(self.path, path, force)
        before, earlier = (
            against
            if against is None or isinstance(against, Trace)
            else load(against, ray=self._ray),
            None,
        )
        if before:
            number = self._number_in(before, process)
            choose(before._run, None, number, name=before.path)
            earlier = assembly.Subject(before._run, before.path, number)
        subject = assembly.Subject(self._run, self.path, process)
        assembly.write(subject, target, force, steps, earlier)
        return target

    def __repr__(self) -> str:
        return f"<tapeline.Trace of {printable(self.path)}>"

    def _repr_html_(self) -> str:
        from tapeline.report import assembly

        return assembly.inline(assembly.Subject(self._run, self.path))


def load(path: "str | os.PathLike[str]", *, ray: str | None = None) -> Trace:
    """Open a tape, a Chrome JSON file, or a folder of either.

    It may be of a program that died, or that still runs. `ray` is the address of a cluster on
    which to read its processes.
    """
    _native.flush()  # it may be this very process's recording, on its way to a server
    return Trace(open_trace(Path(path), each=partial(each_file, ray)), os.fspath(path), ray)
