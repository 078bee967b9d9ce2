"""Several workers on one store, and endpoint changes while they run."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
from standardwebhooks import Webhook

from hookctl.store.queue import leases
from support.faults import fetch_rows
from support.network import wait_for_value, wait_until
from support.work import (
    BlockedResponse,
    delay_response,
    emit_events,
    find_duplicate_ids,
    populate_store,
    run_worker_thread,
    wait_for_workers,
    wait_until_drained,
)


@contextmanager
def run_three_workers(db, hooks):
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(run_worker_thread(hooks))
        wait_for_workers(db, 3)
        yield


def count_leases_per_worker(db):
    return sorted(Counter(fetch_rows(db, "SELECT owner FROM endpoints WHERE owner IS NOT NULL")).values())


def test_two_concurrent_workers_send_each_delivery_once(hooks, receiver, spawn):
    deliveries = populate_store(hooks, receiver, 4, 25)

    workers = [spawn("deliver", "--json") for _ in range(2)]

    assert sum(worker.wait_for_exit().lines[0]["delivered"] for worker in workers) == 100
    assert sorted(receiver.ids) == sorted(deliveries)


@pytest.mark.sqlite_only
def test_child_workers_drain_retries_and_their_counts_are_summed(hooks, receiver, spawn):
    receiver.set_responses(500, 500, 500, 200)
    populate_store(hooks, receiver, 4, 25, retry_schedule="50ms")

    [summary] = spawn("deliver", "--drain", "--workers", 2, "--json").wait_for_exit().lines

    assert (summary["attempts"], summary["delivered"], len(receiver.requests)) == (103, 100, 103)


def test_concurrency_limit_applies_across_workers(db, hooks, receiver):
    lock = threading.Lock()
    in_flight_counts = Counter()
    max_in_flight_counts = Counter()

    def track_concurrency(request):
        with lock:
            in_flight_counts[request.path] += 1
            max_in_flight_counts[request.path] = max(max_in_flight_counts[request.path], in_flight_counts[request.path])
        time.sleep(0.04)
        with lock:
            in_flight_counts[request.path] -= 1
        return 200

    receiver.set_responses(track_concurrency)
    populate_store(hooks, receiver, 2, 60, concurrency=3)
    with run_three_workers(db, hooks):
        wait_until_drained(hooks)

    assert max_in_flight_counts == {"/0": 3, "/1": 3} and not find_duplicate_ids(receiver)


def test_rate_limit_applies_across_concurrent_and_consecutive_workers(db, hooks, receiver):
    populate_store(hooks, receiver, 1, 0, rate_limit=10)
    start_time = time.monotonic()
    for _ in range(4):
        emit_events(hooks, 1)
        hooks.deliver()
    assert receiver.requests[-1].at - start_time > 0.28

    with run_three_workers(db, hooks):
        start_time = time.monotonic()
        emit_events(hooks, 11)
        wait_until_drained(hooks)

    assert receiver.requests[-1].at - start_time > 0.98


def test_endpoints_are_rebalanced_when_a_worker_joins_or_leaves(db, hooks, receiver):
    receiver.set_responses(delay_response(0.1))
    populate_store(hooks, receiver, 4, 600, concurrency=1)

    with run_worker_thread(hooks):
        wait_for_value(lambda: count_leases_per_worker(db), [4])
        with run_worker_thread(hooks):
            wait_for_value(lambda: count_leases_per_worker(db), [2, 2])
        wait_for_value(lambda: count_leases_per_worker(db), [4])

    assert not find_duplicate_ids(receiver)


def test_single_deliver_run_skips_endpoints_leased_by_a_live_worker(hooks, receiver):
    receiver.set_responses(blocked_response := BlockedResponse())
    populate_store(hooks, receiver, 1, 10, timeout="10m")

    with run_worker_thread(hooks), ThreadPoolExecutor(1) as executor:
        receiver.wait_for(1)
        try:
            assert executor.submit(hooks.deliver).result(45).attempts == 0
        finally:
            blocked_response.open()


@contextmanager
def block_first_request(hooks, receiver):
    """Run the block while one request is in flight and nine deliveries are prefetched."""
    receiver.set_responses(blocked_response := BlockedResponse(), 200)
    deliveries = populate_store(hooks, receiver, 1, 10, concurrency=1)
    with run_worker_thread(hooks):
        receiver.wait_for(1)
        try:
            yield deliveries
            time.sleep(0.5)  # twice the lifetime of prefetched data
        finally:
            blocked_response.open()
        wait_until(lambda: hooks.deliveries.count(status="delivered"))
        wait_until_drained(hooks)


def test_prefetched_deliveries_use_the_updated_url_and_secret(hooks, receiver):
    with block_first_request(hooks, receiver):
        hooks.endpoints.update("e0", url=f"{receiver.origin}/new")
        secret = hooks.endpoints.rotate_secret("e0", overlap="0s").secret

    assert [request.path for request in receiver.requests] == ["/0"] + ["/new"] * 9
    for request in receiver.requests[1:]:
        Webhook(secret).verify(request.body, dict(request.headers))


@pytest.mark.parametrize(
    ("operation", "expected_status"), [("disable", "held"), ("delete", "cancelled"), ("cancel", "cancelled")]
)
def test_prefetched_deliveries_are_dropped_and_the_in_flight_2xx_is_recorded(
    hooks, receiver, operation, expected_status
):
    with block_first_request(hooks, receiver):
        hooks.deliveries.cancel(all=True) if operation == "cancel" else getattr(hooks.endpoints, operation)("e0")

    assert len(receiver.requests) == 1
    assert Counter(delivery.status for delivery in hooks.deliveries.list()) == {"delivered": 1, expected_status: 9}


def test_late_2xx_from_an_evicted_worker_completes_a_pending_delivery(db, hooks, receiver):
    receiver.set_responses(blocked_response := BlockedResponse())
    [delivery] = populate_store(hooks, receiver, 1, 1)

    with run_worker_thread(hooks):
        receiver.wait_for(1)
        hooks.endpoints.disable("e0")  # prevents the worker from acquiring the lease again
        time.sleep(0.3)
        leases.evict_worker(hooks._db, fetch_rows(db, "SELECT id FROM workers")[0][0])
        blocked_response.open()

    assert hooks.deliveries.show(delivery).status == "delivered"
