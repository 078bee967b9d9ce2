"""Retrying calls while a store is locked, and logging the start and the end of a store outage."""

import threading
import time
from collections.abc import Callable
from typing import Any

from hookctl.core.deliveries.log_events import LogEvent
from hookctl.core.errors import LockTimeoutError, OutboxUnavailable, StoreUnavailable
from hookctl.core.times import Clock
from hookctl.store.db.connection import DEFAULT_LOCK_TIMEOUT_SECONDS

_OUTAGE_RETRY_DELAY_SECONDS = 0.5
_MIN_REPORTED_OUTAGE_SECONDS = 1.0


def retry_on_lock_timeout[T](
    stop: threading.Event, function: Callable[..., T], *args: Any, retry_outages: bool = False
) -> T:
    """Call `function(*args)` again after each `LockTimeoutError`, until `stop` is set or the default timeout expires.

    `function` should use a short lock timeout, since `stop` is checked only between calls. With `retry_outages`, any
    other unavailability of the store, such as a full disk or a server that is down, is retried too.
    """
    deadline = time.monotonic() + DEFAULT_LOCK_TIMEOUT_SECONDS
    while True:
        try:
            return function(*args)
        except LockTimeoutError:
            if time.monotonic() > deadline or stop.is_set():
                raise
        except OutboxUnavailable:
            raise
        except StoreUnavailable:
            if not retry_outages or time.monotonic() > deadline or stop.wait(_OUTAGE_RETRY_DELAY_SECONDS):
                raise


class StoreOutageReporter:
    """Logs one event when the store has been unavailable for a second, and one when it recovers."""

    def __init__(self, report: Callable[[list[LogEvent]], None], clock: Clock = time.monotonic) -> None:
        self._clock = clock
        self._report = report
        self._started_at: float | None = None
        self._is_reported = False

    def record_error(self, error: StoreUnavailable) -> None:
        self._started_at = self._started_at or self._clock()
        if not self._is_reported and self._clock() - self._started_at > _MIN_REPORTED_OUTAGE_SECONDS:
            self._is_reported = True
            self._report([LogEvent("store.unavailable", f"Waiting for the store: {error.cause}.")])

    def record_recovery(self) -> None:
        if self._is_reported:
            self._report([LogEvent("store.available", "The store is back.")])
        self._started_at = None
        self._is_reported = False
