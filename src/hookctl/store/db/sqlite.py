"""The SQLite adapter."""

import math
import re
import sqlite3
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import msgspec

from hookctl.core.errors import HookctlError, LockTimeoutError, StoreError, StoreUnavailable
from hookctl.store.db.concurrency import is_sleep_patched
from hookctl.store.db.connection import (
    DEFAULT_LOCK_TIMEOUT_SECONDS,
    DEFERRED_ROW_COUNT,
    Connection,
    DeferredRows,
    Row,
)
from hookctl.store.db.query import Query, build_placeholders, flatten_query

# SQLite's busy handler backs off to 100 ms, which starves a writer beside a busy one, and it ignores SIGINT.
_BUSY_TIMEOUT_SECONDS = 0.008
_POLL_INTERVAL_SECONDS = 0.009  # A shorter interval would cost an idle worker over 2% of a core.
_MAX_ROWS_PER_STATEMENT = 256
_MAX_UNPADDED_ROWS = 2
_NULL = math.nan  # SQLite binds NaN as NULL. Binding None is ten times slower, because sqlite3 looks for an adapter.
_MIN_VERSION = (3, 35)  # For RETURNING.


class SQLiteConnection(Connection):
    """Runs deferred statements at once, but withholds their results until a flush, so that both adapters agree."""

    def __init__(self, uri: str, location: str, lock_timeout: float = DEFAULT_LOCK_TIMEOUT_SECONDS) -> None:
        """Connect to `uri` without changing the file. Use `sqlite_store.open_store` for a store."""
        if sqlite3.sqlite_version_info < _MIN_VERSION:
            cause = f"this Python has SQLite {sqlite3.sqlite_version}, and hookctl needs 3.35 or later"
            raise StoreError(cause, "use a Python with a newer SQLite")
        self.location = location
        self.raw = sqlite3.connect(
            uri,
            timeout=_BUSY_TIMEOUT_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=256,
            uri=True,
        )
        self._lock_timeout = lock_timeout
        self._data_version = 0
        self._deferred_results: list[tuple[DeferredRows, list[Any]]] = []

    def fetch_all(self, query: Query) -> list[Row]:
        return self._return_rows(self._execute_statement(*flatten_query(query)).fetchall())

    def fetch_all_packed(self, column_count: int, query: Query) -> Sequence[Sequence[Any]]:
        text, parameters = flatten_query(query)
        # Aggregate into one row: sqlite3 releases the GIL for every row, and must reacquire it from the sender thread.
        columns = ", ".join(f"c{index}" for index in range(column_count))
        text = f"WITH found ({columns}) AS ({text}) SELECT json_group_array(json_array({columns})) FROM found"
        [(rows_json,)] = self._execute_statement(text, parameters)
        return self._return_rows(msgspec.json.decode(rows_json, type=list[Any]))

    def fetch_blobs(self, query: Query) -> dict[str, bytes]:
        text, parameters = flatten_query(query)
        text = f"""WITH found (key, text) AS ({text})
                   SELECT json_group_object(key, length(text)), CAST(group_concat(text, '') AS BLOB) FROM found"""
        [(sizes_json, blobs)] = self._return_rows(self._execute_statement(text, parameters).fetchall())
        end = 0
        return {key: blobs[end : (end := end + size)] for key, size in msgspec.json.decode(sizes_json).items()}

    def execute(self, query: Query) -> int:
        return self._return_row_count(self._execute_statement(*flatten_query(query)).rowcount)

    def insert_rows(self, table: str, columns: str, rows: Sequence[Row]) -> None:
        for start in range(0, len(rows), _MAX_ROWS_PER_STATEMENT):
            source, values = _bind_rows(rows[start : start + _MAX_ROWS_PER_STATEMENT])
            self.raw.execute(_build_insert(table, columns, source), values)
        if rows and not self._defer_depth:
            self.flush_deferred()

    def fetch_batch(self, columns: Mapping[str, str], rows: Sequence[Row], query: Query) -> list[Row]:
        return self._return_rows(self._run_batch(columns, rows, query)) if rows else []

    def execute_batch(self, columns: Mapping[str, str], rows: Sequence[Row], query: Query) -> int:
        if not rows:
            return 0
        previous_total = self.raw.total_changes
        self._run_batch(columns, rows, query)
        return self._return_row_count(self.raw.total_changes - previous_total)

    def flush_deferred(self) -> None:
        while self._deferred_results:
            result, rows = self._deferred_results.pop()
            result.set_rows(rows)

    def discard_deferred(self) -> None:
        self._deferred_results.clear()
        self._defer_depth = 0  # An asynchronous exception may have skipped the end of a `defer_statements` block.

    def begin_transaction(self, *, write: bool) -> None:
        # IMMEDIATE waits for another writer. A DEFERRED transaction would fail at its first write instead.
        self._execute_statement("BEGIN IMMEDIATE" if write else "BEGIN", ())

    def commit(self) -> None:
        self.raw.execute("COMMIT")
        if self._deferred_results:
            self.flush_deferred()

    def rollback(self) -> None:
        self.discard_deferred()
        self.raw.rollback()

    def notify_workers(self) -> None:
        """Do nothing: every commit changes `data_version`, which workers poll."""

    def poll_changes(self, timeout_seconds: float = 0) -> bool:
        deadline = time.monotonic() + timeout_seconds
        while (version := self.fetch_value("PRAGMA data_version")) == self._data_version:
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_INTERVAL_SECONDS)
        self._data_version = version
        return True

    def translate_error(self, error: Exception) -> HookctlError | None:
        return translate_error(error, self.location)

    def is_usable(self) -> bool:
        return not (self.raw.in_transaction or self._defer_depth or self._deferred_results)

    def close(self) -> None:
        self.raw.close()

    def _return_rows(self, rows: list[Any]) -> list[Row]:
        if self._defer_depth:
            self._deferred_results.append((result := DeferredRows(), rows))
            return result
        if self._deferred_results:
            self.flush_deferred()
        return rows

    def _return_row_count(self, row_count: int) -> int:
        if self._defer_depth:
            return DEFERRED_ROW_COUNT
        if self._deferred_results:
            self.flush_deferred()
        return row_count

    def _run_batch(self, columns: Mapping[str, str], rows: Sequence[Row], query: Query) -> list[Row]:
        result_rows: list[Row] = []
        text, parameters = flatten_query(query)
        for start in range(0, len(rows), _MAX_ROWS_PER_STATEMENT):
            source, values = _bind_rows(rows[start : start + _MAX_ROWS_PER_STATEMENT])
            result_rows += self.raw.execute(_build_batch(tuple(columns), source, text), [*values, *parameters])
        return result_rows

    def _execute_statement(self, text: str, parameters: Sequence[object]) -> sqlite3.Cursor:
        """Run one statement, and retry it on SQLITE_BUSY until the lock timeout expires."""
        if "??" in text:
            parameters = [
                msgspec.json.encode(value).decode() if isinstance(value, list) else value for value in parameters
            ]
        deadline = None
        while True:
            try:
                return self.raw.execute(_translate_query(text), parameters)
            except sqlite3.OperationalError as error:
                deadline = deadline or time.monotonic() + self._lock_timeout
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                if is_sleep_patched():  # The busy handler would block every greenlet, including the lock's holder.
                    self.raw.execute("PRAGMA busy_timeout = 0")
                    time.sleep(_BUSY_TIMEOUT_SECONDS)
                else:
                    time.sleep(0.001)  # Changing the journal mode does not call the busy handler.


