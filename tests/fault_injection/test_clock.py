"""Wall clock jumps of one hour, forward and backward."""

import time

import pytest

from support.faults import WallClock
from support.network import wait_for_value
from support.receiver import Response
from support.work import (
    BlockedResponse,
    delay_response,
    emit_events,
    populate_store,
    run_worker_thread,
    wait_for_workers,
    wait_until_drained,
)

HOUR = 3600


def test_workers_neither_stall_nor_take_over_leases_when_the_clock_jumps(db, hooks, receiver, spawn, tmp_path):
    wall_clock = WallClock(tmp_path)
    receiver.set_responses(delay_response(0.05))
    deliveries = populate_store(hooks, receiver, 2, 60, concurrency=1)
    workers = [spawn("deliver", "--watch", env=wall_clock.env) for _ in range(2)]
    wait_for_workers(db, 2)

    for offset in (HOUR, -HOUR):
        wall_clock.set_offset(offset)
        time.sleep(1.2)
    wait_until_drained(hooks)

    assert sorted(receiver.ids) == sorted(deliveries)
    assert all("taking over" not in worker.stop().err for worker in workers)


def test_attempt_that_fails_after_a_backward_clock_jump_is_retried(timed_hooks, clock, receiver):
    [delivery] = populate_store(timed_hooks, receiver, 1, 1)
    receiver.set_responses(lambda request: clock.advance_time(-HOUR) or 500, 200)

    assert timed_hooks.deliver().pending == 1
    clock.advance_time(5)

    assert timed_hooks.deliver().delivered == 1
    assert receiver.ids == [delivery, delivery]


def test_retry_delay_is_preserved_across_a_backward_clock_jump(timed_hooks, clock, receiver):
    receiver.set_responses(500, 200)
    populate_store(timed_hooks, receiver, 1, 1)
    timed_hooks.deliver()

    clock.advance_time(-HOUR)
    assert timed_hooks.deliver().attempts == 0
    clock.advance_time(5)
    assert timed_hooks.deliver().delivered == 1


def test_expired_pause_stays_expired_after_a_backward_clock_jump(timed_hooks, clock, receiver):
    receiver.set_responses(Response(429, {"retry-after": "10"}), 200)
    populate_store(timed_hooks, receiver, 1, 1)
    timed_hooks.deliver()
    clock.advance_time(10)
    timed_hooks.deliver()

    with run_worker_thread(timed_hooks):
        clock.advance_time(-HOUR)
        time.sleep(0.5)
        emit_events(timed_hooks, 1)
        receiver.wait_for(3)


@pytest.mark.sqlite_only
def test_event_emitted_during_a_clock_jump_that_the_worker_did_not_observe_is_delivered(
    hooks, timed_hooks, clock, receiver
):
    populate_store(hooks, receiver, 1, 1)

    with run_worker_thread(hooks):
        wait_until_drained(hooks)
        clock.advance_time(HOUR)
        emit_events(timed_hooks, 1)
        receiver.wait_for(2)


def test_in_flight_request_does_not_time_out_after_a_forward_clock_jump(timed_hooks, clock, receiver):
    receiver.set_responses(blocked_response := BlockedResponse())
    [delivery] = populate_store(timed_hooks, receiver, 1, 1)

    with run_worker_thread(timed_hooks):
        receiver.wait_for(1)
        clock.advance_time(HOUR)
        time.sleep(0.3)
        blocked_response.open()
        wait_for_value(lambda: timed_hooks.deliveries.show(delivery).status, "delivered")

    assert receiver.ids == [delivery]
