"""A job's status as Prometheus's metrics. `docs/watch.md` lists them."""

from collections import Counter
from collections.abc import Iterable, Iterator

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from tapeline.analysis.findings.codes import FindingCode
from tapeline.analysis.watch.rows import NOTHING_YET, RUNNING, STATES, Member, Pace, Status, Stretch
from tapeline.escaping import printable
from tapeline.schema.health import HealthCode

MOST_MEMBERS, MOST_DEVICES, MOST_FINDINGS = 256, 1024, 10
_LONGEST_LABEL = 200
_WHO = ("rank", "process")

_Rows = Iterable[tuple[Iterable[object], float | None]]  # labels' values, and the value if known


class Metrics(Collector):
    """A scrape reads no tape. It gets the status that was last set here."""

    def __init__(self) -> None:
        self.status = NOTHING_YET

    def collect(self) -> Iterator[Metric]:
        status = self.status
        members = status.most_telling[:MOST_MEMBERS]
        families = [*_of_job(status), *_of_members(members)]
        if status.stretch:
            families += _of_stretch(status.stretch, members)
        return (family for family in families if family.samples)


def _family(
    name: str,
    meaning: str,
    labels: Iterable[str],
    rows: _Rows,
    kind: type[GaugeMetricFamily | CounterMetricFamily] = GaugeMetricFamily,
) -> Metric:
    family = kind(f"tapeline_{name}", meaning, labels=list(labels))
    # Prometheus refuses a series that comes twice, as two might once their labels are cut.
    distinct: dict[tuple[str, ...], float] = {}
    for values, value in rows:
        if value is not None:
            distinct.setdefault(tuple(map(_label, values)), value)
    for texts, value in distinct.items():
        family.add_metric(texts, value)
    return family


def _gauge(name: str, meaning: str, value: float | None) -> Metric:
    return _family(name, meaning, (), [((), value)])


def _label(value: object) -> str:
    return "" if value is None else printable(str(value))[-_LONGEST_LABEL:]


def _seconds(ns: int | None) -> float | None:
    return None if ns is None else ns / 1e9


def _who(member: Member) -> tuple[str, str]:
    """A rank keeps its series when it is restarted."""
    return _label(member.rank), _label(member.process if member.rank is None else None)


def _of_job(status: Status) -> Iterator[Metric]:
    states = (((state,), int(state == status.state)) for state in STATES)
    yield _family("state", "1 for the state that the job is in.", ["state"], states)
    yield _gauge("processes", "Recorded processes that run.", status.processes)
    yield _gauge("stalled_processes", "Processes whose next step is overdue.", len(status.stalled))
    counts = Counter(one.code for one in status.findings)
    by_code = (((code,), counts[code]) for code in FindingCode)
    yield _family("findings", "Findings that stand, by code.", ["code"], by_code)
    worst, place = status.findings[:MOST_FINDINGS], ("code", "file", "line")
    yield _family(
        "finding_cost_seconds",
        "The time that a finding's remedy would save in a step.",
        place,
        (((one.code, one.file, one.line), _seconds(one.cost_ns)) for one in worst),
    )
    yield _family(
        "finding_cost_bytes",
        "The memory that a finding is about.",
        place,
        (((one.code, one.file, one.line), one.cost_bytes) for one in worst),
    )
    known = (((one.code,), 1) for one in status.health if one.code in set(HealthCode))
    yield _family("health_problem", "1 for each thing that the recording lacks.", ["code"], known)


