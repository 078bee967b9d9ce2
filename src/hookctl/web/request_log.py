"""Request logging. Log events are built and reported on a background thread, so logging never delays a response."""

import re
import threading
import time
from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import Self
from urllib.parse import quote

import msgspec
from starlette.types import Scope

from hookctl.core.deliveries.log_events import LogEvent, WorkerEvent, WorkerEventHandler
from hookctl.core.network.urls import MASK
from hookctl.core.records import Token
from hookctl.core.times import as_datetime
from hookctl.web.scope import STORE_ERROR, TOKEN

_FLUSH_INTERVAL_SECONDS = 0.05
_SHUTDOWN_TIMEOUT_SECONDS = 2.0
_MAX_PATH_LENGTH = 300

_ID_PATTERN = r"(?:ep|evt|msg|tok)_[0-9a-f]{26}"
_WORD_PATTERN = r"(?!hk_|whsec_|whsk_)[a-z][a-z._-]{0,23}[0-9]{0,4}"
_SAFE_PATH_PREFIX = re.compile(rf"(?:/(?:{_ID_PATTERN}|{_WORD_PATTERN})?(?=/|\Z))*")
_quote_path = lru_cache(maxsize=64)(quote)  # most requests share a few paths


class _RequestLogEntry(msgspec.Struct, gc=False):
    at: float
    duration_seconds: float
    method: str
    path: str
    status_code: int | None  # None if the client disconnected before sending the complete request
    client: tuple[str, int] | None
    token: Token | None
    store_error: str | None


class RequestLog:
    """Reports requests while its context is entered.

    Entries beyond `max_queued_entries`, or that `report` fails to write, are dropped and later reported as a count.
    """

    def __init__(self, report: WorkerEventHandler, max_queued_entries: int) -> None:
        self._max_queued_entries = max_queued_entries
        self._report = report
        self._queue: deque[_RequestLogEntry | WorkerEvent] = deque()
        self._overflow_count = 0  # only the caller of the `add_` methods writes this
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._flush_until_stopped, name="hookctl-request-log", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stop_event.set()
        self._thread.join(_SHUTDOWN_TIMEOUT_SECONDS)

    def add_request(self, scope: Scope, status_code: int | None, duration_seconds: float) -> None:
        if len(self._queue) < self._max_queued_entries:
            self._queue.append(
                _RequestLogEntry(
                    time.time(),
                    duration_seconds,
                    scope["method"],
                    scope["path"][:_MAX_PATH_LENGTH],
                    status_code,
                    scope["client"],
                    scope.get(TOKEN),
                    scope.get(STORE_ERROR),
                )
            )
        else:
            self._overflow_count += 1

    def add_events(self, events: Sequence[WorkerEvent]) -> None:
        """Queue the `events` of a child process's own log."""
        if len(self._queue) < self._max_queued_entries:
            self._queue.extend(events)
        else:
            self._overflow_count += len(events)

    def _flush_until_stopped(self) -> None:
        is_stopping = False
        failed_count = 0
        reported_drop_count = 0
        while not is_stopping:
            is_stopping = self._stop_event.wait(_FLUSH_INTERVAL_SECONDS)
            entries = [self._queue.popleft() for _ in range(len(self._queue))]
            requests = [entry for entry in entries if isinstance(entry, _RequestLogEntry)]
            errors = dict.fromkeys(request.store_error for request in requests if request.store_error)
            log_events = [
                *map(_make_store_error_event, errors),
                *map(_make_request_event, requests),
                *[entry for entry in entries if not isinstance(entry, _RequestLogEntry)],
            ]
            if unreported_drop_count := self._overflow_count + failed_count - reported_drop_count:
                log_events.append(_make_dropped_requests_event(unreported_drop_count))
            try:
                if log_events:
                    self._report(log_events)
                reported_drop_count += unreported_drop_count
            except Exception:  # a logging failure cannot itself be logged, and must not stop the API
                failed_count += len(entries)


def _make_request_event(entry: _RequestLogEntry) -> LogEvent:
    path = _mask_path(entry.path, entry.status_code)
    duration_ms = round(entry.duration_seconds * 1e6) / 1000  # `round` with digits is several times slower
    account, token_id = (entry.token.account, entry.token.id) if entry.token else (None, None)
    caller = account or ("all accounts" if token_id else "no token")
    details = {
        "at": as_datetime(entry.at),
        "method": entry.method,
        "path": path,
        "status_code": entry.status_code,
        "duration_ms": duration_ms,
        "account": account,
        "token_id": token_id,
        "client": entry.client[0] if entry.client else None,
    }
    message = f"{entry.method} {path}  {entry.status_code or '---'}  {duration_ms:.1f} ms  {caller}"
    return LogEvent("serve.request", message, details)


def _mask_path(path: str, status_code: int | None) -> str:
    """Mask the path of a failed request, which may contain a pasted secret (with slashes). A 2xx path is safe."""
    if status_code and status_code < 300:
        return _quote_path(path)
    safe_prefix = _SAFE_PATH_PREFIX.match(path)
    assert safe_prefix
    return path if safe_prefix[0] == path else f"{safe_prefix[0]}/{MASK}"


def _make_store_error_event(error: str) -> LogEvent:
    return LogEvent("serve.store_error", f"A request could not use the store: {error}", {"error": error})


def _make_dropped_requests_event(count: int) -> LogEvent:
    return LogEvent("serve.unlogged", f"Requests dropped from the log: {count:,}", {"count": count})
