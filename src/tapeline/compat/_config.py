"""What a profile is asked to collect, in torch's terms and in tapeline's."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from enum import Enum
from typing import Any, Self

from tapeline.errors import ArgumentError
from tapeline.record.config import Config


class ProfilerState(Enum):
    Disabled = 0
    CPU = 1
    CUDA = 2
    NVTX = 3
    KINETO = 4
    KINETO_GPU_FALLBACK = 5


class ActivityType(Enum):
    CPU = 0
    CUDA = 1


class ActiveProfilerType(Enum):
    NONE = 0
    LEGACY = 1
    KINETO = 2


@dataclass(frozen=True)
class ProfilerConfig:
    """`state` may also be given by name, or as torch's own ProfilerState."""

    state: ProfilerState
    report_input_shapes: bool = False
    profile_memory: bool = False
    with_stack: bool = False
    with_flops: bool = False
    with_modules: bool = False

    def __post_init__(self) -> None:
        name = getattr(self.state, "name", self.state)
        if not isinstance(name, str) or name not in ProfilerState.__members__:
            choices = ", ".join(ProfilerState.__members__)
            raise ArgumentError(f"There is no profiler state {name!r}. Choose from {choices}.")
        object.__setattr__(self, "state", ProfilerState[name])
        for name, value in vars(self).items():
            if name != "state" and not isinstance(value, bool):
                raise ArgumentError(f"The option {name} must be True or False, not {value!r}.")

    def to_dict(self) -> dict[str, Any]:
        """Plain values, which JSON can carry to another process."""
        return {**vars(self), "state": self.state.name}

    @classmethod
    def from_dict(cls, options: Mapping[str, Any]) -> Self:
        known = [field.name for field in fields(cls)]
        if "state" not in options or not set(options) <= set(known):
            raise ArgumentError(
                f"A ProfilerConfig needs the key state, and may have {', '.join(known[1:])}. "
                f"This has {', '.join(map(str, options)) or 'none'}."
            )
        return cls(**options)


@dataclass(frozen=True)
class Request:
    config: ProfilerConfig
    device: str | None = None  # whose work is timed, as in "cuda"
    lists_operators: bool = True

    @property
    def wants_shapes(self) -> bool:
        return self.config.report_input_shapes or self.config.with_flops

    @property
    def recorder_config(self) -> Config:
        state = self.config.state
        if state is ProfilerState.NVTX:
            return Config(engine="nvtx", shapes=self.wants_shapes)
        gpu = "auto" if state is ProfilerState.KINETO else "events"
        # Stacks cost little, and without them a trace could name no line and no layer.
        return Config(
            shapes=self.wants_shapes,
            memory=self.config.profile_memory,
            sample=self.config.with_stack,
            gpu=gpu if self.device else "off",
        )
