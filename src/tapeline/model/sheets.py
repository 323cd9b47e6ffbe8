"""A run's spans with all that is derived for each, a stretch of one process's time at a time.

A window has the device work that was launched in it. A sheet has the spans that begin in it, so
that each thread's come in order. Those that are still open come again in the next.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from tapeline.events import NONE, Column, Flags, Int32s, Int64s, Spans, Uint8s, nesting
from tapeline.events.nesting import EVER, at
from tapeline.model.links import Linker, Links
from tapeline.model.selected import Selected, Shown

Choice = Callable[[Shown], Column]


@dataclass
class Listed(Spans):
    """By id. In a sheet, each one's ancestors are there too."""

    id: Int64s
    parent_id: Int64s
    site: Int32s  # the stack that it is charged to
    step: Int32s
    phase: Uint8s
    bears_flops: Flags
    is_in_work: Flags  # at or inside an operator, a compilation or a collection
    is_chosen: Flags


class Sheet(NamedTuple):
    spans: Listed
    start_ns: int
    end_ns: int
    is_new: Column  # as each span is in one sheet
    ends_here: Column  # likewise. Only then is its self time final
    comes_again: Column
    links: Links  # that have been found since the last sheet; their ends may be in any


def sheets(
    selected: Selected,
    activity: str,
    choice: Choice | None = None,
    linker: Linker | None = None,
) -> Iterator[Sheet]:
    """Spans are chosen by the selection; or by `choice`, and then of every process."""
    for process in selected.run.processes if choice else selected.prepared():
        windows = selected.windows(process, activity)
        yield from _sheets_of(windows, choice or attrgetter("is_selected"), linker)
    if linker:
        nothing = np.zeros(0, bool)
        yield Sheet(Listed.of(), EVER, EVER, nothing, nothing, nothing, linker.remaining())


def _sheets_of(windows: Iterable[Shown], choice: Choice, linker: Linker | None) -> Iterator[Sheet]:
    held = _Held()
    for shown in windows:
        is_chosen, numbered = choice(shown), shown.window.numbered()
        links = linker.links_in(shown, is_chosen) if linker else Links.none()
        held.add(_listed(shown, is_chosen), shown.id, numbered.self_ns)
        is_later = shown.window.due_ns >= shown.window.end_ns
        until_ns = min(shown.window.end_ns, numbered.unread_ns)
        until_ns = int(shown.spans.start_ns[is_later].min(initial=until_ns))
        del shown, is_chosen, numbered, is_later  # before the next is read
        yield held.sheet(until_ns, links)
    if len(held.spans):
        yield held.sheet(EVER, Links.none())


def _listed(shown: Shown, is_chosen: Column) -> Listed:
    structure, spans = shown.structure, shown.spans
    return Listed.of(
        len(spans),
        **vars(spans),
        id=shown.id,
        parent_id=at(shown.id, spans.parent, NONE),
        site=structure.charged_stack,
        step=shown.step,
        phase=shown.window.phase,
        bears_flops=structure.bears_flops,
        is_in_work=structure.outermost != NONE,
        is_chosen=is_chosen,
    ).take(shown.is_new)


class _Held:
    """The spans of a process that a sheet is still to have."""

    def __init__(self) -> None:
        self.spans, self._start_ns = Listed.of(), -EVER
        self._is_new = self._is_open = np.zeros(0, bool)

    def add(self, new: Listed, ids: Column, self_ns: Column) -> None:
        """With the self times that some spans have by now."""
        rows = nesting.find_rows(ids, self.spans.id)
        self.spans.self_ns[rows != NONE] = self_ns[rows[rows != NONE]]
        order = np.argsort(np.append(self.spans.id, new.id), kind="stable")
        fresh = np.ones(len(new), bool)
        self._is_new = np.append(self._is_new, fresh)[order]
        self._is_open = np.append(self._is_open, fresh)[order]
        self.spans = Listed.drained([self.spans, new])
        for name, column in vars(self.spans).items():
            setattr(self.spans, name, column[order])

    def sheet(self, until_ns: int, links: Links) -> Sheet:
        spans, is_new, is_open = self.spans, self._is_new, self._is_open
        spans.parent = nesting.find_rows(spans.id, spans.parent_id)
        has_begun = ~is_new | (spans.start_ns < until_ns)
        stays_open = is_open & (spans.end_ns(slice(None)) >= until_ns) & (until_ns != EVER)
        stays = nesting.with_ancestors(stays_open | ~has_begun, spans.parent)
        self.spans = spans.take(stays)
        self._is_new, self._is_open = ~has_begun[stays], (stays_open | ~has_begun)[stays]
        start_ns, self._start_ns = self._start_ns, max(until_ns, self._start_ns)
        flags = (one[has_begun] for one in (is_new, is_open & ~stays_open, stays))
        is_new, ends_here, comes_again = flags
        spans = spans if has_begun.all() else spans.only(has_begun)
        return Sheet(spans, start_ns, self._start_ns, is_new, ends_here, comes_again, links)
