"""Reading and updating the rows of an application's outbox table."""

from collections import Counter
from collections.abc import Sequence
from string.templatelib import Template

import msgspec

from hookctl.core.errors import InvalidInput
from hookctl.outbox.source import OutboxSource
from hookctl.outbox.table_schema import STATUSES
from hookctl.store.db.connection import Connection

_MAX_INLINE_PAYLOAD_BYTES = 16 * 1024
_IS_PENDING = t"status = 'pending'"
_BATCH_COLUMNS = {"row_id": "TEXT", "reason": "TEXT"}
_SKIP_LOCKED = "FOR NO KEY UPDATE OF t SKIP LOCKED"  # A row that the application has locked must not block the others.

type ColumnText = str | bytes | None  # SQLite returns bytes, because it does not validate UTF-8.


class OutboxRow(msgspec.Struct, frozen=True, cache_hash=True, gc=False):
    id: str
    type: ColumnText
    aggregate_id: ColumnText
    created_at: ColumnText  # An input of the derived idempotency key, so its format must never change.
    timestamp: ColumnText  # `created_at` as a Unix timestamp if the database can convert it, or else as stored.
    account: ColumnText
    key: ColumnText
    traceparent: ColumnText
    payload_bytes: int | None
    payload: ColumnText  # Also None for a large payload: see `fetch_payload`.


