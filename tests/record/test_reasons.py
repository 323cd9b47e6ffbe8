"""Why a thread was where it was, against planted causes."""

import asyncio
import contextlib
import ctypes
import fcntl
import functools
import math
import mmap
import os
import select
import selectors
import socket
import subprocess
import sys
import threading
import time
import zlib
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from mounts import remote
from support import MS, TAPELINE, codes, column, execute, rows

import tapeline
from tapeline.analysis.scope import scopes
from tapeline.analysis.time.cores import core_use
from tapeline.events import NONE

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a sampler")

ENOUGH_SAMPLES = 40
HEAVIEST_NS = 50 * MS  # when the sampler is held up, its next sample stands for all that time


class Sample(NamedTuple):
    tid: int
    reason: str | None
    library: str | None
    weight_ns: int


def samples_in(tape, function=""):
    """Those that have the function on their stack."""
    query = f"select {', '.join(Sample._fields)}, stack from samples"
    return [
        Sample(*row)
        for *row, stack in rows(tapeline.load(tape), query)
        if not function or any(frame.startswith(f"{function} (") for frame in stack)
    ]


def found_in(work, within=None):
    """The time by reason and library in `work`, or in a function that it calls.

    How long it has no core is up to the machine, so that is left out, and `work` is repeated
    until there are enough other samples.
    """
    function, times, samples = (within or work).__qualname__, Counter(), 0
    while samples < ENOUGH_SAMPLES:
        with tapeline.profile("run.tape", force=True):
            deadline = time.monotonic() + 0.4
            while time.monotonic() < deadline:
                work()
        for one in samples_in("run.tape", function):
            if one.tid == threading.get_native_id() and one.reason != "starved":
                times[one.reason, one.library] += min(one.weight_ns, HEAVIEST_NS)
                samples += 1
    return times


def main_reason(work, within=None):
    return found_in(work, within).most_common(1)[0][0]


@pytest.fixture
def connection():
    """A loopback connection on which nothing is sent."""
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
    ):
        yield client


@pytest.fixture
def pipe():
    ends = os.pipe()
    yield ends[0]
    for end in ends:
        os.close(end)


@contextlib.contextmanager
def beside(function):
    """Calls it again and again on another thread."""
    done = threading.Event()

    def repeat():
        while not done.is_set():
            function()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def count():
    total = 0
    for number in range(200_000):
        total += number * number


# Waiting


@pytest.mark.parametrize(
    "sleep",
    [time.sleep, lambda s: select.select([], [], [], s), lambda s: select.poll().poll(1000 * s)],
    ids=["sleep", "empty select", "empty poll"],
)
def test_a_sleep(sleep):
    assert main_reason(lambda: sleep(0.03)) == ("sleep", None)


def test_a_lock_is_not_the_gil():
    with (lock := threading.Lock()):
        assert main_reason(lambda: lock.acquire(timeout=0.03)) == ("lock", None)


def test_a_lock_on_a_file():
    def hold():
        with open("lock", "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            time.sleep(0.03)

    def wait():
        with open("lock", "w") as file:
            time.sleep(0.001)
            take(file)

    def take(file):
        fcntl.flock(file, fcntl.LOCK_EX)

    with beside(hold):
        assert main_reason(wait, take) == ("lock", None)


def test_a_thread_that_wakes_from_a_lock_then_waits_for_the_gil():
    def wait():
        lock.acquire(timeout=0.005)

    def hold_gil():
        ctypes.PyDLL(None).usleep(60_000)

    with (lock := threading.Lock()), beside(hold_gil):
        assert main_reason(wait) == ("gil", None)


def test_two_threads_of_python_wait_for_the_gil_and_for_no_lock():
    with beside(count):
        found = found_in(count)
    del found["python", None]
    assert found.most_common(1)[0][0] == ("gil", None)
    assert ("lock", None) not in found


def by_select(*sources):
    select.select(sources, [], [], 0.03)


def by_poll(*sources):
    poller = select.poll()
    for source in sources:
        poller.register(source, select.POLLIN)
    poller.poll(30)


def by_epoll(*sources):
    with select.epoll() as poller:
        for source in sources:
            poller.register(source, select.EPOLLIN)
        poller.poll(0.03)


@pytest.mark.parametrize("wait", [by_select, by_poll, by_epoll])
def test_a_socket_is_the_network(wait, connection):
    assert main_reason(lambda: wait(connection)) == ("network", None)


def test_a_blocking_receive_is_the_network(connection):
    timeout = np.array([0, 30_000], np.int64).tobytes()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeout)

    def receive():
        with contextlib.suppress(BlockingIOError):
            connection.recv(1)

    assert main_reason(receive) == ("network", None)


