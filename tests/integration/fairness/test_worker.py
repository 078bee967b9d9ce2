"""A real worker delivers the events of the account `quiet` while the account `noisy` exhausts its quotas."""

import socket
import sys

import pytest

from hookctl.core.status import Limit
from hookctl.store.queue import leases, prefetch
from support.faults import fetch_rows
from support.network import wait_for_value, wait_until
from support.work import emit_events, run_worker_thread

MIB = 1024 * 1024


@pytest.fixture
def unresponsive_url():
    """Yield the URL of a server that accepts connections and never reads from them."""
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as server:
        yield f"http://127.0.0.1:{server.getsockname()[1]}/"


def create_noisy_account(hooks, url, endpoint_count, event_count=1, size=10, **settings):
    with hooks.atomic():
        for _ in range(endpoint_count):
            hooks.endpoints.create(url, account="noisy", **settings)
    for _ in range(event_count):
        hooks.emit("a.b", "x" * size, account="noisy")


def assert_quiet_account_is_served(hooks, receiver):
    hooks.endpoints.create(f"{receiver.origin}/quiet", account="quiet")
    for size in (100, 9000, 100, 9000, 3 * MIB):
        [delivery_id] = hooks.emit("a.b", "x" * size, account="quiet").deliveries
        wait_until(lambda: delivery_id in receiver.ids)  # noqa: B023


def count_leased_endpoints(db):
    return fetch_rows(db, "SELECT count(owner) FROM endpoints")[0][0]


def test_rate_limited_large_events_do_not_block_other_account(hooks, receiver, spawn):
    create_noisy_account(hooks, receiver.url, 20, event_count=10, size=MIB, rate_limit=1 / 3600)
    spawn("deliver", "--watch")
    receiver.wait_for(20)

    assert_quiet_account_is_served(hooks, receiver)


@pytest.mark.sqlite_only
def test_unresponsive_endpoints_with_large_events_do_not_block_other_account(
    db, hooks, receiver, unresponsive_url, spawn
):
    create_noisy_account(hooks, unresponsive_url, 60, size=4_000_000, timeout="1h")
    worker = spawn("deliver", "--watch")
    wait_for_value(lambda: count_leased_endpoints(db), 60)

    assert_quiet_account_is_served(hooks, receiver)

    assert worker.wait_for_output("noisy is held back by its share of a worker's memory")


def test_exhausted_queue_quota_is_reported_and_does_not_block_other_account(
    db, cli, hooks, receiver, unresponsive_url, spawn
):
    create_noisy_account(hooks, unresponsive_url, 300, timeout="1h")
    program = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh", sys.executable, "-m", "hookctl"]
    worker = spawn("deliver", "--watch", "--json", program=program)
    wait_until(lambda: count_leased_endpoints(db) > 100)

    assert_quiet_account_is_served(hooks, receiver)

    worker.wait_for_output("worker.limited")
    wait_for_value(lambda: hooks.status().workers[0].limits, [Limit("noisy", "lanes")])
    assert [(line["account"], line["resource"]) for line in worker.lines if "resource" in line] == [("noisy", "lanes")]
    assert "noisy is held back" in cli("status").stdout
    assert "share of a worker's lanes" in cli("status", "--check", "--max-lag", "1s", code=1).stderr


def test_unresponsive_challenges_do_not_block_other_account(db, hooks, receiver, unresponsive_url, spawn):
    create_noisy_account(hooks, unresponsive_url, 16, challenge=True, timeout="1h", retry_schedule=[0] * 100)
    worker = spawn("deliver", "--watch")
    wait_for_value(lambda: fetch_rows(db, "SELECT count(*) FROM endpoints WHERE challenge_count > 0"), [(16,)])

    assert_quiet_account_is_served(hooks, receiver)

    assert fetch_rows(db, "SELECT max(challenge_count) FROM endpoints") == [(1,)] and worker.poll() is None


