"""Follows all of a job's processes, and begins and ends the file."""

import contextlib
import errno
import itertools
import os
import time
from pathlib import Path

import orjson

from tapeline.errors import TraceError
from tapeline.liveness import is_being_written, pid_of_writer
from tapeline.readers.chrome.streamed import HealthRows
from tapeline.readers.tape import why_skipped
from tapeline.readers.tape.clock import start_times
from tapeline.readers.tape.file import FileHeader, MissingFileError
from tapeline.readers.tape.tail import FileTail
from tapeline.record import folder, notes, switch
from tapeline.schema import stream
from tapeline.schema.health import HealthCode
from tapeline.schema.layout import PROCESS_SUFFIX, SKIPPED_SUFFIX, FileState
from tapeline.scratch import owners
from tapeline.writers.chrome import text
from tapeline.writers.stream.bound import Bound, Reason
from tapeline.writers.stream.extras import event_of
from tapeline.writers.stream.file import GrowingFile
from tapeline.writers.stream.process import KINDS, OvertakenError, ProcessStream
from tapeline.writers.stream.tracks import made_up_ids
from tapeline.writers.timeline import fits_perfetto

_POLL_SECONDS = 0.04
_GRACE_SECONDS = 10  # after a signal to end
_AFTERWARDS_SECONDS = 1  # that an ended process is still looked at
_BYTES_TO_END = 4000


