"""A worker's reads of new deliveries, on a real store."""

import asyncio
import threading

import pytest

from hookctl.sender.config import WorkerConfig
from hookctl.sender.scheduling.messages import PollRequest
from hookctl.sender.worker_store import WorkerStore
from hookctl.store.queue import leases, prefetch
from support.work import emit_events

WORKER_ID = 1
URL = "http://127.0.0.1:9/"  # no request is sent


def create_reader(hooks, leased_ids):
    """Return a reader that is at the end of the table, for a worker that leases `leased_ids`."""
    emit_events(hooks, 1)
    leases.send_heartbeat(hooks._db, WORKER_ID, "watch", [], is_accepting=True)
    leases.claim_leases(hooks._db, WORKER_ID, hooks._db.get_time() + 1, leased_ids)
    reader = prefetch.NewDeliveryReader(hooks._db, WORKER_ID, is_traced=False)
    reader.read_deliveries()
    return reader


def test_reader_returns_small_deliveries_of_leased_endpoints_once(timed_hooks, clock):
    leased_id = timed_hooks.endpoints.create(URL).id
    timed_hooks.endpoints.create(URL, account="unleased")
    reader = create_reader(timed_hooks, [leased_id])
    clock.advance_time(0.1)
    delivery_ids = emit_events(timed_hooks, 2)
    timed_hooks.emit("a.b", "x" * 10_000)

    result = reader.read_deliveries()
    due, deliveries = result.by_endpoint[leased_id]
    assert [delivery.delivery for delivery in deliveries] == delivery_ids and b'{"n":1}' in deliveries[1].body
    assert due.waiting_count == 4 and not result.needs_snapshot

    clock.advance_time(0.1)
    emit_events(timed_hooks, 1, account="unleased")
    assert reader.read_deliveries() == prefetch.NewDeliveries(needs_snapshot=True)


@pytest.mark.sqlite_only
def test_reader_skips_old_ids_which_an_open_transaction_could_make_it_scan_repeatedly(timed_hooks, clock):
    reader = create_reader(timed_hooks, [timed_hooks.endpoints.create(URL).id])
    clock.advance_time(0.1)
    emit_events(timed_hooks, 1)
    clock.advance_time(2)
    assert reader.read_deliveries() == prefetch.NewDeliveries()


@pytest.mark.sqlite_only
def test_due_cutoff_includes_delivery_committed_during_poll(hooks, monkeypatch):
    endpoint_id = hooks.endpoints.create(URL).id
    read_deliveries = prefetch.NewDeliveryReader.read_deliveries
    delivery_ids = []

    def emit_and_read(reader):
        delivery_ids.extend(emit_events(hooks, 1))
        return read_deliveries(reader)

    async def poll_store():
        options = {"stop": threading.Event(), "report": print, "sibling_count": 1, "random": float, "is_traced": False}
        store = WorkerStore(hooks._db, "watch", WorkerConfig(), **options)
        try:
            return await store.run_poll(PollRequest([], [], [], None, {}, is_stopping=False))
        finally:
            await store.close(is_recorded=True)

    monkeypatch.setattr(prefetch.NewDeliveryReader, "read_deliveries", emit_and_read)
    due_cutoff = asyncio.run(poll_store()).due_cutoff

    request = prefetch.PrefetchRequest(endpoint_id, [], 1)
    fetched = prefetch.fetch_due_deliveries(hooks._db, [request], due_cutoff, lambda request, rows: rows)
    assert [delivery.delivery for delivery in fetched[endpoint_id]] == delivery_ids
