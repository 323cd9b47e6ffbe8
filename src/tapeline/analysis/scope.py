"""The part of a trace that per-step figures describe."""

from dataclasses import dataclass, field

from tapeline.events import NONE
from tapeline.events.nesting import Intervals
from tapeline.model.landmarks import Crowd
from tapeline.model.run import Run
from tapeline.model.skeleton import Skeleton, recorded
from tapeline.model.units import Loop


@dataclass(frozen=True)
class Scope:
    """One loop's steps past warm-up. A trace with no steps is taken as one long step."""

    process: int
    thread: int
    index: int  # of the loop among its process's, or NONE
    times: Intervals = field(compare=False)
    loop: Loop | None = field(compare=False)

    @property
    def count(self) -> int:
        return len(self.times.start) if self.loop else 1

    @property
    def step_ns(self) -> int:
        return max(1, self.times.ns // self.count)


def scopes(run: Run) -> list[Scope]:
    """The main one first: that of the lowest rank, or the one that worked the longest."""
    found = [scope for skeleton in run.skeletons for scope in loop_scopes(skeleton)]
    if found:
        processes = run.events.processes
        return sorted(found, key=lambda s: (processes[s.process].rank or 0, -s.step_ns * s.count))
    busy_ns = {
        (one.process.process, thread): one.landmarks.total_ns(Crowd.OUTERMOST_OPERATOR, thread)
        for one in run.skeletons
        for thread in _leading_first(one)
        if not one.process.is_worker
    }
    process, thread = max(busy_ns, key=busy_ns.__getitem__, default=(0, 0))
    return [Scope(process, thread, NONE, recorded(run.events.processes[process]), None)]


def loop_scopes(skeleton: Skeleton) -> list[Scope]:
    loops = enumerate(skeleton.loops)
    return [Scope(loop.process, loop.thread, index, loop.steady, loop) for index, loop in loops]


def _leading_first(skeleton: Skeleton) -> list[int]:
    def order(thread: int) -> tuple[bool, int]:
        return not skeleton.events.is_main(thread), -skeleton.landmarks.total_ns(
            Crowd.RUNNING, thread
        )

    return sorted(skeleton.lives, key=order)


def steady_step_count(skeleton: Skeleton) -> int:
    """A ranking's figures per step are those of each process's main loop."""
    return len(skeleton.main_loop.steady.start) if skeleton.main_loop else 0


def per_step(total: int | None, steps: int) -> int | None:
    return (2 * total + steps) // (2 * steps) if total is not None and steps else None


def flop_rate(flops: int | None, ns: int | None) -> float | None:
    return flops / ns * 1e9 if flops and ns else None
