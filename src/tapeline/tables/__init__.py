"""The tables that users query. `catalog.py` says what they mean, and `public.py` builds them."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tapeline.model.selected import Selected
    from tapeline.tables.database import Database


def database_of(selected: "Selected") -> "Database":
    # Not above: every command reads the catalog for its help, and must not wait for DuckDB.
    from tapeline.tables.database import Database
    from tapeline.tables.public import TABLES

    return Database(selected, TABLES)
