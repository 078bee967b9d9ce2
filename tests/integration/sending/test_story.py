"""The attempt history and explanations that `deliveries show` prints."""

import re

import pytest

from support.receiver import Response
from support.sending import deliver_event

pytestmark = pytest.mark.sqlite_only


def test_show_lists_timings_response_and_result_of_each_attempt(cli, timed_hooks, clock, receiver):
    timed_hooks.endpoints.create(receiver.url, name="billing")
    receiver.set_responses(Response(500, body=b"database is down"), Response(429, {"retry-after": "120"}), 204)
    delivery = deliver_event(timed_hooks)
    for delay_seconds in 5, 120:
        clock.advance_time(delay_seconds)
        timed_hooks.deliver()

    output = cli("deliveries", "show", delivery.id).stdout

    expected_fragments = [
        *(delivery.id, "invoice.paid", "default/billing"),
        *(
            "Attempt 1",
            "500 Internal Server Error",
            "DNS",
            "connect",
            "wait",
            "database is down",
            "a retry was scheduled",
        ),
        *("Attempt 2", "429", "rate limiting", "Attempt 3", "204", "Delivered, after 3 attempts"),
    ]
    assert re.search(".*".join(expected_fragments), output, re.DOTALL), output


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        (Response(302, {"location": "/new"}), "302 to /new: redirects are not followed; register the final URL"),
        (401, "check the receiver's secret"),
        (404, "not retried"),
        (410, "disables the endpoint"),
        (500, "no retry was left"),
    ],
)
def test_show_explains_dead_letter_and_prints_replay_command(cli, hooks, receiver, response, reason):
    hooks.endpoints.create(receiver.url, retry_schedule="none")
    receiver.set_responses(response)
    delivery = deliver_event(hooks)

    output = cli("deliveries", "show", delivery.id).stdout

    assert reason in output and f"hookctl deliveries replay {delivery.id}" in output


def test_show_explains_pending_and_held_delivery(cli, hooks, receiver):
    endpoint = hooks.endpoints.create(receiver.url)
    receiver.set_responses(500)
    delivery = deliver_event(hooks)

    assert f"due at {delivery.next_attempt_at:%Y-%m-%dT%H:%M:%S}Z" in cli("deliveries", "show", delivery.id).stdout
    hooks.endpoints.disable(endpoint.id)
    assert f"hookctl endpoints show {endpoint.id}" in cli("deliveries", "show", delivery.id).stdout


def test_cancellation_in_flight_is_not_reported_as_exhausted_retries(cli, hooks, receiver):
    hooks.endpoints.create(receiver.url)
    receiver.set_responses(lambda request: hooks.deliveries.cancel(request.id) and 500)

    output = cli("deliveries", "show", deliver_event(hooks).id).stdout

    assert "Cancelled" in output and "no retry was left" not in output
