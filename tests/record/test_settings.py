"""The settings that advice is checked against: each DataLoader's, and torch's count of threads."""

import concurrent.futures
import pickle
import warnings
from pathlib import Path

import pytest
from support import codes, line_of, record

import tapeline
from tapeline.events import Loader, ThreadCount
from tapeline.readers.opening import open_trace
from tapeline.record import notes

pytestmark = pytest.mark.filterwarnings("ignore:.*(pin_memory|worker processes)")


def main_process(tape="run.tape"):
    return open_trace(Path(tape)).processes[0]


def here(marker):
    return __file__, line_of(__file__, marker)


@pytest.fixture
def torch(torch):
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield torch
    torch.set_num_threads(before)


def work(torch, times):
    x = torch.ones(64, 64)
    for _ in range(times):
        x @ x


def test_each_distinct_loader_is_noted_once_with_its_line(torch):
    make = torch.utils.data.DataLoader
    with tapeline.profile("run.tape"):
        make(range(2), num_workers=2)
        for _ in range(100):
            list(make(range(2), pin_memory=True))  # pinned
        list(make(range(2), num_workers=1, persistent_workers=True))  # persistent
    assert main_process().loaders == (
        Loader(0, True, False, *here("pinned")),
        Loader(1, False, True, *here("persistent")),
    )
    assert codes(tapeline.load("run.tape")) == []


def test_a_recording_that_starts_late_has_the_settings(torch):
    torch.set_num_threads(3)
    batches = iter(torch.utils.data.DataLoader(range(4)))
    with tapeline.profile("run.tape"):
        next(batches)  # mid-epoch
    assert main_process().loaders == (Loader(0, False, False, *here("mid-epoch")),)
    assert main_process().torch_threads == ThreadCount(3)


def test_the_count_is_the_one_under_which_the_work_was_done(torch):
    with tapeline.profile("run.tape"):
        torch.set_num_threads(2)  # for the work
        work(torch, 100)
        torch.set_num_threads(5)
    assert main_process().torch_threads == ThreadCount(2, *here("for the work"))


def test_a_count_that_is_set_on_another_thread_is_not_the_main_threads(torch):
    def elsewhere():
        torch.set_num_threads(4)

    work(torch, 1)
    with tapeline.profile("run.tape"), concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(elsewhere).result()
        work(torch, 10)
        assert torch.get_num_threads() == 1
    assert main_process().torch_threads == ThreadCount(1)


def test_a_count_that_is_set_behind_the_wrapper_has_no_line(torch):
    set_count = torch.set_num_threads
    with tapeline.profile("run.tape"):
        pickle.loads(pickle.dumps(set_count))(2)
        work(torch, 10)
    assert main_process().torch_threads == ThreadCount(2)
    assert (torch.set_num_threads, set_count.__module__) == (set_count, "torch")


def test_the_main_thread_still_follows_a_count_that_is_set_before_it_works(script, torch):
    program = script("""
        import threading, torch, tapeline
        tapeline.step()
        other = threading.Thread(target=torch.set_num_threads, args=[5])
        other.start()
        other.join()
        torch.ones(100_000).sum()
        assert torch.get_num_threads() == 5
    """)
    record(program)
    assert main_process().torch_threads == ThreadCount(5)


def test_a_count_that_is_set_after_the_work_is_not_taken_for_it(torch):
    with tapeline.profile("run.tape"):
        work(torch, 10)
        torch.set_num_threads(5)
    assert main_process().torch_threads == ThreadCount(1)


def test_a_thread_that_records_still_follows_a_later_count(torch):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(tapeline.start, "run.tape").result()
        torch.set_num_threads(3)
        found = pool.submit(torch.get_num_threads).result()
        pool.submit(tapeline.stop).result()
    assert found == 3


def test_settings_are_bounded_and_the_loss_is_told(torch):
    loader = torch.utils.data.DataLoader(range(1))
    with tapeline.profile("run.tape"):
        exec(compile("list(loader)\n" * 70, "many.py", "exec"), {"loader": loader})
        for number in range(70):
            torch.set_num_threads(1 + number % 2)
        work(torch, 20_000)
    assert [one.line for one in main_process().loaders] == list(range(1, 65))
    assert main_process().torch_threads is None
    assert "settings_dropped" in codes(tapeline.load("run.tape"))


def test_without_stacks_there_are_no_lines(torch):
    with tapeline.profile("run.tape", stacks=False):
        torch.set_num_threads(2)
        list(torch.utils.data.DataLoader(range(2)))
    process = main_process()
    assert (process.loaders, process.torch_threads) == ((Loader(0, False, False),), ThreadCount(2))


def test_torchs_warnings_and_classes_are_as_they_were(torch):
    def warned():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            list(torch.utils.data.DataLoader(range(2), pin_memory=True, num_workers=1))
        return [(one.filename, one.lineno) for one in caught]

    module = torch.utils.data.dataloader
    kinds = (module._BaseDataLoaderIter, module._MultiProcessingDataLoaderIter)
    before = warned(), [dict(vars(kind)) for kind in kinds]
    with tapeline.profile():
        during = warned()
    assert (during, [dict(vars(kind)) for kind in kinds]) == before


@pytest.mark.parametrize("options", [("--steps", "5:7"), ("--ring", "1MB")])
def test_settings_outlast_what_is_left_out(script, options):
    program = script("""
        import torch
        torch.set_num_threads(3)  # threads
        weight = torch.ones(1, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.1)
        for _ in torch.utils.data.DataLoader(range(10), pin_memory=True):  # loop
            optimizer.step()
        for _ in range(30_000):
            weight + 1
    """)
    trace = record(*options, program)
    assert ("ring" in codes(trace)) == (options[0] == "--ring")
    process, file = main_process(), str(Path(program).resolve())
    assert process.loaders == (Loader(0, True, False, file, line_of(program, "loop")),)
    assert process.torch_threads == ThreadCount(3, file, line_of(program, "threads"))


def test_a_workers_count_is_torchs_and_not_the_loops_line(torch):
    with tapeline.profile("run.tape"):
        torch.set_num_threads(2)
        list(torch.utils.data.DataLoader(range(2), num_workers=1))
    (worker,) = [one for one in open_trace(Path("run.tape")).processes if one.is_worker]
    assert (worker.torch_threads, worker.loaders) == (ThreadCount(1), ())


def test_damaged_facts_are_counted_and_the_rest_is_read():
    good = {"num_workers": 2, "pin_memory": False, "persistent_workers": False}
    count = {"threads": 2, "on_main": True, "since_ns": 0}
    loaders = [None, [], good | {"num_workers": -1}, good | {"line": 2**70}, good | {"file": 1}]
    counts = ["2", count | {"threads": True}, count | {"since_ns": 1e300}, {"\ud800": 1}, count]
    with tapeline.profile("run.tape"):
        notes.describe_process(
            **{f"loader {n}": one for n, one in enumerate(loaders)},
            **{"loader x": good | {"file": "\udc80.py", "line": 3}},
            **{f"threads {n}": one for n, one in enumerate(counts)},
        )
    assert main_process().loaders == (Loader(2, False, False, "\\udc80.py", 3),)
    assert "damaged" in codes(tapeline.load("run.tape"))
