"""`prune`, `backup` and `restore`."""

import os
import random
import sqlite3
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import pytest
import sqlite_utils

from hookctl import Hookctl, KeyConflict
from hookctl.core.inbox import HttpMessage, VerifiedRequest
from hookctl.store import history_index
from hookctl.store.db import schema
from hookctl.store.db.database import Database
from hookctl.store.db.sqlite_store import APPLICATION_ID
from hookctl.store.inbox import accepting
from support.faults import fetch_rows
from support.network import wait_until
from support.store_config import set_store_config

DAY_SECONDS = 86400


def test_prune_retains_pending_deliveries_dead_letters_keys_and_sequences(timed_hooks, clock, receiver):
    hooks = timed_hooks
    receiver.set_responses(lambda request: request.json["data"])
    hooks.endpoints.create(receiver.url, events="a.*", retry_schedule="99d")
    delivered_event, dead_event, pending_event = (
        hooks.emit("a.b", status_code, key=f"k{status_code}") for status_code in (200, 404, 500)
    )
    hooks.emit("unmatched")
    hooks.deliver()
    clock.advance_time(10 * DAY_SECONDS)
    recent_event = hooks.emit("a.b", 200)
    hooks.deliver()

    preview = hooks.prune("7d", dry_run=True)
    pruned = hooks.prune("7d")

    assert (
        (preview.events, preview.deliveries) == (pruned.events, pruned.deliveries) == (3, 1)
    )  # One event is an alert.
    assert {event.id for event in hooks.events.list(account="default")} == {
        dead_event.id,
        pending_event.id,
        recent_event.id,
    }
    duplicate = hooks.emit("a.b", 200, key="k200")
    assert (duplicate.id, duplicate.duplicate, hooks.emit("a.b", 200).sequence) == (delivered_event.id, True, 6)
    with pytest.raises(KeyConflict):
        hooks.emit("a.b", 201, key="k200")
    assert hooks.prune("7d", include_dead=True).deliveries == 1
    assert hooks.deliveries.show(pending_event.deliveries[0]).status == "pending"


def test_prune_deletes_old_delivery_but_retains_event_with_recent_replay(timed_hooks, clock, receiver):
    receiver.set_responses(404, 200)
    timed_hooks.endpoints.create(receiver.url)
    event = timed_hooks.emit("a.b")
    timed_hooks.deliver()
    clock.advance_time(10 * DAY_SECONDS)
    [replay] = timed_hooks.deliveries.replay(dead=True)

    timed_hooks.prune("7d")

    assert timed_hooks.events.show(event.id).deliveries == [replay.id]
    assert timed_hooks.deliver().delivered == 1


def test_prune_deletes_all_attempts_across_multiple_batches(db, hooks, receiver, monkeypatch, cli):
    # A window of 16 rows ends in the middle of an event's deliveries.
    set_store_config(monkeypatch, hooks, prune_batch_rows=7, prune_window_rows=16)
    for _ in range(3):
        hooks.endpoints.create(receiver.url)
    hooks.emit_many([{"type": "a.b"}] * 20)
    hooks.deliver()

    preview = hooks.prune("0s", dry_run=True)

    assert (preview.events, preview.deliveries) == (20, 60)
    assert cli.run_json("prune", "--older-than", "0s") == {
        "events": 20,
        "deliveries": 60,
        "inbox": 0,
        "endpoints": 0,
        "dry_run": False,
    }
    with closing(Database(db)) as store, store.read() as connection:
        assert connection.fetch_value("SELECT count(*) FROM attempts") == 0


@pytest.mark.sqlite_only
def test_history_index_is_exact_after_merge_prune_and_erasure(db, hooks):
    def assert_entries_match_rows():
        for index in (history_index.EVENTS, history_index.DELIVERIES):
            select = f"SELECT {index.key_column}, id FROM"
            entries = fetch_rows(db, f"{select} {index.main_table} UNION ALL {select} {index.staging_table}")
            assert sorted(entries) == sorted(fetch_rows(db, f"{select} {index.row_table}"))

    accounts = ["pruned", "erased", "retained"]
    for account in accounts:
        hooks.endpoints.create("https://example.com", account=account, name=account)
    events = [{"type": "a.b", "account": accounts[number % 3]} for number in range(6000)]
    emitted = hooks.emit_many(events[:5000]) + hooks.emit_many(events[5000:])
    retained = emitted[::-3]
    assert fetch_rows(db, "SELECT count(*) BETWEEN 4096 AND 5999 FROM account_event_ids") == [(1,)]
    assert_entries_match_rows()

    hooks.accounts.erase("erased")
    assert_entries_match_rows()
    hooks.endpoints.delete("pruned")
    assert hooks.prune("0s").events == 2000
    assert_entries_match_rows()

    assert [event.id for event in hooks.events.list(account="retained", limit=2000)] == [event.id for event in retained]
    deliveries = hooks.deliveries.list(account="retained", limit=2000)
    assert [[delivery.id] for delivery in deliveries] == [event.deliveries for event in retained]


