"""The notes of a file that is followed for days: those that recent records can still refer to."""

import contextlib
import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from tapeline.events import Column
from tapeline.readers.tape.file import Anchor, Note
from tapeline.schema.layout import NoteKind

# A thread forgets its definitions once it has 131,072, and so refers to none that is much older.
MOST_DEFINITIONS = 300_000
MOST_THREAD_NAMES = 10_000
_LEAST_SWEPT = 30_000
_SWITCHES = (NoteKind.PAUSE, NoteKind.RESUME)
_DEFINITIONS = frozenset((NoteKind.LABEL, NoteKind.CODE, NoteKind.MODULE, NoteKind.FRAME))
# The counts of numbers and texts that are relied on here. `Definitions` reports other damage.
_LEAST_FIELDS: dict[int, tuple[int, int]] = {
    **{NoteKind.LABEL: (2, 1), NoteKind.CODE: (1, 1), NoteKind.MODULE: (2, 1)},
    **{NoteKind.FRAME: (5, 0), NoteKind.ANCHOR: (3, 0), NoteKind.ROLE: (4, 0)},
    **{NoteKind.THREAD: (2, 0), NoteKind.THREAD_NAME: (1, 0), NoteKind.SOURCE: (0, 1)},
    **{NoteKind.PROCESS: (0, 1), NoteKind.PAUSE: (1, 0), NoteKind.RESUME: (1, 0)},
}


