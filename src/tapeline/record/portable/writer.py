"""Takes records from any thread, and gets them into the file in their order.

On a local disk each thread writes what it has put. Elsewhere only the keeper touches the file, and
putting takes no lock, so that a thread, a signal handler or a finalizer never waits.
"""

import collections
import contextlib
import errno
import threading
from collections.abc import Callable
from time import monotonic, sleep  # as they are now: gevent replaces them

from tapeline.record.portable.chunks import ChunkFile, Stream, bytes_in_stretch, now
from tapeline.record.portable.keeper import Keeper
from tapeline.schema.file_header import HEADER_BYTES, Header
from tapeline.schema.layout import ChunkKind, FileState

# As in docs/limits.md.
_MOST_WAITING_BYTES = 64 << 20
_PATIENCE_SECONDS = 10.0

_POLL_SECONDS = 0.05
_SYNC_SECONDS = 1
_BYTES_AROUND_RECORD = 160  # Python's, while it waits
_MOST_RECORDS_AT_ONCE = 50_000
_RECORDS_BETWEEN_TURNS = 32
_ANSWERING_NS = 100_000_000
# Whenever the process dies, a record's notes are in the file, and a span is open or finished.
_TURNS = {ChunkKind.NOTES: -1, ChunkKind.OPEN_SPANS: 1}

Task = Callable[[ChunkFile], object]


def _has_stopped(path: bytes) -> bool:
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        return Header.unpack(file.read(HEADER_BYTES)).state == FileState.STOPPED
    return False


class _Request:
    def __init__(self, task: Task) -> None:
        self.task, self.is_pending = task, threading.Lock()
        self.is_pending.acquire()


