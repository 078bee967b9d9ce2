"""An endpoint's condition, activity and advice."""

import pytest

from hookctl import Hookctl, NotFound
from hookctl.core import advice
from hookctl.core.roles import CUSTOMER, VIEWER, Actor
from support.faults import fetch_rows
from support.receiver import Response
from support.sending import deliver_event, emit_deliveries

HOUR = 3600


def get_bucket_counts(buckets):
    """Return the (succeeded, failed) counts of non-empty `buckets`, keyed by age in buckets."""
    return {
        age: (bucket.succeeded, bucket.failed)
        for age, bucket in enumerate(reversed(buckets))
        if bucket.succeeded or bucket.failed
    }


def test_activity_is_counted_hourly_and_expires_after_a_week(db, timed_hooks, clock, receiver):
    hooks = timed_hooks
    clock.now = clock.now // (6 * HOUR) * 6 * HOUR + 10
    hooks.endpoints.create(receiver.url, name="e")
    receiver.set_responses(400, 200)
    emit_deliveries(hooks, 3)
    hooks.deliver()
    deliver_event(hooks)
    clock.advance_time(7 * HOUR)
    deliver_event(hooks)

    activity = hooks.endpoints.activity("e")
    assert (len(activity.day), len(activity.week)) == (24, 28)
    assert (get_bucket_counts(activity.day), get_bucket_counts(activity.week)) == (
        {0: (1, 0), 7: (3, 1)},
        {0: (1, 0), 1: (3, 1)},
    )
    assert [clock.now - buckets[-1].start.timestamp() for buckets in (activity.day, activity.week)] == [10, HOUR + 10]

    clock.advance_time((168 - 7) * HOUR)
    deliver_event(hooks)

    activity = hooks.endpoints.activity("e")
    assert (get_bucket_counts(activity.day), get_bucket_counts(activity.week)) == ({0: (1, 0)}, {0: (1, 0), 27: (1, 0)})
    assert fetch_rows(db, "SELECT count(*) FROM activity") == [(2,)]


def test_activity_is_scoped_to_the_account_and_deleted_with_its_endpoint(db, timed_hooks, clock, receiver):
    hooks = timed_hooks
    endpoint_ids = {account: hooks.endpoints.create(receiver.url, account=account).id for account in ("a", "b", "c")}
    for account in endpoint_ids:
        deliver_event(hooks, account=account)
    viewer = hooks.within(Actor(VIEWER, "c"))
    with pytest.raises(NotFound):
        viewer.endpoints.activity(endpoint_ids["a"])

    hooks.accounts.erase("a")
    hooks.endpoints.delete(endpoint_ids["b"])
    clock.advance_time(60)
    hooks.prune("1s")

    assert fetch_rows(db, "SELECT endpoint_id FROM activity") == [(endpoint_ids["c"],)]
    assert list(get_bucket_counts(viewer.endpoints.activity(endpoint_ids["c"]).day).values()) == [(1, 0)]


@pytest.mark.sqlite_only
def test_activity_is_backed_up_and_migrated(hooks, receiver, tmp_path, new_postgres):
    hooks.endpoints.create(receiver.url, name="e")
    deliver_event(hooks)

    hooks.backup(backup := tmp_path / "backup.db")
    with Hookctl(tmp_path / "restored.db") as restored:
        restored.restore(backup)
        restored.migrate(target := new_postgres())

    with Hookctl(target) as migrated_client:
        assert list(get_bucket_counts(migrated_client.endpoints.activity("e").week).values()) == [(1, 0)]


def test_condition_and_advice_follow_endpoint_state_changes(timed_hooks, clock, receiver):
    hooks = timed_hooks
    customer = timed_hooks.within(Actor(CUSTOMER, "default"))

    def describe_condition():
        endpoint_advice = advice.get_endpoint_advice(endpoint := customer.endpoints.show("e"))
        return f"{endpoint.condition}: {endpoint_advice and endpoint_advice.meaning}"

    new_endpoint = hooks.endpoints.create(receiver.url, name="e")
    assert (describe_condition(), new_endpoint.success_rate, new_endpoint.latency_ms, new_endpoint.last_attempt_at) == (
        "new: None",
        None,
        None,
        None,
    )
    receiver.set_responses(200, 404, Response(429, {"retry-after": 60}), 410)
    deliver_event(hooks)
    assert describe_condition() == "healthy: None"
    deliver_event(hooks)
    assert describe_condition().startswith("failing: Your server has nothing at this URL")
    attempted_endpoint = hooks.endpoints.show("e")
    assert (attempted_endpoint.success_rate, attempted_endpoint.last_attempt_at.timestamp()) == (
        0.5,
        clock.now,
    ) and attempted_endpoint.latency_ms > 0
    deliver_event(hooks)
    assert describe_condition().startswith("paused: Sending is paused because your server asked")
    clock.advance_time(61)
    hooks.deliver()
    assert describe_condition().startswith(
        "disabled: This endpoint was disabled because your server responded with 410"
    )
    customer.endpoints.disable("e")
    assert describe_condition().startswith("disabled: Someone in your account")
    hooks.endpoints.disable("e")
    assert describe_condition().startswith("disabled: We disabled")
    hooks.endpoints.update("e", challenge=True)
    hooks.endpoints.enable("e")
    assert describe_condition().startswith("unverified: Your server has yet to prove")
    receiver.set_responses(200)
    hooks.deliver()
    assert "webhook-challenge-response" in advice.get_endpoint_advice(hooks.endpoints.show("e")).remedy
