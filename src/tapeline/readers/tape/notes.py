"""What a file's notes define, merged into the trace's pools."""

import functools
import importlib.util
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from tapeline.events import Events, Frame, Module
from tapeline.events.sources import WHY_MISSING
from tapeline.masking import mask_source
from tapeline.readers.tape.file import Anchor, Note
from tapeline.readers.tape.labels import LabelNotes, text_of, without_surrogates
from tapeline.readers.tape.outline import Outline
from tapeline.readers.tape.translation import Translation
from tapeline.schema.health import HealthCode
from tapeline.schema.layout import NoteKind, Origin

# Python gives the first name both to the program of `python -c` and to whatever exec() is given.
_COMMAND, _GENERATED = "<string>", "<generated>"
# The sampler's frames refer to modules that other lanes define. Codes are held against source.
_FIRST = (NoteKind.MODULE, NoteKind.SOURCE)
_CONTAINERS = ("ModuleList", "ModuleDict", "Sequential")


class Definitions:
    """What the ids in one file's records stand for, and its facts about the process."""

    def __init__(
        self, events: Events, notes: Iterable[Note | LabelNotes], has_dropped_notes: bool
    ) -> None:
        self.process: dict[str, Any] = {}
        self.anchors: list[Anchor] = []
        self.tenures: dict[int, list[tuple[int, int]]] = defaultdict(list)  # lane: (since, tid)
        self.health: dict[tuple[str, str], int] = defaultdict(int)
        self.roles: list[tuple[int, int, int, int]] = []  # tick, address, role, module
        self.codes: dict[int, tuple[str, str, Origin]] = {}
        self.switches: list[tuple[int, bool]] = []  # tick, and whether it resumed or paused
        self.void_until = 0  # the tick after a false start of `--steps`
        self.streams: dict[int, tuple[str, int]] = {}  # device and stream
        self.labels, self.frames = Translation(), Translation()
        self.damaged = 0
        self._events = events
        self._modules: dict[int, int] = {}
        self._system_names: dict[int, str] = {}
        self._python_names: dict[int, str] = {}
        self._outlines: dict[str, Outline] = {}
        self._command: str | None = None  # this process's, by its name in the trace
        self.extend(notes, has_dropped_notes)

    def extend(self, notes: Iterable[Note | LabelNotes], has_dropped_notes: bool) -> None:
        labels, others = [], []
        for one in notes:
            if isinstance(one, LabelNotes):
                self._add_labels(one, len(one.ids))
            elif one.kind == NoteKind.LABEL:
                labels.append((one.numbers, one.texts))
            else:
                others.append(one)
        if labels:
            self._add_labels(LabelNotes.of(labels), len(labels))
        for note in sorted(others, key=lambda note: note.kind not in _FIRST):
            try:
                self._add(note)
            except KeyError:
                # In a ring, a note that nothing needs any more can outlive those it refers to.
                self.damaged += not has_dropped_notes
            except (ValueError, TypeError, IndexError, RecursionError):
                self.damaged += 1

    def thread_name(self, tid: int) -> str | None:
        return self._python_names.get(tid) or self._system_names.get(tid) or None

    def holders_of(self, lane: int) -> tuple[list[int], list[int | None]]:
        """The ticks at which it changed hands, and the tid of each thread that held it."""
        tenures = sorted(self.tenures[lane])
        return [since for since, _ in tenures[1:]], [tid for _, tid in tenures] or [None]

    def name_of_file(self, file: str) -> str:
        """Of a file of the user's that a fact names, as frames have it."""
        return self._command if file == _COMMAND and self._command else without_surrogates(file)

    def _add_source(self, file: str, data: bytes) -> None:
        try:
            text = importlib.util.decode_source(data)
        except (SyntaxError, UnicodeError, LookupError):
            return self._events.sources.explain(file, HealthCode.SOURCE_UNREADABLE)
        if file == _COMMAND:
            file = self._command = _name_for_command(self._events, text)
        self._events.sources.add(file, text)
        self._outlines[file] = _outline_of(text)

    def _add_labels(self, notes: LabelNotes, count: int) -> None:
        """`count` is of all such notes, also those that are too short."""
        ids, labels = notes.labels()
        self.labels.update(ids, self._events.labels.add_all(labels))
        self.damaged += count - len(ids)

    def _add(self, note: Note) -> None:
        events, numbers = self._events, note.numbers
        if note.kind == NoteKind.SOURCE:
            return self._add_source(text_of(note.texts[0]), note.texts[1])
        texts = [text_of(text) for text in note.texts]
        match note.kind:
            case NoteKind.PROCESS:
                self.process.update(**json.loads(texts[0]))  # which takes only an object
                if self.process.pop("false_starts", None) and self.switches:
                    self.void_until = self.switches[-1][0] + 1
            case NoteKind.THREAD:
                tid, since, lane = (*numbers, note.lane)[:3]
                self.tenures[lane].append((since, tid))
                self._system_names[tid] = texts[0]
            case NoteKind.THREAD_NAME:
                self._python_names[numbers[0]] = texts[0]
            case NoteKind.ANCHOR:
                self.anchors.append(Anchor(*numbers[:3]))
            case NoteKind.HEALTH if texts[0] in WHY_MISSING:
                events.sources.explain(texts[1], texts[0])
            case NoteKind.HEALTH:
                count = self.health[texts[0], texts[1]] + numbers[0]
                self.health[texts[0], texts[1]] = count % 2**63
            case NoteKind.CODE:
                file = self._file_of(texts[0], texts[1], first_line=numbers[1])
                self.codes[numbers[0]] = (file, texts[1], Origin(numbers[2]))
            case NoteKind.MODULE:
                self._modules[numbers[0]] = events.modules.add(self._module(numbers[1], *texts[:3]))
            case NoteKind.FRAME if not numbers[2]:
                # The tape ended as it was written: its code's note needed more room than this one.
                self.frames[numbers[0]] = self.frames[numbers[1]]
            case NoteKind.FRAME:
                identifier, caller, code, line, module = numbers[:5]
                file, function, origin = self.codes[code]
                caller, module = self.frames[caller], self._modules.get(module, 0)
                if file == self._command and function == "<module>" and caller:
                    file = _GENERATED
                frame = Frame(caller, file, function, line % 2**31, origin, module)
                self.frames[identifier] = events.frames.add(frame)
            case NoteKind.PAUSE | NoteKind.RESUME:
                self.switches.append((numbers[0], note.kind == NoteKind.RESUME))
            case NoteKind.STREAM:
                self.streams[numbers[0]] = (f"{texts[0]}:{numbers[1]}", numbers[2])
            case NoteKind.ROLE:
                tick, address, role, module = numbers[:4]
                self.roles.append((tick, address, role, self._modules.get(module, 0)))

    def _file_of(self, file: str, function: str, first_line: int) -> str:
        """The name under which this code can be shown without another's text."""
        if file == _COMMAND:
            if self._command and self._outlines[self._command].has(function, first_line):
                return self._command
            return _GENERATED if _COMMAND in self._events.sources else _COMMAND
        outline = self._outlines.get(file)
        if outline and outline.contradicts(function, first_line):
            self._events.sources.explain(file, HealthCode.SOURCE_CHANGED)
        return file or _GENERATED

    def _module(self, within: int, model: str, path: str, class_name: str) -> Module:
        if not within:
            return Module(model, path, class_name or None)
        modules = self._events.modules
        module = modules[self._modules[within]]
        for name, child_class in re.findall(r"([^.()]+)\(([^()]*)\)", path):
            # TorchScript names a list's item without the list: "0" for "blocks.0".
            prefix = module.path and module.path + "."
            inside = [m for m in modules if m.model == module.model and m.path.startswith(prefix)]
            lists = [f"{m.path}.{name}" for m in inside if m.class_name in _CONTAINERS]
            children = [m for m in inside if m.path == prefix + name] or [
                m for m in inside if m.path in lists and m.class_name == child_class
            ]
            depth = min((child.path.count(".") for child in children), default=0)
            nearest = [child for child in children if child.path.count(".") == depth]
            if len(nearest) != 1:
                break
            module = nearest[0]
        return module


def _name_for_command(events: Events, text: str) -> str:
    """The usual one, unless another process has used it for other code."""
    taken, masked = {frame.file for frame in events.frames}, mask_source(text)
    names = itertools.chain([_COMMAND], (f"<string {n}>" for n in itertools.count(2)))
    return next(
        name
        for name in names
        if (events.sources[name] == masked if name in events.sources else name not in taken)
    )


_outline_of = functools.lru_cache(maxsize=64)(Outline)  # a job's processes have the same files
