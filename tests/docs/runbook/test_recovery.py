"""`endpoints recover` and `events send --since`."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from hookctl import Conflict, Forbidden, InvalidInput, NotFound, RateLimited
from hookctl.core.roles import CUSTOMER, Actor
from support.faults import fetch_rows
from support.receiver import Response
from support.store_config import set_default_store_config

DAY = 86400


@pytest.fixture(autouse=True)
def _set_small_batch_sizes(monkeypatch):
    set_default_store_config(monkeypatch, backfill_batch_size=3, replay_batch_size=3)


@pytest.fixture
def customer(hooks):
    return hooks.within(Actor(CUSTOMER, "acme"))


@pytest.fixture
def deliver_with_response(hooks, receiver):
    """Create endpoint `e`, and return a function that delivers `count` events to it with `response`, then 200."""
    hooks.endpoints.create(receiver.url, account="acme", name="e", retry_schedule=["1h"])

    def emit_and_deliver(response, count=1):
        receiver.set_responses(response)
        emit_test_events(hooks, count)
        hooks.deliver()
        receiver.set_responses(200)

    return emit_and_deliver


def emit_test_events(hooks, count, event_type="a.b", account="acme"):
    return [
        event.id
        for event in hooks.emit_many([{"type": event_type, "account": account, "data": {"n": n}} for n in range(count)])
    ]


def get_counts(result):
    return result.retried, result.replayed


def run_concurrently(operation):
    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(lambda _: operation(), range(3)))


class TestRecover:
    def test_recover_retries_pending_and_replays_dead_deliveries_once(self, hooks, deliver_with_response, cli):
        deliver_with_response(404, 4)
        deliver_with_response(500, 5)
        original_deliveries = hooks.deliveries.list()

        assert cli("endpoints", "recover", "e", "--dry-run").stdout == "Would retry 5 deliveries and replay 4.\n"
        assert hooks.deliveries.list() == original_deliveries
        result = cli.run_json("endpoints", "recover", "e")

        assert (result["retried"], result["replayed"]) == (5, 4)
        assert get_counts(hooks.endpoints.recover("e")) == (9, 0)
        assert hooks.deliver().delivered == 9
        assert get_counts(hooks.endpoints.recover("e")) == (0, 0)

    def test_concurrent_runs_replay_each_delivery_once(self, hooks, deliver_with_response):
        deliver_with_response(404, 20)
        assert sum(result.replayed for result in run_concurrently(lambda: hooks.endpoints.recover("e"))) == 20
        assert hooks.deliver().delivered == 20

    def test_progress_is_reported_for_each_batch(self, hooks, deliver_with_response):
        deliver_with_response(404, 7)
        progress_steps = []
        hooks.endpoints.recover("e", progress=lambda *step: progress_steps.append(step[:2]))
        assert progress_steps == [("Replaying", 3), ("Replaying", 6), ("Replaying", 7)]

    def test_recover_ends_a_pause_without_pending_deliveries(self, hooks, deliver_with_response):
        deliver_with_response(404)
        deliver_with_response(Response(429, {"retry-after": "600"}))
        hooks.deliveries.cancel(all=True)
        assert hooks.endpoints.show("e").paused_until

        hooks.endpoints.recover("e")

        assert hooks.deliver().delivered == 1

    def test_recover_retries_the_whole_backlog_when_the_circuit_breaker_is_open(self, hooks, deliver_with_response):
        deliver_with_response(500, 60)
        assert hooks.endpoints.show("e").paused_until
        assert get_counts(hooks.endpoints.recover("e")) == (60, 0)
        assert hooks.deliver().delivered == 60

    def test_automatically_disabled_endpoint_is_enabled(self, hooks, customer, deliver_with_response):
        deliver_with_response(410)
        emit_test_events(hooks, 2)

        dry_run_result = customer.endpoints.recover("e", dry_run=True)
        assert hooks.endpoints.show("e").status == "disabled"
        result = customer.endpoints.recover("e")

        assert (
            get_counts(dry_run_result) == get_counts(result)
            and dry_run_result.reenabled
            and result.reenabled
            and not result.disabled_reason
        )
        assert hooks.deliver().delivered == 3

    def test_manually_disabled_endpoint_holds_its_replays(self, hooks, customer, deliver_with_response, cli):
        deliver_with_response(404)
        hooks.endpoints.disable("e")

        result = customer.endpoints.recover("e")

        assert (get_counts(result), result.reenabled, result.disabled_reason) == ((0, 1), False, "operator")
        assert "endpoints enable" in cli("endpoints", "recover", "e").stderr
        assert hooks.deliver().held == 1


class TestSendSince:
    def test_send_selects_matching_events_without_a_delivery(self, hooks, receiver, cli):
        missed_ids = emit_test_events(hooks, 8)
        emit_test_events(hooks, 4, "other.type"), emit_test_events(hooks, 4, account="other")
        subscription = {"events": ["a.*"], "filter": {"data": {"n": {"$gte": 3}}}}
        hooks.endpoints.create(receiver.url, account="acme", name="e", **subscription)
        emit_test_events(hooks, 4)
        hooks.deliveries.cancel(all=True)
        send_command = ("events", "send", "--endpoint", "e", "--since", "1h")

        assert [delivery["event"] for delivery in cli.run_json(*send_command, "--dry-run")] == missed_ids[3:]
        assert missed_ids[3] in cli(*send_command, "--dry-run").stdout
        assert [delivery["event"] for delivery in cli.run_json(*send_command)] == missed_ids[3:]
        assert cli.run_json(*send_command) == []
        hooks.deliver()
        assert sorted(request.json["id"] for request in receiver.requests) == missed_ids[3:]

    def test_concurrent_runs_send_each_event_once(self, hooks, receiver):
        missed_ids = emit_test_events(hooks, 20)
        hooks.endpoints.create(receiver.url, account="acme", name="e")
        runs = run_concurrently(lambda: hooks.events.send(endpoint="e", since="1h"))
        assert sorted(delivery.event for run in runs for delivery in run) == missed_ids

    def test_since_before_the_prune_watermark_is_rejected_and_the_watermark_is_accepted(
        self, hooks, timed_hooks, clock, receiver
    ):
        clock.advance_time(-10 * DAY)
        emit_test_events(timed_hooks, 1)
        recent_ids = emit_test_events(hooks, 1)
        hooks.endpoints.create(receiver.url, account="acme", name="e")
        hooks.prune("5d", dry_run=True), hooks.prune("20d")
        assert len(hooks.events.send(endpoint="e", since="30d", dry_run=True)) == 2

        hooks.prune("5d")
        emit_test_events(timed_hooks, 1, account="other")
        hooks.prune("9d")  # must not move the prune watermark backward

        with pytest.raises(Conflict) as exc_info:
            hooks.events.send(endpoint="e", since="6d")
        assert (exc_info.value.code, exc_info.value.field) == ("history_pruned", "since")
        earliest = re.search(r"before (\S+)", exc_info.value.cause)[1]
        assert [delivery.event for delivery in hooks.events.send(endpoint="e", since=earliest)] == recent_ids

    @pytest.mark.parametrize("error", [Conflict, NotFound])
    def test_concurrent_prune_or_endpoint_deletion_aborts_the_backfill(self, hooks, receiver, error):
        emit_test_events(hooks, 7)
        hooks.endpoints.create(receiver.url, account="acme", name="e")
        batches = hooks.events.send_in_batches(endpoint="e", since="1h")
        assert len(next(batches)) == 3

        hooks.prune("0s") if error is Conflict else hooks.endpoints.delete("e")

        with pytest.raises(error):
            next(batches)

    def test_nothing_is_queued_for_a_pruned_endpoint(self, db, hooks, receiver):
        emit_test_events(hooks, 1)
        hooks.endpoints.create(receiver.url, account="acme", name="e")
        batches = hooks.events.send_in_batches(endpoint="e", since="1h")
        hooks.endpoints.delete("e")
        assert hooks.prune("30d").endpoints == 1

        with pytest.raises(NotFound):
            next(batches)
        assert not fetch_rows(db, "SELECT 1 FROM deliveries")

    def test_send_requires_either_ids_or_since(self, hooks, customer, receiver, cli):
        [event] = emit_test_events(hooks, 1)
        hooks.endpoints.create(receiver.url, account="acme", name="e")

        for extra in ([], [event, "--since", "1h"]):
            assert "give ids, or --since" in cli("events", "send", "--endpoint", "e", *extra, code=2).stderr
        for since in ("", "Tuesday"):
            with pytest.raises(InvalidInput):
                hooks.events.send(endpoint="e", since=since)
            with pytest.raises(InvalidInput):
                hooks.endpoints.recover("e", since=since)
        with pytest.raises(Forbidden):
            customer.events.send(event, endpoint="e")
        assert event in cli("events", "send", event, "--endpoint", "e", "--dry-run").stdout
        assert hooks.deliveries.list() == []


def test_recover_and_send_count_toward_the_customer_rate_limit_except_in_a_dry_run(timed_hooks, deliver_with_response):
    customer = timed_hooks.within(Actor(CUSTOMER, "acme"))
    calls = [
        lambda **options: customer.endpoints.recover("e", **options),
        lambda **options: customer.events.send(endpoint="e", since="1h", **options),
    ]
    for call in [*calls, *calls, calls[0]]:
        call()

    for call in calls:
        call(dry_run=True)
        with pytest.raises(RateLimited):
            call()


def test_customer_is_limited_to_two_concurrent_bulk_jobs_including_dry_runs(customer, deliver_with_response):
    deliver_with_response(404, 4)
    running_jobs = [customer.deliveries.in_batches("replay", dead=True, dry_run=True) for _ in range(2)]
    for job in running_jobs:
        next(job)

    with pytest.raises(RateLimited):
        customer.endpoints.recover("e", dry_run=True)
    list(running_jobs[0])
    assert customer.endpoints.recover("e", dry_run=True).replayed == 4
