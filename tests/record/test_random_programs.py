"""Random programs of spans, threads and forks read back as written, also through each export."""

import json
import random
from collections import Counter
from pathlib import Path

import duckdb
import pytest
from support import cli, perfetto, rows, value

import tapeline

# Runs the plan: each step is [action, name, steps inside it].
INTERPRETER = """
import json, os, threading, tapeline

def run(steps):
    threads, children = [], []
    for action, name, inside in steps:
        if action == "span":
            with tapeline.span(name, size=len(inside)):
                run(inside)
        elif action == "push":
            tapeline.push(name)
            run(inside)
            tapeline.pop()
        elif action == "raise":
            try:
                with tapeline.span(name):
                    run(inside)
                    raise KeyError
            except KeyError:
                pass
        elif action == "mark":
            tapeline.mark(name)
        elif action == "counter":
            tapeline.counter(name, len(name))
        elif action == "thread":
            threads.append(threading.Thread(target=run, args=[[["span", name, inside]]]))
            threads[-1].start()
        elif child := os.fork():
            children.append(child)
        else:
            run([["span", name, inside]])
            os._exit(0)
    for thread in threads:
        thread.join()
    for child in children:
        assert os.waitpid(child, 0)[1] == 0

with open("plan.json") as file:
    run(json.load(file))
"""
ACTIONS = {"span": 8, "push": 3, "raise": 2, "mark": 2, "counter": 2, "thread": 2, "fork": 1}
SPANS = """
    select a.name, pid, a.tid, a.start_ns, a.dur_ns, a.self_ns, a.args, parent.name
    from spans a join processes using (process) left join spans parent on parent.id = a.parent_id
    where a.kind = 'user' order by all"""


def plan(chance, prefix="s", depth=4):
    steps = []
    for number in range(chance.randint(0 if depth < 3 else 3, 4) if depth else 0):
        (action,) = chance.choices(list(ACTIONS), ACTIONS.values())
        name = f"{prefix}.{number}"
        steps.append(
            [action, name, [] if action in ("mark", "counter") else plan(chance, name, depth - 1)]
        )
    return steps


def flattened(steps, parent=None, thread="", process=""):
    """Each step's action, name and parent span, and the steps that began its thread and process."""
    for action, name, inside in steps:
        is_new = action in ("thread", "fork")
        place = (name if is_new else thread, name if action == "fork" else process)
        yield action, name, None if is_new else parent, *place
        yield from flattened(inside, name, *place)


@pytest.fixture(scope="module", params=range(3))
def program(request, tmp_path_factory):
    folder, steps = tmp_path_factory.mktemp("program"), plan(random.Random(request.param))
    (folder / "plan.json").write_text(json.dumps(steps))
    (folder / "program.py").write_text(INTERPRETER)
    cli("run", "-q", "--no-sample", "-o", "run.tape", "program.py", cwd=folder)
    expected = list(flattened(steps))
    assert {action for action, *_ in expected} == set(ACTIONS)
    return tapeline.load(folder / "run.tape"), expected


def test_it_reads_back_as_written(program):
    trace, expected = program
    found = rows(trace, SPANS)
    spans = {name: rest for action, name, *rest in expected if action not in ("mark", "counter")}
    assert Counter((row[0], row[-1]) for row in found) == Counter(
        (name, parent) for name, (parent, _, _) in spans.items()
    )
    threads = {(spans[name][1], pid, tid) for name, pid, tid, *_ in found}
    assert len(threads) == len({t[0] for t in threads}) == len({t[1:] for t in threads})
    processes = {(spans[name][2], pid) for name, pid, *_ in found}
    assert len(processes) == len(dict(processes)) == len({pid for _, pid in processes})
    for table in ("mark", "counter"):
        names = sorted((name,) for action, name, *_ in expected if action == table)
        assert rows(trace, f"select name from {table}s order by name") == names
    assert value(trace, "select count(*) from counters where value != length(name)") == 0


def test_children_lie_inside_their_parents_and_self_times_add_up(program):
    trace, _ = program
    wrong = """
        select parent.name from spans parent left join spans child on child.parent_id = parent.id
        group by parent.id, parent.name, parent.start_ns, parent.dur_ns, parent.self_ns
        having parent.self_ns + coalesce(sum(child.dur_ns), 0) != parent.dur_ns
            or parent.self_ns < 0 or min(child.start_ns) < parent.start_ns
            or max(child.start_ns + child.dur_ns) > parent.start_ns + parent.dur_ns"""
    assert rows(trace, wrong) == []


def test_json_loads_back_the_same_and_exports_the_same_again(program):
    trace, _ = program
    again = tapeline.load(trace.export("first.json.gz"))
    third = tapeline.load(again.export("second.json"))
    points = "select pid, tid, a.* exclude (process) from {} a join processes using (process)"
    for query in (
        SPANS,
        *(points.format(table) + " order by all" for table in ("marks", "counters")),
    ):
        assert rows(third, query) == rows(again, query) == rows(trace, query)


def test_perfetto_finds_the_same_spans(program, shared):
    trace, _ = program
    query = """
        select s.name, pid, tid, s.ts, s.dur, parent.name as parent
        from slice s join thread_track t on t.id = s.track_id join thread using (utid)
            join process using (upid) left join slice parent on parent.id = s.parent_id
        where s.category = 'user'"""
    (found,) = perfetto(shared, trace.export("out.pftrace"), query)
    expected = Counter((*row[:5], row[-1]) for row in rows(trace, SPANS))
    assert Counter(tuple(row.values()) for row in found) == expected


def test_parquet_holds_the_same_rows(program):
    trace, _ = program
    found = duckdb.sql(f"from '{trace.export('spans.parquet')}' order by id").fetchall()
    assert found == rows(trace, "from spans order by id")


def test_folded_stacks_hold_each_self_time_beneath_its_ancestors(program):
    trace, _ = program
    lines = [
        line.rsplit(" ", 1) for line in Path(trace.export("out.folded")).read_text().splitlines()
    ]
    spans = {name: (self_ns, parent) for name, *_, self_ns, _, parent in rows(trace, SPANS)}
    found = {}
    for stack, ns in lines:
        if stack.rpartition(";")[2] in spans:
            *above, name = [frame for frame in stack.split(";") if frame in spans]
            found[name] = (int(ns), above[-1] if above else None)
    assert found == {name: facts for name, facts in spans.items() if facts[0]}
