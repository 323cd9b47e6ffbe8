"""The manual's examples run, and its links lead somewhere."""

import os
import re
import shutil
import sys

import pytest
from support import ROOT, TAPELINE, execute

import tapeline
from tapeline.analysis.findings.codes import FindingCode
from tapeline.schema.health import HealthCode

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The reader's program, and the launchers that the examples put around it.
TRAINING = """
    import os, time, tapeline
    for _ in range(20):
        with tapeline.span("work"):
            time.sleep(0.002)
        tapeline.step()
    while os.path.exists("job.tape") and not os.path.exists("enough"):
        time.sleep(0.01)
"""
TOOLS = {
    "pip": "true",  # test_packaging.py installs
    "nsys": 'shift; exec "$@"',
    "torchrun": f"RANK=0 WORLD_SIZE=1 exec {sys.executable} train.py",
}


def examples(*languages):
    for page in PAGES:
        found = re.findall(rf"```(?:{'|'.join(languages)})\n(.*?)```", page.read_text(), re.S)
        for number, text in enumerate(found, 1):
            yield pytest.param(text, id=f"{page.stem}-{number}")


@pytest.fixture(scope="module")
def tape(torch, tmp_path_factory):
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    with tapeline.profile(tmp_path_factory.mktemp("docs") / "run.tape") as recording:
        for _ in range(110):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
    return recording.path


# test_ranks_ray.py runs the one that needs a cluster.
@pytest.mark.parametrize("text", [one for one in examples("python") if "ray." not in one.values[0]])
def test_python_examples_run(text, torch, script):
    done = execute(sys.executable, script(text))
    assert done.stdout
    assert done.stderr == ""


@pytest.mark.parametrize("text", list(examples("sql")))
def test_queries_run(text, tape):
    assert tapeline.load(tape).sql(text).columns


@pytest.mark.parametrize("text", list(examples("sh")))
def test_commands_run(text, tape, script):
    for name in ("train.py", "slow_train.py", "mypackage/train.py"):
        script(TRAINING + "    import torch; torch.ones(1)" * ("memory" in text), name)
    for name, body in TOOLS.items():
        os.chmod(script(f"#!/bin/sh\n{body}\n", f"bin/{name}"), 0o755)
    for name in set(re.findall(r"\w+\.tape\b", text)) - set(re.findall(r"-o (\S+)", text)):
        shutil.copytree(tape, name)
    # A job in the background is waited for, as a person would, and its end too.
    started = '&\nuntil [ -s "$(echo job.tape/*.tapeline)" ]; do sleep 0.05; done\n'
    commands = text.replace("&\n", started)
    path = os.pathsep.join([os.path.abspath("bin"), os.path.dirname(TAPELINE), os.environ["PATH"]])
    ending = "trap 'touch enough; wait' EXIT\n"
    done = execute("bash", "-ec", ending + commands, env={"PATH": path, "BROWSER": "true"})
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings]


def codes_in(text):
    return sorted(re.findall(r"^\| `(\w+)` \|", text, re.M))


def test_every_health_code_is_listed_once():
    assert codes_in((ROOT / "docs" / "health.md").read_text()) == sorted(HealthCode)


def test_the_native_recorder_reports_only_listed_codes():
    source = "".join(file.read_text() for file in (ROOT / "native").glob("*/*"))
    reported = set(re.findall(r'\breport\([^";]*"(\w+)"', source))
    assert {"device_clock", "source_changed"} <= reported <= set(HealthCode)


def test_every_finding_is_listed_once():
    section = (ROOT / "docs" / "method.md").read_text().split("## Findings")[1].split("\n## ")[0]
    assert codes_in(section) == sorted(FindingCode)
