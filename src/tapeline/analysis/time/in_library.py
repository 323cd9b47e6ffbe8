"""Whether the user's own lines would hide where the time went."""

from collections import Counter
from dataclasses import dataclass

from tapeline.analysis.time.costs import Costs
from tapeline.model.glossary import Line
from tapeline.model.packages import STANDARD_LIBRARY

_ONE_LINE = 0.8  # of the time in libraries


@dataclass(frozen=True)
class InLibrary:
    package: str  # that has the most of it
    file: str | None  # with the line, the user's that leads to most of the time, if one does
    line: int | None


def in_library(costs: Costs) -> InLibrary | None:
    """If over half of the time is in installed packages, apart from importing them.

    None too if that would only swap the user's line for one of a library's, as for `np.sort`.
    """
    places = {place: one for place, one in costs.by_place.items() if not place.in_import}
    on_device = any(one.device_ns for one in places.values())
    whole_ns, inner, outer = 0, Counter[Line](), Counter[Line | None]()
    packages: Counter[str] = Counter()
    for place, totals in places.items():
        if line := place.library_line:
            whole_ns += (ns := totals.device_ns if on_device else totals.host_ns)
            if line.package and line.package != STANDARD_LIBRARY:
                inner[line] += ns
                outer[place.line] += ns
                packages[line.package] += ns
    if 2 * (library_ns := inner.total()) <= whole_ns:
        return None
    own, own_ns = outer.most_common(1)[0]
    if own and max(inner.values()) > _ONE_LINE * library_ns:
        return None
    package = max(sorted(packages), key=packages.__getitem__)
    if own and 2 * own_ns > whole_ns:
        return InLibrary(package, own.file, own.line)
    return InLibrary(package, None, None)
