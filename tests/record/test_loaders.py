"""Any loader leads to its worker's line, however and whenever that worker was started."""

import os
import pickle
import sys
from pathlib import Path

import pytest
from support import codes, column, execute, line_of, record, rows, wait_until

import tapeline
from tapeline.model.batches import batch_links
from tapeline.model.landmarks import Landmark
from tapeline.model.run import Run
from tapeline.readers.opening import open_trace
from tapeline.record.invitations import Invitation

PROGRAM = """
    import multiprocessing, os, sys, torch

    class Numbers(torch.utils.data.Dataset):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return torch.full([index + 1], index).sin()  # item

    def numbers(**options):
        return torch.utils.data.DataLoader(Numbers(), None, num_workers=1, **options)

    if __name__ == "__main__":
"""


class Numbers:
    """The shape of an item says which it is."""

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return sys.modules["torch"].ones(index + 1).sin()  # in the worker


def handed_over(tape="run.tape"):
    """For each wait that has a fetch: which wait it was, and the item that the fetch made."""
    run, trace = Run(open_trace(Path(tape))), tapeline.load(tape)
    every = [run.skeleton(one.process).landmarks.handovers for one in run.events.processes]
    fetches, waits = batch_links(run.events, type(every[0]).joined(every))
    starts = column(trace, "select start_ns from spans where name like 'enumerate%' order by 1")
    items = rows(trace, "select process, start_ns, shapes from spans where name = 'aten::sin'")
    return [
        (starts.index(wait_ns), int(str(shapes).strip("[]")) - 1)
        for thread, start, end, wait_ns in zip(
            fetches.thread, fetches.start_ns, fetches.end_ns, waits.start_ns, strict=True
        )
        for process, at, shapes in items
        if process == run.events.threads[thread].process and start <= at < end
    ]


def in_order(items, first_wait=0):
    return list(enumerate(items, first_wait))


def lines_of_items(tape="run.tape"):
    return column(tapeline.load(tape), "select distinct line from spans where name = 'aten::sin'")


def problems(tape="run.tape"):
    """A worker that lives on takes a moment to see that the recording has ended."""
    wait_until(lambda: "live" not in codes(tapeline.load(tape)))
    return codes(tapeline.load(tape))


def plain(torch, **options):
    options = {"num_workers": 2, "multiprocessing_context": "fork"} | options
    return torch.utils.data.DataLoader(Numbers(), **options)


def stateful(torch, **options):
    make = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    return make(Numbers(), num_workers=2, multiprocessing_context="fork", **options)


def accelerated(torch):
    prepare = pytest.importorskip("accelerate.data_loader").prepare_data_loader
    return prepare(plain(torch), num_processes=1, process_index=0)


def combined(torch):
    return pytest.importorskip("lightning.pytorch.utilities").CombinedLoader([plain(torch)])


def subclassed(torch):
    class Iterator(torch.utils.data.dataloader._MultiProcessingDataLoaderIter):
        def __init__(self, loader):
            super().__init__(loader)

        def _process_data(self, *args):
            return super()._process_data(*args)

    class Loader(torch.utils.data.DataLoader):
        def __iter__(self):
            return Iterator(self)

    return Loader(Numbers(), num_workers=2, multiprocessing_context="fork")


@pytest.mark.parametrize("make", [plain, stateful, accelerated, combined, subclassed])
def test_each_batch_leads_to_its_workers_line(torch, make):
    make(torch)  # for its imports
    with tapeline.profile("run.tape"):
        assert len([0 for _ in make(torch)]) == 12  # loop
    assert handed_over() == in_order(range(12))
    assert lines_of_items() == [line_of(__file__, "in the worker")]
    (loader,) = open_trace(Path("run.tape")).processes[0].loaders
    assert (loader.num_workers, loader.line) == (2, line_of(__file__, "loop"))
    assert problems() == []


def test_a_loader_that_resumes_from_its_state(torch):
    first, second = stateful(torch), stateful(torch)
    batches = iter(first)
    for _ in range(5):
        next(batches)
    second.load_state_dict(first.state_dict())
    with tapeline.profile("run.tape"):
        assert len([0 for _ in second]) == 7
    assert handed_over() == in_order(range(5, 12))


@pytest.mark.parametrize("make", [plain, stateful])
def test_persistent_workers_join_each_recording(torch, make):
    loader = make(torch, persistent_workers=True)
    expected = [batch.tolist() for batch in loader]
    for tape in ("first.tape", "second.tape"):
        with tapeline.profile(tape):
            assert [batch.tolist() for batch in loader] == expected
        list(loader)
    for tape in ("first.tape", "second.tape"):
        assert problems(tape) == []
        assert handed_over(tape) == in_order(range(12))


@pytest.mark.parametrize("make", [plain, stateful])
def test_workers_join_in_mid_epoch(torch, make):
    batches = iter(make(torch))
    for _ in range(3):
        next(batches)
    with tapeline.profile("run.tape"):
        assert [batch.numel() for batch in batches] == list(range(4, 13))
    # Two workers had been asked for two batches each.
    assert handed_over() == in_order(range(7, 12), first_wait=4)
    assert problems() == []


