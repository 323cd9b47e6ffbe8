"""The lists that the public tables' columns refer to by index."""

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


def stacks_in(database: Database, table: str) -> str:
    """The name of a table with the frames of each stack that this one has."""
    texts = [f"{frame.function} ({frame.file}:{frame.line})" for frame in database.events.frames]
    used = database.sql(f"select distinct stack from {table} where stack != 0").fetchall()
    frames_of = database.run.glossary.frames_of
    rows = ((stack, [texts[frame] for frame in reversed(frames_of(stack))]) for (stack,) in used)
    return database.from_rows("stack int, frames varchar[]", rows)


TABLES = {
    "_threads": Table(_threads),
    "_labels": Table(_labels),
    "_sites": Table(_sites),
}
