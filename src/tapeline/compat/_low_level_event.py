"""One event of the low-level interface."""

from typing import Any, NamedTuple

from tapeline.errors import RecordingError


class Details(NamedTuple):
    """What the options of a ProfilerConfig add to a push."""

    shapes: list[Any]
    stack: list[str]
    module: str | None
    flops: int
    cpu_bytes: int
    cuda_bytes: int


_NO_DETAILS = Details([], [], None, 0, 0, 0)


class ProfilerEvent:
    """A mark, or the push or pop of a range. Made by `_disable_profiler`."""

    __slots__ = ("_cuda", "_details", "_kind", "_name", "_thread", "_time_ns")

    def __init__(
        self,
        kind: str,
        name: str,
        thread: int,
        time_ns: int,
        cuda: tuple[int, int] | None = None,  # a device's number, and the time there
        details: Details = _NO_DETAILS,
    ) -> None:
        self._kind, self._name, self._thread = kind, name, thread
        self._time_ns, self._cuda, self._details = time_ns, cuda, details

    def kind(self) -> str:
        """One of mark, push and pop."""
        return self._kind

    def name(self) -> str:
        """Empty for a pop, which closes its thread's newest open push."""
        return self._name

    def thread_id(self) -> int:
        """As `threading.get_native_id` gives it."""
        return self._thread

    def cpu_elapsed_us(self, later: "ProfilerEvent") -> float:
        return (later._time_ns - self._time_ns) / 1000

    def has_cuda(self) -> bool:
        return self._cuda is not None

    def device(self) -> int:
        """The device's number, or -1."""
        return self._cuda[0] if self._cuda else -1

    def cuda_elapsed_us(self, later: "ProfilerEvent") -> float:
        if not (self._cuda and later._cuda):
            raise RecordingError(
                "An event has no device time. Use ProfilerState.CUDA, and check has_cuda()."
            )
        if self.device() != later.device():
            raise RecordingError(
                f"The events are on two devices, {self.device()} and {later.device()}. "
                "Compare events of one device."
            )
        return (later._cuda[1] - self._cuda[1]) / 1000

    def shapes(self) -> list[Any]:
        return list(self._details.shapes)

    def stack(self) -> list[str]:
        return list(self._details.stack)

    def module(self) -> str | None:
        return self._details.module

    def flops(self) -> int:
        return self._details.flops

    def cpu_memory_usage(self) -> int:
        """Bytes allocated less bytes freed in this range, outside the ranges inside it."""
        return self._details.cpu_bytes

    def cuda_memory_usage(self) -> int:
        return self._details.cuda_bytes

    def __repr__(self) -> str:
        return f"<ProfilerEvent {self._kind} {self._name!r} on thread {self._thread}>"
