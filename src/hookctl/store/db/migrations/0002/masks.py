"""Mask the tokens in URL paths, which format 1 stored as plaintext. No key is needed: encrypted columns are kept."""

import re
from collections.abc import Callable

import msgspec

from hookctl.core.inbox import to_stored_path
from hookctl.core.network import urls
from hookctl.store.db.connection import Connection
from hookctl.store.db.query import join_templates

_REDIRECT = re.compile(r"(?<=\b3\d\d to ).+")
_JSON_STRING = re.compile(r'("url":|)("(?:[^"\\]|\\.)*")')


def apply_step(connection: Connection) -> None:
    _mask_column(connection, "endpoints", "id", "shown", "true", _mask_json)
    _mask_column(connection, "endpoints", "id", "last_error", "true", _mask_redirect)
    _mask_column(
        connection, "events", "id", "body", "account = 'hookctl'", lambda body: _mask_json(body.decode()).encode()
    )
    _mask_column(connection, "deliveries", "id", "last_error", "last_status_code BETWEEN 300 AND 399", _mask_redirect)
    is_redirect = "status_code BETWEEN 300 AND 399"
    _mask_column(
        connection, "attempts", "endpoint_id, delivery_id, number, worker", "error", is_redirect, _mask_redirect
    )
    _mask_inbox(connection)


def _mask_inbox(connection: Connection) -> None:
    last_id = ""
    while rows := connection.fetch_all(
        t"SELECT id, path, last_error FROM inbox WHERE id > {last_id} ORDER BY id LIMIT 5000"
    ):
        masked = [(row_id, to_stored_path(path), error and _mask_redirect(error)) for row_id, path, error in rows]
        connection.fetch_batch(
            {"id": "TEXT", "path": "TEXT", "error": "TEXT"},
            [new for new, old in zip(masked, rows, strict=True) if new != old],
            "UPDATE inbox SET path = batch.path, last_error = batch.error FROM batch WHERE inbox.id = batch.id",
        )
        last_id = rows[-1][0]
    for port, path in connection.fetch_all("SELECT DISTINCT port, path FROM inbox_sequences"):
        if (masked_path := to_stored_path(path)) != path:
            connection.execute(t"UPDATE inbox_sequences SET path = {masked_path} WHERE port = {port} AND path = {path}")


def _mask_column(
    connection: Connection, table: str, key_columns: str, column: str, where: str, mask: Callable[..., object]
) -> None:
    query = t"SELECT {key_columns:raw}, {column:raw} FROM {table:raw} WHERE {where:raw} AND {column:raw} IS NOT NULL"
    for *row_key, old in connection.fetch_all(query):
        if (new := mask(old)) != old:
            conditions = (t"{name:raw} = {value}" for name, value in zip(key_columns.split(", "), row_key, strict=True))
            connection.execute(
                t"UPDATE {table:raw} SET {column:raw} = {new} WHERE {join_templates(' AND ', conditions)}"
            )


def _mask_redirect(text: str) -> str:
    return _REDIRECT.sub(lambda url: urls.mask_url(url[0]), text)


def _mask_json(text: str) -> str:
    def mask_match(match: re.Match[str]) -> str:
        masked = (urls.mask_url if match[1] else _mask_redirect)(msgspec.json.decode(match[2]))
        return match[1] + msgspec.json.encode(masked).decode()

    return _JSON_STRING.sub(mask_match, text)