class Writer:
    """Never raises: a failure ends the file, and shows in `error`."""

    def __init__(
        self,
        open_file: Callable[[], ChunkFile],
        is_remote: bool,
        leader: bytes,
        on_seam: Callable[[], None],
    ) -> None:
        """The file may begin a stretch at a seam, so `on_seam` must have labels defined anew.

        It ends when the recording into the file `leader` stops, if one is given.
        """
        self.error = 0
        self._open_file, self._is_remote, self._on_seam = open_file, is_remote, on_seam
        self._leader = leader
        self._file: ChunkFile | None = None
        self._queue: collections.deque[tuple[Stream, bytes] | _Request] = collections.deque()
        self._waiting_bytes = self._bytes_since_seam = 0
        self._has_ended = self._is_writing = self._is_held = False
        # Re-entrant, because a signal handler or a finalizer can record in the middle of a write.
        self._lock = threading.RLock()
        self._next_sync = 0.0
        self._keeper = Keeper(self._do_round)
        self._get_written()

    @property
    def has_ended(self) -> bool:
        return self._has_ended

    @property
    def is_behind(self) -> bool:
        return self._waiting_bytes > _MOST_WAITING_BYTES

    @property
    def has_caught_up(self) -> bool:
        return self._waiting_bytes < _MOST_WAITING_BYTES // 4

    def put(self, stream: Stream, record: bytes) -> None:
        if self._has_ended:
            return
        size = len(record)
        self._queue.append((stream, record))
        self._waiting_bytes += size + _BYTES_AROUND_RECORD
        self._bytes_since_seam += 0 if stream.is_lasting else size
        if self._bytes_since_seam > bytes_in_stretch(self._file.size if self._file else 0) // 2:
            self._make_seam()
        self._get_written()

    def tell(self, task: Task) -> None:
        """Have it done after all that was put so far."""
        if not self._has_ended:
            self._queue.append(_Request(task))
            self._get_written()

    def ask(self, task: Task) -> int:
        """As `tell`, and wait for as long as the server answers. Return 0 or an errno."""
        if self._has_ended:
            return self.error
        self._queue.append(request := _Request(task))
        self._get_written()
        self._keeper.hurry()
        # In polls, since the clock runs on while the process is stopped.
        silent_polls = latest = 0
        while silent_polls * _POLL_SECONDS < _PATIENCE_SECONDS:
            if not (self._is_remote and self._keeper.is_running) or self._keeper.is_current:
                self._write_all()
                return self.error
            if request.is_pending.acquire(timeout=_POLL_SECONDS) or self._has_ended:
                return self.error
            before, latest = latest, self._file.written_at if self._file else 0
            silent_polls = silent_polls + 1 if latest == before else 0
        return errno.ETIMEDOUT

    def flush(self) -> int:
        return self.ask(ChunkFile.sync) if self._is_remote else self.error

    def close(self, state: FileState, waits: bool) -> int:
        def end(_: ChunkFile) -> None:
            self._end(state)

        if not self._is_remote and not self._has_ended:
            with self._lock:
                # A signal handler that stops the recording may never return to the write under way.
                self._is_writing = False
                return self.ask(end)
        if waits:
            return self.ask(end)
        self.tell(end)
        return errno.ETIMEDOUT

    def hold_keeper(self, held: bool) -> None:
        """It returns with the next record, by when the fork has returned too."""
        self._is_held = held
        if held:
            self._keeper.stop_for_fork()

    def abandon(self) -> Callable[[], None]:
        """In a forked child. What it returns closes the parent's file, and may wait for that."""
        self._has_ended = True  # so no lock is taken again, which a lost thread may hold
        return self._file.close if self._file else lambda: None

    def _make_seam(self) -> None:
        self._bytes_since_seam = 0
        # The time is taken afterwards, so that it is later than every record before the seam.
        ticks: list[int] = []
        self._queue.append(_Request(lambda file: file.pass_seam(min(ticks, default=now()))))
        ticks.append(now())
        self._on_seam()

    def _get_written(self) -> None:
        if not self._is_remote:
            self._write_all()
            if not self._leader:
                return
        if not (self._keeper.is_wanted or self._is_held or self._has_ended):
            self._keeper.start()
        elif len(self._queue) % _RECORDS_BETWEEN_TURNS == 0 and self._keeper_lacks_turns():
            sleep(0)

    def _keeper_lacks_turns(self) -> bool:
        """After each system call it waits 5 ms for the GIL, unless a thread lets go of that."""
        is_answering = self._file is not None and now() - self._file.written_at < _ANSWERING_NS
        return is_answering and self._waiting_bytes > _MOST_WAITING_BYTES // 64

    def _do_round(self) -> None:
        if self._leader and _has_stopped(self._leader):
            self.tell(lambda _: self._end(FileState.STOPPED))
        # Other hosts see only what the server has, and a full disk shows no sooner.
        if (
            self._is_remote
            and self._file
            and self._file.has_news
            and monotonic() >= self._next_sync
        ):
            self._next_sync = monotonic() + _SYNC_SECONDS
            self.tell(ChunkFile.sync)
        self._write_all()

    def _write_all(self) -> None:
        with self._lock:
            if self._is_writing or self._has_ended:
                return
            try:
                self._is_writing = True
                self._file = file = self._file or self._open_file()
                while self._queue and not self._has_ended:
                    self._write_some(file)
                self._waiting_bytes = 0  # without the GIL, threads can lose each other's sums
            except Exception as error:
                self._meet(error)
            finally:
                self._is_writing = False

    def _write_some(self, file: ChunkFile) -> None:
        """The records up to the next request, in few writes: after each it waits for the GIL."""
        streams: dict[Stream, list[bytes]] = collections.defaultdict(list)
        request = None
        for _ in range(min(len(self._queue), _MOST_RECORDS_AT_ONCE)):
            if isinstance(item := self._queue.popleft(), _Request):
                request = item
                break
            streams[item[0]].append(item[1])
        for stream in sorted(streams, key=lambda stream: _TURNS.get(stream.kind, 0)):
            file.write(stream, records := streams[stream])
            size = sum(map(len, records)) + _BYTES_AROUND_RECORD * len(records)
            self._waiting_bytes -= size
        if request:
            request.task(file)
            request.is_pending.release()
        elif file.needs_seam:  # as when many threads each fill little of a chunk
            self._make_seam()

    def _meet(self, error: Exception) -> None:
        code = error.errno if isinstance(error, OSError) else None
        # A signal handler can close the file and empty the queue in the middle of a write.
        is_closed = self._has_ended and isinstance(error, ValueError | IndexError)
        if not (code or is_closed or self._keeper.is_current):
            raise error  # the program's own, from a signal handler
        if not self._has_ended:
            self.error = code or errno.EIO
            self._end(FileState.FAILED)

    def _end(self, state: FileState) -> None:
        try:
            if self._file:
                with contextlib.closing(self._file):
                    self._file.set_state(state, self.error)
                    if self._is_remote:
                        self._file.sync()
        except (OSError, ValueError) as error:
            self.error = self.error or getattr(error, "errno", None) or errno.EIO
        self._has_ended = True
        self._queue.clear()
        self._keeper.stop()
