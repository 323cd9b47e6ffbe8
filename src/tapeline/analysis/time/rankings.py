"""Each thing that time can be ranked by."""

from collections.abc import Callable, Sequence
from typing import Any

from tapeline.analysis.device import time_by_kernel
from tapeline.analysis.time.classes import time_by_class
from tapeline.analysis.time.costs import CostsByPlace, costs_of
from tapeline.analysis.time.lines import time_by_function, time_by_line
from tapeline.analysis.time.made import where_made
from tapeline.analysis.time.modules import ModuleTime, time_by_module
from tapeline.analysis.time.operators import CostsByName, time_by_operator, time_by_shape
from tapeline.analysis.time.packages import time_by_package
from tapeline.analysis.time.threads import CostsByThread, time_by_thread
from tapeline.model.run import Run


def _modules(run: Run) -> list[ModuleTime]:
    made = where_made(run, also=[CostsByPlace()])
    return time_by_module(costs_of(run), run.events.modules, made)


# The flag says to go into libraries.
RANKINGS: dict[str, Callable[[Run, bool], Sequence[Any]]] = {
    "op": lambda run, _: time_by_operator(run.results(CostsByName())),
    "shape": lambda run, _: time_by_shape(run.results(CostsByName(by_shape=True))),
    "module": lambda run, _: _modules(run),
    "class": lambda run, _: time_by_class(costs_of(run), run.events.modules),
    "line": lambda run, library: time_by_line(costs_of(run), run.events.sources, library),
    "function": lambda run, library: time_by_function(costs_of(run), run.events.sources, library),
    "package": lambda run, _: time_by_package(run),
    "kernel": lambda run, _: time_by_kernel(run),
    "thread": lambda run, _: time_by_thread(run.results(CostsByThread())),
}
