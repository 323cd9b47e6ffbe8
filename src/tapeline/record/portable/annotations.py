"""Spans, marks and counters."""

import contextlib
import contextvars
import functools
import inspect
import itertools
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

from tapeline.record.hidden_thread import is_on_hidden_thread
from tapeline.record.portable.chunks import now
from tapeline.record.portable.tape import CodeSettings, PortableTape
from tapeline.schema.health import HealthCode
from tapeline.schema.layout import FETCH_SPAN, UNKNOWN_COVER, ChunkKind, LabelKind, Loss, NoteKind

_SPAN = struct.Struct("<qqqQIII")
_OPEN_SPAN = struct.Struct("<qqq16xII80x")
_FREE_SLOT = bytes(_OPEN_SPAN.size)
_POINT = struct.Struct("<qdII")
_LONGEST_TEXT = 64 << 10
_OVERLAPS = 1 << 56


@dataclass(eq=False)
class _Entry:
    tape: PortableTape
    lane: int
    start: int
    parent: "_Entry | None"
    label: Callable[[], int]  # asked for again at the end, as a ring may have dropped it by then
    stack: int
    previous: "_Entry | None"  # the last that its task had open, which need not be its parent
    generator: int | None  # the id of the frame that it is suspended with
    slots: "_Slots"
    slot: int
    covered: int = 0  # by children; where they overlap, once
    open_children: int = 0
    covered_since: int = 0
    overlaps: bool = False
    forwarded: Any = None

    @property
    def parent_start(self) -> int:
        return self.parent.start if self.parent else 0


class _Slots:
    """A lane's places for open spans. Any thread may give one back."""

    def __init__(self) -> None:
        self.free: list[int] = []
        self._unused = itertools.count()

    def take(self) -> int:
        try:
            return self.free.pop()
        except IndexError:
            return next(self._unused)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.tape: PortableTape | None = None
        self.lane = self.latest = 0
        self.slots = _Slots()
        self.pushed: list[Span] = []


class _State:
    encode_args: Callable[..., Any]
    decorate: Callable[..., Any]
    on_unmatched_pop: Callable[..., Any]
    on_bad_counter: Callable[..., Any]

    def __init__(self) -> None:
        self.tape: PortableTape | None = None
        self.is_paused = self.has_stacks = self.has_only_times = False
        self.forward_to: Callable[[int], Any] | None = None
        self.code_settings: CodeSettings = {}, False


state = _State()
_thread = _Thread()
_lanes = itertools.count(1)
_open: set[_Entry] = set()
# Each asyncio task has its own value, so tasks do not become each other's children.
_innermost: contextvars.ContextVar[_Entry | None] = contextvars.ContextVar("span", default=None)


class Span:
    """A named range. It can be entered again, and by several threads."""

    def __init__(self, kind: LabelKind, name: str, /, **args: object) -> None:
        if not isinstance(name, str):
            raise TypeError(
                'span() takes a name, as a string, and then keywords: span("load", n=3)'
            )
        self._kind, self._name, self._args = kind, name, args
        self._entries: list[tuple[int, _Entry | None]] = []

    def __enter__(self) -> Self:
        self._entries.append((threading.get_ident(), _begin(self._kind, self._name, self._args)))
        return self

    def __exit__(self, *exception: object) -> None:
        mine = [pair for pair in self._entries if pair[0] == threading.get_ident()]
        for pair in (mine or self._entries)[-1:]:
            self._entries.remove(pair)
            if pair[1]:
                _end(pair[1])

    def __call__(self, function: Any, /) -> Any:
        return state.decorate(function, self._name, self._args)


def span(name: str, **args: object) -> Span:
    """Time a `with` block, or each call of a decorated function."""
    return Span(LabelKind.USER, name, **args)


compile_span = functools.partial(Span, LabelKind.COMPILE)
operator_span = functools.partial(Span, LabelKind.OPERATOR)
internal_span = functools.partial(Span, LabelKind.OTHER)
lasting_span = internal_span
nvtx_span = span


def push(name: str, **args: object) -> None:
    """Open a span that the matching pop() on this thread closes."""
    _thread.pushed.append(span(name, **args).__enter__())


