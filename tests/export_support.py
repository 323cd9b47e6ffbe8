"""Traces with chosen times, which the tests of export share."""

from tapeline.api.reading import Trace
from tapeline.events import NONE, Events, Flows, Label, Points, Process, Spans, Thread
from tapeline.events.kinds import FLOW_KINDS
from tapeline.model.job.loading import as_one_job


def span(label, start, end, parent=NONE, **columns):
    label = Label("user", label) if isinstance(label, str) else label
    given = {"label": label, "start_ns": start, "dur_ns": end - start, "parent": parent}
    return {"thread": 0, "stack": 0, "flags": 0, "link": 0, **given, **columns}


def made(spans, *, processes=None, threads=None, frames=(), flows=(), points=(), samples=None):
    """`flows` are (source, target, kind), and `points` are (label, time, value) on thread 0."""
    events = Events()
    events.processes = processes or [Process(0, pid=10, name="train")]
    for thread in threads or [Thread(0, 10, "main")]:
        events.threads.add(thread)
    for frame in frames:
        events.frames.add(frame)
    spans = [{**one, "label": events.labels.add(one["label"])} for one in spans]
    for one in spans:
        one["self_ns"] = one["dur_ns"]
        if one["parent"] != NONE:
            spans[one["parent"]]["self_ns"] -= one["dur_ns"]
    if spans:
        events.spans = Spans.of(len(spans), **{key: [s[key] for s in spans] for key in spans[0]})
    if flows:
        source, target, kinds = zip(*flows, strict=True)
        events.flows = Flows.of(source=source, target=target, kind=[*map(FLOW_KINDS.index, kinds)])
    if points:
        labels, times, values = zip(*points, strict=True)
        labels = [events.labels.add(label) for label in labels]
        events.points = Points.of(len(points), label=labels, time_ns=times, value=values)
    if samples is not None:
        events.samples = samples
    return Trace(events, "made")


def cut_at(trace, times):
    """A new reading of the same events."""
    again = Trace(trace._events, trace.path)
    again._run = as_one_job(trace._events, lambda _: sorted(set(times)))
    return again


def gpu_trace():
    """Three steps of 1 µs. Each launches a kernel, which runs a step later."""
    spans = [span("loop", 0, 3000)]
    for step, at in enumerate((0, 1000, 2000)):
        spans.append(span(Label("op", f"host{step}"), at + 100, at + 900, parent=0))
        spans.append(span(Label("runtime", f"launch{step}"), at + 200, at + 250, len(spans) - 1))
    for step, at in enumerate((0, 1000, 2000)):
        spans.append(span(Label("kernel", f"kernel{step}"), at + 1200, at + 1500, thread=1))
    spans.append(span("fetch", 1200, 1400, thread=2))
    return made(
        spans,
        processes=[
            Process(0, pid=10, name="train", end_ns=3500),
            Process(1, pid=11, name="worker", is_worker=True),
        ],
        threads=[Thread(0, 10, "main"), Thread(0, 7, None, "cuda:0", 7), Thread(1, 11, "main")],
        flows=[(2, 7, "launch"), (4, 8, "launch"), (6, 9, "launch")],
        points=[(Label("step", "step"), end, 0) for end in (1000, 2000, 3000)],
    )
