"""What Python was asked to run. The program can change `sys.argv`, and arguments can be secrets."""

import os
import re
import sys
from collections.abc import Sequence
from typing import NamedTuple

# Short options can be run together, up to one that takes a value.
_SHORT_OPTIONS = re.compile(r"-[^-cmWX]*([cmWX])(.*)", re.DOTALL)


class Invocation(NamedTuple):
    script: str = ""
    module: str = ""
    command: str = ""  # given with -c

    @property
    def name(self) -> str:
        return self.module or os.path.basename(self.script.rstrip(os.sep)) or "python"


def invocation(command_line: Sequence[str] = ()) -> Invocation:
    """By default, this process's."""
    words = iter((command_line or sys.orig_argv)[1:])
    for word in words:
        if word == "-" or not word.startswith("-") or word == "--":
            script = next(words, "") if word == "--" else word
            return Invocation(script="" if script == "-" else script)
        if options := _SHORT_OPTIONS.fullmatch(word):
            value = options[2] or next(words, "")
            if options[1] in "cm":
                return Invocation(module=value) if options[1] == "m" else Invocation(command=value)
        elif word == "--check-hash-based-pycs":
            next(words, "")
    return Invocation()
