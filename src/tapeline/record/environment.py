"""Recording that the environment asks for: by `tapeline run`, or by TAPELINE_TRACE."""

import json
import os
import sys
from collections.abc import Mapping

from tapeline.errors import Error
from tapeline.layout import has_live_writer, is_tape_file
from tapeline.record import folder, notes, process, session
from tapeline.record.config import Config

_TRACE = "TAPELINE_TRACE"
# Set once the tape is ready, so that descendants join it: {"tape": ..., "config": ...}.
_JOIN = "TAPELINE_JOIN"


def for_command(tape: str, config: Config, base: Mapping[str, str]) -> dict[str, str]:
    """An environment in which every Python process records into `tape`."""
    bootstrap = os.path.join(os.path.dirname(__file__), "bootstrap")
    path = os.pathsep.join(filter(None, (bootstrap, base.get("PYTHONPATH"))))
    return {**base, **_invitation(tape, config), "PYTHONPATH": path}


def _invitation(tape: str, config: Config) -> dict[str, str]:
    return {_TRACE: tape, _JOIN: json.dumps({"tape": tape, "config": config.to_dict()})}


def start_if_asked() -> None:
    tape = os.environ.get(_TRACE)
    if not tape or _is_helper():
        return
    try:
        invitation = json.loads(os.environ.get(_JOIN) or "{}")
        if invitation.get("tape") == tape:
            config = Config.from_dict(invitation["config"])
        else:
            config = Config()
            remedy = f"Remove it, or set {_TRACE} to another path."
            tape = folder.prepare(tape, append=_is_being_written(tape), remedy=remedy)
            os.environ.update(_invitation(tape, config))
        session.begin(session.Session(tape, config))
    except (Error, ValueError) as error:
        notes.say(f"not recording. {error}")


def _is_helper() -> bool:
    """tapeline's own command, or the process that cleans up after multiprocessing."""
    return process.program_name() == "tapeline" or any(
        argument.startswith("from multiprocessing.resource_tracker ") for argument in sys.orig_argv
    )


def _is_being_written(tape: str) -> bool:
    """The ranks of one job all start with the same variable, and belong in one tape."""
    try:
        names = os.listdir(tape)
    except OSError:
        return False
    return any(is_tape_file(name) and has_live_writer(os.path.join(tape, name)) for name in names)
