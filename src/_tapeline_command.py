"""Starts the `tapeline` command. It lies outside the package, so as to run before any import."""

import os
import sys


def main() -> None:
    # PYTHONPATH is the program's, and may hold a `random.py` or a `types.py` of its own.
    library = os.path.dirname(os.__file__)
    sys.path.sort(key=lambda entry: entry != library and not entry.endswith(("dynload", "DLLs")))
    from tapeline.cli import main

    main.main()