@pytest.mark.sqlite_only
def test_erasure_deletes_history_entries_left_by_interrupted_prune(db, hooks, monkeypatch):
    endpoint = hooks.endpoints.create("https://example.com", account="acme")
    hooks.emit("a.b", account="acme")
    hooks.deliveries.cancel(endpoint=endpoint.id)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(history_index, "prune_entries", Mock(side_effect=KeyboardInterrupt))
        hooks.prune("0s")
    query = "SELECT id FROM staged_event_ids UNION ALL SELECT id FROM staged_delivery_ids"
    assert len(fetch_rows(db, query)) == 2

    hooks.accounts.erase("acme")

    assert fetch_rows(db, query) == []


@pytest.mark.sqlite_only
def test_prune_cost_does_not_grow_with_recent_history(hooks):
    def count_vm_steps():
        hooks.emit_many([{"type": "a.b"}] * 500)
        ticks = []
        with hooks._db.read() as connection:  # The pool reuses this connection.
            connection.raw.set_progress_handler(lambda: ticks.append(1), 10)
        hooks.prune("1d")
        return len(ticks)

    hooks.endpoints.create("https://example.com")
    baseline_steps = count_vm_steps()

    assert 0 < count_vm_steps() < 1.2 * baseline_steps


@pytest.mark.sqlite_only
def test_emit_does_not_advance_global_random_state(hooks):
    state = random.getstate()
    hooks.emit("a.b")
    assert random.getstate() == state


@pytest.mark.sqlite_only
def test_prune_reports_progress_while_scanning_retained_rows(hooks, receiver, monkeypatch):
    set_store_config(monkeypatch, hooks, prune_window_rows=2)
    hooks.endpoints.create(receiver.url)
    hooks.emit_many([{"type": "a.b"}] * 30)
    progress_calls = []

    assert hooks.prune("0s", progress=lambda *arguments: progress_calls.append(arguments)).events == 0
    assert len(progress_calls) >= 10


def test_prune_retains_pending_inbox_requests(db, hooks):
    with closing(Database(db)) as store:
        for webhook_id, forward in (("done", False), ("waiting", True)):
            accepting.store_requests(
                store, 1, "standard", [VerifiedRequest(webhook_id, "/", HttpMessage({}, b"{}"), None)], forward=forward
            )

    assert hooks.prune("0s").inbox == 1
    assert [item.webhook_id for item in hooks.inbox.list()] == ["waiting"]


@pytest.mark.sqlite_only
def test_keep_bounds_store_size_under_constant_load(db, hooks, receiver):
    hooks.endpoints.create(receiver.url)
    stop = threading.Event()
    page_counts = []
    with ThreadPoolExecutor(1) as executor, closing(sqlite3.connect(db)) as connection:
        worker = executor.submit(hooks.deliver, watch=True, keep="100ms", stop=stop)
        try:
            for _ in range(5):
                hooks.emit_many([{"type": "a.b", "data": "x" * 3000}] * 100)
                wait_until(lambda: not hooks.events.list(limit=1))
                page_counts.append(connection.execute("PRAGMA page_count").fetchone()[0])
        finally:
            stop.set()

    assert worker.result().delivered == 500
    assert page_counts[-1] < page_counts[0] * 1.2


@pytest.mark.sqlite_only
def test_backup_under_load_is_consistent_and_has_mode_600(hooks, receiver, cli, tmp_path):
    hooks.endpoints.create(receiver.url)
    stop = threading.Event()

    def emit_continuously():
        while not stop.is_set():
            hooks.emit_many([{"type": "a.b"}] * 10)

    with ThreadPoolExecutor(1) as executor:
        executor.submit(emit_continuously)
        try:
            wait_until(lambda: hooks.events.list(limit=1))
            cli("backup", file := tmp_path / "backup.db")
        finally:
            stop.set()

    assert os.name != "posix" or stat.S_IMODE(file.stat().st_mode) == 0o600
    with closing(sqlite3.connect(file)) as connection:
        query = "SELECT (SELECT count(*) FROM events), (SELECT count(*) FROM deliveries), sequence FROM accounts"
        [(event_count, delivery_count, sequence)] = connection.execute(query)
    assert event_count == delivery_count == sequence and event_count % 10 == 0 and event_count > 0


