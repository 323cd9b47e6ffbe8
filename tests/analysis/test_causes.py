"""A finding names the cause, with a remedy that fits the run, and promises no time twice."""

import itertools

import pytest
from device_support import Machine
from loop_support import Program
from support import MS, line_of, record, rows

import tapeline
from tapeline.events import Label, Loader, ThreadCount


def training(fault, steps=11, **facts):
    program = Program()
    for step in range(steps):
        fault(program, step)
        program.train()
    return program.trace(**facts)


def found(trace):
    return rows(trace, "select code, line, round(cost_ns / 1e6) from findings")


def message(trace):
    return rows(trace, "select message from findings")[0][0]


@pytest.mark.parametrize(("ms", "expected"), [(40, [("starved", None, 40)]), (4, [])])
def test_a_wait_for_a_core_is_no_lines_fault(ms, expected):
    assert found(training(lambda program, _: program.python(5, ms, "starved"))) == expected


def test_nor_is_a_step_that_was_slow_for_want_of_one():
    assert (
        found(training(lambda program, step: program.python(5, 100 * (step == 7), "starved"), 21))
        == []
    )


def test_a_fault_is_still_found_on_a_busy_machine_and_costs_its_own_time():
    def fault(program, _):
        program.python(5, 60)
        program.python(5, 60, "starved")

    assert found(training(fault)) == [("starved", None, 60), ("python_bound", 5, 60)]


def test_a_wait_for_the_disk_is_not_python():
    assert found(training(lambda program, _: program.python(5, 30, "disk"))) == [
        ("disk_wait", 5, 30)
    ]


def test_nor_is_it_a_slow_loader_too():
    def fault(program, _):
        with program.span(4, "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"):
            program.python(5, 30, "disk")

    assert found(training(fault)) == [("disk_wait", 5, 30)]


@pytest.mark.parametrize(
    ("why", "named"),
    [
        ({}, "in sympy, most in expand"),
        ({"reason": "library", "library": "tokenizers"}, "in tokenizers"),
        ({"reason": "lock", "library": "tokenizers"}, "in tokenizers"),
        ({"reason": "network"}, "waiting for the network"),
    ],
)
def test_a_library_is_named_and_nobody_is_told_to_rewrite_it(why, named):
    trace = training(lambda program, _: program.in_library(5, "sympy", "expand", 30, **why))
    assert found(trace) == [("library_bound", 5, 30)]
    assert named in message(trace)
    assert "tensor operations" not in message(trace)


@pytest.mark.parametrize(
    ("inside", "expected"), [("framework", []), ("PIL", [("library_bound", 3, 30)])]
)
def test_the_library_that_runs_the_loop_is_not_blamed_for_that(inside, expected):
    program = Program()
    with program.inside(3, "Trainer.fit", "/lib/site-packages/framework/loop.py"):
        for _ in range(11):
            program.in_library(5, inside, "work", 30)
            program.train()
    assert found(program.trace()) == expected


def test_the_autograd_engine_is_not_the_users_python():
    assert found(training(lambda program, _: program.python(11, 30, "autograd"))) == []


def test_python_in_some_steps_is_one_finding():
    assert found(training(lambda program, step: program.python(5, 300 * (step in (3, 8))))) == [
        ("python_bound", 5, 60)
    ]


@pytest.mark.parametrize(("line", "remedy"), [(5, True), (12, False)])
def test_a_slow_step_has_a_remedy_only_if_it_did_other_work(line, remedy):
    program = Program()
    for step in range(11):
        if line == 5 and step == 7:
            program.operator(5, 300, "aten::svd")
        program.backward(11, 20, program.call(10, 10))
        program.optimize(12, 10 + 300 * (line == 12 and step == 7))
    trace = program.trace()
    assert found(trace) == [("slow_step", line, 30)]
    assert ("less often" in message(trace)) == remedy


@pytest.mark.parametrize(
    ("loader", "cores", "advised"),
    [
        (Loader(0, False, False), 4, True),
        (Loader(0, False, False), 1, False),
        (Loader(2, False, False), 4, False),
    ],
)
def test_workers_are_advised_only_where_there_are_none_and_a_core_for_one(loader, cores, advised):
    trace = training(lambda program, _: program.fetch(5, 30), loaders=(loader,), cores=cores)
    assert found(trace) == [("data_wait", 5, 30)]
    assert ("set num_workers" in message(trace)) == advised


@pytest.mark.parametrize("persistent", [False, True])
def test_persistent_workers_are_not_advised_twice(persistent):
    loaders = (Loader(2, False, persistent),)
    trace = training(lambda program, step: program.fetch(5, 300 * (step == 5)), loaders=loaders)
    assert ("persistent_workers" in message(trace)) != persistent


