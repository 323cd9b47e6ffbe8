"""Where each model was made and is called, which tells those of one class apart."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tapeline.analysis.time.lines import FileLine
from tapeline.events import NONE, Column, Events, Frame
from tapeline.model.blocks import Blocks
from tapeline.model.run import Reduction, Run
from tapeline.model.skeleton import Skeleton
from tapeline.model.window import Need, Window
from tapeline.schema.layout import Role


class Whence(NamedTuple):
    made: FileLine | None = None
    called: FileLine | None = None  # one line of the user's; there may be more


@dataclass(frozen=True)
class StacksOfModels(Reduction[Blocks, dict[str, int]]):
    """For each model, the stack on which most of its parameters were first allocated."""

    needs = Need.BLOCKS

    def reduce(self, window: Window) -> Blocks:
        blocks = window.blocks
        is_new = (blocks.made_ns != NONE) & (blocks.made_ns >= window.start_ns)
        return blocks.take(is_new & (blocks.role == Role.PARAMETER))

    def merge(self, earlier: Blocks, later: Blocks) -> Blocks:
        return Blocks.joined([earlier, later])

    def finish(self, partial: Blocks, skeleton: Skeleton) -> dict[str, int]:
        blocks = partial.take(np.argsort(partial.made_ns, kind="stable"))
        stacks = _first_stacks(blocks, skeleton.glossary.of_sites("moves_parameters")[blocks.stack])
        counts: defaultdict[str, Counter[int]] = defaultdict(Counter)
        for module, stack in zip(blocks.module.tolist(), stacks.tolist(), strict=True):
            if module and (stack := skeleton.glossary.sites[stack].opened):
                counts[skeleton.events.modules[module].model][stack] += 1
        return {model: count.most_common(1)[0][0] for model, count in counts.items()}


def _first_stacks(blocks: Blocks, is_moved: Column) -> Column:
    """`model.to()` copies a parameter and frees the old one before it goes on to the next."""
    stacks: Column = blocks.stack * ~is_moved
    freed = np.flatnonzero(blocks.freed_ns != NONE)
    freed = freed[np.argsort(blocks.freed_ns[freed], kind="stable")]
    moved = np.flatnonzero(is_moved)
    next_ns = np.append(blocks.made_ns[1:], np.iinfo(np.int64).max)
    following = blocks.freed_ns[freed].searchsorted(blocks.made_ns[moved])
    for row, index in zip(moved.tolist(), following.tolist(), strict=True):
        if index < len(freed) and blocks.freed_ns[old := freed[index]] <= next_ns[row]:
            stacks[row] = stacks[old]
    return stacks


def where_made(run: Run, also: Sequence[Reduction[Any, Any]] = ()) -> dict[str, Whence]:
    """By name, for the models that share their class with another.

    It is the innermost line that is not also on the way to the others; the user's, if any is.
    `also` are answered in the same pass.
    """
    peers = _peers(run.events)
    stacks: dict[str, int] = {}
    run.gather_each(dict.fromkeys(run.processes if peers else (), (StacksOfModels(), *also)))
    for process in run.processes if peers else ():
        stacks = run.result(StacksOfModels(), process) | stacks
    found, called = {}, _callers(run) if peers else {}
    for class_name, models in peers.items():
        chains = {one: _chain(run, stacks[one], class_name) for one in models if one in stacks}
        for model in models:
            made = _telling_line(chains.get(model, {}), list(chains.values()))
            found[model] = Whence(made, called.get(model))
    return found


def _callers(run: Run) -> dict[str, FileLine]:
    """Weights that are mapped from a file have no line, as with `from_pretrained`. A call has."""
    frames, sites, found = run.events.frames, run.glossary.sites, dict[str, FileLine]()
    outside = [0]  # for each frame, the user's innermost that is in no model
    for frame, site in zip(frames[1:], sites[1:], strict=True):
        outside.append(outside[frame.caller] if frame.module else site.own)
        if frame.module and outside[-1] and frame.function.endswith("forward"):
            caller = frames[outside[-1]]
            model = run.events.modules[frame.module].model
            found.setdefault(model, FileLine(caller.file, caller.line))
    return found


def _peers(events: Events) -> dict[str, list[str]]:
    found = defaultdict(list)
    for module in events.modules:
        if module.class_name and not module.path:
            found[module.class_name].append(module.model)
    return {name: models for name, models in found.items() if len(models) > 1}


def _chain(run: Run, stack: int, class_name: str) -> dict[FileLine, bool]:
    """The lines that led to the constructor, innermost first, and whether each is the user's."""
    sites = run.glossary.sites
    indices = [one for one in run.glossary.frames_of(stack) if sites[one].opened == one]
    frames: list[Frame] = [run.events.frames[index] for index in indices]
    inside = [n for n, frame in enumerate(frames, 1) if frame.function == f"{class_name}.__init__"]
    return {
        FileLine(frame.file, frame.line): sites[index].own == index
        for index, frame in list(zip(indices, frames, strict=True))[max(inside, default=0) :]
    }


def _telling_line(
    chain: dict[FileLine, bool], every: list[dict[FileLine, bool]]
) -> FileLine | None:
    others = [other for other in every if other != chain]

    def rank(line: FileLine) -> tuple[int, bool]:
        return sum(line in other for other in others), not chain[line]

    # A library's line that makes all of them, as on a thread that loads weights, tells nothing.
    telling = (line for line in chain if chain[line] or any(line not in one for one in others))
    return min(telling, key=rank, default=None)
