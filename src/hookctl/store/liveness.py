"""Worker liveness, for `status`.

A heartbeat is a write, so it also expires when the store is locked or full. When every heartbeat has expired, a test
write distinguishes those causes from a lost worker. Eviction does not depend on this module.
"""

import os
import socket
import time
from pathlib import Path
from typing import NamedTuple

import msgspec

from hookctl.core.errors import StoreError
from hookctl.core.status import Limit, Worker, WriteFailure
from hookctl.core.times import as_datetime
from hookctl.store.db.database import Database

_HEARTBEAT_TTL_SECONDS = 8.0
_HEARTBEAT_TIMEOUT_SECONDS = 2.0  # twice the interval at which a worker retries its heartbeat
_LOCK_TIMEOUT_SECONDS = 0.25
_POLL_SECONDS = 0.1
# By SQLite's extended result code or PostgreSQL's SQLSTATE. SQLite reports an exceeded quota as an I/O error.
_WRITE_FAILURE_PREFIXES: dict[WriteFailure, tuple[str, ...]] = {
    "store_locked": ("SQLITE_BUSY", "SQLITE_PROTOCOL", "55P03", "40P01"),
    "store_full": ("SQLITE_FULL", "SQLITE_IOERR", "53100", "58030"),
}


class WorkerReport(NamedTuple):
    live: list[Worker]  # includes those that `write_failure` blocks
    lost: list[Worker]
    write_failure: WriteFailure | None


class _WorkerRow(NamedTuple):
    id: int
    heartbeat: int
    is_expired: bool
    is_confirmed_lost: bool
    worker: Worker


def check_workers(db: Database) -> WorkerReport:
    """Classify the workers. This only reads, unless every heartbeat has expired and one is not yet confirmed lost."""
    rows = _read_workers(db)
    write_failure = None
    if all(row.is_expired for row in rows) and not all(row.is_confirmed_lost for row in rows):
        try:
            _wait_for_heartbeat(db, {row.id: row.heartbeat for row in rows})
        except StoreError as error:  # on a read-only store, the heartbeats stay unconfirmed
            write_failure = _classify_write_error(error)
        expired_heartbeats = {row.id: row.heartbeat for row in rows}
        rows = [row._replace(is_expired=expired_heartbeats.get(row.id) == row.heartbeat) for row in _read_workers(db)]
        if not all(row.is_expired for row in rows):
            write_failure = None
    report = WorkerReport([], [], write_failure)
    for row in rows:
        if row.is_expired:
            is_running = _is_process_running(row.worker)
            if is_running is False or (is_running is None and row.is_confirmed_lost):
                row.worker.state = "dead"
            else:
                row.worker.state = "blocked" if write_failure else "stalled"
        (report.live if row.worker.state in ("live", "blocked") else report.lost).append(row.worker)
    return report


def list_running_workers(db: Database) -> list[Worker]:
    """Return the workers with a current heartbeat or a process on this host. This never writes or waits."""
    return [row.worker for row in _read_workers(db) if not row.is_expired or _is_process_running(row.worker)]


def _read_workers(db: Database) -> list[_WorkerRow]:
    columns = t"id, beat, lost_at_beat, host, pid, mode, started_at, seen_at, limits"
    with db.read(transaction=True) as connection:
        rows = connection.fetch_all(t"SELECT {columns} FROM workers ORDER BY started_at")
        now = db.get_time()
    workers = []
    for worker_id, heartbeat, lost_at_beat, host, pid, mode, started_at, seen_at, limits in rows:
        worker = Worker(host=host, pid=pid, mode=mode, started_at=as_datetime(started_at), seen_at=as_datetime(seen_at))
        worker.limits = msgspec.json.decode(limits, type=list[Limit])
        is_expired = abs(now - seen_at) > _HEARTBEAT_TTL_SECONDS
        workers.append(_WorkerRow(worker_id, heartbeat, is_expired, lost_at_beat == heartbeat, worker))
    return workers


def _wait_for_heartbeat(db: Database, expired_heartbeats: dict[int, int]) -> None:
    """Return when a worker writes a heartbeat, or record that none did while the store was writable.

    A lock may have been released just now, so a successful write alone does not show that the workers are lost.
    """
    deadline = time.monotonic() + _HEARTBEAT_TIMEOUT_SECONDS
    # Write through a view, so that `db` does not become a writer: it may be reading a replica.
    probe_db = db.with_lock_timeout(_LOCK_TIMEOUT_SECONDS)
    probe_db.check_writable()
    while True:
        with probe_db.write() as connection:
            if dict(connection.fetch_all("SELECT id, beat FROM workers ORDER BY id FOR UPDATE")) != expired_heartbeats:
                return
            if time.monotonic() >= deadline:
                for worker_id, heartbeat in expired_heartbeats.items():
                    connection.execute(t"UPDATE workers SET lost_at_beat = {heartbeat} WHERE id = {worker_id}")
                return
        time.sleep(_POLL_SECONDS)


def _classify_write_error(error: StoreError) -> WriteFailure | None:
    driver_error = error.__cause__ or error.__context__
    code = getattr(driver_error, "sqlite_errorname", None) or getattr(driver_error, "sqlstate", None) or ""
    return next((failure for failure, prefixes in _WRITE_FAILURE_PREFIXES.items() if code.startswith(prefixes)), None)


def _is_process_running(worker: Worker) -> bool | None:
    """Return None if the process table is not visible: the worker is on another host, or there is no /proc."""
    if worker.host != socket.gethostname() or not Path("/proc/self/stat").exists():
        return None
    try:
        fields = Path(f"/proc/{worker.pid}/stat").read_bytes().rpartition(b")")[2].split()  # from field 3 of proc(5)
    except OSError:
        return False
    age_seconds = time.clock_gettime(time.CLOCK_BOOTTIME) - int(fields[19]) / os.sysconf("SC_CLK_TCK")
    is_pid_reused = time.time() - age_seconds > worker.seen_at.timestamp() + 1
    return fields[0] != b"Z" and not is_pid_reused
