"""Failures that are specific to a PostgreSQL server."""

import importlib.util
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from hookctl import Hookctl, HookctlError
from support.faults import Relay, fetch_rows
from support.network import find_free_port
from support.postgres import PostgresServer, find_binaries
from support.work import (
    delay_response,
    emit_events,
    find_duplicate_ids,
    get_delivered_ids,
    populate_store,
    run_worker_thread,
    wait_for_workers,
    wait_until_drained,
)

pytestmark = pytest.mark.postgres_only


@pytest.fixture
def proxy(db):
    with Relay(db) as proxy:
        yield proxy


@pytest.fixture
def proxied_hooks(proxy):
    with Hookctl(proxy.url) as client:
        yield client


def test_three_workers_complete_all_deliveries_after_a_worker_kill_and_a_server_crash(
    require_dependency, receiver, spawn
):
    require_dependency(find_binaries() and importlib.util.find_spec("psycopg"), "PostgreSQL's binaries and psycopg")
    receiver.set_responses(delay_response(0.05))
    with PostgresServer() as server, Hookctl(server.url) as hooks:
        populate_store(hooks, receiver, 6, 0, concurrency=2, allow_network="private")
        workers = [spawn("deliver", "--watch", "--db", server.url) for _ in range(3)]
        wait_for_workers(server.url, 3)
        deliveries = emit_events(hooks, 100)
        receiver.wait_for(60)
        workers[0].kill()
        workers[0].wait()
        recorded_ids = get_delivered_ids(server.url)
        leased_endpoints_query = (
            f"SELECT e.name FROM endpoints e JOIN workers w ON w.id = e.owner WHERE w.pid = {workers[0].pid}"
        )
        leased_paths = {f"/{name[1:]}" for (name,) in fetch_rows(server.url, leased_endpoints_query)}

        server.stop_immediately()
        workers[1].wait_for_output("Waiting for the store")
        server.start()
        wait_until_drained(hooks)

        assert set(receiver.ids) == get_delivered_ids(server.url) == set(deliveries)
        duplicate_ids = find_duplicate_ids(receiver)
        assert {request.path for request in receiver.requests if request.id in duplicate_ids} <= leased_paths
        assert not duplicate_ids & recorded_ids
        assert "The store is back" in workers[1].stop().err
        workers[2].stop()


def test_repeated_disconnects_cause_no_duplicates(db, hooks, receiver, proxy, proxied_hooks):
    rng = random.Random(4)
    receiver.set_responses(delay_response(0.02))
    deliveries = populate_store(hooks, receiver, 3, 100, concurrency=2)

    with run_worker_thread(proxied_hooks):
        for _ in range(6):
            receiver.wait_for(min(len(receiver.requests) + rng.randrange(1, 30), len(deliveries)))
            proxy.drop_connections()
        wait_until_drained(hooks)

    assert sorted(receiver.ids) == sorted(deliveries)
    assert fetch_rows(db, "SELECT DISTINCT attempt_count FROM deliveries") == [(1,)]


@pytest.mark.parametrize("committed", [True, False])
def test_attempt_is_recorded_once_when_the_commit_response_is_lost(hooks, receiver, proxy, proxied_hooks, committed):
    receiver.set_responses(500)
    [delivery] = populate_store(hooks, receiver, 1, 1)
    proxy.lose_commit(b"hookctl.attempts", committed=committed)

    summary = proxied_hooks.deliver()

    stored_delivery = hooks.deliveries.show(delivery)
    assert proxy.commit_dropped.is_set() and (summary.attempts, summary.pending) == (1, 1)
    assert (len(receiver.requests), stored_delivery.attempt_count, len(stored_delivery.attempts)) == (1, 1, 1)


def test_emit_determines_the_outcome_when_the_commit_response_is_lost(hooks, receiver, proxy, proxied_hooks):
    populate_store(hooks, receiver, 1, 0)

    proxy.lose_commit(b"hookctl.events", committed=False)
    with pytest.raises(HookctlError, match="nothing was recorded"):
        proxied_hooks.emit("lost.on.the.way")
    proxy.lose_commit(b"hookctl.events", committed=True)
    event = proxied_hooks.emit("answer.lost")

    assert proxy.commit_dropped.is_set() and (event.sequence, event.duplicate) == (1, False)
    assert [stored.id for stored in hooks.events.list()] == [event.id]


def test_client_reconnects_after_its_idle_connection_is_closed(proxy, proxied_hooks):
    proxied_hooks.emit("a.b")
    proxy.drop_connections()

    assert proxied_hooks.emit("a.b").sequence == 2


