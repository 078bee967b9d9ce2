"""The circuit breaker on permanent endpoint-level statuses, and rate limits of chat services."""

from itertools import pairwise

import pytest

from support.receiver import Response
from support.sending import emit_deliveries


@pytest.mark.parametrize("status", [301, 401, 403, 404, 405, 408])
@pytest.mark.sqlite_only
def test_endpoint_level_status_opens_circuit_breaker(timed_hooks, receiver, status):
    endpoint = timed_hooks.endpoints.create(receiver.url)
    emit_deliveries(timed_hooks, 120)
    receiver.set_responses(status)

    summary = timed_hooks.deliver()

    assert 50 <= summary.failed <= 51 and summary.pending == 120 - summary.failed
    assert timed_hooks.endpoints.show(endpoint.id).condition == "paused"


def test_probes_are_single_and_their_interval_doubles(timed_hooks, clock, receiver):
    endpoint = timed_hooks.endpoints.create(receiver.url)
    emit_deliveries(timed_hooks, 400)
    receiver.set_responses(*[200] * 200, 404)  # the failures begin at full concurrency
    assert timed_hooks.deliver().failed <= 50 + 32  # a success that was in flight restarts the count

    intervals = []
    for _ in range(12):
        intervals.append(timed_hooks.endpoints.show(endpoint.id).paused_until.timestamp() - clock.now)
        clock.advance_time(intervals[-1])
        assert timed_hooks.deliver().attempts == 1

    assert intervals == [5, 10, 20, 40, 80, 160, 320, 640, 1280, 2560, 3600, 3600]
    receiver.set_responses(200)
    clock.advance_time(3600)
    assert timed_hooks.deliver().pending == 0


@pytest.mark.parametrize("action", ["retry", "replay", "recover"])
def test_operator_action_closes_circuit_breaker(timed_hooks, receiver, action):
    endpoint = timed_hooks.endpoints.create(receiver.url)
    emit_deliveries(timed_hooks, 70)
    receiver.set_responses(404)
    timed_hooks.deliver()
    receiver.set_responses(200)
    assert timed_hooks.deliver().attempts == 0

    if action == "recover":
        timed_hooks.endpoints.recover(endpoint.id)
    else:
        getattr(timed_hooks.deliveries, action)(endpoint=endpoint.id)

    assert timed_hooks.deliver().pending == 0


@pytest.mark.sqlite_only
def test_alert_endpoint_is_disabled_only_by_410(timed_hooks, clock, receiver):
    alert_endpoint = timed_hooks.endpoints.create(receiver.url, account="hookctl", disable_after="1m", body="discord")
    for _ in range(6):
        timed_hooks.endpoints.create(f"{receiver.origin}/gone")
    timed_hooks.emit("a.b")
    receiver.set_responses(lambda request: 410 if request.path == "/gone" else 503)
    timed_hooks.deliver()

    for status, expected_reason in ((503, None), (410, "410 Gone")):
        receiver.set_responses(status)
        clock.advance_time(3600)
        timed_hooks.deliver()
        assert timed_hooks.endpoints.show(alert_endpoint.id).disabled_reason == expected_reason


@pytest.mark.sqlite_only
def test_alert_resource_is_its_endpoint(timed_hooks, receiver):
    endpoint = timed_hooks.endpoints.create(receiver.url)
    timed_hooks.emit("a.b")
    receiver.set_responses(410)

    timed_hooks.deliver()

    alerts = timed_hooks.events.list(account="hookctl")
    assert {(alert.type, alert.resource) for alert in alerts} == {
        ("endpoint.disabled", endpoint.id),
        ("deliveries.dead", endpoint.id),
    }


@pytest.mark.parametrize(
    ("path", "headers", "expected_seconds"),
    [
        ("/api/webhooks/1/t", {"Retry-After": 1900, "X-RateLimit-Reset-After": 1.9}, 1.9),
        ("/api/webhooks/1/t", {"Retry-After": 2, "X-RateLimit-Reset-After": 1.9}, 1.9),
        ("/api/v6/webhooks/1/t", {"Retry-After": 4500, "X-RateLimit-Global": "true"}, 4.5),
        ("/api/v10/webhooks/1/t", {"Retry-After": 30, "X-RateLimit-Reset-After": 1.9}, 30),
        ("/api/webhooks/1/t", {"Retry-After": 600}, 600),
    ],
)
@pytest.mark.sqlite_only
def test_discord_429_pauses_for_its_stated_time(timed_hooks, clock, receiver, path, headers, expected_seconds):
    endpoint = timed_hooks.endpoints.create(receiver.origin + path, body="discord")
    timed_hooks.emit("a.b")
    receiver.set_responses(Response(429, headers))

    timed_hooks.deliver()

    paused_until = timed_hooks.endpoints.show(endpoint.id).paused_until
    assert paused_until.timestamp() - clock.now == pytest.approx(expected_seconds, abs=0.002)


def test_discord_404_disables_the_endpoint_and_holds_its_backlog(timed_hooks, receiver):
    endpoint = timed_hooks.endpoints.create(receiver.url, body="discord", concurrency=1)
    emit_deliveries(timed_hooks, 5)
    receiver.set_responses(404)

    summary = timed_hooks.deliver()

    assert (summary.failed, summary.held) == (1, 4)
    assert "self_disabled" in [problem.code for problem in timed_hooks.status().problems()]
    assert timed_hooks.endpoints.recover(endpoint.id).reenabled


@pytest.mark.sqlite_only
def test_slack_is_limited_to_one_request_per_second(hooks, receiver):
    hooks.endpoints.create(receiver.url, body="slack")
    delivery_ids = emit_deliveries(hooks, 3)

    hooks.deliver()

    start_times = sorted(hooks.deliveries.show(delivery_id).attempts[0].at for delivery_id in delivery_ids)
    assert all((later - earlier).total_seconds() > 0.5 for earlier, later in pairwise(start_times))
