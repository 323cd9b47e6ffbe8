"""Whose code a frame is, if not the user's, and whether it only passes a call on."""

import functools
import re
from typing import NamedTuple

from tapeline.events import Frame
from tapeline.schema.layout import Origin

STANDARD_LIBRARY, TORCH = "standard library", "torch"

_INSTALLED = re.compile(r".*(?:site|dist)-packages/(.+)")
_STANDARD = re.compile(r".*/(?:lib(?:64)?/python\d[^/]*|Lib)/(.+)")
_IN_TORCH = re.compile(r"(?:.*/)?(torch/.+)")
_FROM_INDUCTOR = re.compile(r"/torchinductor_|/c[a-z0-9]{51}\.py$")
# How Python imports, wraps, starts threads and waits. The line that asked for it says more.
_PYTHON_PLUMBING = re.compile(
    r"(?:.*/)?(<frozen (importlib|runpy|zipimport|abc)|importlib/(__init__|util|_bootstrap)"
    r"|(asyncio|concurrent|multiprocessing)/"
    r"|(contextlib|functools|queue|runpy|selectors|socket|ssl|subprocess|threading)\.py)"
)
# torch's layers and functions say no more than the operator that they call.
_TORCH_PLUMBING = re.compile(
    r"nn\.Module$|torch/(nn/modules/(?!transformer)|nn/functional|_tensor\.py|_ops\.py|functional"
    r"|_jit_internal|_compile\.py|overrides|autograd/graph|utils/_contextlib|utils/_device)"
)
_WRAPPER = re.compile(
    r"(.*<locals>\.(\w+\.)?_*(\w*wrap\w*|inner\w*|decorat\w+|fn|func|new_func|use_grad)"
    r"|_*wrap(per|ped)\w*|decorate_\w+)$"
)
# Parts of torch that are libraries of their own, and no way to an operator.
_TORCH_TOOLS = re.compile(
    r"torch/(export/|fx/|onnx/|ao/|package/|distributions/|distributed/checkpoint/"
    r"|serialization\.py|hub\.py)"
)


class Home(NamedTuple):
    package: str | None  # None for generated code
    path: str  # as it is imported: "sympy/core/expr.py"


@functools.lru_cache(maxsize=1 << 14)
def home_of(file: str, origin: Origin) -> Home:
    path = file.replace("\\", "/")
    if path.startswith("<frozen "):
        return Home(STANDARD_LIBRARY, path)
    if origin == Origin.USER or path.startswith("<") or not path:
        return Home(None, path)
    if origin == Origin.TAPELINE:
        return Home("tapeline", path.rpartition("/")[2])
    if installed := _INSTALLED.fullmatch(path):
        path = installed[1]
    elif origin == Origin.RUNTIME:
        if standard := _STANDARD.fullmatch(path):
            return Home(STANDARD_LIBRARY, standard[1])
        if in_torch := _IN_TORCH.fullmatch(path):
            return Home(TORCH, in_torch[1])
        if path == "nn.Module" or _FROM_INDUCTOR.search(path):
            return Home(TORCH, path.rpartition("/")[2])
        return Home(STANDARD_LIBRARY, path)
    elif path.startswith("/"):  # a package's command
        path = path.rpartition("/")[2]
    return Home(path.partition("/")[0].removesuffix(".py"), path)


def package_of(frame: Frame) -> str | None:
    return home_of(frame.file, frame.origin).package


def is_plumbing(frame: Frame) -> bool:
    """Of a frame that is not the user's."""
    package, path = home_of(frame.file, frame.origin)
    if package == STANDARD_LIBRARY:
        return bool(_PYTHON_PLUMBING.match(path))
    if package == TORCH and "MultiheadAttention" not in frame.function:
        return bool(_TORCH_PLUMBING.match(path))
    return package is None or frame.origin == Origin.TAPELINE


def is_wrapper(frame: Frame) -> bool:
    """By the names that decorators give to the function that they return."""
    return bool(_WRAPPER.match(frame.function))


def is_torch_tool(frame: Frame) -> bool:
    return bool(_TORCH_TOOLS.match(home_of(frame.file, frame.origin).path))