@pytest.mark.sqlite_only
def test_probe_query_does_not_scan_finished_deliveries(hooks, receiver):
    def count_probe_steps():
        steps = []
        with hooks._db.read() as connection:
            connection.raw.set_progress_handler(lambda: steps.append(1), 100)
            request = prefetch.PrefetchRequest(endpoint_id, [], 4, "newest first")
            deliveries_by_endpoint = prefetch.fetch_due_deliveries(
                hooks._db, [request], hooks._db.get_time(), lambda request, rows: rows
            )
            connection.raw.set_progress_handler(None, 0)
        assert len(deliveries_by_endpoint[endpoint_id]) == 1
        return len(steps)

    endpoint_id = hooks.endpoints.create(receiver.url).id
    [pending_id] = emit_events(hooks, 1)
    before = count_probe_steps()
    emit_events(hooks, 3000)
    with hooks._db.write() as connection:
        connection.execute(
            t"UPDATE deliveries SET status = 'delivered', next_attempt_at = NULL WHERE id != {pending_id}"
        )

    assert count_probe_steps() <= before + 1


@pytest.mark.postgres_only
def test_prefetch_does_not_scan_finished_deliveries_with_stale_statistics(hooks, receiver):
    endpoint_id = hooks.endpoints.create(receiver.url).id
    pending_ids = emit_events(hooks, 3)
    with hooks._db.write() as connection:
        connection.execute("ALTER TABLE hookctl.deliveries SET (autovacuum_enabled = off)")
        connection.execute("ANALYZE")
        connection.execute(
            t"""INSERT INTO deliveries (endpoint_id, id, event_id, status, created_at, queued_at)
                SELECT {endpoint_id}, 'msg_' || n, 'evt_' || n, 'delivered', 0, 0 FROM generate_series(1, 5000) n"""
        )
    rows_read_query = "SELECT idx_tup_fetch + seq_tup_read FROM pg_stat_xact_user_tables WHERE relname = 'deliveries'"

    with hooks._db.read(transaction=True) as connection:
        before = connection.fetch_value(rows_read_query)
        request = prefetch.PrefetchRequest(endpoint_id, [], 64)
        deliveries_by_endpoint = prefetch.fetch_due_deliveries(
            hooks._db, [request], hooks._db.get_time(), lambda request, rows: rows
        )
        assert 0 < connection.fetch_value(rows_read_query) - before < 50
    assert [prefetched.delivery for prefetched in deliveries_by_endpoint[endpoint_id]] == pending_ids


@pytest.mark.sqlite_only
def test_endpoints_on_one_host_reuse_one_connection(hooks, receiver):
    for index in range(20):
        hooks.endpoints.create(receiver.url, account=f"a{index}")

    with run_worker_thread(hooks):
        for index in range(40):
            [delivery_id] = emit_events(hooks, 1, account=f"a{index % 20}")
            wait_for_value(lambda: hooks.deliveries.show(delivery_id).status, "delivered")  # noqa: B023

    assert len({request.connection for request in receiver.requests}) == 1


@pytest.mark.sqlite_only
def test_worker_eviction_runs_no_statement_for_idle_endpoints(hooks, receiver):
    create_noisy_account(hooks, receiver.url, 50, event_count=0)
    hooks.endpoints.create(receiver.url)
    [pending_id] = emit_events(hooks, 1)
    leases.send_heartbeat(hooks._db, 1, "watch", [], is_accepting=True)
    statements = []
    with hooks._db.write() as connection:
        connection.execute("UPDATE endpoints SET owner = 1")
        connection.raw.set_trace_callback(statements.append)
        assert leases.evict_worker(hooks._db, 1, last_heartbeat_count=0)
        connection.raw.set_trace_callback(None)

    assert sum("worker_lost_at" in statement for statement in set(statements)) == 1
    assert hooks.deliveries.show(pending_id).worker_lost_at