@pytest.mark.sqlite_only
def test_backup_requires_force_to_overwrite(db, hooks, cli, tmp_path):
    cli("backup", tmp_path / "of-nothing.db", code=1)
    hooks.emit("a.b")
    (file := tmp_path / "notes.txt").write_text("mine")

    assert "--force" in cli("backup", file, code=1).stderr and file.read_text() == "mine"
    assert "the store itself" in cli("backup", db, "--force", code=1).stderr
    cli("backup", file, "--force")
    assert len(cli.run_json("events", "list", "--db", file)) == 1


@pytest.mark.sqlite_only
def test_restore_advances_sequences_past_all_values_issued_after_backup(hooks, cli, tmp_path):
    hooks.emit("a.b")
    cli("backup", file := tmp_path / "backup.db")
    original_bytes = file.read_bytes()
    last_sequences = {"default": 1, "created-later": 0}
    for _ in range(3):
        for account in last_sequences:
            sequence = hooks.emit("a.b", account=account).sequence
            assert last_sequences[account] < sequence < 2**53
            last_sequences[account] = sequence
        assert "--yes" in cli("restore", file, code=1).stderr
        previous = cli.run_json("restore", file, "--yes")["previous"]
        assert len(hooks.events.list()) == 1

    with Hookctl(previous) as replaced:
        assert len(replaced.events.list()) == 3
    assert file.read_bytes() == original_bytes


@pytest.mark.sqlite_only
def test_restore_rejects_corrupt_or_non_database_backup_and_preserves_store(hooks, cli, tmp_path):
    hooks.emit_many([{"type": "a.b", "data": "x" * 2000}] * 50)
    cli("backup", file := tmp_path / "backup.db")
    for content in (file.read_bytes()[:-20000], b"not a database, but long enough to have a header" * 9, b""):
        file.write_bytes(content)
        assert "nothing was changed" in cli("restore", file, "--yes", code=1).stderr
    assert len(hooks.events.list()) == 50


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    "corrupt_bytes", [lambda content: content[:-20000], lambda content: content[:8192].ljust(len(content), b"x")]
)
def test_restore_onto_corrupt_store_reports_recovery_steps(db, hooks, cli, tmp_path, corrupt_bytes):
    hooks.emit_many([{"type": "a.b", "data": "x" * 2000}] * 50)
    hooks.backup(file := tmp_path / "backup.db")
    hooks.close()
    (store := Path(db)).write_bytes(corrupt_bytes(store.read_bytes()))

    assert "hooks.db is damaged" in cli("backup", tmp_path / "another.db", code=1).stderr
    assert "move it away" in cli("restore", file, "--yes", code=1).stderr
    store.rename(tmp_path / "damaged.db")
    cli("restore", file)
    assert len(hooks.events.list()) == 50


@pytest.mark.sqlite_only
@pytest.mark.skipif(os.name != "posix", reason="needs a named pipe")
def test_backup_does_not_replace_named_pipe(hooks, cli, tmp_path):
    hooks.emit("a.b")
    os.mkfifo(pipe := tmp_path / "pipe")

    cli("backup", pipe, "--force", code=1)
    assert pipe.is_fifo()


@pytest.mark.postgres_only
def test_postgres_backup_and_restore_suggest_pg_tools_and_advance_sequences(hooks, cli, tmp_path):
    hooks.emit("a.b")

    assert "pg_dump" in cli("backup", tmp_path / "file", code=1).stderr
    assert "pg_restore" in cli("restore", tmp_path / "file", code=1).stderr
    cli("restore", "--lift-sequences")
    assert hooks.emit("a.b").sequence > 10**9 and not Path(tmp_path / "file").exists()


def test_format_1_backup_is_restored_without_modification(cli, tmp_path):
    with closing(sqlite3.connect(file := tmp_path / "backup.db")) as connection:
        connection.executescript(
            f"{schema.read_schema_sql(1)}; PRAGMA user_version = 1; PRAGMA application_id = {APPLICATION_ID}"
        )
        migrations = sqlite_utils.Migrations("hookctl")
        migrations(name="0001")(lambda db: None)
        migrations.apply(sqlite_utils.Database(connection))
    original_bytes = file.read_bytes()

    cli("restore", file)

    assert cli.run_json("emit", "a.b")["sequence"] > 10**9 and file.read_bytes() == original_bytes
