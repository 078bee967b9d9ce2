"""A store that is locked, under write contention, or on a full disk."""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support.faults import NO_BYTECODE, fetch_rows, hold_write_lock, simulate_full_disk
from support.network import wait_for_value
from support.work import (
    BlockedResponse,
    emit_events,
    find_duplicate_ids,
    get_delivered_ids,
    populate_store,
    run_worker_thread,
    wait_for_workers,
    wait_until_drained,
)

LOCK_SECONDS = 9  # longer than a worker's lease

EMITTER_SCRIPT = """
import sys, hookctl
hooks = hookctl.Hookctl()
print("ready", flush=True)
sys.stdin.read()
for n in range(40):
    print(hooks.emit("a.b", {"n": n}).sequence)
"""


@pytest.fixture
def _require_prlimit(require_dependency):
    require_dependency(hasattr(resource, "prlimit"), "prlimit")


def test_long_lock_after_a_200_causes_no_duplicate_and_no_eviction(db, hooks, receiver, spawn):
    receiver.set_responses(blocked_response := BlockedResponse())
    deliveries = populate_store(hooks, receiver, 3, 1)
    workers = [spawn("deliver", "--watch") for _ in range(3)]
    wait_for_workers(db, 3)
    receiver.wait_for(3)

    with hold_write_lock(db):
        blocked_response.open()
        time.sleep(LOCK_SECONDS)
    wait_until_drained(hooks)
    time.sleep(1.5)  # one or two heartbeats, during which a worker could wrongly evict another

    assert all(worker.poll() is None for worker in workers)
    assert all("taking over" not in worker.stop().err for worker in workers)
    assert sorted(receiver.ids) == sorted(get_delivered_ids(db)) == sorted(deliveries)


@pytest.mark.sqlite_only
def test_stopping_worker_records_its_attempts_before_it_exits(db, hooks, receiver, spawn):
    receiver.set_responses(blocked_response := BlockedResponse())
    deliveries = populate_store(hooks, receiver, 1, 1)
    worker = spawn("deliver", "--watch")
    receiver.wait_for(1)

    with hold_write_lock(db):
        blocked_response.open()
        worker.terminate()
        worker.wait_for_output("Waiting for the store: .* is locked")
    worker.wait_for_exit()

    assert sorted(get_delivered_ids(db)) == deliveries


def test_eight_emitters_and_two_workers_cause_no_lock_error_or_sequence_gap(db, hooks, receiver, spawn):
    populate_store(hooks, receiver, 2, 0)
    workers = [spawn("deliver", "--watch") for _ in range(2)]
    emitters = [spawn("-c", EMITTER_SCRIPT, program=[sys.executable], stdin=subprocess.PIPE) for _ in range(8)]
    wait_for_workers(db, 2)
    for emitter in emitters:
        emitter.wait_for_output("ready")

    for emitter in emitters:
        emitter.stdin.close()
    sequences = [int(word) for emitter in emitters for word in emitter.wait_for_exit().out.split()[1:]]
    wait_until_drained(hooks)

    assert sorted(sequences) == list(range(1, 321))
    assert len(receiver.ids) == 640 and not find_duplicate_ids(receiver)
    for worker in workers:
        worker.stop()


@pytest.mark.sqlite_only
@pytest.mark.usefixtures("_require_prlimit")
def test_worker_stops_dispatch_on_a_full_disk_and_resumes_when_space_is_available(db, hooks, receiver, spawn):
    receiver.set_responses(blocked_response := BlockedResponse())
    deliveries = populate_store(hooks, receiver, 1, 300)
    worker = spawn("deliver", "--watch", env=NO_BYTECODE)
    receiver.wait_for(1)

    with simulate_full_disk(worker.pid):
        blocked_response.open()
        worker.wait_for_output("Waiting for the store")
        sent_count = len(receiver.requests)
        time.sleep(0.6)
        assert len(receiver.requests) == sent_count < 300 and not get_delivered_ids(db)
    wait_until_drained(hooks)

    assert sorted(receiver.ids) == sorted(deliveries)
    assert "The store is back" in worker.stop().err


@pytest.mark.sqlite_only
@pytest.mark.usefixtures("_require_prlimit")
def test_emit_on_a_full_disk_fails_and_writes_nothing(db, hooks, receiver, spawn):
    populate_store(hooks, receiver, 1, 1)
    emitter = spawn("emit", "a.b", "--key", "k", "--data", "-", stdin=subprocess.PIPE, env=NO_BYTECODE)

    with simulate_full_disk(
        emitter.pid, max_file_bytes=Path(f"{db}-wal").stat().st_size + 50_000
    ):  # a partial write fits
        emitter.communicate(json.dumps({"text": "x" * 500_000}).encode())

    assert "disk is full" in emitter.wait_for_exit(1).err
    assert fetch_rows(db, "PRAGMA integrity_check") == [("ok",)]
    assert hooks.emit("a.b", key="k").sequence == 2
    assert hooks.deliver().delivered == 2


@pytest.mark.sqlite_only
def test_worker_continues_when_its_log_is_on_a_full_disk(hooks, receiver, spawn, require_dependency):
    populate_store(hooks, receiver, 1, 1)
    with require_dependency(Path("/dev/full").exists() and Path("/dev/full"), "/dev/full").open("wb") as log:
        spawn("deliver", "--watch", "--json", stdout=log)

    wait_until_drained(hooks)
    emit_events(hooks, 1)

    receiver.wait_for(2)


@pytest.mark.sqlite_only
def test_list_command_blocked_on_stdout_does_not_grow_the_wal(db, hooks, receiver, spawn):
    hooks.endpoints.create(receiver.url, account="idle")
    hooks.endpoints.disable(hooks.endpoints.list()[0].id)
    emit_events(hooks, 3000, account="idle")
    hooks.endpoints.create(receiver.url)
    lister = spawn("deliveries", "list", "--limit", 0, stdout=subprocess.PIPE)

    with lister.stdout, run_worker_thread(hooks):
        assert lister.stdout.read(1)
        max_wal_bytes = 0
        for _ in range(100):
            hooks.emit("a.b", {"text": "x" * 1_000_000})
            max_wal_bytes = max(max_wal_bytes, Path(f"{db}-wal").stat().st_size)
        wait_for_value(lambda: len(receiver.requests), 100)
        assert lister.poll() is None

    assert max_wal_bytes < 80_000_000
