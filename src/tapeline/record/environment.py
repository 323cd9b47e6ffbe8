"""Recording that the environment asks for: by `tapeline run`, or by TAPELINE_TRACE."""

import json
import os
import re
import sys
from collections.abc import Mapping

from tapeline.errors import ArgumentError, Error
from tapeline.layout import SWITCH_SUFFIX, is_tape_file
from tapeline.record import folder, notes, process, session, torch_hooks
from tapeline.record.config import Config
from tapeline.system import has_live_writer

_TRACE = "TAPELINE_TRACE"
_OPTIONS = "TAPELINE_OPTIONS"
_RAY_SERVICE = re.compile(r"/ray/(_private|dashboard|autoscaler)/.*\.py$")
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
            config = _config_asked()
            torch_hooks.check_engine(config)
            remedy = f"Remove it, or set {_TRACE} to another path."
            tape = folder.prepare(tape, append=_may_join(tape), remedy=remedy)
            os.environ.update(_invitation(tape, config))
        session.begin(session.Session(tape, config))
    except (Error, ValueError) as error:
        notes.say(f"not recording. {error}")


def _config_asked() -> Config:
    try:
        options = json.loads(os.environ.get(_OPTIONS) or "{}")
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise ArgumentError(f'{_OPTIONS} must be a JSON object, such as {{"memory": false}}.')
    return Config.from_dict(options)


def _is_helper() -> bool:
    """tapeline's own command, Ray's services, or what cleans up after multiprocessing."""
    if sys.argv and _RAY_SERVICE.search(sys.argv[0]):
        return not process.is_ray_worker()
    return process.program_name() == "tapeline" or any(
        argument.startswith("from multiprocessing.resource_tracker ") for argument in sys.orig_argv
    )


def _may_join(tape: str) -> bool:
    """The ranks of one job all start with the same variable, and belong in one tape.

    So do Ray's workers, which come and go. Others leave a finished recording alone.
    """
    if process.is_ray_worker():
        return True
    try:
        names = [name for name in os.listdir(tape) if not name.startswith(".")]
    except OSError:
        names = []
    names = [name for name in names if not name.endswith(SWITCH_SUFFIX)]
    # Even with no file yet: another rank may make its own before we look again.
    files = [os.path.join(tape, name) for name in names if is_tape_file(name)]
    return not names or any(map(_is_being_written, files))


def _is_being_written(file: str) -> bool:
    try:
        # A file is empty for a moment before its writer locks it.
        return os.path.getsize(file) == 0 or has_live_writer(file)
    except OSError:
        return False
