"""The scheduler's rules, on a fake clock."""

import copy
from collections import Counter

import pytest


def count_starts_per_round(start_times):
    return list(Counter(start_times).values())


def test_window_doubles_each_round_trip_up_to_concurrency(simulation):
    simulation.add_endpoint("a", 100)
    simulation.run(1)
    assert count_starts_per_round(simulation.start_times["a"]) == [4, 8, 16, 32, 32, 8]


def test_window_does_not_grow_without_success(simulation):
    simulation.add_endpoint("a", 100, latency=3600)
    simulation.run(5)
    assert len(simulation.start_times["a"]) == 4


@pytest.mark.parametrize("status", [429, None])
def test_window_halves_once_per_overloaded_round_trip(simulation, status):
    simulation.add_endpoint("a", 1000)
    simulation.run(0.4)
    simulation.responses["a"] = 0.1, status
    simulation.run(0.2)
    assert count_starts_per_round(simulation.start_times["a"]) == [4, 8, 16, 32, 32, 16]


@pytest.mark.parametrize("concurrency", [1, 3, 50])
def test_concurrency_is_reached_and_never_exceeded(simulation, concurrency):
    simulation.add_endpoint("a", 400, concurrency=concurrency)
    simulation.run(1)
    assert simulation.max_in_flight["a"] == concurrency


@pytest.mark.parametrize("rate", [0.5, 10, 250])
def test_rate_limit_is_reached_and_never_exceeded(simulation, rate):
    simulation.add_endpoint("a", 5000, latency=0.01, rate_limit=rate)
    simulation.run(10)
    start_times = simulation.start_times["a"]
    assert len(start_times) >= 10 * rate - 1
    assert all(start_time - start_times[0] >= number / rate - 0.011 for number, start_time in enumerate(start_times))


def test_rate_limit_continues_from_previous_lease_holder(simulation):
    simulation.add_endpoint("a", 1, rate_limit=1)
    simulation.endpoints["a"].health.last_attempt_at = simulation.now - 0.25
    simulation.run(1)
    assert simulation.start_times["a"] == [pytest.approx(1000.75, abs=0.011)]


def test_idle_period_allows_no_burst_above_rate_limit(simulation):
    simulation.add_endpoint("a", 1, latency=0.01, rate_limit=10)
    simulation.run(5)
    simulation.emit_deliveries("a", 20)
    simulation.run(0.5)
    assert len(simulation.start_times["a"]) <= 1 + 6


def test_scheduler_stops_dispatch_when_snapshot_is_older_than_200_ms(simulation):
    simulation.add_endpoint("a", 50, latency=0.03, concurrency=1)
    simulation.run(0.01)
    simulation.store.is_responding = False
    simulation.run(5)
    assert 0.15 < simulation.start_times["a"][-1] - 1000 <= 0.2
    simulation.store.is_responding = True
    simulation.run(2)
    assert len(simulation.start_times["a"]) == 50


@pytest.mark.parametrize("change", ["disabled", "cancelled"])
def test_prefetched_deliveries_are_discarded_at_next_snapshot(simulation, change):
    simulation.add_endpoint("a", 10, concurrency=1)
    simulation.run(0.05)
    changed = simulation.endpoints["a"] = copy.deepcopy(simulation.endpoints["a"])
    changed.revision += 1
    if change == "disabled":
        changed.state = "disabled"
    else:
        simulation.store.waiting["a"] = dict(list(simulation.store.waiting["a"].items())[:1])
    simulation.store.notify_change()
    simulation.run(2)
    assert len(simulation.start_times["a"]) == 1 and simulation.scheduler.is_idle


def test_410_halts_queue_before_attempt_is_recorded(simulation):
    simulation.add_endpoint("a", 10, latency=0.02, status=410, concurrency=1)
    simulation.run(0.01)
    simulation.store.is_responding = False
    simulation.run(1)
    assert len(simulation.start_times["a"]) == 1


def test_idle_queue_keeps_lease_until_idle_timeout(simulation):
    simulation.add_endpoint("a", 1)
    simulation.run(9)
    assert simulation.store.leased == {"a"}
    simulation.run(2)
    assert not simulation.store.leased


@pytest.mark.parametrize("latency", [1, 3, 10])
def test_a_slow_endpoint_reaches_its_concurrency(simulation, latency):
    simulation.add_endpoint("a", 1000, latency=latency, concurrency=32)
    simulation.run(latency * 5)
    assert simulation.max_in_flight["a"] == 32


def test_stopping_worker_releases_idle_queues_and_starts_no_request(simulation):
    simulation.add_endpoint("idle", 1)
    simulation.add_endpoint("slow", 1, latency=30)
    simulation.run(1)
    simulation.stop.set()
    simulation.emit_deliveries("idle")
    simulation.run(1)
    assert len(simulation.start_times["idle"]) == 1 and simulation.store.leased == {"slow"}


def test_stalled_queue_resumes_without_waiting_for_a_delayed_commit(simulation):
    for index in range(500):  # their commit delays the next one by 0.5 s
        simulation.add_endpoint(f"a{index}", 1, latency=2.95)
    simulation.add_endpoint("slow", 2, latency=3, concurrency=1)
    simulation.run(3.11)
    assert len(simulation.start_times["slow"]) == 2


def test_small_event_is_sent_when_preceding_large_event_is_cancelled(simulation):
    for index in range(30):
        simulation.add_endpoint(f"a{index}", 4, account="noisy", latency=3600, size=4_000_000)
    simulation.run(0.5)
    simulation.add_endpoint("blocked", 1, account="noisy", size=4_000_000)
    simulation.run(0.5)
    assert not simulation.start_times["blocked"]
    simulation.store.waiting["blocked"].clear()
    simulation.endpoints["blocked"].revision += 1
    simulation.store.reports_new_deliveries = False
    simulation.emit_deliveries("blocked")
    simulation.run(0.5)
    assert len(simulation.start_times["blocked"]) == 1
