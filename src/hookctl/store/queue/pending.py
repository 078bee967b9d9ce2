"""Waiting deliveries: the `deliveries_waiting` index, and each endpoint's `due_at`, the due time of its head.

A writer of an endpoint's waiting deliveries must lock the endpoint's row, or `due_at` could miss a delivery.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import msgspec

from hookctl.core.deliveries.health import EndpointHealth
from hookctl.core.records import Backlog
from hookctl.core.times import as_optional_datetime
from hookctl.store import history_index
from hookctl.store.db.connection import Connection, Row
from hookctl.store.db.database import Database
from hookctl.store.queue import counts

WAITING_SOURCE = "deliveries AS d INDEXED BY deliveries_waiting"
# An expression over an endpoint's row: the displayed status of its waiting deliveries.
STATUS = "CASE state WHEN 'enabled' THEN 'pending' ELSE 'held' END"

# The only writer of `due_at`. A lower bound and ")" must follow it. The bound lets PostgreSQL skip index entries that
# have not been vacuumed yet.
_UPDATE_HEAD = f"""UPDATE endpoints SET due_at = (
    SELECT min(d.next_attempt_at) FROM {WAITING_SOURCE} WHERE d.endpoint_id = endpoints.id AND d.next_attempt_at >="""
_SQL_TYPES = {
    int: "INTEGER",
    int | None: "INTEGER",
    float: "REAL",
    float | None: "REAL",
    str: "TEXT",
    str | None: "TEXT",
}
_HEALTH_COLUMNS = {"id": "TEXT", "now": "REAL", "outdated": "INTEGER", "delivered": "INTEGER"} | {
    field.name: _SQL_TYPES[field.type] for field in msgspec.structs.fields(EndpointHealth)
}
# After a clock rollback, a retry can be due before the previous head.
_SAVE_DELIVERED = f"""{_UPDATE_HEAD} CASE WHEN due_at < batch.now THEN due_at ELSE batch.now END),
    pending_count = pending_count - batch.delivered, delivered_count = delivered_count + batch.delivered"""
_SAVE_HEALTH = f"""{_SAVE_DELIVERED}, revision = revision + batch.outdated,
    {", ".join(f"{name} = batch.{name}" for name in EndpointHealth.__struct_fields__)}
    FROM batch WHERE endpoints.id = batch.id"""
_STATISTICS_COLUMNS = {
    name: _HEALTH_COLUMNS[name]
    for name in ("id", "now", "delivered", "successes", "success_rate", "latency_ms", "public_host", "last_attempt_at")
}
_SAVE_STATISTICS = f"""{_SAVE_DELIVERED}, successes = batch.successes, success_rate = batch.success_rate,
    latency_ms = batch.latency_ms, public_host = batch.public_host, last_attempt_at = CASE
        WHEN batch.last_attempt_at > endpoints.last_attempt_at THEN batch.last_attempt_at
        ELSE endpoints.last_attempt_at END
    FROM batch WHERE endpoints.id = batch.id"""
_ADD_PENDING_COUNTS = """UPDATE endpoints SET pending_count = pending_count + batch.added
    FROM batch WHERE id = batch.endpoint_id"""


_CLOCK_TOLERANCE_SECONDS = 2.0
_MAX_UNRECORDED_COUNT = 2048  # deliveries of one endpoint queue that can be in flight or not yet recorded


def lock_endpoints(connection: Connection, endpoint_ids: Collection[str]) -> None:
    if connection.is_postgres:
        connection.fetch_all(t"SELECT 1 FROM endpoints WHERE id IN ({endpoint_ids:list}) ORDER BY id FOR UPDATE")


def insert_deliveries(connection: Connection, rows: Sequence[Row]) -> None:
    """Insert `rows` as pending deliveries. The caller must then call `mark_due` in the same transaction."""
    connection.insert_rows(
        "deliveries", "endpoint_id, id, event_id, created_at, queued_at, next_attempt_at, replay_of", rows
    )
    history_index.merge_entries(connection, history_index.DELIVERIES, len(rows))


def mark_due(connection: Connection, new_counts: Mapping[str, int], due_at: float) -> list[Row]:
    """Add `new_counts` of deliveries due at `due_at`, and notify the workers.

    Return (endpoint id, "held") for each endpoint that is not enabled. It uses no query result, so its statements may
    be deferred.
    """
    if not new_counts:
        return []
    lock_endpoints(connection, new_counts)
    rows = connection.fetch_all(
        t"SELECT id, {STATUS:raw} FROM endpoints WHERE id IN ({new_counts:list}) AND state != 'enabled'"
    )
    distinct_counts = set(new_counts.values())
    if len(distinct_counts) == 1:  # always true for a single event, which needs no batch table
        [count] = distinct_counts
        connection.execute(
            t"UPDATE endpoints SET pending_count = pending_count + {count} WHERE id IN ({new_counts:list})"
        )
    else:
        connection.fetch_batch(
            {"endpoint_id": "TEXT", "added": "INTEGER"}, list(new_counts.items()), _ADD_PENDING_COUNTS
        )
    # A separate statement, because assigning `due_at` rewrites its index entry even if the value is unchanged.
    connection.execute(
        t"{_UPDATE_HEAD:raw} {due_at}) WHERE id IN ({new_counts:list}) AND (due_at IS NULL OR due_at > {due_at})"
    )
    connection.notify_workers()
    return rows


def invalidate_prefetch(connection: Connection, endpoint_ids: Collection[str], *, unpause: bool = False) -> None:
    """Recompute `due_at` and make workers discard prefetched deliveries, after some were cancelled or rescheduled."""
    clear_pause = ", paused_until = 0, throttled_until = 0" if unpause else ""
    connection.execute(
        t"{_UPDATE_HEAD:raw} 0), revision = revision + 1 {clear_pause:raw} WHERE id IN ({endpoint_ids:list})"
    )
    connection.notify_workers()


def save_health(
    connection: Connection,
    healths: Mapping[str, EndpointHealth],
    now: float,
    outdated: Collection[str] = (),
    delivered: Mapping[str, int] = {},
) -> None:
    """Save `healths` and recompute each `due_at`. Workers discard prefetched deliveries of the `outdated` endpoints.

    `delivered` has the number of each endpoint's deliveries to move from the pending count to the delivered count.
    """
    rows = [
        (
            endpoint_id,
            now,
            int(endpoint_id in outdated),
            delivered.get(endpoint_id, 0),
            *msgspec.structs.astuple(health),
        )
        for endpoint_id, health in healths.items()
    ]
    connection.fetch_batch(_HEALTH_COLUMNS, rows, _SAVE_HEALTH)


def save_statistics(
    connection: Connection, healths: Mapping[str, EndpointHealth], now: float, delivered: Mapping[str, int]
) -> None:
    """Run `save_health` for only the fields that a success changes on an endpoint that is not failing."""
    rows = [
        (
            endpoint_id,
            now,
            delivered.get(endpoint_id, 0),
            health.successes,
            health.success_rate,
            health.latency_ms,
            health.public_host,
            health.last_attempt_at,
        )
        for endpoint_id, health in healths.items()
    ]
    connection.fetch_batch(_STATISTICS_COLUMNS, rows, _SAVE_STATISTICS)


def disable_endpoint(connection: Connection, endpoint_id: str, reason: str) -> None:
    connection.execute(
        t"""UPDATE endpoints SET state = 'disabled', disabled_reason = {reason}, revision = revision + 1
            WHERE id = {endpoint_id}"""
    )


def mark_lost_worker(connection: Connection, endpoint_ids: list[str], *, seen_at: float, now: float) -> None:
    """Mark the deliveries that a lost worker may have sent: those at each queue's head, queued by `seen_at`."""
    for endpoint_id in endpoint_ids:
        connection.execute(
            t"""UPDATE deliveries SET worker_lost_at = {seen_at} WHERE id IN (
                    SELECT d.id FROM {WAITING_SOURCE:raw} WHERE d.endpoint_id = {endpoint_id}
                        AND d.next_attempt_at <= {now} AND d.queued_at <= {seen_at + _CLOCK_TOLERANCE_SECONDS}
                    ORDER BY d.next_attempt_at LIMIT {_MAX_UNRECORDED_COUNT:raw})"""
        )


