"""Migration of a whole SQLite store to PostgreSQL."""

from collections.abc import Callable, Iterator

from hookctl.core.errors import Conflict, StoreError
from hookctl.store.db import schema, sqlite
from hookctl.store.db.connection import Connection, Row
from hookctl.store.db.database import Database
from hookctl.store.maintenance import local_copies

_EXCLUDED_TABLES = ("meta", "workers")
_MAX_CHUNK_BYTES = 16 * 1024 * 1024


def transfer_store(source: Database, target: Database, progress: Callable[[int, int], None]) -> dict[str, int]:
    """Copy `source` to `target`, and return each table's row count.

    `source` is write-locked throughout, and is marked as moved only after `target` has committed.
    """
    tables = [table for table in schema.list_tables() if table not in _EXCLUDED_TABLES]
    qualified_tables = ", ".join(f"hookctl.{table}" for table in tables)
    with source.write() as source_connection, target.write() as target_connection:
        assert isinstance(source_connection, sqlite.SQLiteConnection)
        target_connection.execute(t"LOCK TABLE {qualified_tables:raw} IN EXCLUSIVE MODE")
        for table in tables:
            if target_connection.fetch_one(t"SELECT 1 FROM {table:raw} LIMIT 1"):
                raise Conflict(f"the store at {target.location} is not empty: it has {table}", "nothing was moved")
        target_connection.execute("SET LOCAL idle_in_transaction_session_timeout = 0; SET LOCAL enable_seqscan = on")
        counts = _count_rows(source_connection, tables)
        copied_row_count = 0
        for table in tables:
            columns = ", ".join(source_connection.fetch_column(t"SELECT name FROM pragma_table_info({table})"))
            for chunk in _iterate_chunks(
                source_connection, f"SELECT {columns} FROM {table}", source.config.transfer_chunk_rows
            ):
                target_connection.insert_rows(table, columns, chunk)
                copied_row_count += len(chunk)
                progress(copied_row_count, sum(counts.values()))
        target_connection.execute("DELETE FROM meta WHERE name NOT IN ('format', 'timeline')")
        # These two rows fence a SQLite file against formats 1 and 2.
        meta_rows = source_connection.fetch_all(
            "SELECT name, value FROM meta WHERE name NOT IN ('moved_to', 'successor')"
        )
        target_connection.insert_rows("meta", "name, value", meta_rows)
        target_connection.set_meta(local_copies.PREDECESSOR, source.address)
        target_connection.execute("UPDATE endpoints SET owner = NULL WHERE owner IS NOT NULL")
        if (target_counts := _count_rows(target_connection, tables)) != counts:
            raise StoreError(f"the copy has {target_counts} rows, and the source {counts}", "nothing was moved")
        target_connection.execute(t"ANALYZE {qualified_tables:raw}")
        source_connection.set_meta("migrated_to", target.location)
        target_connection.notify_workers()
    return counts


def _count_rows(connection: Connection, tables: list[str]) -> dict[str, int]:
    return {table: connection.fetch_value(t"SELECT count(*) FROM {table:raw}") for table in tables}


def _iterate_chunks(connection: sqlite.SQLiteConnection, query: str, max_rows: int) -> Iterator[list[Row]]:
    chunk: list[Row] = []
    chunk_bytes = 0
    for row in connection.raw.execute(query):
        chunk.append(row)
        chunk_bytes += sum(len(value) for value in row if isinstance(value, bytes))
        if len(chunk) >= max_rows or chunk_bytes >= _MAX_CHUNK_BYTES:
            yield chunk
            chunk = []
            chunk_bytes = 0
    yield chunk
