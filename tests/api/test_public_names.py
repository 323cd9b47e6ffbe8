"""What programs may rely on. A line of public_names.txt may be added to, and never taken away."""

import enum
import inspect

import typer
from support import TESTS

import tapeline
from tapeline.cli.main import app
from tapeline.compat import autograd, profiler

MADE_BY_TAPELINE = ("Recording", "Trace", "ProfilerEvent")


def arguments(function):
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return ""
    bare = [one.replace(annotation=one.empty) for one in signature.parameters.values()]
    return str(inspect.Signature([one for one in bare if one.name != "self"]))


def names_in(module):
    for name in sorted(module.__all__):
        found = getattr(module, name)
        path = f"{module.__name__}.{name}"
        if not found.__module__.startswith("tapeline"):
            yield path
        elif isinstance(found, enum.EnumMeta):
            yield f"{path}: {' '.join(found.__members__)}"
        else:
            yield path + arguments(found) * (name not in MADE_BY_TAPELINE)
            is_ours = inspect.isclass(found) and not issubclass(found, Exception)
            for member, what in inspect.getmembers(found) if is_ours else ():
                if not member.startswith("_"):
                    yield f"{path}.{member}{arguments(what)}"


def commands():
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        flags = (flag for one in command.params for flag in (*one.opts, *one.secondary_opts))
        yield " ".join(["tapeline", name, *(flag for flag in flags if flag.startswith("-"))])


def test_the_public_names_are_those_listed(torch):
    found = [*names_in(tapeline), *names_in(profiler), *names_in(autograd), *commands()]
    assert found == (TESTS / "public_names.txt").read_text().splitlines()