@pytest.mark.parametrize("replacement", [b"REFUSE hookctl", b"SELECT 1234567"], ids=["refused", "ignored"])
def test_worker_polls_when_listen_is_unavailable(hooks, receiver, proxy, proxied_hooks, replacement):
    listen_requested = threading.Event()
    proxy.rewrite = lambda data: (
        (b"LISTEN" in data and listen_requested.set()) or data.replace(b"LISTEN hookctl", replacement)
    )
    populate_store(hooks, receiver, 1, 1)

    with run_worker_thread(proxied_hooks):
        wait_until_drained(hooks)
        time.sleep(0.3)
        emit_events(hooks, 1)
        receiver.wait_for(2)

    assert listen_requested.is_set()


def test_concurrent_producers_commit_in_sequence_order_without_deadlock(db, hooks, receiver):
    accounts = [f"account{number}" for number in range(6)]
    for account in accounts:
        hooks.endpoints.create(receiver.url, account=account)

    def produce_events(seed):
        rng = random.Random(seed)
        batches = [[{"type": "a.b", "account": rng.choice(accounts)} for _ in range(5)] for _ in range(8)]
        return [event for batch in batches for event in hooks.emit_many(batch)]

    with run_worker_thread(hooks), ThreadPoolExecutor(16) as executor:
        producers = [executor.submit(produce_events, seed) for seed in range(16)]
        while not all(producer.done() for producer in producers):  # an out-of-order commit would show as a gap
            assert not fetch_rows(db, "SELECT account FROM events GROUP BY account HAVING count(*) != max(sequence)")
        events = [event for producer in producers for event in producer.result()]
        wait_until_drained(hooks)

    for account in accounts:
        sequences = sorted(event.sequence for event in events if event.account == account)
        assert sequences == list(range(1, len(sequences) + 1))
    assert len(receiver.requests) == len(events) == 640


def test_store_coexists_with_application_tables_of_the_same_names(db, hooks, receiver):
    fetch_rows(db, "SELECT 1; CREATE TABLE public.events AS SELECT 'ours' AS id; CREATE TABLE public.meta ()")

    populate_store(hooks, receiver, 1, 1)

    assert hooks.deliver().delivered == 1
    assert fetch_rows(db, "SELECT * FROM public.events") == [("ours",)]
    assert fetch_rows(db, "SELECT count(*) FROM pg_tables WHERE schemaname = 'public'") == [(2,)]


def test_password_is_masked_in_the_output_of_successful_commands(db, cli):
    parts = urlsplit(db)
    password = parts.password or "hunter2"
    url = parts._replace(netloc=f"{parts.username}:{password}@{parts.netloc.rpartition('@')[2]}").geturl()

    commands = (["events", "list"], ["emit", "a.b"], ["deliver", "--json"], ["deliver", "--watch", "--timeout", "1ms"])
    outputs = [cli(*command, "--db", url).output for command in commands]

    assert all(":***@" in text and f":{password}@" not in text for text in outputs)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hunter2@127.0.0.1:{port}/db",
        "postgres://me@127.0.0.1:{port}/db?password=hunter2",
        "postgresql://me:hunter2@127.0.0.1:{port}/db?nonsense=1",
        "postgresql://me:hunter2%zz@127.0.0.1:{port}/db",
        "postgresql://me:a@hunter2@127.0.0.1:{port}/db",
        "postgresql://me:a/hunter2@127.0.0.1:{port}/db",
        "postgresql://me:a hunter2@127.0.0.1:{port}/db",
        "postgresql+psycopg://me:hunter2@127.0.0.1:{port}/db",
    ],
)
def test_password_is_masked_in_connection_errors(cli, url):
    result = cli("emit", "a.b", "--db", url.format(port=find_free_port()), code=1)

    assert result.stderr.startswith("error: ") and "hunter2" not in result.output


def test_missing_psycopg_error_names_the_postgres_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)

    result = cli("emit", "a.b", "--db", f"postgresql://127.0.0.1:{find_free_port()}/db", code=1)

    assert "postgres extra" in result.stderr


def test_worker_that_stalls_during_a_write_loses_its_locks_when_its_lease_expires(
    hooks, receiver, proxy, proxied_hooks
):
    blocked_event = threading.Event()
    resume_event = threading.Event()

    def block_after_copy_begins(data):
        if blocked_event.is_set():
            resume_event.wait(90)
        if b"COPY hookctl.attempts" in data:  # the server's idle transaction timeout does not apply during COPY
            blocked_event.set()
        return data

    proxy.rewrite = block_after_copy_begins
    deliveries = populate_store(hooks, receiver, 1, 100)

    with run_worker_thread(proxied_hooks), ExitStack() as stack:
        assert blocked_event.wait(45)
        stack.enter_context(run_worker_thread(hooks))
        stack.callback(resume_event.set)
        wait_until_drained(hooks)

    assert set(receiver.ids) == set(deliveries) and hooks.deliveries.count(status="delivered") == 100
