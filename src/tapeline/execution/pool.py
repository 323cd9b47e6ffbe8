"""Reduces files in processes on this machine.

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
from typing import Any

from tapeline import _native, system
from tapeline.execution.task import Reduced, Task, reduce_file

# Work is weighed in bytes of tape. Less than this is done before workers would have started.
_WORTH_A_WORKER = 32 << 20
_EACH_FILE = 400_000
_GZIP_RATIO = 15
_MEMORY_PER_BYTE, _MEMORY_PER_WORKER = 4, 100 << 20
_MOST_WORKERS = 16


def reduced(tasks: Sequence[Task[Any]]) -> Iterator[Reduced[Any]]:
    """In any order."""
    weights = {task: _weight(task) for task in tasks}
    count = _worker_count(list(weights.values()))
    if count < 2:
        return map(reduce_file, tasks)
    return in_workers(sorted(tasks, key=weights.__getitem__), count)


def _weight(task: Task[Any]) -> int:
    try:
        size = task.path.stat().st_size
    except OSError:
        size = 0
    return _EACH_FILE + size * (_GZIP_RATIO if task.path.suffix.lower() == ".gz" else 1)


def _worker_count(weights: list[int]) -> int:
    if not weights or not sys.executable or not hasattr(os, "sysconf"):  # Windows cannot poll pipes
        return 0
    millicores, memory = _native.limits()
    that_fit = memory // 2 // (_MEMORY_PER_WORKER + _MEMORY_PER_BYTE * max(weights))
    useful = min(len(weights), sum(weights) // _WORTH_A_WORKER)
    return min(system.usable_cores(), round(millicores / 1000), _MOST_WORKERS, that_fit, useful)


def in_workers(tasks: list[Task[Any]], count: int) -> Iterator[Reduced[Any]]:
    """Takes the tasks from the end. A worker has one at a time, so its death costs only that."""
    with selectors.DefaultSelector() as busy:

        def give_next(worker: _Worker) -> None:
            busy.register(worker.results, selectors.EVENT_READ, (worker, task := tasks.pop()))
            worker.send(task)

        workers = []
        try:
            while tasks or busy.get_map():
                while tasks and len(busy.get_map()) < count:
                    workers.append(_Worker())
                    give_next(workers[-1])
                for key, _ in busy.select():
                    worker, task = busy.unregister(key.fileobj).data
                    result = worker.receive()
                    if result and tasks:
                        give_next(worker)
                    yield result or Reduced.failed(
                        task.path, f"The process that read {task.path} died. Was memory short?"
                    )
        finally:
            for worker in workers:
                worker.end()


class _Worker:
    def __init__(self) -> None:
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

    def send(self, task: Task[Any]) -> None:
        with contextlib.suppress(BrokenPipeError):  # its death shows when its result is read
            pickle.dump(task, self._tasks)
            self._tasks.flush()

    def receive(self) -> Reduced[Any] | None:
        try:
            # Whatever the interpreter printed while it started comes before the first mark.
            while (line := self.results.readline()) and not line.endswith(_MARK):
                pass
            result: Reduced[Any] = pickle.load(self.results)
        except (EOFError, pickle.UnpicklingError):
            return None
        return result

    def end(self) -> None:
        self._process.kill()
        self._process.communicate()


_MARK = b"tapeline result\n"


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the caller, which ends us
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            result = reduce_file(pickle.load(sys.stdin.buffer))
            sys.stdout.buffer.write(_MARK + pickle.dumps(result))
            sys.stdout.buffer.flush()
