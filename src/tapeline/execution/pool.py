"""Does tasks in processes on this machine.

Not with multiprocessing: its spawned workers run the caller's script again, and forking is unsafe
beside the threads of DuckDB, torch or a notebook. These workers import only tapeline.
"""

import contextlib
import os
import pickle
import selectors
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import TypeVar

from tapeline import _native, system
from tapeline.errors import TraceError
from tapeline.execution.task import Outcome, Task, attempt

# In bytes of tape, as a task's weight. Less than this is done before workers would have started.
_WORTH_A_WORKER = 32 << 20
_MEMORY_PER_BYTE, _MEMORY_PER_WORKER = 4, 100 << 20
_HEAVIEST = 128 << 20  # a larger file is read in windows, and so takes no more memory
_MOST_WORKERS = 16

Some = TypeVar("Some", bound=Task)


def is_worthwhile(tasks: Sequence[Task]) -> bool:
    return len(tasks) > 1 and _worker_count([task.weight for task in tasks]) > 1


def outcomes(tasks: Sequence[Some], shared: bytes) -> Iterator[tuple[Some, Outcome]]:
    """In any order."""
    weights = {task: task.weight for task in tasks}
    count = _worker_count(list(weights.values()))
    if count < 2:
        return ((task, attempt(task, shared)) for task in tasks)
    return _in_workers(sorted(tasks, key=weights.__getitem__), shared, count)


def _worker_count(weights: list[int]) -> int:
    if not weights or not sys.executable or not hasattr(os, "sysconf"):  # Windows cannot poll pipes
        return 0
    millicores, memory = _native.limits()
    that_fit = memory // 2 // (_MEMORY_PER_WORKER + _MEMORY_PER_BYTE * min(max(weights), _HEAVIEST))
    # The heaviest takes as long however many there are.
    useful = min(len(weights), 1 + (sum(weights) - max(weights)) // _WORTH_A_WORKER)
    return min(system.usable_cores(), round(millicores / 1000), _MOST_WORKERS, that_fit, useful)


def _in_workers(tasks: list[Some], shared: bytes, count: int) -> Iterator[tuple[Some, Outcome]]:
    """Takes the tasks from the end. A worker has one at a time, so its death costs only that."""
    with selectors.DefaultSelector() as busy:

        def give_next(worker: _Worker) -> None:
            busy.register(worker.results, selectors.EVENT_READ, (worker, task := tasks.pop()))
            worker.send(task)

        workers = []
        try:
            while tasks or busy.get_map():
                while tasks and len(busy.get_map()) < count:
                    workers.append(_Worker(shared))
                    give_next(workers[-1])
                for key, _ in busy.select():
                    worker, task = busy.unregister(key.fileobj).data
                    result = worker.receive()
                    if result and tasks:
                        give_next(worker)
                    died = f"The process that read {task.path} died. Was memory short?"
                    yield task, result or Outcome(error=TraceError(died))
        finally:
            for worker in workers:
                worker.end()


class _Worker:
    def __init__(self, shared: bytes) -> None:
        # A recording of the caller should not gain these processes.
        environment = {name: v for name, v in os.environ.items() if name != "TAPELINE_TRACE"}
        environment |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        paths = [path for path in sys.path if isinstance(path, str)]
        code = f"import sys; sys.path[:] = {paths!r}; from {__name__} import serve; serve()"
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            [sys.executable, "-c", code], stdin=pipe, stdout=pipe, env=environment
        )
        assert self._process.stdin
        assert self._process.stdout
        self._tasks, self.results = self._process.stdin, self._process.stdout
        self._shared = shared

    def send(self, task: Task) -> None:
        with contextlib.suppress(BrokenPipeError):  # its death shows when its result is read
            pickle.dump((task, self._shared), self._tasks)
            self._tasks.flush()
        self._shared = b""  # it keeps them

    def receive(self) -> Outcome | None:
        try:
            # Whatever the interpreter printed while it started comes before the first mark.
            while (line := self.results.readline()) and not line.endswith(_MARK):
                pass
            result: Outcome = pickle.load(self.results)
        except (EOFError, pickle.UnpicklingError):
            return None
        return result

    def end(self) -> None:
        self._process.kill()
        self._process.communicate()


_MARK = b"tapeline result\n"


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the caller, which ends us
    shared = b""
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            task, sent = pickle.load(sys.stdin.buffer)
            result = attempt(task, shared := sent or shared)
            sys.stdout.buffer.write(_MARK + pickle.dumps(result))
            sys.stdout.buffer.flush()
