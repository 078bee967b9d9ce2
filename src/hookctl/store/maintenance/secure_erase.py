"""Secure erasure of old row versions, which both databases leave in their files until those are rewritten."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from hookctl.core.errors import Conflict, StoreUnavailable
from hookctl.store.db import sqlite_store
from hookctl.store.db.connection import Connection
from hookctl.store.db.database import Database

_MIN_DRAIN_SECONDS = 0.03
_MAX_DRAIN_SECONDS = 2.0
_NOT_ERASED_MESSAGE = "the credentials are encrypted, but their old copies are still in the database's files"
_HINT = "end that, and encrypt again"
_LOCK_NOT_AVAILABLE = "55P03"
_SESSION_DESCRIPTION = t"'the session with pid ' || pid || coalesce(' (' || nullif(application_name, '') || ')', '')"


def erase_old_versions(db: Database, columns: Mapping[str, str]) -> None:
    """Erase old row versions, and raise `Conflict` unless that is verified.

    `columns` maps each table to its secret column, as `NAME TYPE type`.
    """
    if db.is_postgres:
        _erase_in_postgres(db, columns)
        return
    with db.read() as connection:
        assert isinstance(connection, sqlite_store.SQLiteStoreConnection)
        vacuum_store(connection)
        if blocker := wait_for_readers(db, connection.truncate_wal):
            raise Conflict(f"{_NOT_ERASED_MESSAGE}: {blocker}", _HINT, code="not_erased")


def vacuum_store(connection: sqlite_store.SQLiteStoreConnection) -> None:
    connection.execute("PRAGMA temp_store = FILE")  # or the copy that VACUUM makes would be held in memory
    connection.execute("VACUUM")


def wait_for_readers(db: Database, attempt: Callable[[float], bool]) -> str:
    """Call `attempt` with a growing drain timeout until it returns True. Return the blocker, or "" on success.

    Writers wait during each attempt, so the timeout starts short and has a limit.
    """
    drain_timeout = _MIN_DRAIN_SECONDS / 2

    def attempt_with_backoff() -> str:
        nonlocal drain_timeout
        drain_timeout = min(drain_timeout * 2, _MAX_DRAIN_SECONDS)
        if attempt(drain_timeout):
            return ""
        return f"another connection is still reading {db.location}, such as Litestream or an open transaction"

    return _retry_until_timeout(db, attempt_with_backoff)


def _retry_until_timeout(db: Database, attempt: Callable[[], str]) -> str:
    """Retry `attempt`, which returns a blocker's description or "", until the timeout. Return its last result."""
    deadline = time.monotonic() + db.config.erasure_timeout_seconds
    while (blocker := attempt()) and time.monotonic() <= deadline:
        time.sleep(0.05)
    return blocker


@contextmanager
def write_with_lock_timeout(db: Database, table: str, outcome: str) -> Iterator[Connection]:
    """Open a write transaction with a short lock timeout: on PostgreSQL, other sessions queue behind a lock wait."""
    try:
        with db.write() as connection:
            if connection.is_postgres:
                connection.execute(t"SET LOCAL lock_timeout = {int(db.config.erasure_timeout_seconds * 500):raw}")
            yield connection
    except StoreUnavailable as error:
        if getattr(error.__cause__, "sqlstate", None) != _LOCK_NOT_AVAILABLE:
            raise
        with db.read() as connection:
            oldest_session = connection.fetch_value(
                t"""SELECT {_SESSION_DESCRIPTION} FROM pg_locks JOIN pg_stat_activity USING (pid)
                    WHERE relation = to_regclass({"hookctl." + table}) AND datname = current_database()
                    ORDER BY xact_start"""
            )
        raise Conflict(
            f"{outcome}: {oldest_session or 'another session'} has a transaction open", _HINT, code="not_erased"
        ) from None


