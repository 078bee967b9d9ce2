"""Operator actions on deliveries: replay, retry and cancel."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec

from hookctl.core import ids
from hookctl.core.errors import Conflict
from hookctl.core.records import Delivery
from hookctl.core.selection import Selection
from hookctl.store import deliveries, search
from hookctl.store.db.connection import Connection, Row
from hookctl.store.db.database import Database
from hookctl.store.queue import counts, pending
from hookctl.store.search_queries import BY_EVENT, BY_ID

_WAITING_STATUSES = ("pending", "held")

type Rejection = tuple[str, str, str]  # (cause, hint, code)


class _SelectedDelivery(NamedTuple):
    id: str
    endpoint: str
    event: str
    status: str
    is_endpoint_deleted: bool


class DeliveryAction(msgspec.Struct, frozen=True):
    verb: str
    selects_waiting: bool
    get_rejection: Callable[[_SelectedDelivery], Rejection | None]
    apply: Callable[
        [Connection, list[_SelectedDelivery], float], list[str]
    ]  # returns the ids of the resulting deliveries


class _RunStart(msgspec.Struct, frozen=True):
    """The start of a run, which identifies the deliveries that were created during it."""

    max_id: str  # greater than every delivery id at the start
    at: float


def apply_action(
    db: Database, action: DeliveryAction, selection: Selection, *, dry_run: bool
) -> Iterator[list[Delivery]]:
    """Apply `action` to `selection` in short transactions, oldest first, and yield each batch.

    Deliveries that are selected by id form one batch, and one rejection fails all of them.
    """
    if action is CANCEL and selection.dead:
        action = _CANCEL_DEAD
    with db.read(transaction=True) as connection:
        start = _RunStart((connection.fetch_value("SELECT max(id) FROM deliveries") or "") + "~", db.get_time())
    selection = msgspec.structs.replace(selection, waiting=action.selects_waiting and not selection.ids)
    for keys in _iterate_key_batches(db, selection, start.max_id):
        yield _apply_to_batch(db, action, selection, keys, start, dry_run)
        if len(keys) == db.config.replay_batch_size and not dry_run:
            db.yield_write_lock()


def unpause_endpoint(db: Database, endpoint_id: str) -> None:
    with db.write() as connection:
        pending.lock_endpoints(connection, [endpoint_id])
        pending.invalidate_prefetch(connection, [endpoint_id], unpause=True)


def discard_batch(db: Database, endpoint_id: str) -> bool:
    """Cancel one batch of the endpoint's waiting deliveries, and return whether none is left."""
    with db.write() as connection:
        pending.lock_endpoints(connection, [endpoint_id])
        return pending.cancel_batch(connection, endpoint_id, db.config.backlog_batch_size)


def _iterate_key_batches(db: Database, selection: Selection, max_id: str) -> Iterator[list[Row]]:
    """Yield batches of (endpoint id, delivery id), in the order of the delivery ids."""
    batch_size = len(selection.ids or ()) or db.config.replay_batch_size
    after_id = ""
    while True:
        with db.read(transaction=True) as connection:
            delivery_ids = search.find_delivery_ids(connection, selection, after_id, max_id, "ASC", batch_size)
            keys = connection.fetch_all(
                t"SELECT d.endpoint_id, d.id FROM {BY_ID:raw} WHERE d.id IN ({delivery_ids:list})"
            )
        if keys:
            yield keys
        if len(delivery_ids) < batch_size:
            return
        after_id = delivery_ids[-1]


def _apply_to_batch(
    db: Database, action: DeliveryAction, selection: Selection, keys: list[Row], start: _RunStart, dry_run: bool
) -> list[Delivery]:
    with db.read(transaction=True) if dry_run else db.write() as connection:
        pending.lock_endpoints(connection, {endpoint_id for endpoint_id, _ in keys})
        # Recheck under the lock: a worker or another operator may have changed the deliveries.
        matching_ids = _filter_matching(connection, selection, [delivery_id for _, delivery_id in keys])
        rows = connection.fetch_rows(
            _SelectedDelivery,
            t"""SELECT d.id, p.id, d.event_id, {deliveries.STATUS:raw}, p.state = 'deleted'
                FROM {BY_ID:raw} CROSS JOIN endpoints p WHERE d.id IN ({matching_ids:list}) AND p.id = d.endpoint_id""",
        )
        eligible = []
        for delivery in sorted(rows):
            if not (rejection := action.get_rejection(delivery)):
                eligible.append(delivery)
            elif selection.ids:
                cause, hint, code = rejection
                cause = f"cannot {action.verb} {delivery.id}: {cause}"
                raise Conflict(cause, hint, code=code, event=delivery.event, endpoint=delivery.endpoint)
        if action is REPLAY and not selection.ids:
            eligible = _deduplicate_replays(connection, selection, eligible, start, db.get_time())
        if dry_run or not eligible:
            return deliveries.fetch_deliveries(connection, [delivery.id for delivery in eligible])
        return deliveries.fetch_deliveries(connection, action.apply(connection, eligible, db.get_time()))


def _filter_matching(connection: Connection, selection: Selection, delivery_ids: list[str]) -> list[str]:
    return search.find_delivery_ids(
        connection, msgspec.structs.replace(selection, ids=delivery_ids), "", "~", "ASC", len(delivery_ids)
    )


