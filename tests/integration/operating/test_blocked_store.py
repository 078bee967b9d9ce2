"""A worker that cannot write its heartbeat is not reported as dead."""

import signal
import sys
import threading
import time

import pytest

from hookctl import Hookctl, HookctlError
from support.faults import NO_BYTECODE, fetch_rows, hold_write_lock, simulate_full_disk
from support.postgres import PostgresServer, Replica, find_binaries
from support.work import wait_for_workers

# Prints the problem codes as of one minute from now. Its argument is the maximum file offset that it may write.
STATUS_PROGRAM = """
import resource, sys, time, hookctl
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]), resource.RLIM_INFINITY))
print(*(problem.code for problem in hookctl.Hookctl(clock=lambda: time.time() + 60).status().problems()))
"""


@pytest.fixture
def worker(db, hooks, spawn):
    hooks.initialize_store()
    process = spawn("deliver", "--watch", env=NO_BYTECODE)
    wait_for_workers(db, 1)
    return process


def get_problem_codes(hooks):
    return [problem.code for problem in hooks.status().problems(service=True)]


def test_locked_store_is_reported_until_lock_is_released(db, timed_hooks, clock, worker):
    with hold_write_lock(db):
        clock.advance_time(60)
        status = timed_hooks.status()
        worker.send_signal(signal.SIGSTOP)
    resume_timer = threading.Timer(0.3, worker.send_signal, [signal.SIGCONT])
    resume_timer.start()

    assert get_problem_codes(timed_hooks) == []  # The next heartbeat has not been written yet.
    resume_timer.join()
    [problem] = status.problems(service=True)
    assert problem.code == "store_locked" and "locked" in problem.cause
    assert [(worker_status.pid, worker_status.state) for worker_status in status.workers] == [(worker.pid, "blocked")]


@pytest.mark.sqlite_only
def test_overdue_delivery_in_locked_store_does_not_report_missing_worker(db, timed_hooks, clock, receiver, worker):
    timed_hooks.endpoints.create(receiver.url)
    clock.advance_time(600)
    timed_hooks.emit("a.b")
    with hold_write_lock(db):
        clock.advance_time(600)
        assert get_problem_codes(timed_hooks) == ["store_locked", "overdue"]


@pytest.mark.sqlite_only
def test_full_disk_is_reported(worker, spawn):
    with simulate_full_disk(worker.pid):
        output = spawn("-c", STATUS_PROGRAM, 4096, program=[sys.executable], env=NO_BYTECODE).wait_for_exit().out

    assert output == "store_full\n"


@pytest.mark.sqlite_only
def test_worker_is_reported_as_stalled_when_only_its_writes_fail(timed_hooks, clock, worker, tmp_path):
    backup_file = timed_hooks.backup(tmp_path / "backup.db")
    with simulate_full_disk(worker.pid):
        clock.advance_time(60)
        [problem] = timed_hooks.status().problems()
        with pytest.raises(HookctlError, match="workers are running"):
            timed_hooks.restore(backup_file, replace=True)

    assert problem.code == "worker_stalled" and "full" in problem.cause and "died" not in problem.cause


def test_dead_worker_is_probed_once_without_changing_heartbeat(db, timed_hooks, clock, worker):
    worker.kill()
    worker.wait()
    heartbeats = fetch_rows(db, "SELECT beat, seen_at FROM workers")
    clock.advance_time(60)

    assert get_problem_codes(timed_hooks) == ["no_worker"]

    assert fetch_rows(db, "SELECT beat, seen_at FROM workers") == heartbeats
    with hold_write_lock(db):  # A second probe would report the lock.
        assert get_problem_codes(timed_hooks) == ["no_worker"]


def test_status_on_replica_reports_missing_heartbeat(require_dependency, spawn, clock):
    require_dependency(find_binaries(), "PostgreSQL's binaries")
    with PostgresServer() as primary, Hookctl(primary.url) as hooks:
        hooks.initialize_store()
        worker = spawn("deliver", "--watch", "--db", primary.url)
        wait_for_workers(primary.url, 1)
        with Replica(primary) as replica, Hookctl(replica.url, clock=clock) as replica_hooks:
            replica.stop_replication()  # a heartbeat that arrived during the check would prove the worker live
            clock.now = time.time() + 60  # relative to the last heartbeat, however long the servers took to start
            assert get_problem_codes(replica_hooks) == ["worker_stalled"]
            worker.kill()
            worker.wait()
            assert get_problem_codes(replica_hooks) == ["no_worker"]
