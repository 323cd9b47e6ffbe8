"""The text of a trace's files. Whatever wrote the trace, readers get it only from here, masked."""

import os
from collections import defaultdict
from collections.abc import Iterator, MutableMapping

from tapeline.masking import mask_source
from tapeline.schema.health import HealthCode

_NAMED_FILES = 5
# The recorder's notes with these codes have a file for their message.
WHY_MISSING: dict[str, str] = {
    HealthCode.SOURCE_CHANGED: "the text is not the one that ran, or more than one version of it "
    "ran. Record again in a new process, and do not edit or reload meanwhile.",
    HealthCode.SOURCE_UNCHECKED: "changed after the process began, and the recording has not "
    "reached its end, where such text is checked. `tapeline run` needs no such check.",
    HealthCode.SOURCE_UNREADABLE: "missing, unreadable or over 8 MiB when it was first used, or "
    "not in the encoding that it states.",
}


class Sources(MutableMapping[str, str]):
    """Each file's masked text, or the reason that it has none."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}
        self._masked: dict[str, str] = {}  # on first use: most verbs quote few of the files
        self._reasons: dict[str, str] = {}

    def add(self, file: str, text: str) -> None:
        """One process's copy. Lines are summed over processes, so all must agree."""
        if self._reasons.get(file) == HealthCode.SOURCE_CHANGED:
            return
        if self._texts.setdefault(file, text) != text and self[file] != mask_source(text):
            self.explain(file, HealthCode.SOURCE_CHANGED)

    def explain(self, file: str, code: str) -> None:
        """Why a process has no text. Only a change also rules out the copies of the others."""
        if code == HealthCode.SOURCE_CHANGED:
            self._reasons[file] = code
            self._texts.pop(file, None)
        # Generated code has all sorts of names, and never had a file.
        elif code != HealthCode.SOURCE_UNREADABLE or file.endswith(".py"):
            self._reasons.setdefault(file, code)

    def problems(self) -> Iterator[tuple[str, int, str]]:
        """Rows for `health`: code, count and message."""
        missing = defaultdict(list)
        for file, code in sorted(self._reasons.items()):
            if file not in self:
                missing[code].append(os.path.basename(file))
        for code, names in missing.items():
            more = f" and {len(names) - _NAMED_FILES} more" * (len(names) > _NAMED_FILES)
            files = ", ".join(names[:_NAMED_FILES]) + more
            yield code, len(names), f"No source is shown for {files}: {WHY_MISSING[code]}"

    def __getitem__(self, file: str) -> str:
        text = self._texts[file]
        if file not in self._masked:
            self._masked[file] = mask_source(text)
        return self._masked[file]

    def __setitem__(self, file: str, text: str) -> None:
        self._texts[file] = text
        self._masked.pop(file, None)

    def __delitem__(self, file: str) -> None:
        del self._texts[file]

    def __contains__(self, file: object) -> bool:
        return file in self._texts

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self._texts)
