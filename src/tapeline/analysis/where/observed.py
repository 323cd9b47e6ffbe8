"""How a process stands that was not recorded, from two looks at it and what it did between."""

from collections import Counter

from tapeline.analysis.time.causes import cause_name
from tapeline.analysis.where.recorded import IDLE_SHARE
from tapeline.analysis.where.rows import Place, Spot, Standing
from tapeline.analysis.where.stacks import Stacks
from tapeline.events import NONE
from tapeline.readers.running import Observed, ObservedThread
from tapeline.schema.layout import SampleReason


def standing_of(observed: Observed) -> Standing:
    stacks = Stacks(observed.events)
    standing = Standing(observed.process, [], is_recorded=False, problem=observed.problem)
    standing.spots = [_spot(standing, stacks, one, observed.for_ns) for one in observed.threads]
    is_quiet = observed.cpu_ns <= IDLE_SHARE * observed.for_ns
    if is_quiet and standing.spots and all(spot.is_blocked for spot in standing.spots):
        standing.idle_ns = observed.for_ns
    return standing


def _spot(standing: Standing, stacks: Stacks, thread: ObservedThread, for_ns: int) -> Spot:
    process = standing.process
    name = thread.name or f"thread {thread.tid}"
    place = Place(process.state, process.name, name, **stacks.fields(thread.stack))
    place.holds_gil, place.native = thread.holds_gil, thread.native
    if not standing.halt:
        place.is_waiting = not thread.is_active
        # The kernel was asked at other moments than the stack was read at.
        ((usual, count),) = Counter(thread.waits or [None]).most_common(1)
        is_steady = 2 * count > len(thread.waits) and not thread.has_moved
        if (usual == SampleReason.GIL and not thread.holds_gil) or (
            usual is not None and is_steady
        ):
            place.is_waiting, place.reason = True, cause_name(NONE, usual)
    if place.is_waiting and any("libtorch" in frame for frame in thread.native or ()):
        place.library = "torch"
        # DDP's own calls, and the `wait()` of an asynchronous one, have no frame of Python's.
        if any(frame.startswith("c10d::") for frame in thread.native or ()):
            place.collective = place.collective or "a collective"
    # A loop of quick collectives can be found in the same one twice.
    has_gone_on = place.collective and place.reason == "lock" and thread.has_woken
    still_ns = 0 if thread.has_moved or has_gone_on else for_ns
    return Spot(
        place, thread.tid, thread.tid == process.pid, still_ns, stacks.is_loading(thread.stack)
    )
