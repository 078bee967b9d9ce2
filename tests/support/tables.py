"""A store's schema and rows, read without hookctl."""

import re
import sqlite3
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

from support.faults import fetch_rows, is_postgres

_POSTGRES_SCHEMA = """
    SELECT concat_ws(' ', table_name, ordinal_position, column_name, data_type, is_nullable, column_default,
        collation_name) FROM information_schema.columns WHERE table_schema = 'hookctl'
    UNION ALL SELECT indexdef FROM pg_indexes WHERE schemaname = 'hookctl'
    UNION ALL SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE connamespace = 'hookctl'::regnamespace
    UNION ALL SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = 'hookctl'::regnamespace
    UNION ALL SELECT concat_ws(' ', relname, reloptions) FROM pg_class WHERE relnamespace = 'hookctl'::regnamespace
    UNION ALL SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE NOT tgisinternal"""
_SQLITE_SCHEMA = """
    SELECT sql FROM sqlite_master WHERE sql IS NOT NULL
    UNION ALL SELECT 'format ' || user_version FROM pragma_user_version"""


def read_schema(db):
    """Return the definition of each object, without SQL comments."""
    definitions = fetch_rows(db, _POSTGRES_SCHEMA if is_postgres(db) else _SQLITE_SCHEMA)
    return sorted(re.sub("--.*", "", definition) for (definition,) in definitions)


def read_tables(db):
    """Return each table's rows, as sorted strings."""
    with _connect(db) as connection:
        names = "SELECT name FROM sqlite_master WHERE type = 'table'"
        if is_postgres(db):
            names = "SELECT tablename FROM pg_tables WHERE schemaname = 'hookctl'"
        return {
            name: sorted(map(repr, connection.execute(f"SELECT * FROM {name}")))
            for (name,) in connection.execute(names).fetchall()
        }


@contextmanager
def copy_store(db, directory):
    """Yield the location of an exact copy of `db`, which must have no open connections."""
    if not is_postgres(db):
        with _connect(db) as source, _connect(str(directory / "copy.db")) as target:
            source.backup(target)
        yield str(directory / "copy.db")
        return
    url = urlsplit(db)
    name = url.path.removeprefix("/")
    with _connect(db) as connection:
        connection.execute(f"CREATE DATABASE {name}_copy TEMPLATE {name}")
    try:
        yield url._replace(path=f"/{name}_copy").geturl()
    finally:
        with _connect(db) as connection:
            connection.execute(f"DROP DATABASE {name}_copy WITH (FORCE)")


def _connect(db):
    if is_postgres(db):
        import psycopg

        return psycopg.connect(db, options="-c search_path=hookctl", autocommit=True)
    return closing(sqlite3.connect(db, timeout=60))
