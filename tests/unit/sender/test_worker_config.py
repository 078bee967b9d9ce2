"""Validation of `WorkerConfig`, and its transfer to child processes."""

import math
import pickle
import threading

import pytest

from hookctl import InvalidInput
from hookctl.sender.config import WorkerConfig
from hookctl.sender.worker_process import WorkerProcessOptions
from hookctl.store.db.config import StoreConfig


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("heartbeat_interval_seconds", value) for value in (0, -1, math.inf, math.nan, "1s", True)),
        ("evict_after_heartbeats", 6.5),
        ("suspect_after_heartbeats", 7),
        ("min_commit_interval_seconds", 1),
        ("idle_poll_interval_seconds", 61),
    ],
)
def test_invalid_value_is_rejected_with_its_field_name(name, value):
    with pytest.raises(InvalidInput, match=f"^{name} "):
        WorkerConfig(**{name: value})


def test_child_options_preserve_both_configurations():
    config = WorkerConfig(heartbeat_interval_seconds=0.25)
    options = WorkerProcessOptions("hooks.db", "key", "watch", None, 2, config, StoreConfig(pool_size=3))
    assert pickle.loads(pickle.dumps(options)) == options


@pytest.mark.sqlite_only
@pytest.mark.parametrize("worker_count", [1, 2])
def test_deliver_passes_config_to_every_worker(hooks, receiver, worker_count):
    """At the default interval, 100 heartbeats would take longer than the request timeout."""
    heartbeats = threading.Semaphore(0)
    results = []

    def respond_after_heartbeats(request):
        results.extend(heartbeats.acquire(timeout=30) for _ in range(100))
        return 200

    hooks.endpoints.create(receiver.url, timeout="20s", retry_schedule=[])
    receiver.set_responses(respond_after_heartbeats)
    hooks.emit("a.b")
    config = WorkerConfig(heartbeat_interval_seconds=0.005, evict_after_heartbeats=100_000)

    assert hooks.deliver(workers=worker_count, config=config, heartbeat=heartbeats.release).delivered == 1
    assert results == [True] * 100