def test_pipes_and_unix_sockets_are_not_the_network(pipe):
    one, other = socket.socketpair()
    with one, other:
        assert main_reason(lambda: by_poll(pipe, one)) == ("pipe", None)


@pytest.mark.parametrize("wait", [by_select, by_poll, by_epoll])
def test_a_wait_on_things_of_two_kinds_has_no_reason(wait, connection, pipe):
    assert main_reason(lambda: wait(connection, pipe)) == (None, None)


def test_an_event_loop_that_sleeps_is_not_said_to_wait_for_its_socket():
    assert main_reason(
        lambda: asyncio.run(asyncio.sleep(0.03)), selectors.EpollSelector.select
    ) == (None, None)


def test_a_child_process():
    def wait():
        subprocess.Popen(["sleep", "0.05"]).wait()

    assert main_reason(wait, subprocess.Popen.wait) == ("child", None)


@pytest.fixture
def slow_file(mount):
    """Each read of it takes a while, however quick this machine's disk is."""
    folder, _ = mount(remote("--read-ms", "30"))
    Path("served/data").write_bytes(bytes(4096))
    with open(folder / "data", "rb", buffering=0) as file:
        yield file.fileno()


@pytest.mark.slow
def test_a_read_of_a_file_is_the_disk(slow_file):
    def read():
        os.posix_fadvise(slow_file, 0, 0, os.POSIX_FADV_DONTNEED)
        os.pread(slow_file, 4096, 0)

    assert main_reason(read) == ("disk", None)


@pytest.mark.slow
def test_a_fault_in_a_mapped_file_is_the_disk(slow_file):
    def touch(mapping):
        return mapping[0]

    def read():
        os.posix_fadvise(slow_file, 0, 0, os.POSIX_FADV_DONTNEED)
        with mmap.mmap(slow_file, 4096, prot=mmap.PROT_READ) as mapping:
            touch(mapping)

    assert main_reason(read, touch) == ("disk", None)


def test_a_wait_names_the_library_that_it_is_in():
    usleep = ctypes.CDLL(None).usleep
    assert main_reason(lambda: usleep(30_000)) == ("sleep", "libc")


# Running

VALUES = np.random.default_rng(0).random(200_000)
WORDS = np.random.default_rng(0).integers(0, 1000, 50_000).astype(str)


def in_a_handler_of_a_generator():
    def generate():
        try:
            raise ValueError
        except ValueError:
            with contextlib.nullcontext():
                for _ in range(2):
                    yield [VALUES, len(WORDS), np.sin(VALUES) if len(VALUES) else None]

    list(generate())


def by_assignment():
    np.empty(len(WORDS))[:] = WORDS


NUMPY_WORK = {
    "ufunc": lambda: np.sin(VALUES),
    "keywords": lambda: np.sin(VALUES, dtype=float),
    "star": lambda: np.sin(*[VALUES]),
    "partial": lambda sine=functools.partial(np.sin, VALUES): sine(),  # noqa: B008
    "method": lambda: VALUES.argsort(),
    "function that holds the GIL": lambda: np.array(WORDS, object),
    "Cython": lambda: np.random.default_rng(0).normal(size=200_000),
    "operator": lambda: VALUES**1.7,
    "right operand": lambda: 1.7**VALUES,
    "assignment": by_assignment,
    "builtin": lambda: sum(VALUES),
    "handler": in_a_handler_of_a_generator,
}


@pytest.mark.parametrize("way", NUMPY_WORK)
def test_numpy_is_named_however_it_is_called(way):
    assert main_reason(NUMPY_WORK[way]) == ("library", "numpy")


def test_a_loop_is_python_also_beside_arrays():
    def loop(array=VALUES):
        for number in range(200_000):
            [array, array, abs(number) + 1]

    found = found_in(loop)
    assert found.most_common(1)[0][0] == ("python", None)
    assert ("library", "numpy") not in found


def test_the_standard_library_is_python_until_it_lets_go_of_the_gil():
    data, numbers = VALUES.tobytes(), VALUES.tolist()
    assert main_reason(lambda: zlib.compress(data)) == ("library", "zlib")
    assert main_reason(lambda: zlib.compressobj().compress(data)) == ("library", "zlib")
    assert main_reason(lambda: sorted(numbers)) == ("python", None)


