"""What each stack means to the user: which line of theirs, and which layer."""

from typing import NamedTuple

from tapeline.layout import Origin
from tapeline.trace.events import Events, Frame


class Site(NamedTuple):
    """All but the flags are indices, into frames or modules, and 0 for none."""

    own: int = 0  # the innermost frame of the user's own code
    library: int = 0  # the innermost frame outside Python and torch, if it is in a model
    module: int = 0
    outermost_module: int = 0
    in_import: bool = False
    in_backward: bool = False
    in_checkpoint: bool = False
    is_recomputed: bool = False  # model code that a checkpoint runs


def sites_of(events: Events) -> list[Site]:
    """One for each frame."""
    sites = [Site()]
    for index, frame in enumerate(events.frames[1:], 1):
        outer = Site() if starts_process(frame) else sites[frame.caller]
        is_own = _is_own(events, frame, outer)
        in_library_model = frame.origin == Origin.LIBRARY and frame.file in events.sources
        is_model_code = is_own or frame.origin == Origin.LIBRARY or frame.module != outer.module
        sites.append(
            Site(
                own=index if is_own else outer.own,
                library=index if is_own or in_library_model or _in_model(frame) else outer.library,
                module=frame.module,
                outermost_module=outer.outermost_module or frame.module,
                in_import=outer.in_import or frame.function == "_find_and_load",
                in_backward=outer.in_backward or _runs_backward(frame),
                in_checkpoint=outer.in_checkpoint or frame.file.endswith("utils/checkpoint.py"),
                is_recomputed=outer.is_recomputed or (outer.in_checkpoint and is_model_code),
            )
        )
    return sites


def starts_process(frame: Frame) -> bool:
    """A forked child still has its parent's frames beneath this one, and is not running them."""
    return frame.function.endswith("._bootstrap") and frame.file.endswith("/process.py")


def _in_model(frame: Frame) -> bool:
    return frame.origin == Origin.LIBRARY and frame.module != 0


def _is_own(events: Events, frame: Frame, outer: Site) -> bool:
    if frame.origin != Origin.USER or frame.function.startswith("__create_fn__"):
        return False
    if not frame.file.startswith("<"):
        return True
    # Libraries generate code too. Code with no file is the user's if theirs ran it, or is a cell.
    if frame.caller == 0:
        return frame.file != "<string>" or "<string>" in events.sources
    return outer.own == frame.caller or (frame.file != "<string>" and frame.file in events.sources)


def _runs_backward(frame: Frame) -> bool:
    return frame.function in ("backward", "grad") and frame.file.endswith("autograd/__init__.py")
