"""Changes to all of an endpoint's waiting deliveries, in batches, so that the write lock is held only briefly.

The first batch runs in the transaction that changes the endpoint. If more remain, the job is saved in the endpoint's
row in that same transaction, so any process can resume it. An endpoint has one job: a new one replaces the old.
"""

from collections.abc import Iterator, Sequence

import msgspec

from hookctl.store.db.connection import Connection
from hookctl.store.db.database import Database
from hookctl.store.queue import pending
from hookctl.store.queue.pending import WAITING_SOURCE


class _BacklogJob(msgspec.Struct, kw_only=True, tag=True):
    batch_count: int = 0  # shows observers that the job is advancing


class _Cancellation(_BacklogJob, tag="cancel"):
    def run_batch(self, connection: Connection, endpoint_id: str, batch_size: int) -> bool:
        """Cancel one batch, and return whether the job is complete."""
        return pending.cancel_batch(connection, endpoint_id, batch_size)


class _Rescheduling(_BacklogJob, tag="reschedule"):
    schedule: list[float]
    started_at: float
    cursor: tuple[float, str]  # the last (next_attempt_at, id) that was read from the queue's index

    def run_batch(self, connection: Connection, endpoint_id: str, batch_size: int) -> bool:
        """Reschedule one batch, and return whether the job is complete.

        A delivery that is postponed past the cursor is read again, and gets the same due time.
        """
        cursor_time, cursor_id = self.cursor
        rows = connection.fetch_all(
            t"""SELECT d.next_attempt_at, d.id FROM {WAITING_SOURCE:raw}
                WHERE d.endpoint_id = {endpoint_id} AND d.next_attempt_at IS NOT NULL
                    AND (d.next_attempt_at, d.id) > ({cursor_time}, {cursor_id})
                ORDER BY d.next_attempt_at, d.id LIMIT {batch_size}"""
        )
        # In later batches, skip retries that were planned after the change: they have their jitter and Retry-After.
        queued_before = self.started_at if self.batch_count else float("inf")
        pending.reschedule_retries(
            connection, endpoint_id, [delivery_id for _, delivery_id in rows], self.schedule, queued_before
        )
        if rows:
            self.cursor = rows[-1]
        return len(rows) < batch_size


def start_cancellation(connection: Connection, endpoint_id: str, batch_size: int) -> int:
    """Start cancelling the backlog of a locked endpoint that gets no more deliveries, and return its size."""
    waiting_count = int(connection.fetch_value(t"SELECT pending_count FROM endpoints WHERE id = {endpoint_id}"))
    _advance_job(connection, endpoint_id, _Cancellation(), batch_size)
    return waiting_count


def start_rescheduling(
    connection: Connection, endpoint_id: str, schedule: Sequence[float], now: float, batch_size: int
) -> None:
    """Start moving a locked endpoint's retries that are not yet due at `now` to `schedule`."""
    _advance_job(connection, endpoint_id, _Rescheduling(list(schedule), now, (now, "~")), batch_size)


def list_unfinished(db: Database) -> dict[str, str]:
    """Return the state of each unfinished job by endpoint id. The state changes with each batch."""
    with db.read() as connection:
        source = "endpoints INDEXED BY endpoints_with_backlog_job WHERE backlog_job IS NOT NULL"
        return dict(connection.fetch_all(f"SELECT id, backlog_job FROM {source}"))


def run_batches(db: Database, endpoint_id: str) -> Iterator[None]:
    """Run the remaining batches of the endpoint's job, if it has one, and yield after each commit."""
    query = t"SELECT backlog_job FROM endpoints WHERE id = {endpoint_id}"
    while True:
        with db.read() as connection:
            if connection.fetch_value(query) is None:
                return
        db.yield_write_lock()
        with db.write() as connection:
            if state := connection.fetch_value(t"{query} FOR UPDATE"):
                job = msgspec.json.decode(state, type=_Cancellation | _Rescheduling)
                _advance_job(connection, endpoint_id, job, db.config.backlog_batch_size)
        yield


def _advance_job(connection: Connection, endpoint_id: str, job: _Cancellation | _Rescheduling, batch_size: int) -> None:
    is_complete = job.run_batch(connection, endpoint_id, batch_size)
    job.batch_count += 1
    state = None if is_complete else msgspec.json.encode(job).decode()
    connection.execute(t"UPDATE endpoints SET backlog_job = {state} WHERE id = {endpoint_id}")