def test_a_short_call_is_not_blamed_when_the_next_one_lets_go_of_the_gil():
    data = VALUES.tobytes()[:4000]
    with tapeline.profile("run.tape"):
        deadline = time.monotonic() + 2
        while time.monotonic() < deadline:
            math.factorial(700)
            zlib.compress(data)
    found = Counter(one.library for one in samples_in("run.tape"))
    # The loop can come round to the same call while the sampler is held up.
    assert 4 * found["math"] < found["zlib"]


def test_only_the_name_of_a_standard_module_is_copied_from_a_builtin(monkeypatch):
    # A builtin that has died during the sample can point at any of the program's strings.
    monkeypatch.setattr(zlib.compress, "__module__", "private")
    data = VALUES.tobytes()
    found = found_in(lambda: zlib.compress(data))
    assert found.most_common(1)[0][0] == (None, None)
    assert "private" not in {library for _, library in found}


def test_a_read_that_memory_serves_is_not_the_disk():
    with open("data", "w+b", buffering=0) as file:
        room = bytearray(8 << 20)
        file.write(room)
        assert main_reason(lambda: file.seek(0) or file.readinto(room)) == ("library", "io")


def test_a_rust_tokenizer_is_named():
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    text = " ".join(WORDS)
    assert main_reason(lambda: tokenizer.encode(text)) == ("library", "tokenizers")


def test_the_backward_pass_is_the_autograd_engine(torch):
    loss = torch.ones(1, requires_grad=True)
    for _ in range(2000):
        loss = loss + 1
    found = found_in(lambda: loss.backward(retain_graph=True))
    assert {reason for reason, _ in found.most_common(2)} == {
        ("autograd", "torch"),
        ("operator", "torch"),
    }


def test_a_product_is_an_operator(torch):
    matrix = torch.ones(300, 300)
    assert main_reason(lambda: matrix @ matrix) == ("operator", "torch")


# No core


@contextlib.contextmanager
def neighbours_on(core, count):
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            busy = stack.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"]))
            stack.callback(busy.kill)
            os.sched_setaffinity(busy.pid, {core})
        yield


def test_busy_neighbours_starve_a_thread(script):
    core = min(os.sched_getaffinity(0))
    program = f"""
        import os, time
        import tapeline

        def compute():
            deadline = time.thread_time() + 0.5
            while time.thread_time() < deadline:
                sum(range(1000))

        def queued_ns():
            with open("/proc/thread-self/schedstat") as file:
                return int(file.read().split()[1])

        os.sched_setaffinity(0, {{{core}}})
        with tapeline.profile("run.tape"):
            before = queued_ns()
            compute()
            print(queued_ns() - before)
    """
    with neighbours_on(core, 3):
        queued_ns = int(execute(sys.executable, script(program)).stdout)
    samples = samples_in("run.tape", "compute")
    assert starved_ns(samples) > sum(one.weight_ns for one in samples) / 3
    assert starved_ns(samples) == pytest.approx(queued_ns, rel=0.4)

    run = tapeline.load("run.tape")._run
    use = core_use(run, scopes(run)[0])
    assert use.cores == 1
    assert use.starved_ns - use.stolen_ns == pytest.approx(queued_ns, rel=0.4)
    assert use.neighbours_ns > 0.6 * queued_ns > 3 * use.own_ns


def starved_ns(samples):
    return sum(one.weight_ns for one in samples if one.reason == "starved")


def with_own_mounts(setup, *command):
    """Runs a command in a view of the filesystem that `setup` has changed."""
    if execute("unshare", "--mount", "true", status=None).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("mounting takes root")
    return execute("unshare", "--mount", "sh", "-ec", f'{setup}; exec "$@"', "sh", *command)


@pytest.mark.alone
def test_a_thread_that_was_woken_long_before_it_got_a_core_did_not_sleep_meanwhile(script):
    program = """
        import os, time
        import tapeline

        def nap():
            time.sleep(0.08)

        tapeline.start("run.tape")
        account = os.open("schedstat", os.O_WRONLY)
        for naps in range(1, 21):
            nap()
            os.pwrite(account, b"1 %012d 1" % (naps * 60_000_000), 0)
    """
    Path("schedstat").write_text(f"1 {0:012} 1")
    setup = "mount --bind schedstat /proc/$$/task/$$/schedstat"
    with_own_mounts(setup, sys.executable, script(program))
    assert starved_ns(samples_in("run.tape", "nap")) > 20 * 60 * MS / 3


