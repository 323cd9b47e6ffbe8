"""Has workers read the processes of a loaded tape, for a `Run` that would else read each itself.

Results refer to the trace's labels, frames and threads by index. So a worker gets those lists, and
the reader of one process's file as it was at loading. A tape that has grown since reads the same.
"""

import functools
import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import cloudpickle

from tapeline.events import Events
from tapeline.events.nesting import ALWAYS
from tapeline.execution import outcomes, pool
from tapeline.execution.task import Task
from tapeline.model.glossary import Glossary
from tapeline.model.run import Run
from tapeline.readers.tape import Tape


@dataclass(frozen=True)
class InWorkers:
    """The `Spread` of a tape."""

    tape: Tape
    ray: str | None

    def __call__(
        self, run: Run, work: Mapping[int, Callable[[Run], Any]], activity: str
    ) -> Iterator[tuple[int, Any]]:
        lists = _lists_of(run.events, self.tape)
        tasks = [
            _Unsent(self.tape.paths[process].absolute(), run, process, one, lists)
            for process, one in work.items()
        ]
        if not tasks or (self.ray is None and not pool.is_worthwhile(tasks)):
            return
        known = [*lists, *_made_anew(run)]
        for task, outcome in outcomes(tasks, self.ray, activity, cloudpickle.dumps(lists)):
            yield task.process, _loaded(outcome.get(), known)


def _lists_of(events: Events, tape: Tape) -> list[Any]:
    pools = events.threads, events.labels, events.modules, events.frames, events.devices
    about = events.processes, events.health, tape.processes, tape.health
    return [*pools, events.sources, *about, *events.processes]


def _made_anew(run: Run) -> list[Any]:
    """What each side has its own of."""
    return [ALWAYS, run.events, run.glossary, run]


@dataclass(eq=False)
class _Unsent(Task):
    """It is packed only as it is sent, so that few are in memory at once."""

    run: Run
    process: int
    work: Callable[[Run], Any]
    lists: list[Any]

    def do(self, shared: bytes) -> Any:
        return self._packed().do(shared)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Sent, tuple(vars(self._packed()).values())

    def _packed(self) -> "_Sent":
        run, process = self.run, self.process
        cuts = run.cuts(process) if run.cuts else None
        events = _dumped(run.events, self.lists, process)
        return _Sent(self.path, events, cuts, _dumped(self.work, [*self.lists, *_made_anew(run)]))


@dataclass(eq=False)
class _Sent(Task):
    events: bytes
    cuts: Any
    work: bytes

    def do(self, shared: bytes) -> bytes:
        lists, glossaries = _unpacked(shared)
        run = Run(_loaded(self.events, lists), None if self.cuts is None else lambda _: self.cuts)
        run.glossary = glossaries.setdefault(None, run.glossary)
        known = [*lists, *_made_anew(run)]
        return _dumped(_loaded(self.work, known)(run), known)


@functools.lru_cache(1)
def _unpacked(shared: bytes) -> tuple[list[Any], dict[None, Glossary]]:
    """And room for what the lists mean, which is worked out once for all of a worker's tasks."""
    return pickle.loads(shared), {}


class _OneReader(list[Any]):
    """A tape's readers, less all but one."""

    def __getitem__(self, process: Any) -> Any:
        (reader,) = self
        assert reader.number == process
        return reader


def _dumped(value: object, known: list[Any], process: int | None = None) -> bytes:
    """What is `known` goes by its place in that list. Events go with one process's reader."""
    places = {id(one): place for place, one in enumerate(known)}

    # Which also takes the closures and the types of rows that skeletons and results have.
    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, one: object) -> int | None:
            return len(known) - 1 if isinstance(one, Run) else places.get(id(one))

        def reducer_override(self, one: object) -> Any:
            if isinstance(one, Path):  # a node of Ray has another current folder
                return Path, (str(one.absolute()),)
            if not isinstance(one, Events):
                return super().reducer_override(one)
            kind, state = type(one), dict(vars(one))
            for name in vars(one):
                if isinstance(getattr(kind, name, None), cached_property):
                    del state[name]  # columns of all processes
            if isinstance(one, Tape) and process is not None:
                state |= {"_readers": _OneReader([one._readers[process]]), "paths": []}
            return object.__new__, (kind,), state

    Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def _loaded(data: bytes, known: list[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return known[place]

    return Unpickler(io.BytesIO(data)).load()
