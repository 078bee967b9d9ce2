"""The metrics that `status` reports. They are read from the endpoints' counters, never from the deliveries."""

from typing import NamedTuple

from hookctl.core.deliveries.health import SELF_DISABLED, EndpointHealth
from hookctl.core.status import Status, TroubledEndpoint, Worker, compute_service_lag
from hookctl.core.times import as_datetime, as_optional_datetime
from hookctl.store import liveness, outboxes
from hookctl.store.db.connection import Connection
from hookctl.store.db.database import Database
from hookctl.store.endpoints import HEALTH_COLUMNS, decode_settings
from hookctl.store.inbox import health as inbox_health
from hookctl.store.queue import counts, network_outages
from hookctl.store.queue.pending import STATUS

_RECENT_SECONDS = 86400
_IS_SELF_DISABLED = f"coalesce(disabled_reason, '') IN ({', '.join(f"'{reason}'" for reason in SELF_DISABLED)})"
_DELIVERY_AGGREGATES = {
    **{status: f"sum(pending_count) FILTER (WHERE {STATUS} = '{status}')" for status in ("pending", "held")},
    **{status: f"sum({status}_count)" for status in ("delivered", "failed", "abandoned", "cancelled")},
}
_AGGREGATES = _DELIVERY_AGGREGATES | {
    "dead": "sum(dead_count)",
    "enabled": "count(*) FILTER (WHERE state = 'enabled')",
    "disabled": "count(*) FILTER (WHERE state IN ('disabled', 'unverified'))",
    "failing": "count(failing_since) FILTER (WHERE state = 'enabled')",
    "self_disabled": f"count(*) FILTER (WHERE state = 'disabled' AND {_IS_SELF_DISABLED})",
    "unverified": "count(due_at) FILTER (WHERE state = 'unverified' AND challenge_at IS NULL)",
    "successes": "sum(successes)",
    "failures": "sum(failures)",
}


class _EndpointStatusRow(NamedTuple):
    id: str
    account: str
    name: str | None
    state: str
    disabled_reason: str | None
    success_rate: float
    latency_ms: float
    pending_count: int
    failing_since: float | None
    paused_until: float
    last_error: str | None


def get_status(db: Database, max_worst_endpoints: int) -> Status:
    exists = db.has_store()
    workers = liveness.check_workers(db)
    with db.read() as connection:
        now = db.get_time()
        since = now - _RECENT_SECONDS
        recent_dead = counts.build_recent_dead_query(since)
        # One statement, so that the counts are consistent while workers are writing.
        [(due_at, recent_dead_count, paused_count, *total_values)] = connection.fetch_all(
            t"""SELECT min(due_at) FILTER (WHERE state = 'enabled'),
                    sum({recent_dead}) FILTER (WHERE dead_count > 0 AND state != 'deleted'),
                    count(*) FILTER (WHERE state = 'enabled' AND paused_until > {now}),
                    {", ".join(_AGGREGATES.values()):raw} FROM endpoints p"""
        )
        totals = {name: int(value or 0) for name, value in zip(_AGGREGATES, total_values, strict=True)}
        return Status(
            store=db.location,
            exists=exists,
            moved_to=connection.get_meta("migrated_to"),
            deliveries={status: totals[status] for status in _DELIVERY_AGGREGATES},
            endpoints={"enabled": totals["enabled"], "disabled": totals["disabled"]},
            dead_letters=totals["dead"],
            recent_dead_letters=int(recent_dead_count or 0),
            oldest_due_seconds=None if due_at is None or due_at > now else round(now - due_at, 3),
            own_lag_seconds=_compute_max_lag(
                connection, now, db.config.status_lag_sample_size, has_workers=bool(workers.live)
            ),
            workers=workers.live,
            lost_workers=workers.lost,
            attempts={"succeeded": totals["successes"], "failed": totals["failures"]},
            failing_endpoints=totals["failing"],
            paused_endpoints=paused_count,
            self_disabled_endpoints=totals["self_disabled"],
            unverified_endpoints=totals["unverified"],
            worst_endpoints=_fetch_worst_endpoints(connection, max_worst_endpoints, now),
            outboxes=outboxes.fetch_outboxes(connection, now),
            network_outages=network_outages.list_outages(connection),
            failed_forwards=inbox_health.get_failed_forwards(connection, since=since),
            due_forwards=inbox_health.list_due_forwards(connection, now),
            write_failure=workers.write_failure,
        )


def list_live_workers(db: Database) -> list[Worker]:
    return liveness.list_running_workers(db)


def _compute_max_lag(connection: Connection, now: float, sample_size: int, *, has_workers: bool) -> float | None:
    """Return the greatest service lag of any due endpoint in seconds, or None if none is due."""

    def fetch_lags(due_cutoff: float, limit_clause: str = "") -> list[float]:
        rows = connection.fetch_all(
            t"""SELECT due_at, owner IS NOT NULL, settings, {HEALTH_COLUMNS:raw} FROM endpoints INDEXED BY endpoints_due
                WHERE state = 'enabled' AND due_at <= {due_cutoff} AND paused_until <= {now}
                ORDER BY due_at {limit_clause:raw}"""
        )
        return [
            compute_service_lag(
                due_at,
                EndpointHealth(*health),
                decode_settings(settings),
                now,
                leased=is_leased,
                has_workers=has_workers,
            )
            for due_at, is_leased, settings, *health in rows
        ]

    lags = fetch_lags(now, f"LIMIT {sample_size:d}")
    # An endpoint's lag is at most the time that it is overdue, so the oldest sample excludes most other endpoints.
    if len(lags) == sample_size:
        lags += fetch_lags(now - max(*lags, 0) - 0.001)  # 1 ms excludes one import's endpoints, which share a `due_at`
    return round(max(*lags, 0), 3) if lags else None


def _fetch_worst_endpoints(connection: Connection, limit: int, now: float) -> list[TroubledEndpoint]:
    order = t"{_IS_SELF_DISABLED:raw} DESC, failing_since IS NULL, success_rate, id"
    rows = connection.fetch_rows(
        _EndpointStatusRow,
        t"""SELECT {", ".join(_EndpointStatusRow._fields):raw}
            FROM (SELECT * FROM endpoints WHERE state != 'deleted' AND (
                      state != 'enabled' OR failing_since IS NOT NULL OR success_rate < 0.99 OR paused_until > {now})
                  ORDER BY {order} LIMIT {limit}) p
            ORDER BY {order}""",
    )
    return [
        TroubledEndpoint(
            id=row.id,
            account=row.account,
            name=row.name,
            status="enabled" if row.state == "enabled" else "disabled",
            disabled_reason=row.state if row.state == "unverified" else row.disabled_reason,
            success_rate=round(row.success_rate, 4),
            latency_ms=round(row.latency_ms, 3),
            waiting=row.pending_count,
            failing_since=as_optional_datetime(row.failing_since),
            paused_until=as_datetime(row.paused_until) if row.state == "enabled" and row.paused_until > now else None,
            last_error=row.last_error,
        )
        for row in rows
    ]