class OutboxTable(OutboxSource):
    # The data version and the condition of the last call to `fetch_pending`.
    _pending_version: object = None
    _pending_condition = _IS_PENDING

    def may_have_changed(self) -> bool:
        if not self.is_file:
            return True
        with self._use_connection() as connection:
            return connection.poll_changes()

    def fetch_pending(
        self, limit: int, excluded_accounts: Sequence[str] = (), default_account: str = ""
    ) -> list[OutboxRow]:
        """Return unlocked pending rows outside `excluded_accounts`. A row with no account is in `default_account`."""
        with self._use_connection() as connection:
            self._pending_version = _get_data_version(connection)
            self._pending_condition = _IS_PENDING
            if excluded_accounts:
                account = t"nullif(CAST(account AS TEXT), '')" if "account" in self.columns else t"NULL"
                self._pending_condition = t"""{_IS_PENDING}
                    AND coalesce({account}, CAST({default_account} AS TEXT)) NOT IN ({excluded_accounts:list})"""
            return self._select_rows(connection, self._pending_condition, limit, skip_locked=True)

    def fetch_first_pending(self) -> OutboxRow | None:
        with self._use_connection() as connection:
            return next(iter(self._select_rows(connection, _IS_PENDING, 1)), None)

    def fetch_queued_ids(self, after_id: str | None, limit: int) -> list[str]:
        condition = self._build_queued_condition(after_id)
        with self._use_connection() as connection:
            query = t"SELECT CAST(t.id AS TEXT) FROM {self._table:raw} t WHERE {condition} ORDER BY t.id LIMIT {limit}"
            return [_decode_text(row_id or "") for row_id in connection.fetch_column(query)]

    def fetch_queued(self, after_id: str | None, limit: int) -> list[OutboxRow]:
        condition = self._build_queued_condition(after_id)
        with self._use_connection() as connection:
            return self._select_rows(connection, condition, limit)

    def count_invalid_statuses(self, before_id: str | None, limit: int) -> tuple[Counter[str | None], str | None]:
        """Count one page's unfinished rows by unrecognized status. Also return the next page's `before_id`.

        The scan is paginated, newest first, because with a rollback journal a read blocks the application's writes.
        """
        with self._use_connection() as connection:
            condition = t"true" if before_id is None else t"t.id < {self._cast_to_column('id', t'{before_id}')}"
            page = t"FROM {self._table:raw} t WHERE {condition} ORDER BY t.id DESC LIMIT"
            rows = connection.fetch_all(
                t"""SELECT CAST(status AS TEXT), count(*) FROM (SELECT status, processed_at {page} {limit:raw}) page
                    WHERE (status IS NULL OR CAST(status AS TEXT) NOT IN {STATUSES:raw})
                        AND (processed_at IS NULL OR lower(trim(CAST(status AS TEXT))) = 'pending') GROUP BY 1"""
            )
            last_id = connection.fetch_value(t"SELECT CAST(t.id AS TEXT) {page} 1 OFFSET {limit - 1:raw}")
        counts = Counter({None if status is None else _decode_text(status): count for status, count in rows})
        return counts, None if last_id is None else _decode_text(last_id)

    def fetch_payload(self, row: OutboxRow) -> ColumnText:
        with self._use_connection() as connection:
            row_id = self._cast_to_column("id", t"{row.id}")
            payload: ColumnText = connection.fetch_value(
                t"SELECT CAST(payload AS TEXT) FROM {self._table:raw} WHERE id = {row_id}"
            )
            return payload

    def mark_queued(self, errors: dict[OutboxRow, str | None]) -> set[str]:
        """Mark rows from the last `fetch_pending` as queued, or as failed if they have an error. Return their ids.

        If another connection may have written since, the rows are read again: a truncated table can reuse ids.
        """
        with self._use_connection(write=True) as connection:
            if _get_data_version(connection) != self._pending_version:
                current_rows = self._select_rows(connection, self._pending_condition, len(errors), skip_locked=True)
                errors = {row: errors[row] for row in current_rows if row in errors}
            self._update_statuses(connection, "pending", "queued", {row.id: error for row, error in errors.items()})
            return {row.id for row in errors}

    def mark_processed(self, errors: dict[str, str | None]) -> set[str]:
        """Mark queued rows as processed, or as failed if they have an error.

        Return the ids to retry: rows that are locked, and rows that another relay has not yet marked as queued.
        """

        def find_ids(status: str, lock_clause: str = "") -> set[str]:
            query = t"""SELECT batch.row_id FROM batch CROSS JOIN {self._table:raw} t
                WHERE t.id = {self._cast_to_column("id", t"batch.row_id")} AND t.status = '{status:raw}'
                {lock_clause:raw}"""
            return {
                _decode_text(row_id) for (row_id,) in connection.fetch_batch(_BATCH_COLUMNS, [*errors.items()], query)
            }

        with self._use_connection(write=True) as connection:
            retry_ids = find_ids("pending")
            if connection.is_postgres:
                retry_ids |= find_ids("queued") - find_ids("queued", _SKIP_LOCKED)
            finished_rows = {row_id: error for row_id, error in errors.items() if row_id not in retry_ids}
            self._update_statuses(connection, "queued", "processed", finished_rows)
            return retry_ids

    def _build_queued_condition(self, after_id: str | None) -> Template:
        self._get_connection()  # Loads the column types.
        if after_id is None:
            return t"status = 'queued'"
        return t"status = 'queued' AND t.id > {self._cast_to_column('id', t'{after_id}')}"

    def _select_rows(
        self, connection: Connection, condition: Template, limit: int, *, skip_locked: bool = False
    ) -> list[OutboxRow]:
        created_at = "created_at"
        timestamp = "created_at"
        if connection.is_postgres and "timestamp" in self.columns["created_at"]:
            # Read as seconds, because the text of a timestamp depends on the session's settings.
            created_at = "extract(epoch FROM created_at)"
            timestamp = "extract(epoch FROM created_at::timestamptz)"
        optional = [name if name in self.columns else "NULL" for name in ("account", "event_key", "traceparent")]
        expressions = ["id", "event_type", "aggregate_id", created_at, timestamp, *optional, "payload"]
        columns = ", ".join(f"CAST({expression} AS TEXT) AS c{index}" for index, expression in enumerate(expressions))
        lock_clause = _SKIP_LOCKED if skip_locked and connection.is_postgres else ""
        # In bytes, because counting characters is slow.
        size = "octet_length(c8)" if connection.is_postgres else "length(CAST(c8 AS BLOB))"
        rows = connection.fetch_all(
            t"""SELECT c0, c1, c2, c3, c4, c5, c6, c7, {size:raw},
                    CASE WHEN {size:raw} <= {_MAX_INLINE_PAYLOAD_BYTES:raw} THEN c8 END
                FROM (SELECT {columns:raw} FROM {self._table:raw} t WHERE {condition}
                      ORDER BY t.id LIMIT {limit} {lock_clause:raw}) found"""
        )
        if any(row[0] is None for row in rows):
            hint = "declare it INTEGER PRIMARY KEY AUTOINCREMENT: SQLite does not fill in a SERIAL"
            raise InvalidInput(f"the column id is NULL in rows of {self.name}", hint)
        return [OutboxRow(_decode_text(row[0]), *row[1:]) for row in rows]

    def _update_statuses(
        self, connection: Connection, old_status: str, success_status: str, errors: dict[str, str | None]
    ) -> None:
        """Change each row id in `errors` from `old_status` to `success_status`, or to `failed` if it has an error."""
        rows_by_status: dict[str, list[tuple[str, str | None]]] = {
            success_status: [(row_id, None) for row_id, error in errors.items() if not error],
            "failed": [(row_id, error) for row_id, error in errors.items() if error],
        }
        for new_status, rows in rows_by_status.items():
            assignments = t"status = '{new_status:raw}'"
            if new_status != "queued":
                assignments += t", processed_at = CURRENT_TIMESTAMP"
            if "error" in self.columns:
                # PostgreSQL truncates text that is cast to a short column's type, but rejects it in an assignment.
                reason = t"coalesce(batch.reason, '')" if "error" in self._not_null_columns else t"batch.reason"
                assignments += t", error = {self._cast_to_column('error', reason)}"
            connection.fetch_batch(
                _BATCH_COLUMNS,
                rows,
                t"""UPDATE {self._table:raw} SET {assignments} FROM batch
                    WHERE id = {self._cast_to_column("id", t"batch.row_id")} AND status = '{old_status:raw}'""",
            )


def _get_data_version(connection: Connection) -> object:
    """Return a value that equals an earlier one only if no other connection has written. Only SQLite exposes that."""
    return object() if connection.is_postgres else (connection, connection.fetch_value("PRAGMA data_version"))


def _decode_text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value
