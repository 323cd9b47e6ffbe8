"""Runs a program, and reads its tapes with NumPy alone: a GPU machine may have no DuckDB."""

import json
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import execute, line_of

from gpu import build
from tapeline.events import NONE
from tapeline.model.run import Run as Reading
from tapeline.model.selected import Selected
from tapeline.model.sheets import Listed, sheets
from tapeline.model.structure import Phase
from tapeline.readers.tape import Tape

simulated_only = pytest.mark.skipif(build.IS_REAL, reason="needs the simulated device's controls")
real_only = pytest.mark.skipif(not build.IS_REAL, reason="needs a GPU: run make test-gpu")

_PROLOGUE = """\
import atexit, json, os, threading, time
import torch, tapeline
from gpu import rig
facts = {}
def save_facts(pid=os.getpid()):
    if pid == os.getpid():
        json.dump(facts, open("facts.json", "w"))
atexit.register(save_facts)
"""


class Run:
    """The program starts with torch, tapeline and `rig` imported, and a dict `facts` to fill."""

    def __init__(self, folder, text, *parts, status=0, launcher=(sys.executable,)):
        self.folder, self.program = Path(folder), Path(folder, "program.py")
        self.program.write_text(_PROLOGUE + textwrap.dedent(text))
        self.env = build.environment(*parts)
        self.done = execute(*launcher, self.program, env=self.env, cwd=folder, status=status)
        self.facts = json.loads((self.folder / "facts.json").read_text())

    def line(self, marker):
        return line_of(self.program, marker)

    def read(self, name):
        return Recorded(self.folder / name)


class Recorded:
    def __init__(self, path):
        self.events = events = Tape(sorted(path.iterdir()))
        self.health = {row.code: row for row in events.health}
        run = Reading(events)
        spans = Listed.joined([one.spans.take(one.ends_here) for one in sheets(Selected(run), "")])
        spans = spans.take(spans.id.argsort())
        self.spans = []
        for row in range(len(spans)):
            label, thread = events.labels[spans.label[row]], events.threads[spans.thread[row]]
            site = run.glossary.sites[spans.site[row]]
            self.spans.append(
                SimpleNamespace(
                    kind=label.kind,
                    name=label.name,
                    args=json.loads(label.args or "{}"),
                    device=thread.device,
                    stream=thread.stream,
                    start_ns=int(spans.start_ns[row]),
                    end_ns=int(spans.start_ns[row] + spans.dur_ns[row]),
                    ms=spans.dur_ns[row] / 1e6,
                    line=events.frames[site.own].line if site.own else None,
                    module=events.modules[site.module].path if site.module else None,
                    phase=Phase(spans.phase[row]).name.lower(),
                    parent=None if (parent := spans.parent_id[row]) == NONE else self.spans[parent],
                    launcher=None,
                )
            )
        for source, target, _, queued_ns in zip(*vars(events.flows).values(), strict=True):
            self.spans[target].launcher = self.spans[source]
            self.spans[target].queued_ns = queued_ns
        self.work = [span for span in self.spans if span.device]

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def at(self, line):
        return [span for span in self.work if span.line == line]

    def points(self, name):
        points, labels = self.events.points, self.events.labels
        rows = [row for row in points.time_ns.argsort() if labels[points.label[row]].name == name]
        return [
            SimpleNamespace(
                time_ns=points.time_ns[row],
                value=points.value[row],
                args=json.loads(labels[points.label[row]].args or "{}"),
            )
            for row in rows
        ]
