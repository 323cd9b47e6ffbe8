"""What each stack means to the user: which line of theirs, and which layer."""

from typing import NamedTuple

from tapeline.events import Events, Frame
from tapeline.model import packages
from tapeline.schema.layout import CELL_FILES, Origin

# Where Python and torch wait for another thread: in a join, a future, a queue, an event loop, a
# backward pass or TorchScript's fork.
_WAITS_FOR_THREADS = (
    *("/threading.py", "/concurrent/futures/thread.py", "/selectors.py"),
    *("/autograd/graph.py", "/autograd/__init__.py", "/jit/_async.py"),
)


class Site(NamedTuple):
    """All but the flags are indices, into frames or modules, and 0 for none."""

    own: int = 0  # the innermost frame of the user's own code
    library: int = 0  # the innermost frame outside Python and torch, if it is in a model
    module: int = 0
    outermost_module: int = 0
    moves_parameters: bool = False  # as model.to() does
    makes_parameter: bool = False
    in_backward: bool = False
    clips_gradients: bool = False
    in_checkpoint: bool = False
    is_recomputed: bool = False  # model code that a checkpoint runs
    awaits_device: bool = False
    awaits_thread: bool = False  # if it waits here
    opened: int = 0  # the innermost frame that a ranking of libraries' lines shows
    in_torch: bool = False  # or in what torch calls of Python's own, which stays folded with it
    in_layer: bool = False  # one of torch's own, with no frame of the user's since


def sites_of(events: Events) -> list[Site]:
    """One for each frame."""
    return add_sites(events, [Site()])


def add_sites(events: Events, sites: list[Site]) -> list[Site]:
    """For the frames that have none yet."""
    for index, frame in enumerate(events.frames[len(sites) :], len(sites)):
        outer = Site() if starts_process(frame) else sites[frame.caller]
        is_own = _is_own(events, frame, outer)
        in_library_model = frame.origin == Origin.LIBRARY and frame.module != 0
        is_model_code = is_own or frame.origin == Origin.LIBRARY or frame.module != outer.module
        in_torch = not is_own and _stays_in_torch(frame, outer, events.frames[outer.opened])
        is_opened = is_own or not (in_torch or packages.is_plumbing(frame))
        sites.append(
            Site(
                own=index if is_own else outer.own,
                library=index if is_own or in_library_model else outer.library,
                module=frame.module,
                outermost_module=outer.outermost_module or frame.module,
                moves_parameters=outer.moves_parameters or frame.function == "Module._apply",
                makes_parameter=_makes_parameter(frame),
                in_backward=outer.in_backward or _runs_backward(frame),
                clips_gradients=outer.clips_gradients or frame.file.endswith("utils/clip_grad.py"),
                in_checkpoint=outer.in_checkpoint or frame.file.endswith("utils/checkpoint.py"),
                is_recomputed=outer.is_recomputed or (outer.in_checkpoint and is_model_code),
                awaits_device=_awaits_device(frame),
                awaits_thread=_awaits_thread(frame),
                opened=index if is_opened else outer.opened,
                in_torch=in_torch,
                in_layer=in_torch and (outer.in_layer or "/torch/nn/modules/" in frame.file),
            )
        )
    return sites


def starts_process(frame: Frame) -> bool:
    """A forked child still has its parent's frames beneath this one, and is not running them."""
    return frame.function.endswith("._bootstrap") and frame.file.endswith("/process.py")


def _is_own(events: Events, frame: Frame, outer: Site) -> bool:
    if frame.origin != Origin.USER or frame.function.startswith("__create_fn__"):
        return False
    if not frame.file.startswith("<"):
        return True
    # Libraries generate code too. Code with no file is the user's if theirs ran it, or is a cell.
    if frame.file.startswith(CELL_FILES) or (frame.caller and outer.own == frame.caller):
        return True
    return frame.caller == 0 and frame.file.startswith("<string") and frame.file in events.sources


def _stays_in_torch(frame: Frame, outer: Site, opened: Frame) -> bool:
    """The line that calls a layer, a loss or an optimizer says more than torch's own lines."""
    package = packages.package_of(frame)
    if package != packages.TORCH:
        return outer.in_torch and package in (packages.STANDARD_LIBRARY, "tapeline", None)
    in_tool = packages.is_torch_tool(frame) or packages.package_of(opened) == packages.TORCH
    return outer.in_torch or not in_tool or frame.module != 0


def _makes_parameter(frame: Frame) -> bool:
    in_layer = frame.function.endswith(".__init__") and "/torch/nn/modules/" in frame.file
    return in_layer or frame.function == "Parameter.__deepcopy__"


def _awaits_device(frame: Frame) -> bool:
    return frame.function.rpartition(".")[2] == "synchronize" and "torch/" in frame.file


def _awaits_thread(frame: Frame) -> bool:
    return frame.origin == Origin.RUNTIME and f"/{frame.file}".endswith(_WAITS_FOR_THREADS)


def _runs_backward(frame: Frame) -> bool:
    return frame.function in ("backward", "grad") and frame.file.endswith("autograd/__init__.py")