@pytest.mark.parametrize(
    ("threads", "workers", "line", "remedy"),
    [(8, 0, 2, "set_num_threads(2)"), (1, 6, 4, "from 6 to 1"), (1, 0, 5, "of your own")],
)
def test_too_many_threads_are_put_down_to_the_setting_that_made_them(
    threads, workers, line, remedy
):
    def fault(program, _):
        program._points.append((Label("busy", ""), program.now * MS, 8))
        program.python(5, 100, "starved")

    facts = {
        "torch_threads": ThreadCount(threads, "/train.py", 2),
        "loaders": (Loader(workers, False, False, "/train.py", 4),),
    }
    trace = training(fault, cores=2, **facts)
    assert found(trace) == [("oversubscribed", line, 100)]
    assert remedy in message(trace)


@pytest.mark.parametrize(("items", "codes"), [(1, ["unbatched"]), (64, [])])
def test_calls_with_one_item(items, codes):
    program = Program()
    for _ in range(40):
        program.call(5, 2, items=items, gradients=False, is_thin=True)
    trace = program.trace()
    assert [(code, line) for code, line, _ in found(trace)] == [(code, 5) for code in codes]


@pytest.mark.parametrize(("prompts", "codes"), [(1, []), (8, ["unbatched"])])
def test_the_tokens_of_one_prompt_cannot_be_batched(prompts, codes):
    program = Program()
    for _ in range(prompts):
        for token in range(30):
            program.call(
                5, 2, items=1, gradients=False, is_thin=True, width=1 if token else 9, dtype="Long"
            )
    assert [code for code, *_ in found(program.trace())] == codes


@pytest.mark.parametrize(
    ("optimizer", "operator", "expected"),
    [
        ("AdamW", "addcdiv_", [("slow_optimizer", 12, 60)]),
        ("AdamW", "_fused_adamw_", []),
        ("Muon", "addcdiv_", []),
    ],
)
def test_an_optimizer_is_told_to_fuse_only_if_it_can_and_does_not(optimizer, operator, expected):
    program = Program()
    for _ in range(11):
        program.backward(11, 20, program.call(10, 10))
        program.optimize(12, 80, optimizer, f"aten::{operator}")
    assert found(program.trace()) == expected


@pytest.mark.parametrize(
    ("operator", "remedy"), [("softmax", "sdpa_kernel"), ("dropout", "dropout to 0")]
)
def test_attentions_math_fallback(operator, remedy):
    def fault(program, _):
        with program.span(5, Label("op", "aten::_scaled_dot_product_attention_math")):
            program.operator(5, 10, "aten::bmm", "[[2,4,4],[2,4,4]]")
            program.operator(5, 50, f"aten::{operator}")

    trace = training(fault)
    assert found(trace) == [("slow_path", 5, 48)]
    assert remedy in message(trace)


@pytest.mark.parametrize(
    ("kernel", "remedy"),
    [
        ("ampere_sgemm_128x64_nn", 'autocast, or call torch.set_float32_matmul_precision("high").'),
        ("volta_sgemm_64x64_tn", "Use torch.autocast."),
        ("cutlass_80_tensorop_bf16_s16816gemm_bf16_256x128_64x3_tn_align2", "multiple of 8."),
        ("cutlass_80_tensorop_s1688gemm_256x64_16x4_nn_align4", None),
        ("sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n", None),
    ],
)
def test_products_that_miss_the_tensor_cores(kernel, remedy):
    def step(machine, _):
        with machine.line(5), machine.span("cpu_op", "aten::mm"):
            machine.launch(4000, name=kernel)

    trace = Machine().run(step).trace()
    assert found(trace) == [("slow_path", 5, 2)] * bool(remedy)
    assert not remedy or message(trace).endswith(remedy)


def recorded(work, steps=8):
    with tapeline.profile() as recording:
        for _ in range(steps):
            work()
    return rows(
        recording.trace, "select code, line, cost_bytes from findings where code != 'starved'"
    )


@pytest.mark.parametrize("gradients", [True, False])
def test_a_graph_that_no_backward_pass_uses(torch, gradients):
    model = torch.nn.Sequential(
        torch.nn.Linear(64, 1024), torch.nn.Tanh(), torch.nn.Linear(1024, 64)
    )
    state = [torch.ones(256, 64)]

    def sample():
        with torch.set_grad_enabled(gradients):
            state[0] = model(state[0])  # samples

    findings = recorded(sample, 20)
    assert [row[:2] for row in findings] == [
        ("needless_grad", line_of(__file__, "samples"))
    ] * gradients
    assert not gradients or findings[0][2] == pytest.approx(20 << 20, rel=0.15)


