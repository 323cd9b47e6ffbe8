"""The summary's lines on why the time passed. They say nothing of an ordinary run."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from tapeline.analysis.time.cores import CoreUse
from tapeline.analysis.time.reasons import ReasonTime, waited_for
from tapeline.render.text import Paragraph
from tapeline.units import duration, plural, share

_NOTABLE = 0.1  # of the step or the run
_NAMED = 3


def reasons(
    rows: Sequence[ReasonTime], cores: CoreUse | None, whole: str
) -> Iterator[RenderableType]:
    """`whole` is what the figures are of: "a step" or "the run"."""
    whole_ns = sum(row.ns for row in rows)
    waits: Counter[str] = Counter()
    native: Counter[str] = Counter()
    for row in rows:
        # torch's own code between operators is the cost of calling them.
        library = row.library if row.library != "torch" else None
        if row.reason == "library" and library:
            native[library] += row.ns
        elif awaited := waited_for(row.reason, library):
            waits[awaited] += row.ns
    for title, word, amounts in (("Waiting", "for", waits), ("Native code", "in", native)):
        if (ns := amounts.total()) > _NOTABLE * whole_ns:
            start = f"{title} takes {duration(ns)}, {share(ns, whole_ns)} of {whole}"
            yield Paragraph(f"{start}{_largest(amounts, ns, word)}.")
    if cores and cores.starved_ns > _NOTABLE * cores.of_ns:
        ns = cores.starved_ns
        start = f"Waiting for a core takes {duration(ns)}, {share(ns, cores.of_ns)} of {whole}"
        yield Paragraph(f"{start}{_largest(_takers(cores), ns, 'lost to')}.")


def _takers(cores: CoreUse) -> Counter[str]:
    on = f" on {plural(cores.cores, 'core')}" if cores.cores else ""
    quota = (
        f" of {cores.quota_cores:g} core{'s' * (cores.quota_cores != 1)}"
        if cores.quota_cores
        else ""
    )
    return Counter(
        {
            "other programs": cores.neighbours_ns or 0,
            f"the job's own threads and processes{on}": cores.own_ns or 0,
            f"a cgroup's quota{quota}": cores.throttled_ns or 0,
            "the hypervisor": cores.stolen_ns or 0,
        }
    )


def _largest(amounts: Counter[str], whole_ns: int, word: str) -> str:
    """The end of a sentence, which names those that matter."""
    named = [(name, ns) for name, ns in amounts.most_common(_NAMED) if ns > _NOTABLE * whole_ns]
    if named and named[0][1] > (1 - _NOTABLE) * whole_ns:
        return f", {word} {named[0][0]}"
    return ": " * bool(named) + ", ".join(f"{duration(ns)} {word} {name}" for name, ns in named)
