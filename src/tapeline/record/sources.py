"""Tells the recorder whose code is whose, and supplies the source that it cannot store itself."""

import importlib.util
import os
import sys
from types import CodeType

from tapeline import _native
from tapeline.masking import WORDS, Word, mask_source
from tapeline.record import notes, source_check
from tapeline.record.invocation import invocation
from tapeline.schema.health import HealthCode
from tapeline.schema.layout import CELL_FILES, NoteKind, Origin

# Running as the recording began. A module's code dies when it ends, and may be needed for a check.
_outer_codes: set[CodeType] = set()


def configure(store_source: bool) -> None:
    """Anything under site-packages is a library; anything else that is not listed, the user's."""
    folders = {
        os.path.dirname(os.__file__): Origin.RUNTIME,
        os.path.join(sys.prefix, "bin"): Origin.LIBRARY,
        os.path.dirname(os.path.dirname(__file__)): Origin.TAPELINE,
    }
    # Code with no file was generated, unless a person typed it.
    typed = (*CELL_FILES, "<string>") if _command() else CELL_FILES
    prefixes: dict[str, int] = {"<": Origin.RUNTIME, **dict.fromkeys(typed, Origin.USER)}
    if torch := sys.modules.get("torch"):
        folders[os.path.dirname(torch.__file__ or "")] = Origin.RUNTIME
        # Where torch.compile writes the Python that it generates.
        generated = os.path.join(os.environ.get("TMPDIR") or "/tmp", "torchinductor_")
        prefixes[os.environ.get("TORCHINDUCTOR_CACHE_DIR") or generated] = Origin.RUNTIME
    prefixes.update({os.path.join(folder, ""): origin for folder, origin in folders.items()})
    if store_source:
        words = [sorted(WORDS[kind]) for kind in Word]
        _native.watch_sources(source_check.process_start_ns(), words)
        _outer_codes.update(c for c in source_check.running_codes() if c.co_name == "<module>")
    _native.set_code_origins(prefixes, store_source)


def store_command() -> None:
    if text := _command():
        _store("<string>", text)


def _command() -> str:
    """The user's program, if it was given with `-c`."""
    text = invocation().command
    return "" if text.startswith("from multiprocessing.") else text


def store_remaining() -> None:
    """What needs the GIL, and so waits until the recording pauses or stops."""
    with notes.contained("store source"):
        _store_cells()
        _store_unchecked()


def _store_cells() -> None:
    """Notebooks and prompts keep their cells in linecache, with no time of change."""
    linecache = sys.modules.get("linecache")
    for file, entry in list(linecache.cache.items()) if linecache else ():
        is_cell = len(entry) == 4 and entry[1] is None and file != "<string>"
        if is_cell and _native.is_source_missing(file):
            _store(file, "".join(entry[2]))


def _store_unchecked() -> None:
    if not (unchecked := _native.take_unchecked_sources()):
        return
    live = source_check.live_codes({file for file, _, _ in unchecked}, _outer_codes)
    for file, text, functions in unchecked:
        if _is_text_of(text, functions, live[file]):
            _store(file, importlib.util.decode_source(text))
        else:
            notes.report(HealthCode.SOURCE_CHANGED, file)


def _is_text_of(text: bytes, functions: dict[int, str], live: dict[int, CodeType]) -> bool:
    """`functions` has the names of the codes that events point at. Both are by address."""
    codes = {
        at: live[at]
        for at, name in functions.items()
        if at in live and live[at].co_qualname == name
    }
    gone = {name for address, name in functions.items() if address not in codes}
    if not gone:
        return source_check.compiles_to(text, codes.values())
    # torch.compile runs copies that no function holds. The file's other code speaks for them.
    return bool(live) and "<module>" not in gone and source_check.compiles_to(text, live.values())


def _store(file: str, text: str) -> None:
    _native.note(NoteKind.SOURCE, 0, file, mask_source(text))
