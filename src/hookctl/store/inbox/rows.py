"""The inbox's row format. `head` holds the URL, headers and method, encrypted since they may contain credentials."""

from string.templatelib import Template

import msgspec

from hookctl.core.inbox import HttpMessage
from hookctl.store.db.database import Database

COLUMNS = "id, webhook_id, port, path, scheme, verdict, status, received_at, next_attempt_at, head, body"


def build_due_source(port: int, scheme: str, now: float) -> Template:
    """Return the FROM and WHERE clauses for the requests of `port` and `scheme` that are due at `now`."""
    return t"FROM inbox INDEXED BY inbox_waiting WHERE port = {port} AND scheme = {scheme} AND next_attempt_at <= {now}"


def encrypt_head(db: Database, row_id: str, message: HttpMessage) -> bytes:
    return db.cipher.encrypt(msgspec.json.encode((message.url, message.headers, message.method)), row_id)


def decrypt_message(db: Database, row_id: str, head: bytes, body: bytes) -> HttpMessage:
    url, headers, *method = msgspec.json.decode(db.cipher.decrypt(head, row_id))  # 0.1.0 stored no method
    return HttpMessage(headers, body, url, *method)
