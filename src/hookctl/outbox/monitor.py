"""Reporting the health of an outbox to the log and the store, so that no failure is silent."""

import time
from collections import Counter

from hookctl.core.deliveries.log_events import LogEvent, WorkerEventHandler
from hookctl.core.errors import HookctlError, InvalidInput
from hookctl.outbox.duty_cycle import DutyCycleTimer
from hookctl.outbox.row_conversion import get_creation_time
from hookctl.outbox.rows import OutboxTable
from hookctl.store import outboxes
from hookctl.store.db.database import Database

_SAVE_INTERVAL_SECONDS = 1.0
_SCAN_INTERVAL_SECONDS = 2.0
_MAX_SCAN_SECONDS = 1.0  # Without `watch`. With it, each scan step reads one page.
_STUCK_AFTER_SECONDS = 5.0
_MAX_LOGGED_ROWS = 10


class OutboxMonitor:
    def __init__(self, db: Database, table: OutboxTable, report: WorkerEventHandler, *, watch: bool) -> None:
        self.error: HookctlError | None = None
        self._db = db
        self._table = table
        self._report = report
        self._watch = watch
        self._save_timer = DutyCycleTimer()
        self._status_scan = _InvalidStatusScan(table, db.config.outbox_scan_page_rows)
        self._state = outboxes.HEALTHY
        self._head_row_id: str | None = None  # The first pending row.
        self._head_since = 0.0
        self._is_stuck_reported = False

    def record_success(self, *, may_have_pending: bool, is_behind: bool, is_final: bool) -> None:
        """Record a relay iteration with no error. `is_final` saves immediately, and flushes delayed alerts."""
        self._status_scan.scan_pages(0 if self._watch else _MAX_SCAN_SECONDS)
        if is_final or self._save_timer.is_due:
            oldest_pending_at = self._get_oldest_pending_time(is_behind=is_behind) if may_have_pending else None
            self._save_observation(self._status_scan.error, oldest_pending_at, is_reached=True, is_final=is_final)

    def record_error(self, error: HookctlError) -> None:
        self._save_observation(error, None, is_reached=False, is_final=not self._watch)

    def record_row_failures(self, failures: list[outboxes.RowFailure]) -> None:
        """Save `failures`. Call it before marking the rows, so that a crash in between cannot hide them."""
        if failures:
            outboxes.record_failures(self._db, self._table.identity, failures)
            self._save_timer = DutyCycleTimer()

    def log_marked_rows(self, errors: dict[str, str], duplicate_ids: set[str]) -> None:
        log_events = [
            LogEvent("outbox.row_failed", f"Outbox row {row_id} failed: {error}", {"row": row_id, "error": error})
            for row_id, error in errors.items()
        ]
        if duplicate_ids:
            logged_ids = sorted(duplicate_ids)[:_MAX_LOGGED_ROWS]
            message = f"Not sent again, because they duplicate earlier events: outbox rows {', '.join(logged_ids)}"
            log_events.append(LogEvent("outbox.repeated", message, {"count": len(duplicate_ids), "rows": logged_ids}))
        if log_events:
            self._report(log_events)

    def _get_oldest_pending_time(self, *, is_behind: bool) -> float | None:
        """Return when the first pending row was created, and log that row once if it is stuck."""
        if not (row := self._table.fetch_first_pending()):
            return None
        now = self._db.get_time()
        if self._head_row_id != row.id:
            self._head_row_id = row.id
            self._head_since = now
            self._is_stuck_reported = False
            if not is_behind:  # The row was just committed, whatever its `created_at` is.
                return now
        if now - self._head_since > _STUCK_AFTER_SECONDS and not self._is_stuck_reported:
            self._is_stuck_reported = True
            message = f"Outbox row {row.id} is still pending; an open transaction may have it locked."
            self._report([LogEvent("outbox.row_stuck", message, {"row": row.id})])
        return min(get_creation_time(row, self._table.time_zone) or now, self._head_since)

    def _save_observation(
        self, error: HookctlError | None, oldest_pending_at: float | None, *, is_reached: bool, is_final: bool
    ) -> None:
        table = self._table
        cause = str(error) if error else None
        observation = outboxes.OutboxObservation(
            source=table.location,
            table=table.name,
            identity=table.identity,
            is_watched=self._watch,
            is_reachable=is_reached,
            oldest_pending_at=oldest_pending_at,
            error=cause,
        )
        if self._watch and observation.state != self._state:  # Without `watch`, the relay raises the error instead.
            self._report([outboxes.build_availability_event(table.location, table.name, cause)])
        self.error = error
        self._state = observation.state
        outboxes.save_observation(self._db, observation, flush=is_final)
        self._save_timer.delay_next_run(_SAVE_INTERVAL_SECONDS)


class _InvalidStatusScan:
    """Counts the rows that no relay will select because of their status, such as PENDING or NULL."""

    def __init__(self, table: OutboxTable, page_rows: int) -> None:
        self._table = table
        self._page_rows = page_rows
        self._timer = DutyCycleTimer()
        self._before_id: str | None = None
        self._current_counts: Counter[str | None] = Counter()
        self._previous_counts: Counter[str | None] = Counter()  # From the last complete scan.

    def scan_pages(self, max_seconds: float) -> None:
        """Read one page if the timer is due, and further pages for up to `max_seconds`."""
        deadline = time.monotonic() + max_seconds
        should_continue = self._timer.is_due
        while should_continue:
            with self._timer.measure_run():
                counts, self._before_id = self._table.count_invalid_statuses(self._before_id, self._page_rows)
            self._current_counts += counts
            if self._before_id is None:
                self._previous_counts = self._current_counts
                self._current_counts = Counter()
                self._timer.delay_next_run(_SCAN_INTERVAL_SECONDS)
            should_continue = self._before_id is not None and time.monotonic() < deadline

    @property
    def error(self) -> InvalidInput | None:
        summary = ", and ".join(
            f"{count:,} row{'s' * (count > 1)} with the status {'NULL' if status is None else repr(status[:50])}"
            for status, count in (self._previous_counts | self._current_counts).most_common(3)
        )
        if not summary:
            return None
        hint = "set the status to 'pending' to send them, or to 'processed' to leave them"
        return InvalidInput(f"{self._table.name} has {summary}, which will never be relayed", hint)
