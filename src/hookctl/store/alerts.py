"""Alerts: events in the reserved account, emitted in the same transaction as the change that they report."""

import hashlib
from collections.abc import Sequence

import msgspec

from hookctl.core.deliveries.health import DEAD_LETTER_ALERT_INTERVAL_SECONDS, EndpointHealth
from hookctl.core.deliveries.log_events import LogEvent
from hookctl.core.deliveries.transitions import Alert, build_dead_letter_alerts
from hookctl.core.events.event import ALERTS_ACCOUNT, ValidatedEvent
from hookctl.store.db.database import Database
from hookctl.store.endpoints import HEALTH_COLUMNS
from hookctl.store.queue import ingestion, pending


def emit_overdue_alerts(db: Database, due_at: float | None, *, flush: bool) -> list[LogEvent]:
    """Emit the dead-letter alerts whose interval has elapsed. `flush` emits all of them, for a worker's shutdown."""
    cutoff_time = float("inf") if flush else db.get_time() - DEAD_LETTER_ALERT_INTERVAL_SECONDS
    overdue = t"FROM endpoints WHERE unreported_dead > 0 AND dead_reported_at <= {cutoff_time}"
    with db.read() as connection:
        if not connection.fetch_one(t"SELECT 1 {overdue} LIMIT 1"):
            return []
    with db.write() as connection:
        rows = connection.fetch_all(t"SELECT id, {HEALTH_COLUMNS:raw} {overdue} ORDER BY id FOR UPDATE")
        now = db.get_time()
        health_by_endpoint = {endpoint_id: EndpointHealth(*health_values) for endpoint_id, *health_values in rows}
        alerts = [
            alert
            for endpoint_id, health in health_by_endpoint.items()
            for alert in build_dead_letter_alerts(endpoint_id, health, now, flush=True)
        ]
        pending.save_health(connection, health_by_endpoint, now)
        return emit_endpoint_alerts(db, alerts, due_at)


def emit_endpoint_alerts(db: Database, alerts: Sequence[Alert], due_at: float | None) -> list[LogEvent]:
    if not alerts:
        return []
    with db.write() as connection:
        endpoint_ids = [alert.endpoint for alert in alerts]
        rows = connection.fetch_all(t"SELECT id, account, name, shown FROM endpoints WHERE id IN ({endpoint_ids:list})")
        endpoints = {endpoint_id: values for endpoint_id, *values in rows}
        log_events = []
        for alert in alerts:
            account, name, masked_json = endpoints[alert.endpoint]
            message = f"{f'{account}/{name}' if name else alert.endpoint} {alert.message}"
            url = msgspec.json.decode(masked_json)["url"]
            details = {"endpoint": alert.endpoint, "account": account, "name": name, "url": url, **alert.details}
            log_events.append(LogEvent(alert.type, message, details))
        # Skip the endpoints of `ALERTS_ACCOUNT`: a failing one would cause a feedback loop of alerts.
        emit_alerts(db, [event for event in log_events if event.details["account"] != ALERTS_ACCOUNT], due_at)
    return log_events


def emit_alerts(db: Database, log_events: Sequence[LogEvent], due_at: float | None) -> None:
    """Emit `log_events` as alerts. This locks an account out of order, so workers may deadlock; one then retries."""
    if log_events:
        ingestion.emit_events(db, list(map(_build_alert_event, log_events)), due_at=due_at)


def _build_alert_event(log_event: LogEvent) -> ValidatedEvent:
    """Build an event with the endpoint or outbox as its resource, so that a receiver can order it by `sequence`."""
    details = log_event.details
    resource = details.get("endpoint") or _build_outbox_resource(details["source"], details["table"])
    return ValidatedEvent(
        log_event.name, msgspec.json.encode({**details, "message": log_event.message}), ALERTS_ACCOUNT, resource
    )


def _build_outbox_resource(source: str, table: str) -> str:
    """Return an outbox's resource name. `source` is hashed, since it may be too long or have invalid characters."""
    return f"outbox:{table}:{hashlib.sha256(source.encode(errors='replace')).hexdigest()[:12]}"
