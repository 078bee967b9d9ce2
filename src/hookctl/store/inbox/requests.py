"""Listing, showing and replaying stored requests."""

from string.templatelib import Template
from typing import Any

from hookctl.core import ids
from hookctl.core.deliveries.failure import parse_kind
from hookctl.core.errors import InvalidInput
from hookctl.core.inbox import (
    NON_SECRET_HEADER,
    InboxDetail,
    InboxItem,
    encode_body_fields,
    generate_similar_id,
    to_display_path,
)
from hookctl.core.network import urls
from hookctl.core.times import as_optional_datetime
from hookctl.store.db.connection import Connection, Row
from hookctl.store.db.database import Database
from hookctl.store.inbox.rows import COLUMNS, decrypt_message, encrypt_head

_ITEM_COLUMNS = ", ".join(InboxItem.__struct_fields__)


def replay_requests(db: Database, row_ids: list[str]) -> list[InboxItem]:
    """Make the requests in `row_ids` due now and reset their retry schedule. Skip any that are being forwarded."""
    with db.write() as connection:
        connection.execute(
            t"""UPDATE inbox SET status = 'pending', next_attempt_at = {db.get_time()}, attempt_count = 0,
                   last_status_code = NULL, last_error = NULL, last_error_kind = NULL,
                   response = NULL, duration_ms = NULL, failed_at = NULL
               WHERE id IN ({row_ids:list}) AND claimed_by IS NULL"""
        )
        return _fetch_items(connection, t"id IN ({row_ids:list}) ORDER BY id")


def copy_request(db: Database, row_id: str, body: bytes) -> InboxItem | None:
    """Insert a due copy of a request with `body` and a new webhook id. It neither checks nor advances a sequence."""
    with db.write() as connection:
        db.cipher.register_key(connection)
        row = connection.fetch_one(t"SELECT webhook_id, port, path, scheme, head FROM inbox WHERE id = {row_id}")
        if row is None:
            return None
        webhook_id, port, path, scheme, original_head = row
        now = db.get_time()
        message = decrypt_message(db, row_id, original_head, body)
        if message.method == "GET":
            raise InvalidInput("that request is a GET, so it has no body to edit", field="body")
        message.headers.pop("content-length", None)  # it is the length of the original body
        new_id = ids.generate_id("in", now)
        head = encrypt_head(db, new_id, message)
        new_webhook_id = generate_similar_id(webhook_id)
        values = (new_id, new_webhook_id, port, path, scheme, "accepted", "pending", now, now, head, body, row_id)
        connection.insert_rows("inbox", f"{COLUMNS}, copy_of", [values])
        return _fetch_items(connection, t"id = {new_id}")[0]


def fetch_page(db: Database, status: str | None, before: str | None, limit: int) -> list[InboxItem]:
    """Return up to `limit` requests with `status` that precede the id `before`, newest first."""
    status_filter = t"" if status is None else t"AND status = {status}"
    if status not in (None, "processed"):
        status_filter += t" AND status != 'processed'"  # the condition of a partial index
    with db.read() as connection:
        return _fetch_items(connection, t"id < {before or '~'} {status_filter} ORDER BY id DESC LIMIT {limit}")


def find_request_ids(db: Database, reference: str) -> list[str]:
    """Return `reference` if it is a request's id, or else the request ids with that webhook id, oldest first."""
    with db.read() as connection:
        row_ids = connection.fetch_column(t"SELECT id FROM inbox WHERE id = {reference}")
        return row_ids or sorted(connection.fetch_column(t"SELECT id FROM inbox WHERE webhook_id = {reference}"))


def get_request(db: Database, row_id: str) -> InboxDetail | None:
    with db.read() as connection:
        query = t"SELECT {_ITEM_COLUMNS:raw}, response, duration_ms, copy_of, head, body FROM inbox WHERE id = {row_id}"
        if not (row := connection.fetch_one(query)):
            return None
        fields = _parse_item_row(row)
        other_ids = connection.fetch_column(
            t"SELECT id FROM inbox WHERE webhook_id = {fields['webhook_id']} AND id != {row_id}"
        )
    *_, response, duration_ms, copy_of, head, body = row
    message = decrypt_message(db, row_id, head, body)
    headers = {
        name: value if NON_SECRET_HEADER.fullmatch(name) else urls.MASK for name, value in message.headers.items()
    }
    return InboxDetail(
        **fields,
        same_webhook_id=sorted(other_ids),
        headers=headers,
        **encode_body_fields(message.body),
        response=None if response is None else response.decode(errors="replace"),
        duration_ms=duration_ms and round(duration_ms, 3),
        copy_of=copy_of,
    )


def _fetch_items(connection: Connection, where: Template) -> list[InboxItem]:
    return [
        InboxItem(**_parse_item_row(row))
        for row in connection.fetch_all(t"SELECT {_ITEM_COLUMNS:raw} FROM inbox WHERE {where}")
    ]


def _parse_item_row(row: Row) -> dict[str, Any]:
    fields = dict(zip(InboxItem.__struct_fields__, row, strict=False))
    times = {name: as_optional_datetime(fields[name]) for name in ("received_at", "next_attempt_at")}
    return (
        fields
        | times
        | {"path": to_display_path(fields["path"]), "last_error_kind": parse_kind(fields["last_error_kind"])}
    )