def pop() -> None:
    """Close the span that the latest push() opened."""
    if pushed := _thread.pushed:
        pushed.pop(_latest_of_this_task(pushed)).__exit__()
    elif is_recording():
        state.on_unmatched_pop()


def _latest_of_this_task(pushed: list[Span]) -> int:
    """An index. Failing that, the thread's latest."""
    for entry in _opened_by_this_task():
        for index in reversed(range(len(pushed))):
            if pushed[index]._entries[-1][1] is entry:
                return index
    return -1


def mark(name: str, **args: object) -> None:
    """Record a moment."""
    _point(LabelKind.MARK, name, args, 0)


nvtx_mark = mark


def counter(name: str, value: Any) -> None:
    """Record a number."""
    if not is_recording():
        return
    try:
        number = float(value.item() if hasattr(value, "item") else value)
    except Exception:
        return state.on_bad_counter(name)
    _point(LabelKind.COUNTER, name, {}, number)


def step(items: float, /) -> None:
    _point(LabelKind.STEP, "step", {}, items)


def batch(name: str, shapes: str, dtypes: str, items: float, /) -> None:
    if not state.has_only_times:
        _point(LabelKind.BATCH, name, {}, items, shapes, dtypes)


def record_in_full(in_full: bool, /) -> None:
    state.has_only_times = not in_full


def count_steps(name: str, finished: float, /) -> None:
    _point(LabelKind.STEP_COUNT, name, {}, finished)


def is_recording() -> bool:
    """Whether this process is being recorded."""
    tape = state.tape
    return (
        tape is not None and not state.is_paused and not tape.writer.has_ended and _keeps_up(tape)
    )


def _keeps_up(tape: PortableTape) -> bool:
    """Pause while too much waits to be written, so that readers know of the gap."""
    if tape.is_stalled:
        if tape.writer.has_caught_up:
            tape.note(NoteKind.RESUME, (now(),))
            tape.is_stalled = False
    elif tape.writer.is_behind and not tape.is_stalled:  # another thread may have come between
        tape.is_stalled = True
        tape.writer.tell(lambda file: file.count(Loss.STALL))
        begin_gap(tape)
    return not tape.is_stalled


def on_collection(phase: str, info: dict[str, int]) -> None:
    if phase == "start":
        name = f"gc generation {info['generation']}"
        _thread.pushed.append(Span(LabelKind.GARBAGE_COLLECTION, name).__enter__())
    elif _thread.pushed and _thread.pushed[-1]._kind == LabelKind.GARBAGE_COLLECTION:
        _thread.pushed.pop().__exit__()


def _tape_with_lane() -> PortableTape | None:
    tape = state.tape if is_recording() else None
    if tape and _thread.tape is not tape:
        _thread.tape, _thread.lane, tid = tape, next(_lanes), threading.get_native_id()
        # A collection can happen on the keeper, which `threading` must not learn of.
        name = "tapeline" if is_on_hidden_thread() else threading.current_thread().name
        tape.note(NoteKind.THREAD, (tid, now(), _thread.lane), name)
        _thread.slots = _Slots()
        tape.set_slot(_thread.lane, 0, _FREE_SLOT)
    return tape


def _label(
    tape: PortableTape,
    kind: LabelKind,
    name: str,
    args: dict[str, object],
    shapes: str = "",
    dtypes: str = "",
) -> Callable[[], int]:
    text = state.encode_args(args) if args else ""
    if max(len(name), len(text)) > _LONGEST_TEXT:
        tape.note(
            NoteKind.HEALTH,
            (1,),
            HealthCode.TEXT_CUT,
            "Long names were cut, and long arguments left out.",
        )
        name, text = name[:_LONGEST_TEXT], text if len(text) <= _LONGEST_TEXT else ""
    return functools.partial(tape.define, NoteKind.LABEL, (kind,), name, shapes, dtypes, text)


def _stack(tape: PortableTape) -> int:
    return tape.define_stack(sys._getframe(), state.code_settings) if state.has_stacks else 0


def _opened_by_this_task() -> Iterator[_Entry]:
    """Those that are still open on this thread, latest first."""
    entry = _innermost.get()
    while entry:
        if entry in _open and entry.lane == _thread.lane:
            yield entry
        entry = entry.previous


