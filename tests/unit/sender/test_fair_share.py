"""The scheduler's fair sharing of a worker between accounts, on a simulated clock."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from hookctl.core.status import Limit
from hookctl.sender.scheduling.quotas import MAX_PREFETCH_BYTES, WorkerBudget, create_quota
from support.simulation import Simulation

MIB = 1024 * 1024
FILE_LIMIT = 1024  # allows 184 endpoint queues

noisy_accounts = st.fixed_dictionaries(
    {
        "endpoint_count": st.sampled_from([1, 20, 150]),
        "delivery_count": st.sampled_from([1, 10, 70]),
        "latency": st.sampled_from([0.05, 1, 3600]),
        "status": st.sampled_from([200, 500, 429]),
        "size": st.sampled_from([100, 20_000, MIB, 4 * MIB]),
        "rate_limit": st.sampled_from([None, None, 1 / 60, 5]),
        "concurrency": st.sampled_from([1, 32, 256]),
    }
)


def add_account(simulation, account, endpoint_count, delivery_count, **endpoint_options):
    for index in range(endpoint_count):
        simulation.add_endpoint(f"{account}/{index}", delivery_count, account=account, **endpoint_options)


def get_prefetched_bytes(simulation):
    return sum(queue.buffer.byte_count for queue in simulation.scheduler.queues.by_id.values())


@settings(max_examples=25, derandomize=True, deadline=None, phases=[Phase.generate])
@given(st.lists(noisy_accounts, min_size=1, max_size=8), st.sampled_from([100, 9000, 4 * MIB]), st.booleans())
def test_quiet_account_waits_one_step_and_budget_holds_with_any_noisy_accounts(noisy_options, size, has_failed):
    with Simulation(FILE_LIMIT) as simulation:
        assert_quiet_account_is_served(simulation, noisy_options, size, has_failed)


def assert_quiet_account_is_served(simulation, noisy_options, size, has_failed):
    budget = WorkerBudget(FILE_LIMIT)
    for index, account in enumerate(noisy_options):
        add_account(simulation, f"noisy{index}", **account)
        simulation.run(0.2)  # Start the accounts sequentially, so that the first can use its full quota.
    simulation.add_endpoint("quiet")
    simulation.endpoints["quiet"].health.failed_attempts = int(has_failed)

    for second in range(3):
        simulation.emit_deliveries("quiet", 1, size)
        simulation.run(0.2)
        assert len(simulation.start_times["quiet"]) == second + 1
        simulation.run(0.8)
        assert len(simulation.in_flight) <= budget.max_queues + budget.max_extra_requests
        assert get_prefetched_bytes(simulation) <= MAX_PREFETCH_BYTES + 4 * MIB


def test_exhausting_queue_quota_requires_over_300_accounts():
    quota = create_quota(WorkerBudget(16384).max_queues)
    account_count = 0
    while quota.get_available(account := f"noisy{account_count}") > 0:
        while quota.get_available(account) > 0:
            quota.add_usage(account)
        account_count += 1
    assert account_count > 300 and quota.free == 0


def test_backlogged_accounts_converge_to_equal_shares(create_simulation):
    simulation = create_simulation(FILE_LIMIT)
    add_account(simulation, "first", 300, 1000, latency=0.5, concurrency=1)
    simulation.run(1)
    add_account(simulation, "second", 300, 1000, latency=0.5, concurrency=1)
    simulation.run(8)
    first, second = (
        sum(queue.account == name for queue in simulation.scheduler.queues.by_id.values())
        for name in ("first", "second")
    )
    assert 0.8 < second / first < 1.25


def test_endpoints_are_scheduled_round_robin_when_they_exceed_queue_quota(create_simulation):
    simulation = create_simulation(FILE_LIMIT)
    add_account(simulation, "a", 300, 1000, latency=0.5, concurrency=1)
    simulation.run(10)
    assert len(simulation.start_times) == 300


def test_unresponsive_endpoints_do_not_block_small_events_of_same_account(simulation):
    add_account(simulation, "a", 100, 10, latency=3600, size=4 * MIB)
    simulation.run(1)
    simulation.add_endpoint("healthy", 1, account="a", size=9000)
    simulation.run(0.1)
    assert len(simulation.start_times["healthy"]) == 1


@pytest.mark.parametrize(("endpoint_options", "in_flight_count"), [({"rate_limit": 1 / 60}, 0), ({"latency": 3600}, 4)])
def test_queue_prefetches_no_body_beyond_rate_and_concurrency_limits(simulation, endpoint_options, in_flight_count):
    simulation.add_endpoint("a", 10, size=MIB, **endpoint_options)
    simulation.run(3)
    assert get_prefetched_bytes(simulation) == in_flight_count * MIB


@pytest.mark.parametrize(
    ("resource", "noisy_options"),
    [
        ("lanes", {"endpoint_count": 200, "delivery_count": 1}),
        ("connections", {"endpoint_count": 100, "delivery_count": 70}),
        ("memory", {"endpoint_count": 30, "delivery_count": 1, "size": 4 * MIB}),
    ],
)
def test_sustained_quota_exhaustion_is_reported(create_simulation, resource, noisy_options):
    simulation = create_simulation(FILE_LIMIT)
    add_account(simulation, "noisy", latency=3600 if resource != "connections" else 1.5, **noisy_options)
    simulation.add_endpoint("quiet", 1)
    simulation.run(1)
    assert simulation.scheduler.list_limits() == []
    simulation.run(1.5)
    assert simulation.scheduler.list_limits() == [Limit("noisy", resource)]


def test_only_large_backlog_increases_concurrency_among_thousands_of_endpoints(simulation):
    for index in range(2000):
        simulation.add_endpoint(f"a{index}", 10)
    simulation.add_endpoint("busy", 1000)
    simulation.run(1.5)
    assert sum(simulation.max_in_flight.values()) - simulation.max_in_flight["busy"] < 2300
    assert simulation.max_in_flight["busy"] == 32


def test_first_connections_of_many_endpoints_delay_additional_ones(simulation):
    for index in range(1000):
        simulation.add_endpoint(f"a{index}", 10)
    simulation.run(0.05)
    assert len(simulation.in_flight) == 1000


def test_account_that_saturates_worker_does_not_limit_concurrency_of_another(simulation):
    simulation.is_busy = True
    add_account(simulation, "noisy", 200, 10, latency=1)
    simulation.add_endpoint("quiet", 20, latency=0.3)
    simulation.run(1)
    assert len(simulation.start_times["quiet"]) == 20
    assert simulation.max_in_flight["noisy/0"] == 1


def test_endpoints_at_connection_quota_are_not_prefetched_every_step(create_simulation):
    simulation = create_simulation(FILE_LIMIT)
    add_account(simulation, "noisy", 100, 70, latency=3600)
    simulation.run(3)
    before = simulation.store.rows_read
    simulation.run(4)
    assert simulation.store.rows_read - before <= 200


def test_in_flight_bodies_count_toward_budget_after_endpoint_is_disabled(simulation):
    for index in range(30):
        simulation.add_endpoint(f"a{index}", 4, account="noisy", latency=3600, size=4 * MIB)
        simulation.run(0.2)
        simulation.endpoints[f"a{index}"].state = "disabled"
    assert sum(simulation.in_flight.values()) <= MAX_PREFETCH_BYTES // 2
