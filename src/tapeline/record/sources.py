"""Tells the recorder whose code is whose, and supplies the source that it cannot store itself."""

import importlib.util
import sys
from types import CodeType

from tapeline import _native
from tapeline.masking import WORDS, Word, mask_source
from tapeline.record import notes, origins, source_check
from tapeline.schema.health import HealthCode
from tapeline.schema.layout import NoteKind

# Running as the recording began. A module's code dies when it ends, and may be needed for a check.
_outer_codes: set[CodeType] = set()


def configure(store_source: bool) -> None:
    if store_source:
        words = [sorted(WORDS[kind]) for kind in Word]
        _native.watch_sources(source_check.process_start_ns(), words)
        _outer_codes.update(c for c in source_check.running_codes() if c.co_name == "<module>")
    _native.set_code_origins(origins.known_prefixes(), store_source)


def store_command() -> None:
    if text := origins.users_command():
        _store("<string>", text)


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
