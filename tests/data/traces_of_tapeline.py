"""All that a recording could leave behind in a process, as something that JSON can hold."""

import gc
import os
import random
import signal
import sys
import threading
import warnings


def _is_tapelines(value):
    function = getattr(value, "__func__", value)
    return type(function) is type(_is_tapelines) and "/tapeline/" in function.__code__.co_filename


def _patches():
    """Each function of tapeline's that stands in another module, or in one of its classes."""
    for name, module in sorted(sys.modules.items()):
        for key, value in (
            [] if "tapeline" in name else list(getattr(module, "__dict__", {}).items())
        ):
            members = vars(value).items() if type(value) in (type, type(os.PathLike)) else ()
            if any(
                _is_tapelines(one)
                for one in (value, *dict(members).values())
                if type(one) in _KINDS
            ):
                yield f"{name}.{key}"


_KINDS = (type(_is_tapelines), classmethod)


def _text_of(path):
    with open(path) as file:
        return file.read()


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
