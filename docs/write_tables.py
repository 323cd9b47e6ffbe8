"""Writes the sections of tables.md from the catalog, and keeps the text above them."""

from collections.abc import Iterator
from pathlib import Path

from tapeline.tables.catalog import CATALOG

PAGE = Path(__file__).with_name("tables.md")
MARK = "<!-- write_tables.py writes the rest from src/tapeline/tables/catalog.py. -->"


def sections() -> Iterator[str]:
    for table, entry in CATALOG.items():
        yield f"\n### `{table}`\n"
        yield f"{entry.rows}. {entry.note}".rstrip()
        yield "\n| column | type | meaning |\n|---|---|---|"
        yield from (f"| `{one.name}` | {one.type} | {one.meaning} |" for one in entry.fields)


def page() -> str:
    introduction = PAGE.read_text("utf-8").partition(MARK)[0]
    return "\n".join([introduction + MARK, *sections(), ""])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
