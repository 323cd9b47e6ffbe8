"""Connects a recording to torch, whenever the program imports it."""

import functools
from collections.abc import Callable
from types import ModuleType

from tapeline import _native
from tapeline.errors import RecordingError
from tapeline.record import imports, model_calls, notes, sources
from tapeline.record.batches import batch_notes
from tapeline.record.config import Config, engine_of
from tapeline.record.engines import Attachment
from tapeline.record.engines.kineto import KinetoEngine
from tapeline.record.engines.native import NativeEngine, know_modules
from tapeline.record.engines.nvtx import NvtxHooks
from tapeline.record.engines.phase_spans import PhaseSpans
from tapeline.record.errands import Errands
from tapeline.record.hooks import compiler_spans
from tapeline.record.hooks.gpu import GpuHooks
from tapeline.record.patches import Patches
from tapeline.schema.health import HealthCode

_MISSING = "Operators, tensor memory, device work and layers' backward time are not recorded."
_BY_KINETO = "torch's own profiler can record a few steps: --engine kineto --steps 10:20."


class TorchHooks:
    """Starts the engine and the other hooks on torch, once the program has imported it."""

    def __init__(self, config: Config, errands: Errands) -> None:
        self._config, self._errands = config, errands
        self._patches = Patches()
        self._file = ""
        self._engine = engine_of(config)
        self._attachment: Attachment | None = None
        self._batches: model_calls.Watcher | None = None
        self._why_no_operators = ""  # once known, a resume does not try again
        self._gpu = GpuHooks(config, self._patches)
        self._nvtx = NvtxHooks(config, self._patches)
        self._callbacks: dict[str, Callable[[ModuleType], None]] = {
            "torch": self._attach,
            "torch._dynamo": functools.partial(compiler_spans.time_compiling, self._patches),
            "torch._inductor.output_code": functools.partial(
                compiler_spans.time_compiled_regions, self._patches
            ),
        }

    def install(self, file: str) -> None:
        self._file = file
        self._nvtx.install()
        self._gpu.install()
        for name, callback in self._callbacks.items():
            imports.when_imported(name, callback)

    def continue_in_child(self, file: str) -> None:
        self._file = file
        if self._attachment:
            self._attachment.continue_in_child()
        if self._why_no_operators:
            notes.report(HealthCode.NO_OPERATORS, self._why_no_operators)

    @property
    def can_pause(self) -> bool:
        """Any engine can until it has begun."""
        return not self._attachment or self._attachment.can_pause

    def start_over(self) -> None:
        """After `remove`. What the next engine records may replace what the last one did."""
        self._attachment = None

    def flush_devices(self) -> None:
        self._gpu.flush()

    def remove(self) -> None:
        for name, callback in self._callbacks.items():
            imports.cancel(name, callback)
        self._gpu.remove()
        self._nvtx.remove()
        _native.detach_torch()
        self._patches.undo()
        if self._batches:
            model_calls.unwatch(self._batches)
        if self._attachment:
            self._attachment.finish()

    def _attach(self, torch: ModuleType) -> None:
        notes.describe_process(torch=str(torch.__version__))
        sources.configure(self._config.source)
        self._nvtx.attach(torch)
        if not self._why_no_operators:
            try:
                self._attachment = self._start_engine(torch)
                if not self._engine.uses_shim:
                    self._note_batches(torch)
                return
            except (RecordingError, OSError) as error:
                remedy = f" {_BY_KINETO}" * self._engine.is_a_preference
                self._why_no_operators = f"{_MISSING} {error}{remedy}"
                is_first = not (notes.fact("forked") or notes.fact("invited"))
                notes.report(HealthCode.NO_OPERATORS, self._why_no_operators, aloud=is_first)
        if self._engine.writes_tape:
            names_layers = bool(_native.KNOWS_FRAMES and self._config.stacks)
            if names_layers:
                know_modules(torch)
            self._note_batches(torch)  # first, so that a batch comes before its call's span
            self._attachment = PhaseSpans(torch, names_layers)

    def _note_batches(self, torch: ModuleType) -> None:
        self._batches = batch_notes(torch, self._config.shapes)
        model_calls.watch(torch, self._batches)

    def _start_engine(self, torch: ModuleType) -> Attachment:
        if self._engine.uses_shim:
            return NativeEngine(torch, self._config, self._gpu)
        if notes.fact("invited"):
            # It could not be stopped with the recording: only its own thread may do that.
            raise RecordingError("torch's profiler runs only in the process that began recording.")
        return KinetoEngine(torch, self._config, self._patches, self._file, self._errands)
