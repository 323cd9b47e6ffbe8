"""`%%tapeline`, in a real kernel."""

import os
import sys
from types import SimpleNamespace

import pytest
from support import column

import tapeline


@pytest.fixture(scope="module")
def kernel(tmp_path_factory, torch):
    from jupyter_client import KernelManager

    folder = tmp_path_factory.mktemp("kernel")
    manager = KernelManager(transport="ipc", connection_file=str(folder / "connection.json"))
    manager.ip = str(folder / "socket")
    # This Python's, whatever kernels the machine has installed.
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(
        cwd=folder, env={**os.environ, "TMPDIR": str(folder), "IPYTHONDIR": str(folder)}
    )
    client = manager.client()
    client.start_channels()

    def run(code, status="ok"):
        output = SimpleNamespace(text="", shown=[], result=None, error=None)

        def collect(message):
            content = message["content"]
            match message["msg_type"]:
                case "stream":
                    output.text += content["text"]
                case "display_data":
                    output.shown.append(content["data"])
                case "execute_result":
                    output.result = content["data"]["text/plain"]
                case "error":
                    output.error = content["ename"]

        reply = client.execute_interactive(code, output_hook=collect, stop_on_error=False)
        assert reply["content"]["status"] == status, reply["content"]
        return output

    try:
        client.wait_for_ready()
        run("%load_ext tapeline")
        yield SimpleNamespace(run=run, folder=folder)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_cell_runs_as_usual_and_shows_its_summary(kernel):
    kernel.run("import torch; model = torch.nn.Linear(8, 8)")
    output = kernel.run(
        "%%tapeline\n"
        "print('hello')\n"
        "for _ in range(4):\n"
        "    y = model(torch.ones(8))  # <b>\n"
        "where = %pwd\n"
        "y.shape"
    )
    assert (output.text, output.result) == ("hello\n", "torch.Size([8])")
    (summary,) = output.shown
    assert summary["text/plain"].startswith("The cell ran for")
    assert "by model calls" in summary["text/plain"]
    assert summary["text/html"].startswith("<pre")
    query = "select distinct line from spans where name = 'aten::linear'"
    assert kernel.run(f'tapeline_trace.sql("{query}").fetchall(), len(y)').result == "([(4,)], 8)"
    assert "y = model(torch.ones(8))  # <b>" in kernel.run("tapeline_trace.lines()").result


def test_options_name_the_variable_and_the_tape(kernel):
    cell = "import tapeline\nwith tapeline.span('{}'): pass"
    line = "%%tapeline mine -q --no-memory -o 'my {run}.tape'"
    assert kernel.run(f"{line}\n{cell.format('first')}").shown == []
    refused = kernel.run(f"{line}\n{cell.format('second')}", "error")
    assert "already holds a recording" in refused.text
    kernel.run(f"{line} --force\nnot Python at all", "error")
    query = "select name from spans where kind = 'user'"
    assert column(tapeline.load(kernel.folder / "my {run}.tape"), query) == ["first"]
    kernel.run(f"{line} --force\n{cell.format('third')}")
    assert kernel.run(f'mine.sql("{query}").fetchall()').result == "[('third',)]"
    assert kernel.run("mine.sql('from allocations').fetchall()").result == "[]"


@pytest.mark.parametrize("line", ["--colour", "run.tape", "--engine fast", "-o 'open"])
def test_a_bad_option_gets_one_line_and_runs_nothing(kernel, line):
    output = kernel.run(f"%%tapeline {line}\nprint('ran')", "error")
    assert output.text.startswith("UsageError: ")
    assert (len(output.text.splitlines()), output.error) == (1, None)


def test_a_failing_cell_fails_and_is_still_summarized(kernel):
    output = kernel.run("%%tapeline\nimport time, tapeline; time.sleep(0.05); 1 / 0", "error")
    assert (output.error, len(output.shown)) == ("ZeroDivisionError", 1)
    assert kernel.run("tapeline.is_recording()").result == "False"


def test_only_the_tapes_of_kept_traces_stay(kernel):
    for _ in range(3):
        kernel.run("%%tapeline -q\npass")
    assert len(list(kernel.folder.glob("tapeline-*.tape"))) <= 2  # one is held by a traceback
