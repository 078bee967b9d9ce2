"""Alerts, which are delivered as webhooks of the reserved account."""

import pytest
from standardwebhooks import Webhook

from hookctl import StoreUnavailable
from hookctl.store.queue import ingestion
from support.receiver import Receiver
from support.sending import deliver_event, emit_deliveries, get_error_output

HOUR = 3600


@pytest.fixture
def alert_receiver(timed_hooks):
    with Receiver() as server:
        server.secret = timed_hooks.endpoints.create(server.url, account="hookctl", name="pager").secret
        yield server


def list_alerts(alert_receiver):
    return [request.json for request in sorted(alert_receiver.requests, key=lambda request: request.json["sequence"])]


def list_alert_types(alert_receiver):
    return [alert["type"] for alert in list_alerts(alert_receiver)]


def test_alerts_report_endpoint_failing_then_disabled_then_recovered(timed_hooks, clock, receiver, alert_receiver):
    timed_hooks.endpoints.create(receiver.url, name="billing", retry_schedule="10m,1h,11h,1d")
    receiver.set_responses(500)
    emit_deliveries(timed_hooks, 5)
    timed_hooks.deliver()
    assert list_alert_types(alert_receiver) == []

    for delay_seconds in 600, HOUR:
        clock.advance_time(delay_seconds)
        timed_hooks.deliver()
        assert list_alert_types(alert_receiver) == ["endpoint.failing"]
    clock.advance_time(11 * HOUR)
    timed_hooks.deliver()
    assert list_alert_types(alert_receiver) == ["endpoint.failing", "endpoint.disabled"]
    receiver.set_responses(200)
    timed_hooks.endpoints.enable("billing")
    clock.advance_time(24 * HOUR)
    timed_hooks.deliver()

    assert list_alert_types(alert_receiver) == ["endpoint.failing", "endpoint.disabled", "endpoint.recovered"]


@pytest.mark.sqlite_only
def test_alert_is_signed_and_identifies_endpoint_without_credentials(timed_hooks, receiver, alert_receiver):
    url = f"http://me:hunter2@127.0.0.1:{receiver.port}/hooks?token=hunter2"
    endpoint = timed_hooks.endpoints.create(url, account="acme", name="billing")
    receiver.set_responses(410)

    deliver_event(timed_hooks, account="acme")

    verified_alerts = [
        Webhook(alert_receiver.secret).verify(request.body, dict(request.headers))
        for request in alert_receiver.requests
    ]
    [data] = [alert["data"] for alert in verified_alerts if alert["type"] == "endpoint.disabled"]
    assert data.items() >= {"endpoint": endpoint.id, "account": "acme", "name": "billing", "reason": "410 Gone"}.items()
    assert "hunter2" not in str(verified_alerts)


def test_alert_is_committed_atomically_with_state_change(timed_hooks, receiver, alert_receiver, monkeypatch):
    timed_hooks.endpoints.create(receiver.url)
    receiver.set_responses(410)
    emit_deliveries(timed_hooks, 1)
    emit_events = ingestion.emit_events
    errors = [StoreUnavailable("the disk is full")]

    def fail_once(*args, **options):
        if errors:
            raise errors.pop()
        return emit_events(*args, **options)

    monkeypatch.setattr(ingestion, "emit_events", fail_once)
    timed_hooks.deliver()

    assert (errors, len(receiver.requests)) == ([], 1)
    assert sorted(list_alert_types(alert_receiver)) == ["deliveries.dead", "endpoint.disabled"]


@pytest.mark.sqlite_only
def test_single_failure_emits_no_alert(timed_hooks, clock, receiver, alert_receiver):
    timed_hooks.endpoints.create(receiver.url)
    receiver.set_responses(500, 200)
    deliver_event(timed_hooks)
    clock.advance_time(HOUR)

    assert timed_hooks.deliver().delivered == 1
    assert list_alert_types(alert_receiver) == []


def test_dead_letter_alerts_are_aggregated_with_exact_total(timed_hooks, receiver, alert_receiver):
    timed_hooks.endpoints.create(receiver.url, concurrency=2)
    receiver.set_responses(400)
    emit_deliveries(timed_hooks, 200)

    timed_hooks.deliver()

    counts = [alert["data"]["count"] for alert in list_alerts(alert_receiver) if alert["type"] == "deliveries.dead"]
    assert sum(counts) == 200 and len(counts) <= 2


@pytest.mark.sqlite_only
@pytest.mark.parametrize("status", [404, 410])
def test_failing_alert_endpoint_emits_no_further_alerts(timed_hooks, clock, receiver, alert_receiver, status):
    timed_hooks.endpoints.create(alert_receiver.url, account="hookctl")
    timed_hooks.endpoints.create(receiver.url)
    receiver.set_responses(404)
    alert_receiver.set_responses(status)
    deliver_event(timed_hooks)

    clock.advance_time(HOUR)
    timed_hooks.deliver(drain=True)

    assert [event.type for event in timed_hooks.events.list(account="hookctl")] == ["deliveries.dead"]
    assert len(alert_receiver.requests) == 2


def test_emit_to_reserved_account_is_rejected(cli):
    assert "reserved" in get_error_output(cli("emit", "endpoint.disabled", "--account", "hookctl", code=1))
    assert "reserved" in get_error_output(cli("emit", "--file", "-", input='{"type":"a","account":"hookctl"}', code=1))
