"""State transitions caused by a recorded attempt."""

import pytest

from hookctl.core.deliveries.health import DEAD_LETTER_ALERT_INTERVAL_SECONDS, EndpointHealth
from hookctl.core.deliveries.outcome import Attempt, Outcome, classify_status
from hookctl.core.deliveries.transitions import (
    StoredDelivery,
    build_dead_letter_alerts,
    reconcile_attempt,
    update_endpoint_health,
)
from hookctl.core.endpoints.settings import Settings

RETRY = ("pending", 50)
DELIVERED = ("delivered", None)
CANCELLED = ("cancelled", None)
FAILED = ("failed", None)


def build_attempt(status_code, delivery_id="msg_1", next_state=RETRY):
    return Attempt(
        delivery_id, "ep_1", "evt_1", "a.b", 2, 0, Outcome(classify_status(status_code), 0, 1, status_code), *next_state
    )


@pytest.mark.parametrize(
    ("next_state", "stored_row", "is_leased", "is_latest", "expected_state"),
    [
        (RETRY, ("pending", 7, 1), True, True, RETRY),
        (RETRY, ("pending", 7, 1), False, False, ("pending", 7)),
        (DELIVERED, ("pending", 7, 1), False, True, DELIVERED),
        (DELIVERED, (*CANCELLED, 5), False, True, DELIVERED),
        (RETRY, (*CANCELLED, 1), True, True, CANCELLED),
        (FAILED, (*CANCELLED, 2), True, False, CANCELLED),
        (RETRY, (*CANCELLED, 1), False, False, CANCELLED),
        (RETRY, (*DELIVERED, 2), True, False, DELIVERED),
        (DELIVERED, (*FAILED, 2), True, False, FAILED),
        (DELIVERED, None, True, False, CANCELLED),
    ],
)
def test_attempt_is_reconciled_with_concurrent_delivery_change(
    next_state, stored_row, is_leased, is_latest, expected_state
):
    attempt = build_attempt(200 if next_state == DELIVERED else 500, next_state=next_state)

    assert reconcile_attempt(attempt, stored_row and StoredDelivery(*stored_row), leased=is_leased) == is_latest
    assert (attempt.status, attempt.next_attempt_at) == expected_state


@pytest.mark.parametrize(
    ("status_codes", "expected_alerts"),
    [
        ([500, 500, 200], [None, None, None]),
        ([500, 500, 500, 500, 200, 200], [None, None, "failing", None, "recovered", None]),
        ([500] * 6, [None, None, "failing", None, None, "disabled"]),
        ([410], ["disabled"]),
    ],
)
@pytest.mark.parametrize("is_enabled", [True, False])
def test_each_health_transition_of_enabled_endpoint_alerts_once(status_codes, expected_alerts, is_enabled):
    health = EndpointHealth()
    settings = Settings(disable_after=2000)

    alerts = [
        update_endpoint_health(build_attempt(code, f"msg_{index}"), health, settings, index * 400, enabled=is_enabled)
        for index, code in enumerate(status_codes)
    ]

    assert [alert and alert.type.removeprefix("endpoint.") for alert in alerts] == [
        alert_type if is_enabled else None for alert_type in expected_alerts
    ]
    assert all(("reason" in alert.details) == (alert.type == "endpoint.disabled") for alert in alerts if alert)


def test_first_dead_letter_alerts_immediately_and_later_ones_are_aggregated():
    health = EndpointHealth()
    counts = []
    for elapsed_seconds, flush in (
        (0, False),
        (1, False),
        (2, False),
        (DEAD_LETTER_ALERT_INTERVAL_SECONDS, False),
        (DEAD_LETTER_ALERT_INTERVAL_SECONDS, True),
    ):
        health.unreported_dead += 1
        counts.append(
            [
                alert.details["count"]
                for alert in build_dead_letter_alerts("ep_1", health, 1000 + elapsed_seconds, flush=flush)
            ]
        )

    assert counts == [[1], [], [], [3], [1]]
