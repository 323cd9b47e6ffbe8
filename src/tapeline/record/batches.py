"""What an outermost module is called with, where no shim sees it.

`native/python/batches.cpp` has the same rules, and the same tests. Containers are read through
their base types, so that none of the program's code runs.
"""

import contextlib
import functools
import itertools
import json
from collections import UserDict
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

from tapeline import _native
from tapeline.record.model_calls import Call, Watcher

_MOST_LOOKED_AT = 32  # of one container
_MOST_FIELDS = 3  # in a list that could as well hold items
# The words of a name that goes with the input, and need not have its first dimension.
_SIDE_WORDS = {
    *("cache", "idx", "index", "label", "len", "length", "mask"),
    *("num", "past", "pos", "position", "target", "timestep", "type"),
}
# By the name of a class of wrappers, where they keep the model.
_WRAPPED = {
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "_FabricModule": "_forward_module",
}


class _Batch(NamedTuple):
    shape: tuple[int, ...] | None = None
    dtype: str = ""
    items: int = 0


def batch_notes(torch: ModuleType, with_shapes: bool) -> Watcher:
    def note(call: Call) -> None:
        with torch._C.DisableTorchFunction():
            shape, dtype, items = _chosen(_Search(torch).through(call))
        name = "training" if _is_training(call.module) else "eval"
        is_described = with_shapes and shape is not None
        _native.batch(name, *(_as_json(shape, dtype) if is_described else ("", "")), items)

    return Watcher(note)


@functools.lru_cache(maxsize=1024)
def _as_json(shape: tuple[int, ...], dtype: str) -> tuple[str, str]:
    return json.dumps([shape], separators=(",", ":")), json.dumps([dtype.removeprefix("torch.")])


def _is_training(module: Any) -> bool:
    for kind in type(module).__mro__:
        if kind.__name__ in _WRAPPED:
            return _is_training(module._modules[_WRAPPED[kind.__name__]])
    # A script keeps it in C++, and a frozen one has none.
    return getattr(module, "training", False) is True


def _chosen(found: Iterable[tuple[_Batch, bool]]) -> _Batch:
    """A mask, or a scalar such as the time in `f(t, x)`, counts only if there is nothing else."""
    first = None
    for batch, is_side in found:
        if not is_side and (batch.shape != () or batch.items != 1):
            return batch
        first = first or batch
    return first or _Batch()


def _is_side_name(key: object) -> bool:
    words = key.split("_") if type(key) is str else ()
    return any(word in _SIDE_WORDS or word.removesuffix("s") in _SIDE_WORDS for word in words)


def _named(mapping: dict[Any, object]) -> list[tuple[object, bool]]:
    while True:
        with contextlib.suppress(RuntimeError):  # another thread has changed it
            entries = list(itertools.islice(dict.items(mapping), _MOST_LOOKED_AT))
            break
    return [(value, _is_side_name(key)) for key, value in entries]


def _unnamed(values: Iterable[object]) -> list[tuple[object, bool]]:
    return [(value, False) for value in itertools.islice(values, _MOST_LOOKED_AT)]


def _contents(value: Any) -> list[tuple[object, bool]]:
    # By type: isinstance() would wake a lazy proxy.
    bases = type(value).__mro__
    if UserDict in bases:
        value = vars(value).get("data")
        return _named(value) if dict in type(value).__mro__ else []
    if dict in bases:
        return _named(value)
    if tuple in bases:
        return _unnamed(tuple.__iter__(value))
    return _unnamed(list.__iter__(value)) if list in bases else []


class _Search:
    def __init__(self, torch: ModuleType) -> None:
        self._tensor_base = torch.Tensor.__base__

    def through(self, call: Call) -> Iterator[tuple[_Batch, bool]]:
        """Each tensor in turn, and whether its name says that it is not the input."""
        for value, is_side in (*_unnamed(call.args), *_named(call.keywords)):
            if batch := self._of_tensor(value) or self._of_items(value):
                yield batch, is_side
                continue
            for inner, is_inner_side in _contents(value):
                if batch := self._of_tensor(inner):
                    yield batch, is_side or is_inner_side

    def _of_tensor(self, value: Any) -> _Batch | None:
        base = self._tensor_base
        if base not in type(value).__mro__:
            return None
        if base.is_nested.__get__(value):
            return _Batch()
        shape, dtype = tuple(base.shape.__get__(value)), base.dtype.__get__(value)
        if any(type(size) is not int for size in shape):  # symbolic
            return _Batch()
        is_one = not shape or (len(shape) == 1 and dtype.is_floating_point)
        return _Batch(shape, str(dtype), 1 if is_one else shape[0])

    def _of_items(self, value: Any) -> _Batch | None:
        """A detection model takes a list of images, but a loader's `[x, y]` is a list too."""
        if list not in type(value).__mro__:
            return None
        head = list.__getitem__(value, slice(_MOST_FIELDS + 1))
        found = list(filter(None, map(self._of_tensor, head)))
        shapes = [one.shape or () for one in found]
        kinds = {(one.dtype, len(shape)) for one, shape in zip(found, shapes, strict=True)}
        if len(found) < len(head) or len(kinds) != 1:
            return None
        is_image = len(shapes[0]) == 3 and shapes[0][0] in (1, 3)
        may_be_fields = len(head) <= _MOST_FIELDS and not is_image and found[0].items > 1
        if may_be_fields and len({shape[0] for shape in shapes}) == 1:
            return None
        return found[0]._replace(items=list.__len__(value))
