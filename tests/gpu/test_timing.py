"""What CUPTI and device events both must get right, on the simulated device or on a real one."""

import statistics

import pytest
from support import MS

from gpu.reading import Run

pytestmark = pytest.mark.alone
PROGRAM = """
    rig.start_cuda()

    class Layer(torch.nn.Module):
        def __init__(self, *ms):
            super().__init__()
            self.ms = ms

        def forward(self, x):
            return rig.Slow.apply(x, *self.ms)

    model = torch.nn.Sequential(Layer(4, 12), Layer(8, 6))
    x = torch.ones(4, device=rig.DEVICE)
    side = torch.Stream(rig.DEVICE)
    model(x.clone().requires_grad_()).sum().backward()

    for mode in ("cupti", "events"):
        with tapeline.profile(f"{mode}.tape", gpu=mode):
            # The host gets ahead, so that no event waits for it, however busy the machine is.
            rig.work(x, 300)
            for _ in range(3):
                rig.work(x, 20)  # long
                rig.work(x, 10)  # middle
                rig.work(x, 5)  # short
                model(x.clone().requires_grad_()).sum().backward()
            x.view(2, 2).t().detach()  # views
            torch.ones(4).exp()  # on the host
            tapeline.mark("queued")
            rig.synchronize()
            tapeline.mark("done")

            rig.work(x, 200)  # main stream
            with side:
                rig.work(x, 100)  # side stream
            rig.synchronize()
            rig.work(x, 50)  # still running at the stop
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("timing"), PROGRAM, "cupti")


@pytest.fixture(scope="module", params=["cupti", "events"])
def tape(run, request):
    return run.read(f"{request.param}.tape")


@pytest.mark.parametrize(("marker", "ms"), [("long", 20), ("middle", 10), ("short", 5)])
def test_planted_times_come_back_on_their_lines(run, tape, marker, ms):
    work = tape.at(run.line(marker))
    assert [span.launcher.name for span in work] == ["rig::work"] * 3
    assert statistics.median(span.ms for span in work) == pytest.approx(ms, rel=0.05)
    assert tape.health == {}


def test_work_has_the_module_and_phase_of_what_launched_it(tape):
    times = {}
    for span in tape.work:
        if span.module is not None and span.ms > 1:
            times.setdefault((span.module, span.phase), []).append(span.ms)
    assert {key: statistics.median(found) for key, found in times.items()} == pytest.approx(
        {("0", "forward"): 4, ("0", "backward"): 12, ("1", "forward"): 8, ("1", "backward"): 6},
        rel=0.05,
    )


def test_work_is_on_the_hosts_clock(tape):
    ((queued,), (done,)) = tape.points("queued"), tape.points("done")
    before = [span for span in tape.work if span.launcher.start_ns < queued.time_ns]
    assert all(span.start_ns > span.launcher.start_ns - MS / 10 for span in tape.work)
    assert max(span.end_ns for span in before) < done.time_ns + MS / 10
    assert before[-1].end_ns - before[0].start_ns > 490 * MS


def test_views_and_the_hosts_operators_are_no_device_work(run, tape):
    assert tape.at(run.line("views")) == tape.at(run.line("on the host")) == []


def test_streams_are_told_apart_and_overlap(run, tape):
    (main,), (side,) = tape.at(run.line("main stream")), tape.at(run.line("side stream"))
    assert main.device == side.device
    assert main.stream != side.stream
    assert side.start_ns < main.end_ns


def test_stopping_waits_for_queued_work(run, tape):
    (last,) = tape.at(run.line("still running at the stop"))
    assert last.ms > 47