def cancel_batch(connection: Connection, endpoint_id: str, batch_size: int) -> bool:
    """Cancel up to `batch_size` waiting deliveries from the head of the queue, and return whether none is left."""
    due_at = connection.fetch_value(t"SELECT due_at FROM endpoints WHERE id = {endpoint_id}") or 0
    delivery_ids = connection.fetch_column(
        t"""SELECT d.id FROM {WAITING_SOURCE:raw} WHERE d.endpoint_id = {endpoint_id} AND d.next_attempt_at >= {due_at}
            ORDER BY d.next_attempt_at LIMIT {batch_size}"""
    )
    cancelled_count = connection.execute(
        t"UPDATE deliveries SET status = 'cancelled', next_attempt_at = NULL WHERE id IN ({delivery_ids:list})"
    )
    counts.add_counts(connection, {endpoint_id: Counter(pending=-cancelled_count, cancelled=cancelled_count)})
    _update_head(connection, endpoint_id, due_at)
    return cancelled_count < batch_size


def reschedule_retries(
    connection: Connection, endpoint_id: str, delivery_ids: list[str], schedule: Sequence[float], queued_before: float
) -> None:
    """Move the retries in `delivery_ids` to `schedule`. One that is past its end gets a final attempt immediately."""
    delay_cases = " ".join(f"WHEN {number} THEN {delay!r}" for number, delay in enumerate([0, *schedule]))
    due_times = connection.fetch_column(
        t"""UPDATE deliveries {counts.BY_PRIMARY_KEY:raw}
            SET next_attempt_at = queued_at + CASE attempt_count - exempt_attempts {delay_cases:raw} ELSE 0 END
            WHERE id IN ({delivery_ids:list}) AND queued_at <= {queued_before} RETURNING next_attempt_at"""
    )
    if due_times:
        _update_head(
            connection,
            endpoint_id,
            min(connection.fetch_value(t"SELECT due_at FROM endpoints WHERE id = {endpoint_id}"), *due_times),
        )


