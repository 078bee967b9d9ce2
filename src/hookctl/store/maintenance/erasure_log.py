"""The `erasures` and `tombstones` tables, which record what `restore` must delete again from an older backup."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

from hookctl.store.db.connection import Connection

_COLUMNS = {"account": "TEXT", "resource_digest": "TEXT", "last_sequence": "INTEGER", "erased_at": "REAL"}


class Erasure(NamedTuple):
    account: str
    resource_digest: str  # empty for the whole account
    last_sequence: int
    erased_at: float


def hash_resource(account: str, resource: str | None) -> str:
    return "" if resource is None else hashlib.sha256(f"resource\n{account}\n{resource}".encode()).hexdigest()[:32]


def record_erasures(connection: Connection, erasures: Iterable[Erasure]) -> None:
    """Insert `erasures` as unfinished. Each replaces an earlier erasure of the same account and resource."""
    connection.fetch_batch(
        _COLUMNS,
        list(erasures),
        t"""INSERT INTO erasures ({", ".join(_COLUMNS):raw}, finished) SELECT *, 0 FROM batch WHERE true
            ON CONFLICT (account, resource_digest) DO UPDATE
            SET last_sequence = excluded.last_sequence, erased_at = excluded.erased_at, finished = 0""",
    )


def list_unfinished(connection: Connection) -> list[Erasure]:
    return connection.fetch_rows(Erasure, t"SELECT {', '.join(_COLUMNS):raw} FROM erasures WHERE finished = 0")


def mark_finished(connection: Connection, erasures: Iterable[Erasure]) -> None:
    matches = " AND ".join(f"erasures.{column} = batch.{column}" for column in _COLUMNS)
    connection.fetch_batch(_COLUMNS, list(erasures), t"UPDATE erasures SET finished = 1 FROM batch WHERE {matches:raw}")


def add_tombstones(connection: Connection, row_ids: Iterable[str]) -> None:
    insert = "INSERT INTO tombstones (id) SELECT id FROM batch WHERE true ON CONFLICT DO NOTHING"
    connection.fetch_batch({"id": "TEXT"}, [(row_id,) for row_id in row_ids], insert)
