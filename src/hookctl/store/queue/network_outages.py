"""Detects and ends outages of a worker's network, in the transaction that records its attempts.

The state is in the store and keyed by the worker's host, so that it spans `--workers N` and runs from cron.
"""

import math
import socket
from collections.abc import Collection, Mapping, Sequence
from string.templatelib import Template
from typing import NamedTuple

from hookctl.core.deliveries import network_outage as rules
from hookctl.core.deliveries.failure import FailureKind
from hookctl.core.deliveries.health import EndpointHealth
from hookctl.core.deliveries.log_events import LogEvent
from hookctl.core.deliveries.network_outage import OutageCause
from hookctl.core.deliveries.outcome import Attempt, Random
from hookctl.core.events.event import ALERTS_ACCOUNT
from hookctl.core.status import NetworkOutage
from hookctl.core.times import as_datetime
from hookctl.store.db.connection import Connection
from hookctl.store.endpoints import HEALTH_COLUMNS
from hookctl.store.queue import counts, pending

_WITH_ENDPOINT = "unreachable_endpoints u CROSS JOIN endpoints p WHERE p.id = u.endpoint_id AND p.state = 'enabled'"
_IN_OUTAGE = "u.cause IS NOT NULL AND p.outage_since IS NOT NULL"
_UPSERT = """INSERT INTO unreachable_endpoints (endpoint_id, worker_host, since, failed_at, cause, responded_at)
    SELECT *, 0 FROM batch WHERE true ON CONFLICT (endpoint_id) DO UPDATE
    SET worker_host = excluded.worker_host, failed_at = excluded.failed_at, cause = excluded.cause"""
_UPSERT_COLUMNS = {"id": "TEXT", "worker_host": "TEXT", "since": "REAL", "failed_at": "REAL", "cause": "TEXT"}
_RESPONSE_RESOLUTION_SECONDS = 5.0  # limits how often a healthy worker rewrites `responded_at`


class _UnreachableEndpoint(NamedTuple):
    endpoint_id: str
    cause: OutageCause | None
    is_in_outage: bool
    responded_at: float


