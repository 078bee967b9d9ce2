"""Inserts of received requests, with deduplication and detection of stale sequences."""

from collections.abc import Callable, Hashable, Sequence

from hookctl.core import ids
from hookctl.core.inbox import (
    HttpMessage,
    Verdict,
    VerifiedRequest,
    to_stored_path,
)
from hookctl.store.db.connection import Connection, Row
from hookctl.store.db.database import Database
from hookctl.store.inbox.rows import COLUMNS, decrypt_message, encrypt_head

type Content = Callable[[HttpMessage], Hashable] | None
type _RequestIdentity = tuple[str, str, Hashable]  # the webhook id, the stored path, and the optional content key

_ADVISORY_LOCK_CLASS = int.from_bytes(b"inbx")
_SEQUENCE_KEY_COLUMNS = {"port": "INTEGER", "path": "TEXT", "account": "TEXT", "resource": "TEXT"}


def store_requests(
    db: Database, port: int, scheme: str, requests: Sequence[VerifiedRequest], *, forward: bool, content: Content = None
) -> list[Verdict]:
    """Store `requests` in one transaction, and return their verdicts. Without `forward`, they are stored as processed.

    Requests with the same webhook id are distinct if `content` returns different keys for them. A redelivery of a
    request that the application never accepted replaces the stored row.
    """
    with db.write() as connection:
        db.cipher.register_key(connection)
        if connection.is_postgres:  # listeners on several hosts may share a port's inbox
            with connection.defer_statements():
                connection.execute(t"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK_CLASS}, {port})")
        now = db.get_time()
        identities = _fetch_identities(db, connection, port, scheme, requests, content)
        max_sequences = _fetch_max_sequences(connection, port, requests)
        id_prefix = ids.make_id_prefix("in", now)
        updated_sequences = dict[Row, int]()
        rows = list[Row]()
        replaced_ids = []
        verdicts: list[Verdict] = []
        for request in requests:
            path = to_stored_path(request.path)
            message = request.message
            identity = (request.webhook_id, path, content and content(message))
            replaceable_id = identities.get(identity)
            if identity in identities and not (forward and replaceable_id):
                verdicts.append("duplicate")
                continue
            identities[identity] = None
            verdict: Verdict = "accepted"
            if position := request.position:
                key = (port, path, position.account, position.resource)
                if position.sequence < max_sequences.get(key, 0):
                    verdict = "stale"
                else:
                    max_sequences[key] = updated_sequences[key] = position.sequence
            verdicts.append(verdict)
            if replaceable_id and verdict == "stale":
                continue
            if replaceable_id:
                replaced_ids.append(replaceable_id)
            row_id = replaceable_id or ids.generate_id_from_prefix(id_prefix)
            status = "stale" if verdict == "stale" else "pending" if forward else "processed"
            due_at = now if status == "pending" else None
            head = encrypt_head(db, row_id, message)
            rows.append(
                (row_id, request.webhook_id, port, path, scheme, verdict, status, now, due_at, head, message.body)
            )
        with connection.defer_statements():
            _write_rows(connection, rows, replaced_ids, updated_sequences)
        return verdicts


def _write_rows(
    connection: Connection, rows: list[Row], replaced_ids: list[str], updated_sequences: dict[Row, int]
) -> None:
    if replaced_ids:  # delete and insert, because a concurrent `prune` could delete a row before an update
        connection.execute(t"DELETE FROM inbox WHERE id IN ({replaced_ids:list})")
    connection.insert_rows("inbox", COLUMNS, rows)
    connection.fetch_batch(
        _SEQUENCE_KEY_COLUMNS | {"sequence": "INTEGER"},
        [(*key, sequence) for key, sequence in updated_sequences.items()],
        """INSERT INTO inbox_sequences (port, path, account, resource, sequence) SELECT * FROM batch WHERE true
           ON CONFLICT (port, path, account, resource) DO UPDATE SET sequence = excluded.sequence""",
    )


def _fetch_identities(
    db: Database, connection: Connection, port: int, scheme: str, requests: Sequence[VerifiedRequest], content: Content
) -> dict[_RequestIdentity, str | None]:
    """Return the stored identities of `requests`, each with its row id if it failed or was never forwarded."""
    is_replaceable = t"status = 'failed' OR (status = 'processed' AND verdict = 'accepted' AND attempt_count = 0)"
    # An event can arrive at thousands of paths. Filtering index entries by path is cheaper than a lookup per pair.
    paths = list(map(to_stored_path, {request.path for request in requests}))
    webhook_ids = [request.webhook_id for request in requests]
    content_columns = t", head, body" if content else t""
    rows = connection.fetch_all(
        t"""SELECT id, webhook_id, path, {is_replaceable} {content_columns} FROM inbox INDEXED BY inbox_seen
            WHERE webhook_id IN ({webhook_ids:list}) AND port = {port} AND path || '' IN ({paths:list})
                AND scheme = {scheme}"""
    )
    return {
        (webhook_id, path, content and content(decrypt_message(db, row_id, *parts))): row_id if can_replace else None
        for row_id, webhook_id, path, can_replace, *parts in rows
    }


def _fetch_max_sequences(connection: Connection, port: int, requests: Sequence[VerifiedRequest]) -> dict[Row, int]:
    keys = {
        (port, to_stored_path(request.path), request.position.account, request.position.resource)
        for request in requests
        if request.position
    }
    rows = connection.fetch_batch(
        _SEQUENCE_KEY_COLUMNS,
        list(keys),
        """SELECT s.port, s.path, s.account, s.resource, s.sequence FROM batch b CROSS JOIN inbox_sequences s
           WHERE s.port = b.port AND s.path = b.path AND s.account = b.account AND s.resource = b.resource""",
    )
    return {(port, path, account, resource): sequence for port, path, account, resource, sequence in rows}