def test_a_teacher_whose_result_is_detached(torch):
    layers = [one for _ in range(12) for one in (torch.nn.Linear(64, 64), torch.nn.Tanh())]
    teacher, student = torch.nn.Sequential(*layers), torch.nn.Linear(64, 64)
    optimizer, batch = torch.optim.SGD(student.parameters(), 0.1), torch.ones(4096, 64)

    def step():
        guess = student(batch)
        target = teacher(batch).detach()  # teaches
        (guess - target).sum().backward()
        optimizer.step()

    assert ("needless_grad", line_of(__file__, "teaches")) in [row[:2] for row in recorded(step)]


def test_what_inference_keeps_is_its_result(torch):
    model, results = torch.nn.Linear(512, 512), []
    with torch.no_grad():
        findings = recorded(lambda: results.append(model(torch.ones(64, 512))), 40)
    assert "memory_growth" not in [code for code, *_ in findings]


@pytest.mark.alone
@pytest.mark.parametrize("reentrant", [False, True])
def test_what_recomputing_costs(torch, reentrant):
    from torch.utils.checkpoint import checkpoint

    class Block(torch.nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                torch.ones(700, 700).mm(torch.ones(700, 700))
            return super().forward(x).tanh()

    block, x = Block(8, 8), torch.ones(16, 8, requires_grad=True)
    optimizer = torch.optim.SGD(block.parameters(), 0.1)

    def step():
        checkpoint(block, x, use_reentrant=reentrant).sum().backward()  # checkpoints
        optimizer.step()

    assert ("recomputation", line_of(__file__, "checkpoints"), None) in recorded(step, 12)


@pytest.mark.alone
def test_the_outlier_among_named_layers(torch):
    class Heads(torch.nn.Module):
        def __init__(self):
            super().__init__()
            widths = {"colour": 8, "size": 8, "word": 16384, "mood": 8}
            self.heads = torch.nn.ModuleDict(
                {name: torch.nn.Linear(256, n) for name, n in widths.items()}
            )

        def forward(self, x):
            return [head(x) for head in self.heads.values()]

    model = Heads()
    with torch.no_grad(), tapeline.profile() as recording:
        for _ in range(8):
            model(torch.ones(128, 256))
    assert ("hot_module", "heads.word") in rows(
        recording.trace, "select code, module from findings"
    )


@pytest.mark.alone
def test_the_hidden_layer_of_a_plain_network_is_no_outlier(torch):
    sizes = itertools.pairwise([8, 1024, 1024, 2])
    model = torch.nn.Sequential(*(torch.nn.Linear(*pair) for pair in sizes))
    with torch.no_grad(), tapeline.profile() as recording:
        for _ in range(8):
            model(torch.ones(256, 8))
    assert [row["module"] for row in recording.trace.top("module").data[:2]] == ["", "1"]
    assert ("hot_module",) not in rows(recording.trace, "select code from findings")


@pytest.mark.alone
def test_workers_that_start_again_are_not_blamed_for_their_line(torch, script):
    program = script("""
        import time, torch
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        class Items:
            def __len__(self): return 6
            def __getitem__(self, index): return time.sleep(0.01) or torch.ones(2)
        starts = lambda _: time.sleep(1.5)
        for _ in range(2):
            for batch in torch.utils.data.DataLoader(
                Items(), num_workers=1, worker_init_fn=starts, multiprocessing_context="fork"
            ):
                model(batch).sum().backward()
                optimizer.step()
    """)
    assert "persistent_workers=True" in message(record(program))


@pytest.mark.alone
def test_ranks_that_wait_for_an_evaluation_are_told_so_once(torch, script):
    program = script("""
        import os, time, torch, torch.distributed as dist
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"

        def evaluate(model):
            for _ in range(5):
                with torch.no_grad():
                    model(torch.ones(4, 2))
                time.sleep(0.05)

        def work(rank):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            model = torch.nn.Linear(2, 2)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for step in range(20):
                if step % 5 == 3:
                    rank or evaluate(model)
                    dist.barrier()
                model(torch.ones(4, 2)).sum().backward()
                optimizer.step()
                time.sleep(0.005)
            dist.barrier()

        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """)
    trace = record(program)
    findings = rows(trace, "select code, message from findings where code != 'starved'")
    assert [code for code, _ in findings] == ["straggler"]
    assert "while it evaluates" in findings[0][1]
