"""The `%%tapeline` cell magic, which `%load_ext tapeline` adds to IPython and Jupyter."""

import argparse
import ast
import importlib
import keyword
import os
import shlex
from collections.abc import Callable
from dataclasses import fields
from typing import Any, NoReturn

from tapeline.api import recording
from tapeline.errors import ArgumentError, Error
from tapeline.record import folder, notes
from tapeline.record.config import Config
from tapeline.record.temporary import TemporaryTape

_HELP = """Record the cell, show its summary, and keep its Trace in a variable.

    %%tapeline [NAME] [-o PATH] [-q] [--force | --append] [options of `tapeline run`]

NAME is the variable, `tapeline_trace` by default. Without -o the tape is temporary.
"""


def register(shell: Any) -> None:
    def tapeline(line: str, cell: str) -> object:
        return _run_cell(shell, line, cell)

    tapeline.__doc__ = _HELP
    # Braces and dollars in a path are the user's text, and not expressions.
    magic = importlib.import_module("IPython.core.magic").no_var_expand(tapeline)
    shell.register_magic_function(magic, "cell")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ArgumentError(f"{message}. See %%tapeline? for the options.")


def _parse(line: str) -> argparse.Namespace:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("name", nargs="?", default="tapeline_trace")
    parser.add_argument("-o", "--output", type=os.path.expanduser)
    parser.add_argument("-q", "--quiet", action="store_true")
    parser.add_argument("--force", action="store_true")
    parser.add_argument("--append", action="store_true")
    for field in fields(Config):
        action = argparse.BooleanOptionalAction if isinstance(field.default, bool) else "store"
        parser.add_argument(
            f"--{field.name.replace('_', '-')}", action=action, default=field.default
        )
    try:
        words = shlex.split(line, comments=True)
    except ValueError as error:
        parser.error(str(error))
    options = parser.parse_args(words)
    if not options.name.isidentifier() or keyword.iskeyword(options.name):
        parser.error(f"{options.name} cannot name a variable. Give a tape's path with -o")
    return options


def _run_cell(shell: Any, line: str, cell: str) -> object:
    from tapeline.api.reading import load

    try:
        options = _parse(line)
        # Before the tape is made, so that a syntax error destroys no earlier recording.
        run = _compiled(shell, line, cell)
        config = Config(**{field.name: getattr(options, field.name) for field in fields(Config)})
        temporary = None if options.output else TemporaryTape()
        with folder.claim(
            temporary.path if temporary else options.output,
            folder.Existing.chosen(options.force, options.append),
            "Choose another path with -o, or pass --force to replace it.",
        ) as path:
            started = recording.start(path, config=config, append=True)
    except Error as error:
        # IPython prints this one without a traceback.
        raise importlib.import_module("IPython.core.error").UsageError(str(error)) from None
    notes.describe_process(name="The cell")
    try:
        return run()
    finally:
        # Also after an error or an interrupt, which is how a slow cell often ends.
        started.__exit__()
        with notes.contained("summarize the cell"):
            trace = temporary.keep_for(load(path)) if temporary else load(path)
            shell.user_ns[options.name] = trace
            if not options.quiet:
                importlib.import_module("IPython.display").display(trace.summary())


def _compiled(shell: Any, line: str, cell: str) -> Callable[[], object]:
    """Runs the cell among the user's variables, and returns its last expression's value."""
    # With the magic's own line as a comment, lines have the numbers that the editor shows.
    source = f"# %%tapeline {line}\n{shell.transform_cell(cell)}"
    name = shell.compile.cache(source, shell.execution_count)
    tree = shell.transform_ast(shell.compile.ast_parse(source, name))
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    codes = [shell.compile(tree, name, "exec")]
    if last:
        codes.append(shell.compile(ast.Expression(last.value), name, "eval"))
    return lambda: [eval(code, shell.user_global_ns, shell.user_ns) for code in codes][-1]
