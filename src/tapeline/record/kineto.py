"""Records operators through torch's own profiler, into a JSON file beside the process's file.

Everything else still goes to the tape, and the reader puts the two together.
"""

import contextlib
import os
import time
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from tapeline import _native
from tapeline.layout import FORWARDED_SPAN, KINETO_SUFFIX, PROCESS_SUFFIX
from tapeline.record import notes
from tapeline.record.config import Config
from tapeline.record.patches import Patches


class KinetoEngine:
    def __init__(self, torch: ModuleType, config: Config, patches: Patches, file: str) -> None:
        self._path = file.removesuffix(PROCESS_SUFFIX) + KINETO_SUFFIX
        self._profiler: Any = None
        if torch.autograd._profiler_enabled():
            notes.report("no_operators", f"Operators are not recorded: {_TAKEN}", aloud=True)
            return
        options: dict[str, Any] = {"record_shapes": config.shapes, "profile_memory": config.memory}
        if config.gpu == "off":
            options["activities"] = [torch.profiler.ProfilerActivity.CPU]
        # torch's stacks come from the interpreter's one profile hook, which `calls` needs too.
        options["with_stack"] = config.stacks and not config.calls
        # torch sees either allocations or every thread, and older versions never the latter.
        with contextlib.suppress(TypeError):
            if not config.memory:
                everywhere = torch.profiler._ExperimentalConfig(profile_all_threads=True)
                options["experimental_config"] = everywhere
        profiler = torch.profiler.profile(**options)
        with _silenced():
            profiler.start()
        self._profiler = profiler
        notes.describe_process(engine="kineto", kineto_start_ns=time.time_ns())
        # As ranges of torch's too, spans are on its clock and so nest exactly with its operators.
        _native.forward_spans(
            lambda label: torch.autograd.profiler.record_function(f"{FORWARDED_SPAN}{label}")
        )
        patches.wrap(torch.autograd.profiler.profile, "_prepare_trace", self._giving_way)

    def _giving_way(self, prepare: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any) -> Any:
            if self._profiler:
                notes.report("no_operators", f"Later operators are not recorded: {_TAKEN}")
                with notes.contained("save torch's profile"):
                    self.finish()
            return prepare(*args)

        return wrapper

    def finish(self) -> None:
        if profiler := self._leave():
            with _silenced():
                profiler.stop()
                profiler.export_chrome_trace(self._path)

    def abandon_in_child(self) -> None:
        # Kept, because destroying it would stop a profiler whose threads the child does not have.
        if profiler := self._leave():
            self._inherited = profiler
            notes.report("no_operators", "The Kineto engine records no operators after a fork.")

    def _leave(self) -> Any:
        _native.forward_spans(None)
        profiler, self._profiler = self._profiler, None
        return profiler


_TAKEN = "the program runs torch.profiler itself, and the Kineto engine cannot share it."


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """The program's stderr is its own, and Kineto announces each start and stop there."""
    is_ours = "KINETO_LOG_LEVEL" not in os.environ
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        if is_ours:
            del os.environ["KINETO_LOG_LEVEL"]
