"""The counters that `status` reads, which each write updates."""

import pytest

from support.counts import find_count_mismatches
from support.faults import fetch_rows, is_postgres
from support.network import wait_for_value
from support.work import BlockedResponse, emit_events, populate_store, run_worker_thread

HOUR_SECONDS = 3600


def test_counters_track_every_delivery_transition(db, timed_hooks, clock, receiver):
    hooks = timed_hooks
    receiver.set_responses(lambda request: [200, 404, 500][int(request.path[1:])])
    populate_store(hooks, receiver, 3, 2, retry_schedule="none")
    steps = [
        (hooks.deliver, {"delivered": 2, "failed": 2, "abandoned": 2}, 4),
        (lambda: hooks.deliveries.replay(endpoint="e1"), {"pending": 2}, 2),
        (lambda: hooks.endpoints.disable("e1"), {"pending": 0, "held": 2}, 2),
        (lambda: hooks.deliveries.cancel(dead=True), {"abandoned": 0, "cancelled": 2}, 0),
        (lambda: hooks.endpoints.delete("e1"), {"held": 0, "cancelled": 4}, 0),
        (lambda: clock.advance_time(HOUR_SECONDS) or emit_events(hooks, 1, resource="r"), {"pending": 2}, 0),
        (lambda: hooks.prune(older_than="1m"), {"delivered": 0, "failed": 0, "cancelled": 0}, 0),
        (hooks.deliver, {"pending": 0, "delivered": 1, "abandoned": 1}, 1),
        (lambda: hooks.accounts.erase("default"), {"delivered": 0, "abandoned": 0}, 0),
    ]
    expected = dict.fromkeys(hooks.status().deliveries, 0)

    for run_step, changes, dead_letter_count in steps:
        run_step()
        expected |= changes
        status = hooks.status()
        assert (status.deliveries, status.dead_letters, status.recent_dead_letters) == (
            expected,
            dead_letter_count,
            dead_letter_count,
        )
        assert not find_count_mismatches(db)
    assert fetch_rows(db, "SELECT * FROM dead_hours") == []


def test_dead_letter_is_recent_until_latest_in_its_hour_is_24_hours_old(timed_hooks, clock, receiver):
    receiver.set_responses(404)
    clock.advance_time(HOUR_SECONDS - clock() % HOUR_SECONDS)
    timed_hooks.endpoints.create(receiver.url)
    for elapsed_seconds in (60, 600, HOUR_SECONDS):
        clock.advance_time(elapsed_seconds)
        timed_hooks.emit("a.b")
        timed_hooks.deliver()

    for elapsed_seconds, recent_count in [(23 * HOUR_SECONDS - 1, 3), (2, 1), (HOUR_SECONDS - 2, 1), (2, 0)]:
        clock.advance_time(elapsed_seconds)
        assert (timed_hooks.status().dead_letters, timed_hooks.status().recent_dead_letters) == (3, recent_count)


def test_attempt_of_delivery_lost_in_failover_is_not_counted(db, hooks, receiver):
    receiver.set_responses(blocked_response := BlockedResponse())
    lost_id, remaining_id = populate_store(hooks, receiver, 1, 2)

    with run_worker_thread(hooks):
        receiver.wait_for(2)
        with hooks._db.write() as connection:  # Simulate failover to a replica that lacks the row.
            connection.execute(t"DELETE FROM deliveries WHERE id = {lost_id}")
            connection.execute("UPDATE endpoints SET pending_count = 1")
        blocked_response.open()
        wait_for_value(lambda: hooks.deliveries.show(remaining_id).status, "delivered")

    assert lost_id in receiver.ids and not find_count_mismatches(db)


@pytest.mark.parametrize("status_code", [200, 404])
def test_status_does_not_query_deliveries_table(db, hooks, receiver, status_code):
    receiver.set_responses(status_code)
    populate_store(hooks, receiver, 1, 3)
    hooks.deliver()
    emit_events(hooks, 2)
    before = hooks.status()

    with hooks._db.write() as connection:
        connection.execute("DROP TABLE hookctl.deliveries" if is_postgres(db) else "DROP TABLE deliveries")

    after = hooks.status()
    assert (after.deliveries, after.recent_dead_letters) == (before.deliveries, before.recent_dead_letters)
    assert sum(after.deliveries.values()) == 5
