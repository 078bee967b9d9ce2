"""`until` on `endpoints recover` and `events send`, and `endpoints recover --all`."""

import pytest

from hookctl import Forbidden, InvalidInput
from hookctl.core.roles import APPLICATION, CUSTOMER, Actor
from hookctl.core.times import format_rfc3339
from support.sending import deliver_event, get_error_output


def test_until_bounds_recovery_and_backfill(cli, timed_hooks, clock, receiver):
    timed_hooks.endpoints.create(receiver.url, name="failing")
    receiver.set_responses(400)
    since = format_rfc3339(clock() + 30)
    until = format_rfc3339(clock() + 90)
    event_ids = []
    for _ in range(3):
        event_ids.append(deliver_event(timed_hooks).event)
        clock.advance_time(60)
    timed_hooks.endpoints.create(receiver.url, name="new")
    time_range = ["--since", since, "--until", until]

    assert cli.run_json("endpoints", "recover", "failing", "--until", until, "--dry-run")["replayed"] == 2
    assert cli.run_json("endpoints", "recover", "failing", *time_range)["replayed"] == 1
    cli("events", "send", "--endpoint", "new", *time_range)

    assert [delivery.event for delivery in timed_hooks.deliveries.list(status="pending")] == [event_ids[1]] * 2


@pytest.mark.sqlite_only
def test_ambiguous_arguments_are_rejected(cli, hooks):
    hooks.endpoints.create("https://example.com", name="a")

    for arguments in ([], ["a", "--all"], ["a", "--account", "default"]):
        assert "--all" in get_error_output(cli("endpoints", "recover", *arguments, code=2))
    assert "since" in get_error_output(cli("events", "send", "--endpoint", "a", "--until", "1h", code=2))
    with pytest.raises(InvalidInput, match="one endpoint or all"):
        hooks.endpoints.recover()
    for call in (hooks.endpoints.recover, hooks.events.send):
        with pytest.raises(InvalidInput, match="before since"):
            call(endpoint="a", since="1h", until="2h")


def test_recover_all_covers_each_endpoint_that_the_actor_may_change(cli, hooks, receiver):
    hooks.endpoints.disable(hooks.endpoints.create(receiver.url, account="hookctl").id)  # keeps the alerts held
    endpoint_ids = {}
    for account, status in (("dead", 400), ("gone", 410), ("waiting", 503), ("healthy", 200)):
        endpoint_ids[account] = hooks.endpoints.create(receiver.url, account=account, retry_schedule="1h").id
        receiver.set_responses(status)
        deliver_event(hooks, account=account)
    application = hooks.within(Actor(APPLICATION)).endpoints
    customer = hooks.within(Actor(CUSTOMER, "dead")).endpoints

    assert len(cli.run_json("endpoints", "recover", "--all", "--dry-run")) == 4
    assert endpoint_ids["gone"] in cli("endpoints", "recover", "--all", "--account", "gone", "--dry-run").stdout
    assert [result.endpoint for result in customer.recover(all=True, dry_run=True)] == [endpoint_ids["dead"]]
    with pytest.raises(Forbidden):
        customer.recover(all=True, account="gone")
    results = application.recover(all=True)

    assert [(result.endpoint, result.retried, result.replayed, result.reenabled) for result in results] == [
        (endpoint_ids["dead"], 0, 1, False),
        (endpoint_ids["gone"], 0, 1, True),
        (endpoint_ids["waiting"], 1, 0, False),
    ]
    receiver.set_responses(200)
    assert hooks.deliver().delivered == 3 and application.recover(all=True) == []
