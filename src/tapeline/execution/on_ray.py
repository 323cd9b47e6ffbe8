"""Reduces files on a Ray cluster whose nodes see them at the same path."""

import contextlib
import importlib
import logging
import socket
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

from tapeline.errors import ArgumentError, TraceError
from tapeline.execution.task import Reduced, Task, reduce_file

_CONNECT_SECONDS = 10


def reduced(tasks: Sequence[Task[Any]], address: str) -> Iterator[Reduced[Any]]:
    """In any order."""
    with _connected(address) as ray:
        # Spread, because each node has a link of its own to the files.
        remote = ray.remote(scheduling_strategy="SPREAD")(_reduce_on_node)
        pending = [remote.remote(task) for task in tasks]
        try:
            while pending:
                done, pending = ray.wait(pending, num_returns=len(pending) // 20 + 1)
                yield from ray.get(done)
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


def _reduce_on_node(task: Task[Any]) -> Reduced[Any]:
    if not task.path.exists():
        raise TraceError(
            f"The Ray node {socket.gethostname()} cannot see {task.path}. "
            "Put the trace on a filesystem that all nodes share, or leave out --ray."
        )
    return reduce_file(task)


@contextlib.contextmanager
def _connected(address: str) -> Iterator[Any]:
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
