"""Worker registration, and the leases that assign each endpoint to one worker at a time."""

import os
import socket
from collections.abc import Collection, Sequence
from itertools import starmap
from string.templatelib import Template
from typing import Any

import msgspec

from hookctl.core.status import Limit
from hookctl.store.db.connection import Connection
from hookctl.store.db.database import Database
from hookctl.store.queue import pending

HAS_SINGLE_PROBE = "(final_probe_count > 0 OR outage_since IS NOT NULL)"
_DUE_COLUMNS = f"id, revision, pending_count, failure_streak, failed_attempts, {HAS_SINGLE_PROBE}"
_DUE_COLUMN_COUNT = 6

type Candidate = Sequence[Any]  # (endpoint id, account, is failing)


class Peer(msgspec.Struct, gc=False):
    id: int
    heartbeat_count: int
    mode: str
    accepting: int


class DueEndpoint(msgspec.Struct, gc=False):
    id: str
    revision: int
    waiting_count: int  # of deliveries, including retries that are not yet due
    failure_streak: int = 0
    failed_attempts: int = 0
    has_single_probe: bool = False  # limited to one request at a time, regardless of `failure_streak`


class QueueSnapshot(msgspec.Struct):
    """The work that is due, as one worker sees it."""

    due_cutoff: float
    leased: list[DueEndpoint] = []
    peers: list[Peer] = []
    healthy: dict[int | None, int] = {}  # due endpoint count by owner; None is unleased
    failing: dict[int | None, int] = {}
    has_due_challenge: bool = False  # an ownership challenge is due

    def add_leased(self, worker_id: int, endpoints: list[DueEndpoint]) -> None:
        """Add `endpoints` to those of `worker_id`, and subtract them from the unleased counts read so far."""
        self.leased += endpoints
        failing_count = len([due for due in endpoints if due.failed_attempts])
        self.add_counts(worker_id, len(endpoints) - failing_count, failing_count)
        self.add_counts(None, failing_count - len(endpoints), -failing_count)

    def add_counts(self, owner: int | None, healthy_count: int, failing_count: int) -> None:
        """Add to the counts of `owner`. A count that is not positive is removed."""
        for counts, added_count in ((self.healthy, healthy_count), (self.failing, failing_count)):
            if (count := counts.pop(owner, 0) + added_count) > 0:
                counts[owner] = count


def build_unverified_source(due_cutoff: float) -> Template:
    """Build the FROM and WHERE clauses for endpoints with a challenge due by `due_cutoff`."""
    return t"FROM endpoints INDEXED BY endpoints_unverified WHERE state = 'unverified' AND challenge_at <= {due_cutoff}"


def _build_due_source(due_cutoff: float) -> Template:
    return t"""FROM endpoints INDEXED BY endpoints_due
        WHERE state = 'enabled' AND due_at <= {due_cutoff} AND paused_until <= {due_cutoff}"""


def send_heartbeat(db: Database, worker_id: int, mode: str, limits: list[Limit], *, is_accepting: bool) -> list[Peer]:
    """Record a heartbeat, registering the worker if necessary, and return the other workers."""
    with db.write() as connection:
        connection.execute(
            t"""INSERT INTO workers (id, host, pid, mode, accepting, beat, started_at, seen_at, limits)
                VALUES ({worker_id}, {socket.gethostname()}, {os.getpid()}, {mode}, {int(is_accepting)}, 0,
                    {db.get_time()}, {db.get_time()}, {msgspec.json.encode(limits).decode()})
                ON CONFLICT (id) DO UPDATE SET beat = workers.beat + 1,
                    accepting = excluded.accepting, seen_at = excluded.seen_at, limits = excluded.limits"""
        )
        return _list_peers(db, worker_id)


def evict_worker(db: Database, worker_id: int, last_heartbeat_count: int | None = None) -> bool:
    """Remove a worker and release its leases, unless its heartbeat count exceeds `last_heartbeat_count`.

    Return whether it was removed.
    """
    with db.write() as connection:
        row = connection.fetch_one(t"SELECT beat, seen_at FROM workers WHERE id = {worker_id} FOR UPDATE")
        if row is None:
            return False
        heartbeat_count, seen_at = row
        if last_heartbeat_count not in (None, heartbeat_count):
            return False
        if connection.is_postgres and last_heartbeat_count is not None:
            _terminate_stalled_writes(connection, worker_id)
        connection.execute(t"DELETE FROM workers WHERE id = {worker_id}")
        leased = connection.fetch_all(t"SELECT id, due_at FROM endpoints WHERE owner = {worker_id}")
        now = db.get_time()
        release_leases(db, worker_id, [endpoint_id for endpoint_id, _ in leased])
        if last_heartbeat_count is not None:
            # Skip endpoints with nothing due: there may be thousands, and each costs a statement.
            due_ids = [endpoint_id for endpoint_id, due_at in leased if due_at is not None and due_at <= now]
            pending.mark_lost_worker(connection, due_ids, seen_at=seen_at, now=now)
        return True


