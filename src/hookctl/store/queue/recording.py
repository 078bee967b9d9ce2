"""Records attempts in one transaction: their history, their deliveries' status and their endpoints' health.

Most attempts are first attempts that succeeded at a healthy endpoint. `_record_first_successes` writes those with a few
narrow statements. `_AttemptBatch` handles any attempt, and gives the same result for those.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from hookctl.core.deliveries.health import EndpointHealth
from hookctl.core.deliveries.log_events import LogEvent
from hookctl.core.deliveries.outcome import Attempt, Random, compute_next_state
from hookctl.core.deliveries.transitions import (
    Alert,
    StoredDelivery,
    build_dead_letter_alerts,
    reconcile_attempt,
    update_endpoint_health,
)
from hookctl.store import alerts
from hookctl.store.db.connection import Connection, Row
from hookctl.store.db.database import Database
from hookctl.store.endpoints import HEALTH_COLUMNS, decode_settings
from hookctl.store.queue import activity, counts, pending
from hookctl.store.queue.network_outages import OutageTracker

_DELIVERY_COLUMNS = {
    "id": "TEXT",
    "number": "INTEGER",
    "status": "TEXT",
    "at": "REAL",
    "status_code": "INTEGER",
    "error": "TEXT",
    "error_kind": "TEXT",
    "queued_at": "REAL",
    "next_attempt_at": "REAL",
}
# A failover may have lost attempts, so `attempt_count` jumps to the attempt's number and never reuses one.
_SAVE_DELIVERIES = """
    UPDATE deliveries SET status = batch.status, last_attempt_at = batch.at,
        attempt_count = CASE WHEN attempt_count < batch.number THEN batch.number ELSE attempt_count + 1 END,
        last_status_code = batch.status_code, last_error = batch.error, last_error_kind = batch.error_kind,
        queued_at = batch.queued_at, next_attempt_at = batch.next_attempt_at
    FROM batch WHERE deliveries.id = batch.id"""
_SUCCESS_COLUMNS = (
    "delivery_id, number, worker, at, duration_ms, status_code, response, dns_ms, connect_ms, tls_ms, wait_ms"
)
_ATTEMPT_COLUMNS = f"{_SUCCESS_COLUMNS}, error, error_kind, refused_address, retry_at"
# A success changes only the statistics of such an endpoint: it ends no failure or outage, and causes no alert.
_IS_HEALTHY = "failing_since IS NULL AND outage_since IS NULL AND alerted = 0 AND unreported_dead = 0"
# Unlike `status = 'pending'`, this matches no partial index, which the planner could prefer to the primary key.
_IS_PENDING = "deliveries.status || '' = 'pending'"

type _AttemptsByEndpoint = dict[str, list[Attempt]]


class _LockedEndpoint(NamedTuple):
    id: str
    account: str
    owner: int | None
    revision: int
    state: str
    settings_json: str


def record_attempts(
    db: Database,
    worker_id: int,
    attempts: Sequence[Attempt],
    random: Random,
    outages: OutageTracker,
    *,
    alerts_due_at: float | None,
) -> list[LogEvent]:
    """Record `attempts`, set their `status`, `next_attempt_at` and `account`, and return the resulting log events.

    It is idempotent, so it can be repeated after a commit in doubt.
    """
    by_endpoint: _AttemptsByEndpoint = {}
    other_endpoint_ids = set()  # those with an attempt that is not a first success
    for attempt in attempts:
        by_endpoint.setdefault(attempt.endpoint, []).append(attempt)
        attempt.is_exempt = False  # an earlier call may have been rolled back
        if attempt.number != 1 or attempt.outcome.kind != "success":
            other_endpoint_ids.add(attempt.endpoint)
    # Emits wait for the write lock, so build the rows first. In id order, SQLite appends them.
    success_rows = [
        _build_success_row(attempt, worker_id)
        for attempt in sorted(attempts, key=attrgetter("delivery"))
        if attempt.endpoint not in other_endpoint_ids
    ]
    activity_rows = activity.build_activity_rows(attempts)

    with db.write() as connection:
        pending.lock_endpoints(connection, by_endpoint)
        if _is_recorded(connection, worker_id, attempts[0]):
            return []
        now = db.get_time()
        endpoints, healths = _read_endpoints(connection, other_endpoint_ids)
        log_events = outages.track_attempts(connection, attempts, healths, now)
        successes = {key: group for key, group in by_endpoint.items() if key not in other_endpoint_ids}
        recorded_ids = _record_first_successes(connection, worker_id, successes, success_rows, now)
        if log_events or len(recorded_ids) < len(successes):
            endpoints, healths = _read_endpoints(connection, by_endpoint.keys() - recorded_ids)

        others = {key: group for key, group in by_endpoint.items() if key not in recorded_ids}
        batch = _AttemptBatch(connection, worker_id, now, random, outages, _read_exempt_counts(connection, others))
        for endpoint in endpoints:
            batch.add_endpoint(endpoint, healths[endpoint.id], others.pop(endpoint.id))
        for attempt in chain.from_iterable(others.values()):  # their endpoints were erased or pruned
            batch.discard_attempt(attempt)
        batch.save_rows(healths)

        if batch.discarded_ids:
            stored_attempts = (attempt for attempt in attempts if attempt.delivery not in batch.discarded_ids)
            activity_rows = activity.build_activity_rows(stored_attempts)
        activity.save_activity(connection, activity_rows)
        return log_events + alerts.emit_endpoint_alerts(db, batch.alerts, alerts_due_at)


def _record_first_successes(
    connection: Connection, worker_id: int, by_endpoint: _AttemptsByEndpoint, rows: list[Row], now: float
) -> Collection[str]:
    """Record the attempts of the endpoints that are healthy, leased and unchanged, and return those endpoints' ids.

    Every attempt in `by_endpoint` is a successful first attempt, and `rows` has its `_SUCCESS_COLUMNS`.
    """
    if not by_endpoint:
        return ()
    healths = {}
    delivered = {}
    for (
        endpoint_id,
        account,
        revision,
        successes,
        failures,
        success_rate,
        latency_ms,
        public_host,
    ) in connection.fetch_all_packed(
        8,
        t"""SELECT id, account, revision, successes, failures, success_rate, latency_ms, public_host FROM endpoints
                WHERE id IN ({by_endpoint:list}) AND owner + 0 = {worker_id} AND {_IS_HEALTHY:raw}""",
    ):
        health = EndpointHealth(
            successes=successes,
            failures=failures,
            success_rate=success_rate,
            latency_ms=latency_ms,
            public_host=public_host,
        )
        for attempt in by_endpoint[endpoint_id]:
            if attempt.revision != revision:
                break
            health.record_attempt(attempt)
            attempt.account = account
            attempt.status = "delivered"
            attempt.next_attempt_at = None
        else:
            healths[endpoint_id] = health
            delivered[endpoint_id] = len(by_endpoint[endpoint_id])
    if len(healths) < len(by_endpoint):
        included_ids = {attempt.delivery for endpoint_id in healths for attempt in by_endpoint[endpoint_id]}
        rows = [row for row in rows if row[0] in included_ids]

    connection.insert_rows("attempts", _SUCCESS_COLUMNS, rows)
    delivery_ids = [row[0] for row in rows]
    updated_count = connection.execute(
        t"""UPDATE deliveries SET status = 'delivered', attempt_count = attempt_count + 1, queued_at = {now},
                next_attempt_at = NULL, last_error = NULL, last_error_kind = NULL,
                (last_attempt_at, last_status_code) = (SELECT a.at, a.status_code FROM attempts a
                    WHERE a.delivery_id = deliveries.id AND a.number = 1 AND a.worker = {worker_id})
            WHERE id IN ({delivery_ids:list}) AND {_IS_PENDING:raw}"""
    )
    if updated_count < len(rows):
        delivered = _count_updated(connection, delivery_ids, now)
    pending.save_statistics(connection, healths, now, delivered)
    return healths


def _read_endpoints(
    connection: Connection, endpoint_ids: Collection[str]
) -> tuple[list[_LockedEndpoint], dict[str, EndpointHealth]]:
    query = t"""SELECT id, account, owner, revision, state, settings, {HEALTH_COLUMNS:raw} FROM endpoints
        WHERE id IN ({endpoint_ids:list}) ORDER BY id"""
    rows = connection.fetch_all(query) if endpoint_ids else []
    width = len(_LockedEndpoint._fields)
    return [_LockedEndpoint._make(row[:width]) for row in rows], {row[0]: EndpointHealth(*row[width:]) for row in rows}


def _read_exempt_counts(connection: Connection, by_endpoint: _AttemptsByEndpoint) -> dict[str, int]:
    """Read `exempt_attempts` for failed retries. Only they need a schedule index, so prefetch omits the column."""
    attempts = chain.from_iterable(by_endpoint.values())
    retry_ids = [attempt.delivery for attempt in attempts if attempt.number > 1 and attempt.outcome.kind == "transient"]
    query = t"SELECT id, exempt_attempts FROM deliveries WHERE id IN ({retry_ids:list}) AND exempt_attempts > 0"
    return dict(connection.fetch_all(query)) if retry_ids else {}


def _count_updated(connection: Connection, delivery_ids: list[str], now: float) -> dict[str, int]:
    """Count by endpoint those of `delivery_ids` that were updated at `now`. A failover may have lost the others."""
    query = t"SELECT endpoint_id FROM deliveries WHERE id IN ({delivery_ids:list}) AND queued_at = {now}"
    return Counter(connection.fetch_column(query))


def _build_success_row(attempt: Attempt, worker_id: int) -> Row:
    outcome = attempt.outcome
    timings = outcome.timings
    return (
        attempt.delivery,
        attempt.number,
        worker_id,
        outcome.at,
        outcome.duration_ms,
        outcome.status_code,
        outcome.response or None,
        timings.dns_ms,
        timings.connect_ms,
        timings.tls_ms,
        timings.wait_ms,
    )


def _is_recorded(connection: Connection, worker_id: int, attempt: Attempt) -> bool:
    query = t"""SELECT 1 FROM attempts
        WHERE delivery_id = {attempt.delivery} AND number = {attempt.number} AND worker = {worker_id}"""
    return connection.fetch_one(query) is not None


class _AttemptBatch:
    """Applies attempts of any kind to their deliveries and endpoints, and collects the rows to write."""

    def __init__(
        self,
        connection: Connection,
        worker_id: int,
        now: float,
        random: Random,
        outages: OutageTracker,
        exempt_counts: dict[str, int],
    ) -> None:
        self._connection = connection
        self._worker_id = worker_id
        self._now = now
        self._random = random
        self._outages = outages
        self._exempt_counts = exempt_counts
        self._attempts: list[Attempt] = []  # those to store
        self._untracked_attempts: list[Attempt] = []  # of pending deliveries that stay pending or become delivered
        self._tracked_attempts: list[Attempt] = []  # of other changed deliveries, which need `counts.track_changes`
        self._outdated_endpoint_ids: set[str] = set()
        self.discarded_ids: set[str] = set()
        self.alerts: list[Alert] = []

    def add_endpoint(self, endpoint: _LockedEndpoint, health: EndpointHealth, attempts: list[Attempt]) -> None:
        endpoint_id, account, owner, revision, state, settings_json = endpoint
        settings = decode_settings(settings_json)
        is_leased = owner == self._worker_id
        is_enabled = state == "enabled"
        # If the lease and the revision are unchanged, no other writer has changed these deliveries.
        unverified_ids = [attempt.delivery for attempt in attempts if not is_leased or attempt.revision != revision]
        stored = self._fetch_stored_deliveries(unverified_ids) if unverified_ids else {}
        for attempt in attempts:
            attempt.account = account
            if stored.get(attempt.delivery, True) is None:
                self.discard_attempt(attempt)
                continue
            health.record_attempt(attempt)
            if attempt.is_exempt:  # only the endpoint's pause delays it, so it is due when the outage ends
                attempt.status = "pending"
                attempt.next_attempt_at = self._now
                self._outages.pause_endpoint(health, self._now, self._random)
            else:
                health.leave_outage(self._now)
                number = max(attempt.number - self._exempt_counts.get(attempt.delivery, 0), 1)
                attempt.status, attempt.next_attempt_at = compute_next_state(
                    attempt.outcome, number, settings.retry_schedule, self._now, self._random
                )
            if attempt.delivery not in stored or reconcile_attempt(attempt, stored[attempt.delivery], leased=is_leased):
                is_dead = attempt.status in ("failed", "abandoned")
                is_tracked = is_dead or attempt.delivery in stored
                (self._tracked_attempts if is_tracked else self._untracked_attempts).append(attempt)
                health.unreported_dead += is_dead
            else:
                self._connection.execute(
                    t"""UPDATE deliveries SET attempt_count =
                            CASE WHEN attempt_count < {attempt.number} THEN {attempt.number} ELSE attempt_count + 1 END
                        WHERE id = {attempt.delivery}"""
                )
            self._attempts.append(attempt)
            affects_health = is_leased and attempt.revision >= health.since_revision and not attempt.is_exempt
            if affects_health and (
                alert := update_endpoint_health(attempt, health, settings, self._now, enabled=is_enabled)
            ):
                self.alerts.append(alert)
                if reason := alert.details.get("reason"):
                    is_enabled = False
                    pending.disable_endpoint(self._connection, endpoint_id, reason)
        self.alerts += build_dead_letter_alerts(endpoint_id, health, self._now)
        if not is_leased:  # the current lease holder may have prefetched these deliveries
            self._outdated_endpoint_ids.add(endpoint_id)

    def discard_attempt(self, attempt: Attempt) -> None:
        """Store no part of `attempt`, whose delivery was erased or pruned."""
        reconcile_attempt(attempt, None, leased=False)
        self.discarded_ids.add(attempt.delivery)

    def save_rows(self, healths: dict[str, EndpointHealth]) -> None:
        connection = self._connection
        connection.insert_rows("attempts", _ATTEMPT_COLUMNS, list(map(self._build_attempt_row, self._attempts)))
        rows = list(map(self._build_delivery_row, self._untracked_attempts))
        successes = [attempt for attempt in self._untracked_attempts if attempt.status == "delivered"]
        delivered: dict[str, int] = Counter([attempt.endpoint for attempt in successes])
        if connection.execute_batch(_DELIVERY_COLUMNS, rows, f"{_SAVE_DELIVERIES} AND {_IS_PENDING}") < len(rows):
            delivered = _count_updated(connection, [attempt.delivery for attempt in successes], self._now)
        if rows := list(map(self._build_delivery_row, self._tracked_attempts)):
            with counts.track_changes(connection, [attempt.delivery for attempt in self._tracked_attempts]):
                connection.fetch_batch(_DELIVERY_COLUMNS, rows, _SAVE_DELIVERIES)
        if exempt_ids := [attempt.delivery for attempt in self._attempts if attempt.is_exempt]:
            connection.execute(
                t"UPDATE deliveries SET exempt_attempts = exempt_attempts + 1 WHERE id IN ({exempt_ids:list})"
            )
        pending.save_health(connection, healths, self._now, self._outdated_endpoint_ids, delivered)

    def _fetch_stored_deliveries(self, delivery_ids: list[str]) -> dict[str, StoredDelivery | None]:
        """Return each delivery's stored state by id, or None if it was pruned or erased."""
        columns = ", ".join(StoredDelivery._fields)
        rows = self._connection.fetch_all(t"SELECT id, {columns:raw} FROM deliveries WHERE id IN ({delivery_ids:list})")
        stored = {delivery_id: StoredDelivery(*values) for delivery_id, *values in rows}
        return {delivery_id: stored.get(delivery_id) for delivery_id in delivery_ids}

    def _build_delivery_row(self, attempt: Attempt) -> Row:
        outcome = attempt.outcome
        return (
            attempt.delivery,
            attempt.number,
            attempt.status,
            outcome.at,
            outcome.status_code,
            outcome.error,
            outcome.error_kind,
            self._now,
            attempt.next_attempt_at,
        )

    def _build_attempt_row(self, attempt: Attempt) -> Row:
        outcome = attempt.outcome
        failure_values = outcome.error, outcome.error_kind, outcome.refused_address, attempt.next_attempt_at
        return _build_success_row(attempt, self._worker_id) + failure_values
