from collections.abc import Callable
from types import CodeType
from typing import Any, Self, SupportsFloat, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

IS_NATIVE: int
KNOWS_FRAMES: int
USES_CPU_COUNTER: int

class Span:
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...
    def __call__(self, function: _Function, /) -> _Function: ...

def span(name: str, **args: object) -> Span: ...
def compile_span(name: str, **args: object) -> Span: ...
def operator_span(name: str, **args: object) -> Span: ...
def internal_span(name: str, **args: object) -> Span: ...
def lasting_span(name: str, **args: object) -> Span:
    """An internal one that is recorded also while only times are, as a compilation's is."""

def push(name: str, **args: object) -> None: ...
def pop() -> None: ...
def mark(name: str, **args: object) -> None: ...
def counter(name: str, value: SupportsFloat) -> None: ...
def step(items: float, /) -> None: ...
def batch(name: str, shapes: str, dtypes: str, items: float, /) -> None:
    """What an outermost module is called with, where no shim says so."""

def is_recording() -> bool: ...
def set_annotation_helpers(
    encode_args: Callable[[dict[str, object]], str],
    decorate: Callable[..., Any],
    on_unmatched_pop: Callable[[], None],
    on_bad_counter: Callable[[str], None],
    /,
) -> None: ...
def forward_spans(to: Callable[[int], Any] | None, /) -> None:
    """Each span also enters the context manager that `to` makes from its label's id."""

def start(
    path: bytes,
    ledger: bytes,
    leader: bytes,
    stacks: bool,
    limit: int,
    limit_bytes: int,
    is_remote: bool,
    is_paused: bool,
    /,
) -> None: ...
def stop(at_exit: bool, /) -> int:
    """Return 0, or the errno that had ended the recording early."""

def flush() -> int:
    """Wait until a remote file has all that was recorded. Return 0 or an errno."""

def expect_exit(is_expected: bool, /) -> None:
    """Mark the file as ended in good order, or take that back."""

def hold_keeper(held: bool, /) -> None:
    """Around a fork: end the tape's own thread if Python would warn of it, or start it again."""

def call_after_fork(function: Callable[[], None], /) -> None:
    """From a fork's hook in the parent: call it as soon as new threads can cause no warning."""

def reserve_room(count: int, /) -> bool:
    """Book room in the job's bound for a file beside this process's, if there is any."""

def name_sampled_thread(tid: int, name: str, /) -> None:
    """For the sampler to write down."""

def limits() -> tuple[int, int]:
    """The most that this process's cgroups and machine allow: of millicores, and of memory."""

def wait_of_thread(pid: int, tid: int, /) -> tuple[int, int]:
    """What another process's thread waits for, as a SampleReason, and its futex's address or 0."""

def is_local(path: bytes, /) -> bool: ...
def is_first_interpreter() -> bool:
    """Whether this interpreter was the first of the process's to ask."""

def pause() -> None: ...
def resume() -> bool:
    """Return False if the tape has ended by itself, or cannot be written for now."""

def record_in_full(in_full: bool, /) -> None:
    """Or else begin no span, note no allocation and time no device. Points and samples go on."""

def count_steps(name: str, finished: float, /) -> None: ...
def begin_coasting(
    stepper: object, count_name: str, detail_name: str, finished: int, until: int, /
) -> None:
    """Let `coast_on` count this thread's steps of an optimizer, or for None the declared ones."""

def coast_on(stepper: object, /) -> bool:
    """Count a step that is only timed, if the count stays below `until`. Else return False."""

def end_coasting() -> int:
    """Return how many steps were counted since it began."""

def end_optimizer_step() -> None:
    """End this thread's `Optimizer.step` range now. A pause must follow before torch ends it."""

def watch(paths: list[bytes], on_change: Callable[[list[bytes]], bool], /) -> None:
    """After each change, call `on_change` with the files' first bytes, until it returns True.

    It runs on another thread.
    """

def hold_watching(held: bool, /) -> None:
    """End the watching thread, or start it again. No change is missed in between."""

def set_alarm(monotonic_ns: int, /) -> None:
    """From then on, call `on_change` also with no change. 0 is never."""

def note(kind: int, number: int, first: str, second: str, /) -> None: ...
def set_code_origins(prefixes: dict[str, int], store_source: bool, /) -> None: ...
def watch_sources(process_start_ns: int, words: list[list[str]], /) -> None:
    """Must come before source is stored. `words` is `masking.WORDS`. Only the first call counts."""

def take_unchecked_sources() -> list[tuple[str, bytes, dict[int, str]]]:
    """Each file, its text, and by address the names of the codes that it is not proved for."""

def mask_source(text: bytes, /) -> bytes: ...
def is_source_missing(file: str, /) -> bool: ...
def can_sample() -> bool: ...
def start_sampling(stacks: bool, resident_size: bool, is_left_on: bool, /) -> None: ...
def stop_sampling() -> None: ...
def know_modules(module_type: type, module_call: CodeType | None, /) -> None: ...
def name_running_modules() -> None:
    """Let samples know the modules that this thread is in. Any other event does so too."""

def attach_torch(
    shim: bytes, tensor_impl_getter: object, shapes: bool, memory: bool, /
) -> None: ...
def nvtx_span(name: str, **args: object) -> Span: ...
def nvtx_mark(name: str, **args: object) -> None: ...
def has_nvtx() -> bool: ...
def start_nvtx(annotators: list[Any], /) -> None: ...
def send_operators_to_nvtx(shim: bytes, shapes: bool, /) -> None: ...
def stop_nvtx() -> None: ...
def time_device(name: str, hooks: object, in_use: list[int], synchronize: bool, /) -> None:
    """With no hooks, torch's own events time the device."""

def stop_timing() -> None: ...
def note_capture(begins: bool, /) -> None: ...
def has_nvidia_driver() -> bool: ...
def load_cupti(library: bytes, /) -> str | None:
    """Return why it failed, as do start_cupti and watch_cuda_memory."""

def start_cupti() -> str | None: ...
def stop_cupti(finalize: bool, /) -> None: ...
def watch_cuda_memory(shim: bytes | None, skips_steps: bool, /) -> str | None: ...
def detach_torch() -> None: ...
def objects_of_types(types: tuple[type, ...], youngest_threshold: int, /) -> list[Any] | None:
    """Among those of `gc.get_objects`. None where the collector's lists cannot be read."""

def adopt_tensor(tensor: object, role: int, /) -> None: ...
def on_collection(phase: str, info: dict[str, int], /) -> None: ...
def trace_calls() -> Callable[..., Any] | None:
    """Return the hook for new threads, or None if another profiler has the slot."""

def untrace_calls() -> bool:
    """Return whether the hook was still in place."""

def trace_lines(into_tape: bool, /) -> Callable[..., Any] | None: ...
def untrace_lines() -> tuple[bool, list[tuple[CodeType, int, int, int]]]: ...
