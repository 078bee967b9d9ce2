"""Apply a timeout to a loop that runs until an event is set."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from hookctl.core.times import Duration, parse_duration


@contextmanager
def stop_after_timeout(timeout: Duration | None, stop: threading.Event) -> Iterator[threading.Event]:
    """Set `stop` after `timeout`. Yield an event that is set only if the timeout expired."""
    expired = threading.Event()

    def signal_timeout() -> None:
        expired.set()
        stop.set()

    timer = threading.Timer(min(parse_duration(timeout or 0), threading.TIMEOUT_MAX), signal_timeout)
    if timeout is not None:
        timer.start()
    try:
        yield expired
    finally:
        timer.cancel()
