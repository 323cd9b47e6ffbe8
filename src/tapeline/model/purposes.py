"""What the code on a stack is for, as far as the names of its files and functions tell."""

import re
from collections.abc import Iterator
from enum import IntFlag, auto
from functools import cached_property

import numpy as np

from tapeline.events import Column, Events, Frame
from tapeline.model.sites import starts_process
from tapeline.schema.layout import Origin


class Purpose(IntFlag):
    """A frame has those of its callers too."""

    IMPORTS = auto()
    LOADS_WEIGHTS = auto()
    SAVES_CHECKPOINT = auto()
    FETCHES_DATA = auto()
    RUNS_TESTS = auto()


# Each is matched against "file:function".
_CODE = {
    Purpose.IMPORTS: r":_find_and_load\Z",
    Purpose.LOADS_WEIGHTS: r"/torch/(jit/_)?serialization\.py:load\Z|/safetensors/\w+\.py:load"
    r"|[:.](from_pretrained|load_state_dict|load_from_checkpoint|load_checkpoint\w*|load_weights"
    r"|load_pretrained)\Z|/torch/distributed/checkpoint/state_dict_loader\.py:",
    Purpose.SAVES_CHECKPOINT: r"/torch/(jit/_)?serialization\.py:save\Z|/safetensors/\w+\.py:save"
    r"|[:.]_?(save_pretrained|save_checkpoint|save_model|save_state|save_to_zip_file)\Z"
    r"|/torch/distributed/checkpoint/state_dict_saver\.py:",
    Purpose.FETCHES_DATA: r"/torch/utils/data/|/torchdata/"
    r"|:\w*(Loader|Fetcher|Dataset)\w*\.__(iter|next)__\Z",
    Purpose.RUNS_TESTS: r"/(_pytest|unittest)/",
}
_PATTERNS = {purpose: re.compile(text) for purpose, text in _CODE.items()}
_ANY = re.compile("|".join(_CODE.values()))
_OPTIMIZERS_WRAPPER = "profile_hook_step.<locals>.wrapper"


class Purposes:
    """Each column has a value for every frame."""

    def __init__(self, events: Events) -> None:
        self._frames = events.frames

    def are(self, purpose: Purpose) -> Column:
        return np.not_equal(self._flags & purpose, 0)

    @cached_property
    def _flags(self) -> Column:
        flags, known = [0], dict[tuple[str, str], int]()
        wrappers = self._wrappers_of_loaders()
        for frame in self._frames[1:]:
            if (code := (frame.file, frame.function)) not in known:
                known[code] = _purposes_of(":".join(code).replace("\\", "/"))
                known[code] |= Purpose.FETCHES_DATA * (code in wrappers)
            # Pickling a tensor, as to send it to another process, goes through `torch.save`.
            is_pickling = self._frames[frame.caller].function.endswith(".__reduce__")
            own = known[code] & ~(Purpose.SAVES_CHECKPOINT.value * is_pickling)
            flags.append(own | flags[_caller(frame)])
        return np.array(flags, np.uint8)

    def _wrappers_of_loaders(self) -> set[tuple[str, str]]:
        """Iterators that ask a DataLoader for batches, unless they also train on them."""
        iterator, fetch, train = [0], set[int](), set[int]()
        for index, frame in enumerate(self._frames[1:], 1):
            outer = iterator[frame.caller]
            iterator.append(index if frame.function.endswith(("__iter__", "__next__")) else outer)
            if outer and frame.file.endswith(("dataloader.py", "autograd/__init__.py")):
                (fetch if frame.file.endswith("dataloader.py") else train).add(outer)

        def around(frames: set[int]) -> Iterator[tuple[str, str]]:
            for index in frames:
                while index:
                    yield self._frames[index].file, self._frames[index].function
                    index = iterator[self._frames[index].caller]

        return set(around(fetch)) - set(around(train))

    @cached_property
    def call_site(self) -> Column:
        """The frame that called the outermost module; outside modules, the frame itself."""
        found = [0]
        for index, frame in enumerate(self._frames[1:], 1):
            outer = found[frame.caller]
            found.append(outer if frame.module or outer != frame.caller else index)
        return np.array(found, np.int32)

    @cached_property
    def optimizer_line(self) -> Column:
        """In code outside torch that an optimizer's `step` has called, the frame of `step`."""
        found, step, is_wrapped = [0], [0], [False]
        for index, frame in enumerate(self._frames[1:], 1):
            is_step = is_wrapped[frame.caller] and frame.function.rpartition(".")[2] == "step"
            wraps = frame.function.endswith(_OPTIMIZERS_WRAPPER)
            is_wrapped.append(wraps or (is_wrapped[frame.caller] and not is_step))
            step.append(index if is_step else 0 if wraps else step[frame.caller])
            is_called = frame.origin != Origin.RUNTIME or found[frame.caller]
            found.append(step[index] if is_called and not is_step else 0)
        return np.array(found, np.int32)

    def beneath(self, chosen: set[int]) -> Column:
        """For each frame, the one of these that it is or that led to it; else 0."""
        found = [0]
        for index, frame in enumerate(self._frames[1:], 1):
            found.append(index if index in chosen else found[frame.caller])
        return np.array(found, np.int32)


def _caller(frame: Frame) -> int:
    return 0 if starts_process(frame) else frame.caller


def _purposes_of(code: str) -> int:
    if not _ANY.search(code):
        return 0
    return sum(purpose for purpose, pattern in _PATTERNS.items() if pattern.search(code))
