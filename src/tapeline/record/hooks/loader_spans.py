"""Spans that tie each batch of a DataLoader to the worker that made it.

Both sides count the batches of each worker from the start of the epoch.
"""

import collections
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tapeline import _native
from tapeline.record import notes
from tapeline.record.patches import ModulePatches, Patches
from tapeline.schema.layout import FETCH_SPAN, RECEIVE_SPAN

_counts: "weakref.WeakKeyDictionary[object, collections.Counter[int]]" = weakref.WeakKeyDictionary()


def batch_links() -> ModulePatches:
    """They count through a pause too, so that both sides keep in step."""
    return ModulePatches("torch", _link_batches)


def _link_batches(patches: Patches, torch: ModuleType) -> None:
    data = torch.utils.data

    def timed_fetch(fetch: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(fetcher: object, *args: Any) -> Any:
            worker = data.get_worker_info()
            if worker is None:
                return fetch(fetcher, *args)
            # A worker gets a new fetcher for each epoch.
            batch = _next_number(fetcher, worker.id)
            if batch == 0:
                notes.describe_process(name=f"DataLoader worker {worker.id}", worker=True)
            with _native.internal_span(FETCH_SPAN, batch=batch):
                return fetch(fetcher, *args)

        return wrapper

    patches.wrap(data._utils.fetch._MapDatasetFetcher, "fetch", timed_fetch)
    patches.wrap(data._utils.fetch._IterableDatasetFetcher, "fetch", timed_fetch)
    patches.wrap(data.dataloader._MultiProcessingDataLoaderIter, "_process_data", _noted_receive)


def _next_number(owner: object, worker: int) -> int:
    counts = _counts.setdefault(owner, collections.Counter())
    counts[worker] += 1
    return counts[worker] - 1


def _noted_receive(process_data: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(iterator: Any, data: object, *worker: int) -> Any:
        with notes.contained("link a batch to its worker"):
            if iterator._num_yielded == 0:
                _counts.pop(iterator, None)
            # Older versions of torch do not say which worker it was; they take turns.
            index = worker[0] if worker else iterator._rcvd_idx % len(iterator._workers)
            pid, batch = iterator._workers[index].pid, _next_number(iterator, index)
            with _native.internal_span(RECEIVE_SPAN, pid=pid, batch=batch):
                pass
        return process_data(iterator, data, *worker)

    return wrapper
