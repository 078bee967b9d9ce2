"""The worker loop's part in scheduling: its waits, heartbeats, errors and shutdown, in virtual time."""

import asyncio
import time

import pytest

from hookctl.core.deliveries.log_events import HEARTBEAT_EVENT
from hookctl.core.errors import StoreUnavailable
from support.simulation import NO_SOCKET


def list_log_names(simulation):
    return [event.name for event in simulation.store.events if event is not HEARTBEAT_EVENT]


def test_single_attempt_is_recorded_when_it_finishes(simulation):
    simulation.add_endpoint("a", 1, latency=0.01)
    simulation.run(0.011)
    assert len(simulation.store.recorded) == 1


def test_idle_worker_polls_once_a_second(simulation):
    simulation.run(5)
    assert simulation.store.poll_count == 5


def test_buffer_is_refilled_before_it_is_empty(simulation):
    simulation.add_endpoint("a", 500, latency=0.0001, concurrency=1)
    simulation.run(0.051)
    assert len(simulation.sent_ids) == 500


def test_dispatch_continues_during_slow_fetch(simulation):
    simulation.add_endpoint("live", 1, latency=0.01)
    simulation.run(0.5)
    simulation.store.fetch_seconds = 0.05
    simulation.emit_deliveries("live")
    simulation.add_endpoint("large", 1, size=1_000_000, latency=1)
    simulation.run(0.06)
    assert (simulation.start_times["live"][-1], *simulation.start_times["large"]) == pytest.approx((1000.5, 1000.55))


def test_requests_beyond_one_iteration_start_without_waiting(simulation):
    for index in range(200):
        simulation.add_endpoint(f"a{index}", 1)
    simulation.run(0.001)
    assert len(simulation.sent_ids) == 200


def test_rate_limited_queue_keeps_one_timer(simulation):
    simulation.add_endpoint("limited", 2, rate_limit=1, latency=0.01)
    simulation.add_endpoint("busy", 100, latency=0.001, concurrency=1)
    simulation.run(0.5)
    assert simulation.count_timers() < 10


def test_request_without_socket_is_repeated_and_not_recorded(simulation):
    simulation.add_endpoint("a", 1, status=NO_SOCKET)
    simulation.run(0.1)
    simulation.responses["a"] = 0.01, 200
    simulation.run(0.2)
    assert [attempt.number for attempt in simulation.store.recorded] == [1]


def test_slow_rendering_throttles_account(simulation, monkeypatch):
    cpu_times = iter([0, 0.1])
    monkeypatch.setattr(time, "thread_time", lambda: next(cpu_times, 0))
    simulation.add_endpoint("other", 1, latency=10)
    simulation.add_endpoint("costly", 2, size=20_000, body='["{data}"]')
    simulation.run(1)
    assert simulation.start_times["costly"] == pytest.approx([1000, 1000.9], abs=0.01)


def test_destination_is_freed_with_its_lease(simulation):
    simulation.add_endpoint("a", 1)
    simulation.run(1)
    assert len(simulation.destinations) == 1
    simulation.run(12)
    assert not simulation.destinations


def test_challenge_is_recorded_when_it_finishes(simulation):
    simulation.add_endpoint("a", latency=0.3)
    simulation.store.challenged.append(simulation.endpoints["a"])
    simulation.run(0.31)
    assert simulation.store.challenge_results == [(simulation.endpoints["a"], None)]
    assert not simulation.scheduler.has_challenges


def test_worker_registers_first_and_reports_heartbeats_and_limits(create_simulation):
    simulation = create_simulation(1024)
    for index in range(200):
        simulation.add_endpoint(f"a{index}", 1, account="noisy", latency=3600)
    simulation.run(4.5)
    assert len(simulation.store.heartbeats) == 5 and simulation.store.events.count(HEARTBEAT_EVENT) == 4
    assert list_log_names(simulation) == ["worker.limited"]


def test_heartbeats_stop_only_when_a_step_stalls(simulation):
    simulation.run(100.5)
    simulation.store.is_responding = False
    simulation.run(100)
    assert len(simulation.store.heartbeats) == pytest.approx(160, abs=1)


def test_draining_worker_flushes_alerts_and_unregisters(simulation):
    simulation.store.is_draining = simulation.store.has_delayed_alerts = True
    simulation.add_endpoint("a", 10)
    simulation.run(1)
    assert simulation.worker_task.done() and simulation.store.was_unregistered
    assert len(simulation.store.recorded) == 10 and not simulation.store.has_delayed_alerts


def test_store_outage_stops_dispatch_is_reported_and_loses_no_attempt(simulation):
    simulation.add_endpoint("a", 20, latency=0.01, concurrency=1)
    simulation.run(0.005)
    simulation.store.error = StoreUnavailable("it is down")
    simulation.run(2)
    assert len(simulation.sent_ids) == 2 and simulation.store.failed_poll_count == 10
    simulation.store.error = None
    simulation.run(1)
    assert [attempt.delivery for attempt in simulation.store.recorded] == simulation.sent_ids
    assert len(simulation.sent_ids) == 20 and list_log_names(simulation) == ["store.unavailable", "store.available"]


def test_outage_of_fetches_alone_is_reported_once(simulation):
    simulation.store.fetch_error = StoreUnavailable("it is down")
    simulation.add_endpoint("a", 1, size=1_000_000)
    simulation.run(5)
    simulation.store.fetch_error = None
    simulation.run(1)
    assert len(simulation.sent_ids) == 1 and list_log_names(simulation) == ["store.unavailable", "store.available"]


def test_stopping_worker_times_out_on_unavailable_store(simulation):
    simulation.add_endpoint("a", 1)
    simulation.run(0.01)
    simulation.store.error = StoreUnavailable("it is down")
    simulation.stop.set()
    simulation.run(9)
    with pytest.raises(StoreUnavailable, match="could not be recorded"):
        simulation.run(2)
    assert not simulation.store.was_unregistered


def test_stopping_worker_with_only_prefetched_deliveries_does_not_wait_for_store(simulation):
    simulation.add_endpoint("a", 2, latency=0.01, rate_limit=1)
    simulation.run(0.3)
    simulation.store.error = StoreUnavailable("it is down")
    simulation.run(0.1)
    simulation.stop.set()
    simulation.run(0.15)
    assert simulation.worker_task.done() and len(simulation.sent_ids) == 1


def test_cancelled_worker_records_requests_in_flight(simulation):
    simulation.add_endpoint("a", 10, latency=1)
    simulation.run(0.5)
    simulation.worker_task.cancel()
    with pytest.raises(asyncio.CancelledError):
        simulation.run(1)
    assert len(simulation.store.recorded) == len(simulation.sent_ids) == 4


def test_error_in_callback_aborts_worker_at_once_and_starts_no_more_requests(simulation):
    simulation.add_endpoint("a", 10, concurrency=1, latency=0.02)
    simulation.run(0.005)
    simulation.add_endpoint("broken", 1, status=ZeroDivisionError())
    with pytest.raises(ZeroDivisionError):
        simulation.run(0.01)
    simulation.advance_time(1)
    assert len(simulation.sent_ids) == 1 and not simulation.store.was_unregistered


def test_error_of_unrelated_task_is_logged_and_does_not_stop_worker(simulation, caplog):
    simulation.run(0.1)
    future = simulation.worker_task.get_loop().create_future()
    future.set_exception(ZeroDivisionError())
    del future  # the loop reports an exception that nobody retrieved
    simulation.add_endpoint("a", 1)
    simulation.run(1)
    assert "ZeroDivisionError" in caplog.text and len(simulation.store.recorded) == 1
