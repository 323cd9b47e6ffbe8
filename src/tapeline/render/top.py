"""Ranked tables."""

from collections.abc import Sequence
from typing import Any

from tapeline.analysis.lines import CodeTime
from tapeline.analysis.modules import ModuleTime
from tapeline.analysis.operators import OperatorTime, ShapeTime, ThreadTime
from tapeline.render.text import Column, Table, file_names
from tapeline.trace.structure import EVALUATE_NODE
from tapeline.units import duration, flops, share, size

_FLOPS: Column[Any] = Column("work", lambda row: flops(row.flops), spare=2)
_RATE: Column[Any] = Column("rate", lambda row: flops(row.flops_per_s, "/s"), spare=3)
_ALLOCATED: Column[Any] = Column("allocated", lambda row: size(row.alloc_bytes), spare=2)
FORWARD: Column[Any] = Column("forward", lambda row: duration(row.forward_ns or None))
BACKWARD: Column[Any] = Column("backward", lambda row: duration(row.backward_ns or None))
PYTHON: Column[Any] = Column("python", lambda row: duration(row.python_ns), spare=1)


def operator_name(row: OperatorTime) -> str:
    if row.name.startswith("enumerate(DataLoader)#"):
        return "enumerate(DataLoader)"
    return row.name.replace(f"{EVALUATE_NODE}: ", "evaluate ")


def operators(rows: Sequence[OperatorTime], shown: slice) -> Table[OperatorTime]:
    whole = sum(row.self_ns for row in rows)
    return Table(
        rows[shown],
        [
            Column("name", operator_name, is_text=True),
            Column("self", lambda row: duration(row.self_ns)),
            Column("%", lambda row: share(row.self_ns, whole)),
            Column("kind", lambda row: row.kind * (row.kind != "op"), is_text=True, spare=1),
            Column("total", lambda row: duration(row.total_ns), spare=1),
            Column("calls", lambda row: f"{row.calls:,}"),
            Column("per step", lambda row: duration(row.self_per_step_ns), spare=4),
            Column("rate", lambda row: flops(row.flops_per_s, "/s"), spare=2),
            Column("allocated", lambda row: size(row.alloc_bytes), spare=3),
        ],
    )


def shapes(rows: Sequence[ShapeTime], shown: slice) -> Table[ShapeTime]:
    whole = sum(row.self_ns for row in rows)
    return Table(
        rows[shown],
        [
            Column("name", operator_name, is_text=True, yields=True),
            Column("self", lambda row: duration(row.self_ns)),
            Column("%", lambda row: share(row.self_ns, whole)),
            Column("calls", lambda row: f"{row.calls:,}"),
            _RATE,
            Column("inputs", lambda row: _inputs(row.shapes or []), is_text=True, keeps_start=True),
        ],
    )


def _inputs(shapes: list[Any]) -> str:
    return ", ".join(
        f"({_inputs(shape)})" if isinstance(shape[0], list) else "x".join(map(str, shape))
        for shape in shapes
        if shape
    )


def threads(rows: Sequence[ThreadTime], shown: slice) -> Table[ThreadTime]:
    return Table(
        rows[shown],
        [
            Column("process", lambda row: f"{row.process} {row.process_name or ''}", is_text=True),
            Column("rank", lambda row: "" if row.rank is None else str(row.rank)),
            Column("thread", lambda row: row.thread or f"thread {row.tid}", is_text=True),
            Column("tid", lambda row: str(row.tid or ""), spare=2),
            Column("in spans", lambda row: duration(row.busy_ns or None)),
            Column("operators", lambda row: duration(row.operator_ns or None)),
            Column("python", lambda row: duration(row.python_ns or None)),
            Column("waiting", lambda row: duration(row.wait_ns or None), spare=1),
            Column("spans", lambda row: f"{row.spans:,}", spare=3),
        ],
    )


def modules(rows: Sequence[ModuleTime], shown: slice) -> Table[ModuleTime]:
    """The slowest ones, still as a tree: a parent is never quicker than its child."""
    whole = sum(row.total_ns for row in rows if not row.depth)
    slowest = set(sorted(rows, key=lambda row: (-row.total_ns, row.depth))[shown])
    return Table(
        [row for row in rows if row in slowest],
        [
            Column(
                "module", lambda row: "  " * row.depth + (row.module or row.model), is_text=True
            ),
            Column("total", lambda row: duration(row.total_ns)),
            Column("%", lambda row: share(row.total_ns, whole)),
            FORWARD,
            BACKWARD,
            PYTHON,
            Column("per step", lambda row: duration(row.total_per_step_ns), spare=4),
            _FLOPS,
            _RATE,
            _ALLOCATED,
            Column("class", lambda row: (row.class_name or "") * bool(row.depth), True, spare=5),
        ],
    )


def lines(rows: Sequence[CodeTime], shown: slice) -> Table[CodeTime]:
    names = file_names(row.file for row in rows[shown])
    first: Column[CodeTime] = Column(
        "line", lambda row: f"{names[row.file]}:{row.line}", is_text=True
    )
    return Table(rows[shown], [first, *_code_columns(rows), source_column(spare=5)])


def functions(rows: Sequence[CodeTime], shown: slice) -> Table[CodeTime]:
    names = file_names(row.file for row in rows[shown])
    first: Column[CodeTime] = Column("function", lambda row: row.function, is_text=True)
    columns = _code_columns(rows)
    columns.insert(2, Column("total", lambda row: duration(row.total_ns)))
    return Table(
        rows[shown], [first, *columns, Column("file", lambda row: names[row.file], True, 2)]
    )


def source_column(spare: int = 0) -> Column[Any]:
    return Column(
        "source",
        lambda row: (row.source or "").strip(),
        True,
        spare,
        "dim",
        keeps_start=True,
        yields=True,
    )


def _code_columns(rows: Sequence[CodeTime]) -> list[Column[CodeTime]]:
    whole = sum(row.self_ns for row in rows)
    return [
        Column("self", lambda row: duration(row.self_ns or None)),
        Column("%", lambda row: share(row.self_ns, whole) * bool(row.self_ns)),
        FORWARD,
        BACKWARD,
        PYTHON,
        Column("waiting", lambda row: duration(row.wait_ns), spare=1),
        Column("compiling", lambda row: duration(row.compile_ns), spare=1),
        Column("per step", lambda row: duration(row.self_per_step_ns), spare=6),
        Column("work", lambda row: flops(row.flops), spare=4),
        Column("allocated", lambda row: size(row.alloc_bytes), spare=3),
    ]