def _running_generators() -> list[int]:
    """The ids of their frames, innermost first. A context manager's spans enclose its block."""
    found = []
    frame = sys._getframe()
    while frame.f_back and not frame.f_code.co_flags & inspect.CO_COROUTINE:
        is_generator = frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR)
        if is_generator and frame.f_back.f_code.co_filename != contextlib.__file__:
            found.append(id(frame))
        frame = frame.f_back
    return found


def _parent_within(generators: list[int]) -> _Entry | None:
    """A generator's span holds what the generator does, and not what its consumer does."""
    found = (
        one
        for owner in (*generators, None)
        for one in _opened_by_this_task()
        if one.generator == owner
    )
    parent = next(found, None)
    for passed in itertools.takewhile(lambda one: one is not parent, _opened_by_this_task()):
        passed.overlaps = True
    return parent


def _begin(kind: LabelKind, name: str, args: dict[str, object]) -> _Entry | None:
    is_skipped = state.has_only_times and kind != LabelKind.COMPILE and name != FETCH_SPAN
    if is_skipped or not (tape := _tape_with_lane()):
        return None
    generators, previous = _running_generators(), next(_opened_by_this_task(), None)
    parent, owner = _parent_within(generators), next(iter(generators), None)
    label, stack = _label(tape, kind, name, args), _stack(tape)
    _thread.latest = max(now(), _thread.latest + 1)
    place = _thread.slots, _thread.slots.take()
    entry = _Entry(
        tape, _thread.lane, _thread.latest, parent, label, stack, previous, owner, *place
    )
    if parent:
        parent.covered_since = parent.covered_since if parent.open_children else entry.start
        parent.open_children += 1
    _open.add(entry)
    _innermost.set(entry)
    for one in _open.copy() if tape.renews_slots(len(_open)) else (entry,):
        _show_open(one, UNKNOWN_COVER)
        if one not in _open:  # another thread has ended it meanwhile
            one.tape.set_slot(one.lane, one.slot, _FREE_SLOT)
    if state.forward_to and kind != LabelKind.GARBAGE_COLLECTION:
        with contextlib.suppress(Exception):
            entry.forwarded = state.forward_to(label()).__enter__()
    return entry


def _end(entry: _Entry) -> None:
    if entry.forwarded:
        with contextlib.suppress(Exception):
            entry.forwarded.__exit__(None, None, None)
    if not _take_open(entry):
        return
    end = max(now(), entry.start)
    duration = end - entry.start
    if entry.open_children:
        entry.covered += end - entry.covered_since
    if parent := entry.parent:
        parent.open_children -= 1
        parent.covered += 0 if parent.open_children else end - parent.covered_since
    is_nested = _innermost.get() is entry and entry.covered <= duration and not entry.overlaps
    if _innermost.get() is entry:
        _innermost.set(entry.previous)
    covered = min(entry.covered, duration) | (0 if is_nested else _OVERLAPS)
    record = (entry.start, entry.parent_start, duration, covered, entry.label(), entry.stack, 0)
    entry.tape.append(ChunkKind.SPANS, entry.lane, _SPAN.pack(*record))
    entry.tape.set_slot(entry.lane, entry.slot, _FREE_SLOT)
    entry.slots.free.append(entry.slot)


def _show_open(one: _Entry, covered: int) -> None:
    slot = _OPEN_SPAN.pack(one.start, one.parent_start, covered, one.label(), one.stack)
    one.tape.set_slot(one.lane, one.slot, slot)


def _point(
    kind: LabelKind,
    name: str,
    args: dict[str, object],
    value: float,
    shapes: str = "",
    dtypes: str = "",
) -> None:
    if tape := _tape_with_lane():
        label = _label(tape, kind, name, args, shapes, dtypes)
        record = _POINT.pack(now(), value, label(), _stack(tape))
        tape.append(ChunkKind.POINTS, _thread.lane, record)


def _take_open(entry: _Entry) -> bool:
    """True only once, though one thread ends it while another pauses."""
    try:
        _open.remove(entry)
    except KeyError:
        return False
    return True


def begin_gap(tape: PortableTape) -> None:
    leave_open_spans()
    tape.note(NoteKind.PAUSE, (now(),))


def leave_open_spans() -> None:
    for one in filter(_take_open, _open.copy()):
        _show_open(one, UNKNOWN_COVER if one.open_children else one.covered)
