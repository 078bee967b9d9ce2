"""Listing, replaying, retrying and cancelling deliveries."""

import pytest

from support.sending import deliver_event, emit_deliveries, get_error_output

HOUR = 3600


def get_ids(deliveries):
    return [delivery["id"] for delivery in deliveries]


@pytest.fixture
def delivery_ids_by_status(timed_hooks, clock, receiver):
    """Create one day-old delivery per status, whose endpoint, account and type are named after that status."""
    clock.advance_time(-24 * HOUR)
    status_codes = {"delivered": 200, "failed": 404, "abandoned": 500, "pending": 503, "held": 0, "cancelled": 0}
    receiver.set_responses(lambda request: status_codes[request.json["type"]])
    delivery_ids = {}
    for status in status_codes:
        schedule = "none" if status == "abandoned" else "7d"
        timed_hooks.endpoints.create(receiver.url, name=status, account=status, retry_schedule=schedule)
        [delivery_ids[status]] = timed_hooks.emit(status, account=status).deliveries
    timed_hooks.endpoints.disable("held")
    timed_hooks.deliveries.cancel(delivery_ids["cancelled"])
    clock.advance_time(23 * HOUR)
    timed_hooks.deliver()
    return delivery_ids


def test_list_filters_select_matching_deliveries(cli, hooks, delivery_ids_by_status):
    def list_statuses(*filters):
        return [delivery["status"] for delivery in cli.run_json("deliveries", "list", *filters)]

    assert list_statuses() == list(delivery_ids_by_status)[::-1]
    for status in delivery_ids_by_status:
        assert list_statuses("--status", status) == [status]
    for option in "--endpoint", "--account", "--type":
        assert list_statuses(option, "failed") == ["failed"]
    assert list_statuses("--event", hooks.deliveries.show(delivery_ids_by_status["held"]).event) == ["held"]
    assert (list_statuses("--status-code", 200), list_statuses("--status-code", 503)) == (["delivered"], ["pending"])
    assert (list_statuses("--dead"), list_statuses("--dead", "--status-code", 404)) == (
        ["abandoned", "failed"],
        ["failed"],
    )
    assert list_statuses("--since", "2h") == [
        "pending",
        "abandoned",
        "failed",
        "delivered",
    ]  # compares the last attempt's time
    assert list_statuses("--until", "2h") == ["cancelled", "held"]  # compares the creation time


@pytest.mark.sqlite_only
def test_delivery_json_includes_attempt_fields(cli, delivery_ids_by_status):
    delivery = cli.run_json("deliveries", "show", delivery_ids_by_status["pending"])

    [attempt] = delivery.pop("attempts")
    assert delivery.pop("worker_lost_at") is None
    assert [delivery] == cli.run_json("deliveries", "list", "--status", "pending")
    assert delivery.keys() >= {"id", "event", "endpoint", "created_at", "next_attempt_at", "replay_of"}
    assert (delivery["attempt_count"], delivery["last_status_code"], delivery["last_attempt_at"]) == (
        1,
        503,
        attempt["at"],
    )
    assert (attempt["status_code"], attempt["error"], attempt["response"]) == (503, delivery["last_error"], "")
    assert attempt["duration_ms"] > 0


def test_list_reports_truncation_and_limit_0_returns_all(db, cli, hooks, receiver):
    hooks.endpoints.create(receiver.url)
    delivery_ids = emit_deliveries(hooks, 2001)[::-1]

    result = cli("deliveries", "list")

    assert [row.split("\t")[0] for row in result.stdout.splitlines()] == delivery_ids[
        :50
    ] and "--limit 0" in result.stderr
    assert cli("deliveries", "list", "--limit", 2001).stderr == ""
    assert get_ids(cli.run_json("deliveries", "list", "--limit", 0)) == delivery_ids
    assert get_ids(cli.run_json("deliveries", "cancel", "--all")) == delivery_ids[::-1]
    assert len(cli.run_json("deliveries", "replay", "--all")) == hooks.deliveries.count(status="pending") == 2001


def test_replay_has_new_id_and_same_body_and_preserves_original(db, cli, hooks, receiver):
    hooks.endpoints.create(receiver.url)
    original = deliver_event(hooks)
    hooks.deliveries.cancel(*emit_deliveries(hooks, 1))  # advances the account's sequence

    replays = [*cli.run_json("deliveries", "replay", original.id), *cli.run_json("deliveries", "replay", original.id)]
    hooks.deliver()

    assert [(delivery["replay_of"], delivery["status"], delivery["attempt_count"]) for delivery in replays] == [
        (original.id, "pending", 0)
    ] * 2
    assert sorted(receiver.ids) == sorted({original.id, *get_ids(replays)})
    assert len({request.body for request in receiver.requests}) == 1
    assert hooks.deliveries.show(original.id) == original


def test_failed_original_and_failed_replay_count_as_one_dead_letter(hooks, receiver):
    hooks.endpoints.create(receiver.url, retry_schedule="1ms")
    receiver.set_responses(500)
    emit_deliveries(hooks, 1)
    hooks.deliver(drain=True)
    [replay] = hooks.deliveries.replay(dead=True)
    assert hooks.deliver(drain=True).attempts == 2  # the replay gets the full retry schedule

    assert [delivery.id for delivery in hooks.deliveries.list(dead=True)] == [replay.id]
    assert [delivery.replay_of for delivery in hooks.deliveries.replay(dead=True)] == [replay.id]
    assert hooks.deliveries.replay(dead=True) == []


@pytest.mark.parametrize(
    ("action", "eligible_statuses"),
    [
        ("replay", ["delivered", "failed", "abandoned", "cancelled"]),
        ("retry", ["pending"]),
        ("cancel", ["pending", "held"]),
    ],
)
def test_action_applies_to_eligible_statuses_and_rejects_others(cli, delivery_ids_by_status, action, eligible_statuses):
    before = cli.run_json("deliveries", "list")
    eligible_ids = [delivery_ids_by_status[status] for status in eligible_statuses]

    assert get_ids(cli.run_json("deliveries", action, "--all", "--dry-run")) == eligible_ids
    for ineligible_id in set(delivery_ids_by_status.values()) - set(eligible_ids):
        output = get_error_output(cli("deliveries", action, *eligible_ids, ineligible_id, code=1))
        assert ineligible_id in output and "hint:" in output
    assert cli.run_json("deliveries", "list") == before

    assert [
        delivery["replay_of"] or delivery["id"] for delivery in cli.run_json("deliveries", action, "--all")
    ] == eligible_ids


@pytest.mark.sqlite_only
def test_delivery_to_deleted_endpoint_is_not_replayed(cli, hooks, delivery_ids_by_status):
    hooks.endpoints.delete("failed")

    assert "deleted" in get_error_output(cli("deliveries", "replay", delivery_ids_by_status["failed"], code=1))
    assert [delivery.replay_of for delivery in hooks.deliveries.replay(dead=True)] == [
        delivery_ids_by_status["abandoned"]
    ]


def test_retry_makes_delivery_due_immediately_with_same_id(cli, hooks, receiver, delivery_ids_by_status):
    receiver.set_responses(200)

    cli("deliveries", "retry", "--endpoint", "pending")

    assert hooks.deliver().delivered == 1
    assert receiver.ids.count(delivery_ids_by_status["pending"]) == 2


@pytest.mark.parametrize("action", ["replay", "retry", "cancel"])
def test_action_requires_exactly_one_of_ids_filter_or_all(cli, action):
    assert "--all" in get_error_output(cli("deliveries", action, code=2))
    get_error_output(cli("deliveries", action, "msg_1", "--dead", code=2))
