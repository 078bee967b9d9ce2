"""Helpers that populate a store and wait for workers to drain it."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from support.faults import fetch_rows
from support.network import wait_for_value, wait_until


def populate_store(hooks, receiver, endpoints, events, **options):
    """Create endpoints with distinct paths, emit events to all of them, and return the delivery ids."""
    for number in range(endpoints):
        hooks.endpoints.create(f"{receiver.origin}/{number}", name=f"e{number}", **options)
    return emit_events(hooks, events)


def emit_events(hooks, events, **fields):
    emitted = hooks.emit_many({"type": "a.b", "data": {"n": n}, **fields} for n in range(events))
    return [delivery for event in emitted for delivery in event.deliveries]


def wait_until_drained(hooks):
    wait_until(lambda: not hooks.deliveries.backlog().pending)


def wait_for_workers(db, count):
    """Wait until `count` workers are registered, and return their process ids."""
    wait_for_value(lambda: fetch_rows(db, "SELECT count(*) FROM workers"), [(count,)])
    return [pid for (pid,) in fetch_rows(db, "SELECT pid FROM workers")]


def get_delivered_ids(db):
    return {delivery for (delivery,) in fetch_rows(db, "SELECT id FROM deliveries WHERE status = 'delivered'")}


def find_duplicate_ids(receiver):
    return {delivery for delivery, count in Counter(receiver.ids).items() if count > 1}


def delay_response(seconds, status=200):
    return lambda request: time.sleep(seconds) or status


class BlockedResponse:
    """A response that blocks until `open` is called."""

    def __init__(self, status=200):
        self._status = status
        self._opened = threading.Event()
        self.open = self._opened.set

    def __call__(self, request):
        self._opened.wait(90)
        return self._status


@contextmanager
def run_worker_thread(hooks, **options):
    """Run a worker on a thread, and yield its future."""
    stop = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        worker = thread.submit(hooks.deliver, watch=True, stop=stop, **options)
        try:
            yield worker
        finally:
            stop.set()
        worker.result()
