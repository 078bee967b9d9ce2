"""Create SQLite stores from a dump of the first one, because the migrations take longer than most tests.

Subprocesses, PostgreSQL and the tests in migration/ run the migrations for every store.
"""

from hookctl.store.db import schema

_apply_real_migration = schema.apply_migration
_statements = []


def apply_migration(connection, store_format, run_script, on_status_message):
    """Replace `schema.apply_migration`. The lock, the transaction and the file's set-up remain the product's."""
    is_new_sqlite_store = connection.is_new_store and not connection.is_postgres
    if not (is_new_sqlite_store and _statements):
        _apply_real_migration(connection, store_format, run_script, on_status_message)
        if is_new_sqlite_store and store_format == schema.FORMAT:
            _statements[:] = _dump_store(connection.raw)
    elif store_format == schema.FORMAT:
        for statement, parameters in _statements:
            connection.raw.execute(statement, parameters)


def _dump_store(sqlite):
    """Return the statements and parameters that recreate the store, without the log that sqlite-utils writes itself.

    Unlike `iterdump`, this keeps the order of the indexes, on which query plans depend.
    """
    query = "SELECT type, name, sql FROM sqlite_master WHERE sql IS NOT NULL AND tbl_name != ? ORDER BY rowid"
    statements = []
    for object_type, name, sql in sqlite.execute(query, ["_sqlite_migrations"]).fetchall():
        statements.append((sql, ()))
        if object_type == "table":
            rows = sqlite.execute(f"SELECT * FROM {name}")
            statements += [(f"INSERT INTO {name} VALUES ({', '.join('?' * len(row))})", row) for row in rows]
    return statements
