"""Graceful shutdown of workers, and the child processes of `--workers N`."""

import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest

from support.faults import fetch_rows, hold_write_lock
from support.network import wait_until
from support.work import (
    BlockedResponse,
    delay_response,
    find_duplicate_ids,
    get_delivered_ids,
    populate_store,
    wait_for_workers,
    wait_until_drained,
)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True, check=False).stdout
    return state.strip()[:1] not in ("", "Z")


@pytest.fixture(autouse=True)
def _require_ps(require_dependency):
    require_dependency(any(Path(directory, "ps").exists() for directory in os.get_exec_path()), "ps")


@pytest.mark.parametrize(("signal_number", "worker_count"), [(signal.SIGTERM, 1), (signal.SIGINT, 2)])
def test_signal_completes_in_flight_requests_without_duplicates(
    db, hooks, receiver, spawn, signal_number, worker_count
):
    receiver.set_responses(delay_response(0.1))
    deliveries = populate_store(hooks, receiver, 2, 100, concurrency=3)
    worker = spawn("deliver", "--watch", "--workers", worker_count, process_group=0)
    receiver.wait_for(10)

    os.killpg(worker.pid, signal_number)  # signals the process group, like a terminal or a service manager
    worker.wait_for_exit()

    assert get_delivered_ids(db) == set(receiver.ids) != set(deliveries)
    assert fetch_rows(db, "SELECT owner FROM endpoints") == [(None,), (None,)] and not fetch_rows(
        db, "SELECT 1 FROM workers"
    )
    assert "starting another" not in worker.err
    receiver.set_responses(200)
    hooks.deliver()
    assert sorted(receiver.ids) == sorted(deliveries)


@pytest.mark.sqlite_only
@pytest.mark.parametrize("worker_count", [1, 2])
def test_second_signal_exits_immediately(db, hooks, receiver, spawn, worker_count):
    receiver.set_responses(receiver.block_until_closed)
    populate_store(hooks, receiver, 1, 1, timeout="10m")
    worker = spawn("deliver", "--watch", "--workers", worker_count)
    receiver.wait_for(1)
    pids = wait_for_workers(db, worker_count)

    worker.terminate()
    time.sleep(0.5)
    assert worker.poll() is None
    worker.terminate()

    worker.wait_for_exit(130)
    wait_until(lambda: not any(map(is_running, pids)))
    assert hooks.deliveries.backlog().pending == 1


@pytest.mark.sqlite_only
def test_sigint_during_child_startup_exits_cleanly(spawn):
    worker = spawn("deliver", "--watch", "--workers", 2, process_group=0)
    worker.wait_for_output("Delivering from")
    time.sleep(0.15)

    os.killpg(worker.pid, signal.SIGINT)

    worker.wait_for_exit()


@pytest.mark.sqlite_only
def test_worker_started_on_a_locked_store_stops_at_its_timeout(db, hooks, receiver):
    populate_store(hooks, receiver, 1, 1)

    with hold_write_lock(db):
        summary = hooks.deliver(timeout="300ms")

    assert (summary.timed_out, summary.pending) == (True, 1)


def test_killed_child_is_replaced_and_killed_parent_leaves_no_orphan(db, hooks, receiver, spawn):
    populate_store(hooks, receiver, 1, 0)
    parent = spawn("deliver", "--watch", "--workers", 2)
    initial_pids = wait_for_workers(db, 2)

    os.kill(initial_pids[0], signal.SIGKILL)
    parent.wait_for_output("starting another")
    [replacement_pid] = wait_until(
        lambda: {pid for (pid,) in fetch_rows(db, "SELECT pid FROM workers")} - set(initial_pids)
    )
    receiver.set_responses(blocked_response := BlockedResponse())
    deliveries = hooks.emit("a.b").deliveries
    receiver.wait_for(1)
    parent.kill()
    parent.wait()
    blocked_response.open()

    wait_until(lambda: not is_running(initial_pids[1]) and not is_running(replacement_pid))
    assert sorted(get_delivered_ids(db)) == receiver.ids == deliveries


@pytest.mark.sqlite_only
def test_in_flight_requests_are_recorded_when_the_report_callback_raises(db, hooks, receiver):
    lock = threading.Lock()

    def respond_serially(request):
        with lock:
            time.sleep(0.15)
        return 200

    def raise_broken_pipe(reports):
        if receiver.requests:
            raise BrokenPipeError

    receiver.set_responses(respond_serially)
    deliveries = populate_store(hooks, receiver, 1, 4)

    with pytest.raises(BrokenPipeError):
        hooks.deliver(watch=True, report=raise_broken_pipe)

    assert get_delivered_ids(db) == set(deliveries)


def test_workers_that_start_and_stop_cause_no_duplicates(db, hooks, receiver, spawn):
    receiver.set_responses(delay_response(0.05))
    deliveries = populate_store(hooks, receiver, 4, 100, concurrency=2)
    stopped_worker = spawn("deliver", "--watch")
    receiver.wait_for(1)
    remaining_worker = spawn("deliver", "--watch")
    wait_for_workers(db, 2)

    stopped_worker.stop()
    receiver.set_responses(200)
    wait_until_drained(hooks)

    assert set(receiver.ids) == set(deliveries) and not find_duplicate_ids(receiver)
    assert "taking over" not in remaining_worker.stop().err
