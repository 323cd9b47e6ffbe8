"""What a recording to Chrome JSON shares with the process that writes the file, and with readers.

The job records into a temporary tape beside the file, and that process follows the tape.
"""

import os
import re

STREAM_SUFFIX = ".json"
ONLY_EXPORTED = (".json.gz", ".pftrace", ".folded", ".parquet")
EXPORT_SUFFIXES = (STREAM_SUFFIX, *ONLY_EXPORTED)
# Beside the tape, a file for each process that has asked for the recording. It changes its suffix
# when that process is done, and goes when all that was recorded by then is in the JSON.
OWNER_SUFFIX, DONE_SUFFIX = ".owner", ".done"
START_EVENT, END_EVENT = "TRACE_START", "TRACE_END"
OWN_CATEGORY = "tapeline"
CUT_KEY = "tapelineEndedEarly"  # after the events: why the file ends before the program does

# Until it is finished the file is a bare array, the one form that Perfetto takes with no end. So
# the arguments of its first event repeat what the header will say.
HEADER_IN_START = re.compile(
    rb'"name":"%b",[^{}]*"args":(\{"tapeline":\{[^{}]*\}[^{}]*\})' % START_EVENT.encode()
)
HEAD_BYTES = 512
_TAPE = re.compile(rb'"stream":"(\.tapeline-\w+\.tape)"')


def is_stream_path(path: str) -> bool:
    return path.lower().endswith(STREAM_SUFFIX)


def tape_named_in(path: "str | os.PathLike[str]") -> str | None:
    """Where the tape behind a streamed file is, or was."""
    try:
        if not os.path.isfile(path):  # a pipe would keep us waiting
            return None
        with open(path, "rb") as file:
            header = HEADER_IN_START.search(file.read(HEAD_BYTES))
    except OSError:
        return None
    found = header and _TAPE.search(header[1])
    name = found and found[1].decode()
    return os.path.join(os.path.dirname(os.path.realpath(path)), name, name) if name else None
