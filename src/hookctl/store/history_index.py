"""SQLite's indexes of events by account and of deliveries by endpoint. PostgreSQL has native indexes instead.

Triggers stage their entries, which `merge_entries` moves in large batches. Queries read the views `account_events` and
`endpoint_deliveries`, which are `events` and `deliveries` themselves on PostgreSQL. Each view is a UNION ALL, and
SQLite reads it in index order only if the query is not an aggregate and selects every column of its ORDER BY.

The views skip the entries of deleted rows. Pruning therefore deletes rows in time order and their entries afterwards,
in index order. Deleting both together would write a page for each account and endpoint in every batch. A prune
finds entries through their account or endpoint, so an endpoint's row must be deleted after its entries.
"""

from collections.abc import Collection, Iterator, Sequence
from random import Random
from typing import NamedTuple

from hookctl.core import ids
from hookctl.store.db.connection import Connection, Row
from hookctl.store.db.database import Database

_MAX_STAGED_ENTRIES = 4096
_ROWS_PER_SIZE_CHECK = 256  # on average

_random = Random()  # the application may have seeded the global generator


class HistoryIndex(NamedTuple):
    """The tables of one index. An entry is a value of `key_column` and the id of a row of `row_table`."""

    row_table: str
    id_type: str
    key_column: str
    main_table: str
    staging_table: str
    parent_table: str  # has a row for each value of `key_column`
    parent_column: str


EVENTS = HistoryIndex("events", "evt", "account", "account_event_ids", "staged_event_ids", "accounts", "name")
DELIVERIES = HistoryIndex(
    "deliveries", "msg", "endpoint_id", "endpoint_delivery_ids", "staged_delivery_ids", "endpoints", "id"
)


def merge_entries(connection: Connection, index: HistoryIndex, inserted_count: int) -> None:
    """Merge the staging table if it is full. Call it after inserting `inserted_count` rows.

    A trigger could do this, but any function in a trigger makes SQLite journal every page that an insert changes.
    """
    if not connection.is_postgres and _random.random() * _ROWS_PER_SIZE_CHECK < inserted_count:
        staging_table = index.staging_table
        full_source = f"FROM {staging_table} WHERE (SELECT count(*) FROM {staging_table}) >= {_MAX_STAGED_ENTRIES}"
        connection.execute(f"INSERT OR FAIL INTO {index.main_table} SELECT * {full_source}")
        connection.execute(f"DELETE {full_source}")


def delete_entries(connection: Connection, index: HistoryIndex, entries: Sequence[Row]) -> None:
    """Delete `entries`, whose rows have been deleted."""
    if connection.is_postgres:
        return
    for table in (index.staging_table, index.main_table):
        _delete_from_table(connection, index, table, entries)


def prune_entries(
    db: Database, index: HistoryIndex, *, before: float | None = None, keys: Collection[str] | None = None
) -> Iterator[None]:
    """Delete the entries of deleted rows, and yield after each batch.

    `before` limits the creation time of those rows, and `keys` their values of `key_column`.
    """
    if db.is_postgres:
        return
    key = t"p.{index.parent_column:raw}"
    end_id = "~" if before is None else ids.make_id_prefix(index.id_type, before) + "~"
    is_stale = t"i.id < {end_id} AND NOT EXISTS (SELECT 1 FROM {index.row_table:raw} r WHERE r.id = i.id)"
    if keys is not None:
        is_stale += t" AND {key} IN ({keys:list})"
    for table in (index.staging_table, index.main_table):  # in this order, because a merge may happen in between
        last_key = last_id = ""
        while True:
            with db.read() as connection:
                # The join reads each key's entries in id order, and none after `end_id`. With `i.id` in ORDER BY,
                # SQLite would sort all entries of an endpoint for each batch.
                entries = connection.fetch_all(
                    t"""SELECT {key}, i.id FROM {index.parent_table:raw} p CROSS JOIN {table:raw} i
                        WHERE {key} >= {last_key} AND i.{index.key_column:raw} = +{key}
                            AND i.id > iif({key} = {last_key}, {last_id}, '') AND {is_stale}
                        ORDER BY {key} LIMIT {db.config.prune_batch_rows}"""
                )
            if not entries:
                break
            with db.write() as connection:
                _delete_from_table(connection, index, table, entries)
            db.yield_write_lock()
            last_key, last_id = entries[-1]
            yield


def _delete_from_table(connection: Connection, index: HistoryIndex, table: str, entries: Sequence[Row]) -> None:
    delete = f"DELETE FROM {table} WHERE ({index.key_column}, id) IN (SELECT key, id FROM batch)"
    connection.fetch_batch({"key": "TEXT", "id": "TEXT"}, entries, delete)
