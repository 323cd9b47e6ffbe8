"""Which findings have been seen enough to be shown, when each look is at a short stretch."""

from collections import deque

from tapeline.analysis.findings.evidence import Finding
from tapeline.analysis.watch.look import Look

AMPLE_NS, LEAST_STEPS = 10_000_000_000, 3
_LOOKS, _NEEDED = 3, 2

_Key = tuple[str, str | None, int | None]


def key_of(finding: Finding) -> _Key:
    return finding.code, finding.file, finding.line


class Verdicts:
    """One checkpoint or collection can fill a short stretch, and be nothing in the run."""

    def __init__(self) -> None:
        self._latest: deque[dict[_Key, Finding]] = deque(maxlen=_LOOKS)

    def after(self, look: Look, is_last: bool) -> list[Finding]:
        """`is_last` if there will be no other look to wait for."""
        stretch = look.stretch
        has_few_steps = not stretch.step or stretch.step.count < LEAST_STEPS
        is_ample = stretch.dur_ns >= AMPLE_NS and not (stretch.step and has_few_steps)
        if stretch.is_whole_run and has_few_steps and not (is_ample or is_last):
            return []  # it is still starting
        self._latest.appendleft({key_of(one): one for one in look.findings})
        if is_ample or (is_last and (stretch.is_whole_run or len(self._latest) == 1)):
            return look.findings
        newest: dict[_Key, Finding] = {}
        for key, finding in (item for found in self._latest for item in found.items()):
            if sum(key in found for found in self._latest) >= _NEEDED:
                newest.setdefault(key, finding)
        return list(newest.values())