def _deduplicate_replays(
    connection: Connection, selection: Selection, selected: list[_SelectedDelivery], start: _RunStart, now: float
) -> list[_SelectedDelivery]:
    """Keep the newest matching delivery of each (endpoint, event), or none if one is waiting or new in this run.

    It uses only stored state, so it is correct across batches, concurrent operators and dry runs.
    """
    rows = connection.fetch_batch(
        {"endpoint_id": "TEXT", "event_id": "TEXT"},
        sorted({(delivery.endpoint, delivery.event) for delivery in selected}),
        t"""SELECT d.endpoint_id, d.event_id, d.id, d.status, d.created_at FROM batch CROSS JOIN {BY_EVENT:raw}
           WHERE d.event_id = batch.event_id AND d.endpoint_id = batch.endpoint_id""",
    )
    matching = {delivery.id for delivery in selected}
    if other_ids := [delivery_id for _, _, delivery_id, _, _ in rows if delivery_id not in matching]:
        matching.update(_filter_matching(connection, selection, other_ids))
    newest = {}
    skipped_pairs = set()
    for endpoint_id, event_id, delivery_id, status, created_at in sorted(rows):
        # Compare times too, because after a clock rollback a new id can be less than `max_id`.
        if status == "pending" or delivery_id > start.max_id or start.at < created_at <= now:
            skipped_pairs.add((endpoint_id, event_id))
        elif delivery_id in matching:
            newest[endpoint_id, event_id] = delivery_id
    replay_ids = {delivery_id for pair, delivery_id in newest.items() if pair not in skipped_pairs}
    return [delivery for delivery in selected if delivery.id in replay_ids]


def enqueue_deliveries(connection: Connection, targets: list[tuple[str, str, str | None]], now: float) -> list[str]:
    """Create a delivery for each (endpoint id, event id, replayed delivery id) in `targets`, and return their ids."""
    rows = [
        (endpoint_id, ids.generate_id("msg", now), event_id, now, now, now, replay_of)
        for endpoint_id, event_id, replay_of in targets
    ]
    pending.insert_deliveries(connection, rows)
    pending.mark_due(connection, Counter(endpoint_id for endpoint_id, _, _ in targets), now)
    return [delivery_id for _, delivery_id, *_ in rows]


def _replay_deliveries(connection: Connection, selected: list[_SelectedDelivery], now: float) -> list[str]:
    new_ids = enqueue_deliveries(
        connection, [(delivery.endpoint, delivery.event, delivery.id) for delivery in selected], now
    )
    newest = {(delivery.endpoint, delivery.event): new_id for delivery, new_id in zip(selected, new_ids, strict=True)}
    superseded = connection.fetch_batch(
        {"endpoint_id": "TEXT", "event_id": "TEXT", "id": "TEXT"},
        [(*pair, new_id) for pair, new_id in newest.items()],
        t"""UPDATE deliveries INDEXED BY deliveries_by_event SET superseded = 1
           FROM batch WHERE deliveries.event_id = batch.event_id
           AND deliveries.endpoint_id = batch.endpoint_id AND deliveries.id != batch.id AND superseded = 0
           RETURNING {counts.COUNTED_COLUMNS:raw}""",
    )
    counts.apply_changes(connection, [(endpoint, status, 0, at) for endpoint, status, _, at in superseded], superseded)
    # This ends a circuit breaker's pause, but not one that a 429 asked for.
    endpoint_ids = {delivery.endpoint for delivery in selected}
    connection.execute(
        t"""UPDATE endpoints SET paused_until = throttled_until
            WHERE id IN ({endpoint_ids:list}) AND paused_until > throttled_until"""
    )
    return new_ids


def _retry_deliveries(connection: Connection, selected: list[_SelectedDelivery], now: float) -> list[str]:
    selected_ids = [delivery.id for delivery in selected]
    connection.execute(
        t"""UPDATE deliveries {counts.BY_PRIMARY_KEY:raw} SET next_attempt_at = {now}, queued_at = {now}
            WHERE id IN ({selected_ids:list}) AND next_attempt_at > {now}"""
    )
    pending.invalidate_prefetch(connection, {delivery.endpoint for delivery in selected}, unpause=True)
    return selected_ids


def _cancel_deliveries(connection: Connection, selected: list[_SelectedDelivery], now: float) -> list[str]:
    selected_ids = [delivery.id for delivery in selected]
    with counts.track_changes(connection, selected_ids):
        connection.execute(
            t"UPDATE deliveries SET status = 'cancelled', next_attempt_at = NULL WHERE id IN ({selected_ids:list})"
        )
    pending.invalidate_prefetch(connection, {delivery.endpoint for delivery in selected})
    return selected_ids


def _get_replay_rejection(delivery: _SelectedDelivery) -> Rejection | None:
    if delivery.status in _WAITING_STATUSES:
        cause = f"it is still {delivery.status}, and will be sent under its own id"
        return cause, "wait for that, or cancel it first", "delivery_waiting"
    if delivery.is_endpoint_deleted:
        return "its endpoint has been deleted", "send its event to another", "endpoint_deleted"
    return None


def _get_retry_rejection(delivery: _SelectedDelivery) -> Rejection | None:
    if delivery.status == "held":
        return "it is held", "enable its endpoint", "delivery_held"
    return (
        None if delivery.status == "pending" else (f"it is {delivery.status}", "replay it instead", "delivery_finished")
    )


def _get_cancel_rejection(delivery: _SelectedDelivery) -> Rejection | None:
    code = "delivery_dead" if delivery.status in ("failed", "abandoned") else "delivery_finished"
    return None if delivery.status in _WAITING_STATUSES else (f"it is already {delivery.status}", "leave it out", code)


REPLAY = DeliveryAction("replay", False, _get_replay_rejection, _replay_deliveries)
RETRY = DeliveryAction("retry", True, _get_retry_rejection, _retry_deliveries)
CANCEL = DeliveryAction("cancel", True, _get_cancel_rejection, _cancel_deliveries)
_CANCEL_DEAD = DeliveryAction("cancel", False, lambda delivery: None, _cancel_deliveries)
