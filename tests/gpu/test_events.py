"""Device events on the simulated device, and devices that the program registers."""

import threading
import time

import pytest
from support import MS, column, refusal, rows

import tapeline
from gpu.reading import Run, simulated_only
from tapeline.record import devices

pytestmark = simulated_only

PROGRAM = """
    count = lambda name: rig.setting(f"sim_{name}").value
    x, y = torch.ones(4, device="sim:0"), torch.ones(4, device="sim:1")

    with tapeline.profile("pool.tape", shapes=False):
        waits = count("waits")
        for _ in range(1000):
            rig.work(x, 0.01)
            if _ % 20 == 0:
                time.sleep(0.002)
        facts["waits"] = count("waits") - waits
        rig.work(x, 1500)
        rig.work(y, 1500)
        rig.work(y, 30)  # second device
    facts["made"], facts["recorded"] = count("events_made"), count("events_recorded")

    with tapeline.profile("capture.tape"):
        rig.work(x, 1)
        rig.setting("sim_is_capturing").value = 1
        time.sleep(0.01)
        x.exp()
        rig.setting("sim_is_capturing").value = 0
        x.sin()
    facts["in_capture"] = count("events_in_capture")

    with tapeline.profile("off.tape", gpu="off"):
        recorded = count("events_recorded")
        x.exp()
        facts["recorded_while_off"] = count("events_recorded") - recorded

    with tapeline.profile("fork.tape"):
        x.exp()
        if not os.fork():
            torch.ones(2).cos()
            tapeline.stop()
            os._exit(0)
        facts["child"] = os.wait()[1]
        x.sin()

    with tapeline.profile("steps.tape", steps="2:4"):
        waits = count("waits")
        for step in range(6):
            rig.work(x, 1)
            tapeline.step()
        facts["waits_in_steps"] = count("waits") - waits

    with tapeline.profile("every.tape", every=5):
        waits, recorded = count("waits"), count("events_recorded")
        for step in range(20):
            rig.work(x, 20)
            tapeline.step()
        facts["waits_in_every"] = count("waits") - waits
        facts["recorded_in_every"] = count("events_recorded") - recorded
    rig.synchronize()

    with tapeline.profile("fault.tape"):
        rig.setting("sim_events_fail").value = 1
        facts["result"] = (x + x).sum().item()
        rig.setting("sim_events_fail").value = 0

    for ppm in (5000, -5000):
        rig.synchronize()
        rig.setting("sim_clock_error_ppm").value = ppm
        with tapeline.profile(f"drift{ppm}.tape"):
            for _ in range(130):
                rig.work(x, 5)
                rig.synchronize()
                tapeline.mark("done")
                x.exp()
                time.sleep(0.004)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("events"), PROGRAM, "sim")


def test_events_are_reused_and_nothing_waits_for_the_device(run):
    assert len(run.read("pool.tape").named("rig::work")) == 2 * 1003
    assert run.facts["recorded"] > 2000
    assert run.facts["made"] < run.facts["recorded"] / 2
    assert run.facts["waits"] == run.facts["waits_in_steps"] == 0


def test_each_device_has_its_own_clock(run):
    tape = run.read("pool.tape")
    (span,) = tape.at(run.line("second device"))
    assert (span.device, span.ms) == ("sim:1", pytest.approx(30, rel=0.05))
    earlier = tape.work[tape.work.index(span) - 1]
    assert span.start_ns == pytest.approx(earlier.launcher.start_ns + 1500 * MS, abs=50 * MS)


def test_no_event_is_touched_while_a_graph_is_captured(run):
    assert run.facts["in_capture"] == 0
    assert [span.name for span in run.read("capture.tape").work] == ["rig::work", "aten::sin"]


def test_off_records_no_event(run):
    assert run.facts["recorded_while_off"] == 0
    assert run.read("off.tape").work == []


def test_a_forked_child_leaves_the_device_to_its_parent(run):
    tape = run.read("fork.tape")
    assert run.facts["child"] == 0
    assert [span.name for span in tape.work] == ["aten::exp", "aten::sin"]
    assert tape.named("aten::cos")


def test_only_the_chosen_steps_are_timed(run):
    assert [span.launcher.name for span in run.read("steps.tape").work] == ["rig::work"] * 2


def test_only_steps_in_full_are_timed_and_none_waits(run):
    assert (run.facts["waits_in_every"], run.facts["recorded_in_every"]) == (0, 2 * 5)
    assert [span.name for span in run.read("every.tape").work] == ["rig::work"] * 5
    # The host is done long before the device, so its times of the other steps say nothing.
    steps = tapeline.load(run.folder / "every.tape").summary().data["steps"]
    assert steps["median_ns"] == pytest.approx(20 * MS, rel=0.2)


def test_a_device_that_fails_is_reported_and_the_program_goes_on(run):
    assert run.facts["result"] == 8
    assert "fell off the bus" in run.read("fault.tape").health["no_device_time"].message


@pytest.mark.parametrize("ppm", [5000, -5000])
def test_a_clock_that_drifts_is_followed(run, ppm):
    """Left alone, it would be 6 ms out by the end."""
    tape = run.read(f"drift{ppm}.tape")
    work = [span for span in tape.work if span.name == "rig::work"][-30:]
    marks = tape.points("done")[-30:]
    assert min(span.start_ns - span.launcher.start_ns for span in work) == pytest.approx(0, abs=MS)
    assert min(mark.time_ns - span.end_ns for span, mark in zip(work, marks, strict=True)) > -MS


def test_the_tables_show_the_work(run):
    trace = tapeline.load(run.folder / "pool.tape")
    assert column(trace, "select device from device_time order by 1") == ["sim:0", "sim:1"]
    on_line = f"select device_ns from lines where line = {run.line('second device')}"
    assert column(trace, on_line) == [pytest.approx(30 * MS, rel=0.05)]
    assert rows(trace, "select distinct category from spans where kind = 'kernel'") == [
        ("device_events",)
    ]


class Queue:
    """A device outside torch, whose one stream is a timetable."""

    def __init__(self):
        self.busy_until, self.calls = 0, []

    def run(self, ms):
        self.busy_until = max(self.busy_until, time.monotonic()) + ms / 1000

    def record(self, index):
        self.run(0)
        return self.busy_until

    def is_finished(self, event):
        return time.monotonic() >= event

    def elapsed(self, start, end):
        return (end - start) * 1000

    def synchronize(self, index):
        time.sleep(max(self.busy_until - time.monotonic(), 0))


@pytest.fixture(autouse=True)
def _no_device_stays_registered(monkeypatch):
    monkeypatch.setattr(devices, "registered", {})


def test_a_registered_device_times_the_innermost_spans():
    queue = Queue()
    queue.current, queue.stream = lambda: 3, lambda index: 10 + index
    with tapeline.profile() as recording:
        tapeline.register_device("dsp", queue)
        queue.run(1500)
        with tapeline.span("step"):
            with tapeline.span("encode"):
                queue.run(20)
            with tapeline.span("decode"):
                queue.run(10)
    work = """select work.name, work.device, work.stream, round(work.dur_ns / 1e6), host.name
        from flows join spans work on work.id = to_id join spans host on host.id = from_id
        order by work.start_ns"""
    assert rows(recording.trace, work) == [
        ("encode", "dsp:3", 13, 20, "encode"),
        ("decode", "dsp:3", 13, 10, "decode"),
    ]


def test_hooks_that_release_the_gil_and_open_spans_serve_many_threads():
    class Busy(Queue):
        def record(self, index):
            with tapeline.span("inside the hook"):
                time.sleep(0.0001)
            return time.monotonic()

    def work():
        for _ in range(30):
            with tapeline.span("job"):
                pass

    tapeline.register_device("dsp", Busy())
    with tapeline.profile(gpu="events") as recording:
        threads = [threading.Thread(target=work) for _ in range(4)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
    launched = "select name from spans where id in (select to_id from flows)"
    assert column(recording.trace, launched) == ["job"] * 120


@pytest.mark.parametrize(
    ("method", "hook", "message"),
    [
        ("record", lambda index: 1 / 0, "record() raised ZeroDivisionError"),
        ("elapsed", lambda start, end: float("nan"), "nan is not a time"),
        ("stream", lambda index: "main", "stream() raised ValueError"),
        ("enabled", lambda: False, None),
    ],
)
def test_a_faulty_or_disabled_device_gives_no_work(method, hook, message):
    queue = Queue()
    setattr(queue, method, hook)
    tapeline.register_device("dsp", queue)
    with tapeline.profile() as recording, tapeline.span("job"):
        pass
    assert column(recording.trace, "select kind from spans where name = 'job'") == ["user"]
    found = column(recording.trace, "select message from health")
    assert [message in one for one in found] == ([True] if message else [])


def test_bad_registrations_are_refused():
    with pytest.raises(tapeline.Error, match=r"lack record\(\), is_finished\(\)"):
        tapeline.register_device("dsp", object())
    with pytest.raises(tapeline.Error, match="Give its type in letters"):
        tapeline.register_device("dsp:0", Queue())
    tapeline.register_device("dsp", Queue())
    with pytest.raises(tapeline.Error, match="registered already"):
        tapeline.register_device("dsp", Queue())


@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize(
    ("mode", "reason"),
    [("events", "torch has no GPU"), ("cupti", "no NVIDIA driver"), ("fast", "Choose from auto")],
)
def test_a_mode_that_the_machine_cannot_give_is_an_error(mode, reason, script, tmp_path):
    assert reason in refusal("run", "--gpu", mode, script("pass"))
    with pytest.raises(tapeline.Error, match=reason):
        tapeline.start("run.tape", gpu=mode)
    assert not list(tmp_path.glob("*.tape"))