class OutageTracker:
    """One worker's view of its network. Only its store thread uses it."""

    def __init__(self) -> None:
        self._host = socket.gethostname()
        self._host_condition = _build_host_condition(self._host)
        self._responded_at = -math.inf
        self._endpoint_count = 0

    def track_attempts(
        self, connection: Connection, attempts: Sequence[Attempt], healths: Mapping[str, EndpointHealth], now: float
    ) -> list[LogEvent]:
        """Set `is_exempt` on `attempts`, whose endpoints are locked and have `healths`.

        Return a log event if an outage began or ended. The endpoints' rows may then have changed.
        """
        rows = connection.fetch_rows(
            _UnreachableEndpoint,
            t"""SELECT u.endpoint_id, u.cause, {_IN_OUTAGE:raw}, u.responded_at
                FROM {_WITH_ENDPOINT:raw} AND {self._host_condition}""",
        )
        cause = next((row.cause for row in rows if row.is_in_outage), None)
        log_events = []
        if has_response := any(rules.ends_outage(attempt.outcome, cause) for attempt in attempts):
            self._responded_at = now
            if cause:
                log_events.append(_end_outage(connection, [row.endpoint_id for row in rows], now))
            elif any(row.responded_at < now - _RESPONSE_RESOLUTION_SECONDS for row in rows):
                self._record_response(connection, now)
        tracked_ids = {row.endpoint_id for row in rows}
        if tracked_ids:
            responding_ids = {attempt.endpoint for attempt in attempts if attempt.outcome.status_code is not None}
            _delete_rows(connection, responding_ids & tracked_ids)
        failures = [attempt for attempt in attempts if attempt.outcome.error and rules.is_unreachable(attempt.outcome)]
        if not failures:
            return log_events

        ongoing_cause = cause = None if has_response else cause
        if any(attempt.outcome.error_kind is FailureKind.PROXY_UNAVAILABLE for attempt in failures):
            cause = "proxy"
        suspects = [
            attempt
            for attempt in failures
            if attempt.endpoint in healths
            and (cause or attempt.endpoint in tracked_ids or _was_succeeding(healths[attempt.endpoint]))
        ]
        self._save_failures(connection, suspects, cause, now)
        if suspects and not cause and self._has_enough_evidence(connection, now):
            cause = "network"
            self._save_failures(connection, failures, cause, now)
        if cause and not ongoing_cause:
            log_events.append(self._begin_outage(connection, cause, tracked_ids, now))
        for attempt in failures:
            attempt.is_exempt = cause is not None
        self._endpoint_count = len(tracked_ids | {attempt.endpoint for attempt in failures})
        return log_events

    def pause_endpoint(self, health: EndpointHealth, now: float, random: Random) -> None:
        """After an exempt attempt, pause its endpoint until the next probe."""
        outage_seconds = now - (health.outage_since or now)
        health.enter_outage(now, rules.compute_probe_interval(outage_seconds, self._endpoint_count, random))

    def _record_response(self, connection: Connection, now: float) -> None:
        """Record a response, and drop endpoints that were unreachable for a whole window while others responded."""
        window_start = now - rules.WINDOW_SECONDS
        connection.execute(t"DELETE FROM unreachable_endpoints WHERE since < {window_start} AND {self._host_condition}")
        connection.execute(t"UPDATE unreachable_endpoints SET responded_at = {now} WHERE {self._host_condition}")

    def _save_failures(
        self, connection: Connection, failures: Sequence[Attempt], cause: OutageCause | None, now: float
    ) -> None:
        latest_first = sorted(failures, key=lambda attempt: attempt.outcome.at, reverse=True)
        first_failures = {attempt.endpoint: attempt.outcome.at for attempt in latest_first}
        rows = [(endpoint_id, self._host, since, now, cause) for endpoint_id, since in sorted(first_failures.items())]
        connection.fetch_batch(_UPSERT_COLUMNS, rows, _UPSERT)

    def _has_enough_evidence(self, connection: Connection, now: float) -> bool:
        if abs(now - self._responded_at) < rules.CONCURRENT_SECONDS:
            return False
        window_start = now - rules.WINDOW_SECONDS
        failed = connection.fetch_all(
            t"""SELECT p.public_host, p.account FROM {_WITH_ENDPOINT:raw} AND {self._host_condition}
                AND p.public_host IS NOT NULL AND u.failed_at >= {window_start} AND u.responded_at <= {window_start}"""
        )
        failed_hosts = {host for host, _ in failed}
        if len(failed_hosts) < rules.MIN_HOST_COUNT:
            return False
        hosts = _list_succeeding(connection, "public_host", rules.HOST_THRESHOLD)
        accounts = _list_succeeding(connection, "account", rules.ACCOUNT_THRESHOLD)
        return rules.has_enough_evidence(failed_hosts, {account for _, account in failed}, hosts, accounts)

    def _begin_outage(
        self, connection: Connection, cause: OutageCause, endpoint_ids: Collection[str], now: float
    ) -> LogEvent:
        """Start an outage, and refund the attempts that `endpoint_ids` failed before it was detected."""
        healths = _lock_healths(connection, endpoint_ids)
        update = t"""UPDATE unreachable_endpoints SET cause = {cause} WHERE endpoint_id IN ({healths:list})
            RETURNING endpoint_id, since"""
        for endpoint_id, since in connection.fetch_all(update):
            _exempt_past_attempts(connection, endpoint_id, since, now)
            healths[endpoint_id].clear_failures()
            healths[endpoint_id].enter_outage(now, rules.MIN_PROBE_INTERVAL_SECONDS)
        pending.invalidate_prefetch(connection, healths)
        pending.save_health(connection, healths, now)
        outage = NetworkOutage(host=self._host, cause=cause, since=as_datetime(now), endpoints=len(endpoint_ids))
        message = f"Network outage: {outage.describe_cause()}. Failed attempts consume no retries until it ends."
        return LogEvent("network.outage", message, {"cause": cause})


def is_in_outage(connection: Connection) -> bool:
    host_condition = _build_host_condition(socket.gethostname())
    query = t"SELECT 1 FROM {_WITH_ENDPOINT:raw} AND {_IN_OUTAGE:raw} AND {host_condition} LIMIT 1"
    return connection.fetch_one(query) is not None


