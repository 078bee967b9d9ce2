"""The PostgreSQL adapter. Its only session state is LISTEN, so it works through a transaction pooler."""

import itertools
import re
import select
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import psycopg
from psycopg import abc, waiting
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.pq import TransactionStatus

from hookctl.core.errors import (
    CommitInDoubt,
    HookctlError,
    InvalidInput,
    LockTimeoutError,
    StoreError,
    StoreUnavailable,
)
from hookctl.store.db import pipeline, schema
from hookctl.store.db.concurrency import is_sleep_patched
from hookctl.store.db.connection import DEFERRED_ROW_COUNT, Connection, DeferredRows, OpeningStatements, Row
from hookctl.store.db.query import Query, build_placeholders, flatten_query

SCHEMA = "hookctl"
_CHANNEL = "hookctl"
# Before 14, `extract` returns a float, whose text differs and so changes the keys derived from outbox rows.
_MIN_MAJOR_VERSION = 14
_POLL_INTERVAL_SECONDS = 0.1
_MAX_DEFERRED_ROWS = 128  # Above this, COPY is faster despite its extra round trips.
TYPES = {"TEXT": "text", "INTEGER": "bigint", "REAL": "float8", "BLOB": "bytea"}

# These detect a network failure within seconds. The URL overrides them.
_DEFAULT_PARAMETERS = {
    "application_name": "hookctl",
    "client_encoding": "UTF8",
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 10_000,
}
_TRANSACTION_SETTINGS = {
    # A suspended or disconnected process must not keep its row locks.
    "idle_in_transaction_session_timeout": "'8s'",
    # Make each acknowledged commit durable, whatever the server's default. A stricter default is kept.
    "synchronous_commit": "replace(current_setting('synchronous_commit'), 'off', 'on')",
    # Force index plans: the queue's size changes faster than planner statistics, and every statement has an index.
    **dict.fromkeys(
        ("enable_seqscan", "enable_bitmapscan", "enable_sort", "enable_hashjoin", "enable_mergejoin"), "'off'"
    ),
    "jit": "'off'",
    "hookctl.format": f"'{schema.FORMAT}'",  # Passes the triggers of a store that was upgraded from format 1.
}
_CLOCK = "extract(epoch FROM clock_timestamp())::float8"
_READ_ONLY = "current_setting('transaction_read_only')::bool"
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"


class UnsupportedServerVersionError(StoreError):
    code = "unsupported_version"


class _DeferredStatement(NamedTuple):
    text: str
    parameters: Sequence[object]
    result: DeferredRows


class _CooperativeConnection(psycopg.Connection[Row]):
    """psycopg chooses its wait function on import. If gevent patches later, that function blocks every greenlet."""

    def wait[R](self, gen: abc.PQGen[R], interval: float = 0.1, timeout: float | None = None) -> R:
        if not is_sleep_patched():
            return super().wait(gen, interval, timeout)
        wait_for_socket = waiting.wait_poll if hasattr(select, "poll") else waiting.wait_select
        return wait_for_socket(gen, self.pgconn.socket, interval, timeout)


