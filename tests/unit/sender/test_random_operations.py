"""Random operations on a running worker, in virtual time. None may lose a delivery, repeat one or leak a quota."""

import random
from collections import Counter

import msgspec
import pytest

from hookctl.core.errors import StoreUnavailable
from hookctl.core.limits import SNAPSHOT_MAX_AGE_SECONDS
from support.simulation import NO_SOCKET

ENDPOINT_COUNT = 12
OPERATION_COUNT = 120


class RandomOperations:
    def __init__(self, simulation, seed):
        self.cancelled_at = {}  # by delivery id
        self._simulation = simulation
        self._store = simulation.store
        self._random = random.Random(seed)
        for index in range(ENDPOINT_COUNT):
            simulation.add_endpoint(f"ep_{index}", account=f"account_{index % 3}", **self._choose_settings())

    def run_operation(self):
        weights = {
            self._emit_deliveries: 10,
            self._change_response: 4,
            self._change_state: 2,
            self._change_settings: 1,
            self._cancel_deliveries: 1,
            self._change_environment: 2,
            self._revoke_lease: 1,
        }
        [operation] = self._random.choices(list(weights), list(weights.values()))
        operation(self._random.choice(list(self._store.endpoints)))
        self._simulation.run(self._random.choice([0.001, 0.001, 0.01, 0.05, 0.5]))

    def clear_faults(self):
        self._store.error = self._store.fetch_error = None
        for name in self._store.endpoints:
            self._simulation.responses[name] = 0.01, 200
            if self._store.endpoints[name].state != "enabled":
                self._update_endpoint(name, state="enabled")

    def _emit_deliveries(self, name):
        size = self._random.choice([100, 100, 100, 8000, 4_000_000])
        self._simulation.emit_deliveries(name, self._random.choice([1, 1, 1, 3, 3, 70]), size)

    def _change_response(self, name):
        status = self._random.choice([200, 200, 200, 500, 429, NO_SOCKET])
        self._simulation.responses[name] = self._random.choice([0.001, 0.05, 3]), status

    def _change_state(self, name):
        self._update_endpoint(name, state=self._random.choice(["enabled", "enabled", "disabled"]))

    def _change_settings(self, name):
        settings = self._store.endpoints[name].settings
        self._update_endpoint(name, settings=msgspec.structs.replace(settings, **self._choose_settings()))

    def _cancel_deliveries(self, name):
        for deliveries in (self._store.waiting[name], self._store.retries[name]):
            for delivery_id in self._random.sample(list(deliveries), (len(deliveries) + 1) // 2):
                del deliveries[delivery_id]
                self.cancelled_at[delivery_id] = self._simulation.now
        self._update_endpoint(name)

    def _change_environment(self, name):
        choose = self._random.choice
        self._store.error = choose([None, None, None, StoreUnavailable("the poll failed")])
        self._store.fetch_error = choose([None, None, None, StoreUnavailable("the fetch failed")])
        self._store.fetch_seconds = choose([0, 0.02])
        self._store.reports_new_deliveries = choose([True, True, False])
        self._simulation.is_busy = choose([True, False])

    def _revoke_lease(self, name):
        self._store.leased.discard(name)

    def _choose_settings(self):
        return {"concurrency": self._random.choice([1, 4, 64]), "rate_limit": self._random.choice([None, None, 50])}

    def _update_endpoint(self, name, **changes):
        endpoint = self._store.endpoints[name]
        self._store.endpoints[name] = msgspec.structs.replace(endpoint, revision=endpoint.revision + 1, **changes)
        self._store.notify_change()


def get_resource_usage(scheduler):
    queues = scheduler.queues
    quotas = queues._quota, scheduler._memory_quota, scheduler._round_robin._extra_request_quota
    return {
        "quotas": [(quota.free, dict(quota._usage)) for quota in quotas],
        "queues": [*queues.by_id, *queues.revisions, *queues._working_since, *queues._idle_since, *queues._failing],
        "due": [*scheduler._due, *scheduler._handshakes.due_counts],
        "blocked": list(scheduler._round_robin._blocked_queues),
    }


@pytest.mark.parametrize("descriptor_count", [64, 100, 16384])
@pytest.mark.parametrize("seed", range(3))
def test_every_delivery_succeeds_once_and_every_quota_is_returned(create_simulation, seed, descriptor_count):
    simulation = create_simulation(descriptor_count)
    store = simulation.store
    store.retry_seconds = 0.7
    initial_usage = get_resource_usage(simulation.scheduler)
    operations = RandomOperations(simulation, seed + descriptor_count)
    for _ in range(OPERATION_COUNT):
        operations.run_operation()
    operations.clear_faults()
    simulation.run(40)

    assert Counter(attempt.delivery for attempt in store.recorded) == Counter(simulation.sent_ids)
    success_counts = Counter(attempt.delivery for attempt in store.recorded if attempt.outcome.kind == "success")
    assert set(success_counts.values()) == {1}
    assert success_counts.keys() | operations.cancelled_at.keys() == simulation.sizes.keys()
    for attempt in store.recorded:
        if cancelled_at := operations.cancelled_at.get(attempt.delivery):
            assert attempt.outcome.at <= cancelled_at + SNAPSHOT_MAX_AGE_SECONDS
    assert get_resource_usage(simulation.scheduler) == initial_usage
    assert not store.leased
