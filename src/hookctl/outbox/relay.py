"""The relay: emit pending rows, mark them queued, and write their results back.

The emit commits before the row is marked, and each row has an idempotency key. So any step can be interrupted or
repeated, by this relay or by another, and a row still becomes exactly one event.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

from hookctl.core.deliveries.log_events import WorkerEventHandler
from hookctl.core.errors import HookctlError, InvalidInput, OutboxUnavailable, StoreError, StoreUnavailable
from hookctl.core.events import payload
from hookctl.core.events.event import ALERTS_ACCOUNT, ValidatedEvent, check_label
from hookctl.outbox.duty_cycle import DutyCycleTimer
from hookctl.outbox.matching import BackgroundMatcher, MatchingDeferredError
from hookctl.outbox.monitor import OutboxMonitor
from hookctl.outbox.row_conversion import convert_row, get_account
from hookctl.outbox.rows import OutboxRow, OutboxTable
from hookctl.store import endpoints, outbox_links, outboxes
from hookctl.store.db.batching import write_each
from hookctl.store.db.database import Database
from hookctl.store.db.lock_retry import retry_on_lock_timeout
from hookctl.store.queue import routing

_POLL_INTERVAL_SECONDS = 0.04
_WRITE_BACK_INTERVAL_SECONDS = 0.2
_RECOVERY_INTERVAL_SECONDS = 1.0
# Lets an application on SQLite acquire the write lock. After a full batch, processing the next one is delay enough.
_WRITE_INTERVAL_SECONDS = 0.005
_RETRY_DELAY_SECONDS = 0.5
_MIN_BATCH_ROWS = 16
_MAX_BATCH_ROWS = 2048
_MAX_BATCH_BYTES = 16 * 1024 * 1024
_OUTBOX_ERRORS = (OutboxUnavailable, InvalidInput)


class OutboxRelay:
    def __init__(
        self,
        db: Database,
        source: str | os.PathLike[str],
        table: str,
        account: str,
        report: WorkerEventHandler,
        *,
        watch: bool,
    ) -> None:
        self._account = check_label("account", account)
        self._watch = watch
        if account == ALERTS_ACCOUNT:  # Otherwise every row would be marked as failed.
            raise InvalidInput(f"the account {account!r} is reserved for alerts", code="outbox_account_reserved")
        self._db = db.with_lock_timeout(db.config.short_lock_timeout_seconds)
        self._table = OutboxTable(source, table)
        self._monitor = OutboxMonitor(self._db, self._table, report, watch=watch)
        self._matcher = BackgroundMatcher(self._db)
        self._stop = threading.Event()
        self._batch_size = _MIN_BATCH_ROWS
        self._is_validated = False
        self._may_have_pending = False
        self._is_behind = False
        self._query_durations = deque([0.0], maxlen=3)  # Several, so that one outlier does not slow polling.
        self._write_back_cursor = ""
        self._recovery_cursor: str | None = None
        self._recovery_timer = DutyCycleTimer()

    def run_setup(self, stop: threading.Event) -> None:
        """Relay existing rows. Raise an outbox error only if the outbox never worked, which implies bad settings."""
        self._stop = stop
        is_known = outboxes.is_known_outbox(self._db, self._table.location, self._table.name)
        try:
            self._retry_step(self._relay_backlog)
        except _OUTBOX_ERRORS as error:
            may_be_starting = self._watch and isinstance(error, OutboxUnavailable) and not self._table.is_file
            if not (is_known or self._is_validated or may_be_starting):
                self._close_resources()
                raise
            self._record_error(error)

    def run(self, done: threading.Event) -> None:
        written_back_at = 0.0
        delay_seconds = 0.0
        while not done.wait(delay_seconds):
            try:
                self._validate_outbox()
                is_busy = self._relay_batch()
                # New rows have priority, but a long backlog must not starve the write-back of results.
                if time.monotonic() - written_back_at >= _WRITE_BACK_INTERVAL_SECONDS * (10 if is_busy else 1):
                    if self._write_back_results():
                        is_busy = True
                    else:
                        written_back_at = time.monotonic()
                if self._recovery_timer.is_due:
                    self._recover_lost_rows()
                self._record_progress()
            except _OUTBOX_ERRORS as error:  # Delivery continues meanwhile.
                self._record_error(error)
                delay_seconds = _RETRY_DELAY_SECONDS
            except StoreError:  # The worker gets the same error, and reports it.
                self._may_have_pending = True
                delay_seconds = _RETRY_DELAY_SECONDS
            else:
                delay_seconds = self._get_poll_delay(is_busy=is_busy)

    def run_teardown(self) -> None:
        """Write back the results; the next relay retries any that fail. Without `watch`, raise the outbox's error."""
        try:
            if self._is_validated:
                self._retry_step(self._write_back_all_results)
            with suppress(StoreError):
                outboxes.delete_if_never_connected(self._db, self._table.location, self._table.name)
        except _OUTBOX_ERRORS as error:
            self._record_error(error)
        finally:
            self._close_resources()
        if self._monitor.error and not self._watch:
            raise self._monitor.error

    def _get_poll_delay(self, *, is_busy: bool) -> float:
        if is_busy:
            return 0 if self._is_behind else _WRITE_INTERVAL_SECONDS
        # Poll less often if the query is slow, as on a large table with no index on `status`.
        return min(max(_POLL_INTERVAL_SECONDS, 2 * min(self._query_durations)), 2.0)

    def _retry_step(self, step: Callable[[], None]) -> None:
        try:
            retry_on_lock_timeout(self._stop, step, retry_outages=True)
        except StoreUnavailable as error:
            if isinstance(error, OutboxUnavailable) or not self._stop.is_set():  # A requested stop is not an error.
                raise

    def _record_error(self, error: HookctlError) -> None:
        self._is_validated = False
        with suppress(StoreError):
            self._monitor.record_error(error)

    def _close_resources(self) -> None:
        self._matcher.close()
        self._table.close()

    def _validate_outbox(self) -> None:
        if self._is_validated:
            return
        self._table.fetch_pending(1)
        if "account" not in self._table.columns and not endpoints.fetch_page(self._db, self._account, None, 1):
            cause = f"the account {self._account!r} has no endpoint, so the outbox's events would go nowhere"
            raise InvalidInput(cause, "create an endpoint for it", code="outbox_account_unused")
        self._is_validated = True
        self._may_have_pending = True

    def _relay_backlog(self) -> None:
        self._validate_outbox()
        while self._recover_lost_rows() and not self._stop.is_set():
            pass
        while self._relay_batch() and not self._watch and not self._stop.is_set():
            self._record_progress()
            time.sleep(self._get_poll_delay(is_busy=True))
        self._record_progress(is_final=not self._watch)

    def _write_back_all_results(self) -> None:
        self._write_back_cursor = ""
        self._write_back_results()
        while self._write_back_cursor:
            self._write_back_results()
        self._record_progress(is_final=True)

    def _record_progress(self, *, is_final: bool = False) -> None:
        self._monitor.record_success(
            may_have_pending=self._may_have_pending or not self._table.is_file,
            is_behind=self._is_behind,
            is_final=is_final,
        )

    def _relay_batch(self) -> bool:
        """Relay one batch of pending rows. Return whether more may be pending."""
        if not (self._table.may_have_changed() or self._may_have_pending):
            return False
        started_at = time.monotonic()
        limit = self._batch_size
        busy_accounts = self._matcher.get_busy_accounts()
        rows = self._table.fetch_pending(limit, busy_accounts, self._account)
        self._query_durations.append(time.monotonic() - started_at)
        self._may_have_pending = bool(rows or busy_accounts)
        self._is_behind = len(rows) == limit
        must_wait = bool(busy_accounts) and not self._watch  # Without `watch`, relay them before exiting.
        if not self._may_have_pending:
            self._matcher.clear_results()
        if not rows:
            return must_wait
        try:
            errors, duplicate_ids = self._emit_rows(rows, self._matcher.match_events)
        except MatchingDeferredError:
            return True
        marked_ids = self._table.mark_queued(errors)
        self._batch_size = min(max(4 * len(errors), _MIN_BATCH_ROWS), _MAX_BATCH_ROWS)
        row_errors = {row.id: error for row, error in errors.items() if error and row.id in marked_ids}
        self._monitor.log_marked_rows(row_errors, duplicate_ids & marked_ids)
        return self._is_behind or len(marked_ids) < len(rows) or must_wait

    def _recover_lost_rows(self) -> bool:
        """Re-emit one page of the queued rows that the store has lost, as in a failover. Return whether more follow.

        The scan repeats indefinitely, because either database can be restored to an earlier state without notice.
        """
        after_id = self._recovery_cursor
        with self._recovery_timer.measure_run():
            row_ids = self._table.fetch_queued_ids(after_id, _MAX_BATCH_ROWS)
            lost_ids = set(row_ids) - outbox_links.find_linked_rows(self._db, self._table.identity, row_ids)
        lost_rows = (
            [row for row in self._table.fetch_queued(after_id, _MAX_BATCH_ROWS) if row.id in lost_ids]
            if lost_ids
            else []
        )
        while lost_rows:
            errors, _ = self._emit_rows(lost_rows, routing.match_events)
            self._table.mark_processed({row.id: error for row, error in errors.items() if error})
            del lost_rows[: len(errors)]
        self._recovery_cursor = row_ids[-1] if len(row_ids) == _MAX_BATCH_ROWS else None
        self._recovery_timer.delay_next_run(0 if self._recovery_cursor else _RECOVERY_INTERVAL_SECONDS)
        return self._recovery_cursor is not None

    def _emit_rows(
        self, rows: list[OutboxRow], matcher: routing.Matcher
    ) -> tuple[dict[OutboxRow, str | None], set[str]]:
        """Emit the `rows` that fit in a batch. Return each row's error, and the ids that duplicate a finished event."""
        errors: dict[OutboxRow, str | None] = {}
        events: dict[OutboxRow, ValidatedEvent] = {}
        batch_bytes = 0
        for row in rows:
            is_large = row.payload is None and 0 < (row.payload_bytes or 0) <= payload.MAX_TEXT_BYTES
            data = self._table.fetch_payload(row) if is_large else row.payload
            try:
                events[row] = convert_row(row, data, self._account, self._table.time_zone)
                errors[row] = None
            except InvalidInput as error:
                errors[row] = error.cause
            if (batch_bytes := batch_bytes + (row.payload_bytes or 0)) > _MAX_BATCH_BYTES:
                break

        def emit_batch(batch: Sequence[tuple[str, ValidatedEvent]]) -> list[bool]:
            return outbox_links.emit_and_link(self._db, self._table.identity, batch, matcher)

        results = dict(
            zip(events, write_each([(row.id, event) for row, event in events.items()], emit_batch), strict=True)
        )
        for row, result in results.items():
            if isinstance(result, StoreError):
                raise result
            if isinstance(result, HookctlError):
                errors[row] = result.cause
        self._matcher.discard_results(events.values())
        self._monitor.record_row_failures(
            [
                outboxes.RowFailure(row.id, get_account(row, self._account), error)
                for row, error in errors.items()
                if error
            ]
        )
        return errors, {row.id for row, result in results.items() if result is True}

    def _write_back_results(self) -> bool:
        """Write back one page of results, wrapping around at the end. Return whether to continue immediately."""
        source = self._table.identity
        results = outbox_links.fetch_results(self._db, source, self._write_back_cursor, _MAX_BATCH_ROWS)
        if finished_links := [
            (row_id, event_id, error) for row_id, event_id, is_waiting, error in results if error or not is_waiting
        ]:
            retry_ids = self._table.mark_processed({row_id: error for row_id, _, error in finished_links})
            finished_links = [
                (row_id, event_id, error) for row_id, event_id, error in finished_links if row_id not in retry_ids
            ]
            outbox_links.unlink_rows(self._db, source, [(row_id, event_id) for row_id, event_id, _ in finished_links])
        self._write_back_cursor = results[-1][0] if len(results) == _MAX_BATCH_ROWS else ""
        return bool(self._write_back_cursor and finished_links)