CGROUPS = {
    "v1": (
        "4:cpuset:/other\n3:cpu,cpuacct:/pod/job\n",
        {
            "cpu/pod/cpu.cfs_quota_us": "150000\n",
            "cpu/pod/cpu.cfs_period_us": "100000\n",
            "cpu/pod/job/cpu.cfs_quota_us": "-1\n",
            "cpu/pod/job/cpu.cfs_period_us": "100000\n",
        },
        ("cpu/pod/cpu.stat", "nr_throttled 3\nthrottled_time {}000\n"),
    ),
    "v2": (
        "0::/pod/job\n",
        {
            "cpu.max": "max 100000\n",
            "pod/cpu.max": "75000 50000\n",
            "pod/job/cpu.max": "400000 100000\n",
        },
        ("pod/cpu.stat", "usage_usec 9\nthrottled_usec {}\n"),
    ),
}


@pytest.mark.parametrize("version", CGROUPS)
def test_throttling_and_steal_are_kept(version, script):
    membership, files, (stat, throttled) = CGROUPS[version]
    for name, text in {**files, stat: throttled.format(100_000)}.items():
        Path("groups", name).parent.mkdir(parents=True, exist_ok=True)
        Path("groups", name).write_text(text)
    Path("membership").write_text(membership)
    core = min(os.sched_getaffinity(0))
    cores = (
        f"cpu  9 9 9 9\ncpu{core} {{}} 0 10 500 7 0 0 {{}} 0 0\ncpu999 1 1 1 1 1 1 1 {{}}\nintr 4\n"
    )
    Path("stat").write_text(cores.format(100, 10, 1))
    program = f"""
        import os, time
        import tapeline

        def readings():
            return len(tapeline.load("run.tape")._events.core_readings)

        def overwrite(path, text):
            with open(path, "r+") as file:
                file.write(text)

        os.sched_setaffinity(0, {{{core}}})
        with tapeline.profile("run.tape"):
            while not readings():
                time.sleep(0.05)
            overwrite("groups/{stat}", {throttled.format(350_000)!r})
            overwrite("stat", {cores.format(140, 13, 9)!r})
            # One record may be under way, with figures from before.
            wanted = readings() + 2
            while readings() < wanted:
                time.sleep(0.05)
    """
    setup = (
        "mount --bind groups /sys/fs/cgroup; mount --bind stat /proc/stat; "
        "mount --bind membership /proc/$$/cgroup; export OPENBLAS_NUM_THREADS=1"
    )
    with_own_mounts(setup, sys.executable, script(program))
    use = tapeline.load("run.tape")._events.core_readings
    assert set(use.quota_millicores) == {1500}
    sums = [ns.sum() for ns in (use.throttled_ns, use.busy_ns, use.stolen_ns)]
    assert sums == [250 * MS, 400 * MS, 30 * MS]


# The program, and readers


def test_without_proc_nothing_is_claimed(script):
    program = """
        import time

        def nap():
            time.sleep(0.5)

        nap()
    """
    with_own_mounts("mount -t tmpfs none /proc", TAPELINE, "run", "-q", "-o", "x", script(program))
    assert {one.reason for one in samples_in("x", "nap")} - {"python"} == {None}
    run = tapeline.load("x")._run
    assert core_use(run, scopes(run)[0]) is None
    assert set(run.events.core_readings.busy_ns) == {NONE}


def test_the_programs_descriptors_are_left_alone(script):
    program = """
        import contextlib, os, threading, time
        import tapeline

        def nap():
            for _ in range(50):
                time.sleep(0.004)

        with tapeline.profile():
            mine = [os.open(os.devnull, os.O_RDONLY) for _ in range(40)]
            threads = [threading.Thread(target=nap) for _ in range(8)]
            for thread in threads:
                thread.start()
            nap()
            for number in os.listdir("/proc/self/fd"):
                with contextlib.suppress(FileNotFoundError):
                    assert not os.readlink(f"/proc/self/fd/{number}").endswith("schedstat")
        for descriptor in mine:
            os.fstat(descriptor)
    """
    execute(sys.executable, script(program))


def test_readers_show_neither_core_use_nor_libraries_as_events():
    def has_both(events):
        return len(events.core_readings) and events.samples.library.any()

    with tapeline.profile("run.tape") as recording:
        while not has_both(tapeline.load("run.tape")._events):
            np.sin(np.tile(VALUES, 10))
    trace = recording.trace
    assert column(trace, "select name from counters") == []
    assert "numpy" not in column(trace, "select name from spans")
    assert not [code for code in codes(trace) if "damage" in code]
