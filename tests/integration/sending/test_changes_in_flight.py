"""Operator changes while a retry is pending, a request is in flight or a worker is running."""

import threading

import pytest

from support.sending import deliver_event, emit_deliveries, is_signed_with
from support.work import run_worker_thread


def respond_after(action, status):
    """Return a handler that calls `action` and then responds with `status`."""

    def handle_request(request):
        action(request)
        return status

    return handle_request


def test_pending_retry_uses_updated_url_and_headers(timed_hooks, clock, receiver):
    endpoint = timed_hooks.endpoints.create(f"{receiver.origin}/old")
    receiver.set_responses(500, 200)
    deliver_event(timed_hooks)

    timed_hooks.endpoints.update(endpoint.id, url=f"{receiver.origin}/new", headers={"X-Team": "billing"})
    clock.advance_time(5)
    timed_hooks.deliver()

    assert [(request.path, request.headers["x-team"]) for request in receiver.requests] == [
        ("/old", None),
        ("/new", "billing"),
    ]


def test_endpoint_delete_cancels_pending_deliveries_and_keeps_history(timed_hooks, clock, receiver):
    endpoint = timed_hooks.endpoints.create(receiver.url)
    receiver.set_responses(200, 500)
    deliver_event(timed_hooks)
    deliver_event(timed_hooks)

    assert timed_hooks.endpoints.delete(endpoint.id) == 1
    clock.advance_time(60)

    assert timed_hooks.emit("invoice.paid").deliveries == []
    assert timed_hooks.deliver().attempts == 0
    history = timed_hooks.deliveries.list(endpoint=endpoint.id)
    assert [(delivery.status, delivery.attempt_count) for delivery in history] == [("cancelled", 1), ("delivered", 1)]
    assert timed_hooks.endpoints.list() == []


@pytest.mark.parametrize(("status", "expected_status"), [(200, "delivered"), (500, "cancelled"), (404, "cancelled")])
def test_only_2xx_in_flight_overrides_cancellation(hooks, receiver, status, expected_status):
    hooks.endpoints.create(receiver.url)
    receiver.set_responses(respond_after(lambda request: hooks.deliveries.cancel(request.id), status))

    delivery = deliver_event(hooks)

    assert (delivery.status, delivery.next_attempt_at) == (expected_status, None)
    assert [attempt.status_code for attempt in delivery.attempts] == [status]


def test_attempt_is_recorded_when_endpoint_is_deleted_in_flight(hooks, receiver):
    endpoint = hooks.endpoints.create(receiver.url)
    receiver.set_responses(respond_after(lambda request: hooks.endpoints.delete(endpoint.id), 410))

    delivery = deliver_event(hooks)

    assert (delivery.status, delivery.attempt_count) == ("cancelled", 1)
    assert hooks.endpoints.list() == []


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    "change",
    [
        lambda endpoints: endpoints.update("billing", timeout="20s"),
        lambda endpoints: endpoints.rotate_secret("billing"),
        lambda endpoints: (endpoints.disable("billing"), endpoints.enable("billing")),
    ],
    ids=["updated", "rotated", "enabled"],
)
def test_in_flight_failure_does_not_affect_health_of_changed_endpoint(hooks, receiver, change):
    hooks.endpoints.create(receiver.url, name="billing")
    receiver.set_responses(respond_after(lambda request: change(hooks.endpoints), 410))

    assert deliver_event(hooks).status == "failed"

    endpoint = hooks.endpoints.show("billing")
    assert (endpoint.status, endpoint.failing_since) == ("enabled", None)


def test_running_worker_uses_updated_url_and_secret(hooks, receiver):
    endpoint = hooks.endpoints.create(f"{receiver.origin}/old")
    with run_worker_thread(hooks):
        hooks.emit("invoice.paid")
        receiver.wait_for(1)
        hooks.endpoints.update(endpoint.id, url=f"{receiver.origin}/new")
        secret = hooks.endpoints.rotate_secret(endpoint.id, overlap="0s").secret
        hooks.emit("invoice.paid")
        _, request = receiver.wait_for(2)

    assert request.path == "/new" and is_signed_with(request, secret)


@pytest.mark.sqlite_only
def test_concurrency_limits_in_flight_requests(hooks, receiver):
    hooks.endpoints.create(receiver.url, concurrency=3)
    in_flight_ids = set()
    in_flight_counts = []
    barrier = threading.Barrier(3, timeout=45)

    def handle_request(request):
        in_flight_ids.add(request.id)
        barrier.wait()
        in_flight_counts.append(len(in_flight_ids))
        in_flight_ids.remove(request.id)
        return 200

    receiver.set_responses(handle_request)
    emit_deliveries(hooks, 12)

    assert hooks.deliver().delivered == 12
    assert max(in_flight_counts) == 3


@pytest.mark.sqlite_only
def test_rate_limit_spaces_requests(hooks, receiver):
    hooks.endpoints.create(receiver.url, rate_limit=10)
    emit_deliveries(hooks, 6)

    hooks.deliver()

    start_times = sorted(delivery.last_attempt_at.timestamp() for delivery in hooks.deliveries.list())
    assert start_times[-1] - start_times[0] > 0.48  # five intervals of 0.1 s, less the catch-up after a late timer