def _of_members(members: list[Member]) -> Iterator[Metric]:
    yield _family(
        "process_running",
        "1 while the process runs and has a recording.",
        _WHO,
        ((_who(one), int(one.state in RUNNING)) for one in members),
    )
    yield _family(
        "resident_memory_bytes",
        "The resident size of the process.",
        _WHO,
        ((_who(one), one.resident_bytes) for one in members if one.state in RUNNING),
    )
    paces = {_who(one): one.pace for one in members if one.pace}
    steps = {who: pace for who, pace in paces.items() if pace.unit == "step"}
    yield _family(
        "steps",
        "Steps that the program has finished.",
        _WHO,
        ((who, pace.count) for who, pace in steps.items()),
        CounterMetricFamily,
    )
    yield _family(
        "model_calls",
        "Calls of outermost modules, in a program whose steps are not counted.",
        _WHO,
        ((who, pace.count) for who, pace in paces.items() if who not in steps),
        CounterMetricFamily,
    )
    yield _durations(steps)
    yield _family(
        "step_usual_seconds",
        "The median time from one step or model call to the next, of the last 100.",
        _WHO,
        ((who, _seconds(pace.usual_ns)) for who, pace in paces.items()),
    )
    yield _family(
        "step_age_seconds",
        "The time since the last step or model call, while the process records.",
        _WHO,
        ((who, _seconds(pace.silent_ns)) for who, pace in paces.items()),
    )
    yield _family(
        "stalled",
        "1 while no step has ended for far longer than usual.",
        _WHO,
        ((who, int(pace.is_stalled)) for who, pace in paces.items()),
    )


def _durations(paces: dict[tuple[str, str], Pace]) -> Metric:
    meaning = "From the end of each step to the end of the next."
    family = SummaryMetricFamily("tapeline_step_duration_seconds", meaning, labels=_WHO)
    for who, pace in paces.items():
        if pace.timed is not None and pace.timed_ns is not None:
            family.add_metric(who, pace.timed, pace.timed_ns / 1e9)
    return family


def _of_stretch(stretch: Stretch, members: list[Member]) -> Iterator[Metric]:
    yield _gauge(
        "stretch_seconds", "The length of the stretch that was analysed.", _seconds(stretch.dur_ns)
    )
    yield _gauge(
        "stretch_age_seconds",
        "For how long the job has been recorded since.",
        _seconds(stretch.age_ns),
    )
    who = {one.process: _who(one) for one in members}
    held = [((*who[one.process], one.device), one) for one in stretch.tensors if one.process in who]
    labels, held = (*_WHO, "device"), held[:MOST_DEVICES]
    yield _family(
        "tensor_memory_bytes",
        "Tensors that were alive at the end of the stretch.",
        labels,
        ((key, one.bytes) for key, one in held),
    )
    yield _family(
        "tensor_memory_peak_bytes",
        "The most bytes of tensors that were alive within the stretch.",
        labels,
        ((key, one.peak_bytes) for key, one in held),
    )
    step = stretch.step
    per, within = ("step", "a mean step") if stretch.per_step else ("stretch", "the whole stretch")
    yield _family(
        f"{per}_line_seconds",
        f"The time of the costliest lines in {within}.",
        ("file", "line", "on"),
        (
            ((row.file, row.line, on), _seconds(ns))
            for row in stretch.lines
            for on, ns in (("host", row.self_ns), ("device", row.device_ns))
        ),
    )
    yield _family(
        f"{per}_module_seconds",
        f"The time of the costliest layers in {within}.",
        ("model", "module", "on"),
        (
            ((row.model, row.module, on), _seconds(ns))
            for row in stretch.modules
            for on, ns in (("host", row.total_ns), ("device", row.device_ns))
        ),
    )
    if not step:
        return
    yield _family(
        "step_phase_seconds",
        "The parts of a mean step of the stretch, without what recording cost.",
        ["phase"],
        (((phase,), _seconds(ns)) for phase, ns in step.parts_ns.items()),
    )
    yield _gauge("step_items", "The items in a mean step of the stretch.", step.items)
    ranks = {one.rank for one in members}
    yield _family(
        "step_wait_seconds",
        "For how long a rank waits for the others in a mean step of the stretch.",
        ["rank"],
        (((row.rank,), _seconds(row.wait_ns)) for row in stretch.ranks if row.rank in ranks),
    )
