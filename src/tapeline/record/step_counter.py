"""Counts the program's steps as they happen, also while nothing is recorded.

It goes by `tapeline.step()`, else by optimizer steps, else by model calls, as `schema.steps` says.
"""

import collections
import gc
import sys
import threading
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tapeline import _native
from tapeline.record import compiling, imports
from tapeline.record.patches import Patches
from tapeline.schema.steps import MOST_REMEMBERED, Loops, Rounds, leading_model

_NOT_YET, _BY_CALLS, _BY_OPTIMIZER, _DECLARED = range(4)


class StepCounter:
    """Tells the session of each step that ends."""

    def __init__(self, on_step: Callable[[int, bool], None], counts_model_calls: bool) -> None:
        """`on_step` gets the number of finished steps, and whether an optimizer is stepping."""
        self._on_step, self._counts_model_calls = on_step, counts_model_calls
        self._is_installed = False
        self._patches = Patches()
        self._optimizer_hook: Any = None
        self._thread = threading.local()
        self.start_over()

    def start_over(self) -> None:
        self.finished = 0
        self._by = _NOT_YET
        self._calls: collections.Counter[int] = collections.Counter()
        self._busy_ns: collections.Counter[int] = collections.Counter()
        self._leader = 0
        self._loops = Loops()
        self._rounds: dict[int, Rounds] = {}

    def install(self) -> None:
        self._is_installed = True
        imports.when_imported("torch", self._attach)

    def remove(self) -> None:
        self._is_installed = False
        imports.cancel("torch", self._attach)
        self._patches.undo()
        if self._optimizer_hook:
            self._optimizer_hook.remove()

    def note_declared(self) -> None:
        if self._is_installed and self._go_by(_DECLARED):
            self._reach(self.finished + 1)

    def _go_by(self, sign: int) -> bool:
        if sign > self._by:
            self._by, self.finished = sign, 0
            if sign > _BY_CALLS:
                self._patches.undo()
        return sign == self._by

    def _reach(self, finished: int) -> None:
        self.finished = finished
        self._on_step(finished, self._by == _BY_OPTIMIZER)

    def _attach(self, torch: ModuleType) -> None:
        is_compiling = compiling.compiler_test(torch)
        set_compiler = torch._C._dynamo.eval_frame.set_eval_frame

        def after_step(optimizer: object, *_: object) -> None:
            if not is_compiling():
                # Around compiled code, the compiler would take up each function that this calls.
                compiler = set_compiler(None)
                try:
                    self._note_optimizer_step(optimizer)
                finally:
                    set_compiler(compiler)

        # Hooks on modules would be pickled with them, and global ones make torch.compile warn.
        def counting(call: Callable[..., Any]) -> Callable[..., Any]:
            def wrapper(module: object, /, *args: Any, **keywords: Any) -> Any:
                if is_compiling() or getattr(self._thread, "is_in_model", False):
                    return call(module, *args, **keywords)
                self._note_model_call(torch, module)
                self._thread.is_in_model, start_ns = True, time.perf_counter_ns()
                try:
                    return call(module, *args, **keywords)
                finally:
                    self._thread.is_in_model = False
                    self._busy_ns[id(module)] += time.perf_counter_ns() - start_ns

            compiling.hide(wrapper)
            return wrapper

        compiling.hide(after_step)
        optimizers = sys.modules[torch.optim.Optimizer.__module__]
        self._optimizer_hook = optimizers.register_optimizer_step_post_hook(after_step)
        if self._counts_model_calls and self._by <= _BY_CALLS:
            self._patches.wrap(torch.nn.Module, "_call_impl", counting)

    def _note_optimizer_step(self, optimizer: object) -> None:
        # An optimizer that wraps another, or calls its base class's step, counts once.
        stepping = sys._getframe(2)
        outer = stepping.f_back
        while outer and outer.f_code is not stepping.f_code:
            outer = outer.f_back
        if outer or not self._go_by(_BY_OPTIMIZER):
            return
        loop = self._loops.of(threading.get_native_id(), id(optimizer))
        rounds = self._rounds.setdefault(min(loop, MOST_REMEMBERED), Rounds())
        if rounds.ends(id(optimizer)):
            # The session goes by the first loop. The others' steps only need their numbers.
            (_native.count_steps if loop else self._reach)(rounds.finished)

    def _note_model_call(self, torch: ModuleType, module: object) -> None:
        if self._by == _NOT_YET and _has_optimizer(torch):
            self._go_by(_BY_OPTIMIZER)
        if not self._go_by(_BY_CALLS):
            return
        if len(self._calls) > MOST_REMEMBERED:
            self._calls = collections.Counter(dict(self._calls.most_common(10)))
            self._busy_ns = collections.Counter({one: self._busy_ns[one] for one in self._calls})
        self._calls[id(module)] += 1
        leader, calls = leading_model(self._calls.copy(), self._busy_ns), self._calls[id(module)]
        # A new leader may have been called less often than the last.
        is_news = calls - 1 > self.finished or (leader != self._leader and calls <= self.finished)
        self._leader = leader
        # Models that are called as often as the leader are of its round, and may come before it.
        if is_news and calls - self._calls[leader] in (0, 1):
            self._reach(calls - 1)


def _has_optimizer(torch: ModuleType) -> bool:
    # By exact type: isinstance() would wake every lazy proxy on the heap.
    types = {id(kind): kind for kind in map(type, gc.get_objects())}
    return any(type.__subclasscheck__(torch.optim.Optimizer, kind) for kind in types.values())
