"""All that a recording could leave behind in a process, as something that JSON can hold."""

import gc
import os
import random
import signal
import sys
import threading
import warnings
from types import FunctionType


def _is_tapelines(value):
    if type(value) in (classmethod, property):
        value = value.fset if type(value) is property else value.__func__
    return type(value) is FunctionType and "/tapeline/record/" in value.__code__.co_filename


def _patches():
    """Each function of tapeline's that stands in another module, or in one of its classes."""
    modules = {name: one for name, one in list(sys.modules.items()) if "tapeline" not in name}
    for name in sorted(modules):
        for key, value in list(getattr(modules[name], "__dict__", {}).items()):
            members = list(vars(value).values()) if issubclass(type(value), type) else []
            if any(map(_is_tapelines, (value, *members))):
                yield f"{name}.{key}"


def _open_files():
    links = (f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd"))
    found = [os.readlink(link) for link in links if os.path.islink(link)]
    # A loader opens and closes these all the time.
    return sorted(
        one for one in found if not one.startswith(("socket:", "/dev/shm/torch", "/proc"))
    )


def state():
    found = {
        "threads": sorted(map(int, os.listdir("/proc/self/task"))),
        "python threads": sorted((one.name, one.native_id) for one in threading.enumerate()),
        "files": _open_files(),
        "environment": dict(os.environ),
        "folder": os.getcwd(),
        "path": sys.path,
        "finders": list(map(repr, sys.meta_path)),
        "collector": [len(gc.callbacks), gc.isenabled(), gc.get_threshold()],
        "tracing": [
            repr(one())
            for one in (sys.gettrace, sys.getprofile, threading.gettrace, threading.getprofile)
        ],
        "signals": [repr(signal.getsignal(one)) for one in signal.valid_signals()],
        "warnings": repr(warnings.filters),
        "random": hash(random.getstate()[1]),
        "patches": list(_patches()),
    }
    if torch := sys.modules.get("torch"):
        optimizers = sys.modules["torch.optim.optimizer"]
        found["torch"] = [
            len(optimizers._global_optimizer_pre_hooks),
            len(optimizers._global_optimizer_post_hooks),
            torch.set_num_threads.__module__,
        ]
    return found
