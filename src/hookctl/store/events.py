"""Queries of stored events."""

from collections.abc import Iterator
from string.templatelib import Template
from typing import Any

from hookctl.core import ids
from hookctl.core.errors import NotFound
from hookctl.core.events.event import extract_data
from hookctl.core.records import Event, EventDetail
from hookctl.core.selection import Selection
from hookctl.core.times import as_datetime
from hookctl.store.db.connection import Connection, Row
from hookctl.store.db.database import Database
from hookctl.store.db.query import join_templates

_COLUMNS = t"id, type, created_at, account, sequence, resource, key"
_MAX_RARE_TYPE_EVENTS = 2000
_BATCH_BYTES = 1024 * 1024


def get_event(db: Database, event_id: str) -> EventDetail | None:
    with db.read() as connection:
        row = connection.fetch_one(t"SELECT {_COLUMNS}, body FROM events WHERE id = {event_id}")
        if row is None:
            return None
        deliveries = sorted(connection.fetch_column(t"SELECT id FROM deliveries WHERE event_id = {event_id}"))
    *_, body = row
    return EventDetail(**_parse_event_row(row), data=extract_data(body), deliveries=deliveries)


def get_body(db: Database, event_id: str) -> bytes:
    with db.read() as connection:
        if (envelope := connection.fetch_value(t"SELECT body FROM events WHERE id = {event_id}")) is None:
            raise NotFound(f"there is no event {event_id!r}", code="event_not_found")
    return bytes(envelope)


def fetch_all_keys(db: Database) -> dict[str, str | None]:
    """Return every event's idempotency key by event id, oldest first. Unpaginated, so only for test stores."""
    with db.read() as connection:
        return dict(connection.fetch_all("SELECT id, key FROM events ORDER BY id"))


def fetch_page(db: Database, selection: Selection, before: str | None, limit: int) -> list[Event]:
    """Return up to `limit` events, newest first. An id starts with its timestamp, so a time range is an id range."""
    conditions = []
    if selection.resource is not None:
        conditions.append(t"resource = {selection.resource}")
    if selection.account is not None:
        conditions.append(t"account = {selection.account}")
    if selection.types is not None:
        conditions.append(t"type IN ({selection.types:list})")
    if selection.since is not None:
        conditions.append(t"id >= {ids.make_id_prefix('evt', selection.since)}")
    until_id = "~" if selection.until is None else ids.make_id_prefix("evt", selection.until) + "~"
    conditions.append(t"id < {min(before or '~', until_id)}")
    with db.read() as connection:
        rows = connection.fetch_all(
            t"""SELECT {_COLUMNS} FROM {_choose_source(connection, selection)}
                WHERE {join_templates(" AND ", conditions)} ORDER BY id DESC LIMIT {limit}"""
        )
    return [Event(**_parse_event_row(row)) for row in rows]


def fetch_range(connection: Connection, account: str, after_id: str, last_id: str, limit: int) -> list[Event]:
    """Return up to `limit` events of `account` with an id in (`after_id`, `last_id`], oldest first."""
    query = t"""SELECT {_COLUMNS} FROM account_events
                WHERE account = {account} AND id > {after_id} AND id <= {last_id} ORDER BY id LIMIT {limit}"""
    return [Event(**_parse_event_row(row)) for row in connection.fetch_all(query)]


def iterate_with_bodies(db: Database, events: list[Event]) -> Iterator[tuple[Event, bytes]]:
    """Yield `events` with their bodies, read lazily in batches of `_BATCH_BYTES`. Skip concurrently pruned events."""
    sizes: dict[str, int] = _fetch_by_id(db, t"length(body)", events)
    batch: list[Event] = []
    batch_bytes = 0
    for event in events:
        batch.append(event)
        batch_bytes += sizes.get(event.id, 0)
        if batch_bytes >= _BATCH_BYTES or event is events[-1]:
            bodies: dict[str, bytes] = _fetch_by_id(db, t"body", batch)
            yield from ((batch_event, bodies[batch_event.id]) for batch_event in batch if batch_event.id in bodies)
            batch = []
            batch_bytes = 0


def fetch_first_deliveries(db: Database, event_id: str) -> dict[str, str]:
    """Return the id of the event's earliest delivery to each endpoint, by endpoint id."""
    with db.read() as connection:
        rows = connection.fetch_all(t"SELECT endpoint_id, id FROM deliveries WHERE event_id = {event_id}")
    return dict(sorted(rows, reverse=True))


def _fetch_by_id(db: Database, expression: Template, events: list[Event]) -> dict[str, Any]:
    event_ids = [event.id for event in events]
    with db.read() as connection:
        return dict(connection.fetch_all(t"SELECT id, {expression} FROM events WHERE id IN ({event_ids:list})"))


def _choose_source(connection: Connection, selection: Selection) -> Template:
    """Return the table and index to read. Without statistics, SQLite would scan all events for types."""
    if selection.resource is not None:
        return t"events INDEXED BY events_by_resource"
    if connection.is_postgres:
        return t"events"
    if selection.types is None:
        return t"events" if selection.account is None else t"account_events"
    # With an account filter, use the type index only for rare types: most of its entries belong to other accounts.
    is_common_type = selection.account is not None and connection.fetch_one(
        t"""SELECT 1 FROM events INDEXED BY events_by_type WHERE type IN ({selection.types:list})
            LIMIT 1 OFFSET {_MAX_RARE_TYPE_EVENTS:raw}"""
    )
    return t"account_events" if is_common_type else t"events INDEXED BY events_by_type"


def _parse_event_row(row: Row) -> dict[str, Any]:
    fields = dict(zip(Event.__struct_fields__, row, strict=False))
    fields["timestamp"] = as_datetime(fields["timestamp"])
    return fields