class PostgresConnection(Connection):
    is_postgres = True

    def __init__(self, url: str, location: str, lock_timeout: float, *, is_writer: bool) -> None:
        """Connect without changing the database. With `is_writer`, reject a read-only server."""
        self.location = location
        self._is_writer = is_writer
        self._is_listening = False
        self._should_notify = False
        self._is_behind_pooler = False
        self._deferred: list[_DeferredStatement] = []
        self._snapshot = ""
        self._next_poll_at = 0.0
        self._lock_timeout = lock_timeout
        try:
            self._parameters = {**_DEFAULT_PARAMETERS, **conninfo_to_dict(url)}
        except psycopg.Error:  # Its message quotes the URL, which may contain a password.
            raise InvalidInput("the database URL is malformed", "percent-encode any @ / % or space in it") from None
        if "," in str(self._parameters.get("host")):
            self._parameters.setdefault("target_session_attrs", "read-write")
        self._open_connection()

    def fetch_all(self, query: Query) -> list[Row]:
        return self._fetch_result(*flatten_query(query))

    def execute(self, query: Query) -> int:
        return self._count_changes(*flatten_query(query))

    def insert_rows(self, table: str, columns: str, rows: Sequence[Row]) -> None:
        if 0 < len(rows) <= (_MAX_DEFERRED_ROWS if self._defer_depth else 1):
            text = f"INSERT INTO {table} ({columns}) VALUES {build_placeholders(len(rows[0]), len(rows))}"
            self._count_changes(text, tuple(itertools.chain.from_iterable(rows)))
        elif rows:
            self.flush_deferred()
            with self.raw.cursor().copy(f"COPY {SCHEMA}.{table} ({columns}) FROM STDIN".encode()) as copy:
                for row in rows:
                    copy.write_row(row)

    def fetch_batch(self, columns: Mapping[str, str], rows: Sequence[Row], query: Query) -> list[Row]:
        return self._fetch_result(*_bind_batch(columns, rows, query)) if rows else []

    def execute_batch(self, columns: Mapping[str, str], rows: Sequence[Row], query: Query) -> int:
        return self._count_changes(*_bind_batch(columns, rows, query)) if rows else 0

    def flush_deferred(self) -> None:
        if statements := self._deferred:
            self._deferred = []
            results = pipeline.run_pipeline(
                self.raw, [(_translate_query(text), values) for text, values, _ in statements]
            )
            for statement, rows in zip(statements, results, strict=True):
                statement.result.set_rows(rows)

    def discard_deferred(self) -> None:
        self._deferred = []

    def begin_transaction(self, *, write: bool) -> None:
        self._begin_transaction("NULL", write=write)

    def commit(self) -> None:
        final_statements = [f"NOTIFY {_CHANNEL}", "COMMIT"] if self._should_notify else ["COMMIT"]
        try:
            if self._deferred:
                self._deferred += [_DeferredStatement(text, (), DeferredRows()) for text in final_statements]
                self.flush_deferred()
            else:
                self.raw.execute("; ".join(final_statements).encode())
        except psycopg.Error as error:
            if self.raw.broken or self.raw.pgconn.pipeline_status:
                cause = f"lost the connection to {self.location} while committing"
                raise CommitInDoubt(cause, "check whether the change was made before you repeat it") from error
            raise

    def rollback(self) -> None:
        self.discard_deferred()
        if self.is_interrupted():
            self.raw.close()
            return
        try:
            self.raw.rollback()
        except psycopg.Error:
            self.raw.close()

    def notify_workers(self) -> None:
        self._should_notify = True

    def poll_changes(self, timeout_seconds: float = 0) -> bool:
        if self._is_behind_pooler:
            return self._poll_snapshot(timeout_seconds)
        if not self._is_listening:
            try:
                self.execute(t"LISTEN {_CHANNEL:raw}")
            except psycopg.Error:
                if self.raw.broken:
                    raise
            self._is_listening = True
            return True  # If LISTEN is rejected or has no effect, the worker's periodic poll finds the work.
        return bool(list(self.raw.notifies(timeout=timeout_seconds, stop_after=1)))

    def translate_error(self, error: Exception) -> HookctlError | None:
        return translate_error(error, self.location)

    def is_usable(self) -> bool:
        is_idle = self.raw.pgconn.transaction_status == TransactionStatus.IDLE
        return is_idle and not self._deferred and not self.is_interrupted()

    def is_interrupted(self) -> bool:
        libpq = self.raw.pgconn
        is_mid_query = libpq.transaction_status == TransactionStatus.ACTIVE or libpq.pipeline_status
        return bool(is_mid_query or self._defer_depth or self.raw.lock.locked())

    def close(self) -> None:
        self.raw.close()

    def _fetch_result(self, text: str, parameters: Sequence[object]) -> list[Row]:
        if self._defer_depth:
            self._deferred.append(_DeferredStatement(text, parameters, result := DeferredRows()))
            return result
        cursor = self._execute_statement(text, parameters)
        return [] if cursor.rownumber is None else cursor.fetchall()

    def _count_changes(self, text: str, parameters: Sequence[object]) -> int:
        if self._defer_depth:
            self._deferred.append(_DeferredStatement(text, parameters, DeferredRows()))
            return DEFERRED_ROW_COUNT
        return self._execute_statement(text, parameters).rowcount

    def _begin_transaction(self, expression: str, *, write: bool) -> Any:
        """Begin a transaction, and return the value of the SQL `expression` from the same round trip."""
        self._is_writer |= write
        query = f"{_BEGIN}; SELECT {_CLOCK}, {_READ_ONLY}, {_build_settings(self._lock_timeout)}; SELECT {expression}"
        cursor = self._execute_statement(query, ())
        [(clock, is_read_only, *_)] = cursor.set_result(1).fetchall()
        if is_read_only and self._is_writer:  # The address may now resolve to the new primary.
            self.close()
            self._open_connection()
            cursor = self._execute_statement(query, ())
        self._should_notify = False
        self.clock_skew = clock - time.time()
        return cursor.set_result(2).fetchall()[0][0]

    def _begin_pipelined(self, expression: str, opening: OpeningStatements) -> Any:
        """Begin a write and run `opening` in one round trip, and return the value of the SQL `expression`.

        Return None after an error that `_begin_transaction` can recover from or report more precisely.
        """
        with self.defer_statements():
            self.execute(_BEGIN)
            self.execute(t"SELECT {_build_settings(self._lock_timeout):raw}")
            rows = self.fetch_all(t"SELECT {expression:raw}")
            opening(self)
            clock = self.fetch_all(t"SELECT {_CLOCK:raw}")  # Last, since `opening` may wait for a lock.
        self._is_writer = True
        try:
            self.flush_deferred()
        except psycopg.Error as error:
            if self.raw.broken:
                self._open_connection()
            elif isinstance(error, psycopg.errors.ReadOnlySqlTransaction | psycopg.ProgrammingError):
                self.rollback()
            else:
                raise
            return None
        self._should_notify = False
        self.clock_skew = clock[0][0] - time.time()
        return rows[0][0]

    def _poll_snapshot(self, timeout_seconds: float) -> bool:
        """Poll for any commit, because a pooler would deliver notifications to other clients."""
        deadline = time.monotonic() + timeout_seconds
        while self._next_poll_at <= max(deadline, time.monotonic()):
            time.sleep(max(self._next_poll_at - time.monotonic(), 0))
            previous_snapshot = self._snapshot
            self._snapshot = self.fetch_value("SELECT pg_current_snapshot()::text")
            self._next_poll_at = time.monotonic() + _POLL_INTERVAL_SECONDS
            if self._snapshot != previous_snapshot:
                return True
        time.sleep(max(deadline - time.monotonic(), 0))
        return False

    def _open_connection(self) -> None:
        try:
            self.raw = _CooperativeConnection.connect(
                make_conninfo(**self._parameters),  # type: ignore[arg-type]
                autocommit=True,
                prepare_threshold=None,
                cursor_factory=psycopg.RawCursor,
            )
            [(clock, is_read_only, pid)] = self.raw.execute(f"SELECT {_CLOCK}, {_READ_ONLY}, pg_backend_pid()")
        except psycopg.Error as error:
            raise translate_error(error, self.location) or error from None
        if (major_version := self.raw.info.server_version // 10_000) < _MIN_MAJOR_VERSION:
            self.close()
            cause = f"{self.location} runs PostgreSQL {major_version}, and hookctl needs {_MIN_MAJOR_VERSION} or later"
            raise UnsupportedServerVersionError(cause, "upgrade the server")
        if is_read_only and self._is_writer:
            self.close()
            raise StoreUnavailable(f"cannot write to {self.location}: the server is read-only", "use the primary")
        self.clock_skew = clock - time.time()
        self._is_listening = False
        self._is_behind_pooler = pid != self.raw.info.backend_pid  # A pooler reports its own process id.

    def _execute_statement(self, text: str, parameters: Sequence[object]) -> psycopg.Cursor[Row]:
        self.flush_deferred()
        was_idle = self.is_usable()
        try:
            return self._send_statement(text, parameters)
        except psycopg.Error:
            # Retrying is safe if the connection broke while idle, because all writes are inside transactions.
            if not (was_idle and self.raw.broken):
                raise
        self._open_connection()
        return self._send_statement(text, parameters)

    def _send_statement(self, text: str, parameters: Sequence[object]) -> psycopg.Cursor[Row]:
        return self.raw.execute(_translate_query(text), parameters or None, binary=bool(parameters))


def translate_error(error: Exception, location: str) -> HookctlError | None:
    if not isinstance(error, psycopg.Error):
        return None
    cause = str(error).partition("\n")[0].rpartition("failed: ")[2].replace("FATAL:  ", "")
    if isinstance(error, psycopg.errors.LockNotAvailable):
        return LockTimeoutError(f"{location} is locked by another transaction", "end that transaction, and try again")
    if isinstance(error, psycopg.DataError):
        return InvalidInput(f"the database refused a value: {cause}")
    if isinstance(error, psycopg.OperationalError | psycopg.InternalError | psycopg.InterfaceError):
        return StoreUnavailable(f"cannot use {location}: {cause}", "check that the server is up and the URL is right")
    return StoreError(f"cannot use {location}: {cause}")


@lru_cache(maxsize=32)
def _build_settings(lock_timeout: float) -> str:
    settings = _TRANSACTION_SETTINGS | {"lock_timeout": f"'{max(round(lock_timeout * 1000), 1)}'"}
    return ", ".join(f"set_config('{name}', {value}, true)" for name, value in settings.items())


@lru_cache(maxsize=1024)
def _translate_query(text: str) -> bytes:
    text = re.sub(r"INDEXED BY \w+", "", text).replace("NOT IN (??)", "NOT IN (SELECT unnest(?::text[]))")
    text = text.replace("IN (??)", "= ANY(?::text[])")  # Unlike a subquery, this allows an ordered index scan.
    text = text.replace("IN ({{", "= ANY(ARRAY(").replace("}})", "))")
    text = text.replace(" account_events", " events").replace(" endpoint_deliveries", " deliveries")  # SQLite's views.
    text = re.sub(rf"\b(FROM|JOIN|INTO|UPDATE)\s+({'|'.join(schema.list_tables())})\b", rf"\1 {SCHEMA}.\2", text)
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", text).encode()


def _bind_batch(columns: Mapping[str, str], rows: Sequence[Row], query: Query) -> tuple[str, Sequence[object]]:
    """Return the text and the parameters of `query`, with `rows` bound as one array for each column."""
    arrays = ", ".join(f"?::{TYPES[column_type]}[]" for column_type in columns.values())
    batch = f"WITH batch ({', '.join(columns)}) AS (SELECT * FROM unnest({arrays}))"
    text, parameters = flatten_query(query)
    return f"{batch} {text}", [*map(list, zip(*rows, strict=True)), *parameters]
