"""After an erasure, `MARKER` is in no SQLite file and in no PostgreSQL row."""

import random
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import pytest

from hookctl import Forbidden, HookctlError, KeyConflict, NotFound
from hookctl.core.roles import APPLICATION, CUSTOMER, Actor
from hookctl.store.db import schema
from support import released
from support.faults import fetch_rows, is_postgres
from support.network import wait_for_value
from support.outbox import Outbox
from support.receiver import Response
from support.store_config import set_store_config

MARKER = "zq7marker"
ERASE_COMMANDS = {
    "account": ("accounts", "erase", "acme", "--yes"),
    "resource": ("events", "erase", "--account", "acme", "--resource", f"user_{MARKER}", "--yes"),
}
ERASED_SCOPE = {"account": "acme", "resource": f"user_{MARKER}"}
# Runs in another process, because closing the file in this process would release its SQLite locks.
GREP_SCRIPT = f"import glob, sys; print(*(f for f in glob.glob(sys.argv[1]) if b'{MARKER}' in open(f, 'rb').read()))"
# Writes bodies of varied sizes for two accounts, so that pages are split, merged, freed and reused.
CHURN_SCRIPT = f"""
import random, hookctl
hooks, sizes = hookctl.Hookctl(), random.Random(1)
def emit(name, text, number):
    data = dict(text=text * sizes.choice([1, 30, 200, 460, 1500]))
    return dict(type="a.b", data=data, account=name, resource="user_" + text, key=text + str(number))
hooks.emit_many([emit("acme", "{MARKER}", n) for n in range(300)])
hooks.prune(0)
for n in range(6):
    hooks.emit_many([emit(*sizes.choice([("acme", "{MARKER}"), ("other", "unrelated")]), (n, m)) for m in range(60)])
"""


def find_marker_locations(db):
    if not is_postgres(db):
        return subprocess.check_output([sys.executable, "-c", GREP_SCRIPT, f"{db}*"]).split()
    return [table for table in schema.list_tables() if MARKER in repr(fetch_rows(db, f"SELECT * FROM {table}"))]


def emit_marked_event(hooks, number=0):
    return hooks.emit("a.b", {"name": MARKER}, key=f"{MARKER}-{number}", **ERASED_SCOPE)


def respond_with_redirect(request):
    """Return a redirect whose body and error message both contain `MARKER`."""
    return Response(302, {"location": f"https://{MARKER}.example.com/"}, request.body)


def test_runbook_erases_a_resource_and_an_account(run_runbook_block, db, hooks, receiver):
    for account in ("acme", "other"):
        hooks.endpoints.create(receiver.url, account=account)
    token = hooks.tokens.create(account="acme")
    hooks.emit("a.b", {"name": MARKER}, account="acme", resource="user_7")
    retained_events = [
        hooks.emit("a.b", account=account, resource="user_7" * (account == "other") or None)
        for account in ("acme", "other")
    ]

    dry_run_result, _ = run_runbook_block("Delete our data", 1)
    assert "Would erase 1 event and 1 delivery (1 waiting)" in dry_run_result.stdout
    assert not find_marker_locations(db) and {event.id for event in hooks.events.list()} == {
        event.id for event in retained_events
    }

    dry_run_result, erased = run_runbook_block("Delete our data")
    assert dry_run_result.stdout.replace("Would erase", "Erased") == erased.stdout
    assert [account.name for account in hooks.accounts.list()] == ["other"]
    assert hooks.tokens.look_up([token.token]) == [None]
    assert hooks.deliver().delivered == 1 and receiver.ids == retained_events[1].deliveries
    assert hooks.emit("a.b", account="acme").sequence == 3


@pytest.mark.parametrize("scope", ERASE_COMMANDS)
def test_erasure_covers_responses_errors_alerts_and_outbox_rows(db, hooks, cli, receiver, tmp_path, scope):
    endpoint = hooks.endpoints.create(receiver.url, account="acme")
    receiver.set_responses(respond_with_redirect)
    emit_marked_event(hooks)
    hooks.deliver()
    hooks.endpoints.disable(endpoint.id)
    outbox = Outbox(tmp_path / "app.db")
    outbox.run(
        f"""INSERT INTO webhook_outbox (event_type, account, aggregate_id, event_key, payload) VALUES
            ('a.b', 'acme', 'user_{MARKER}', '{MARKER}-1', '{{}}'),
            ('a.b', 'acme', 'user_{MARKER}', '{MARKER}-0', '{{}}')"""
    )
    cli("deliver", "--outbox", outbox.source)
    alerts = [hooks.events.show(event.id) for event in hooks.events.list(account="hookctl")]
    assert {event.type for event in alerts if MARKER.encode() in bytes(event.data)} == {
        "deliveries.dead",
        "outbox.row_failed",
    }
    assert outbox.count_statuses() == {"queued": 1, "failed": 1}

    erased = cli.run_json(*ERASE_COMMANDS[scope])

    assert (erased["events"], erased["deliveries"], erased["cancelled"]) == (2, 2, 1)
    assert not find_marker_locations(db)
    assert bool(hooks.events.list(type="deliveries.dead")) == bool(hooks.endpoints.list()) == (scope == "resource")
    cli("deliver", "--outbox", outbox.source)
    assert outbox.count_statuses() == {"failed": 2} and not fetch_rows(db, "SELECT 1 FROM outbox_links")


