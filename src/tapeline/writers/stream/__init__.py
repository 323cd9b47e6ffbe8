"""The process that follows a job's tape, and writes it as Chrome JSON while the job runs."""

import os
import signal
import sys

from tapeline.schema.layout import Limit
from tapeline.scratch import Scratch
from tapeline.writers.stream.bound import Bound
from tapeline.writers.stream.file import GrowingFile
from tapeline.writers.stream.job import JobStream


def main(path: str, owner: str, limit: str, size: str) -> None:
    """Whoever starts it reads its output to the end, and then finds the tape by the file."""
    folder = os.path.dirname(path)
    with Scratch(".tape", within=folder) as tape:
        stream = JobStream(GrowingFile(path), tape.path, Bound(folder, Limit[limit], int(size)))
        stream.begin(owner)
        # A scheduler sends this to all of a job's processes, and the others may have more to say.
        signal.signal(signal.SIGTERM, lambda *_: stream.end_soon())
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for output in (sys.stdout, sys.stderr):
            os.dup2(nowhere, output.fileno())
        stream.follow()
