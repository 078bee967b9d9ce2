"""Backfill: create deliveries of past events that an endpoint did not receive."""

from collections.abc import Iterable, Iterator

from hookctl.core import ids
from hookctl.core.errors import Conflict, NotFound
from hookctl.core.events.patterns import matches_any
from hookctl.core.events.routing import Subscription, parse_stored_event
from hookctl.core.records import Delivery, Endpoint, Event
from hookctl.core.times import as_datetime, format_rfc3339
from hookctl.store import deliveries, events, prune_watermark
from hookctl.store.db.connection import Connection
from hookctl.store.db.database import Database
from hookctl.store.queue import pending, redelivery
from hookctl.store.search_queries import BY_EVENT


def send_events(db: Database, endpoint: Endpoint, event_ids: list[str], *, dry_run: bool) -> list[Delivery]:
    """Enqueue `event_ids` for `endpoint`, ignoring its subscription. One rejected id fails the whole call."""
    with db.write() as connection:
        event_types = _lock_events(connection, endpoint, event_ids)
        if missing_ids := set(event_ids).difference(event_types):
            cause = f"the endpoint's account {endpoint.account!r} has no event {min(missing_ids)}"
            raise NotFound(cause, code="event_not_found")
        for event_id, delivery in _find_existing_deliveries(connection, endpoint, event_ids).items():
            cause = f"the event {event_id} already has a delivery to that endpoint"
            raise Conflict(cause, f"replay {delivery}", code="already_sent", delivery=delivery)
        if dry_run:
            return [_build_dry_run_delivery(endpoint, *event, db.get_time()) for event in event_types.items()]
        return _enqueue_events(connection, endpoint, event_types, db.get_time())


def enqueue_events_since(
    db: Database, endpoint: Endpoint, since: float, until: float | None, *, dry_run: bool
) -> Iterator[list[Delivery]]:
    """Enqueue the events from `since` to `until` that match the subscription of `endpoint`, oldest first.

    `since` is validated immediately. Each batch is committed when the iterator advances.
    """
    start_id = ids.make_id_prefix("evt", since)
    with db.read(transaction=True) as connection:
        _require_unpruned(connection, endpoint.account, start_id)
        query = t"SELECT id FROM account_events WHERE account = {endpoint.account} ORDER BY id DESC LIMIT 1"
        last_id = connection.fetch_value(query) or ""
    if until is not None:
        last_id = min(last_id, ids.make_id_prefix("evt", until) + "~")
    return _send_batches(db, endpoint, start_id, last_id, dry_run)


def _send_batches(
    db: Database, endpoint: Endpoint, after_id: str, last_id: str, dry_run: bool
) -> Iterator[list[Delivery]]:
    while True:
        with db.read(transaction=True) as connection:
            batch = events.fetch_range(connection, endpoint.account, after_id, last_id, db.config.backfill_batch_size)
            existing_deliveries = _find_existing_deliveries(connection, endpoint, [event.id for event in batch])
            _require_unpruned(connection, endpoint.account, after_id)
        if not batch:
            return
        subscribed_events = _filter_subscribed(
            db, endpoint, [event for event in batch if event.id not in existing_deliveries]
        )
        if dry_run or not subscribed_events:
            yield [
                _build_dry_run_delivery(endpoint, event.id, event.type, db.get_time()) for event in subscribed_events
            ]
        else:
            yield _send_missed(db, endpoint, [event.id for event in subscribed_events])
            db.yield_write_lock()
        after_id = batch[-1].id


def _filter_subscribed(db: Database, endpoint: Endpoint, missed: list[Event]) -> list[Event]:
    """Return the subscribed events. Call it outside a transaction, because customer-defined filters can be slow."""
    types = {name for name in {event.type for event in missed} if matches_any(name, endpoint.events)}
    candidates = [event for event in missed if event.type in types]
    if endpoint.filter is None:
        return candidates
    subscription = Subscription(("*",), endpoint.filter)
    return [
        event
        for event, body in events.iterate_with_bodies(db, candidates)
        if subscription.matches_event(parse_stored_event(body))
    ]


def _send_missed(db: Database, endpoint: Endpoint, event_ids: list[str]) -> list[Delivery]:
    with db.write() as connection:
        event_types = _lock_events(connection, endpoint, event_ids)
        # Recheck under the lock: a concurrent backfill may have enqueued them, or a prune deleted their deliveries.
        _require_unpruned(connection, endpoint.account, event_ids[0])
        missed = event_types.keys() - _find_existing_deliveries(connection, endpoint, event_ids)
        return _enqueue_events(connection, endpoint, missed, db.get_time())


def _lock_events(connection: Connection, endpoint: Endpoint, event_ids: list[str]) -> dict[str, str]:
    """Lock the account's events among `event_ids` against pruning, and return their types by id."""
    pending.lock_endpoints(connection, [endpoint.id])
    if not connection.fetch_one(t"SELECT 1 FROM endpoints WHERE id = {endpoint.id} AND state != 'deleted'"):
        raise NotFound(f"the endpoint {endpoint.id} has been deleted", code="endpoint_not_found")
    # `|| ''` stops the planner from using the account index, which would scan all of the account's events.
    query = t"""SELECT id, type FROM events WHERE id IN ({event_ids:list}) AND account || '' = {endpoint.account}
        ORDER BY id FOR UPDATE"""
    return dict(connection.fetch_all(query))


def _find_existing_deliveries(connection: Connection, endpoint: Endpoint, event_ids: list[str]) -> dict[str, str]:
    """Map each of `event_ids` that has a delivery to `endpoint` to the id of one such delivery."""
    # `|| ''` stops the planner from using the endpoint index, which would scan the endpoint's history.
    query = t"""SELECT event_id, id FROM {BY_EVENT:raw}
        WHERE event_id IN ({event_ids:list}) AND endpoint_id || '' = {endpoint.id}"""
    return dict(connection.fetch_all(query))


def _enqueue_events(connection: Connection, endpoint: Endpoint, event_ids: Iterable[str], now: float) -> list[Delivery]:
    new_deliveries: list[tuple[str, str, str | None]] = [
        (endpoint.id, event_id, None) for event_id in sorted(event_ids)
    ]
    return deliveries.fetch_deliveries(connection, redelivery.enqueue_deliveries(connection, new_deliveries, now))


def _require_unpruned(connection: Connection, account: str, first_id: str) -> None:
    """Raise `Conflict` if `first_id` precedes the prune watermark, where events or their deliveries are missing."""
    if first_id < (watermark := prune_watermark.get_prune_watermark(connection, account)):
        earliest = format_rfc3339(int(ids.get_id_timestamp(watermark)) + 1)
        cause = f"history before {earliest} has been pruned, so what the endpoint missed then is not known"
        raise Conflict(cause, "give that time, or a later one", code="history_pruned", field="since")


def _build_dry_run_delivery(endpoint: Endpoint, event_id: str, event_type: str, now: float) -> Delivery:
    is_enabled = endpoint.status == "enabled"
    return Delivery(
        id="",
        event=event_id,
        type=event_type,
        account=endpoint.account,
        endpoint=endpoint.id,
        endpoint_name=endpoint.name,
        status="pending" if is_enabled else "held",
        attempt_count=0,
        created_at=as_datetime(now),
        last_attempt_at=None,
        last_status_code=None,
        last_error=None,
        last_error_kind=None,
        next_attempt_at=as_datetime(now) if is_enabled else None,
        replay_of=None,
    )
