"""One stretch of profiling: a recording of its own, or a part of one that runs already."""

import dataclasses
import itertools
import threading
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from tapeline import _native, system
from tapeline.api import recording
from tapeline.compat import _torch
from tapeline.compat._config import Request
from tapeline.errors import RecordingError, TraceError
from tapeline.record import annotations, notes, session
from tapeline.record.config import Config, engine_of, limit_of
from tapeline.record.engines.native import why_no_shim
from tapeline.record.temporary import TemporaryTape
from tapeline.schema.health import HealthCode
from tapeline.schema.layout import PROFILE_START_MARK, Limit

if TYPE_CHECKING:
    from tapeline.api.reading import Trace
    from tapeline.compat._events import Listing
    from tapeline.compat._excerpt import Excerpt

_STOP_MARK = "profiler stop"
# What a recording may collect more or less of, and still hold every operator.
_HARMLESS = ("shapes", "stacks", "memory", "sample", "source", "calls", "lines", "nvtx", "gpu")

lock = threading.RLock()
running: "Capture | None" = None
_numbers = itertools.count()


class Capture:
    """Runs from when it is made. `owner` names what made it, and so what may stop it."""

    def __init__(self, request: Request, owner: str) -> None:
        global running
        self.request, self.owner = request, owner
        self.threads = [threading.current_thread()]  # those that enabled it
        self.local = threading.local()
        self._number = next(_numbers)
        self._tape: TemporaryTape | None = None
        self._recording: recording.Recording | None = None
        with lock:
            if running:
                raise RecordingError(f"{running.owner} is profiling already. Stop that first.")
            config = _with_engine(request.recorder_config)
            # Taking over from `tapeline run` would leave a hole in its tape.
            if not engine_of(config).writes_tape:
                self._recording = recording.start(config=config)
            elif not _can_share(config):
                self._tape = TemporaryTape()
                self._recording = recording.start(self._tape.path, config=config)
            current = session.current()
            assert current
            self._file = Path(current.file)
            running = self
            _native.mark(PROFILE_START_MARK, number=self._number)

    def end_step(self) -> None:
        # Another's recording finds its own steps, of which these would be only a few.
        if self._recording:
            annotations.step()

    def stop(self) -> None:
        global running
        with lock:
            if running is not self:
                return
            running = None
            _native.mark(_STOP_MARK, number=self._number)
            if self._recording:
                self._recording.__exit__()
            elif self.request.device and (current := session.current()):
                current.flush_devices()

    @cached_property
    def trace(self) -> "Trace":
        from tapeline.api.reading import load

        return self._tape.keep_for(load(self._tape.path)) if self._tape else load(self._file.parent)

    @cached_property
    def excerpt(self) -> "Excerpt":
        from tapeline.compat._excerpt import Excerpt, time_of_mark
        from tapeline.readers.opening import open_trace

        _native.flush()
        events = open_trace(self._file)
        start_ns = time_of_mark(events, PROFILE_START_MARK, self._number)
        end_ns = time_of_mark(events, _STOP_MARK, self._number)
        process, harmless = events.processes[0], [HealthCode.LIVE]
        if start_ns is not None:
            harmless += [HealthCode.RING, HealthCode.PROCESSES_DROPPED]
        elif process.has_dropped_start and end_ns is not None:
            start_ns = process.horizon_ns
        else:
            raise TraceError(
                f"{self._file.parent} lacks this profile's start: its recording was paused, "
                "or had no room for it. Profile again."
            )
        for row in events.health:
            if row.code not in harmless:
                _torch.warn(f"The profile may be incomplete. {row.message}")
        return Excerpt(events, self.request, start_ns, end_ns or process.end_ns)

    @cached_property
    def listing(self) -> "Listing":
        from tapeline.compat._events import Listing

        return Listing(self.excerpt)


def _with_engine(config: Config) -> Config:
    """A program that asks for torch's profiler needs operators, and accepts what that costs."""
    if engine_of(config).is_a_preference and config.gpu != "events" and _lacks_shim():
        return dataclasses.replace(config, engine="kineto")
    return config


@cache
def _lacks_shim() -> bool:
    if reason := why_no_shim():
        notes.say(f"Using torch's own profiler, which is slower. {reason}")
    return bool(reason)


def _can_share(wanted: Config) -> bool:
    current = session.current()
    if not current or current.is_attached:  # which could end within the profile
        return False
    has = current.config.to_dict()
    if limit_of(current.config)[0] == Limit.UNLIMITED:
        has["max_size"] = None
    differences = [
        f"{name}={has[name]!r}"
        for name, value in wanted.to_dict().items()
        if has[name] != value
        and (name not in _HARMLESS or (value and name in ("shapes", "stacks", "memory")))
        and (name, has[name]) != ("engine", "native")
    ]
    if has["gpu"] == "off" and wanted.gpu != "off":
        differences.append("gpu='off'")
    if not differences and not _native.is_recording():
        differences.append("a pause")
    # There the operators are saved only when the recording ends.
    if _torch.is_profiling_itself():
        differences.append("torch's own profiler")
    if differences and current.owner:
        raise RecordingError(
            f"tapeline is recording to {current.tape} with {', '.join(differences)}, which cannot "
            "serve this profile. Stop that recording first, or change its options."
        )
    return not differences


def _forget_in_child() -> None:
    global lock, running
    lock, running = threading.RLock(), None


system.at_fork(after_in_child=_forget_in_child)