@pytest.mark.parametrize("scope", ERASE_COMMANDS)
def test_erasure_covers_a_response_that_quotes_an_alert(db, hooks, cli, receiver, scope):
    hooks.endpoints.create(receiver.url, account="acme")
    hooks.endpoints.create(receiver.url, account="hookctl")
    receiver.set_responses(respond_with_redirect, lambda request: Response(200, {}, request.body))
    emit_marked_event(hooks)
    hooks.deliver()
    hooks.deliver()
    assert MARKER.encode() in receiver.requests[1].body

    cli(*ERASE_COMMANDS[scope])

    assert not find_marker_locations(db)


@pytest.mark.parametrize("scope", ERASE_COMMANDS)
def test_running_worker_neither_stores_nor_sends_erased_data(db, hooks, cli, spawn, receiver, scope):
    hooks.endpoints.create(receiver.url, account="acme", concurrency=1)
    hooks.endpoints.create(receiver.url, account="other")
    erased = threading.Event()
    receiver.set_responses(lambda request: erased.wait(60) and respond_with_redirect(request), 200)
    for number in range(20):
        emit_marked_event(hooks, number)
    worker = spawn("deliver", "--watch")
    receiver.wait_for(1)

    cli(*ERASE_COMMANDS[scope])
    assert not find_marker_locations(db)
    erased.set()
    later_event = hooks.emit("a.b", account="other" if scope == "account" else "acme")
    wait_for_value(lambda: hooks.deliveries.show(later_event.deliveries[0]).status, "delivered")
    worker.stop()

    assert not find_marker_locations(db) and len(receiver.requests) == 2


@pytest.mark.parametrize("scope", ERASE_COMMANDS)
@pytest.mark.parametrize("release", ["this", "format 1"])
def test_erasure_covers_pruned_data_and_preserves_idempotency_keys(
    db, hooks, cli, spawn, tmp_path, require_dependency, scope, release
):
    env = (
        require_dependency(released.unpack_release(tmp_path), "git, and this repository's history")
        if release == "format 1"
        else None
    )
    spawn("-c", CHURN_SCRIPT, program=[sys.executable], env=env).wait_for_exit()
    other_events = [hooks.events.show(event.id) for event in hooks.events.stream(account="other")]
    assert find_marker_locations(db)

    cli(*ERASE_COMMANDS[scope])

    assert not find_marker_locations(db)
    assert other_events == [hooks.events.show(event.id) for event in hooks.events.stream()]
    assert is_postgres(db) or fetch_rows(db, "PRAGMA integrity_check") == [("ok",)]
    emit_options = {"account": "other", "resource": other_events[0].resource, "key": other_events[0].key}
    assert hooks.emit("a.b", bytes(other_events[0].data), **emit_options).duplicate
    with pytest.raises(KeyConflict):
        hooks.emit("a.b", **emit_options)
    fingerprint_counts = fetch_rows(
        db, "SELECT count(*) FROM event_keys WHERE account = 'acme' AND length(fingerprint) > 4"
    )
    assert fingerprint_counts == [(0 if scope == "account" else 300,)]


