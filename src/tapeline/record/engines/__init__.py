"""The ways in which operators can be recorded, and what each can do."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True, kw_only=True)
class Engine:
    """What a value of the option `engine` stands for. Other code asks this, and not the name."""

    writes_tape: bool = True
    uses_shim: bool = True  # or else torch's own profiler, which also takes over CUPTI
    is_a_preference: bool = False  # so that a recording may go on with no operators
    sends_to_nvtx: bool = False
    refused_options: tuple[str, ...] = ()
    refusal: str = ""  # with {} for the option

    @property
    def can_pause(self) -> bool:
        return "paused" not in self.refused_options


ENGINES = {
    "auto": Engine(is_a_preference=True),
    "native": Engine(),
    "kineto": Engine(
        uses_shim=False,
        refused_options=("nvtx", 'gpu="events"', "paused", "every", "ring", "max_size"),
        refusal="The option {} needs the native engine, and not kineto.",
    ),
    "nvtx": Engine(
        writes_tape=False,
        sends_to_nvtx=True,
        refused_options=(
            *("calls", "lines", "paused", "steps", "every", "ring", "max_size"),
            *('max_size="unlimited"', 'gpu="cupti"', 'gpu="events"'),
        ),
        refusal="The nvtx engine writes no tape, and {} needs one. "
        "For both ranges and a tape, use the option nvtx.",
    ),
}


class Attachment(Protocol):
    """An engine at work in a process: made once torch is imported, and again at each resume."""

    can_pause: bool

    def continue_in_child(self) -> None: ...

    def finish(self) -> None: ...
