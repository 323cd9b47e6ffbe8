import contextlib
import functools
import os
import shutil
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from tapeline.cli import child, closing, missed
from tapeline.errors import ArgumentError
from tapeline.record import destination, environment, folder, notes
from tapeline.record.config import Config, engine_of
from tapeline.record.engines import checks
from tapeline.record.engines.nvtx import NO_TAPE, check_tapeless
from tapeline.schema.layout import is_beside_process_file

_USAGE = "Give a script, -m module, or -- and a command: tapeline run train.py"
_REMEDY = "Choose another path with -o, or pass --force to replace it or --append to join it."


class RunCommand(TyperCommand):
    """Everything from the script, `-m` or `--` onwards is the program's, options included."""

    def parse_args(self, context: Any, args: list[str]) -> list[str]:
        takes_value = {
            name
            for option in self.params
            if not getattr(option, "is_flag", True)
            for name in option.opts
        }
        at = 0
        while at < len(args) and args[at].startswith("-") and not _starts_program(args[at]):
            at += 2 if args[at] in takes_value else 1
        context.meta["program"] = args[at:]
        return super().parse_args(context, args[:at])

    def collect_usage_pieces(self, context: Any) -> list[str]:
        return ["[OPTIONS] (script.py | -m module | -- command) [ARGS]"]


def _starts_program(argument: str) -> bool:
    return argument in ("--", "-") or argument.startswith(("-m", "-c"))


def _switch(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, show_default=not names)


def run(
    context: typer.Context,
    output: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", help="The tape, or a .json file for Perfetto. By default, a new name."
        ),
    ] = None,
    quiet: Annotated[bool, _switch("Print no summary.", "--quiet", "-q")] = False,
    force: Annotated[bool, _switch("Replace an existing tape.", "--force")] = False,
    append: Annotated[bool, _switch("Join an existing tape.", "--append")] = False,
    shapes: Annotated[bool, _switch("Input shapes and dtypes, and so FLOPs.")] = Config.shapes,
    stacks: Annotated[bool, _switch("Each operator's line and module.")] = Config.stacks,
    memory: Annotated[bool, _switch("Tensor allocations and frees.")] = Config.memory,
    sample: Annotated[bool, _switch("Python time, and garbage collections.")] = Config.sample,
    source: Annotated[bool, _switch("A copy of your source in the tape.")] = Config.source,
    calls: Annotated[bool, _switch("A span for every function call.")] = Config.calls,
    lines: Annotated[bool, _switch("Exact hits and time of each line.")] = Config.lines,
    paused: Annotated[bool, _switch("Wait for `tapeline resume`.", "--paused")] = Config.paused,
    steps: Annotated[
        str | None, typer.Option(metavar="A:B", help="Only these steps, as in 100:110.")
    ] = None,
    every: Annotated[
        int | None,
        typer.Option(metavar="N", help="One step in N in full. The others get times and samples."),
    ] = None,
    ring: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Keep each process's latest, as in 256MB.")
    ] = None,
    max_size: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="Stop when a process has written this much. 'unlimited' lifts the default bound: "
            "the latest events, in a tenth of the free disk and at most 4 GB a host.",
        ),
    ] = None,
    engine: Annotated[
        str, typer.Option(help="auto, native, kineto (torch's own profiler) or nvtx (no tape).")
    ] = Config.engine,
    gpu: Annotated[
        str, typer.Option(help="What times the GPU: auto, cupti, events or off.")
    ] = Config.gpu,
    nvtx: Annotated[bool, _switch("Send ranges to Nsight too.", "--nvtx")] = Config.nvtx,
) -> None:
    """Record a program, and every Python process that it starts. Then print the summary."""
    config = Config.from_dict({name: context.params[name] for name in Config().to_dict()})
    command, name = _command(context.meta["program"])
    checks.build_shims(config, quiet)
    if not engine_of(config).writes_tape:
        check_tapeless(output)
        variables = environment.for_command(NO_TAPE, config, os.environ)
        child.end_like(child.run_command(command, variables))
    existing = folder.Existing.chosen(force, append)
    with destination.claim(output or folder.new_path(name), config, existing, _REMEDY) as claimed:
        tape = claimed.tape
        if output is None and (config.paused or config.ring):
            notes.say(f"recording to {os.path.basename(tape)}" + ", paused" * config.paused)
        variables = environment.for_command(tape, claimed.config, os.environ)
        watch = functools.partial(missed.noting, tape=tape, aloud=quiet)
        code = child.run_command(command, variables, watch)
        is_empty = _is_empty(tape)
    # Nothing that happens from here on may change the exit status.
    with contextlib.suppress(KeyboardInterrupt, OSError, SystemExit):
        claimed.finish()
        _conclude(output or os.path.basename(tape), is_empty, quiet, is_named=output is not None)
    if output is None:
        with contextlib.suppress(OSError):
            os.rmdir(tape)  # if it is empty
    child.end_like(code)


def _command(program: list[str]) -> tuple[list[str], str]:
    """What to run, and a name for its tape."""
    first, rest = program[0] if program else "", program[1:]
    if not first or (first in ("--", "-m", "-c") and not rest):
        raise ArgumentError(f"There is nothing to run. {_USAGE}")
    if first == "--":
        if rest[0].endswith(".py") and not shutil.which(rest[0]):
            return _command(rest)
        if not shutil.which(rest[0]):
            raise ArgumentError(f"Cannot run {rest[0]}: there is no such command on the PATH.")
        return rest, Path(next((word for word in rest if word.endswith(".py")), rest[0])).stem
    if first.startswith("-"):
        return [sys.executable, *program], (first[2:] or rest[0]) if first[:2] == "-m" else "python"
    if not os.path.exists(first):
        hint = f"To run a command: tapeline run -- {first}" if shutil.which(first) else _USAGE
        raise ArgumentError(f"There is no script {first}. {hint}")
    return [sys.executable, *program], Path(first).stem or "python"


def _is_empty(tape: str) -> bool:
    with contextlib.suppress(OSError):
        return all(map(is_beside_process_file, os.listdir(tape)))
    return False


def _conclude(shown_path: str, is_empty: bool, quiet: bool, is_named: bool) -> None:
    if is_empty:
        return notes.say(
            "nothing was recorded: the command started no Python, or only with -S or with its "
            "environment replaced. Or else the tape's files were removed."
        )
    closing.tell_of(shown_path, quiet, is_named)