def translate_error(error: Exception, location: str) -> HookctlError | None:
    match getattr(error, "sqlite_errorcode", 0) & 0xFF:
        case sqlite3.SQLITE_BUSY | sqlite3.SQLITE_PROTOCOL:
            return LockTimeoutError(f"{location} is locked by another process", "end that process, and try again")
        case sqlite3.SQLITE_FULL:
            return StoreUnavailable(f"the disk is full, so nothing was written to {location}", "free some disk space")
        case sqlite3.SQLITE_IOERR:
            return StoreUnavailable(f"cannot write or read {location}: {error}", "check whether the disk is full")
        case sqlite3.SQLITE_CANTOPEN:
            return StoreUnavailable(f"cannot open {location}", "check that it is a file in a writable directory")
        case sqlite3.SQLITE_READONLY | sqlite3.SQLITE_PERM:
            return StoreError(f"{location} or its directory is read-only", "check the permissions of both")
        case sqlite3.SQLITE_NOTADB:
            return make_foreign_file_error(location)
        case sqlite3.SQLITE_CORRUPT:
            return StoreError(f"{location} is damaged", "restore a backup", code="store_damaged")
    return None


def make_foreign_file_error(location: str) -> StoreError:
    return StoreError(f"{location} is not a hookctl store, and was left untouched", code="store_unusable")


@lru_cache(maxsize=512)
def _translate_query(text: str) -> str:
    return re.sub(r"FOR UPDATE( SKIP LOCKED)?|{{|}}", "", text).replace("??", "SELECT value FROM json_each(?)")


@lru_cache(maxsize=128)  # A cached statement also keeps its hash, by which sqlite3 finds the compiled form.
def _build_insert(table: str, columns: str, source: str) -> str:
    # OR FAIL avoids a statement journal, which is unnecessary because any error rolls back the whole transaction.
    return f"INSERT OR FAIL INTO {table} ({columns}) {source}"


@lru_cache(maxsize=128)
def _build_batch(columns: tuple[str, ...], source: str, text: str) -> str:
    if (text := text.lstrip()).startswith("UPDATE "):
        text = text.replace("UPDATE", "UPDATE OR FAIL", 1)  # See `_build_insert`.
    return f"WITH batch ({', '.join(columns)}) AS ({source}) {text}"


def _bind_rows(rows: Sequence[Row]) -> tuple[str, Sequence[object]]:
    """Return a SELECT or VALUES clause that yields `rows`, and its parameters.

    One statement lets SQLite run without the GIL. Padding it to a power of two limits how many are compiled.
    """
    values = [_NULL if value is None else value for row in rows for value in row]
    column_count = len(rows[0])
    if len(rows) <= _MAX_UNPADDED_ROWS:
        return _build_source(column_count, len(rows)), values
    padded_count = 1 << (len(rows) - 1).bit_length()
    values += [_NULL] * (column_count * (padded_count - len(rows)))
    values.append(len(rows))
    return _build_source(column_count, padded_count), values


@lru_cache(maxsize=256)
def _build_source(column_count: int, row_count: int) -> str:
    values = f"VALUES {build_placeholders(column_count, row_count)}"
    # SQLite may recompile a statement for each value of a bare `LIMIT ?`.
    return values if row_count <= _MAX_UNPADDED_ROWS else f"SELECT * FROM ({values}) LIMIT ? + 0"
