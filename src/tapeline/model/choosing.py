"""Holds a selection against what a trace has, and puts what it chooses into words."""

from collections.abc import Iterable, Sequence
from numbers import Integral

from tapeline.errors import ArgumentError
from tapeline.events import Process
from tapeline.events.detail import without_timed_gaps
from tapeline.events.identity import rank_list
from tapeline.model.run import Run
from tapeline.model.selection import Selection
from tapeline.model.skeleton import unrecorded
from tapeline.model.units import Steps
from tapeline.units import plural

_MOST_LISTED = 8


def choose(
    run: Run,
    steps: str | None,
    process: int | None,
    time: str | None = None,
    name: str = "The trace",
    needs_events: bool = True,
) -> Selection:
    """Refuses steps or a process that are not there. `name` is what that calls the trace.

    Without `needs_events`, the rows will do that a ring keeps of the steps that it has dropped.
    """
    if process is not None:
        process = process_numbered(run.events.processes, process, name).process
    selection = Selection(steps, time, None if process is None else [process])
    if steps is not None and not chosen_steps(run, selection):
        loops = _deciding_loops(run, selection)
        is_own = any(loop.process == process for loop in loops) and len(run.events.processes) > 1
        whose = f"{name}'s process {process}" if is_own else name
        present = chosen_steps(run, Selection(processes=selection.processes))
        if not any(len(selection.timed_of(loop)) for loop in loops):
            raise no_such_steps(steps, present, whose)
        if needs_events:
            raise ArgumentError(
                f"{whose} has only the times of steps {steps}, in the table `steps`: their events "
                f"were dropped.{_others(present)}"
            )
    return selection


def _others(present: set[int]) -> str:
    """The latest apart, since a long list is cut at its end."""
    if not present:
        return ""
    before = next(number for number in range(max(present), -2, -1) if number not in present)
    early = {number for number in present if number < before}
    sets = (listed("step", numbers) for numbers in (present - early, early) if numbers)
    return f" Choose from {', or from '.join(sets)}."


def chosen_steps(run: Run, selection: Selection) -> set[int]:
    """The numbers of those whose events are there."""
    found: set[int] = set()
    for loop in _deciding_loops(run, selection):
        found.update(loop.numbers[selection.steps_of(loop)].tolist())
        timed = selection.timed_of(loop)
        dropped = unrecorded(without_timed_gaps(run.events.processes[loop.process]))
        found.update(timed.take(dropped.within(timed.times) == 0).numbers.tolist())
    return found


def _deciding_loops(run: Run, selection: Selection) -> list[Steps]:
    """A process with no steps, such as a loader's worker, follows those that have."""
    own = [loop for one in selection.among(run.processes) for loop in run.skeleton(one).all_loops]
    return own or run.all_loops


def no_such_steps(asked: str, numbers: Iterable[int], name: str = "The trace") -> ArgumentError:
    if present := set(numbers):
        there = f"{plural(len(present), 'step')}: {_ranges(present)}"
        return ArgumentError(f"There is nothing in steps {asked}. {name} has {there}.")
    return ArgumentError(
        f"{name} has no steps. Leave out --steps, or mark each step with tapeline.step()."
    )


def process_numbered(processes: Sequence[Process], number: int, name: str = "The trace") -> Process:
    if (
        isinstance(number, Integral)
        and not isinstance(number, bool)
        and 0 <= number < len(processes)
    ):
        return processes[number]
    raise ArgumentError(f"{name} has no process {number!r}. Choose from {choices(processes)}.")


def rank_numbered(processes: Sequence[Process], number: int) -> Process:
    """The process of that number, which must be a rank."""
    if (process := process_numbered(processes, number)).rank is not None:
        return process
    ranks = [one for one in processes if one.rank is not None]
    remedy = f"Choose from {choices(ranks)}." if ranks else "The trace has none."
    raise ArgumentError(f"Process {titled(process)} is no rank. {remedy}")


def counterpart(process: Process, others: Sequence[Process], name: str) -> int:
    """Its number in another run. Ranks start in any order, so a rank goes by its rank."""
    same = [one.process for one in others if one.rank == process.rank]
    if process.rank is None or process.process in same or all(one.rank is None for one in others):
        return process.process
    if not same:
        raise ArgumentError(
            f"Process {process.process} is rank {process.rank}, which {name} lacks. "
            "Choose a rank that both have."
        )
    return same[0]


def choices(processes: Sequence[Process]) -> str:
    """As in "0 (torchrun), 1 (rank 0, train.py)". Of many, the lowest ranks."""
    order = sorted(processes, key=lambda one: (one.rank is None, one.rank, one.process))
    shown = sorted(order[:_MOST_LISTED], key=lambda one: one.process)
    more = f", or {len(order) - len(shown):,} more in the table `processes`"
    return ", ".join(map(titled, shown)) + more * (len(order) > len(shown))


def titled(process: Process) -> str:
    """As in "2 (rank 0, train.py)"."""
    known = ", ".join(
        filter(None, (f"rank {process.rank}" * (process.rank is not None), process.name))
    )
    return f"{process.process} ({known})" if known else str(process.process)


def listed(noun: str, numbers: Iterable[int]) -> str:
    """As in "steps 0, 2-9"."""
    distinct = set(numbers)
    return f"{plural(len(distinct), noun).split()[1]} {_ranges(distinct)}"


def _ranges(numbers: Iterable[int]) -> str:
    return rank_list(numbers).partition(" ")[2]


def described(run: Run, selection: Selection) -> str | None:
    """As in "steps 3-5 of process 2 (rank 0, train.py)". None for everything."""
    parts = []
    if selection.steps is not None:
        numbers = chosen_steps(run, selection)
        parts.append(listed("step", numbers) if numbers else f"steps {selection.steps}")
    parts += [f"process {titled(run.events.processes[one])}" for one in selection.processes or ()]
    return " of ".join(parts) or None
