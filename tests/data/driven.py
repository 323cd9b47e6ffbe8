import itertools
import json
import os
import sys

import tapeline

numbers = itertools.count()


def items(count, padding=0):
    """Return the last one's number."""
    for number in itertools.islice(numbers, count):
        with tapeline.span(f"item {number}" + " " * padding):
            pass
    return number


def worker(name, count):
    if not (pid := os.fork()):
        with tapeline.span(name):
            items(count)
        sys.exit()
    return os.waitpid(pid, 0)[1]


names = {"os": os, "tapeline": tapeline, "items": items, "worker": worker}
for line in sys.stdin:
    if line.startswith("!"):
        exec(line[1:], names)
        line = "None"
    print(json.dumps(eval(line, names)), flush=True)