def test_workers_join_a_recording_of_some_steps(torch):
    loader = plain(torch, persistent_workers=True)
    list(loader)
    with tapeline.profile("run.tape", steps="0:30") as recording:
        for _ in loader:
            tapeline.step()
    assert codes(recording.trace) == []
    assert handed_over() == in_order(range(12))


def test_health_tells_of_workers_whose_batches_were_all_ordered_before(torch):
    batches = iter(plain(torch))
    with tapeline.profile("run.tape"):
        next(batches)
    assert problems() == ["workers_not_recorded"]
    assert not any("put" in vars(queue) for queue in batches._index_queues)
    assert len(list(batches)) == 11


def test_the_workers_start_and_end_are_data_but_no_fetch(torch):
    with tapeline.profile("run.tape"):
        list(plain(torch))
        next(iter(plain(torch)))
        list(torch.utils.data.DataLoader(range(1)))
    query = "select name, phase from spans where name similar to 'DataLoader s.*' order by start_ns"
    epoch = [("DataLoader start", "data"), ("DataLoader shutdown", "data")]
    assert rows(tapeline.load("run.tape"), query) == epoch * 2
    landmarks = Run(open_trace(Path("run.tape"))).skeleton(0).landmarks
    assert len(landmarks.marks(Landmark.FETCH)) == 13 + 1 + 2


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_that_are_not_forked_under_run(script, torch, method):
    program = script(f"{PROGRAM}        list(numbers(multiprocessing_context={method!r}))")
    assert codes(record(program)) == []
    assert handed_over() == in_order(range(6))
    assert lines_of_items() == [line_of(program, "item")]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_that_are_not_forked_under_profile(script, torch, method):
    program = script(f"""{PROGRAM}
        import tapeline
        multiprocessing.set_start_method({method!r})
        multiprocessing.set_forkserver_preload(["torch"])
        early = numbers(persistent_workers=True)
        list(early)
        before = dict(os.environ)
        with tapeline.profile("run.tape"):
            assert os.environ == before
            list(numbers())
            list(early)
        del early  # at the exit, its worker would be killed
        later = multiprocessing.Process()
        later.start()
        later.join()
        assert (later.exitcode, os.environ) == (0, before)
    """)
    assert execute(sys.executable, program, env={"RANK": "3", "WORLD_SIZE": "4"}).stderr == ""
    assert handed_over() == [*in_order(range(6)), *in_order(range(6), first_wait=7)]
    assert lines_of_items() == [line_of(program, "item")]
    main, *workers = open_trace(Path("run.tape")).processes
    assert [(one.is_worker, one.parent_pid, one.rank, one.complete) for one in workers] == [
        (True, main.pid, None, True)
    ] * 2


def test_a_forkserver_that_began_in_a_recording_serves_the_next_and_none_between(script):
    program = script("""
        import multiprocessing, tapeline
        def is_recording():
            with multiprocessing.get_context("forkserver").Pool(1) as pool:
                return pool.apply(tapeline.is_recording)
        if __name__ == "__main__":
            for tape in ("first.tape", "second.tape"):
                with tapeline.profile(tape):
                    print(is_recording())
                print(is_recording())
    """)
    assert execute(sys.executable, program).stdout.split() == ["True", "False"] * 2
    for tape in ("first.tape", "second.tape"):
        assert (len(open_trace(Path(tape)).processes), problems(tape)) == (2, [])


def test_workers_follow_the_programs_own_recording_and_come_back(script, torch):
    program = script(f"""{PROGRAM}
        import tapeline
        loader = numbers(persistent_workers=True, multiprocessing_context="fork")
        list(loader)
        with tapeline.profile("inner.tape"):
            list(loader)
        list(loader)
    """)
    assert codes(record(program)) == ["own_recording"]
    assert handed_over("inner.tape") == in_order(range(6))
    assert [item for _, item in handed_over()] == [*range(6)] * 2


def unpickle_in_a_child(message):
    code = "import pickle, sys; print(pickle.loads(bytes.fromhex(sys.argv[1])))"
    return execute(sys.executable, "-c", code, pickle.dumps(message).hex())


def test_a_process_that_cannot_join_runs_on_and_health_says_so():
    with tapeline.profile("run.tape") as recording:
        done = unpickle_in_a_child(Invitation(recording.path, {"unknown": 1}, "").around("order"))
    assert (done.stdout, done.stderr) == ("order\n", "")
    assert problems() == ["not_recorded"]


def test_an_invitation_that_comes_too_late_does_nothing():
    with tapeline.profile("run.tape") as recording:
        pass
    (leader,) = files = os.listdir("run.tape")
    late = Invitation(recording.path, {}, os.path.join(recording.path, leader))
    assert unpickle_in_a_child(late.around("order")).stdout == "order\n"
    assert os.listdir("run.tape") == files


def test_joining_asks_torch_nothing_that_a_fork_may_have_left_locked(torch, monkeypatch):
    asked = []
    monkeypatch.setattr(torch._C, "_accelerator_getAccelerator", lambda: asked.append(True))
    with tapeline.profile():
        torch.ones(1)
    assert not asked
