"""What a stack means to the user: their own line first, and libraries folded into one call."""

import functools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from tapeline.events import Events, Frame
from tapeline.model.job.calls import collective_named
from tapeline.model.sites import sites_of, starts_process
from tapeline.schema.layout import Origin
from tapeline.units import place

_MOST_CALLERS = 8
_DISTRIBUTED = "/distributed/distributed_c10d.py"
_LOADING = ("/utils/data/dataloader.py", "/utils/data/_utils/fetch.py")
_RENDEZVOUS = ("init_process_group", "new_group", "new_subgroups", "destroy_process_group")


class Described(NamedTuple):
    """These are a Place's fields of the same names."""

    file: str | None
    line: int | None
    function: str | None
    source: str | None
    callers: list[str]
    call: str | None
    collective: str | None
    module: str | None


class Stacks:
    def __init__(self, events: Events) -> None:
        self._events, self.sites = events, sites_of(events)
        self.described = functools.cache(self._describe)

    def fields(self, stack: int) -> dict[str, Any]:
        return self.described(stack)._asdict()

    def is_under_ddp(self, stack: int) -> bool:
        in_wrapper = (one.file.endswith("/parallel/distributed.py") for one in self._frames(stack))
        return self.sites[stack].in_backward or any(in_wrapper)

    def is_loading(self, stack: int) -> bool:
        return any(one.file.endswith(_LOADING) for one in self._frames(stack))

    def _describe(self, stack: int) -> Described:
        events, site = self._events, self.sites[stack]
        innermost, module = events.frames[stack], events.modules[site.module]
        call = None
        if stack and innermost.origin != Origin.USER:
            call = f"{innermost.function} ({os.path.basename(innermost.file)}:{innermost.line})"
        rest = call, self._collective(stack), module.path or module.model or None
        if not site.own:
            return Described(None, None, None, None, [], *rest)
        own = events.frames[site.own]
        lines = events.sources.get(own.file, "").split("\n")
        source = "".join(lines[own.line - 1 : own.line]).strip() or None
        return Described(own.file, own.line, own.function, source, self._callers(own), *rest)

    def _callers(self, frame: Frame) -> list[str]:
        found: list[str] = []
        while (own := self.sites[frame.caller].own) and len(found) < _MOST_CALLERS:
            frame = self._events.frames[own]
            found.append(f"{place(frame.file, frame.line)} in {frame.function}")
        return found

    def _collective(self, stack: int) -> str | None:
        """The outermost, which is the one that the program called."""
        names = [one.function for one in self._frames(stack) if one.file.endswith(_DISTRIBUTED)]
        waits = (name for name in names[::-1] if name in _RENDEZVOUS or collective_named(name))
        return next((name for name in waits if not name.startswith("_")), None)

    def _frames(self, stack: int) -> Iterator[Frame]:
        """Innermost first."""
        while stack and not starts_process(frame := self._events.frames[stack]):
            yield frame
            stack = frame.caller
