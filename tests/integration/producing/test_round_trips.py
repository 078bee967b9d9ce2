"""The number of network round trips per emit, which determines its latency on a remote PostgreSQL server."""

import asyncio
import io
import os
import signal
import threading

import pytest

from hookctl import Hookctl
from support.faults import Relay, fetch_rows, hold_write_lock
from support.network import wait_until
from support.pgbouncer import PgBouncer, find_binary

pytestmark = pytest.mark.postgres_only


@pytest.fixture
def relay(db, hooks):
    for number in range(3):
        hooks.endpoints.create("https://example.com", filter={"data": {"n": {"$gte": number}}})
    with Relay(db) as relay:
        relay.delay = 0.002
        yield relay


def count_round_trips(relay, call, *args, **options):
    before = relay.round_trips
    return call(*args, **options), relay.round_trips - before


def test_emit_takes_two_round_trips(hooks, relay):
    hooks.types.add("a.b", schema={"type": "object"})
    hooks.endpoints.disable(hooks.endpoints.list()[0].id)
    with Hookctl(relay.url) as remote_client:
        remote_client.emit("not.listed")  # Warm up: connect, cache the endpoints and the catalogue, and emit the alert.

        plain, keyed, repeat, warned, batch = results = [
            count_round_trips(relay, remote_client.emit, "a.b", {"n": 1}),
            count_round_trips(relay, remote_client.emit, "a.b", {"n": 2}, key="k"),
            count_round_trips(relay, remote_client.emit, "a.b", {"n": 2}, key="k"),
            count_round_trips(relay, remote_client.emit, "not.listed"),
            count_round_trips(
                relay, remote_client.emit_many, [{"type": "a.b", "data": {"n": 2}, "key": str(n)} for n in range(9)]
            ),
        ]
        asyncio.run(remote_client.aemit("a.b"))
        results.append(count_round_trips(relay, asyncio.run, remote_client.aemit("a.b")))

    assert [round_trip_count for _, round_trip_count in results] == [2] * 6
    assert (len(plain[0].deliveries), keyed[0].held, len(warned[0].warnings), len(batch[0])) == (2, 1, 1, 9)
    assert repeat[0].duplicate and repeat[0].deliveries == sorted(keyed[0].deliveries)


def test_api_emit_takes_one_extra_round_trip_for_token(relay, start_api):
    api = start_api(store=relay.url)()
    api.post("/webhooks/events", json={"type": "a.b"})

    response, round_trip_count = count_round_trips(
        relay, api.post, "/webhooks/events", json={"type": "a.b", "data": {"n": 0}, "key": "k"}
    )

    assert (len(response.json()["deliveries"]), round_trip_count) == (1, 3)


def test_emit_takes_two_round_trips_through_pgbouncer(db, require_dependency):
    require_dependency(find_binary(), "PgBouncer")
    with PgBouncer(db) as pooler, Relay(pooler.url) as relay, Hookctl(relay.url) as remote_client:
        remote_client.emit("a.b")
        assert [count_round_trips(relay, remote_client.emit, "a.b", key=key)[1] for key in "1231"] == [2] * 4


def test_results_are_queried_again_after_lost_commit_response(hooks, relay):
    hooks.endpoints.disable(hooks.endpoints.list()[0].id)
    first = hooks.emit("a.b", {"n": 2}, key="k")
    with Hookctl(relay.url) as remote_client:
        relay.lose_commit(b"hookctl.events", committed=True)
        repeat, new = remote_client.emit_many([{"type": "a.b", "data": {"n": 2}, "key": key} for key in "kl"])

    assert relay.commit_dropped.is_set() and (repeat.deliveries, new.held) == (sorted(first.deliveries), 1)


def test_every_emit_write_ends_with_sync_message(relay):
    """Require a Sync: the server times out a suspended client's transaction only when idle, which is after a Sync."""
    received = []
    with Hookctl(relay.url) as remote_client:
        remote_client.emit("a.b")
        relay.delay = 0
        relay.rewrite = lambda data: received.append(data) or data
        for key in "abcde":
            remote_client.emit("a.b", {"n": 2}, key=key)

        assert [data[-5:] for data in received] == [b"S\0\0\0\4"] * 10


def test_import_of_large_events_flushes_each_chunk(relay):
    events = io.BytesIO(b'{"type": "a.b", "data": "%s"}\n' % (b"x" * 2**21) * 3)
    statements = []
    insert_counts = []
    relay.rewrite = lambda data: statements.append(data.count(b"INTO hookctl.events")) or data
    with Hookctl(relay.url) as remote_client:
        remote_client.emit_file(
            events, progress=lambda stage, *_: stage == "Emitting" and insert_counts.append(sum(statements))
        )

    assert insert_counts == [1, 2]


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, TimeoutError])
def test_interrupt_while_awaiting_pipeline_results_propagates_unchanged(db, hooks, interruption):
    def raise_interruption(*_):
        raise interruption

    def send_signal_when_blocked():
        lock_wait_query = (
            "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'relation'"
        )
        wait_until(lambda: fetch_rows(db, lock_wait_query))
        os.kill(os.getpid(), signal.SIGUSR1)

    hooks.emit("a.b")
    previous_handler = signal.signal(signal.SIGUSR1, raise_interruption)
    try:
        with hold_write_lock(db), pytest.raises(interruption):
            threading.Thread(target=send_signal_when_blocked).start()
            hooks.emit("a.b")
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)

    assert hooks.emit("a.b").sequence == 2
