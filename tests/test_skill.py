"""SKILL.md's commands and its fix, done in order as a reader would."""

import json
import os
import re
import shutil
from pathlib import Path

from support import ROOT, TAPELINE, execute

FOLDER = ROOT / "skills" / "tapeline"
PAGE = (FOLDER / "SKILL.md").read_text()
MOST_BYTES = 8000  # of one answer


def test_the_front_matter_names_the_folder_and_says_when_to_use_it():
    name, description = re.match(r"---\nname: (.*)\ndescription: (.*)\n---\n", PAGE).groups()
    assert name == FOLDER.name
    assert "Use when" in description
    assert len(description) <= 1024
    assert not re.search(": | #", description)  # either would end YAML's plain text


def test_the_page_leads_from_a_slow_run_to_a_faster_one(torch):
    program = Path(shutil.copy(FOLDER / "train.py", "."))
    source = program.read_text()
    env = {"PATH": os.pathsep.join([os.path.dirname(TAPELINE), os.environ["PATH"]])}
    printed = []
    for language, block in re.findall(r"```(\w+)\n(.*?)```", PAGE, re.S):
        if language == "diff":
            fault, fix = (line[1:] for line in block.splitlines())
            program.write_text(source.replace(fault, fix))
        else:
            printed += [execute("bash", "-c", one, env=env).stdout for one in block.splitlines()]
    assert max(map(len, printed)) < MOST_BYTES
    loss_before, findings, lines, loss_after, diff = printed

    place = (str(program.absolute()), source.splitlines().index(fault) + 1)
    first = next(one for one in json.loads(findings) if one["code"] != "starved")
    assert (first["code"], first["file"], first["line"]) == ("data_wait", *place)
    assert [(one["file"], one["line"]) for one in json.loads(lines)].count(place) == 1
    assert loss_after == loss_before
    assert json.loads(diff)["time"]["total"]["verdict"] == "faster"
    assert json.loads(diff)["gate"]["verdict"] == "passed"
