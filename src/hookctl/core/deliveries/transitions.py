"""The effects of a recorded attempt: its delivery's status, its endpoint's health, and the resulting alerts."""

from typing import Any, NamedTuple

import msgspec

from hookctl.core.deliveries.health import DEAD_LETTER_ALERT_INTERVAL_SECONDS, EndpointHealth
from hookctl.core.deliveries.outcome import DEFAULT_SCHEDULE, Attempt
from hookctl.core.endpoints.settings import Settings
from hookctl.core.formatting import format_count
from hookctl.core.times import format_rfc3339


class Alert(msgspec.Struct):
    type: str
    endpoint: str
    message: str  # a predicate, displayed after the endpoint's name
    details: dict[str, Any] = {}


class StoredDelivery(NamedTuple):
    status: str
    next_attempt_at: float | None
    attempt_count: int


def reconcile_attempt(attempt: Attempt, stored: StoredDelivery | None, *, leased: bool) -> bool:
    """Return whether `attempt` becomes the latest attempt of a delivery that may have changed concurrently.

    `stored` is the delivery's current row, or None if it was pruned. `attempt.status` and `attempt.next_attempt_at` are
    set to the values that the delivery must have.
    """
    status, next_attempt_at, attempt_count = stored or ("cancelled", None, None)
    if status == "pending" and leased:
        return True
    if stored and status in ("pending", "cancelled") and attempt.status == "delivered":
        return True
    attempt.status = status
    attempt.next_attempt_at = next_attempt_at
    return status == "cancelled" and leased and attempt_count == attempt.number - 1


def update_endpoint_health(
    attempt: Attempt, health: EndpointHealth, settings: Settings, now: float, *, enabled: bool
) -> Alert | None:
    """Apply `attempt` to `health`, and return any alert.

    An alert whose details have a `reason` disables the endpoint.
    """
    if attempt.outcome.kind == "success":
        health.record_success()
        if not (enabled and health.alerted):
            return None
        health.alerted = 0
        return Alert("endpoint.recovered", attempt.endpoint, "has recovered")
    reason = health.record_failure(
        attempt, (settings.retry_schedule or DEFAULT_SCHEDULE)[0], settings.disable_after, now
    )
    if not enabled or not (reason or (not health.alerted and health.should_alert(settings.disable_after, now))):
        return None
    health.alerted = 1
    details = {
        "failing_since": health.failing_since and format_rfc3339(health.failing_since),
        "failed_attempts": health.failed_attempts,
        **_describe_last_error(health),
    }
    if reason:
        message = f"is disabled ({reason}), and its deliveries are held"
        return Alert("endpoint.disabled", attempt.endpoint, message, {"reason": reason, **details})
    return Alert("endpoint.failing", attempt.endpoint, f"is failing: {health.last_error}", details)


def build_dead_letter_alerts(
    endpoint_id: str, health: EndpointHealth, now: float, *, flush: bool = False
) -> list[Alert]:
    """Return an alert for the unreported dead letters: the first immediately, then one per interval unless `flush`."""
    dead_letter_count = health.unreported_dead
    if not dead_letter_count or (abs(now - health.dead_reported_at) < DEAD_LETTER_ALERT_INTERVAL_SECONDS and not flush):
        return []
    health.unreported_dead = 0
    health.dead_reported_at = now
    message = f"has {format_count(dead_letter_count, 'new dead letter')}: {health.last_error}"
    return [
        Alert("deliveries.dead", endpoint_id, message, {"count": dead_letter_count, **_describe_last_error(health)})
    ]


def _describe_last_error(health: EndpointHealth) -> dict[str, str | None]:
    return {"last_error": health.last_error, "last_error_kind": health.last_error_kind}
