"""The events that name a process or a thread. An id that had to be changed is kept in the args."""

from collections.abc import Iterator, Mapping

from tapeline.writers.chrome import text
from tapeline.writers.timeline import Track


def of_process(
    drawn_pid: int,
    pid: int | None,
    name: str | None,
    rank: int | None,
    host: str | None,
    is_worker: bool,
    more: Mapping[str, object] = {},
) -> Iterator[bytes]:
    args = text.known(name=name, rank=rank, host=host) | dict(more)
    if is_worker:
        args["worker"] = True
    if drawn_pid != pid:
        args |= text.arguments({"pid": pid})
    yield text.event(ph="M", name="process_name", pid=drawn_pid, args=args)
    if rank is not None:
        labels = {"labels": f"rank {rank}"}
        yield text.event(ph="M", name="process_labels", pid=drawn_pid, args=labels)


def of_thread(track: Track, tid: int | None) -> Iterator[bytes]:
    args = text.known(name=track.name)
    if track.tid != tid:
        args |= text.arguments({"tid": tid})
    if args:
        yield text.event(ph="M", name="thread_name", pid=track.pid, tid=track.tid, args=args)
