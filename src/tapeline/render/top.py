"""Ranked tables."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rich.console import Group

from tapeline.analysis.summary import Model
from tapeline.analysis.time.classes import ClassTime
from tapeline.analysis.time.in_library import InLibrary
from tapeline.analysis.time.lines import CodeTime
from tapeline.analysis.time.modules import ModuleTime, ranked_ns
from tapeline.analysis.time.operators import OperatorTime, ShapeTime
from tapeline.analysis.time.packages import PackageTime
from tapeline.analysis.time.threads import ThreadTime
from tapeline.events.kinds import Kind
from tapeline.events.traits import distinct_name
from tapeline.render.limits import slowest_modules
from tapeline.render.text import Column, Paragraph, Table, file_names
from tapeline.units import duration, flops, place, share, size

_MODELS = 12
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
            Column("for", _waits, is_text=True, spare=on_device(rows)),
            Column("no core", _notably_starved, spare=2),
            Column("spans", lambda row: f"{row.spans:,}", spare=5),
        ],
    )


def _thread_name(row: ThreadTime) -> str:
    name = row.thread or f"{'stream' if row.device else 'thread'} {row.tid}"
    return name if not row.device or row.device in name else f"{row.device} {name}"


def _waits(row: ThreadTime) -> str:
    """The main reason."""
    reason, ns = next(iter(row.waits_ns.items()), ("", 0))
    whole = row.wait_ns or 0
    return f"{reason} {share(ns, whole)}" if 0 < 20 * ns < 19 * whole else reason


def _notably_starved(row: ThreadTime) -> str:
    at_work_ns = row.operator_ns + (row.python_ns or 0)
    return duration(row.starved_ns) if 20 * (row.starved_ns or 0) > at_work_ns > 0 else ""


def _unless_stream(row: ThreadTime) -> str:
    return "" if row.device and row.device_ns else duration(row.busy_ns or None)


def modules(rows: Sequence[ModuleTime], shown: slice) -> Group:
    """Under the table, since a name with its line would be cut to fit."""
    models = sorted((row for row in rows if row.made_file or row.called_file), key=_model_order)
    named = [f"{row.model} {whence(row)}" for row in models[:_MODELS]]
    more = f"; and {len(models) - _MODELS:,} more" * (len(models) > _MODELS)
    return Group(
        _modules(rows, shown), *[Paragraph("; ".join(named) + more + ".", 0)] * bool(named)
    )


def _model_order(row: ModuleTime) -> tuple[str, int, str]:
    return row.class_name or "", len(row.model), row.model


def _modules(rows: Sequence[ModuleTime], shown: slice) -> Table[ModuleTime]:
    device, ns = on_device(rows), ranked_ns(rows)
    whole = sum(ns(row) for row in rows if not row.depth)
    host: Column[ModuleTime] = Column("host", lambda row: duration(row.total_ns), spare=1)
    return Table(
        slowest_modules(rows, shown.stop),
        [
            Column("module", _module_name, is_text=True),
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


def whence(row: ModuleTime | Model) -> str:
    """How a sentence goes on about a model that shares its class with another. Else empty."""
    if row.made_file:
        return f"was made at {place(row.made_file, row.made_line)}"
    return f"is called at {place(row.called_file, row.called_line)}" * bool(row.called_file)


def _module_name(row: ModuleTime) -> str:
    return "  " * row.depth + (row.module or row.model)


def classes(rows: Sequence[ClassTime], shown: slice) -> Table[ClassTime]:
    device = on_device(rows)
    total, own = ("device_ns", "device_self_ns") if device else ("total_ns", "self_ns")
    whole = sum(getattr(row, own) or 0 for row in rows)
    host: Column[ClassTime] = Column("host", lambda row: duration(row.total_ns), spare=1)
    passes = [*DEVICE_PASSES, host] if device else [FORWARD, BACKWARD, replace(PYTHON, spare=4)]
    return Table(
        rows[shown],
        [
            Column("class", lambda row: row.name, is_text=True),
            Column("layers", lambda row: f"{row.count:,}"),
            Column("device" if device else "total", lambda row: duration(getattr(row, total))),
            Column("%", lambda row: share(getattr(row, total) or 0, whole)),
            Column("self", lambda row: duration(getattr(row, own) or None)),
            *passes,
            _per_step(device, 2, "total_per_step_ns"),
            _RATE,
            Column("where", layer_paths, is_text=True, spare=5, style="dim"),
        ],
    )


def layer_paths(row: ClassTime) -> str:
    return row.modules[0] + f" and {len(row.modules) - 1} more" * (len(row.modules) > 1)


def packages(rows: Sequence[PackageTime], shown: slice) -> Table[PackageTime]:
    whole = sum(row.total_ns for row in rows)
    return Table(
        rows[shown],
        [
            Column("package", lambda row: row.name, is_text=True),
            Column("total", lambda row: duration(row.total_ns or None)),
            Column("%", lambda row: share(row.total_ns, whole) * bool(row.total_ns)),
            PYTHON,
            Column("native", lambda row: duration(row.native_ns), spare=1),
            Column("waiting", lambda row: duration(row.wait_ns), spare=1),
            Column("in import", lambda row: duration(row.import_ns), spare=2),
            _per_step(False, 3, "total_per_step_ns"),
            Column("with calls", lambda row: duration(row.with_calls_ns), spare=4),
            Column("device", lambda row: duration(row.device_ns)),
        ],
    )


def opened(found: InLibrary) -> Paragraph:
    """Why a ranking has the lines of libraries, although they were not asked for."""
    under = f" under {place(found.file, found.line)}" * bool(found.file)
    return Paragraph(f"Most time is in {found.package}{under}; --no-library folds it.", 0)


def lines(rows: Sequence[CodeTime], shown: slice) -> Table[CodeTime]:
    names = file_names(row.file for row in rows[shown])
    first: Column[CodeTime] = Column(
        "line", lambda row: f"{names[row.file]}:{row.line}", is_text=True
    )
    columns, source = _code_columns(rows), source_column(spare=5)
    if any(row.package for row in rows[shown]):
        columns, source = _with_package(columns), source_column(spare=1)
    return Table(rows[shown], [first, *columns, source])


def functions(rows: Sequence[CodeTime], shown: slice) -> Table[CodeTime]:
    names = file_names(row.file for row in rows[shown])
    has_packages = any(row.package for row in rows[shown])

    def name(row: CodeTime) -> str:
        return row.function + f" {names[row.file]}" * (row.function == "<module>" and has_packages)

    columns = _with_package(_code_columns(rows)) if has_packages else _code_columns(rows)
    key = "device_total_ns" if on_device(rows) else "total_ns"
    columns.insert(2, Column("total", lambda row: duration(getattr(row, key))))
    file: Column[CodeTime] = Column("file", lambda row: names[row.file], True, 2 + 2 * has_packages)
    return Table(rows[shown], [Column("function", name, is_text=True), *columns, file])


def _with_package(columns: list[Column[CodeTime]]) -> list[Column[CodeTime]]:
    """On a narrow screen, whose code it is matters more than how its time divides."""
    parts = [replace(one, spare=one.spare + 2) for one in columns[2:]]
    return [*columns[:2], *parts, Column("package", lambda row: row.package or "", True, 1)]


def source_column(spare: int = 0) -> Column[Any]:
    return Column(
        "source",
        lambda row: (row.source or "").strip() or _in_function(row),
        True,
        spare,
        "dim",
        keeps_start=True,
        yields=True,
    )


def _in_function(row: Any) -> str:
    """A tape has the source of few libraries."""
    return f"in {row.function}" if isinstance(row, CodeTime) and row.function else ""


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