def _terminate_stalled_writes(connection: Connection, worker_id: int) -> None:
    """Free the row locks of a worker that was suspended or disconnected in the middle of a statement.

    PostgreSQL has no timeout for that state. A locked row's `xmax` is the transaction that holds the lock.
    """
    connection.fetch_all(
        t"""SELECT pg_terminate_backend(pid) FROM pg_stat_activity
            WHERE usename = current_user AND wait_event = 'ClientRead'
                AND query_start < clock_timestamp() - interval '4s'
                AND backend_xid::text IN (SELECT xmax::text FROM endpoints WHERE owner = {worker_id})"""
    )


def get_queue_snapshot(db: Database, worker_id: int, due_cutoff: float | None) -> QueueSnapshot:
    """Read the work that is due by `due_cutoff`, or by now if it is None."""
    with db.read(transaction=True) as connection:
        snapshot = QueueSnapshot(db.get_time() if due_cutoff is None else due_cutoff)
        due_source = _build_due_source(snapshot.due_cutoff)
        snapshot.has_due_challenge = (
            connection.fetch_one(t"SELECT 1 {build_unverified_source(snapshot.due_cutoff)} LIMIT 1") is not None
        )
        # This count includes paused endpoints, so that it reads only the index.
        max_due_count = connection.fetch_value(
            t"""SELECT count(*) FROM endpoints INDEXED BY endpoints_due
                WHERE state = 'enabled' AND due_at <= {snapshot.due_cutoff}"""
        )
        if not max_due_count:
            return snapshot
        snapshot.add_leased(worker_id, _fetch_due_endpoints(connection, t"{due_source} AND owner = {worker_id}"))
        if len(snapshot.leased) != max_due_count:
            for owner, due_count, failing_count in connection.fetch_all(
                t"""SELECT owner, count(*), count(failing_since) {due_source}
                    AND (owner IS NULL OR owner != {worker_id}) GROUP BY owner"""
            ):
                snapshot.add_counts(owner, due_count - failing_count, failing_count)
        # Peers matter only when there is work to balance.
        if len(snapshot.leased) > 1 or (snapshot.healthy.keys() | snapshot.failing.keys()) - {worker_id}:
            snapshot.peers = _list_peers(db, worker_id)
        return snapshot


def list_candidates(db: Database, due_cutoff: float, max_per_account: int) -> Sequence[Candidate]:
    """List the due endpoints that are not leased."""
    with db.read() as connection:
        source = t"{_build_due_source(due_cutoff)} AND owner IS NULL"
        return fetch_round_robin(connection, "failing_since IS NOT NULL", "last_attempt_at", source, max_per_account)


def fetch_round_robin(
    connection: Connection, failing_expression: str, order_column: str, source: Template, max_per_account: int
) -> Sequence[Candidate]:
    """Fetch endpoints from `source` round-robin by account, and by ascending `order_column` within each round."""
    return connection.fetch_all_packed(
        3,
        t"""SELECT id, account, failing FROM (
                SELECT *, row_number() OVER (PARTITION BY account, failing ORDER BY since) AS round_number FROM (
                    SELECT id, account, {failing_expression:raw} AS failing, {order_column:raw} AS since {source}
                ) waiting) ranked
            WHERE round_number <= {max_per_account} ORDER BY round_number, since""",
    )


def claim_leases(db: Database, worker_id: int, due_cutoff: float, endpoint_ids: list[str]) -> list[DueEndpoint]:
    """Lease those of `endpoint_ids` that are still due and unleased, and return them."""
    with db.write() as connection:
        # An evicted worker must register again first: a lease without a worker row would never expire.
        if not connection.fetch_one(t"SELECT 1 FROM workers WHERE id = {worker_id} FOR UPDATE"):
            return []
        # The new revision invalidates anything prefetched under an earlier lease. Unary `+` disables a column's index.
        connection.execute(
            t"""UPDATE endpoints SET owner = {worker_id}, revision = revision + 1 WHERE id IN (
                    SELECT id FROM endpoints WHERE id IN ({endpoint_ids:list}) AND owner IS NULL
                        AND state = 'enabled' AND +due_at <= {due_cutoff} AND paused_until <= {due_cutoff}
                    FOR UPDATE SKIP LOCKED)"""
        )
        source = t"FROM endpoints WHERE id IN ({endpoint_ids:list}) AND +owner = {worker_id}"
        return _fetch_due_endpoints(connection, source)


def _fetch_due_endpoints(connection: Connection, source: Template) -> list[DueEndpoint]:
    rows = connection.fetch_all_packed(_DUE_COLUMN_COUNT, t"SELECT {_DUE_COLUMNS:raw} {source}")
    return list(starmap(DueEndpoint, rows))


def release_leases(db: Database, worker_id: int, endpoint_ids: Collection[str]) -> None:
    with db.write() as connection:
        pending.lock_endpoints(connection, endpoint_ids)
        connection.execute(
            t"UPDATE endpoints SET owner = NULL WHERE id IN ({endpoint_ids:list}) AND owner = {worker_id}"
        )
        connection.notify_workers()


def get_next_due_time(db: Database) -> float | None:
    with db.read() as connection:
        due_at: float | None = connection.fetch_value(
            "SELECT min(due_at) FROM endpoints WHERE state = 'enabled' AND due_at IS NOT NULL"
        )
        return due_at


def _list_peers(db: Database, worker_id: int) -> list[Peer]:
    with db.read() as connection:
        return connection.fetch_rows(Peer, t"SELECT id, beat, mode, accepting FROM workers WHERE id != {worker_id}")
