"""The fast path: deliveries that are created while the worker runs."""

import pytest

from hookctl.core.deliveries.health import BREAKER_THRESHOLD


def lease_endpoints(simulation, count, **options):
    for index in range(count):
        simulation.add_endpoint(f"a{index}", 1, **options)
    simulation.run(0.5)
    simulation.store.rows_read = 0


def emit_at_rate(simulation, endpoint_count, rate, seconds):
    for index in range(round(rate * seconds)):
        simulation.emit_deliveries(f"a{index % endpoint_count}")
        simulation.run(1 / rate)


def test_new_delivery_starts_immediately_without_a_fetch(simulation):
    lease_endpoints(simulation, 1)
    emitted_at = simulation.now
    simulation.emit_deliveries("a0")
    simulation.run(0.5)
    assert simulation.start_times["a0"][1:] == [pytest.approx(emitted_at)] and simulation.store.rows_read == 0


def test_step_does_not_read_endpoints_that_did_not_change(simulation):
    lease_endpoints(simulation, 500, latency=3600)
    simulation.store.poll_count = simulation.store.snapshot_count = 0
    emit_at_rate(simulation, 100, 100, 1)
    assert len(simulation.sent_ids) == 600 and simulation.store.rows_read == 0
    assert simulation.store.poll_count >= 100 and simulation.store.snapshot_count <= 11


def test_high_rate_is_read_in_batches_and_opens_enough_connections(simulation):
    lease_endpoints(simulation, 150)
    simulation.is_busy = True
    emit_at_rate(simulation, 150, 3000, 1)
    simulation.store.poll_count = 0
    emit_at_rate(simulation, 150, 3000, 0.5)
    assert len(simulation.sent_ids) > 150 + 4500 - 100
    assert simulation.store.poll_count < 50


def test_new_delivery_does_not_overtake_backlog(simulation):
    simulation.add_endpoint("a0", 200, latency=0.001, concurrency=1)
    emit_at_rate(simulation, 1, 100, 1)
    assert simulation.sent_ids == [f"msg_{number}" for number in range(300)]


@pytest.mark.parametrize("endpoint_count", [1, 500])
def test_missed_delivery_is_found_by_next_snapshot(simulation, endpoint_count):
    lease_endpoints(simulation, endpoint_count, latency=3600)
    simulation.store.reports_new_deliveries = False
    simulation.emit_deliveries("a0")
    simulation.run(0.11)
    assert len(simulation.start_times["a0"]) == 2


def test_missed_delivery_is_found_while_cancelled_request_is_in_flight(simulation):
    lease_endpoints(simulation, 1, latency=3600)
    simulation.store.waiting["a0"].clear()
    simulation.endpoints["a0"].revision += 1
    simulation.store.reports_new_deliveries = False
    simulation.emit_deliveries("a0")
    simulation.run(0.11)
    assert simulation.sent_ids == ["msg_0", "msg_1"]


def test_first_delivery_of_endpoint_does_not_wait_for_regular_snapshot(simulation):
    lease_endpoints(simulation, 400, latency=3600)
    simulation.run(0.01)
    simulation.add_endpoint("new", 1)
    simulation.run(0.015)
    assert len(simulation.start_times["new"]) == 1


def test_large_event_is_fetched_within_memory_quota(simulation):
    lease_endpoints(simulation, 1)
    simulation.emit_deliveries("a0", size=1_000_000)
    simulation.run(0.01)
    assert len(simulation.sent_ids) == 2 and simulation.store.rows_read == 1


def test_new_deliveries_respect_rate_limit_and_stay_in_store(simulation):
    lease_endpoints(simulation, 1, rate_limit=2)
    emit_at_rate(simulation, 1, 100, 2)
    assert len(simulation.sent_ids) <= 1 + 5
    assert len(simulation.scheduler.queues.by_id["a0"].buffer.deliveries) <= 3


def test_new_deliveries_wait_while_unrecorded_failures_hold_breaker_open(simulation):
    simulation.add_endpoint("a0", 1, latency=0.001)
    simulation.run(0.002)  # this commit delays the next one
    simulation.responses["a0"] = 0.001, 500
    simulation.emit_deliveries("a0", BREAKER_THRESHOLD)
    simulation.run(0.03)
    sent_count = len(simulation.sent_ids)
    simulation.emit_deliveries("a0", 10)
    simulation.run(0.005)
    assert len(simulation.sent_ids) == sent_count == 1 + BREAKER_THRESHOLD


def test_delivery_committed_after_snapshot_keeps_snapshots_current(simulation, monkeypatch):
    lease_endpoints(simulation, 1, latency=0.01, rate_limit=2)
    store = simulation.store
    read_new_deliveries = store._read_new_deliveries

    def emit_and_read():
        monkeypatch.undo()
        monkeypatch.setattr(store, "notify_change", lambda: None)  # as when LISTEN has no effect
        simulation.responses["a0"] = 10, 200
        simulation.emit_deliveries("a0", 2)
        store._has_changed = False
        return read_new_deliveries()

    monkeypatch.setattr(store, "_read_new_deliveries", emit_and_read)
    simulation.run(1.1)
    assert simulation.start_times["a0"] == pytest.approx([1000, 1001.01, 1001.5], abs=0.011)
