"""Retry backoff: the schedule, jitter and Retry-After."""

import time
from email.utils import formatdate
from itertools import accumulate

import pytest

from hookctl import Hookctl
from support.receiver import Response
from support.sending import deliver_event, emit_deliveries, is_signed_with

HOUR = 3600
RETRY_DELAYS = [5, 30, 300, 900, 2400, HOUR, 2 * HOUR, 6 * HOUR]
DATE_FORMATS = ["%A, %d-%b-%y %H:%M:%S GMT", "%a %b %d %H:%M:%S %Y", "%d %b %Y %H:%M:%S +0000", "%Y-%m-%dT%H:%M:%SZ"]


def get_retry_delay(delivery, clock):
    return delivery.next_attempt_at.timestamp() - clock()


def test_default_schedule_makes_9_attempts_over_10_hours_and_none_early(timed_hooks, clock, receiver):
    timed_hooks.endpoints.create(receiver.url)
    receiver.set_responses(500)
    start_time = clock()
    delivery = deliver_event(timed_hooks)

    for delay_seconds in RETRY_DELAYS:
        clock.advance_time(delay_seconds - 1)
        assert timed_hooks.deliver().attempts == 0
        clock.advance_time(1)
        assert timed_hooks.deliver().attempts == 1
    clock.advance_time(1000 * HOUR)
    timed_hooks.deliver()

    delivery = timed_hooks.deliveries.show(delivery.id)
    assert (delivery.status, delivery.attempt_count, delivery.next_attempt_at) == ("abandoned", 9, None)
    assert [attempt.at.timestamp() - start_time for attempt in delivery.attempts] == [0, *accumulate(RETRY_DELAYS)]
    assert receiver.ids == [delivery.id] * 9


@pytest.mark.sqlite_only
@pytest.mark.parametrize(("random_value", "delay_seconds"), [(0.0, 90), (1.0, 110)])
def test_jitter_varies_delay_by_10_percent(db, hooks, clock, receiver, random_value, delay_seconds):
    hooks.endpoints.create(receiver.url, retry_schedule="100s")
    receiver.set_responses(500)

    with Hookctl(db, clock=clock, random=lambda: random_value) as client:
        assert get_retry_delay(deliver_event(client), clock) == pytest.approx(delay_seconds)


@pytest.mark.sqlite_only
def test_retry_keeps_id_body_and_headers_and_has_new_signature(timed_hooks, clock, receiver):
    secret = timed_hooks.endpoints.create(receiver.url, headers={"X-Team": "billing"}).secret
    receiver.set_responses(503, 200)
    deliver_event(timed_hooks, data={"total": 4200})

    clock.advance_time(600)
    timed_hooks.deliver()

    first, second = receiver.requests
    assert (second.id, second.body, second.headers["x-team"]) == (first.id, first.body, "billing")
    assert [int(request.headers["webhook-timestamp"]) for request in (first, second)] == [clock() - 600, clock()]
    assert is_signed_with(first, secret) and is_signed_with(second, secret)


@pytest.mark.sqlite_only
def test_empty_schedule_abandons_delivery_after_first_failure(hooks, receiver):
    hooks.endpoints.create(receiver.url, retry_schedule="none")
    receiver.set_responses(500)

    assert deliver_event(hooks).status == "abandoned"


