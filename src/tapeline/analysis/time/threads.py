"""Which threads and streams took the time."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tapeline.analysis.time.causes import cause_name, causes_of
from tapeline.analysis.time.cores import WaitsForCores
from tapeline.events import NONE
from tapeline.events.nesting import at
from tapeline.events.sums import Sums, totals_by
from tapeline.events.traits import Trait
from tapeline.model.account.entries import Reason
from tapeline.model.account.tally import Tally
from tapeline.model.landmarks import Landmark
from tapeline.model.run import Reduction
from tapeline.model.skeleton import Skeleton
from tapeline.model.window import Need, Window


@dataclass(frozen=True)
class ThreadTime:
    process: int
    process_name: str | None
    rank: int | None
    tid: int | None
    thread: str | None
    spans: int
    busy_ns: int
    operator_ns: int
    python_ns: int | None
    wait_ns: int | None
    waits_ns: dict[str, int]  # as much of that as has a reason, the longest first
    starved_ns: int | None  # with no core, which the other times include
    device: str | None  # if it is a stream
    device_ns: int | None  # of the work that it launched, or that ran on it


_Partial = tuple[Tally, Sums, Sums]


@dataclass(frozen=True)
class CostsByThread(Reduction[_Partial, list[ThreadTime]]):
    needs = Need.ACCOUNT

    def reduce(self, window: Window) -> _Partial:
        structure, spans, entries = window.structure, window.spans, window.account
        is_real = ~structure.with_trait(Trait.WHOLE_PROFILE | Trait.DRAWN_OVER_STREAM | Trait.TURN)
        rows, work = np.flatnonzero(is_real & window.is_own), window.device_time
        launcher = np.full(len(spans), NONE)
        launcher[structure.launches.work] = structure.launches.launcher
        launched = work.chosen[launcher[work.chosen] != NONE]
        on_stream = spans.dur_ns[rows] * ~structure.is_on_host[rows]
        none = np.zeros(len(launched), np.int64)
        keys = {"in_span": at(is_real, entries.span), "cause": causes_of(window)["cause"]}
        sums = Sums(
            {"thread": spans.thread[np.append(rows, launcher[launched])]},
            spans=np.append(np.ones(len(rows), np.int64), none),
            on_stream_ns=np.append(spans.self_ns[rows] * (on_stream > 0), none),
            device_ns=np.append(on_stream * np.isin(rows, work.chosen), spans.dur_ns[launched]),
        )
        starved = WaitsForCores().reduce(window)[1].by("thread")
        return Tally.of(entries, window.units, keys), sums, starved

    def finish(self, partial: _Partial, skeleton: Skeleton) -> list[ThreadTime]:
        (tally, sums, starved), process, events = partial, skeleton.process, skeleton.events
        measured = tally.measured()
        busy_ns = totals_by(measured["thread"], measured["ns"] * measured["in_span"])
        spent: Counter[tuple[int, int]] = Counter()
        waits: defaultdict[int, Counter[str]] = defaultdict(Counter)
        for row in tally.filled().by("thread", "reason", "cause").rows():
            spent[row.thread, row.reason] += row.ns
            is_wait = row.ns and row.reason in (Reason.WAITING, Reason.IDLE)
            if is_wait and (name := cause_name(row.reason, row.cause)):
                waits[row.thread][name] += row.ns
        starved_ns = {row.thread: row.queued_ns + row.stolen_ns for row in starved.rows()}
        spans, on_stream_ns, device_ns = (
            totals_by(sums["thread"], n) for n in sums.values.values()
        )
        sampled = set(skeleton.landmarks.marks(Landmark.SAMPLED).thread.tolist())
        return [
            ThreadTime(
                process.process,
                process.name,
                process.rank,
                events.threads[thread].tid,
                events.threads[thread].name,
                spans[thread],
                busy_ns[thread] + on_stream_ns[thread],
                operator_ns=spent[thread, Reason.OPERATOR],
                python_ns=spent[thread, Reason.PYTHON]
                if thread in sampled and events.sees_operators(thread)
                else None,
                wait_ns=spent[thread, Reason.WAITING] + spent[thread, Reason.IDLE]
                if thread in sampled
                else None,
                waits_ns=dict(waits[thread].most_common()),
                starved_ns=starved_ns.get(thread),
                device=events.threads[thread].device,
                device_ns=device_ns[thread] or None,
            )
            for thread in sorted({*spans, *sampled})
        ]


def time_by_thread(processes: Sequence[list[ThreadTime]]) -> list[ThreadTime]:
    """How long each thread was inside spans, running Python and waiting; busiest first."""

    def order(row: ThreadTime) -> tuple[int, ...]:
        times = (-(ns or 0) for ns in (row.device_ns, row.busy_ns, row.python_ns))
        return *times, row.process, row.tid or 0

    return sorted((row for rows in processes for row in rows), key=order)