def test_interrupted_erasure_is_completed_by_the_next_run(db, hooks, receiver, monkeypatch):
    set_store_config(monkeypatch, hooks, erasure_page_rows=2)
    hooks.endpoints.create(receiver.url, account="acme")
    for number in range(5):
        emit_marked_event(hooks, number)

    def raise_interrupt(stage, done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        hooks.accounts.erase("acme", progress=raise_interrupt)

    assert hooks.deliver().attempts == 0
    assert [hooks.accounts.erase("acme").events for _ in range(2)] == [3, 0]
    assert not find_marker_locations(db) and not fetch_rows(db, "SELECT 1 FROM endpoints")


@pytest.mark.sqlite_only
def test_reader_blocks_erasure_only_during_its_transaction(db, hooks, cli, monkeypatch):
    set_store_config(monkeypatch, hooks, erasure_timeout_seconds=0.2)
    emit_marked_event(hooks)
    with closing(sqlite3.connect(db, isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM events").fetchall()
        stderr = cli(*ERASE_COMMANDS["account"], code=1).stderr
        assert "another connection is still reading" in stderr and "Litestream" in stderr

        reader.execute("COMMIT")
        cli(*ERASE_COMMANDS["account"])
        assert not find_marker_locations(db)


@pytest.mark.sqlite_only
@pytest.mark.parametrize("layout", ["page_size = 512", "page_size = 65536", "auto_vacuum = FULL", "page_size = 4096"])
def test_erasure_scrubs_every_page_layout_without_corruption_during_concurrent_writes(db, hooks, layout):
    hooks.initialize_store()
    hooks.close()
    with closing(sqlite3.connect(db, isolation_level=None)) as connection:
        connection.executescript(
            f"""PRAGMA journal_mode = DELETE; PRAGMA {layout}; VACUUM; PRAGMA secure_delete = OFF;
                CREATE TABLE wide (k TEXT PRIMARY KEY) WITHOUT ROWID; CREATE TABLE long (k TEXT); BEGIN"""
        )
        rng = random.Random(2)
        for table in ("wide", "long"):
            for text in (MARKER, "unrelated"):
                connection.execute(f"DELETE FROM {table}")
                rows = [(f"{rng.random()}{text * int(2 ** rng.uniform(0, 13))}",) for _ in range(60)]
                connection.executemany(f"INSERT INTO {table} VALUES (?)", rows)
        connection.execute("COMMIT")
    emit_marked_event(hooks)
    expected_rows = fetch_rows(db, "SELECT * FROM wide UNION ALL SELECT * FROM long")
    stop_event = threading.Event()
    emitted = []

    def emit_until_stopped():
        while not stop_event.wait(0.005):
            emitted.append(hooks.emit("a.b", {"text": "x" * rng.randrange(9000)}, account="other"))

    (writer := threading.Thread(target=emit_until_stopped)).start()
    try:
        hooks.accounts.erase("acme")
    finally:
        stop_event.set()
        writer.join()

    assert not find_marker_locations(db) and fetch_rows(db, "PRAGMA integrity_check") == [("ok",)]
    assert fetch_rows(db, "SELECT * FROM wide UNION ALL SELECT * FROM long") == expected_rows
    assert hooks.accounts.show("other").events == len(emitted)


def test_invalid_erasure_requests_are_rejected(hooks, cli):
    emit_marked_event(hooks)
    hooks.endpoints.create("https://example.com", account="hookctl")

    assert "--yes" in cli("accounts", "erase", "acme", code=2).stderr
    assert "no account 'acne'" in cli("accounts", "erase", "acne", "--yes", code=1).stderr
    assert "resource is empty" in cli("events", "erase", "--account", "acme", "--resource", "", "-y", code=1).stderr
    with pytest.raises(Forbidden):
        hooks.within(Actor(APPLICATION)).accounts.erase("hookctl")
    with pytest.raises(HookctlError, match="part of a transaction"), hooks.atomic():
        hooks.accounts.erase("acme")
    assert hooks.accounts.show("acme").events == 1


def test_account_list_is_paginated_and_scoped_to_the_customer(hooks, cli):
    hooks.tokens.create(account="b" * 255)
    hooks.emit("a.b", account="c")
    hooks.endpoints.disable(hooks.endpoints.create("https://example.com", account="a").id)
    hooks.emit("a.b", account="a")
    customer = hooks.within(Actor(CUSTOMER, "c"))

    assert [account["name"] for account in cli.run_json("accounts", "list")] == ["a", "b" * 255, "c"]
    assert "there are more" in cli("accounts", "list", "--limit", "2").stderr
    assert [account.name for account in hooks.accounts.list(limit=1, cursor="a")] == ["b" * 255]
    assert hooks.accounts.list(cursor="b" * 255) == customer.accounts.list()
    account = cli.run_json("accounts", "show", "a")
    assert [account[name] for name in ("endpoints", "disabled", "events", "waiting", "sequence")] == [1] * 5
    assert "1 (1 waiting)" in cli("accounts", "show", "a").stdout
    with pytest.raises(Forbidden):
        customer.accounts.show("a")


def test_prune_removes_a_deleted_endpoint_with_its_last_delivery(timed_hooks, clock):
    hooks = timed_hooks
    used = hooks.endpoints.create("https://example.com")
    hooks.emit("a.b")
    unused, live = (hooks.endpoints.create("https://example.com") for _ in range(2))
    for endpoint in (used, unused):
        hooks.endpoints.delete(endpoint.id)

    for _ in range(2):
        assert [hooks.prune("1h", dry_run=dry_run).endpoints for dry_run in (True, False, False)] == [1, 1, 0]
        clock.advance_time(7200)

    assert hooks.endpoints.list() == [hooks.endpoints.show(live.id)]
    with pytest.raises(NotFound):
        hooks.deliveries.list(endpoint=used.id)