def list_outages(connection: Connection) -> list[NetworkOutage]:
    """List the outages, except those with no pending delivery, which no probe could end."""
    rows = connection.fetch_all(
        f"""SELECT u.worker_host, max(u.cause), min(u.since), count(*) FROM {_WITH_ENDPOINT} AND {_IN_OUTAGE}
            GROUP BY u.worker_host HAVING count(p.due_at) > 0 ORDER BY u.worker_host"""
    )
    return [
        NetworkOutage(host=host, cause=cause, since=as_datetime(since), endpoints=endpoint_count)
        for host, cause, since, endpoint_count in rows
    ]


def _build_host_condition(host: str) -> Template:
    """Match the rows of `host`, and of hosts with no worker, because a restarted container has a new host name."""
    return t"(worker_host = {host} OR worker_host NOT IN (SELECT host FROM workers))"


def _was_succeeding(health: EndpointHealth) -> bool:
    return health.public_host is not None and health.failing_since is None


def _list_succeeding(connection: Connection, column: str, limit: int) -> list[str]:
    """List the values of `column` for succeeding endpoints. Skip alert endpoints, which are idle until a failure."""
    return connection.fetch_column(
        t"""SELECT DISTINCT {column:raw} FROM endpoints
            WHERE state = 'enabled' AND public_host IS NOT NULL AND account != {ALERTS_ACCOUNT}
                AND (failing_since IS NULL OR id IN (SELECT endpoint_id FROM unreachable_endpoints)) LIMIT {limit}"""
    )


def _end_outage(connection: Connection, endpoint_ids: Collection[str], now: float) -> LogEvent:
    """End the outage. Its rows remain for one window, so that a false positive does not repeat immediately."""
    healths = _lock_healths(connection, endpoint_ids)
    for health in healths.values():
        health.leave_outage(now)
    pending.save_health(connection, healths, now)
    _delete_rows(connection, [endpoint_id for endpoint_id, health in healths.items() if not _was_succeeding(health)])
    connection.execute(
        t"""UPDATE unreachable_endpoints SET cause = NULL, since = {now}, responded_at = {now}
            WHERE endpoint_id IN ({healths:list})"""
    )
    connection.notify_workers()
    return LogEvent("network.restored", "The network outage has ended, and the affected deliveries are due now.")


def _lock_healths(connection: Connection, endpoint_ids: Collection[str]) -> dict[str, EndpointHealth]:
    """Lock `endpoint_ids` after the batch's own endpoints. If two workers deadlock as a result, one retries."""
    query = t"SELECT id, {HEALTH_COLUMNS:raw} FROM endpoints WHERE id IN ({endpoint_ids:list}) ORDER BY id FOR UPDATE"
    return {endpoint_id: EndpointHealth(*columns) for endpoint_id, *columns in connection.fetch_all(query)}


def _delete_rows(connection: Connection, endpoint_ids: Collection[str]) -> None:
    if endpoint_ids:
        connection.execute(t"DELETE FROM unreachable_endpoints WHERE endpoint_id IN ({endpoint_ids:list})")


def _exempt_past_attempts(connection: Connection, endpoint_id: str, since: float, now: float) -> None:
    """Make the deliveries that failed from `since` on due, even if they were abandoned, and refund those attempts."""
    failed = t"endpoint_id = {endpoint_id} AND last_attempt_at >= {since} AND last_status_code IS NULL"
    delivery_ids = connection.fetch_column(
        t"""SELECT id FROM {pending.WAITING_SOURCE:raw} WHERE {failed} AND next_attempt_at >= {since}
            UNION ALL SELECT id FROM deliveries INDEXED BY deliveries_dead WHERE {failed} AND status = 'abandoned'
                AND status != 'pending' AND status != 'delivered' AND status != 'cancelled' AND superseded = 0"""
    )
    with counts.track_changes(connection, delivery_ids):
        connection.execute(
            t"""UPDATE deliveries SET status = 'pending', queued_at = {now}, next_attempt_at = {now},
                    exempt_attempts = exempt_attempts + (SELECT count(*) FROM attempts a WHERE a.at >= {since}
                        AND a.delivery_id = deliveries.id)
                WHERE id IN ({delivery_ids:list})"""
        )
