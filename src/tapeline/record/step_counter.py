"""Counts the program's steps as they happen, also while nothing is recorded.

It goes by `tapeline.step()`, else by optimizer steps, else by backward passes, else by model calls,
as `schema.steps` says.
"""

import collections
import sys
import threading
import time
from collections.abc import Callable
from types import ModuleType

from tapeline import _native
from tapeline.record import backward_passes, compiling, imports, model_calls, notes, optimizer_steps
from tapeline.record.config import ALL_STEPS, Config, step_range
from tapeline.record.optimizers import Seats, has_optimizer
from tapeline.record.patches import Patches
from tapeline.schema.steps import (
    CALL_END_NAME,
    DETAIL_NAMES,
    MOST_REMEMBERED,
    Loops,
    Rounds,
    Sign,
    leading_model,
)

_NO_SIGN_COUNTS = max(Sign) + 1
_UNKNOWN = object()


class StepCounter:
    """Tells the session of each step that ends."""

    def __init__(self, on_count: Callable[[Sign, float], int], config: Config) -> None:
        """`on_count` gets the number of finished steps, and returns the next that it must hear of.

        Only a choice of steps needs model calls and backward passes. Else a reader finds those.
        """
        self._on_count, self._skips_steps = on_count, (config.every or 1) > 1
        self._chosen = step_range(config) or (ALL_STEPS if self._skips_steps else None)
        self._is_installed = False
        self._models = model_calls.Watcher(self._begin_model_call)
        self._patches = Patches()
        self._start()

    def continue_in_child(self) -> None:
        _native.end_coasting()
        self._start()

    def _start(self) -> None:
        self.finished = 0
        self._lock = threading.RLock()  # so that counts from several threads come in order
        self._by = 0
        self._calls: collections.Counter[int] = collections.Counter()
        self._busy_ns: collections.Counter[int] = collections.Counter()
        self._leader = 0
        self._seats, self._loops = Seats(), Loops()
        self._rounds: dict[int, Rounds] = collections.defaultdict(Rounds)

    def install(self) -> None:
        self._is_installed = True
        imports.when_imported("torch", self._attach)

    def remove(self) -> None:
        self._is_installed = False
        self._catch_up()
        imports.cancel("torch", self._attach)
        model_calls.unwatch(self._models)
        optimizer_steps.unwatch(self._end_optimizer_step)
        self._patches.undo()

    def note_declared(self) -> None:
        self._safely(self._note_declared)

    def _note_declared(self) -> None:
        if self._is_installed and self._go_by(Sign.DECLARED):
            self._reach(Sign.DECLARED, self.finished + 1, None)

    def _go_by(self, sign: Sign) -> bool:
        if sign > self._by:
            # A loader's worker has no steps, though its transforms may be modules.
            self._by, self.finished = _NO_SIGN_COUNTS if notes.fact("worker") else sign, 0
            # What was compiled with the wrapper in place would be compiled again without it.
            if self._by > Sign.MODEL_CALLS and not compiling.has_compiled():
                model_calls.unwatch(self._models)
                if self._by > Sign.BACKWARD_PASSES and self._patches.are_outermost:
                    self._patches.undo()
        return sign == self._by

    def _reach(self, sign: Sign, count: float, stepper: object = _UNKNOWN) -> None:
        """`stepper` is the optimizer that ended the step, or None for `tapeline.step()`."""
        self.finished = int(count)
        until = self._on_count(sign, count)
        if until > count + 1 and count == self.finished and stepper is not _UNKNOWN:
            names = sign.count_name(), DETAIL_NAMES[False]
            _native.begin_coasting(stepper, *names, self.finished, until)

    def _catch_up(self) -> None:
        if counted := _native.end_coasting():
            self.finished += counted
            self._rounds[0].repeat(counted)

    def _attach(self, torch: ModuleType) -> None:
        optimizer_steps.watch(torch, self._end_optimizer_step)
        if self._chosen and self._by <= Sign.MODEL_CALLS:
            model_calls.watch(torch, self._models)
            backward_passes.watch(torch, self._patches, self._end_backward_pass)

    def _safely(self, note: Callable[..., None], *args: object) -> None:
        # Not `contained`: a generator is a good part of what a step costs that is only timed.
        try:
            with self._lock:
                self._catch_up()
                note(*args)
        except Exception as error:
            notes.report_fault("count a step", error)

    def _begin_model_call(self, call: model_calls.Call) -> model_calls.Ending | None:
        if self._by > Sign.MODEL_CALLS:
            return None
        self._safely(self._note_model_call, module := call.module)
        start_ns = time.perf_counter_ns()
        return lambda: self._safely(self._note_busy, module, time.perf_counter_ns() - start_ns)

    def _end_backward_pass(self) -> None:
        if self._is_installed and self._by <= Sign.BACKWARD_PASSES:
            self._safely(self._note_backward_pass)

    def _end_optimizer_step(self, optimizer: object) -> None:
        self._safely(self._note_optimizer_step, optimizer)

    def _go_by_unless_optimizer(self, sign: Sign) -> bool:
        # A recording that this sign has begun too early can begin again at an optimizer's step. One
        # that it has ended too early cannot go back to step 0.
        if self._by < sign and 0 in (self._chosen or ()) and has_optimizer(sys.modules["torch"]):
            had_steps = self.finished > 0
            self._go_by(Sign.OPTIMIZER_STEPS)
            if had_steps and self._skips_steps:
                self._reach(Sign.OPTIMIZER_STEPS, 0)  # in time to see the optimizer make its state
        return self._go_by(sign)

    def _note_backward_pass(self) -> None:
        if self._go_by_unless_optimizer(Sign.BACKWARD_PASSES):
            self._reach(Sign.BACKWARD_PASSES, self.finished + 1)

    def _note_optimizer_step(self, optimizer: object) -> None:
        if not self._go_by(Sign.OPTIMIZER_STEPS):
            return
        thread = threading.get_native_id()
        seat = self._seats.of(optimizer, thread)
        loop = min(self._loops.of(thread, seat), MOST_REMEMBERED)
        count = self._rounds[loop].count_after(seat)
        if loop:  # the session goes by the first loop, and the others only need their numbers
            _native.count_steps(Sign.OPTIMIZER_STEPS.count_name(loop), count)
        else:
            self._reach(Sign.OPTIMIZER_STEPS, count, optimizer)

    def _note_busy(self, module: object, ns: int) -> None:
        self._busy_ns[id(module)] += ns
        if self._skips_steps and self._by == Sign.MODEL_CALLS:
            _native.count_steps(CALL_END_NAME, 0)  # nothing else may say where the last step ends

    def _note_model_call(self, module: object) -> None:
        if not self._go_by_unless_optimizer(Sign.MODEL_CALLS):
            return
        if len(self._calls) > MOST_REMEMBERED:
            self._calls = collections.Counter(dict(self._calls.most_common(10)))
            self._busy_ns = collections.Counter({one: self._busy_ns[one] for one in self._calls})
        self._calls[id(module)] += 1
        leader, calls = leading_model(self._calls, self._busy_ns), self._calls[id(module)]
        # A new leader may have been called less often than the last.
        is_news = calls - 1 > self.finished or (leader != self._leader and calls <= self.finished)
        is_first, self._leader = not self._leader, leader
        # Models that are called as often as the leader are of its round, and may come before it.
        if is_first or (is_news and calls - self._calls[leader] in (0, 1)):
            self._reach(Sign.MODEL_CALLS, calls - 1)
