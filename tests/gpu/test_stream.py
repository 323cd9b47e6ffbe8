"""Device work in a streamed file, on the simulated device."""

import pytest
from stream_support import assert_as_the_tape, keeping_the_tape
from support import perfetto, rows

from gpu.reading import Run, simulated_only

pytestmark = simulated_only

PROGRAM = """
    x = torch.ones(4, device="sim")
    if "{0}" == "cupti":
        torch.cuda.init()
    with tapeline.profile("t.json", gpu="{0}"):
        for _ in range(5):
            rig.work(x, 30)  # kernel
            rig.synchronize()
            tapeline.step()
        if "{0}" == "cupti":
            rig.launch(3, "graph")  # its kernels overlap
            rig.synchronize()
"""


@pytest.mark.parametrize(("mode", "part"), [("cupti", "cupti"), ("events", "sim")])
def test_work_keeps_its_launch_and_line(mode, part, shared):
    with keeping_the_tape():
        run = Run(".", PROGRAM.format(mode), part)
    trace = assert_as_the_tape()
    query = f"select dur_ns / 1e6 from spans where device > '' and line = {run.line('kernel')}"
    assert rows(trace, query) == [(pytest.approx(30, abs=5),)] * 5
    assert perfetto(shared, "t.json", "select count(*) n from flow")[0][0]["n"] >= 5
