"""Tells the recorder whose code is whose, and supplies source that is not in a file."""

import os
import sys

from tapeline import _native
from tapeline.layout import Origin
from tapeline.record import notes


def configure(store_source: bool) -> None:
    """Anything under site-packages is a library; anything else that is not listed, the user's."""
    folders = {
        os.path.dirname(os.__file__): Origin.RUNTIME,
        os.path.join(sys.prefix, "bin"): Origin.LIBRARY,
        os.path.dirname(os.path.dirname(__file__)): Origin.TAPELINE,
    }
    prefixes: dict[str, int] = dict.fromkeys(("<frozen ", "<eval_with_key>"), Origin.RUNTIME)
    if torch := sys.modules.get("torch"):
        folders[os.path.dirname(torch.__file__ or "")] = Origin.RUNTIME
        # Where torch.compile writes the Python that it generates.
        generated = os.path.join(os.environ.get("TMPDIR") or "/tmp", "torchinductor_")
        prefixes[os.environ.get("TORCHINDUCTOR_CACHE_DIR") or generated] = Origin.RUNTIME
    prefixes.update({os.path.join(folder, ""): origin for folder, origin in folders.items()})
    _native.set_code_origins(prefixes, store_source)


def command_text() -> str | None:
    """The program given with `python -c`."""
    if sys.argv[:1] != ["-c"] or len(sys.orig_argv) <= len(sys.argv):
        return None
    return sys.orig_argv[-len(sys.argv)]


def store_command() -> None:
    text = command_text()
    if text and not text.startswith("from multiprocessing."):
        notes.store_source("<string>", text)


def store_cells() -> None:
    """Notebooks and prompts keep their cells in linecache, under names that are no files."""
    linecache = sys.modules.get("linecache")
    for file, entry in list(linecache.cache.items()) if linecache else ():
        if len(entry) == 4 and file != "<string>" and _native.is_source_missing(file):
            notes.store_source(file, "".join(entry[2]))
