"""`tapeline attach`, on jobs that know nothing of tapeline. `make test-attach` runs these."""

import json
import os
import shutil
import signal
import stat
import sys
import tempfile
from pathlib import Path

import pytest
from attach_support import attaching, has_files, job, started
from support import (
    MS,
    TAPELINE,
    TESTS,
    cli,
    cli_json,
    codes,
    column,
    execute,
    line_of,
    refusal,
    rows,
    value,
    verb,
    wait_until,
)

import tapeline

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="needs sys.remote_exec")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")

PLAIN = """
    def work():
        time.sleep(0.01)  # nap
    ready()
    while going:
        work()
"""
TRAINING = """
    import torch
    torch.set_num_threads(1)
    sys.path.append(%r)
    from traces_of_tapeline import state

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 10**6
        def __getitem__(self, index):
            return torch.ones(8), os.getpid(), json.dumps(state()) if os.path.exists("tell") else ""

    model = torch.nn.Linear(8, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    loader = torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork")
    for step, (batch, worker, told) in enumerate(loader):
        loss = model(batch).sum()  # forward
        time.sleep(0.02)
        loss.backward()
        optimizer.step()
        if step == 3:
            ready()
        if not going:
            break
""" % str(TESTS / "data")  # noqa: UP031
ATTACHED = "sys.modules['tapeline'].is_recording()"


