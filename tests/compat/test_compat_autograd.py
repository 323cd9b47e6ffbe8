"""The low-level interface, beside torch's legacy profiler."""

import json
import pickle
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT, line_of

import tapeline
from tapeline.compat import autograd, profiler
from tapeline.compat.autograd import ActiveProfilerType, ActivityType, ProfilerConfig, ProfilerState

pytestmark = pytest.mark.usefixtures("torch")


@pytest.fixture(autouse=True)
def _off_afterwards():
    yield
    if autograd.profiler_enabled():
        autograd._disable_profiler()


def outline(events):
    return [(event.kind(), event.name()) for event in events]


def elsewhere(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_pushes_and_pops_are_those_of_torchs_legacy_profiler(torch):
    def work():
        with autograd.record_function("range"):
            torch.nn.functional.linear(torch.ones(2, 3), weight).sum().backward()
        weight.grad = None

    weight, theirs = torch.ones(4, 3, requires_grad=True), torch.autograd
    extra = torch.profiler._ExperimentalConfig()
    flags = (True, False, False, False, False)
    theirs._enable_profiler_legacy(theirs.ProfilerConfig(theirs.ProfilerState.CPU, *flags, extra))
    work()
    (expected,) = theirs._disable_profiler_legacy()
    autograd._enable_profiler(ProfilerConfig(theirs.ProfilerState.CPU, *flags))
    work()
    (found,) = autograd._disable_profiler()

    assert len(found) > 50
    assert outline(found) == outline(expected)
    shapes = [[e.shapes() for e in es if e.name().startswith("aten")] for es in (found, expected)]
    assert shapes[0] == shapes[1]


def test_each_thread_has_a_list_even_if_it_has_ended():
    def nap(name):
        autograd._push_range(name)
        time.sleep(0.01)
        autograd._pop_range()

    began = time.perf_counter()
    autograd._enable_profiler(ProfilerState.CPU)
    threads = [threading.Thread(target=nap, args=(name,)) for name in "ab"]
    for thread in threads:
        thread.start()
        thread.join()
    own, *others = autograd._disable_profiler()
    elapsed_us = (time.perf_counter() - began) * 1e6

    assert outline(own) == [("mark", "__start_profile"), ("mark", "__stop_profile")]
    assert {event.thread_id() for event in own} == {threading.get_native_id()}
    assert 19_900 <= own[0].cpu_elapsed_us(own[1]) <= elapsed_us * 1.01
    for name, thread, (push, pop) in zip("ab", threads, others, strict=True):
        assert outline([push, pop]) == [("push", name), ("pop", "")]
        assert push.thread_id() == pop.thread_id() == thread.native_id
        assert push.cpu_elapsed_us(pop) >= 9_900
        assert not push.has_cuda()
        with pytest.raises(RuntimeError, match="no device time"):
            push.cuda_elapsed_us(pop)


def test_ranges_do_nothing_when_off():
    with tapeline.profile() as recording:
        autograd._pop_range()
        autograd._push_range("before")
        autograd._enable_profiler(ProfilerState.CPU)
        autograd._pop_range()
        autograd._push_range("left open")
        (events,) = autograd._disable_profiler()
        autograd._pop_range()
    assert outline(events)[1:-1] == [("push", "left open")]
    assert recording.trace.sql("select name from spans where kind = 'user'").fetchall() == [
        ("left open",)
    ]


def test_each_option_adds_its_detail(torch):
    layer, x = torch.nn.Linear(3, 4), torch.ones(2, 3)
    found = []
    for flag in (False, True):
        autograd._enable_profiler(ProfilerConfig(ProfilerState.KINETO, *[flag] * 5))
        kept = layer(x)  # call
        (events,) = autograd._disable_profiler()
        found += [event for event in events if event.name() == "aten::addmm"]
    off, on = found
    assert (off.shapes(), off.stack(), off.module(), off.flops()) == ([], [], None, 0)
    assert (on.shapes()[:3], on.module(), on.flops()) == ([[4], [2, 3], [3, 4]], "Linear", 48)
    assert f"({line_of(__file__, 'call')})" in on.stack()[2]
    assert (off.cpu_memory_usage(), on.cpu_memory_usage()) == (0, kept.nbytes)


@pytest.mark.parametrize(
    ("state", "kind"),
    [
        (ProfilerState.CPU, ActiveProfilerType.LEGACY),
        (ProfilerState.KINETO, ActiveProfilerType.KINETO),
    ],
)
def test_questions_are_answered_for_the_calling_thread(state, kind):
    def answers():
        return autograd.profiler_enabled(), autograd.profiler_type()

    config, off = ProfilerConfig(state, with_stack=True), (False, ActiveProfilerType.NONE)
    assert answers() == off
    autograd._enable_profiler(config)
    assert (*answers(), autograd.get_profiler_config()) == (True, kind, config)
    assert elsewhere(answers) == off
    with pytest.raises(RuntimeError, match="This thread has not enabled"):
        elsewhere(autograd.get_profiler_config)
    sent = json.dumps(config.to_dict())
    join = lambda: autograd._enable_profiler(ProfilerConfig.from_dict(json.loads(sent)))  # noqa: E731
    assert elsewhere(lambda: join() or answers()) == (True, kind)
    assert elsewhere(answers) == off
    elsewhere(autograd._disable_profiler)
    assert answers() == off


def test_a_profile_counts_as_enabled_and_is_stopped_only_by_itself():
    with profiler.profile(record_shapes=True):
        assert autograd.profiler_type() is ActiveProfilerType.KINETO
        assert autograd.get_profiler_config().report_input_shapes
        with pytest.raises(RuntimeError, match=r"profile\(\) started this"):
            autograd._disable_profiler()
    assert not autograd.profiler_enabled()


def test_the_kind_cannot_change_but_can_be_enabled_again(torch):
    autograd._enable_profiler(ProfilerState.CPU)
    torch.ones(1).exp()
    autograd._enable_profiler(ProfilerState.CPU)
    with pytest.warns(UserWarning, match="keeps the options"):
        autograd._enable_profiler(ProfilerConfig(ProfilerState.CPU, with_stack=True))
    for state in (ProfilerState.KINETO, ProfilerState.NVTX):
        with pytest.raises(RuntimeError, match=f"from CPU to {state.name} while it runs"):
            autograd._enable_profiler(state)
    with pytest.raises(RuntimeError, match="Disabled cannot be enabled"):
        autograd._enable_profiler(ProfilerState.Disabled)
    (events,) = autograd._disable_profiler()
    assert outline(events).count(("push", "aten::exp")) == 1
    with pytest.raises(RuntimeError, match="not running"):
        autograd._disable_profiler()


def test_what_needs_cuda_is_refused_without_it(torch):
    if torch.accelerator.is_available():
        pytest.skip("this machine has a device")
    for enable in (
        lambda: autograd._enable_profiler(ProfilerState.NVTX),
        lambda: autograd._enable_profiler(ProfilerState.CUDA),
        lambda: autograd._enable_profiler(ProfilerState.KINETO_GPU_FALLBACK),
        lambda: autograd._enable_profiler(ProfilerState.KINETO, set(ActivityType)),
        autograd.emit_nvtx().__enter__,
    ):
        with pytest.raises(RuntimeError, match="needs CUDA"):
            enable()
    with autograd.emit_nvtx(enabled=False):
        assert not tapeline.is_recording()


def test_a_config_can_be_sent_and_a_bad_one_is_named():
    config = ProfilerConfig(ProfilerState.CUDA, True, with_flops=True)
    assert ProfilerConfig.from_dict(json.loads(json.dumps(config.to_dict()))) == config
    assert pickle.loads(pickle.dumps(config)) == config
    for options, message in [
        ({}, "needs the key state"),
        ({"state": "CPU", "colour": 1}, "This has state, colour"),
        ({"state": "GPU"}, "no profiler state 'GPU'"),
        ({"state": "CPU", "with_stack": "no"}, "with_stack must be True or False"),
    ]:
        with pytest.raises(tapeline.Error, match=message):
            ProfilerConfig.from_dict(options)


def test_the_manuals_examples_run(capsys):
    page = ROOT / "docs" / "from-torch-profiler.md"
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.S):
        exec(example, {})
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("aten::addmm", "Linear", "push work"))
