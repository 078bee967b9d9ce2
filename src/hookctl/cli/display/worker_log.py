"""Prints worker events in one of three formats: JSON lines, one line per attempt, or a progress bar."""

import errno
import sys
import time
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from typing import Any

import msgspec

from hookctl.cli import hints
from hookctl.cli.display import formatters, output
from hookctl.cli.display.progress import ThrottledLog
from hookctl.core.deliveries.failure import FailureKind
from hookctl.core.deliveries.log_events import LogEvent, WorkerEvent
from hookctl.core.deliveries.outcome import Attempt
from hookctl.core.formatting import format_milliseconds
from hookctl.core.records import Backlog, Summary
from hookctl.core.times import as_datetime, as_optional_datetime

_WATCH_ONLY_EVENTS = ("worker.started", "store.pruned", "deliveries.dead")
_MAX_PRINTED_FAILURES = 5
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class WorkerLog:
    def report_events(self, events: Sequence[WorkerEvent]) -> None:
        try:
            self._print_events(events)
        except OSError as error:  # on a full disk, drop the log lines and keep the worker running
            if error.errno not in _DISK_FULL_ERRNOS:
                raise

    def close(self) -> None:
        pass

    def _print_events(self, events: Sequence[WorkerEvent]) -> None:
        for event in events:
            if isinstance(event, LogEvent):
                self._handle_log_event(event)
            else:
                self._handle_attempt(event)

    def _handle_log_event(self, event: LogEvent) -> None:
        output.print_message(hints.join_clauses(event.message, hints.get_code_hint(event.name, event.details)))

    def _handle_attempt(self, attempt: Attempt) -> None:
        raise NotImplementedError


class JsonLog(WorkerLog):
    def __init__(self, *, stderr: bool) -> None:
        self._stderr = stderr

    def _print_events(self, events: Sequence[WorkerEvent]) -> None:
        output.print_json_lines(map(_build_json_entry, events), stderr=self._stderr)


class WatchLog(WorkerLog):
    def __init__(self) -> None:
        self._attempt_log = ThrottledLog("attempt")
        self._request_log = ThrottledLog("request")

    def close(self) -> None:
        self._attempt_log.close()
        self._request_log.close()

    def _print_events(self, events: Sequence[WorkerEvent]) -> None:
        requests = [event.message for event in events if isinstance(event, LogEvent) and event.name == "serve.request"]
        if len(requests) == len(events) and not sys.stderr.isatty():
            output.print_messages(requests)
        else:
            super()._print_events(events)

    def _handle_log_event(self, event: LogEvent) -> None:
        if event.name == "serve.request" and sys.stderr.isatty():
            self._request_log.add_item(str(event.details["status_code"]), partial(output.print_message, event.message))
        else:
            super()._handle_log_event(event)

    def _handle_attempt(self, attempt: Attempt) -> None:
        self._attempt_log.add_item(get_attempt_result(attempt), partial(_print_attempt, attempt))


class ProgressLog(WorkerLog):
    def __init__(self, progress: Callable[[str, int, int | None], None], get_backlog: Callable[[], Backlog]) -> None:
        self._progress = progress
        self._get_backlog = get_backlog
        self._pending_count = 0
        self._finished_count = 0
        self._failure_count = 0

    def _print_events(self, events: Sequence[WorkerEvent]) -> None:
        super()._print_events(events)
        self._progress("Delivering", self._finished_count, max(self._pending_count, self._finished_count))

    def _handle_log_event(self, event: LogEvent) -> None:
        if event.name == "worker.started":  # at this point the store exists and the outbox has been relayed
            self._pending_count = self._get_backlog().pending
        if event.name not in _WATCH_ONLY_EVENTS:
            super()._handle_log_event(event)

    def _handle_attempt(self, attempt: Attempt) -> None:
        self._finished_count += attempt.status != "pending"
        if attempt.outcome.error:
            self._failure_count += 1
            if self._failure_count <= _MAX_PRINTED_FAILURES:
                output.print_message(f"{attempt.delivery} ({attempt.account}): {_format_error(attempt)}")


def get_attempt_result(attempt: Attempt) -> str:
    return "retrying" if attempt.status == "pending" else attempt.status


def build_summary_entry(summary: Summary) -> dict[str, Any]:
    return {"event": "deliver.finished", "at": as_datetime(time.time()), **msgspec.structs.asdict(summary)}


class _AttemptEntry(msgspec.Struct, gc=False):
    """An attempt's JSON line. A struct is built and encoded faster than a dict."""

    event: str
    at: datetime
    delivery: str
    account: str
    endpoint: str
    event_id: str
    type: str
    attempt: int
    status: str
    status_code: int | None
    error: str | None
    error_kind: FailureKind | None
    duration_ms: float
    next_attempt_at: datetime | None


def _build_json_entry(event: WorkerEvent) -> _AttemptEntry | dict[str, Any]:
    if isinstance(event, LogEvent):
        at = event.details.get("at") or as_datetime(time.time())
        return {"event": event.name, "at": at, "message": event.message, **event.details}
    outcome = event.outcome
    return _AttemptEntry(
        f"delivery.{get_attempt_result(event)}",
        as_datetime(outcome.at),
        event.delivery,
        event.account,
        event.endpoint,
        event.event,
        event.type,
        event.number,
        event.status,
        outcome.status_code,
        outcome.error,
        outcome.error_kind,
        round(outcome.duration_ms, 3),
        as_optional_datetime(event.next_attempt_at),
    )


def _format_error(attempt: Attempt) -> str:
    return hints.join_clauses(
        attempt.outcome.error, hints.get_failure_hint(attempt.outcome.error_kind, attempt.outcome.refused_address)
    )


def _print_attempt(attempt: Attempt) -> None:
    outcome = attempt.outcome
    result = f"{outcome.status_code or '---'}  {format_milliseconds(outcome.duration_ms)}"
    line = f"  {attempt.delivery}  {result}  {attempt.account}  {attempt.type}"
    output.print_line(
        formatters.format_clock_time(outcome.at), "  ", formatters.format_status(get_attempt_result(attempt), 9), line
    )
    if outcome.error:
        next_at = as_optional_datetime(attempt.next_attempt_at)
        retry_note = f"; next {formatters.format_relative_time(next_at, 2)}" if next_at else ""
        output.print_line((f"{'':10}attempt {attempt.number}: {_format_error(attempt)}{retry_note}", "dim"))
