"""A loop that is ready and has no core."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from tapeline.analysis.findings.codes import FindingCode
from tapeline.analysis.findings.evidence import STARVED, Evidence, Finding, Location, Ranked, worst
from tapeline.analysis.scope import Scope
from tapeline.events import NONE
from tapeline.events.kinds import Kind
from tapeline.events.nesting import Intervals
from tapeline.events.sums import Sums
from tapeline.model.glossary import Place
from tapeline.model.run import Reduction
from tapeline.model.skeleton import Skeleton
from tapeline.model.units import MAIN_LOOP
from tapeline.model.window import Need, Window
from tapeline.units import plural, share

_FIRST = 100  # a share that ranks before any other


def short_of_cores(evidence: Evidence) -> Iterator[Ranked]:
    """One wait has one cause."""
    yield from list(_oversubscribed(evidence)) or _starved(evidence)


def _starved(evidence: Evidence) -> Iterator[Ranked]:
    """By others than the job itself."""
    if not evidence.is_starved or not (cores := evidence.cores):
        return
    quota = f" of {cores.quota_cores:g} cores" if cores.quota_cores else ""
    ns, why = max(
        (cores.neighbours_ns or 0, "Other programs hold its cores. Stop them, or give it its own."),
        (
            cores.throttled_ns or 0,
            f"Its cgroup's quota{quota} holds it back. Raise that, or use fewer threads.",
        ),
        (cores.stolen_ns or 0, "The hypervisor gives its cores to others. Use dedicated cores."),
    )
    if (cores.own_ns or 0) > cores.starved_ns / 2:
        return
    cost = evidence.exposed(cores.starved_ns - (cores.own_ns or 0))
    if cost >= STARVED / 2 * evidence.step_ns:
        message = f"The loop waits for a core {share(cores.starved_ns, cores.of_ns)} of the time. "
        message += f"{why} " * (ns > cost / 4) + "Until then, all other times are too long."
        evidence.claimed_idle_ns += cost
        yield (
            _FIRST * (evidence.scope.index <= MAIN_LOOP) + cost / cores.of_ns,
            Finding(FindingCode.STARVED, None, None, round(cost), None, message),
        )


@dataclass(frozen=True)
class _WaitsForCore(Reduction[Sums, Counter[Place]]):
    """The time in which the loop's thread was ready and did not run, in an operator or not."""

    scope: Scope
    needs = Need.NOTHING

    def reduce(self, window: Window) -> Sums:
        samples, structure = window.samples, window.structure
        # What ran during a wait's sample makes up for waits in the samples before it.
        samples = samples.read_only(weight_ns=samples.weight_ns * samples.running)
        is_mine = (samples.thread == self.scope.thread) & (structure.is_running == samples.running)
        samples = samples.take(is_mine & (self.scope.times.index_of(samples.time_ns) != NONE))
        place = window.glossary.place_of_site[samples.stack]
        return Sums({"place": place}, ns=samples.weight_ns - samples.cpu_ns)

    def finish(self, partial: Sums, skeleton: Skeleton) -> Counter[Place]:
        return Counter({skeleton.glossary.places[place]: ns for place, ns in partial.rows()})


def _oversubscribed(evidence: Evidence) -> Iterator[Ranked]:
    run, scope, main, cores = (
        evidence.run,
        evidence.scope,
        evidence.skeleton.process,
        evidence.cores,
    )
    if cores and cores.own_ns is not None and cores.own_ns <= cores.starved_ns / 2:
        return
    busy = 0.0
    on_host = [one for one in run.skeletons if one.process.host == main.host]
    for skeleton in on_host:
        process, counts = skeleton.process, skeleton.points(Kind.BUSY_THREADS)
        if len(values := counts.value[scope.times.index_of(counts.time_ns) != NONE]):
            # A process that lived for part of the time counts for that part.
            lived = scope.times.within(Intervals.of(process.start_ns, process.end_ns))
            busy += values.clip(0, 1e6).mean() * lived[0] / (scope.step_ns * scope.count)
    if not main.cores or busy <= main.cores + 0.5:
        return
    waits = run.result(_WaitsForCore(scope), scope.process)
    queued = waits.total() / scope.count
    if (cost := evidence.exposed(queued)) >= 0.2 * scope.step_ns:
        location, remedy = _fewer_threads(evidence, sum(bool(one.loops) for one in on_host))
        message = (
            f"About {busy:.0f} threads are busy on {plural(main.cores, 'core')}, and the loop "
            f"waits for a core {share(queued, scope.step_ns)} of the time. {remedy}"
        )
        evidence.claimed_idle_ns += cost
        location = location if location[0] else worst(waits.items())
        finding = Finding(FindingCode.OVERSUBSCRIBED, *location, round(cost), None, message)
        yield _FIRST * (scope.index <= MAIN_LOOP) + cost / scope.step_ns, finding


def _fewer_threads(evidence: Evidence, peers: int) -> tuple[Location, str]:
    """`peers` are the job's processes that share the cores and have loops."""
    process = evidence.skeleton.process
    fair, pool = max(1, (process.cores or 1) // max(1, peers)), process.torch_threads
    loader = max(process.loaders, key=lambda one: one.num_workers, default=None)
    workers = loader.num_workers if loader else 0
    if pool and pool.threads > 1 and pool.threads + workers > fair and pool.threads >= workers:
        remedy = (
            f"Call torch.set_num_threads({max(1, fair - workers)}); torch has {pool.threads} now."
        )
        return (pool.file, pool.line), remedy
    if loader and workers > max(1, fair - 1):
        return (
            loader.file,
            loader.line,
        ), f"Lower num_workers from {workers} to {max(1, fair - 1)}."
    if pool:
        return (None, None), "Start fewer threads or processes of your own."
    return (None, None), "Lower torch.set_num_threads(), OMP_NUM_THREADS or num_workers."
