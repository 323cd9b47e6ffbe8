"""Ranked tables."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tapeline.analysis.time.lines import CodeTime
from tapeline.analysis.time.modules import ModuleTime, ranked_ns
from tapeline.analysis.time.operators import OperatorTime, ShapeTime
from tapeline.analysis.time.threads import ThreadTime
from tapeline.events.kinds import Kind
from tapeline.events.traits import distinct_name
from tapeline.render.text import Column, Table, file_names
from tapeline.units import duration, flops, share, size

_FLOPS: Column[Any] = Column("work", lambda row: flops(row.flops), spare=2)
_RATE: Column[Any] = Column("rate", lambda row: flops(row.flops_per_s, "/s"), spare=3)
_ALLOCATED: Column[Any] = Column("allocated", lambda row: size(row.alloc_bytes), spare=2)
FORWARD: Column[Any] = Column("forward", lambda row: duration(row.forward_ns or None))
BACKWARD: Column[Any] = Column("backward", lambda row: duration(row.backward_ns or None))
PYTHON: Column[Any] = Column("python", lambda row: duration(row.python_ns), spare=1)
_COMPILING: Column[Any] = Column("compiling", lambda row: duration(row.compile_ns), spare=1)
HOST: Column[Any] = Column("host", lambda row: duration(row.self_ns or None))
DEVICE_PASSES: list[Column[Any]] = [
    Column("forward", lambda row: duration(row.device_forward_ns)),
    Column("backward", lambda row: duration(row.device_backward_ns)),
]
_DEVICE_TOTAL: Column[Any] = Column("total", lambda row: duration(row.device_total_ns), spare=3)


def operator_name(row: OperatorTime) -> str:
    return distinct_name(row.name)


def on_device(rows: Sequence[Any]) -> bool:
    """Whether device time leads. Host time is then that of queueing work, and of waiting."""
    return any(row.device_ns for row in rows)


def _leading(rows: Sequence[Any]) -> list[Column[Any]]:
    """The time that ranks the rows, and its share."""
    title, key = ("device", "device_ns") if on_device(rows) else ("self", "self_ns")
    total = sum(getattr(row, key) or 0 for row in rows)
    return [
        Column(title, lambda row: duration(getattr(row, key) or None)),
        Column("%", lambda row: share(getattr(row, key), total) if getattr(row, key) else ""),
    ]


def operators(rows: Sequence[OperatorTime], shown: slice) -> Table[OperatorTime]:
    device = on_device(rows)
    total: Column[OperatorTime] = Column("total", lambda row: duration(row.total_ns), spare=1)
    return Table(
        rows[shown],
        [
            Column("name", operator_name, is_text=True),
            *_leading(rows),
            *([_DEVICE_TOTAL, HOST] if device else []),
            Column(
                "kind",
                lambda row: row.kind * (row.kind != Kind.OPERATOR),
                True,
                spare=1 + 4 * device,
            ),
            *([] if device else [total]),
            Column("calls", lambda row: f"{row.calls:,}"),
            _per_step(device, 4),
            Column("rate", lambda row: flops(row.flops_per_s, "/s"), spare=2),
            Column("allocated", lambda row: size(row.alloc_bytes), spare=3),
        ],
    )


def _per_step(device: bool, spare: int, on_host: str = "self_per_step_ns") -> Column[Any]:
    key = "device_per_step_ns" if device else on_host
    return Column("per step", lambda row: duration(getattr(row, key)), spare=spare)


def shapes(rows: Sequence[ShapeTime], shown: slice) -> Table[ShapeTime]:
    return Table(
        rows[shown],
        [
            Column("name", operator_name, is_text=True, yields=True),
            *_leading(rows),
            *([replace(HOST, spare=4)] if on_device(rows) else []),
            Column("calls", lambda row: f"{row.calls:,}"),
            _RATE,
            Column("inputs", lambda row: _inputs(row.shapes or []), is_text=True, keeps_start=True),
        ],
    )


def _inputs(shapes: list[Any]) -> str:
    return ", ".join(
        f"({_inputs(shape)})"
        if all(isinstance(one, list) for one in shape)
        else "x".join(map(str, shape))
        for shape in shapes
        if shape
    )


def threads(rows: Sequence[ThreadTime], shown: slice) -> Table[ThreadTime]:
    return Table(
        rows[shown],
        [
            Column("process", lambda row: f"{row.process} {row.process_name or ''}", is_text=True),
            Column("rank", lambda row: "" if row.rank is None else str(row.rank)),
            Column("thread", _thread_name, is_text=True),
            Column("tid", lambda row: str(row.tid or "") * (not row.device), spare=4),
            Column("device", lambda row: duration(row.device_ns)),
            Column("in spans", _unless_stream, spare=3),
            Column("operators", lambda row: duration(row.operator_ns or None)),
            Column("python", lambda row: duration(row.python_ns or None)),
            Column("waiting", lambda row: duration(row.wait_ns or None)),
            Column("for", _waits, is_text=True, spare=1, keeps_start=True),
            Column("no core", _notably_starved, spare=2),
            Column("spans", lambda row: f"{row.spans:,}", spare=5),
        ],
    )


def _thread_name(row: ThreadTime) -> str:
    name = row.thread or f"{'stream' if row.device else 'thread'} {row.tid}"
    return name if not row.device or row.device in name else f"{row.device} {name}"


def _waits(row: ThreadTime) -> str:
    whole = row.wait_ns or 0
    named = [(reason, ns) for reason, ns in row.waits_ns.items() if 10 * ns >= whole][:2]
    return ", ".join(
        reason if 20 * ns > 19 * whole else f"{reason} {share(ns, whole)}" for reason, ns in named
    )


def _notably_starved(row: ThreadTime) -> str:
    at_work_ns = row.operator_ns + (row.python_ns or 0)
    return duration(row.starved_ns) if 20 * (row.starved_ns or 0) > at_work_ns > 0 else ""


def _unless_stream(row: ThreadTime) -> str:
    return "" if row.device and row.device_ns else duration(row.busy_ns or None)


def modules(rows: Sequence[ModuleTime], shown: slice) -> Table[ModuleTime]:
    """The slowest ones, still as a tree: a parent is never quicker than its child."""
    device, ns = on_device(rows), ranked_ns(rows)
    whole = sum(ns(row) for row in rows if not row.depth)
    slowest = set(sorted(rows, key=lambda row: (-ns(row), -row.total_ns, row.depth))[shown])
    host: Column[ModuleTime] = Column("host", lambda row: duration(row.total_ns), spare=1)
    return Table(
        [row for row in rows if row in slowest],
        [
            Column(
                "module", lambda row: "  " * row.depth + (row.module or row.model), is_text=True
            ),
            Column("device" if device else "total", lambda row: duration(ns(row))),
            Column("%", lambda row: share(ns(row), whole)),
            *([*DEVICE_PASSES, host] if device else [FORWARD, BACKWARD, PYTHON, _COMPILING]),
            _per_step(device, 4, "total_per_step_ns"),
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
    key = "device_total_ns" if on_device(rows) else "total_ns"
    columns.insert(2, Column("total", lambda row: duration(getattr(row, key))))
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
    device = on_device(rows)
    on_host: list[Column[CodeTime]] = [
        FORWARD,
        BACKWARD,
        PYTHON,
        Column("waiting", lambda row: duration(row.wait_ns), spare=1),
        _COMPILING,
    ]
    return [
        *_leading(rows),
        *([*DEVICE_PASSES, HOST] if device else on_host),
        _per_step(device, 6),
        Column("work", lambda row: flops(row.flops), spare=4),
        Column("allocated", lambda row: size(row.alloc_bytes), spare=3),
    ]
