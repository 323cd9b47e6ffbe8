"""The lists that the public tables' columns refer to by index."""

import numpy as np

from tapeline.tables.database import Database, Table


def _threads(database: Database) -> str:
    rows = ((index, *thread) for index, thread in enumerate(database.events.threads))
    schema = "thread int, process int, tid bigint, name varchar, device varchar, stream bigint"
    return "from " + database.from_rows(schema, rows)


def _labels(database: Database) -> str:
    texts = ("kind", "name", "shapes", "dtypes", "args", "category")
    schema = f"label int, {', '.join(f'{name} varchar' for name in texts)}, flops bigint"
    rows = (
        (index, *(getattr(label, name) for name in texts), database.run.glossary.label_flops[index])
        for index, label in enumerate(database.events.labels)
    )
    return "from " + database.from_rows(schema, rows)


def _sites(database: Database) -> str:
    """One row for each stack."""
    events = database.events

    def place(index: int) -> tuple[str | None, int | None, str | None]:
        frame = events.frames[index]
        return (frame.file, frame.line, frame.function) if index else (None, None, None)

    schema = (
        "site int, file varchar, line int, function varchar, "
        "library_file varchar, library_line int, library_function varchar, "
        "model varchar, module varchar"
    )
    rows = (
        (
            index,
            *place(site.own),
            *place(site.library),
            *events.modules[site.module].name,
        )
        for index, site in enumerate(database.run.glossary.sites)
    )
    return "from " + database.from_rows(schema, rows)


def _stacks(database: Database) -> str:
    events = database.events
    texts = [f"{frame.function} ({frame.file}:{frame.line})" for frame in events.frames]
    is_used = np.zeros(len(texts), bool)
    is_used[events.spans.stack] = is_used[events.samples.stack] = True
    rows = (
        (stack, [texts[frame] for frame in reversed(database.run.glossary.frames_of(stack))])
        for stack in np.flatnonzero(is_used).tolist()
        if stack
    )
    return "from " + database.from_rows("stack int, frames varchar[]", rows)


TABLES = {
    "_threads": Table(_threads),
    "_labels": Table(_labels),
    "_sites": Table(_sites),
    "_stacks": Table(_stacks),
}
