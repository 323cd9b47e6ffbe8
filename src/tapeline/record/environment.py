"""Recording that the environment asks for: by `tapeline run`, or by TAPELINE_TRACE."""

import json
import os
import re
import sys
from collections.abc import Mapping

from tapeline.errors import ArgumentError, Error
from tapeline.record import destination, folder, notes, process, session
from tapeline.record.config import Config
from tapeline.record.engines import checks
from tapeline.record.invocation import invocation
from tapeline.schema.health import HealthCode
from tapeline.schema.stream import is_stream_path

_TRACE = "TAPELINE_TRACE"
_OPTIONS = "TAPELINE_OPTIONS"
_RAY_SERVICE = re.compile(r"/ray/(_private|dashboard|autoscaler)/.*\.py$")
# Set once the tape is ready, so that descendants join it: {"tape": ..., "config": ...}.
_JOIN = "TAPELINE_JOIN"


def for_command(tape: str, config: Config, base: Mapping[str, str]) -> dict[str, str]:
    """An environment in which every Python process records into `tape`."""
    bootstrap = os.path.join(os.path.dirname(__file__), "bootstrap")
    path = os.pathsep.join(filter(None, (bootstrap, base.get("PYTHONPATH"))))
    # tapeline.pth looks for TAPELINE_RUN, and so reaches a Python whose PYTHONPATH was replaced.
    return {**base, **_invitation(tape, config), "PYTHONPATH": path, "TAPELINE_RUN": "1"}


def _invitation(tape: str, config: Config) -> dict[str, str]:
    return {_TRACE: tape, _JOIN: json.dumps({"tape": tape, "config": config.to_dict()})}


def start_if_asked() -> None:
    tape = os.environ.get(_TRACE)
    if not tape or _is_helper():
        return
    is_asked = False  # by the user, and not by a parent
    try:
        invitation = json.loads(os.environ.get(_JOIN) or "{}")
        if invitation.get("tape") == tape:
            return session.begin(session.Session(tape, Config.from_dict(invitation["config"])))
        is_asked, config = True, _config_asked()
        checks.check_engine(config)
        # Ray's workers come and go, and all belong to one job.
        is_ray = process.is_ray_worker()
        existing = (
            folder.Existing.JOIN_RANKS if process.launched_as() else folder.Existing.JOIN_GROUP
        )
        existing = folder.Existing.CONTINUE if is_ray else existing
        remedy = f"Remove it, or set {_TRACE} to another path."
        with destination.claim(tape, config, existing, remedy) as claimed:
            os.environ.update(_invitation(claimed.tape, claimed.config))
            held = None if is_ray else claimed
            session.begin(session.Session(claimed.tape, claimed.config, claimed=held))
    except Error as error:
        if isinstance(error, folder.UnwritableError) and is_asked and is_stream_path(tape):
            raise
        notes.say(f"not recording. {error}")
    except Exception as error:  # this runs inside the program's own import
        notes.say(f"not recording, after a fault in tapeline: {error!r}")


def note_subinterpreter() -> None:
    notes.report(
        HealthCode.SUBINTERPRETER,
        "The program made a subinterpreter. What ran in it is not recorded, but the rest is.",
    )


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
    return invocation().name == "tapeline" or any(
        argument.startswith("from multiprocessing.resource_tracker ") for argument in sys.orig_argv
    )
