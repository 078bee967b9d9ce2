"""Backlog-wide changes are committed in batches, and a worker resumes an interrupted job."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from hookctl import Hookctl
from hookctl.client.context import ClientConfig
from hookctl.store.db.database import Database
from support.counts import find_count_mismatches
from support.network import wait_for_value
from support.sending import emit_deliveries
from support.store_config import set_default_store_config

BACKLOG_SIZE = 25


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    set_default_store_config(monkeypatch, backlog_batch_size=10)


@pytest.fixture
def held_endpoint(hooks, receiver):
    endpoint = hooks.endpoints.create(receiver.url, name="held", managed=True)
    hooks.endpoints.disable(endpoint.id)
    emit_deliveries(hooks, BACKLOG_SIZE)
    return endpoint.id


def count_statuses(hooks):
    return Counter(delivery.status for delivery in hooks.deliveries.list(limit=0))


def interrupt_between_batches(monkeypatch, call):
    def raise_interrupt(db):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Database, "yield_write_lock", raise_interrupt)
        call()


@pytest.mark.parametrize("operation", ["delete", "discard", "prune"])
def test_other_writers_commit_between_batches(hooks, db, held_endpoint, monkeypatch, tmp_path, operation):
    held_counts = []
    (empty_file := tmp_path / "endpoints.yaml").write_text("endpoints: []")

    with Hookctl(db) as other_client:

        def write_and_count(database):
            other_client.emit("a.b", account="other")
            held_counts.append(count_statuses(other_client)["held"])

        monkeypatch.setattr(Database, "yield_write_lock", write_and_count)
        if operation == "delete":
            assert hooks.endpoints.delete(held_endpoint) == BACKLOG_SIZE
        elif operation == "discard":
            assert hooks.endpoints.enable(held_endpoint, discard_held=True).status == "enabled"
        else:
            hooks.apply(empty_file, prune=True)

    assert held_counts[:2] == [15, 5]
    assert count_statuses(hooks) == {"cancelled": BACKLOG_SIZE} and find_count_mismatches(db) == []


def test_next_deliver_finishes_interrupted_delete(hooks, db, held_endpoint, receiver, monkeypatch):
    interrupt_between_batches(monkeypatch, lambda: hooks.endpoints.delete(held_endpoint))
    assert hooks.endpoints.list() == [] and count_statuses(hooks)["held"] == 15

    hooks.deliver()

    assert (
        count_statuses(hooks) == {"cancelled": BACKLOG_SIZE}
        and find_count_mismatches(db) == []
        and receiver.requests == []
    )


def test_running_worker_finishes_delete_from_atomic_block(db, held_endpoint):
    config = ClientConfig(backlog_poll_interval_seconds=0.02)
    stop = threading.Event()

    with Hookctl(db, config=config) as hooks, ThreadPoolExecutor(1) as executor:
        worker = executor.submit(hooks.deliver, watch=True, stop=stop)
        try:
            with hooks.atomic():
                assert hooks.endpoints.delete(held_endpoint) == BACKLOG_SIZE
            wait_for_value(lambda: count_statuses(hooks), {"cancelled": BACKLOG_SIZE})
        finally:
            stop.set()

    assert worker.result().attempts == 0


def test_interrupted_discard_leaves_endpoint_disabled(hooks, held_endpoint, receiver, monkeypatch):
    interrupt_between_batches(monkeypatch, lambda: hooks.endpoints.enable(held_endpoint, discard_held=True))

    hooks.deliver()

    assert hooks.endpoints.show(held_endpoint).status == "disabled" and receiver.requests == []


@pytest.mark.parametrize("is_interrupted", [False, True])
@pytest.mark.parametrize("delay_seconds", [60, 7200])
def test_retry_schedule_change_reaches_whole_backlog(
    timed_hooks, clock, receiver, monkeypatch, delay_seconds, is_interrupted
):
    receiver.set_responses(503)
    endpoint = timed_hooks.endpoints.create(receiver.url, retry_schedule="1h")
    emit_deliveries(timed_hooks, BACKLOG_SIZE)
    timed_hooks.deliver()

    def change_schedule():
        timed_hooks.endpoints.update(endpoint.id, retry_schedule=[delay_seconds])

    def count_retry_delays():
        return Counter(
            round(delivery.next_attempt_at.timestamp() - clock()) for delivery in timed_hooks.deliveries.list()
        )

    if is_interrupted:
        interrupt_between_batches(monkeypatch, change_schedule)
        assert count_retry_delays() == {delay_seconds: 10, 3600: 15}
        timed_hooks.deliver()
    else:
        change_schedule()

    assert count_retry_delays() == {delay_seconds: BACKLOG_SIZE}
    assert round(timed_hooks.deliveries.backlog().next_attempt_at.timestamp() - clock()) == delay_seconds
