"""Marks, from instant events, and counters."""

import contextlib
from decimal import Decimal
from typing import Any

import numpy as np

from tapeline.events import Events, Label, Points
from tapeline.events.kinds import Kind
from tapeline.readers.chrome.labels import UNNAMED, args_of, json_of
from tapeline.readers.chrome.records import Records, Rows
from tapeline.readers.chrome.tracks import Tracks
from tapeline.schema.health import HealthCode

_INSTANTS = ("i", "I", "n", "R")


def points_of(events: Events, records: Records, tracks: Tracks) -> Points:
    is_point = records.by_template(lambda t: t.ph == "C" or t.ph in _INSTANTS)
    is_point &= records.uses(records.memory) == 0
    rows = Rows.drained([part.take(is_point[part.template]) for part in records.rows])
    templates, template, uses = np.unique(rows.template, return_inverse=True, return_counts=True)
    # A counter event holds a point for each of its arguments.
    found: list[tuple[int, int, float]] = []
    firsts = [0]
    for index, count in zip(templates.tolist(), uses.tolist(), strict=True):
        one = records.templates[index]
        name, args, thread = (
            one.name or UNNAMED,
            args_of(one, records.losses),
            tracks.thread_of(one),
        )
        if one.ph != "C":
            found.append((thread, events.labels.add(Label(Kind.MARK, name, args=json_of(args))), 0))
        for series, value in (args or {"": None}).items() if one.ph == "C" else ():
            if (number := _number(value)) is None:
                records.losses.add(HealthCode.BAD_COUNTER, count)
                continue
            is_only = len(args) == 1 and series in ("value", name)
            label = Label(Kind.COUNTER, name if is_only else f"{name} {series}")
            found.append((thread, events.labels.add(label), number))
        firsts.append(len(found))
    counts = np.diff(firsts)[template]
    starts = np.array(firsts)[template] - (np.cumsum(counts) - counts)
    table = np.array(found, np.float64).reshape(-1, 3)
    threads, labels, values = table[np.repeat(starts, counts) + np.arange(counts.sum())].T
    time_ns = np.repeat(rows.time_ns, counts)
    return Points.of(len(time_ns), thread=threads, time_ns=time_ns, label=labels, value=values)


def _number(value: Any) -> float | None:
    if isinstance(value, int | float | str | Decimal):
        with contextlib.suppress(ValueError, OverflowError):
            return float(value)
    return None
