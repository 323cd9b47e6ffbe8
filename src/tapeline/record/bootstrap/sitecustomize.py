"""Starts the recording in each Python process under `tapeline run`, and then steps aside.

Every Python that the command starts imports this file, however old. So it keeps to syntax that all
of them accept, and defines no functions.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [_entry for _entry in sys.path if os.path.abspath(_entry) != _here]

try:
    if sys.version_info < (3, 11):  # noqa: UP036
        raise ImportError("tapeline needs Python 3.11 or newer")
    import importlib.util

    if importlib.util.find_spec("tapeline"):
        __import__("tapeline")
    else:
        # Another environment. The launcher's copy serves, if it was built for this Python.
        _package = os.path.dirname(os.path.dirname(_here))
        _spec = importlib.util.spec_from_file_location("tapeline", _package + "/__init__.py")
        assert _spec
        assert _spec.loader
        sys.modules["tapeline"] = importlib.util.module_from_spec(_spec)
        _spec.loader.exec_module(sys.modules["tapeline"])
except Exception as _error:
    for _name in [_name for _name in sys.modules if _name.split(".")[0] == "tapeline"]:
        del sys.modules[_name]
    try:
        _stem = __import__("socket").gethostname() + "-" + str(os.getpid())
        with open(
            os.path.join(os.environ["TAPELINE_TRACE"], _stem + ".tapeline-skipped"), "w"
        ) as _f:
            _f.write(sys.executable + " could not load tapeline (" + str(_error) + ")")
    except (KeyError, EnvironmentError):  # noqa: UP024
        pass

# On to the program's own sitecustomize. If it has none, site expects this very ImportError.
_this_module = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
