"""What a trace's labels and frames mean, worked out once for all of its windows."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from tapeline.events import Column, Events, Module, Pool
from tapeline.events.kinds import DEVICE_WORK
from tapeline.events.traits import Trait
from tapeline.model.flops import flops_of, has_formula
from tapeline.model.packages import package_of
from tapeline.model.purposes import Purpose, Purposes
from tapeline.model.sites import Site, sites_of, starts_process


class Line(NamedTuple):
    file: str
    line: int
    function: str
    is_own: bool  # the user's, and not a library's
    package: str | None = None  # that it is in, if it is not


class Place(NamedTuple):
    """What a stack comes to in a ranking. It means the same in any process."""

    line: Line | None = None  # the innermost of the user's
    library_line: Line | None = None  # the same, or one further in that a library has
    layer: Module | None = None
    through: frozenset[Line] = frozenset()  # those two, and all such lines that led to them
    in_import: bool = False


class Glossary:
    """Each column has a value for every label, or for every frame."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self._columns: dict[str, Column] = {}
        self.purposes = Purposes(events)

    @cached_property
    def sites(self) -> list[Site]:
        return sites_of(self._events)

    def of_sites(self, field: str) -> Column:
        """One field of `Site`."""
        if field not in self._columns:
            self._columns[field] = np.array([getattr(site, field) for site in self.sites])
        return self._columns[field]

    @cached_property
    def process_of_thread(self) -> Column:
        return np.array([thread.process for thread in self._events.threads], np.int32)

    @cached_property
    def is_stream(self) -> Column:
        return np.array([thread.device is not None for thread in self._events.threads], bool)

    @cached_property
    def processes_with_devices(self) -> set[int]:
        threads = self._events.threads
        if self._events.labels.are(*DEVICE_WORK).any() and not self.is_stream.any():
            return {thread.process for thread in threads}  # a file need not name its streams
        return {thread.process for thread in threads if thread.device is not None}

    @cached_property
    def has_collectives(self) -> bool:
        return bool(self._events.labels.have(Trait.COLLECTIVE_PART).any())

    @cached_property
    def label_flops(self) -> list[int | None]:
        labels = self._events.labels
        found: list[int | None] = [None] * len(labels)
        for row in np.flatnonzero(labels.each(has_formula)).tolist():
            found[row] = flops_of(labels[row])
        return found

    def flops_in(self, label: Column, calls: Column) -> Column:
        """As Python's integers, since a long run has more than 2**63."""
        each = np.array([self.label_flops[one] or 0 for one in label.tolist()], object)
        return np.multiply(each, calls.astype(object))

    @cached_property
    def has_flops(self) -> Column:
        return np.array([flops is not None for flops in self.label_flops])

    @cached_property
    def name_numbers(self) -> Column:
        """The same for labels of one name."""
        names: Pool[str] = Pool()
        return self._events.labels.each(lambda label: names.add(label.name), "i4", key="name")

    @property
    def places(self) -> list[Place]:
        return self._places[0]

    @property
    def place_of_site(self) -> Column:
        """Indexes `places`."""
        return self._places[1]

    @cached_property
    def _places(self) -> tuple[list[Place], Column]:
        frames, modules = self._events.frames, self._events.modules
        places, index, imports = Pool(Place()), [0], self.purposes.are(Purpose.IMPORTS).tolist()
        for number, (frame, site) in enumerate(zip(frames[1:], self.sites[1:], strict=True), 1):
            place = Place() if starts_process(frame) else places[index[frame.caller]]
            line, library_line, _, through, _ = place
            if site.opened == number:
                is_own = site.own == number
                package = None if is_own else package_of(frame)
                library_line = Line(frame.file, frame.line, frame.function, is_own, package)
                line = library_line if library_line.is_own else line
                through = through if library_line in through else through | {library_line}
            layer = modules[site.module] if site.module else None
            index.append(places.add(Place(line, library_line, layer, through, imports[number])))
        return places, np.array(index, np.int32)

    def place(self, site: int) -> Place:
        return self.places[self.place_of_site[site]]

    def frames_of(self, stack: int) -> list[int]:
        """Innermost first."""
        found = []
        while stack:
            found.append(stack)
            frame = self._events.frames[stack]
            stack = 0 if starts_process(frame) else frame.caller
        return found
