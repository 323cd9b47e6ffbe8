"""Notes the settings of each DataLoader that is iterated over, and the line that does so."""

import sys
import weakref
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from tapeline.record import compiling, notes
from tapeline.record.origins import UserLines
from tapeline.record.patches import ModulePatches, Patches
from tapeline.schema.health import HealthCode
from tapeline.schema.layout import LOADER_FACT

_MOST_LOADERS = 64  # a ring never drops facts


class LoaderSettings(ModulePatches):
    """Stays through a pause, since an epoch that begins then may be recorded later."""

    def __init__(self, with_lines: bool) -> None:
        super().__init__("torch", self._attach)
        self._with_lines = with_lines
        self._noted: set[tuple[object, ...]] = set()
        # An iterator keeps only whether it does pin, which takes an accelerator.
        self._asked_to_pin: weakref.WeakKeyDictionary[object, bool] = weakref.WeakKeyDictionary()

    def continue_in_child(self) -> None:
        self._noted.clear()

    def _attach(self, patches: Patches, torch: ModuleType) -> None:
        self._lines, self._uncompiled = UserLines(self._with_lines), compiling.bypass(torch)
        self._loader_class = torch.utils.data.DataLoader
        wraps = {"__init__": self._noting_start, "_next_data": self._noting_batch}
        patches.wrap_in_subclasses(torch.utils.data.dataloader._BaseDataLoaderIter, wraps)

    def _noting_start(self, start: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(iterator: object, /, *args: Any, **keywords: Any) -> Any:
            self._uncompiled(self._note_start, iterator, *args, *keywords.values())
            return start(iterator, *args, **keywords)

        compiling.hide(wrapper)
        return wrapper

    def _noting_batch(self, next_data: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(iterator: object, /, *args: Any, **keywords: Any) -> Any:
            self._uncompiled(self._note_batch, iterator, sys._getframe().f_back)
            return next_data(iterator, *args, **keywords)

        compiling.hide(wrapper)
        return wrapper

    def _note_start(self, iterator: object, *arguments: Any) -> None:
        with notes.contained("note a DataLoader's settings"):
            for one in arguments:
                if self._loader_class in type(one).__mro__:
                    self._asked_to_pin[iterator] = bool(one.pin_memory)

    def _note_batch(self, iterator: Any, caller: FrameType | None) -> None:
        with notes.contained("note a DataLoader's settings"):
            line = self._lines.innermost(caller)
            loader = {
                "num_workers": int(iterator._num_workers),
                "pin_memory": self._asked_to_pin.get(iterator, bool(iterator._pin_memory)),
                "persistent_workers": bool(iterator._persistent_workers),
                **(line._asdict() if line else {}),
            }
            key, number = tuple(loader.values()), len(self._noted)
            if key in self._noted or number > _MOST_LOADERS:
                return
            self._noted.add(key)
            if number < _MOST_LOADERS:
                return notes.describe_process(**{f"{LOADER_FACT}{number}": loader})
            notes.report(
                HealthCode.SETTINGS_DROPPED,
                f"Only the settings of the first {_MOST_LOADERS} distinct DataLoaders are kept.",
            )
