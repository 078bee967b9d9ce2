"""Leases of the requests that are due to be forwarded, and the recording of their results."""

import socket
from collections.abc import Sequence

from hookctl.core.deliveries.outcome import Outcome
from hookctl.core.inbox import HttpMessage, PendingForward
from hookctl.store.db.connection import Connection, Row
from hookctl.store.db.database import Database
from hookctl.store.inbox.rows import build_due_source, decrypt_message, encrypt_head

type ForwardResult = tuple[PendingForward, Outcome, str, float | None]  # ends with the new status and due time

_RESULT_COLUMNS = {
    "id": "TEXT",
    "status": "TEXT",
    "due_at": "REAL",
    "attempts": "INTEGER",
    "code": "INTEGER",
    "error": "TEXT",
    "error_kind": "TEXT",
    "response_body": "BLOB",
    "ms": "REAL",
    "failed_at": "REAL",
}


def resume_forwards(db: Database, port: int) -> None:
    """Make the pending requests of `port` due now, including those leased by an earlier listener on this host."""
    with db.write() as connection:
        now = db.get_time()
        host = socket.gethostname()
        connection.execute(
            t"""UPDATE inbox SET next_attempt_at = {now}, claimed_by = NULL
                WHERE port = {port} AND next_attempt_at > {now} AND coalesce(claimed_by, {host}) = {host}"""
        )


def count_pending(db: Database, port: int) -> dict[str, int]:
    """Return the number of pending requests on `port`, by scheme."""
    query = t"""SELECT scheme, count(*) FROM inbox INDEXED BY inbox_waiting
                WHERE port = {port} AND next_attempt_at IS NOT NULL GROUP BY scheme"""
    with db.read(transaction=True) as connection:
        return dict(connection.fetch_all(query))


def record_and_lease_requests(
    db: Database, results: Sequence[ForwardResult], port: int, scheme: str, limit: int, lease_seconds: float
) -> list[PendingForward]:
    """Record `results` and lease up to `limit` of the oldest due requests for `lease_seconds`, in one transaction."""
    if not results:
        with db.read(transaction=True) as connection:
            if not connection.fetch_one(t"SELECT 1 {build_due_source(port, scheme, db.get_time())} LIMIT 1"):
                return []
    with db.write() as connection:
        _record_results(db, connection, results)
        return _claim_due_requests(db, connection, port, scheme, limit, lease_seconds) if limit else []


def _claim_due_requests(
    db: Database, connection: Connection, port: int, scheme: str, limit: int, lease_seconds: float
) -> list[PendingForward]:
    now = db.get_time()
    rows = connection.fetch_all(
        t"""SELECT id, webhook_id, path, attempt_count, head, body, copy_of {build_due_source(port, scheme, now)}
            ORDER BY next_attempt_at, id LIMIT {limit} FOR UPDATE SKIP LOCKED"""
    )
    if row_ids := [row_id for row_id, *_ in rows]:
        with connection.defer_statements():
            connection.execute(
                t"""UPDATE inbox SET next_attempt_at = {now + lease_seconds}, claimed_by = {socket.gethostname()}
                    WHERE id IN ({row_ids:list})"""
            )
    forwards = []
    for row_id, webhook_id, path, attempt_count, head, body, copy_of in rows:
        message = decrypt_message(db, row_id, head, body)
        original = (_fetch_original_message(db, connection, copy_of) or message) if copy_of else None
        forwards.append(PendingForward(row_id, webhook_id, path, attempt_count, message, original))
    return forwards


def _record_results(db: Database, connection: Connection, results: Sequence[ForwardResult]) -> None:
    """Store `results`. For an edited copy, also store the message as it was sent."""
    for copy in (forward for forward, *_ in results if forward.original):
        db.cipher.register_key(connection)
        head = encrypt_head(db, copy.id, copy.message)
        connection.execute(t"UPDATE inbox SET head = {head}, body = {copy.message.body} WHERE id = {copy.id}")
    with connection.defer_statements():
        connection.execute_batch(
            _RESULT_COLUMNS,
            [_build_result_row(*result, db.get_time()) for result in results],
            """UPDATE inbox SET status = batch.status, next_attempt_at = due_at, attempt_count = attempts,
                   last_status_code = code, last_error = error, last_error_kind = error_kind,
                   response = response_body, duration_ms = ms, failed_at = batch.failed_at, claimed_by = NULL
               FROM batch WHERE inbox.id = batch.id AND inbox.status || '' = 'pending'""",
        )


def _build_result_row(forward: PendingForward, outcome: Outcome, status: str, due_at: float | None, now: float) -> Row:
    code = outcome.status_code
    attempts = forward.attempt_count + 1
    response_body = outcome.response if code else None
    return (
        forward.id,
        status,
        due_at,
        attempts,
        code,
        outcome.error,
        outcome.error_kind,
        response_body,
        outcome.duration_ms or None,
        now if status == "failed" else None,
    )


def _fetch_original_message(db: Database, connection: Connection, row_id: str | None) -> HttpMessage | None:
    """Follow the `copy_of` chain from `row_id`, and return the earliest message that has not been pruned."""
    message = None
    while row_id and (row := connection.fetch_one(t"SELECT head, body, copy_of FROM inbox WHERE id = {row_id}")):
        head, body, copy_of = row
        message = decrypt_message(db, row_id, head, body)
        row_id = copy_of
    return message