def _update_head(connection: Connection, endpoint_id: str, lower_bound: float) -> None:
    """Invalidate prefetch after one batch. `lower_bound` lets PostgreSQL skip earlier batches' dead entries."""
    connection.execute(t"{_UPDATE_HEAD:raw} {lower_bound}), revision = revision + 1 WHERE id = {endpoint_id}")
    connection.notify_workers()


def is_ahead_of_clock(db: Database) -> bool:
    """Detect a clock rollback cheaply: return whether any endpoint's next delivery was queued in the future."""
    with db.read(transaction=True) as connection:
        future = db.get_time() + _CLOCK_TOLERANCE_SECONDS
        query = t"""SELECT 1 FROM endpoints INDEXED BY endpoints_due
                    WHERE state = 'enabled' AND due_at > {future} AND {future} < (
                        SELECT d.queued_at FROM {WAITING_SOURCE:raw}
                        WHERE d.endpoint_id = endpoints.id AND d.next_attempt_at >= due_at
                        ORDER BY d.next_attempt_at LIMIT 1) LIMIT 1"""
        return connection.fetch_one(query) is not None


def adjust_for_clock_rollback(db: Database) -> None:
    """Restart the delays of deliveries and pauses whose start time is now in the future."""
    with db.read(transaction=True) as connection:
        future = db.get_time() + _CLOCK_TOLERANCE_SECONDS
        endpoint_ids = connection.fetch_column(
            t"""SELECT id FROM endpoints WHERE last_attempt_at > {future} OR (due_at IS NOT NULL AND EXISTS (
                    SELECT 1 FROM {WAITING_SOURCE:raw}
                    WHERE d.endpoint_id = endpoints.id AND d.next_attempt_at > {future} AND d.queued_at > {future}))"""
        )
    if not endpoint_ids:
        return
    with db.write() as connection:
        lock_endpoints(connection, endpoint_ids)
        now = db.get_time()
        connection.execute(
            t"""UPDATE deliveries INDEXED BY deliveries_waiting
                SET next_attempt_at = {now} + (next_attempt_at - queued_at), queued_at = {now}
                WHERE endpoint_id IN ({endpoint_ids:list}) AND next_attempt_at > {now} AND queued_at > {now}"""
        )
        connection.execute(
            t"""UPDATE endpoints SET paused_until = paused_until + ({now} - last_attempt_at),
                    throttled_until = throttled_until + ({now} - last_attempt_at), last_attempt_at = {now}
                WHERE id IN ({endpoint_ids:list}) AND last_attempt_at > {now}"""
        )
        invalidate_prefetch(connection, endpoint_ids)


def get_backlog(db: Database) -> Backlog:
    with db.read(transaction=True) as connection:
        rows = connection.fetch_all(
            t"""SELECT {STATUS:raw}, CASE WHEN paused_until > due_at THEN paused_until ELSE due_at END, pending_count
                FROM endpoints p WHERE due_at IS NOT NULL"""
        )
    pending_queues = [(due_at, count) for status, due_at, count in rows if status == "pending" and count]
    return Backlog(
        pending=sum(count for _, count in pending_queues),
        held=sum(count for status, _, count in rows if status == "held"),
        next_attempt_at=as_optional_datetime(min((due_at for due_at, _ in pending_queues), default=None)),
    )
