"""What a recording's path stands for: a tape, or a JSON file with a temporary tape behind it."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import NamedTuple

from tapeline.errors import ArgumentError
from tapeline.record import folder
from tapeline.record.config import Config, engine_of
from tapeline.schema.stream import ONLY_EXPORTED, is_stream_path


class Destination(NamedTuple):
    path: str  # what the user reads afterwards
    tape: str
    config: Config  # for the tape

    def finish(self, *, with_workers: bool = False) -> None:
        """When this process is done with it. Returns once `path` holds what was recorded."""
        if self.path != self.tape:
            from tapeline.record import stream

            if with_workers:
                folder.wait_for_workers(self.tape)
            stream.finish(self.path, self.tape)


@contextlib.contextmanager
def claim(
    path: str, config: Config, existing: folder.Existing, remedy: str
) -> Iterator[Destination]:
    """As `folder.claim`. Unless the block raises, `finish` must be called later."""
    if path.lower().endswith(ONLY_EXPORTED) and not os.path.isdir(path):
        raise ArgumentError(
            f"Only `tapeline export` writes a file such as {path}. "
            "Record to NAME.tape, or to NAME.json for a timeline that grows as the program runs."
        )
    if not is_stream_path(path):
        with folder.claim(path, existing, remedy) as tape:
            yield Destination(tape, tape, config)
        return
    from tapeline.record import stream  # other recordings do without its imports

    _check_can_stream(path, config)
    with stream.claim(path, config, existing, remedy) as tape:
        # The file holds no allocations, and its writer keeps it within `max_size`.
        for_tape = dataclasses.replace(config, memory=False, max_size=None)
        yield Destination(os.path.abspath(path), tape, for_tape)


def _check_can_stream(path: str, config: Config) -> None:
    for is_asked, why in (
        (config.ring is not None, "drop its oldest events, as the option ring does"),
        (config.lines, "hold the counts of the option lines"),
        (not engine_of(config).uses_shim, "follow the Kineto engine, which reports at the end"),
    ):
        if is_asked:
            raise ArgumentError(f"{path} cannot {why}. Record to a tape, such as run.tape.")
