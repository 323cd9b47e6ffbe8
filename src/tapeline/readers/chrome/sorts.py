"""What each sort of slice stands for: its label, stack and thread."""

from collections import Counter

import numpy as np

from tapeline.events import NONE, Column, Events, SpanFlag
from tapeline.events.kinds import DEVICE_WORK, SPAN_KINDS, Kind
from tapeline.readers.chrome import labels, stacks
from tapeline.readers.chrome.correlation import Correlator
from tapeline.readers.chrome.event import whole
from tapeline.readers.chrome.piles import Pile
from tapeline.readers.chrome.records import Records
from tapeline.readers.chrome.slices import Slices
from tapeline.readers.chrome.streamed import STATED_FLAGS, Extras
from tapeline.readers.chrome.tracks import Tracks
from tapeline.readers.chrome.vocabulary import DEVICE_NOTES, VIZTRACER_CALLS

# Of spans with the same start and end, which holds which.
_OUTSIDE_IN = dict.fromkeys(SPAN_KINDS, 2) | {Kind.PYTHON: 0, Kind.USER: 1, Kind.RUNTIME: 3}
_OUTSIDE_IN |= dict.fromkeys(DEVICE_WORK, 4)


class Sorts:
    """Slices of one sort began and ended with the same templates. Each column has all sorts."""

    def __init__(
        self, events: Events, records: Records, tracks: Tracks, slices: Pile[Slices], extras: Extras
    ) -> None:
        self._records = records
        # Only an end event's arguments, which are rare, tell two slices of one template apart.
        self._has_args = np.append(records.by_template(lambda one: one.args != b"{}"), False)
        counts: Counter[int] = Counter()
        for part in slices:
            keys, uses = np.unique(self._keys_of(part), return_counts=True)
            counts.update(dict(zip(keys.tolist(), uses.tolist(), strict=True)))
        self._keys = np.array(sorted(counts), np.int64)
        templates = [records.templates[index] for index in (self._keys >> 32).tolist()]
        described, own_threads, stated_links = [], [], []
        for template, end in zip(templates, (self._keys & 0xFFFFFFFF).tolist(), strict=True):
            args = labels.args_of(template, records.losses)
            if end:
                args |= labels.args_of(records.templates[end - 1], records.losses)
            if records.is_own:
                label = labels.own_label(template, args)
                stack = (
                    extras.stack(template.pid, args.get("stack"))
                    if records.is_streamed
                    else stacks.own_stack(events, args)
                )
                own_threads.append(tracks.thread_of(template, args))
            else:
                label = labels.foreign_label(template, args, tracks.tensorflow_kind(template))
                stack = (
                    stacks.stated_stack(events, args, records.losses) if "Call stack" in args else 0
                )
            flags = SpanFlag.UNFINISHED if records.is_own and args.get("finished") is False else 0
            if records.is_streamed:
                flags |= (whole(args.get("flags")) or 0) & STATED_FLAGS
                stated_links.append(whole(args.get("link"), 2**32))
            described.append((events.labels.add(label), stack, SPAN_KINDS.index(label.kind), flags))
        self.label, self.stack, self._kind, self.flags = (
            np.array(described, np.int32).reshape(-1, 4).T
        )
        # The link of a pair of events is among its arguments, since its number is taken.
        self._link = np.array([NONE if one is None else one for one in stated_links], np.int64)
        self._process = np.array([events.threads[one].process for one in own_threads], np.int64)

        launches = self._launches(slices)
        self.has_correlations = bool(launches)
        for device, launcher in (
            launches if len(tracks.processes) > 1 and not records.is_own else ()
        ):
            tracks.give_device(templates[device], templates[launcher])
        self.thread = np.array(own_threads or [tracks.thread_of(t) for t in templates], np.int32)
        self.counts_by_thread: Counter[int] = Counter()
        for key, thread in zip(self._keys.tolist(), self.thread.tolist(), strict=True):
            self.counts_by_thread[thread] += counts[key]

        self.outside_in = np.array([_OUTSIDE_IN[kind] for kind in SPAN_KINDS])[self._kind]
        # VizTracer writes a call when it ends, and so the inner one first.
        self.is_reversed = np.array([t.cat in VIZTRACER_CALLS for t in templates], bool)
        # A device's rows overlap by design: waits and annotations are drawn over its work.
        self.should_nest = np.array([t.cat not in DEVICE_NOTES for t in templates], bool)
        # Likewise, a range begins inside one traced Python call and ends inside another.
        self.should_nest &= ~self.are(Kind.PYTHON, *DEVICE_WORK)

    def of(self, slices: Slices) -> Column:
        return np.searchsorted(self._keys, self._keys_of(slices))

    def are(self, *kinds: Kind) -> Column:
        return np.isin(self._kind, [SPAN_KINDS.index(kind) for kind in kinds])

    def numbers(self, slices: Slices, sort: Column) -> tuple[Column, Column, Column]:
        """Each one's correlation id, its link, and whether that is a sequence number."""
        is_async = slices.flags & np.uint8(SpanFlag.OVERLAPS) != 0
        number = np.where(is_async | self._records.is_own, NONE, slices.number)
        link = number * (has_link := self.are(Kind.OPERATOR)[sort] & (number >= 0))
        if self._records.is_streamed:
            of_pair = self._link[sort]
            link = np.where(of_pair == NONE, slices.number, of_pair).clip(0, 2**32 - 1)
            number = np.where(link, self._process[sort] << 32 | link, NONE)
        return number, link, has_link

    def _keys_of(self, slices: Slices) -> Column:
        closer = np.where(self._has_args[slices.closer], slices.closer, NONE)
        return slices.template.astype(np.int64) << 32 | closer + 1

    def _launches(self, slices: Pile[Slices]) -> list[tuple[int, int]]:
        """The sorts of device work and of runtime calls that have a correlation id in common."""
        is_call, is_work = self.are(Kind.RUNTIME), self.are(*DEVICE_WORK)
        correlator, found = Correlator(slices.folder), set[int]()
        for part in slices if is_call.any() and is_work.any() else ():
            sort = self.of(part)
            correlator.add(
                self.numbers(part, sort)[0], part.time_ns, is_call[sort], is_work[sort], sort
            )
        for calls, work in correlator.pairs():
            found.update(np.unique(work << 32 | calls).tolist())
        return [divmod(one, 1 << 32) for one in sorted(found)]
