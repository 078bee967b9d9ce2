"""Insert long delivery histories directly into a store, because sending them would take minutes."""

import os
import random
import time
from collections import Counter
from contextlib import closing, contextmanager

from hookctl.core import ids
from hookctl.store import history_index
from hookctl.store.db.database import Database
from hookctl.store.db.sqlite import SQLiteConnection
from hookctl.store.queue import counts

_BATCH_SIZE = 20_000
_HISTORY_SECONDS = 6 * 3600
_BODY_TEMPLATE = (
    b'{"id":"%b","type":"invoice.paid","timestamp":"2026-01-01T00:00:00Z","account":"%b","sequence":%d,"data":%b}'
)


def populate_history(bench, endpoint_count, delivery_count):
    """Populate the store, and return the id of the oldest event, which has a unique account, type and resource.

    About 10% of the deliveries are dead letters, the newest 1% are pending, and the rest are delivered.
    """
    bench.add_endpoints(1, account="rare", name="rare")
    bench.add_endpoints(endpoint_count - 1)
    accounts = [f"now-{index}" for index in range(endpoint_count - 1)]
    rare_event_id = add_history(
        bench, random.Random(0).choices(accounts, k=delivery_count - delivery_count // 100 - 1), rare_account="rare"
    )
    bench.add_events(delivery_count // 100, endpoint_count - 1)
    vacuum_and_sync(bench)
    return rare_event_id


def add_history(bench, accounts, rare_account=None):
    """Insert an event for each item of `accounts`, with its deliveries. Every tenth endpoint fails all of them.

    Return the first event's id. With `rare_account`, the first event is in that account, and has a unique type,
    resource and status code.
    """
    accounts = [rare_account, *accounts] if rare_account else accounts
    data = b'{"invoice":1,"memo":"%b"}' % os.urandom(490).hex().encode()
    with _open_bulk_transaction(bench) as connection:
        routes = {}
        sequences = Counter()
        start_time = time.time() - _HISTORY_SECONDS - 60
        for endpoint_index, (endpoint, account) in enumerate(
            connection.fetch_all("SELECT id, account FROM endpoints ORDER BY id")
        ):
            status_code = 418 if account == rare_account else 404 if endpoint_index % 10 == 1 else 200
            routes.setdefault(account, []).append((endpoint, status_code))
        for start in range(0, len(accounts), _BATCH_SIZE):
            events = []
            deliveries = []
            for index, account in enumerate(accounts[start : start + _BATCH_SIZE], start):
                sequences[account] += 1
                event = ids.generate_id("evt", timestamp := start_time + _HISTORY_SECONDS * index / len(accounts))
                body = _BODY_TEMPLATE % (event.encode(), account.encode(), sequences[account], data)
                type_and_resource = ("rare.type", "rare") if account == rare_account else ("invoice.paid", None)
                events.append((event, account, sequences[account], *type_and_resource, timestamp, body))
                deliveries += [
                    (endpoint_id, ids.generate_id("msg", timestamp), event, timestamp, status_code)
                    for endpoint_id, status_code in routes[account]
                ]
            connection.insert_rows("events", "id, account, sequence, type, resource, created_at, body", events)
            _insert_attempted_deliveries(connection, deliveries)
            history_index.merge_entries(connection, history_index.EVENTS, len(events))
            history_index.merge_entries(connection, history_index.DELIVERIES, len(deliveries))
        update = "UPDATE accounts SET sequence = batch.sequence FROM batch WHERE accounts.name = batch.name"
        connection.fetch_batch({"name": "TEXT", "sequence": "INTEGER"}, list(sequences.items()), update)
        counts.apply_changes(connection, (), connection.fetch_all(f"SELECT {counts.COUNTED_COLUMNS} FROM deliveries"))
        return connection.fetch_value("SELECT min(id) FROM events")


def _insert_attempted_deliveries(connection, deliveries):
    rows = [
        (
            endpoint,
            delivery,
            event,
            timestamp,
            timestamp,
            1,
            timestamp,
            status_code,
            *(("delivered", None) if status_code == 200 else ("failed", "no")),
        )
        for endpoint, delivery, event, timestamp, status_code in deliveries
    ]
    columns = "endpoint_id, id, event_id, created_at, queued_at, attempt_count, last_attempt_at, last_status_code"
    connection.insert_rows("deliveries", f"{columns}, status, last_error", rows)
    attempts = [(row[1], 1, 1, row[3], 5.0, row[7], row[9]) for row in rows]
    connection.insert_rows("attempts", "delivery_id, number, worker, at, duration_ms, status_code, error", attempts)


@contextmanager
def _open_bulk_transaction(bench):
    """Yield a connection in one bulk-load transaction: no journal on SQLite, no secondary indexes on PostgreSQL."""
    bench.hooks.close()
    if not bench.db.startswith("postgres"):
        with closing(SQLiteConnection(bench.db, bench.db)) as connection:
            connection.raw.executescript("PRAGMA journal_mode = OFF; PRAGMA cache_size = -1500000; BEGIN")
            yield connection
            connection.commit()
        return
    with closing(Database(bench.db)) as db, db.write() as connection:
        connection.execute(
            "SET LOCAL idle_in_transaction_session_timeout = 0; SET LOCAL maintenance_work_mem = '256MB'"
        )
        indexes = connection.fetch_all(
            """SELECT indexname, indexdef FROM pg_indexes
               WHERE tablename IN ('events', 'deliveries') AND indexname != tablename || '_pkey'"""
        )
        connection.execute("DROP INDEX " + ", ".join(f"hookctl.{name}" for name, _ in indexes))
        yield connection
        for _, definition in indexes:
            connection.execute(definition)


def vacuum_and_sync(bench):
    """Vacuum, checkpoint and sync, as autovacuum, the checkpointer and the kernel would have on an older store."""
    if bench.db.startswith("postgres"):
        bench.server.fetch_value("VACUUM ANALYZE")
        bench.server.fetch_value("CHECKPOINT")
    os.sync()
