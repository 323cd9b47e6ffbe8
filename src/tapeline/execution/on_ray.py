"""Does tasks on a Ray cluster whose nodes see their files at the same path."""

import contextlib
import importlib
import itertools
import logging
import socket
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar
from urllib.parse import urlsplit

from tapeline.errors import ArgumentError, TraceError
from tapeline.execution.task import Outcome, Task, attempt

_CONNECT_SECONDS = 10
_WAITING_PER_CORE = 4  # each task that waits holds its arguments, and then its result

Some = TypeVar("Some", bound=Task)


def outcomes(tasks: Sequence[Some], shared: bytes, address: str) -> Iterator[tuple[Some, Outcome]]:
    """In any order."""
    with connected(address) as ray:
        # Spread, because each node has a link of its own to the files.
        remote = ray.remote(scheduling_strategy="SPREAD")(_on_node)
        most = _WAITING_PER_CORE * max(4, int(ray.cluster_resources().get("CPU", 0)))
        stored, unsent = ray.put(shared), iter(tasks)
        pending: dict[Any, Some] = {}
        try:
            while True:
                for task in itertools.islice(unsent, most - len(pending)):
                    pending[remote.remote(task, stored)] = task
                if not pending:
                    return
                for done in ray.wait(list(pending), num_returns=len(pending) // 20 + 1)[0]:
                    yield pending.pop(done), ray.get(done)
        except TraceError as error:
            raise TraceError(str(getattr(error, "cause", error))) from None
        except ray.exceptions.RayError as error:
            raise TraceError(
                f"Ray could not reduce the trace: {_last_line(error)} "
                "Install this version of tapeline on every node."
            ) from None
        finally:
            for reference in pending:
                ray.cancel(reference)


def _on_node(task: Task, shared: bytes) -> Outcome:
    if not task.path.exists():
        raise TraceError(
            f"The Ray node {socket.gethostname()} cannot see {task.path}. "
            "Put the trace on a filesystem that all nodes share, or leave out --ray."
        )
    return attempt(task, shared)


@contextlib.contextmanager
def connected(address: str) -> Iterator[Any]:
    """A program that is connected already stays so, and its cluster is used."""
    try:
        ray = importlib.import_module("ray")
    except ImportError:
        raise ArgumentError("Ray is not installed. Run: pip install 'tapeline[ray]'") from None
    if ray.is_initialized():
        yield ray
        return
    try:
        _check_listening(address)
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        raise ArgumentError(
            f"Cannot reach a Ray cluster at {address!r}: {_last_line(error)} "
            "Give the HOST:PORT that `ray start --head` printed, or auto."
        ) from None
    try:
        yield ray
    finally:
        ray.shutdown()


def _check_listening(address: str) -> None:
    """Ray itself would keep trying for many minutes."""
    if address == "auto":
        return
    parts = urlsplit(address if "://" in address else f"//{address}")
    if not parts.hostname or not parts.port:
        raise ValueError("it is not a host and a port")
    socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()


def _last_line(error: Exception) -> str:
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return text.splitlines()[-1].rstrip(".") + "."
