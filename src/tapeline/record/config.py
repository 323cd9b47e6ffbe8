"""What a recording collects."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from tapeline.errors import ArgumentError

_ENGINES = ("auto", "native", "kineto")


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
    engine: str = "auto"
    """What records operators: native, kineto (torch's profiler), or auto: native if it can."""

    def __post_init__(self) -> None:
        if self.engine not in _ENGINES:
            raise ArgumentError(
                f"There is no engine {self.engine!r}. Choose from {', '.join(_ENGINES)}."
            )
        for name, value in self.to_dict().items():
            if isinstance(getattr(Config, name), bool) and not isinstance(value, bool):
                raise ArgumentError(f"The option {name} must be True or False, not {value!r}.")

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, options: Mapping[str, Any]) -> Self:
        known = [field.name for field in fields(cls)]
        for name in options:
            if name not in known:
                raise ArgumentError(f"There is no option {name!r}. Choose from {', '.join(known)}.")
        return cls(**options)
