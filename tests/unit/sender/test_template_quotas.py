"""Scheduler quotas for endpoints with a body template."""

import pytest

from hookctl.sender.scheduling.quotas import MAX_PREFETCH_BYTES
from hookctl.store.queue.prefetch import PrefetchedDelivery


def test_prefetch_budget_counts_rendered_body_size(simulation):
    template = '["' + "{data}" * 100 + '"]'
    for index in range(50):
        simulation.add_endpoint(f"big-{index}", 8, account="big", latency=3600, size=20_000, body=template)
    simulation.run(0.5)
    simulation.add_endpoint("other", 5)
    simulation.run(0.5)

    assert 0 < len(simulation.in_flight) * 100 * 20_000 < MAX_PREFETCH_BYTES / 2
    assert len(simulation.start_times["other"]) == 5


@pytest.mark.parametrize(
    ("other_backlog", "render_seconds", "expected_delay"), [(0, 0.12, 0), (1000, 0.12, 0.9), (1000, 0.02, 0)]
)
def test_account_is_throttled_after_expensive_render_if_others_have_work(
    simulation, other_backlog, render_seconds, expected_delay
):
    simulation.add_endpoint("costly", 1000)
    simulation.add_endpoint("other", other_backlog)
    simulation.run(0.05)
    simulation.scheduler.charge_cpu_time(
        PrefetchedDelivery("costly", "msg", "evt", "a.b", 0, 4_000_000), "costly", render_seconds
    )
    start_time = simulation.now
    simulation.run(1.2)

    assert min(
        dispatch_time for dispatch_time in simulation.start_times["costly"] if dispatch_time >= start_time
    ) - start_time == pytest.approx(expected_delay, abs=0.06)
    assert not other_backlog or any(
        start_time < dispatch_time < start_time + 0.1 for dispatch_time in simulation.start_times["other"]
    )
