"""Starts the recording in each Python process under `tapeline run`, and then steps aside.

Every Python that the command starts imports this file, however old. So it keeps to syntax that all
of them accept.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))


def _load():  # type: ignore[no-untyped-def]
    import importlib.util

    if importlib.util.find_spec("tapeline"):
        return __import__("tapeline")
    # Another environment. The launcher's copy serves, if it was built for this Python.
    package = os.path.dirname(os.path.dirname(_here))
    spec = importlib.util.spec_from_file_location("tapeline", package + "/__init__.py")
    assert spec
    assert spec.loader
    sys.modules["tapeline"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["tapeline"])


try:
    try:
        if sys.version_info < (3, 11):  # noqa: UP036
            raise ImportError("tapeline needs Python 3.11 or newer")
        _imports = __import__("_tapeline_imports")
    finally:
        # PYTHONPATH and tapeline.pth each add the folder, and may mean two installations.
        _ending = os.path.join("tapeline", "record", "bootstrap")
        sys.path[:] = [_entry for _entry in sys.path if not _entry.endswith(_ending)]
    _imports.start(_load)
except Exception as _error:
    for _name in [_name for _name in sys.modules if _name.split(".")[0] == "tapeline"]:
        del sys.modules[_name]
    try:
        _host = os.uname()[1] if hasattr(os, "uname") else os.environ["COMPUTERNAME"]
        _stem = _host + "-" + str(os.getpid())
        _note = os.path.join(os.environ["TAPELINE_TRACE"], _stem + ".tapeline-skipped")
        with os.fdopen(os.open(_note, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as _f:
            _f.write(sys.executable + " could not load tapeline (" + str(_error) + "). ")
            _f.write("Install tapeline for that Python.")
    except (KeyError, EnvironmentError):  # noqa: UP024
        pass

# On to the program's own sitecustomize. If it has none, site expects this very ImportError.
_this_module = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
