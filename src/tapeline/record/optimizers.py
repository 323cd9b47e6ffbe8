"""Tells a program's optimizers apart, where it may make new ones as it goes."""

import weakref
from types import ModuleType
from typing import Any, NamedTuple

from tapeline.record.heap import objects_of, with_subclasses
from tapeline.schema.steps import MOST_REMEMBERED


class _Holder(NamedTuple):
    optimizer: weakref.ref[Any]
    work: int  # a hash of its class and parameters
    thread: int


class Seats:
    """Numbers optimizers. A new one takes the number of the one that it replaces."""

    def __init__(self) -> None:
        self._holders: list[_Holder] = []
        self._seat_at_address: dict[int, int] = {}

    def of(self, optimizer: Any, thread: int) -> int:
        seat = self._seat_at_address.get(id(optimizer))
        if seat is not None and self._holders[seat].optimizer() is optimizer:
            return seat
        parameters = (one for group in optimizer.param_groups for one in group["params"])
        work = hash((id(type(optimizer)), *map(id, parameters)))
        seat = self._replaced(work, thread)
        self._holders[seat : seat + 1] = [_Holder(weakref.ref(optimizer), work, thread)]
        if len(self._seat_at_address) > 2 * MOST_REMEMBERED:
            self._seat_at_address.clear()
        self._seat_at_address[id(optimizer)] = seat
        return seat

    def _replaced(self, work: int, thread: int) -> int:
        """One that did the same work, else one of this thread's that is gone, else none."""
        seats = list(enumerate(self._holders))
        same = [seat for seat, one in seats if one.work == work]
        gone = [seat for seat, one in seats if one.thread == thread and one.optimizer() is None]
        return [*same, *gone, min(len(seats), MOST_REMEMBERED)][0]


def has_optimizer(torch: ModuleType) -> bool:
    return bool(objects_of(with_subclasses(torch.optim.Optimizer)))
