"""Invites the workers of a DataLoader that were started before the recording."""

import functools
import math
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from tapeline.record import notes
from tapeline.record.invitations import Invite
from tapeline.schema.health import HealthCode


class RunningWorkers:
    """Each gets its invitation with the next order that the loop sends it."""

    def __init__(self, invite: Invite) -> None:
        self._invite = invite
        self._known: weakref.WeakSet[object] = weakref.WeakSet()  # iterators that need none
        self._queues: weakref.WeakSet[Any] = weakref.WeakSet()
        # By pid, until it is heard from as a member: the first batch that it will have recorded.
        self._first_batches: dict[int, float] = {}
        self._missed: set[int] = set()

    def know(self, iterator: object) -> None:
        self._known.add(iterator)

    def invite_to_epoch(self, iterator: Any) -> None:
        # Also after one in mid-epoch, whose number a worker with no data left has not used.
        if iterator not in self._known:
            self._invite_each(iterator, lambda worker: 0)
            self.know(iterator)

    def invite_in_epoch(self, iterator: Any, received: Mapping[int, int]) -> None:
        """`received` goes on counting each worker's batches."""
        if iterator in self._known:
            return
        alive = weakref.ref(iterator)

        def next_batch(worker: int) -> int:
            ordered = getattr(alive(), "_task_info", {}).values()
            return received[worker] + sum(task[0] == worker for task in ordered)

        self._invite_each(iterator, next_batch)

    def hear_from(self, pid: int, batch: int) -> None:
        if pid not in self._first_batches:
            return
        self._missed.add(pid)
        if batch >= self._first_batches[pid]:
            self._missed.remove(pid)
            del self._first_batches[pid]

    def report_missed(self) -> None:
        for _ in self._missed:
            notes.report(
                HealthCode.WORKERS_NOT_RECORDED,
                "A DataLoader's worker ran before the recording, and made none of these batches "
                "as a part of it. Record more steps, or start before the epoch does.",
            )

    def withdraw(self) -> None:
        for queue in list(self._queues):
            vars(queue).pop("put", None)
        self._queues.clear()
        self._first_batches.clear()
        self._missed.clear()

    def _invite_each(self, iterator: Any, next_batch: Callable[[int], int]) -> None:
        queues = sys.modules.get("multiprocessing.queues")
        for index, worker in enumerate(iterator._workers):
            if not isinstance(worker, sys.modules["multiprocessing.process"].BaseProcess):
                continue  # a thread of this process
            self._first_batches[worker.pid] = math.inf
            queue = iterator._index_queues[index]
            # Any other queue might not pickle what it is given.
            if queues and isinstance(queue, queues.Queue):
                number = functools.partial(next_batch, index)
                self._queues.add(queue)
                queue.put = functools.partial(self._put, weakref.ref(queue), worker.pid, number)

    def _put(
        self,
        alive: Callable[[], Any],
        pid: int,
        next_batch: Callable[[], int],
        message: object,
        *args: object,
        **keywords: object,
    ) -> Any:
        queue = alive()
        vars(queue).pop("put", None)
        if message is not None:  # which tells it to end
            with notes.contained("follow a DataLoader's workers"):
                batch = self._first_batches[pid] = next_batch()
                message = self._invite().around(message, batch=batch)
        return queue.put(message, *args, **keywords)
