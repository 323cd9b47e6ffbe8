"""Spans that tie each batch of a DataLoader to its worker, and for the workers' start and end.

Both sides count the batches of each worker from the start of the epoch, or of the recording.
"""

import collections
import functools
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tapeline import _native
from tapeline.record import compiling, notes
from tapeline.record.hooks.running_workers import RunningWorkers
from tapeline.record.invitations import Invite
from tapeline.record.patches import ModulePatches, Patches
from tapeline.schema.layout import FETCH_SPAN, RECEIVE_SPAN, WORKERS_END_SPAN, WORKERS_START_SPAN

_stated_numbers: list[int] = []  # at most one


def number_next_fetch(batch: int) -> None:
    """In a worker that joins the recording, which cannot know how far the loop has counted."""
    _stated_numbers[:] = [batch]


class LoaderSpans(ModulePatches):
    """They count through a pause too, so that both sides keep in step."""

    def __init__(self, invite: Invite, on_fetch: Callable[[], None]) -> None:
        """`on_fetch` is called in a worker, before each batch."""
        super().__init__("torch", self._attach)
        self._on_fetch = on_fetch
        self._counts: weakref.WeakKeyDictionary[object, collections.Counter[int]]
        self._counts = weakref.WeakKeyDictionary()
        self._running = RunningWorkers(invite)
        self._entered: set[tuple[int, str]] = set()  # by an iterator's address, and a span's name

    def continue_in_child(self) -> None:
        self._running.withdraw()

    def remove(self) -> None:
        super().remove()
        self._running.report_missed()
        self._running.withdraw()

    def _attach(self, patches: Patches, torch: ModuleType) -> None:
        data, self._uncompiled = torch.utils.data, compiling.bypass(torch)
        timed_fetch = functools.partial(_timed_fetch, data.get_worker_info, self._number_of_fetch)
        patches.wrap(data._utils.fetch._MapDatasetFetcher, "fetch", timed_fetch)
        patches.wrap(data._utils.fetch._IterableDatasetFetcher, "fetch", timed_fetch)
        beginnings = {
            "__init__": (WORKERS_START_SPAN, self._begin_workers),
            "_reset": (WORKERS_START_SPAN, self._begin_epoch),
            "_process_data": (RECEIVE_SPAN, self._receive),
            "_shutdown_workers": (WORKERS_END_SPAN, _begin_shutdown),
        }
        patches.wrap_in_subclasses(
            data.dataloader._BaseDataLoaderIter,
            {name: functools.partial(self._after, *one) for name, one in beginnings.items()},
        )

    def _after(
        self, name: str, begin: Callable[..., Any], method: Callable[..., Any]
    ) -> Callable[..., Any]:
        """`begin` comes first, and may return a span for the method to run in."""

        def wrapper(iterator: object, /, *args: Any, **keywords: Any) -> Any:
            # A subclass's method calls that of its base, and `__init__` calls `_reset`.
            key = id(iterator), name
            if key in self._entered or not hasattr(type(iterator), "_shutdown_workers"):
                return method(iterator, *args, **keywords)
            try:
                self._entered.add(key)
                if not (span := self._uncompiled(_safely, begin, iterator, *args)):
                    return method(iterator, *args, **keywords)
                with span:
                    return method(iterator, *args, **keywords)
            finally:
                self._entered.discard(key)

        compiling.hide(wrapper)
        return wrapper

    def _begin_workers(self, iterator: Any, *_: object) -> object:
        self._running.know(iterator)
        return _native.internal_span(WORKERS_START_SPAN)

    def _begin_epoch(self, iterator: Any, *_: object) -> object:
        self._counts[iterator] = collections.Counter()
        self._running.invite_to_epoch(iterator)
        return _native.internal_span(WORKERS_START_SPAN)

    def _receive(self, iterator: Any, _: object = None, worker: object = None, *__: object) -> None:
        # Older versions of torch do not say which worker it was; they take turns.
        index = worker if type(worker) is int else iterator._rcvd_idx % len(iterator._workers)
        if (counts := self._counts.get(iterator)) is None:
            counts = self._counts[iterator] = collections.Counter()
            self._running.invite_in_epoch(iterator, counts)
        pid, batch = iterator._workers[index].pid, counts[index]
        counts[index] += 1
        self._running.hear_from(pid, batch)
        with _native.internal_span(RECEIVE_SPAN, pid=pid, batch=batch):
            pass

    def _number_of_fetch(self, fetcher: object, worker: int) -> int:
        # A worker gets a new fetcher for each epoch.
        if (counts := self._counts.get(fetcher)) is None:
            counts = self._counts[fetcher] = collections.Counter()
            notes.describe_process(name=f"DataLoader worker {worker}", worker=True)
        batch = _stated_numbers.pop() if _stated_numbers else counts[worker]
        counts[worker] = batch + 1
        self._on_fetch()
        return batch


def _timed_fetch(
    worker_info: Callable[[], Any], number: Callable[[object, int], int], fetch: Callable[..., Any]
) -> Callable[..., Any]:
    def wrapper(fetcher: object, *args: Any) -> Any:
        if (worker := worker_info()) is None:
            return fetch(fetcher, *args)
        with _native.lasting_span(FETCH_SPAN, batch=number(fetcher, worker.id)):
            return fetch(fetcher, *args)

    compiling.hide(wrapper)
    return wrapper


def _begin_shutdown(iterator: object, *_: object) -> object:
    """An iterator is shut down once more when it is freed."""
    return None if getattr(iterator, "_shutdown", True) else _native.internal_span(WORKERS_END_SPAN)


def _safely(begin: Callable[..., Any], *args: object) -> Any:
    with notes.contained("follow a DataLoader's workers"):
        return begin(*args)
    return None
