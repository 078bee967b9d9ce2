"""Links from queued outbox rows to their events, and the status of those events' deliveries."""

from collections.abc import Sequence

from hookctl.core.events.event import ValidatedEvent
from hookctl.core.records import Emitted
from hookctl.store.db.connection import Connection
from hookctl.store.db.database import Database
from hookctl.store.queue import ingestion, routing
from hookctl.store.search_queries import IS_UNDELIVERED

_LINK_COLUMNS = {"source": "TEXT", "row_id": "TEXT", "event_id": "TEXT"}
_FROM_EVENT_DELIVERIES = t"FROM deliveries AS d INDEXED BY deliveries_by_event WHERE d.event_id = l.event_id"


def find_linked_rows(db: Database, source: str, row_ids: list[str]) -> set[str]:
    with db.read(transaction=True) as connection:
        return set(
            connection.fetch_column(
                t"SELECT row_id FROM outbox_links WHERE source = {source} AND row_id IN ({row_ids:list})"
            )
        )


def emit_and_link(
    db: Database,
    source: str,
    row_events: Sequence[tuple[str, ValidatedEvent]],
    matcher: routing.Matcher = routing.match_events,
) -> list[bool]:
    """Emit `row_events`, which are pairs of a row id and an event, and link them in one transaction.

    Return for each whether it duplicates an event that is no longer linked. A reused row id is linked to its new event.
    """
    row_ids = [row_id for row_id, _ in row_events]
    events = [event for _, event in row_events]
    duplicate_row_ids = set[str]()

    def link_rows(connection: Connection, results: list[Emitted]) -> None:
        event_ids = {row_id: result.id for row_id, result in zip(row_ids, results, strict=True)}
        duplicate_row_ids.update(row_id for row_id, result in zip(row_ids, results, strict=True) if result.duplicate)
        if duplicate_row_ids:  # the links may be stored under an earlier `source`, such as the file's old path
            duplicate_event_ids = [event_ids[row_id] for row_id in duplicate_row_ids]
            connection.execute(
                t"DELETE FROM outbox_links WHERE event_id IN ({duplicate_event_ids:list}) AND source != {source}"
            )
            duplicate_row_ids.difference_update(find_linked_rows(db, source, list(duplicate_row_ids)))
        connection.fetch_batch(
            _LINK_COLUMNS,
            [(source, row_id, event_ids[row_id]) for row_id in sorted(event_ids)],
            """INSERT INTO outbox_links (source, row_id, event_id) SELECT * FROM batch WHERE true
               ON CONFLICT (source, row_id) DO UPDATE SET event_id = excluded.event_id,
                   erased = CASE WHEN outbox_links.event_id = excluded.event_id THEN outbox_links.erased ELSE 0 END""",
        )
        # A row that failed earlier may have been corrected.
        if connection.fetch_one(t"SELECT 1 FROM outbox_failures WHERE identity = {source} LIMIT 1"):
            connection.execute(
                t"DELETE FROM outbox_failures WHERE identity = {source} AND row_id IN ({event_ids.keys():list})"
            )

    ingestion.emit_events(db, events, matcher=matcher, before_commit=link_rows)
    return [row_id in duplicate_row_ids for row_id in row_ids]


def fetch_results(db: Database, source: str, after: str, limit: int) -> list[tuple[str, str, bool, str | None]]:
    """Return each link's row id, event id, whether a delivery is pending, and a failure description or None."""
    with db.read(transaction=True) as connection:
        return connection.fetch_all(
            t"""SELECT row_id, event_id, EXISTS (SELECT 1 {_FROM_EVENT_DELIVERIES} AND d.status = 'pending'),
                CASE WHEN erased = 1 THEN event_id || ' was erased' ELSE (
                    SELECT d.id || ' ' || d.status || coalesce(': ' || d.last_error, '')
                    {_FROM_EVENT_DELIVERIES} AND {IS_UNDELIVERED:raw} AND d.superseded = 0 LIMIT 1) END
                FROM outbox_links l WHERE source = {source} AND row_id > {after} ORDER BY row_id LIMIT {limit}"""
        )


def unlink_rows(db: Database, source: str, pairs: Sequence[tuple[str, str]]) -> None:
    with db.write() as connection:
        connection.fetch_batch(
            _LINK_COLUMNS,
            [(source, *pair) for pair in pairs],
            "DELETE FROM outbox_links WHERE (source, row_id, event_id) IN (SELECT * FROM batch)",
        )
