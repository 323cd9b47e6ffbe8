"""Recording from inside a program: `profile`, `start` and `stop`."""

import os
from typing import TYPE_CHECKING, Any, Self, cast

from tapeline.errors import ArgumentError, RecordingError
from tapeline.escaping import printable
from tapeline.record import destination, folder, session
from tapeline.record.config import Config, engine_of
from tapeline.record.engines import checks, nvtx

if TYPE_CHECKING:
    from tapeline.api.reading import Trace

_REMEDY = "Choose another path, or pass force=True to replace it, append=True to join it."


class Recording:
    """A recording of this process and of its children. Made by `profile` and `start`."""

    def __init__(
        self, path: "str | os.PathLike[str] | None", config: Config, force: bool, append: bool
    ) -> None:
        self.config = config
        self._path = None if path is None else os.fspath(path)
        self._force, self._append = force, append
        self._started = False
        self._trace: Trace | None = None

    @property
    def path(self) -> str:
        """The tape's folder, or the JSON file."""
        if not engine_of(self.config).writes_tape:
            raise RecordingError('engine="nvtx" writes no tape. For both, use nvtx=True.')
        if self._path is None or not self._started:
            raise RecordingError("This recording has not started. Use it in a `with` statement.")
        return self._path

    @property
    def trace(self) -> "Trace":
        """What was recorded; while the recording runs, what it holds so far."""
        from tapeline.api.reading import load

        if session.is_open(self):
            session.finish_errands()
            return load(self.path)
        if not (self._trace or self._append):  # another job may go on for long
            folder.wait_for_workers(self.path)
        self._trace = self._trace or load(self.path)
        return self._trace

    def __enter__(self) -> Self:
        session.check_can_begin()
        checks.check_engine(self.config)
        if not engine_of(self.config).writes_tape:
            nvtx.check_tapeless(self._path)
            session.begin(session.Session(nvtx.NO_TAPE, self.config, owner=self))
        else:
            path = _temporary_tape() if self._path is None else self._path
            existing = folder.Existing.chosen(self._force, self._append)
            with destination.claim(path, self.config, existing, _REMEDY) as claimed:
                self._path = claimed.path
                session.begin(session.Session(claimed.tape, claimed.config, self, claimed))
        self._started, self._trace = True, None
        return self

    def __exit__(self, *exception: object) -> None:
        if session.is_open(self):
            session.end()

    def __repr__(self) -> str:
        return f"<tapeline.Recording of {printable(str(self._path))}>"


def profile(
    path: "str | os.PathLike[str] | None" = None,
    *,
    config: Config | None = None,
    force: bool = False,
    append: bool = False,
    **options: Any,
) -> Recording:
    """Record a `with` block into the tape at `path`, or as Chrome JSON if that ends in .json.

    Without a path the tape is temporary, and is removed when the program exits. `options` are
    fields of `Config`. An existing recording is replaced with `force` and joined with `append`.
    """
    if config is not None and not isinstance(config, Config):
        raise ArgumentError("config must be a tapeline.Config. Make one with Config.from_dict().")
    chosen = Config.from_dict({**(config.to_dict() if config else {}), **options})
    return Recording(path, chosen, force, append)


def start(path: "str | os.PathLike[str] | None" = None, **options: Any) -> Recording:
    """Record from now until `stop` or the program's end. Takes the arguments of `profile`."""
    return profile(path, **options).__enter__()


def stop() -> Recording:
    """Stop the recording that `start` began, and return it."""
    return cast(Recording, session.end())


def _temporary_tape() -> str:
    from tapeline.record.temporary import TemporaryTape

    tape = TemporaryTape()
    tape.keep_for(session)  # and so until the exit: the program may hold on to the path alone
    return tape.path
