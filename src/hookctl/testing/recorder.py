"""Recording the events that one test emits to the store or to an outbox."""

import asyncio
import json
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

lazy import httpx

from hookctl.core import ids
from hookctl.core.events.event import (
    DEFAULT_ACCOUNT,
    Label,
    ValidatedEvent,
    build_envelope,
    convert_label,
    parse_envelope,
)
from hookctl.core.formats import signatures
from hookctl.core.times import as_datetime, format_rfc3339
from hookctl.outbox import writing
from hookctl.store import events as stored_events
from hookctl.store.db.database import Database


@dataclass(frozen=True)
class RecordedEvent:
    type: str
    data: Any
    account: str
    resource: str | None
    key: str | None
    timestamp: datetime


class _RecordedEntry(NamedTuple):
    event: ValidatedEvent
    at: float
    row_exists: Callable[[], bool] | None  # None for an event in the store.


class Webhooks:
    """The value of the fixture. `secret` signs its deliveries: configure your receiver with it, or assign your own."""

    def __init__(self, db: Database) -> None:
        self.secret = signatures.generate_secret()
        self._db = db
        self._lock = threading.Lock()
        self._entries: dict[str, _RecordedEntry] = {}  # By event id, oldest first.
        self._sent_ids: set[str] = set()
        self._sequences: Counter[str] = Counter()

    def events(self, type: str | None = None, *, account: Label | None = None) -> list[RecordedEvent]:
        """Return the emitted events, oldest first, optionally filtered by `type` and `account`.

        Uncommitted events are included, and rolled-back events are not.
        """
        return [
            RecordedEvent(event.type, json.loads(event.data), event.account, event.resource, event.key, as_datetime(at))
            for event, at, _ in self._get_current_entries().values()
            if type in (None, event.type) and convert_label(account) in (None, event.account)
        ]

    def deliver(self, app: Any, path: str = "/") -> list[httpx.Response]:
        """Sign and POST each undelivered event, in order, to `path` of the ASGI `app`. Return the responses."""
        coroutine = self._post_events(app, path, self._get_current_entries())
        with ThreadPoolExecutor(1) as executor:  # The calling thread may already run an event loop.
            return executor.submit(asyncio.run, coroutine).result()

    async def adeliver(self, app: Any, path: str = "/") -> list[httpx.Response]:
        """Run `deliver` on the test's event loop, to which the connections of `app` may be bound.

        POST each undelivered event to `path` of the ASGI `app`, and return the responses.
        """
        return await self._post_events(app, path, self._get_current_entries())

    async def _post_events(self, app: Any, path: str, entries: dict[str, _RecordedEntry]) -> list[httpx.Response]:
        keys = [signatures.parse_signing_key(self.secret, "")]
        responses = []
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://testserver") as client:
            for event_id, (event, at, _) in entries.items():
                if event_id in self._sent_ids:
                    continue
                self._sent_ids.add(event_id)
                self._sequences[event.account] += 1
                body = build_envelope(event, event_id, self._sequences[event.account], format_rfc3339(at))
                now = time.time()
                signature_headers = signatures.build_signed_headers(keys, ids.generate_id("msg", now), now, body)
                headers = [(b"content-type", b"application/json"), *signature_headers]
                responses.append(await client.post(path, content=body, headers=headers))
        return responses

    def _record_outbox_row(self, row: writing.NewOutboxRow, row_exists: Callable[[], bool]) -> None:
        account = row["account"] or DEFAULT_ACCOUNT
        data = row["payload"].encode()
        event = ValidatedEvent(row["event_type"], data, account, row["aggregate_id"], row["event_key"])
        with self._lock:
            self._read_store()  # Events that are already stored precede this one.
            self._entries[ids.generate_id("evt", time.time())] = _RecordedEntry(
                event, row["created_at"].timestamp(), row_exists
            )

    def _read_store(self) -> set[str]:
        """Record the store's new events, and return the ids of all its events."""
        keys = stored_events.fetch_all_keys(self._db)
        for event_id, key in keys.items():
            if event_id not in self._entries:
                envelope = parse_envelope(stored_events.get_body(self._db, event_id))
                event = ValidatedEvent(envelope.type, bytes(envelope.data), envelope.account, envelope.resource, key)
                self._entries[event_id] = _RecordedEntry(
                    event, datetime.fromisoformat(envelope.timestamp).timestamp(), None
                )
        return set(keys)

    def _get_current_entries(self) -> dict[str, _RecordedEntry]:
        """Return the existing events, deduplicated by key. That also merges an outbox row with its relayed event."""
        with self._lock:
            stored_ids = self._read_store()
            entries = dict(self._entries)
        first_ids: dict[tuple[str, str], str] = {}
        for event_id, (event, _, row_exists) in entries.items():
            if row_exists() if row_exists else event_id in stored_ids:
                first_ids.setdefault((event.account, event.key or event_id), event_id)
        return {event_id: entries[event_id] for event_id in first_ids.values()}


@contextmanager
def record_events(db: Database) -> Iterator[Webhooks]:
    webhooks = Webhooks(db)
    writing.observers.append(webhooks._record_outbox_row)
    try:
        yield webhooks
    finally:
        writing.observers.remove(webhooks._record_outbox_row)
