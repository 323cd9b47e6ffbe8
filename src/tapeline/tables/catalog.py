"""What each public table and column means: the source of `describe`, the help and the manual.

After a change here, run `python docs/write_tables.py`. The text is Markdown, with links from
`docs/`. Every command imports this, so it imports nothing that is slow.
"""

import re
from typing import NamedTuple

DESCRIPTION = ("column_name", "column_type", "meaning")  # the columns of `describe`


class Field(NamedTuple):
    name: str
    type: str
    meaning: str


class Entry(NamedTuple):
    rows: str  # what a row stands for, short enough for a line of the help
    fields: tuple[Field, ...]  # in the table's order
    note: str = ""


def schema_of(table: str) -> str:
    """As in `create table`."""
    return ", ".join(f"{field.name} {field.type}" for field in CATALOG[table].fields)


def without_markup(text: str) -> str:
    return re.sub(r"\[([^\[\]]+)\]\([^)]+\)", r"\1", text).replace("`", "")


_PROCESS = Field("process", "INTEGER", "The process, as its key in `processes`")

CATALOG = {
    "processes": Entry(
        "Each process, with its rank and host",
        (
            Field(
                "process",
                "INTEGER",
                "The key that other tables use, since pids collide across hosts",
            ),
            Field("pid", "BIGINT", "Its process id on its host"),
            Field(
                "rank",
                "INTEGER",
                "From `init_process_group`, or else [the "
                "launcher](ranks.md#which-processes-are-ranks)",
            ),
            Field("host", "VARCHAR", "The name of its machine"),
            Field("name", "VARCHAR", "The script's, the module's or the worker's"),
            Field("source", "VARCHAR", "The name of its file in the trace"),
            Field("epoch_ns", "BIGINT", "Its wall clock at time 0"),
            Field(
                "complete", "BOOLEAN", "False if it died, still runs, or stopped recording early"
            ),
            Field("start_ns", "BIGINT", "Its first known moment"),
            Field("end_ns", "BIGINT", "Its last known moment"),
        ),
    ),
    "spans": Entry(
        "Each operator, named range and kernel",
        (
            Field("id", "BIGINT", "The key that other tables use"),
            Field("parent_id", "BIGINT", "The span that was innermost when this one began"),
            _PROCESS,
            Field("tid", "BIGINT", "The thread on which it began"),
            Field("thread", "VARCHAR", "That thread's name"),
            Field(
                "kind",
                "VARCHAR",
                "`op`, `user`, `python`, `gc`, `compile`, `runtime`, `kernel`, `memcpy`, `memset` "
                "or `other`",
            ),
            Field("category", "VARCHAR", "An imported file's own `cat`"),
            Field("name", "VARCHAR", "Such as `aten::addmm`, or what was given to `span()`"),
            Field("start_ns", "BIGINT", "When it began"),
            Field(
                "dur_ns",
                "BIGINT",
                "Its length. An unfinished span lasts until its process's last known moment",
            ),
            Field("self_ns", "BIGINT", "The time in which none of its children was open"),
            Field("finished", "BOOLEAN", "Whether its end was recorded"),
            Field("step", "INTEGER", "The number of its step, from 0"),
            Field("phase", "VARCHAR", "`data`, `forward`, `backward` or `optimizer`"),
            Field("model", "VARCHAR", "The name of the root module that it ran in"),
            Field(
                "module",
                "VARCHAR",
                "The layer's path within that model; the root's own path is empty",
            ),
            Field(
                "file",
                "VARCHAR",
                "The file of the innermost frame of your own code. A backward operator has its "
                "forward operator's frame",
            ),
            Field("line", "INTEGER", "The line that was running in that frame"),
            Field("function", "VARCHAR", "That frame's function"),
            Field(
                "shapes",
                "JSON",
                "One item for each input: `[]` for what is no tensor, and a list for a list of "
                "tensors",
            ),
            Field(
                "dtypes",
                "JSON",
                "One item for each input: `null` for what is no tensor, and a list for a list of "
                "tensors",
            ),
            Field(
                "flops",
                "BIGINT",
                "Floating-point operations, on only one span of a nested family, so that sums are "
                "right",
            ),
            Field("device", "VARCHAR", "For device work, as in `cuda:0`"),
            Field("stream", "BIGINT", "For device work, the stream that ran it"),
            Field(
                "args",
                "JSON",
                "A span's keywords; `{\"args\": text}` for `record_function`; a convolution's "
                "settings",
            ),
            Field(
                "stack",
                "VARCHAR[]",
                "The whole Python stack on which it really ran, outermost first",
            ),
            Field(
                "library_file",
                "VARCHAR",
                "As `file`, but going on into a library that holds the model's code",
            ),
            Field("library_line", "INTEGER", "The line that was running in `library_file`"),
        ),
    ),
    "marks": Entry(
        "Each named moment, from `tapeline.mark()`",
        (
            _PROCESS,
            Field("tid", "BIGINT", "The thread that made it"),
            Field("name", "VARCHAR", "The name that it was given"),
            Field("time_ns", "BIGINT", "When it was made"),
            Field("args", "JSON", "Its keywords"),
        ),
    ),
    "counters": Entry(
        "Each value of a counter, from `tapeline.counter()`",
        (
            _PROCESS,
            Field("tid", "BIGINT", "The thread that gave the value"),
            Field("name", "VARCHAR", "The counter's name"),
            Field("time_ns", "BIGINT", "When the value was given"),
            Field("value", "DOUBLE", "The counter's value at that time"),
        ),
    ),
    "flows": Entry(
        "Each link from a span to one that it caused",
        (
            Field("from_id", "BIGINT", "The cause, as an `id` in `spans`"),
            Field("to_id", "BIGINT", "The effect, as an `id` in `spans`"),
            Field(
                "kind",
                "VARCHAR",
                "`backward`: an operator to its autograd node. `batch`: a worker's fetch to the "
                "wait for it. `launch`: an operator to device work. Or `other`",
            ),
        ),
    ),
    "samples": Entry(
        "Each sample of a Python thread's stack",
        (
            _PROCESS,
            Field("tid", "BIGINT", "The thread that was sampled"),
            Field("time_ns", "BIGINT", "When it was taken"),
            Field("weight_ns", "BIGINT", "The time that the sample stands for"),
            Field("state", "VARCHAR", "`running` (or ready to), or `waiting`, also for the GIL"),
            Field("file", "VARCHAR", "The file of the innermost frame of your own code"),
            Field("line", "INTEGER", "The line that was running in that frame"),
            Field("function", "VARCHAR", "That frame's function"),
            Field("stack", "VARCHAR[]", "The whole Python stack, outermost first"),
            Field(
                "in_operator",
                "BOOLEAN",
                "Whether it fell in an operator, compilation or collection, whose time is "
                "measured anyway. NULL where operators were not recorded",
            ),
            Field(
                "reason",
                "VARCHAR",
                "[Why it was there](libraries.md#reasons): `python`, `library`, `autograd`, "
                "`operator`, `disk`, `network`, `lock`, `gil`, `sleep`, `starved`, `pipe` or "
                "`child`. NULL where the evidence does not decide",
            ),
            Field(
                "library", "VARCHAR", "The native library that it ran or waited in, such as `numpy`"
            ),
        ),
    ),
    "allocations": Entry(
        "Each block of tensor memory, from allocation to free",
        (
            _PROCESS,
            Field("device", "VARCHAR", "`cpu`, or as in `cuda:0`"),
            Field("bytes", "BIGINT", "The block's size"),
            Field(
                "alloc_ns",
                "BIGINT",
                "When it was allocated. NULL for what was there before the recording",
            ),
            Field("free_ns", "BIGINT", "When it was freed. NULL where no free was seen"),
            Field("span_id", "BIGINT", "The innermost span that was open"),
            Field("file", "VARCHAR", "That span's `file`"),
            Field("line", "INTEGER", "That span's `line`"),
            Field("model", "VARCHAR", "The name of the root of `module`"),
            Field(
                "module",
                "VARCHAR",
                "The layer's path. For a parameter, the module that holds it, or the first of "
                "several",
            ),
            Field(
                "role",
                "VARCHAR",
                "`parameter`, `gradient`, `optimizer`, `activation`, `temporary` or `other`",
            ),
        ),
    ),
    "lines": Entry(
        "Each line of your own code that has a cost, in each process",
        (
            _PROCESS,
            Field("file", "VARCHAR", "The source file's path"),
            Field("line", "INTEGER", "The line's number, from 1"),
            Field("function", "VARCHAR", "The function that it is in"),
            Field("hits", "BIGINT", "How often it ran, with `--lines`"),
            Field(
                "time_ns",
                "BIGINT",
                "Wall time including callees: exact with `--lines`, else operators plus samples",
            ),
            Field("forward_ns", "BIGINT", "The time of its operators"),
            Field("backward_ns", "BIGINT", "The time of their backward pass"),
            Field("device_ns", "BIGINT", "The device work that they launched"),
            Field(
                "alloc_bytes",
                "BIGINT",
                "The bytes of tensors that it allocated, freed again or not",
            ),
            Field("flops", "BIGINT", "Its operators' floating-point operations"),
            Field("self_ns", "BIGINT", "All the host time that it is charged with"),
            Field("python_ns", "BIGINT", "The part of `self_ns` in which it ran outside operators"),
            Field("wait_ns", "BIGINT", "The part of `self_ns` in which it waited"),
            Field("compile_ns", "BIGINT", "The part of `self_ns` in which it compiled"),
        ),
    ),
    "steps": Entry(
        "Each step, divided into data, forward, backward and the rest",
        (
            _PROCESS,
            Field("step", "INTEGER", "Its number in its thread's loop, from 0"),
            Field("start_ns", "BIGINT", "When it began"),
            Field(
                "dur_ns",
                "BIGINT",
                "Its length. `data_ns`, `forward_ns`, `backward_ns`, `optimizer_ns`, `comm_ns`, "
                "`other_ns` and `evaluation_ns` add up to it",
            ),
            Field("data_ns", "BIGINT", "Fetching batches, or waiting for them"),
            Field("forward_ns", "BIGINT", "The forward pass"),
            Field("backward_ns", "BIGINT", "The backward pass"),
            Field("optimizer_ns", "BIGINT", "The optimizer's work"),
            Field("comm_ns", "BIGINT", "Communication that nothing else hid"),
            Field("other_ns", "BIGINT", "What is in no other part of the step"),
            Field("compile_ns", "BIGINT", "Compiling, which is within `other_ns`"),
            Field("warm_up", "BOOLEAN", "Whether it is left out of per-step figures"),
            Field("tid", "BIGINT", "The thread whose loop it is. A process can have several"),
            Field("kind", "VARCHAR", "`train`, or `call` for a step that only calls a model"),
            Field(
                "model",
                "VARCHAR",
                "The model that has most of the step's time. Each model of a sweep has its own "
                "steps and warm-up",
            ),
            Field(
                "items",
                "BIGINT",
                "From `tapeline.step(items=N)`, else from the batches that the model was called "
                "with. NULL if unknown",
            ),
            Field(
                "evaluation_ns",
                "BIGINT",
                "Evaluation, which is a part of the step beside `other_ns`",
            ),
            Field(
                "generation_ns", "BIGINT", "Generation and rollouts, which are within `other_ns`"
            ),
            Field("checkpoint_ns", "BIGINT", "Saving checkpoints, which is within `other_ns`"),
            Field(
                "starved_ns",
                "BIGINT",
                "The time in which the thread was ready to run and had no core. NULL if no sample "
                "says",
            ),
            Field(
                "in_full",
                "BOOLEAN",
                "Whether its operators are in the trace. If not, its parts are NULL",
            ),
            Field(
                "step_count",
                "BIGINT",
                "How many steps the row stands for, from `step` on. Its times are their sum",
            ),
        ),
    ),
    "collectives": Entry(
        "Each collective on each rank, and who was late for it",
        (
            _PROCESS,
            Field("rank", "INTEGER", "That process's rank"),
            Field(
                "group_name",
                "VARCHAR",
                "torch's name for the process group; `0` is the default one",
            ),
            Field(
                "seq",
                "BIGINT",
                "torch's number within the group, less sends and receives. Where the trace lacks "
                "it, counted from 1",
            ),
            Field(
                "name",
                "VARCHAR",
                "Such as `all_reduce`, `all_gather`, `reduce_scatter`, `broadcast`, `barrier`",
            ),
            Field("bytes", "BIGINT", "What this rank puts in"),
            Field(
                "start_ns",
                "BIGINT",
                "The start of the work on gloo's thread, or of NCCL's kernel; of the call, if the "
                "trace has neither",
            ),
            Field("dur_ns", "BIGINT", "The length of that work, kernel or call"),
            Field(
                "wait_ns",
                "BIGINT",
                "The part before the last rank came. NULL if it did not end, or no other rank has "
                "it",
            ),
            Field("late_rank", "INTEGER", "The rank that came last"),
            Field("span_id", "BIGINT", "The call, for its line and step"),
        ),
        "[Many ranks](ranks.md#the-collectives-table) says how they are matched.",
    ),
    "health": Entry(
        "Each thing that was dropped, cut or guessed",
        (
            Field(
                "process",
                "INTEGER",
                "Its key in `processes`. NULL where it concerns no recorded process",
            ),
            Field("code", "VARCHAR", "One of [the health codes](health.md)"),
            Field("count", "BIGINT", "How often it happened, or to how many things"),
            Field("message", "VARCHAR", "What happened, in words"),
        ),
        "It is empty when all is well.",
    ),
    "device_time": Entry(
        "Each device's busy and idle time, in each process",
        (
            _PROCESS,
            Field("device", "VARCHAR", "As in `cuda:0`"),
            Field("span_ns", "BIGINT", "From the first work's start to the last one's end"),
            Field("busy_ns", "BIGINT", "The part of `span_ns` in which some stream had work"),
            Field("idle_ns", "BIGINT", "The rest of `span_ns`"),
            Field("compute_ns", "BIGINT", "The time in kernels that do not communicate"),
            Field(
                "comm_ns", "BIGINT", "The time in [kernels that communicate](gpus.md#communication)"
            ),
            Field("overlap_ns", "BIGINT", "The time in both sorts of kernel at once"),
        ),
        "A device's streams are taken together.",
    ),
    "findings": Entry(
        "Each thing that is worth fixing, worst first",
        (
            Field(
                "code",
                "VARCHAR",
                "Which of [the rules](method.md#findings) found it, such as `data_wait`",
            ),
            Field("file", "VARCHAR", "The file to look in, if there is one"),
            Field("line", "INTEGER", "The line of that file"),
            Field("cost_ns", "BIGINT", "What fixing it would save per step"),
            Field(
                "cost_bytes", "BIGINT", "What it adds to the peak; for `memory_growth`, per step"
            ),
            Field("message", "VARCHAR", "What was measured, and the remedy if one is known"),
            Field("model", "VARCHAR", "The model that it is about, if there is one"),
            Field("module", "VARCHAR", "The path of the layer that it is about, if there is one"),
            Field(
                "process", "INTEGER", "The process in which it was found, as its key in `processes`"
            ),
            Field("rank", "INTEGER", "That process's rank"),
        ),
    ),
}
