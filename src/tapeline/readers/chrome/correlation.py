"""Pairs runtime calls with the device work that has the same correlation id."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tapeline.events import Column, Columns, Flags, Int64s
from tapeline.readers.chrome.piles import Pile


@dataclass
class _Numbered(Columns):
    number: Int64s
    start_ns: Int64s
    is_call: Flags
    value: Int64s


class Correlator:
    def __init__(self, folder: str | None) -> None:
        self._pile = Pile(_Numbered, folder)

    def add(
        self, number: Column, start_ns: Column, is_call: Column, is_work: Column, value: Column
    ) -> None:
        """`value` is what is wanted of each span."""
        self._pile.add(
            _Numbered(number, start_ns, is_call, value).take((is_call | is_work) & (number > 0))
        )

    def pairs(self) -> Iterator[tuple[Column, Column]]:
        """Row for row, the values of calls and of their work. An id's first call counts."""
        for part in self._pile.grouped(lambda one: one.number):
            calls, work = part.take(part.is_call), part.take(~part.is_call)
            if len(calls):
                calls = calls.take(np.lexsort((calls.start_ns, calls.number)))
                calls = calls.take(
                    np.searchsorted(calls.number, work.number).clip(max=len(calls) - 1)
                )
                is_found = calls.number == work.number
                yield calls.value[is_found], work.value[is_found]
