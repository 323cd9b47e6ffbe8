"""What a recording collects."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from tapeline.errors import ArgumentError
from tapeline.record.engines import ENGINES, Engine
from tapeline.schema.layout import Limit
from tapeline.schema.steps import parse_steps

ALL_STEPS = range(1 << 62)
_GPU_MODES = ("auto", "cupti", "events", "off")
_SMALLEST_BYTES = 1_000_000
_LARGEST_BYTES = 1 << 50
_LARGEST_EVERY = 1_000_000_000


@dataclass(frozen=True, kw_only=True)
class Config:
    """The options of a recording. Each is also an option of `tapeline run`."""

    shapes: bool = True
    """The shapes and dtypes of each operator's inputs. FLOPs need them."""
    stacks: bool = True
    """The line and module that called each operator."""
    memory: bool = True
    """Every tensor allocation and free."""
    sample: bool = True
    """Samples of each thread's Python stack, and garbage collections."""
    source: bool = True
    """A copy of the source files that events point at."""
    calls: bool = False
    """A span for every Python and C function call."""
    lines: bool = False
    """The exact hits and time of each line of your own code."""
    paused: bool = False
    """Record nothing until `tapeline resume`."""
    steps: str | None = None
    """Record only these steps, as in "100:110"."""
    every: int | None = None
    """Record one step in so many in full, and of the others only the times and the samples."""
    ring: str | int | None = None
    """Keep only the latest events, within this size for each process, as in "256MB"."""
    max_size: str | int | None = None
    """Stop recording a process when its file reaches this size. With neither this nor `ring`, the
    tape keeps the latest events within a share of the free disk; "unlimited" lifts that."""
    engine: str = "auto"
    """What records operators: native, kineto (torch's profiler), or auto: native, or else none.
    With nvtx, they only go to NVTX, and there is no tape."""
    gpu: str = "auto"
    """What times a device: cupti, events, off, or auto: the best that the machine has."""
    nvtx: bool = False
    """Send operators and spans to Nsight too, as NVTX ranges."""

    def __post_init__(self) -> None:
        if self.engine not in tuple(ENGINES):
            raise ArgumentError(
                f"There is no engine {self.engine!r}. Choose from {', '.join(ENGINES)}."
            )
        for name, value in self.to_dict().items():
            if isinstance(getattr(Config, name), bool) and not isinstance(value, bool):
                raise ArgumentError(f"The option {name} must be True or False, not {value!r}.")
        if self.gpu not in _GPU_MODES:
            raise ArgumentError(
                f"There is no gpu mode {self.gpu!r}. Choose from {', '.join(_GPU_MODES)}."
            )
        step_range(self)
        _check_every(self)
        engine, asked = engine_of(self), _asked_for(self)
        if refused := [option for option in engine.refused_options if option in asked]:
            raise ArgumentError(engine.refusal.format(refused[0]))
        if self.ring is not None and self.max_size is not None:
            raise ArgumentError("ring keeps the latest events and max_size the first. Choose one.")
        if self.ring is not None and self.lines:
            raise ArgumentError(
                "lines counts the whole run, and a ring drops its start. Choose one."
            )

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, options: Mapping[str, Any]) -> Self:
        known = [field.name for field in fields(cls)]
        for name in options:
            if name not in known:
                raise ArgumentError(f"There is no option {name!r}. Choose from {', '.join(known)}.")
        return cls(**options)


def engine_of(config: Config) -> Engine:
    return ENGINES[config.engine]


def _asked_for(config: Config) -> set[str]:
    """The options that are set, in the words of `Engine.refused_options`."""
    asked = {name for name, value in config.to_dict().items() if value} | {f'gpu="{config.gpu}"'}
    if limit_of(config)[0] == Limit.UNLIMITED:
        return asked - {"max_size"} | {'max_size="unlimited"'}
    return asked


def _check_every(config: Config) -> None:
    if config.every is None:
        return
    if type(config.every) is not int or not 1 <= config.every <= _LARGEST_EVERY:
        raise ArgumentError(
            f"The option every takes a whole number from 1 to {_LARGEST_EVERY:,}, "
            f"not {config.every!r}."
        )
    for name in ("calls", "lines", "nvtx"):
        if vars(config)[name]:
            raise ArgumentError(
                f"{name} slows each step, and every is there to leave most alone. "
                f"Choose one, or use {name} with steps, as in 100:110."
            )


def step_range(config: Config) -> range | None:
    if config.steps is None:
        return None
    steps = parse_steps(config.steps)
    if steps.step not in (None, 1) or min(steps.start or 0, steps.stop or 0) < 0:
        raise ArgumentError(
            f"Cannot record steps {config.steps!r}: a recording neither skips steps nor knows "
            "which is the last. Count from 0, as in 100:110, 100: or :10."
        )
    chosen = ALL_STEPS[steps]
    if not chosen:
        raise ArgumentError(f"There is no step in {config.steps!r}. The end is not included.")
    return chosen


def limit_of(config: Config) -> tuple[Limit, int]:
    """What bounds each process's file, and the size that was given for it."""
    name, size = ("max_size", config.max_size) if config.ring is None else ("ring", config.ring)
    if size is None:
        return Limit.JOB_BOUND, 0
    if name == "max_size" and str(size).strip().lower() == "unlimited":
        return Limit.UNLIMITED, 0
    parts = re.fullmatch(r" *([0-9]{1,18}(?:\.[0-9]+)?) *(?:([kmgt])(i?))?b? *", str(size).lower())
    if not parts:
        raise ArgumentError(f"The option {name} takes a size such as 256MB or 2GiB, not {size!r}.")
    count = float(parts[1]) * (1024 if parts[3] else 1000) ** " kmgt".index(parts[2] or " ")
    if not _SMALLEST_BYTES <= count <= _LARGEST_BYTES:
        raise ArgumentError(f"The option {name} must be from 1MB to 1000TB, not {size!r}.")
    return Limit.MAX_SIZE if config.ring is None else Limit.RING, int(count)
