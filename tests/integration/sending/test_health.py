"""Endpoint health after consecutive failures: the circuit breaker, automatic disabling and held deliveries."""

import pytest

from support.sending import deliver_event, emit_deliveries

HOUR = 3600


def get_endpoint_status(hooks):
    [endpoint] = hooks.endpoints.list()
    return endpoint.status, endpoint.disabled_reason


def attempt_deliveries(hooks, count):
    emit_deliveries(hooks, count)
    assert hooks.deliver().attempts == count


def test_410_fails_delivery_and_disables_endpoint_immediately(hooks, receiver):
    hooks.endpoints.create(receiver.url, concurrency=1)
    receiver.set_responses(410)
    delivery_ids = emit_deliveries(hooks, 3)

    hooks.deliver()

    assert [hooks.deliveries.show(delivery_id).status for delivery_id in delivery_ids] == ["failed", "held", "held"]
    assert get_endpoint_status(hooks) == ("disabled", "410 Gone")


def test_five_failed_deliveries_over_12_hours_disable_endpoint(timed_hooks, clock, receiver):
    timed_hooks.endpoints.create(receiver.url, retry_schedule="none")
    receiver.set_responses(404, 500, 302, 401, b"", 404)
    attempt_deliveries(timed_hooks, 5)

    clock.advance_time(12 * HOUR - 1)
    attempt_deliveries(timed_hooks, 1)
    assert get_endpoint_status(timed_hooks) == ("enabled", None)
    clock.advance_time(1)
    attempt_deliveries(timed_hooks, 1)
    assert get_endpoint_status(timed_hooks) == ("disabled", "sustained failure")


@pytest.mark.sqlite_only
def test_four_failing_deliveries_never_disable_endpoint(timed_hooks, clock, receiver):
    timed_hooks.endpoints.create(receiver.url, disable_after="1h", retry_schedule="1h,1h,1d")
    receiver.set_responses(500)
    attempt_deliveries(timed_hooks, 4)
    for _ in range(2):
        clock.advance_time(HOUR)
        assert timed_hooks.deliver().attempts == 4
    assert get_endpoint_status(timed_hooks) == ("enabled", None)

    attempt_deliveries(timed_hooks, 1)

    assert get_endpoint_status(timed_hooks) == ("disabled", "sustained failure")


@pytest.mark.sqlite_only
def test_success_resets_consecutive_failures(timed_hooks, clock, receiver):
    timed_hooks.endpoints.create(receiver.url)
    receiver.set_responses(*[404] * 5, 200, 404)
    attempt_deliveries(timed_hooks, 5)
    deliver_event(timed_hooks)

    clock.advance_time(13 * HOUR)
    attempt_deliveries(timed_hooks, 5)

    assert get_endpoint_status(timed_hooks) == ("enabled", None)


def test_enable_resets_failure_count(timed_hooks, clock, receiver):
    endpoint = timed_hooks.endpoints.create(receiver.url)
    receiver.set_responses(404)
    attempt_deliveries(timed_hooks, 5)
    clock.advance_time(12 * HOUR)
    attempt_deliveries(timed_hooks, 1)
    assert get_endpoint_status(timed_hooks)[0] == "disabled"

    timed_hooks.endpoints.enable(endpoint.id)
    attempt_deliveries(timed_hooks, 1)

    assert get_endpoint_status(timed_hooks) == ("enabled", None)


def test_circuit_breaker_opens_after_50_failures_and_closes_on_recovery(timed_hooks, clock, receiver):
    timed_hooks.endpoints.create(receiver.url, retry_schedule="5s,1h", concurrency=4)
    receiver.set_responses(503)
    delivery_ids = emit_deliveries(timed_hooks, 300)

    assert 50 <= timed_hooks.deliver().attempts < 60
    clock.advance_time(4)
    assert timed_hooks.deliver().attempts == 0
    clock.advance_time(1)
    for _ in range(3):
        assert 1 <= timed_hooks.deliver().attempts <= 8
        clock.advance_time(5)
    assert get_endpoint_status(timed_hooks) == ("enabled", None)
    assert sum(delivery.attempt_count == 0 for delivery in timed_hooks.deliveries.list(limit=0)) > 200

    receiver.set_responses(200)
    assert timed_hooks.deliver().delivered > 250
    clock.advance_time(HOUR)
    timed_hooks.deliver()
    assert timed_hooks.deliveries.count(status="delivered") == len(delivery_ids)


@pytest.mark.sqlite_only
@pytest.mark.parametrize("accepted_resource", ["old", "new"])
def test_circuit_breaker_probes_both_oldest_and_newest_deliveries(timed_hooks, clock, receiver, accepted_resource):
    timed_hooks.endpoints.create(receiver.url, retry_schedule="5s,1h")
    receiver.set_responses(500)
    emit_deliveries(timed_hooks, 200, resource="old")
    timed_hooks.deliver()
    clock.advance_time(1)
    emit_deliveries(timed_hooks, 20, resource="new")

    receiver.set_responses(lambda request: 200 if request.json["resource"] == accepted_resource else 500)
    clock.advance_time(5)

    assert timed_hooks.deliver().delivered > 0


@pytest.mark.sqlite_only
def test_payload_failures_do_not_open_circuit_breaker(hooks, receiver):
    hooks.endpoints.create(receiver.url)
    receiver.set_responses(400)

    attempt_deliveries(hooks, 120)


def test_disabled_endpoint_holds_pending_and_new_deliveries_until_enabled(timed_hooks, clock, receiver):
    endpoint = timed_hooks.endpoints.create(receiver.url)
    receiver.set_responses(500, 200)
    pending_delivery = deliver_event(timed_hooks)

    timed_hooks.endpoints.disable(endpoint.id)
    clock.advance_time(1000 * HOUR)
    new_delivery = deliver_event(timed_hooks)

    assert [(delivery.status, delivery.next_attempt_at) for delivery in timed_hooks.deliveries.list()] == [
        ("held", None)
    ] * 2
    assert len(receiver.requests) == 1
    timed_hooks.endpoints.enable(endpoint.id)
    assert timed_hooks.deliver().delivered == 2
    assert sorted(receiver.ids) == [pending_delivery.id, pending_delivery.id, new_delivery.id]


def test_enable_with_discard_held_cancels_held_deliveries(db, cli, hooks, receiver):
    hooks.endpoints.create(receiver.url, name="billing")
    assert cli.run_json("endpoints", "disable", "billing")["disabled_reason"] == "operator"
    [held_id] = emit_deliveries(hooks, 1)

    assert cli.run_json("endpoints", "enable", "billing", "--discard-held")["status"] == "enabled"

    assert deliver_event(hooks).status == "delivered"
    assert hooks.deliveries.show(held_id).status == "cancelled" and held_id not in receiver.ids