def _erase_in_postgres(db: Database, columns: Mapping[str, str]) -> None:
    has_samples = False
    for table, column in columns.items():
        with write_with_lock_timeout(db, table, _NOT_ERASED_MESSAGE) as connection:
            # The planner's statistics hold samples. ANALYZE alone would keep those of a table that is now empty.
            if connection.fetch_one(t"SELECT 1 FROM pg_stats WHERE schemaname = 'hookctl' AND tablename = {table}"):
                connection.execute(t"ALTER TABLE hookctl.{table:raw} ALTER {column:raw}; ANALYZE hookctl.{table:raw}")
                has_samples = True
    with db.write() as connection:
        xid = connection.fetch_value("SELECT (txid_current() % 4294967296)::text")
    for table in columns:
        _rewrite_table(db, table, xid)
    _rewrite_statistics(db, xid, has_samples=has_samples)


def _rewrite_table(db: Database, table: str, xid: str) -> None:
    def try_rewrite() -> str:
        if blocker := _describe_older_transactions(db, xid):
            return blocker
        # CLUSTER rewrites the table like VACUUM FULL, but can run in a transaction with a lock timeout.
        with write_with_lock_timeout(db, table, _NOT_ERASED_MESSAGE) as connection:
            connection.execute(t"""CLUSTER hookctl.{table:raw} USING {table:raw}_pkey;
                    ALTER TABLE hookctl.{table:raw} SET WITHOUT CLUSTER""")
            return (
                ""
                if _is_rewritten_after(connection, f"hookctl.{table}", xid)
                else "the server is keeping old rows for a standby"
            )

    _retry_or_raise(db, try_rewrite)


def _rewrite_statistics(db: Database, xid: str, *, has_samples: bool) -> None:
    def try_rewrite() -> str:
        with db.read() as connection:
            filenode_query = "SELECT pg_relation_filenode('pg_statistic')"
            old_filenode = connection.fetch_value(filenode_query)
            connection.execute("VACUUM (FULL, FREEZE, SKIP_LOCKED) pg_statistic")
            is_rewritten = connection.fetch_value(filenode_query) != old_filenode and _is_rewritten_after(
                connection, "pg_statistic", xid
            )
        return "" if is_rewritten else _describe_older_transactions(db, xid) or "another session is using pg_statistic"

    with db.read() as connection:
        is_owner = connection.fetch_value(
            "SELECT pg_has_role(datdba, 'USAGE') FROM pg_database WHERE datname = current_database()"
        )
    if is_owner:
        _retry_or_raise(db, try_rewrite)
    elif has_samples:
        hint = "encrypt again as the database's owner, or have them run: VACUUM FULL pg_statistic"
        raise Conflict(
            f"{_NOT_ERASED_MESSAGE}: this role may not rewrite pg_statistic, which holds samples of them", hint
        )


def _describe_older_transactions(db: Database, xid: str) -> str:
    with db.read() as connection:
        # A transaction that has written retains old rows in every database of the server; a reader, only in its own.
        holders = connection.fetch_column(
            t"""WITH ours (age) AS (SELECT age({xid}::text::xid))
                SELECT {_SESSION_DESCRIPTION} FROM pg_stat_activity, ours WHERE pid != pg_backend_pid() AND (
                    age(backend_xid) >= ours.age
                    OR age(backend_xmin) >= ours.age AND coalesce(datname = current_database(), true))
                UNION SELECT 'the replication slot ' || slot_name FROM pg_replication_slots, ours
                    WHERE age(xmin) >= ours.age
                UNION SELECT 'the prepared transaction ' || gid FROM pg_prepared_xacts, ours
                    WHERE age(transaction) >= ours.age"""
        )
    return f"they are kept for {', '.join(holders)}, which has an older snapshot" if holders else ""


def _is_rewritten_after(connection: Connection, table: str, xid: str) -> bool:
    """Return whether the last rewrite of `table` dropped the row versions older than `xid`.

    A rewrite keeps the rows visible to the oldest snapshot, and records that snapshot in `relfrozenxid`.
    """
    query = t"SELECT age(relfrozenxid) < age({xid}::text::xid) FROM pg_class WHERE oid = to_regclass({table})"
    return bool(connection.fetch_value(query))


def _retry_or_raise(db: Database, attempt: Callable[[], str]) -> None:
    if blocker := _retry_until_timeout(db, attempt):
        raise Conflict(f"{_NOT_ERASED_MESSAGE}: {blocker}", _HINT, code="not_erased")
