"""Replaying deliveries by filter, and cancelling dead letters."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from hookctl import Hookctl
from hookctl.core.roles import Actor
from support.sending import emit_deliveries, get_error_output
from support.store_config import set_default_store_config


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    set_default_store_config(monkeypatch, replay_batch_size=2)


@pytest.fixture
def replayed_delivery_ids(hooks, receiver):
    """Deliver three events three times each to one endpoint, and return the original delivery ids."""
    hooks.endpoints.create(receiver.url, name="e")
    original_ids = emit_deliveries(hooks, 3)
    for _ in range(2):
        hooks.deliver()
        hooks.deliveries.replay(*original_ids)
    hooks.deliver()
    return original_ids


@pytest.mark.parametrize(("should_deliver", "expected_counts"), [(True, [3, 3, 3]), (False, [3, 0, 0])])
@pytest.mark.parametrize("filters", [["--endpoint", "e", "--since", "4d"], ["--all"]])
def test_replay_by_filter_replays_each_event_once_and_skips_pending(
    cli, hooks, replayed_delivery_ids, filters, should_deliver, expected_counts
):
    for count in expected_counts:
        planned = cli.run_json("deliveries", "replay", *filters, "--dry-run")
        replays = cli.run_json("deliveries", "replay", *filters)

        assert len(replays) == len({delivery["event"] for delivery in replays}) == count
        assert [delivery["replay_of"] for delivery in replays] == [delivery["id"] for delivery in planned]
        if should_deliver:
            hooks.deliver()


def test_held_delivery_blocks_replay_only_for_its_own_endpoint(hooks, receiver):
    disabled_id, enabled_id = (hooks.endpoints.create(receiver.url).id for _ in range(2))
    hooks.emit("a")
    hooks.deliver()
    hooks.endpoints.disable(disabled_id)
    hooks.deliveries.replay(endpoint=disabled_id)

    assert [delivery.endpoint for delivery in hooks.deliveries.replay(all=True)] == [enabled_id]


def test_interleaved_replays_with_worker_replay_each_event_once(hooks, replayed_delivery_ids):
    runs = [hooks.deliveries.in_batches("replay", all=True) for _ in range(2)]
    event_ids = []

    for batches in zip(*runs, strict=True):
        event_ids += [delivery.event for batch in batches for delivery in batch]
        hooks.deliver()

    assert list(Counter(event_ids).values()) == [1, 1, 1]


def test_concurrent_replays_replay_each_event_once(hooks, replayed_delivery_ids):
    with ThreadPoolExecutor(4) as executor:
        runs = list(executor.map(lambda _: hooks.deliveries.replay(all=True), range(4)))

    assert sum(map(len, runs)) == hooks.deliveries.count(status="pending") == 3


def test_replay_skips_its_own_deliveries_after_clock_moves_backwards(db, clock, receiver):
    timed_hooks = Hookctl(db, clock=lambda: clock.advance_time(0.001) or clock()).within(Actor(trust_local=True))
    timed_hooks.endpoints.create(receiver.url)
    emit_deliveries(timed_hooks, 3)
    clock.advance_time(3600)
    emit_deliveries(timed_hooks, 1)
    timed_hooks.deliver()
    clock.advance_time(-1800)
    replays = []

    for batch in timed_hooks.deliveries.in_batches("replay", all=True):
        replays += batch
        timed_hooks.deliveries.cancel(all=True)
        assert len(replays) <= 4

    assert len({delivery.event for delivery in replays}) == 4
    timed_hooks.close()


def test_past_time_range_can_be_replayed_repeatedly(timed_hooks, clock, receiver):
    timed_hooks.endpoints.create(receiver.url)
    original_ids = emit_deliveries(timed_hooks, 3)
    for _ in range(3):
        timed_hooks.deliver()
        clock.advance_time(7200)
        first_attempt_at = timed_hooks.deliveries.show(original_ids[0]).last_attempt_at

        replays = timed_hooks.deliveries.replay(until=first_attempt_at + timedelta(minutes=1))

        assert [delivery.replay_of for delivery in replays] == original_ids


def test_dead_letters_are_cancelled_only_with_dead_flag_and_keep_attempts(cli, hooks, receiver):
    hooks.endpoints.create(receiver.url, retry_schedule="none")
    receiver.set_responses(lambda request: int(request.json["type"]))
    failed_id, abandoned_id, _ = (hooks.emit(code).deliveries[0] for code in ("404", "500", "200"))
    hooks.deliver()

    assert (
        cli.run_json("deliveries", "cancel", "--all")
        == cli.run_json("deliveries", "cancel", "--status", "failed")
        == []
    )
    assert "cancel --dead --event" in get_error_output(cli("deliveries", "cancel", failed_id, code=1))
    [pending_id] = hooks.emit("200").deliveries
    assert len(cli.run_json("deliveries", "cancel", "--dead", "--dry-run")) == hooks.deliveries.count(dead=True) == 2
    assert [delivery["id"] for delivery in cli.run_json("deliveries", "cancel", "--dead", "--status-code", 404)] == [
        failed_id
    ]
    assert [(delivery.id, delivery.status) for delivery in hooks.deliveries.cancel(dead=True)] == [
        (abandoned_id, "cancelled")
    ]

    assert [attempt.status_code for attempt in hooks.deliveries.show(failed_id).attempts] == [404]
    assert hooks.deliveries.show(pending_id).status == "pending"
    assert cli.run_json("status")["dead_letters"] == 0
    cli("status", "--check")