@pytest.fixture(autouse=True)
def mailboxes(monkeypatch):
    """The temporary folder, which any user can reach."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o1777)
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield lambda: list(Path(folder).glob("tapeline-attach-*"))


def attach(process, *arguments, time="0.3s", tape="run.tape"):
    verb("attach", process.pid, "-q", "--for", time, "-o", tape, "--force", *arguments)
    return tapeline.load(tape)


def steps_in(tape):
    return len(rows(tapeline.load(tape), "select * from steps"))


def for_steps(process, count, *arguments, processes=1):
    """However slow the machine is. Ctrl-C ends it."""
    with attaching(process, "--for", "1h", "--force", *arguments) as command:
        wait_until(lambda: has_files("run.tape", processes))
        first = process.ask("step")
        wait_until(lambda: process.ask("step") > first + count)
        command.send_signal(signal.SIGINT)
        printed = command.communicate()
    assert command.returncode == 0, printed
    return printed[0]


def test_a_training_job_is_recorded_in_full_and_left_as_it_was(torch, mailboxes):
    def state_of_worker():
        Path("tell").touch()
        wait_until(lambda: training.ask("told[0]"))
        told = json.loads(training.ask("told[0]"))
        Path("tell").unlink()
        wait_until(lambda: not training.ask("told[0]"))
        return told

    with job(TRAINING) as training:
        before, worker_before = training.ask("state()"), state_of_worker()
        with attaching(training, "--for", "1h"):  # which kills the command
            during = training.ask("state()")
        changed = {name for name in before if during[name] != before[name]}
        assert changed >= {"threads", "collector", "patches", "finders"}
        wait_until(lambda: not training.ask(ATTACHED))
        for options in (("--calls", "--lines"), ()):
            printed = for_steps(training, 12, *options, processes=2)
            wait_until(lambda: training.ask("state()")["threads"] == before["threads"])
            assert training.ask("state()") == before
        wait_until(lambda: state_of_worker()["threads"] == worker_before["threads"])
        assert state_of_worker() == worker_before
        worker = training.ask("int(worker)")
    assert mailboxes() == []
    assert all(name.endswith(".tapeline") for name in os.listdir("run.tape"))

    trace, summary = tapeline.load("run.tape"), cli_json("summary", "run.tape")
    assert printed == verb("summary", "run.tape").stdout
    assert "job.py was recorded for" in printed
    assert codes(trace) == []
    assert column(trace, "select pid from processes order by process") == [training.pid, worker]
    assert {stage["kind"] for stage in summary["stages"]} <= {"train", "other"}
    assert summary["steps"]["warm_up"] == 0
    # Each step has its one nap and its one forward pass, the first and the last too.
    assert value(trace, "select min(dur_ns) from steps") >= 20 * MS
    per_step = "select count(*) from spans where name = 'aten::linear' and step >= 0 group by step"
    assert column(trace, per_step) == [1] * steps_in("run.tape")
    assert steps_in("run.tape") >= 10
    forward = "select distinct line, module from spans where name = 'aten::linear'"
    assert rows(trace, forward) == [(line_of("job.py", "forward"), "")]
    parameters = "select sum(bytes) from allocations where role = 'parameter' and process = 0"
    assert value(trace, parameters) == 18 * 4
    assert trace._run.events.processes[0].torch_threads.threads == 1


@pytest.mark.parametrize("options", [(), ("--ring", "1MB")])
def test_declared_steps_are_whole_and_every_verb_reads_them(options):
    declaring = """
        import tapeline
        step = 0
        ready()
        while going:
            for name in ("first", "second"):
                with tapeline.span(name):
                    time.sleep(0.01)
            tapeline.step()
            step += 1
    """
    with job(declaring) as declared:
        for_steps(declared, 10, *options)
    trace = tapeline.load("run.tape")
    inside = "select list(name order by start_ns) from spans where step >= 0 group by step"
    assert column(trace, inside) == [["first", "second"]] * steps_in("run.tape")
    summary = cli_json("summary", "run.tape")["steps"]
    assert (summary["count"], summary["warm_up"]) == (steps_in("run.tape"), 0)
    for reading in ("top", "tree", "lines", "where", "report"):
        verb(reading, "run.tape")
    verb("diff", "run.tape", "run.tape")
    for name in ("run.json", "run.pftrace"):
        verb("export", "run.tape", "-o", name)


def test_the_job_stops_after_the_time_asked(mailboxes):
    with job(PLAIN, cwd="/") as plain:
        done = cli("attach", plain.pid, "--for", "500ms")
        assert plain.ask(ATTACHED) is False
    (tape,) = Path().glob(f"pid-{plain.pid}-*.tape")
    assert f"Next: tapeline lines {tape}" in done.stdout
    assert f"job.py:{line_of('job.py', 'nap')}" in done.stdout
    assert cli_json("summary", tape)["dur_ns"] >= 500 * MS
    assert mailboxes() == []


@pytest.mark.parametrize(("mishap", "time"), [(signal.SIGKILL, "1h"), (signal.SIGSTOP, "3s")])
def test_the_job_stops_by_itself_whatever_becomes_of_the_command(mishap, time):
    blocking = """
        gate = threading.Event()
        ready()
        while not os.path.exists("block"):
            time.sleep(0.01)
        gate.wait()
    """
    with job(blocking) as blocked:
        threads = blocked.ask("os.listdir('/proc/self/task')")
        with attaching(blocked, "--for", time) as command:
            Path("block").touch()  # so no second script could run
            command.send_signal(mishap)
            wait_until(lambda: blocked.ask("os.listdir('/proc/self/task')") == threads)
        assert blocked.ask(ATTACHED) is False
        blocked.ask("gate.set()")
    assert column(tapeline.load("run.tape"), "select complete from processes") == [True]


def test_a_request_that_was_given_up_does_nothing(mailboxes):
    blocking = """
        gate = threading.Event()
        threading.Timer(0.2, ready).start()
        gate.wait()
        has_passed = True
        while going:
            time.sleep(0.01)
    """
    with job(blocking) as blocked:
        said = refusal("attach", blocked.pid, "--wait", "0.3s")
        assert "its main thread ran no Python" in said
        (left,) = mailboxes()
        assert all(stat.S_IMODE(one.stat().st_mode) & 0o077 == 0 for one in (left, *left.iterdir()))
        blocked.ask("gate.set()")
        wait_until(lambda: blocked.ask("'has_passed' in globals()"))
        assert (left / "answers").read_text() == ""
        assert blocked.ask("'tapeline' in sys.modules") is False
        assert not list(Path().glob("*.tape"))

        blocked.send_signal(signal.SIGSTOP)
        assert f"kill -CONT {blocked.pid}" in refusal("attach", blocked.pid, "--wait", "0.3s")
        blocked.send_signal(signal.SIGCONT)
        attach(blocked)
    assert mailboxes() == []


def test_a_second_attachment_is_refused_and_the_first_goes_on():
    with job(PLAIN) as plain, attaching(plain, "--for", "1h") as first:
        assert "Another `tapeline attach`" in refusal("attach", plain.pid)
        assert plain.ask(ATTACHED)
        first.send_signal(signal.SIGINT)
        assert first.wait() == 0
        assert "already holds a recording" in refusal("attach", plain.pid, "-o", "run.tape")


def test_a_job_that_records_already_is_pointed_to():
    with job(PLAIN, [TAPELINE, "run", "-q", "-o", "own.tape"]) as launched:
        said = refusal("attach", launched.ask("os.getpid()"))
        assert f"`tapeline summary {os.path.abspath('own.tape')}`" in said
        assert refusal("attach", launched.pid) == said
        assert launched.ask(ATTACHED)


def test_the_programs_own_recording_takes_over():
    with job(PLAIN) as plain, attaching(plain, "--for", "1h", "-q") as command:
        plain.ask("__import__('tapeline').pop()")  # which raises only in a recording of its own
        plain.ask("__import__('tapeline').start('own.tape').path")
        assert command.wait() == 0
        assert plain.ask(ATTACHED)
        plain.ask("__import__('tapeline').stop().path")
        assert plain.ask(ATTACHED) is False
    assert "own_recording" in codes(tapeline.load("run.tape"))


@pytest.mark.parametrize(
    ("ending", "status", "health"),
    [
        ("setattr(sys.modules['__main__'], 'going', False)", 0, []),
        ("os.kill(os.getpid(), 9)", -9, ["died"]),
        ("os.execv('/bin/cat', ['cat'])", 0, []),
    ],
)
def test_the_job_ends_meanwhile(ending, status, health, mailboxes):
    with job(PLAIN, status=status) as plain, attaching(plain, "--for", "1h") as command:
        wait_until(lambda: rows(tapeline.load("run.tape"), "select * from samples"))
        print(ending, file=plain.stdin, flush=True)
        printed, said = command.communicate()
        if "going" in ending:
            plain.stdout.readline()
    assert command.returncode == 0
    assert f"process {plain.pid} ended during the recording" in said
    assert "Next: " in printed
    assert codes(tapeline.load("run.tape")) == health
    assert mailboxes() == []


def test_forks_are_recorded_stop_too_and_draw_no_warning():
    Path("forking.py").write_text(
        "import os, sys, time\n"
        "print(flush=True)\n"
        "while not os.path.exists('enough'):\n"
        "    if not (child := os.fork()):\n"
        "        tapeline = sys.modules.get('tapeline')\n"
        "        while tapeline and tapeline.is_recording() and os.path.exists('stay'):\n"
        "            time.sleep(0.01)\n"
        "        sys.exit()\n"
        "    os.waitpid(child, 0)\n"
    )
    with started(sys.executable, "-W", "error", "forking.py") as forking:
        forking.stdout.readline()
        for _ in range(3):
            attach(forking, time="0.2s")
        Path("stay").touch()
        with started(TAPELINE, "attach", forking.pid, "--for", "1h", "-o", "last.tape") as command:
            wait_until(lambda: has_files("last.tape", 2))
            command.send_signal(signal.SIGINT)
            assert command.wait() == 0
        Path("enough").touch()
        assert forking.communicate(timeout=60) == ("", "")
    trace = tapeline.load("last.tape")
    assert rows(trace, "select count(*) > 1, bool_and(complete) from processes") == [(True, True)]


def test_in_the_middle_of_importing_torch(torch):
    importing = """
        def dawdle(event, details):
            if event == "import" and details[0] == "torch.nn":
                ready()
                while "tapeline.record.attached" not in sys.modules:
                    time.sleep(0.01)
                time.sleep(0.5)
        sys.addaudithook(dawdle)
        import torch
        step = 0
        while going:
            torch.ones(2).sum()
            step += 1
    """
    with job(importing) as late:
        for_steps(late, 10)
    trace = tapeline.load("run.tape")
    assert codes(trace) == []
    assert value(trace, "select count(*) from spans where name = 'aten::sum'") >= 10


def test_in_the_middle_of_a_backward_pass_and_of_compiled_code(torch):
    compiled = """
        import torch
        from torch._dynamo.utils import counters

        def backend(graph, inputs):
            def run(*args):
                time.sleep(0.02)  # so that this is where a script is run
                return graph(*args)
            return run

        model = torch.nn.Linear(4, 4)
        model.weight.register_hook(lambda _: time.sleep(0.01))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
        def pause():
            torch._dynamo.graph_break()
            time.sleep(0.02)

        @torch.compile(backend=backend)
        def train():
            loss = model(torch.ones(4)).sum()
            pause()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        step, errors = 0, os.dup(2)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # the compiler has things to say
        while going:
            train()
            step += 1
            if step == 3:
                os.dup2(errors, 2)
                torch.compiler.set_stance("fail_on_recompile")
                ready()
    """
    with job(compiled, env={"TORCH_LOGS": "recompiles"}) as training:
        graphs = training.ask("counters['stats']['unique_graphs']")
        for _ in range(3):
            for_steps(training, 5)
        last = training.ask("step")
        wait_until(lambda: training.ask("step") > last + 2)
        assert training.ask("counters['stats']['unique_graphs']") == graphs
    assert cli_json("summary", "run.tape")["compiling"] is None
    assert steps_in("run.tape") >= 3


@pytest.mark.slow
def test_a_compiled_optimizer_ends_the_steps(torch):
    compiled = """
        import torch
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.Adam(model.parameters())
        update, step, errors = torch.compile(optimizer.step), 0, os.dup(2)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        while going:
            for _ in range(2):
                model(torch.ones(4)).sum().backward()
            update()
            step += 1
            if step == 3:
                os.dup2(errors, 2)
                ready()
    """
    with job(compiled, env={"TORCH_LOGS": "recompiles"}) as training:
        for_steps(training, 10)
    calls = "select count(*) from spans where name = 'aten::linear' and step >= 0 group by step"
    trace = tapeline.load("run.tape")
    assert set(column(trace, calls)) == {2}
    phases = "select distinct phase from spans where name = 'compiled Adam.step'"
    assert column(trace, phases) == ["optimizer"]


def test_a_launchers_ranks_are_recorded_together(torch, script):
    script(
        """
        import os, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
        enough = torch.zeros(1)
        while not enough:
            time.sleep(0.05 * dist.get_rank())  # late
            model(torch.ones(8)).sum().backward()
            optimizer.step()
            open("training", "w").close()
            # Kept: a thread of gloo's that frees the last work as Python exits hangs the exit.
            work = dist.all_reduce(enough.fill_(os.path.exists("enough")), async_op=True)
            work.wait()
        dist.destroy_process_group()
        """
    )
    launcher = (sys.executable, "-m", "torch.distributed.run", "--standalone")
    with started(*launcher, "--local-addr=127.0.0.1", "--nproc-per-node=2", "program.py") as ranks:
        wait_until(Path("training").exists, 120)
        trace = attach(ranks, time="2s")
        Path("enough").touch()
        assert "tapeline" not in "".join(ranks.communicate(timeout=60))
    assert ranks.returncode == 0
    assert column(trace, "select rank from processes order by rank") == [0, 1, None]
    assert codes(trace) == []
    assert f"program.py:{line_of('program.py', 'late')}" in verb("ranks", "run.tape").stdout


def test_a_parent_that_only_waits_holds_nothing_up():
    waiting = """
        import subprocess
        loop = "import os, time; print(flush=True)\\n"
        loop += "while not os.path.exists('enough'): time.sleep(0.01)"
        child = subprocess.Popen([sys.executable, "-c", loop], stdout=subprocess.PIPE)
        child.stdout.readline()
        threading.Timer(0.2, ready).start()
        child.wait()
    """
    with job(waiting) as parent:
        trace = attach(parent, "--wait", "1h")
        assert column(trace, "select pid from processes") == [parent.ask("child.pid")]
        Path("enough").touch()
    assert rows(trace, f"select code, message like 'Process {parent.pid} %' from health") == [
        ("not_recorded", True)
    ]


@pytest.mark.parametrize("how", [("-X", "disable-remote-debug"), ()])
def test_remote_debugging_is_off(how, mailboxes):
    variables = {} if how else {"PYTHON_DISABLE_REMOTE_DEBUG": "1"}
    with job(PLAIN, [sys.executable, *how], env=variables) as plain:
        assert "Remote debugging is off" in refusal("attach", plain.pid)
        assert mailboxes() == []


def test_a_module_of_the_programs_is_not_run_in_the_place_of_a_standard_one(script):
    script("raise SystemExit('it ran')", "dataclasses.py")
    with job(PLAIN) as plain:
        assert os.path.abspath("dataclasses.py") in refusal("attach", plain.pid)


def test_a_job_with_no_tapeline_borrows_the_commands():
    execute(sys.executable, "-m", "venv", "--without-pip", "--copies", "bare")
    with job(PLAIN, ["bare/bin/python"]) as plain:
        assert plain.ask("__import__('importlib.util').util.find_spec('tapeline')") is None
        assert rows(attach(plain), "select * from samples")


@pytest.mark.skipif("OTHER_TAPELINE" not in os.environ, reason="needs one for another Python")
def test_the_command_runs_on_another_python():
    command = (os.environ["OTHER_TAPELINE"], "attach", "--for", "0.3s")
    with job(PLAIN) as plain:
        assert f"job.py:{line_of('job.py', 'nap')}" in execute(*command, plain.pid).stdout
    with job(PLAIN, [sys.executable, "-S"]) as plain:
        said = execute(*command, plain.pid, status=2).stderr
    assert f"cannot import tapeline. Install it with {sys.executable} -m pip" in said


def test_the_job_never_runs_a_compiler(torch, script):
    os.chmod(script('#!/bin/sh\necho $PPID >> "$(dirname "$0")/callers"; exit 1', "c++"), 0o755)
    variables = {"CXX": os.path.abspath("c++"), "TAPELINE_CACHE": os.path.abspath("cache")}
    with job(TRAINING, env=variables) as training:
        printed = for_steps(training, 5, processes=2)
        callers = Path("callers").read_text().split()
        assert len(callers) == 1
        assert int(callers[0]) not in (training.pid, training.ask("int(worker)"))
    assert "could not compile the torch shim" in " ".join(printed.split())
    assert steps_in("run.tape") >= 3


@needs_root
def test_root_records_another_users_job_as_that_user(mailboxes, monkeypatch):
    monkeypatch.chdir(tempfile.mkdtemp())
    os.chown(".", 54321, 54321)
    os.mkdir("roots", 0o700)
    # This Python may lie where only root can go, so both sides get it at another place.
    os.mkdir("prefix")
    python = os.path.abspath("prefix/bin/python")
    become = "setpriv --reuid=54321 --regid=54321 --clear-groups"
    mounting = f'mount --bind {sys.prefix} prefix && exec {become} "$@"'
    launcher = ["unshare", "--mount", "sh", "-c", mounting, "-", python]
    with job(PLAIN, launcher, env={"HOME": os.getcwd(), "CXX": "none"}) as plain:
        command = ["nsenter", "-t", plain.pid, "-m", "-w", python, "-m", "tapeline", "attach"]
        command += [plain.pid, "--for", "0.3s", "-o"]
        assert "writes it, as its own user" in execute(*command, "roots/x.tape", status=2).stderr
        assert f"job.py:{line_of('job.py', 'nap')}" in execute(*command, "run.tape").stdout
    assert {one.stat().st_uid for one in (Path("run.tape"), *Path("run.tape").iterdir())} == {54321}
    assert mailboxes() == []


@needs_root
def test_a_job_with_its_own_temporary_folder_and_its_own_numbers():
    os.mkdir("hidden")
    mounting = 'mount -t tmpfs none "$TMPDIR" && mount -t tmpfs none hidden && "$@"; exit'
    apart = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "sh", "-c", mounting, "-"]
    with job(PLAIN, [*apart, sys.executable]) as plain:
        assert plain.ask("os.getpid()") < 10
        assert "does not see the folder" in refusal("attach", plain.pid, "-o", "hidden/run.tape")
        assert rows(attach(plain), "select * from samples")


@needs_root
def test_a_job_with_other_files_is_refused():
    interpreter = os.path.realpath(sys.executable)
    shutil.copy(interpreter, "copy")
    mounting = f'mount --bind copy {interpreter} && exec "$@"'
    with job(PLAIN, ["unshare", "--mount", "sh", "-c", mounting, "-", sys.executable]) as plain:
        assert "`docker exec`" in refusal("attach", plain.pid)


@pytest.mark.stress
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_attachments_do_not_change_a_busy_jobs_losses(torch, method, mailboxes):
    count = 100 if os.environ.get("STRESS") else 3
    program = (sys.executable, TESTS / "stress" / "attached_job.py")
    with started(*program, 0, method) as training:
        assert training.stdout.readline() == "training\n"
        steps = operators = workers = 0
        sizes = []  # resident, in pages
        for _ in range(count):
            trace = attach(training)
            sizes.append(int(Path(f"/proc/{training.pid}/statm").read_text().split()[1]))
            assert set(codes(trace)) <= {"workers_not_recorded", "torn_sample"}
            assert value(trace, "select pid from processes where process = 0") == training.pid
            steps += steps_in("run.tape")
            operators += value(trace, "select count(*) from spans where name like 'aten::%'")
            workers += value(trace, "select count(*) - 1 from processes")
        Path("enough").touch()
        printed, said = training.communicate(timeout=120)
    assert (training.returncode, said, mailboxes()) == (0, "", [])
    alone = execute(*program, json.loads(printed)["steps"], method).stdout
    assert alone == "training\n" + printed
    assert operators
    print("MiB resident:", [one * os.sysconf("SC_PAGESIZE") >> 20 for one in sizes[::9]])
    print(
        f"{count} attachments: {steps} steps, {operators} operators, {workers} workers; {printed}"
    )
