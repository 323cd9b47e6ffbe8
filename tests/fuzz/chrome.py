"""Mutations of Chrome JSON: of values, of events, and of the bytes."""

import copy
import gzip
import json

from fuzz.tapes import NUMBERS, TEXTS
from tapeline.events.kinds import SPAN_KINDS
from tapeline.readers.chrome.vocabulary import TORCH_KINDS

VALUES = [
    *(None, True, 0.0005, -0.5, 1e15, 4e15, 1e308, float("nan"), 2**64, 10**30, *NUMBERS),
    *(
        [],
        {},
        [[]],
        [[2, 3], [3]],
        [[[1], [2]], []],
        [[2**70], [-1, 2]],
        {"local": 1},
        ["x", 1, [0, 1]],
    ),
    *(text.decode(errors="surrogateescape") for text in TEXTS),
]
WORDS = {
    "ph": [*"XXXBEbeSFstfiInRCM"],
    "cat": [
        *TORCH_KINDS,
        *SPAN_KINDS,
        "ac2g",
        "fwdbwd",
        "launch",
        "backward",
        "batch",
        "fee",
        "Op",
    ],
    "name": [
        *("ProfilerStep#1", "Optimizer.step#SGD", "enumerate(DataLoader)#", "[memory]", "nccl"),
        *("nn.Module: A_0", "nn.Module: " + "a." * 2000, "a.py(0): f", "a.py(999999999): f"),
        *("aten::item", "cudaStreamSynchronize", "Memcpy HtoD (Pageable -> Device)", "aten::mm"),
        *("process_name", "thread_name", "DataLoader fetch", "DataLoader receive", "recompile"),
    ],
}
KEYS = ["ph", "cat", "name", "pid", "tid", "ts", "dur", "id", "id2", "scope", "bind_id", "flow_out"]
ARGS = ["correlation", "Sequence number", "Input Dims", "Call stack", "Bytes", "Addr", "Device Id"]
ARGS += ["kind", "file", "line", "model", "module", "device", "stream", "args", "node", "shapes"]


def mutated(data, chance):
    document = json.loads(data)
    events = document if isinstance(document, list) else document["traceEvents"]
    for _ in range(chance.choice([1, 3, 10, 30])):
        (mutate,) = chance.choices([_field, _fields, _nested, _order], [4, 2, 4, 1])
        mutate(events, chance)
    if isinstance(document, dict) and chance.random() < 0.3:
        key = chance.choice([*document, "baseTimeNanoseconds", "distributedInfo", "file_info"])
        if key != "traceEvents":
            _change(document, key, chance)
    return _damaged(json.dumps(document, indent=chance.choice([None, 0])).encode(), chance)


def _change(holder, key, chance):
    """Goes down into the value, and changes something there."""
    old = holder.get(key) if isinstance(holder, dict) else holder[key]
    if old and isinstance(old, dict | list) and chance.random() < 0.8:
        _change(old, chance.choice(list(old) if isinstance(old, dict) else range(len(old))), chance)
    elif key in WORDS and chance.random() < 0.8:
        holder[key] = chance.choice(WORDS[key])
    elif type(old) in (int, float) and chance.random() < 0.5:
        holder[key] = old + chance.choice([-1, 1]) * 10 ** chance.randrange(16)
    else:
        holder[key] = copy.deepcopy(chance.choice(VALUES))


def _field(events, chance):
    event, key = chance.choice(events), chance.choice(KEYS)
    _change(event, key, chance)
    if chance.random() < 0.2:
        event[key] = copy.deepcopy(chance.choice(events).get(key))


def _fields(events, chance):
    """The same change to all events of one sort, as a writer's habit would be."""
    event, key, sort = chance.choice(events), chance.choice(KEYS), chance.choice(["cat", "name"])
    alike = [other for other in events if other.get(sort) == event.get(sort)]
    _change(event, key, chance)
    for other in alike:
        other[key] = copy.deepcopy(event.get(key))


def _nested(events, chance):
    if isinstance(args := chance.choice(events).setdefault("args", {}), dict):
        _change(args, chance.choice(chance.choice([list(args) or ARGS, ARGS])), chance)


def _order(events, chance):
    first = chance.randrange(len(events))
    part = slice(first, first + chance.choice([1, 5, 100]))
    if chance.random() < 0.5:
        events += copy.deepcopy(events[part])
    elif len(events[part]) < len(events):
        del events[part]


def _damaged(data, chance):
    if chance.random() < 0.1:
        data = gzip.compress(data, 1, mtime=0)
    data = bytearray(data)
    for _ in range(chance.choice([0, 0, 0, 1, 5])):
        at = chance.randrange(len(data))
        data[at : at + chance.choice([0, 1, 9])] = chance.choice(b'{ } [ ] " \\ , \0 \xff'.split())
    return bytes(data[: chance.randrange(len(data))] if chance.random() < 0.05 else data)
