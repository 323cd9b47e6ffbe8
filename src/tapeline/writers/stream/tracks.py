"""The pid and tids under which a process is drawn, and the events that name them."""

import itertools
from collections.abc import Iterator

import numpy as np

from tapeline.events import Column, Thread
from tapeline.readers.tape.notes import Definitions
from tapeline.writers.chrome import names, text
from tapeline.writers.timeline import Track, fits_perfetto, thread_title

_MADE_UP_IDS = 1 << 30  # above any that a system gives out


def made_up_ids() -> Iterator[int]:
    return itertools.count(_MADE_UP_IDS)


class Tracks:
    """A thread is known here by its place in `threads`."""

    def __init__(self, pid: int, definitions: Definitions, spare_ids: Iterator[int]) -> None:
        self.pid = pid
        self.threads: list[Thread] = []
        self.tids: list[int] = []
        self.places: list[bytes] = []
        self._definitions, self._spare_ids = definitions, spare_ids
        self._known: dict[object, int] = {}

    def of_tid(self, tid: int | None) -> int:
        return self._known[tid] if tid in self._known else self._add(tid, Thread(0, tid, None))

    def of_stream(self, identifier: int) -> int:
        if (key := ("stream", identifier)) not in self._known:
            device, stream = self._definitions.streams[identifier]
            self._add(key, Thread(0, stream, f"stream {stream}", device, stream))
        return self._known[key]

    def of_lane(self, lane: int, ticks: Column) -> Column:
        handovers, tids = self._definitions.holders_of(lane)
        holders, holder = np.unique(np.searchsorted(handovers, ticks, "right"), return_inverse=True)
        return np.array([self.of_tid(tids[one]) for one in holders.tolist()], np.int64)[holder]

    def names(self) -> Iterator[bytes]:
        facts = self._definitions.process
        about = {name: facts.get(name) for name in ("pid", "name", "rank", "host")}
        yield from names.of_process(self.pid, is_worker=facts.get("worker") is True, **about)  # type: ignore[arg-type]
        for thread, tid in zip(self.threads, self.tids, strict=True):
            if thread.device is None and thread.tid is not None:
                thread = thread._replace(name=self._definitions.thread_name(thread.tid))
            yield from names.of_thread(Track(self.pid, tid, thread_title(thread)), thread.tid)

    def _add(self, key: object, thread: Thread) -> int:
        is_usable = thread.device is None and thread.tid is not None and fits_perfetto(thread.tid)
        self.tids.append(thread.tid if is_usable and thread.tid else next(self._spare_ids))
        self.places.append(text.place(self.pid, self.tids[-1]))
        self.threads.append(thread)
        self._known[key] = len(self.threads) - 1
        return self._known[key]
