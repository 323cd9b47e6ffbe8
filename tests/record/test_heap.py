"""Finding the program's objects, in the collector's own lists."""

import gc

import pytest

from tapeline import _native
from tapeline.record.heap import objects_of


@pytest.mark.parametrize("count", [0, 1, 2, 5, 3000])
def test_each_object_is_found_once_in_whichever_generation(count):
    wanted, other = type("Wanted", (), {}), type("Other", (), {})
    made = []
    for generation in (2, 0, None):
        made += [kind() for _ in range(count) for kind in (wanted, other)]
        if generation is not None:
            gc.collect(generation)
    assert sorted(map(id, objects_of([wanted]))) == sorted(map(id, made[::2]))


@pytest.mark.skipif(not _native.KNOWS_FRAMES, reason="needs a Python whose layout is known")
def test_the_lists_are_read_only_where_they_look_as_expected():
    threshold = gc.get_threshold()[0]
    assert _native.objects_of_types((), threshold) == []
    assert _native.objects_of_types((), threshold + 1) is None
