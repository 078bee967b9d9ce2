"""Runs the demo's servers and workers on background threads."""

import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from hookctl.core.deliveries.log_events import LogEvent


@contextmanager
def run_in_thread(target: Callable[[threading.Event], object], stop: threading.Event) -> Iterator[None]:
    """Run `target` on a thread during the block. Its argument is set on exit; `stop` is set when it returns."""
    shutdown = threading.Event()
    with ThreadPoolExecutor(1, "hookctl-sample") as executor:
        future = executor.submit(target, shutdown)
        future.add_done_callback(lambda _: stop.set())
        try:
            yield
        finally:
            shutdown.set()
    future.result()


@contextmanager
def run_server_in_thread(
    run_server: Callable[[threading.Event, Callable[[Any], None]], object],
    stop: threading.Event,
    on_event: Callable[[Any], None] = lambda event: None,
) -> Iterator[str]:
    """Run `run_server` like `run_in_thread`, and yield the URL from its first event. `on_event` gets later events."""
    first_event: queue.SimpleQueue[LogEvent | None] = queue.SimpleQueue()
    has_first_event = threading.Event()

    def handle_event(event: LogEvent | None) -> None:
        if not has_first_event.is_set():
            has_first_event.set()
            first_event.put(event)
        elif event is not None:
            on_event(event)

    def run_until_shutdown(shutdown: threading.Event) -> None:
        try:
            run_server(shutdown, handle_event)
        finally:
            handle_event(None)

    with run_in_thread(run_until_shutdown, stop):
        if ready_event := first_event.get():  # None means that the server failed; `run_in_thread` raises its error
            yield str(ready_event.details["url"])
