"""From outside, the process of `tapeline run` acts as the program's own would."""

import contextlib
import os
import pty
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import TAPELINE, wait_until

# Takes each signal from the kernel's queue, so that Python cannot merge two. Sends its pid first.
COUNTER = """
    import os, signal
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    print(os.getpid(), flush=True)
    while (number := signal.sigwait(signal.valid_signals())) != signal.SIGRTMAX:
        print(int(number), flush=True)
"""
SLEEPER = "import os, sys; print(os.getpid(), flush=True); sys.stdin.read(); sys.exit(5)"
LAST = signal.SIGRTMAX
CATCHABLE = sorted(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, LAST})


@pytest.fixture
def launch(script):
    """Starts a program in a group of its own, and returns the launcher and the program's pid."""
    with contextlib.ExitStack() as cleanup:

        def start(text, *before, launcher=(TAPELINE,)):
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            command = [*before, *launcher, "run", script(text)]
            running = cleanup.enter_context(subprocess.Popen(command, process_group=0, **pipes))
            cleanup.callback(end_group, running)
            return running, int(running.stdout.readline())

        yield start


def end_group(running):
    if running.poll() is None:
        os.killpg(running.pid, signal.SIGKILL)


def state(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


def children(pid):
    return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def the_rest(running):
    """The signals that the counter gets before the last, which the launcher passes on in turn."""
    running.send_signal(LAST)
    return [int(line) for line in running.stdout]


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_every_signal_reaches_the_program_exactly_once(launch, send):
    running, _ = launch(COUNTER)
    for number in CATCHABLE:
        send(running.pid, number)
        assert int(running.stdout.readline()) == number
    assert the_rest(running) == []
    assert b"ran for" in running.stderr.read()
    assert running.wait() == 0


def test_real_time_signals_are_counted(launch):
    running, _ = launch(COUNTER)
    for send in (os.kill, os.killpg, os.kill) * 20:
        send(running.pid, signal.SIGRTMIN)
    assert the_rest(running) == [signal.SIGRTMIN] * 60


def test_a_signal_to_each_process_in_turn_comes_once(launch):
    running, _ = launch(COUNTER)
    for pid in (*reversed(children(running.pid)), running.pid):
        os.kill(pid, signal.SIGTERM)
    assert the_rest(running) == [signal.SIGTERM]


def test_a_signal_that_passed_the_launcher_by_hides_no_later_one(launch):
    running, _ = launch(COUNTER)
    for pid in children(running.pid):
        os.kill(pid, signal.SIGUSR1)
    time.sleep(2.5)
    running.send_signal(signal.SIGUSR1)
    assert the_rest(running) == [signal.SIGUSR1] * 2


def test_only_the_launcher_goes_by_tapelines_name(launch):
    """Or `pkill tapeline` would look like a signal to the group, and never be passed on."""
    running, program = launch(SLEEPER)
    names = {Path(f"/proc/{pid}/comm").read_text() for pid in children(running.pid)}
    assert names == {Path(f"/proc/{program}/comm").read_text()}


def test_a_program_that_makes_a_group_of_its_own_still_gets_the_groups_signals(launch):
    running, _ = launch(f"    import os; os.setpgrp(){COUNTER}")
    os.killpg(running.pid, signal.SIGINT)
    assert the_rest(running) == [signal.SIGINT]


def test_a_signal_to_the_programs_parent_goes_to_the_launchers(launch):
    received = []
    before = signal.signal(signal.SIGUSR1, lambda *_: received.append(1))
    try:
        running, _ = launch(f"import os; os.kill(os.getppid(), {signal.SIGUSR1:d}); {SLEEPER}")
        wait_until(lambda: received)
    finally:
        signal.signal(signal.SIGUSR1, before)
    running.communicate()
    assert running.returncode == 5


AS_ON_MACOS = """import signal, sys
del signal.sigwaitinfo, signal.sigtimedwait
sys.modules["ctypes"] = None
from tapeline.cli.main import main
main()"""


@pytest.mark.parametrize("as_on_macos", [False, True])
def test_a_killed_launcher_leaves_no_process(launch, script, as_on_macos):
    launcher = (sys.executable, script(AS_ON_MACOS, "tapeline")) if as_on_macos else (TAPELINE,)
    running, program = launch(COUNTER, launcher=launcher)
    for send, number in ((os.killpg, signal.SIGINT), (os.kill, signal.SIGXCPU)):
        send(running.pid, number)
        assert int(running.stdout.readline()) == number
    others = children(running.pid)
    assert program in others
    running.kill()
    wait_until(lambda: {state(pid) for pid in others} == {"Z"})
    assert running.stdout.read() == b""


@pytest.mark.parametrize("number", [signal.SIGABRT, signal.SIGXCPU, signal.SIGRTMIN])
def test_a_fatal_signal_ends_the_program_and_the_summary_still_comes(launch, number):
    running, program = launch(SLEEPER, "sh", "-c", 'ulimit -c 0; exec "$@"', "sh")
    running.send_signal(number)
    assert running.wait() == -number
    assert state(program) == "Z"
    assert b"ran for" in running.stderr.read()


def test_signals_during_the_summary_leave_the_exit_status(launch):
    running, _ = launch(
        f"import signal; signal.signal({signal.SIGUSR1:d}, signal.SIG_IGN); {SLEEPER}"
    )
    running.stdin.close()
    while not select.select([running.stderr], [], [], 0.01)[0]:
        running.send_signal(signal.SIGUSR1)
    assert running.wait() == 5
    assert b"ran for" in running.stderr.read()


def test_what_is_inherited_as_ignored_stays_so(launch):
    ignoring = ("env", "--ignore-signal=HUP,INT,CHLD", "--block-signal=USR2")
    text = f"{SLEEPER.removesuffix('sys.exit(5)')}print(open('/proc/self/status').read())"
    running, _ = launch(text, *ignoring)
    for number in (signal.SIGHUP, signal.SIGINT):
        os.killpg(running.pid, number)
        running.send_signal(number)
    plain = subprocess.run([*ignoring, sys.executable, "program.py"], input=b"", stdout=-1).stdout

    def masks(status):
        # The C library keeps signals 32 and 33 for its threads.
        lines = [line for line in status.splitlines() if line.startswith((b"SigIgn", b"SigBlk"))]
        return [int(line.split()[1], 16) & ~(0b11 << 31) for line in lines]

    assert masks(running.communicate()[0]) == masks(plain)
    assert running.returncode == 0


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_both_stop_and_continue_together(launch, send):
    running, program = launch(SLEEPER)
    for number in (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTSTP):
        send(running.pid, number)
        assert os.WSTOPSIG(os.waitpid(running.pid, os.WUNTRACED)[1]) == number
        assert state(program) == "T"
        send(running.pid, signal.SIGCONT)
        wait_until(lambda: state(program) != "T")
    running.communicate()
    assert running.returncode == 5


@pytest.mark.parametrize(("number", "code"), [(signal.SIGCONT, 5), (signal.SIGKILL, -9)])
def test_the_launcher_wakes_with_a_program_that_is_signalled_alone(launch, number, code):
    running, program = launch(SLEEPER)
    os.kill(program, signal.SIGSTOP)
    wait_until(lambda: state(running.pid) == "T")
    os.kill(program, number)
    running.communicate(timeout=60)
    assert running.returncode == code


def test_a_stopped_group_goes_on_when_the_launcher_is_continued(launch):
    running, _ = launch(SLEEPER)
    everyone = [running.pid, *children(running.pid)]
    os.killpg(running.pid, signal.SIGSTOP)
    wait_until(lambda: {state(pid) for pid in everyone} == {"T"})
    running.send_signal(signal.SIGCONT)
    running.communicate(timeout=60)
    assert running.returncode == 5


def test_ctrl_z_fg_and_ctrl_c_in_a_shell(script):
    script("""
        import time
        print("got", input("name? ").upper())
        try:
            print("asleep", flush=True)
            # Python does not end a sleep for a signal that came just before it.
            for _ in range(6000): time.sleep(0.1)
        except KeyboardInterrupt:
            time.sleep(0.3)
            raise SystemExit(7)
    """)
    terminal, other_end = pty.openpty()
    # A background job ignores Ctrl-C, and its children inherit that.
    shell = ["env", "--default-signal", "setsid", "--ctty", "bash", "--norc", "--noediting", "-i"]
    ends = dict.fromkeys(("stdin", "stdout", "stderr"), other_end)

    def type_until(keys, expected):
        os.write(terminal, keys.encode())
        shown = b""
        while expected.encode() not in shown:
            assert select.select([terminal], [], [], 60)[0], shown
            shown += os.read(terminal, 4096)
        return shown

    with subprocess.Popen(shell, env={**os.environ, "HISTFILE": ""}, **ends):
        os.close(other_end)
        try:
            type_until(f"{TAPELINE} run program.py\n", "name? ")
            type_until("\x1a", "Stopped")
            type_until("fg; echo status $?\n", "run program.py")
            assert b"got ADA" in type_until("ada\n", "asleep")
            assert b"ran for" in type_until("\x03", "status 7")
        finally:
            os.close(terminal)