class KeptNotes:
    """Times are in ticks."""

    def __init__(self) -> None:
        self.facts: dict[str, Any] = {}
        self.anchors: list[Anchor] = []
        self.switches: list[tuple[int, bool]] = []  # and whether it resumed or paused
        self.damaged = 0
        self._definitions: dict[int, tuple[Note, int]] = {}  # by id, with when it was read
        self._modules: dict[tuple[object, ...], Note] = {}  # a ring defines each again and again
        self._sources: dict[bytes, list[Note]] = {}
        self._thread_names: dict[int, Note] = {}
        self._tenures: list[Note] = []
        self._roles: list[Note] = []
        self._lasting: list[Note] = []
        self._sweep_at = _LEAST_SWEPT

    def add(self, notes: Iterable[Note], now: int) -> None:
        for note in notes:
            numbers, texts = _LEAST_FIELDS.get(note.kind, (0, 0))
            if len(note.numbers) < numbers or len(note.texts) < texts:
                self.damaged += 1
            elif note.kind in _DEFINITIONS:
                self._definitions[note.numbers[0]] = note, now
                if note.kind == NoteKind.MODULE and not note.numbers[1]:
                    self._modules.setdefault(tuple(note.texts), note)
            else:
                self._add_other(note)

    def _add_other(self, note: Note) -> None:
        match note.kind:
            case NoteKind.ANCHOR:
                self.anchors.append(Anchor(*note.numbers[:3]))
            case NoteKind.THREAD:
                self._tenures.append(note)
            case NoteKind.THREAD_NAME:
                self._thread_names.pop(note.numbers[0], None)
                self._thread_names[note.numbers[0]] = note
            case NoteKind.ROLE:
                self._roles.append(note)
            case NoteKind.SOURCE:
                self._sources.setdefault(note.texts[0], []).append(note)
            case _:
                self._lasting.append(note)
        if note.kind in _SWITCHES:
            self.switches.append((note.numbers[0], note.kind == NoteKind.RESUME))
        elif note.kind == NoteKind.PROCESS:
            with contextlib.suppress(ValueError, TypeError, RecursionError):
                self.facts.update(**json.loads(note.texts[0]))

    def label(self, identifier: int) -> tuple[int, str] | None:
        """Its kind and name."""
        note, _ = self._definitions.get(identifier, (None, 0))
        if not note or note.kind != NoteKind.LABEL:
            return None
        return note.numbers[1], note.texts[0].decode(errors="replace")

    def needed_by(self, ids: Iterable[int]) -> list[Note]:
        """All that a reader of records with these ids needs, in an order that it can take."""
        definitions = list(self._closure(ids).values())
        # Containers run no code, and so are on no stack. Findings go by their classes.
        models = {one.texts[0] for one in definitions if one.kind == NoteKind.MODULE}
        files = {one.texts[0] for one in definitions if one.kind == NoteKind.CODE}
        return [
            *self._lasting,
            *(note for file in sorted(files) for note in self._sources.get(file, ())),
            *(note for note in self._modules.values() if note.texts[0] in models),
            *definitions,
            *self._tenures,
            *self._thread_names.values(),
            *self._roles,
            *(Note(0, NoteKind.ANCHOR, tuple(anchor), []) for anchor in self.anchors),
        ]

    def _closure(self, ids: Iterable[int]) -> dict[int, Note]:
        """Each after those that it refers to."""
        found: dict[int, Note] = {}
        opened: set[int] = set()
        pending = [*ids, *(role.numbers[3] for role in self._roles)]
        while pending:
            if (identifier := pending[-1]) not in self._definitions:
                pending.pop()
            elif identifier in opened:
                found.setdefault(pending.pop(), self._definitions[identifier][0])
            else:
                opened.add(identifier)
                pending += _referred_to(self._definitions[identifier][0])
        return found

    def forget_before(self, tick: int, alive: Column) -> None:
        """`alive` are the records of the allocations that were alive then."""
        self.anchors.sort()
        del self.anchors[: max(0, sum(anchor.tick < tick for anchor in self.anchors) - 1)]
        self._tenures = list(_tenures_from(self._tenures, tick))
        self._roles = list(_roles_from(self._roles, tick, alive))
        for tid in list(self._thread_names)[:-MOST_THREAD_NAMES]:
            del self._thread_names[tid]
        # Switches take turns, starting with a pause.
        pause = max((at for at, resumes in self.switches if at < tick and not resumes), default=0)
        self.switches = [one for one in self.switches if one[0] >= pause]
        self._lasting = [
            one for one in self._lasting if one.kind not in _SWITCHES or one.numbers[0] >= pause
        ]

    @property
    def needs_sweeping(self) -> bool:
        return len(self._definitions) >= self._sweep_at

    def sweep(self, ids: Collection[int], ring_horizon: int) -> None:
        """Keeps what `ids` need, and what later records may: at most what the file itself has."""
        read = [key for key, (_, when) in self._definitions.items() if when >= ring_horizon]
        kept = self._closure([*ids, *read[-MOST_DEFINITIONS:]])
        self._definitions = {key: one for key, one in self._definitions.items() if key in kept}
        models = {one.texts[0] for one in kept.values() if one.kind == NoteKind.MODULE}
        self._modules = {key: one for key, one in self._modules.items() if one.texts[0] in models}
        self._sweep_at = max(_LEAST_SWEPT, len(kept) * 3 // 2)


def _referred_to(note: Note) -> tuple[int, ...]:
    if note.kind == NoteKind.FRAME:
        _, caller, code, _, module = note.numbers[:5]
        return caller, code, module
    return note.numbers[1:2] if note.kind == NoteKind.MODULE else ()


def _tenures_from(notes: list[Note], tick: int) -> Iterator[Note]:
    """Who held each lane then, and who has since."""
    held: dict[int, Note] = {}
    for note in sorted(notes, key=lambda note: note.numbers[1]):
        _, since, lane = (*note.numbers, note.lane)[:3]
        if since <= tick:
            held[lane] = note
        else:
            yield note
    yield from held.values()


def _roles_from(notes: list[Note], tick: int, alive: Column) -> Iterator[Note]:
    """The later ones, and of the earlier those about what is still alive, once each."""
    named = alive[np.isin(alive["address"], [note.numbers[1] for note in notes])]
    made, seen = dict(named[["address", "tick"]].tolist()), set()
    for note in notes:
        noted, address, role, module = note.numbers[:4]
        if noted >= tick:
            yield note
        elif noted >= made.get(address, tick) and (address, role, not module) not in seen:
            seen.add((address, role, not module))
            yield note