@pytest.mark.sqlite_only
@pytest.mark.parametrize("status", [429, 500, 502, 503, 504])
def test_valid_retry_after_extends_delay_up_to_6_hours_and_invalid_is_ignored(timed_hooks, clock, receiver, status):
    expected_delays = {
        "120": 120,
        "2": 5,
        **dict.fromkeys(["300.0", "0300", "+300", " \t300 ", "60, 300", "60\r\nretry-after: 300"], 300),
        "90.5": 90.5,
        f"soon\r\nretry-after: {formatdate(clock() + 900, usegmt=True)}": 900,
        **{time.strftime(date_format, time.gmtime(clock() + 900)): 900 for date_format in DATE_FORMATS},
        formatdate(clock() + 900, usegmt=True): 900,
        formatdate(clock() - 900, usegmt=True): 5,
        "9999999999": 6 * HOUR,
        "9" * 5000: 6 * HOUR,
        **dict.fromkeys(["-5", "-300.0", "nan", "inf", "1e9", "", ",", "soon", "²", "2999-13-45"], 5),
        "Fri, 99 Foo 99999 25:61:61 GMT": 5,
    }
    for index in range(len(expected_delays)):
        timed_hooks.endpoints.create(f"{receiver.origin}/{index}")
    receiver.set_responses(
        lambda request: Response(status, {"retry-after": list(expected_delays)[int(request.path[1:])]})
    )
    delivery_ids = timed_hooks.emit("invoice.paid").deliveries

    timed_hooks.deliver()

    assert [get_retry_delay(timed_hooks.deliveries.show(delivery_id), clock) for delivery_id in delivery_ids] == list(
        expected_delays.values()
    )


@pytest.mark.sqlite_only
@pytest.mark.parametrize("status", [301, 403, 408])
def test_retry_after_is_ignored_on_permanent_failure(hooks, receiver, status):
    hooks.endpoints.create(receiver.url)
    receiver.set_responses(Response(status, {"retry-after": "120"}))

    assert deliver_event(hooks).status == "failed"


@pytest.mark.parametrize(("status", "attempts_during_delay"), [(429, 0), (503, 1)])
def test_retry_after_pauses_endpoint_only_on_429(timed_hooks, clock, receiver, status, attempts_during_delay):
    timed_hooks.endpoints.create(receiver.url)
    receiver.set_responses(Response(status, {"retry-after": "120"}), 200)
    deliver_event(timed_hooks)

    clock.advance_time(119)
    assert deliver_event(timed_hooks).attempt_count == attempts_during_delay
    clock.advance_time(1)
    assert timed_hooks.deliver().delivered == 2 - attempts_during_delay


def test_updated_schedule_applies_to_pending_retries(timed_hooks, clock, receiver):
    endpoint = timed_hooks.endpoints.create(receiver.url, retry_schedule="6h")
    receiver.set_responses(500, 200)
    delivery = deliver_event(timed_hooks)

    timed_hooks.endpoints.update(endpoint.id, retry_schedule="1m")

    assert get_retry_delay(timed_hooks.deliveries.show(delivery.id), clock) == 60
    clock.advance_time(60)
    assert timed_hooks.deliver().delivered == 1


def test_deliver_sends_due_deliveries_and_reports_next_attempt_time(db, cli, hooks, receiver):
    hooks.endpoints.create(receiver.url, retry_schedule="1h")
    receiver.set_responses(500, 200)
    emit_deliveries(hooks, 3)

    output = cli("deliver").stdout

    [pending_delivery] = cli.run_json("deliveries", "list", "--status", "pending")
    assert (
        "2 delivered" in output
        and f"1 pending; the next is due at {pending_delivery['next_attempt_at'][:19]}" in output
    )


def test_drain_waits_for_retries_but_not_held_deliveries(db, cli, hooks, receiver):
    hooks.endpoints.create(receiver.url, retry_schedule="50ms,50ms")
    hooks.endpoints.disable(hooks.endpoints.create(receiver.url).id)
    receiver.set_responses(500, 500, 200)
    hooks.emit("invoice.paid")

    summary = cli.run_json("deliver", "--drain")

    assert [summary[field] for field in ("attempts", "delivered", "pending", "held")] == [3, 1, 0, 1]


@pytest.mark.sqlite_only
def test_drain_timeout_exits_with_1(cli, hooks, receiver):
    hooks.endpoints.create(receiver.url, retry_schedule="1h")
    receiver.set_responses(500)
    hooks.emit("invoice.paid")

    assert "1 still pending" in cli("deliver", "--drain", "--timeout", "200ms", code=1).stderr
