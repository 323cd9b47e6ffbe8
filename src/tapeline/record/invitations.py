"""Asks another process to join a recording, inside a message that it is sent anyway.

An environment variable would not reach a forkserver or a worker that runs already, and would
outlive the recording in those that it did reach. An invitation takes effect as it is unpickled.
"""

import functools
import operator
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from tapeline import system
from tapeline.record import notes
from tapeline.record.patches import ModulePatches, Patches
from tapeline.schema.layout import SKIPPED_SUFFIX

# Text, since a spawned process reads this before it has its parent's path, and must live on even if
# it cannot load tapeline.
_ACCEPT = """
import os, sys
own_path = sys.path
try:
    try:
        if "tapeline" not in sys.modules:
            sys.path = path
        from tapeline.record.joining import accept
    finally:
        sys.path = own_path
    accept(**terms)
except Exception as error:
    try:
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        with os.fdopen(os.open(str(os.getpid()).join(note), flags, 0o600), "w") as file:
            file.write(f"{sys.executable} could not join the recording ({type(error).__name__}). ")
            file.write("See that it can import tapeline, and write to the tape.")
    except (OSError, ValueError):
        pass
"""


class _Call:
    """Is unpickled as the result of this call."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self._call


class Invitation(NamedTuple):
    tape: str
    options: dict[str, Any]
    leader: str  # the file with whose recording the guest's ends, if any

    def around(self, message: object, **details: object) -> object:
        """What is unpickled as `message`, once the process has joined."""
        names = {
            "terms": {**self._asdict(), "parent": os.getpid(), **details},
            "path": list(sys.path),
            "note": (os.path.join(self.tape, f"{system.host_in_file_names()}-"), SKIPPED_SUFFIX),
        }
        return after_running(_ACCEPT, names, message)


def after_running(source: str, names: dict[str, Any], message: object) -> object:
    """What is unpickled as `message`, once `source` has run with these globals."""
    running = _Call(exec, _Call(compile, source, "<tapeline invitation>", "exec"), names)
    return _Call(operator.getitem, (running, message), 1)


class Envelope(Protocol):
    """An invitation of any kind."""

    def around(self, message: object, **details: object) -> object: ...


Invite = Callable[[], Envelope]


def spawn_invitations(invite: Invite) -> ModulePatches:
    """For each process that multiprocessing starts by spawn or forkserver."""
    return ModulePatches("multiprocessing.spawn", functools.partial(_invite_spawned, invite))


def _invite_spawned(invite: Invite, patches: Patches, spawn: ModuleType) -> None:
    def inviting(prepare: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **keywords: Any) -> Any:
            data = prepare(*args, **keywords)
            with notes.contained("follow a spawned process"):
                data["tapeline"] = invite().around(None, name=data["name"])  # a key that it ignores
            return data

        return wrapper

    patches.wrap(spawn, "get_preparation_data", inviting)
