"""Tries tapeline out in a process beside the job, so that the job neither waits nor fails."""

import ast
import os
import re
import shlex
from typing import Any

import tapeline
from tapeline.cli.attach.mailbox import script_with
from tapeline.cli.attach.target import Target, last_line
from tapeline.errors import RecordingError
from tapeline.record.config import Config
from tapeline.schema.layout import ATTACH_VERSION


class Preparer:
    """It also has the shim compiled, and does all that once for processes that are alike."""

    def __init__(self, config: Config, quiet: bool) -> None:
        self._options, self._quiet = config.to_dict(), quiet
        self._known: dict[str, dict[str, Any]] = {}

    def terms_for(self, target: Target, facts: dict[str, Any]) -> dict[str, Any]:
        if (key := repr(facts)) not in self._known:
            self._known[key] = self._rehearsed(target, facts)
        found, python = self._known[key], shlex.quote(facts["python"] or "python")
        whose = f"Process {target.pid}"
        if found["is_borrowed"] and not found.get("is_native"):
            raise RecordingError(
                f"{whose} cannot import tapeline. Install it with {python} -m pip, and attach "
                "again: the job need not restart."
            )
        if hiding := found.get("hiding"):
            raise RecordingError(
                f"{whose} has {hiding} in the place of a standard module that tapeline needs. "
                "Start the job with `tapeline run --paused`, which keeps the two apart."
            )
        if found.get("version") != ATTACH_VERSION or not found["is_native"]:
            raise RecordingError(
                f"{whose} has a tapeline in {found['package']} that this one cannot attach with. "
                f"Install this version with {python} -m pip."
            )
        if refusal := found.get("refusal"):
            raise RecordingError(refusal)
        kept = {name: found[name] for name in ("package", "why_no_shim")}
        return {**kept, "options": self._options}

    def _rehearsed(self, target: Target, facts: dict[str, Any]) -> dict[str, Any]:
        package = os.path.dirname(tapeline.__file__)
        terms = {
            "act": "rehearse",
            "facts": facts,
            "package": package,
            "options": self._options,
            "quiet": self._quiet,
        }
        # The messages about a compiler name these, and it is too late to set them for the job.
        tools = {name: os.environ[name] for name in ("CXX", "CUDA_HOME") if name in os.environ}
        tools["PATH"] = os.pathsep.join(
            filter(None, (target.environment().get("PATH"), os.environ.get("PATH")))
        )
        done = target.run_beside(facts["python"], script_with(terms), facts["variables"] | tools)
        # A sitecustomize may print too.
        if found := re.search(r"\{'package'.*\}$", done.stdout, re.M):
            return ast.literal_eval(found[0])
        if not target.is_running():
            raise target.ended()
        raise RecordingError(
            f"The Python of process {target.pid} could not load tapeline: "
            f"{last_line(done.stderr)}. See that {facts['python']} can import it."
        )