class JobStream:
    """Lives for as long as a process records into the tape, or one that asked for it may."""

    def __init__(self, file: GrowingFile, tape: str, bound: Bound) -> None:
        self._file, self._tape, self._bound = file, Path(tape), bound
        self._base_ns = time.time_ns()
        self._began = time.monotonic_ns()
        self._deadline = float("inf")
        self._streams: dict[str, ProcessStream] = {}  # by the name of the file
        self._last_live: dict[str, float] = {}
        self._ended: dict[str, tuple[FileHeader, object]] = {}  # and the parent's pid
        self._first_of_clock: dict[object, FileHeader] = {}
        self._pids: set[int] = set()
        self._spare_ids = made_up_ids()
        self._owner_pids: set[int] = set()
        self._cut: Reason | None = None

    def begin(self, owner: str) -> None:
        (self._tape.parent / (owner + stream.OWNER_SUFFIX)).touch()
        about = {"format": 1, "stream": self._tape.name}
        header = {"tapeline": about, "baseTimeNanoseconds": self._base_ns}
        start = self._instant(stream.START_EVENT, 0, args=header)
        self._file.begin(text.opening(orjson.dumps(header)), start)
        self._file.flush()

    def end_soon(self) -> None:
        self._deadline = min(self._deadline, time.monotonic() + _GRACE_SECONDS)

    def follow(self) -> None:
        while True:
            due = time.monotonic() + _POLL_SECONDS
            # Before the poll, so that it finds all that these processes have recorded.
            done, is_awaited = self._look_at_owners()
            is_last = not (is_awaited or self._is_recorded_into())
            if not self._cut:
                self._step(closes=not is_awaited and (is_last or bool(done)))
            if is_last or time.monotonic() > self._deadline:
                return  # the files of those that are done go with the tape
            for request in done:
                request.unlink(missing_ok=True)
            time.sleep(max(0, due - time.monotonic()))

    def _look_at_owners(self) -> tuple[list[Path], bool]:
        """The files of those that are done, and whether any other still runs."""
        done, is_awaited = [], False
        for file in self._tape.parent.glob("*"):
            if file.suffix in (stream.OWNER_SUFFIX, stream.DONE_SUFFIX):
                self._owner_pids.add(owners.pid_of(file.stem))
            if file.suffix == stream.DONE_SUFFIX:
                done.append(file)
            elif file.suffix == stream.OWNER_SUFFIX:
                is_awaited |= owners.has_ended(file.stem) is False
        return done, is_awaited

    def _is_recorded_into(self) -> bool:
        with contextlib.suppress(OSError):
            is_followed = not self._cut and any(
                one.tail.is_live and is_being_written(one.tail.path)
                for one in self._streams.values()
            )
            return is_followed or folder.is_in_use(str(self._tape))
        return False

    def _step(self, closes: bool) -> None:
        try:
            reason = self._advance()
            if time.monotonic() + _POLL_SECONDS * 2 > self._deadline:
                reason = Reason(HealthCode.WRITE_FAILED, "Its writer was told to end.")
            if (closes or self._file.ending) and not reason:
                self._file.ending = self._ending()
            self._file.flush()
        except (OvertakenError, MissingFileError):
            message = "Recording stopped, since its writer fell too far behind. Record to a tape."
            reason = Reason(HealthCode.WRITE_FAILED, message)
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            code = HealthCode.DISK_FULL if is_full else HealthCode.WRITE_FAILED
            reason = Reason(code, f"Recording stopped: {error.strerror}. The program ran on.")
            self._streams.clear()  # what they take for written is not
        except Exception as error:
            message = f"Recording stopped after a fault in tapeline: {notes.describe(error)}."
            reason = Reason(HealthCode.INTERNAL_ERROR, message)
        if reason:
            self._cut_off(reason)

    def _advance(self) -> Reason | None:
        if self._file.is_removed:
            return Reason(HealthCode.WRITE_FAILED, "The file was removed.")
        tape_bytes = self._find_processes()
        streams = self._streams.values()
        labels, kept = sum(one.labels for one in streams), sum(one.bytes_to_end for one in streams)
        room, reason = self._bound.room(self._file.size, tape_bytes, labels)
        most = self._file.size + room - kept - _BYTES_TO_END
        for name, one in list(self._streams.items()):
            # What pads the pages takes room too.
            try:
                if not one.advance(self._file, (most - self._file.size) * 9 // 10):
                    return reason
            except MissingFileError:
                if not one.has_ended:  # the job removes such files first, to stay within its bound
                    raise
            if not one.has_ended:
                self._last_live[name] = time.monotonic()
            elif time.monotonic() > self._last_live[name] + _AFTERWARDS_SECONDS:
                self._ended[name] = one.tail, one.parent_pid
                del self._streams[name], self._last_live[name]
        return None

    def _find_processes(self) -> int:
        """Returns the size of the tape."""
        found = []
        for name in os.listdir(self._tape):
            if name.endswith(PROCESS_SUFFIX) and not (name in self._streams or name in self._ended):
                with contextlib.suppress(TraceError):  # its header is still to come
                    found.append(FileTail(self._tape / name, KINDS))
        for tail in sorted(found, key=lambda tail: tail.start.wall_ns):
            if tail.start.tick:
                self._add(tail)
        return sum(header.least_bytes for header, _ in self._headers())

    def _add(self, tail: FileTail) -> None:
        first = self._first_of_clock.setdefault(tail.clock_id or tail.path, tail)
        start_ns = max(0, start_times([first, tail])[tail.path] - self._base_ns)
        pid = pid_of_writer(tail.path)
        if pid in self._pids or not fits_perfetto(pid):  # as after an exec
            pid = next(self._spare_ids)
        self._pids.add(pid)
        ids = itertools.chain([pid], self._spare_ids)
        self._streams[tail.path.name] = ProcessStream(tail, start_ns, ids)
        self._last_live[tail.path.name] = time.monotonic()

    def _headers(self) -> list[tuple[FileHeader, object]]:
        followed = [(one.tail, one.parent_pid) for one in self._streams.values()]
        return [*self._ended.values(), *followed]

    def _ending(self) -> bytes:
        """TRACE_END says that the program itself, whatever became of its children, ended well."""
        headers = [(pid_of_writer(one.path), one, up) for one, up in self._headers()]
        programs = [one for pid, one, _ in headers if pid in self._owner_pids] or [
            one for _, one, parent in headers if parent not in self._pids
        ]
        if any(one.state == FileState.RECORDING and not one.is_live for one in programs):
            return self._health() + text.closing({})
        end = self._instant(stream.END_EVENT, time.monotonic_ns() - self._began)
        return self._health() + end + text.closing({"displayTimeUnit": "ms"})

    def _cut_off(self, reason: Reason) -> None:
        """End the file, and spare the job the cost of a recording that goes nowhere."""
        self._cut = reason
        with contextlib.suppress(OSError):
            switch.turn(str(self._tape), False)
        for one in self._streams.values():
            with contextlib.suppress(Exception):
                one.cut_off(self._file)
        self._streams.clear()
        trailer = {"displayTimeUnit": "ms", stream.CUT_KEY: reason.message}
        self._file.ending = self._health() + text.closing(trailer)
        for _ in range(2):  # a failure drops the last events, and so makes room
            with contextlib.suppress(OSError):
                return self._file.flush()

    def _health(self) -> bytes:
        skipped = sorted(self._tape.glob(f"*{SKIPPED_SUFFIX}"))
        rows: list[tuple[str, int, str]] = [
            (HealthCode.NOT_RECORDED, 1, why_skipped(file)) for file in skipped
        ]
        rows += [(self._cut.code, 1, self._cut.message)] if self._cut else []
        return event_of(HealthRows(rows), 0) if rows else b""

    def _instant(self, name: str, time_ns: int, **more: object) -> bytes:
        about = {"name": name, "cat": stream.OWN_CATEGORY, "pid": 0, "tid": 0}
        return text.event(ph="i", s="g", **about, ts=text.timestamp(time_ns), **more)
