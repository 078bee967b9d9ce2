"""Calls inside `atomic`, and the checkpoints of a SQLite store."""

import io
import json
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from hookctl import Hookctl, HookctlError, KeyConflict, StoreError, StoreUnavailable
from hookctl.store.db import sqlite
from support.faults import fetch_rows, hold_write_lock
from support.network import wait_until
from support.work import run_worker_thread


def test_rejected_import_inside_atomic_writes_nothing(hooks, receiver):
    hooks.endpoints.create(receiver.url)
    hooks.emit("a.b", 1, key="k")
    events = [{"type": "a.b"}] * 3000 + [{"type": "a.b", "key": "k", "data": 2}]

    with hooks.atomic():
        hooks.emit("before")
        with pytest.raises(KeyConflict):
            hooks.emit_file(io.BytesIO(json.dumps(events).encode()))
        hooks.emit("after")

    assert [(event.type, event.sequence) for event in hooks.events.list()] == [("after", 3), ("before", 2), ("a.b", 1)]
    assert hooks.deliver().delivered == 3


def test_failed_inner_block_does_not_roll_back_the_outer_block(hooks, receiver):
    with hooks.atomic():
        with pytest.raises(ZeroDivisionError), hooks.atomic():
            hooks.endpoints.create(receiver.url)
            assert hooks.emit("inner").deliveries
            raise ZeroDivisionError
        assert hooks.emit("outer").deliveries == []

    assert [event.type for event in hooks.events.list()] == ["outer"] and hooks.endpoints.list() == []


def test_failed_read_does_not_roll_back_the_block(hooks):
    with hooks.atomic():
        hooks.emit("kept")
        with pytest.raises(HookctlError):
            hooks.events.show("evt_\0")

    assert [event.type for event in hooks.events.list()] == ["kept"]


@pytest.mark.sqlite_only
def test_block_aborted_by_a_full_disk_raises_instead_of_committing(hooks):
    with pytest.raises(StoreUnavailable, match="nothing in it was written"), hooks.atomic():
        hooks.emit("first")
        with hooks._db.read() as connection:
            connection.fetch_all("PRAGMA max_page_count = 100")
        with pytest.raises(StoreUnavailable, match="disk is full"):
            hooks.emit("large", "x" * 1_000_000)
        with pytest.raises(StoreUnavailable):
            hooks.emit("last")

    assert hooks.events.list() == []


def test_write_fails_after_lock_timeout(db, hooks):
    hooks.emit("a.b")
    with (
        hold_write_lock(db),
        Hookctl(db, lock_timeout="50ms") as client,
        pytest.raises(StoreUnavailable, match="is locked"),
    ):
        client.emit("a.b")


def test_open_client_rejects_writes_after_the_store_format_increases(db, hooks):
    hooks.emit("a.b")
    fetch_rows(
        db,
        "UPDATE meta SET value = '99' WHERE name = 'format' RETURNING 1" if "://" in db else "PRAGMA user_version = 99",
    )

    with pytest.raises(StoreError, match="newer release"):
        hooks.emit("a.b")


@pytest.mark.sqlite_only
def test_unsupported_sqlite_error_names_the_minimum_version(cli, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    assert "needs 3.35" in cli("prune", "--older-than", "1d", code=1).stderr


@pytest.mark.sqlite_only
def test_every_checkpoint_holds_the_write_lock(db, hooks, monkeypatch):
    lock_probe_results = []
    execute = sqlite.SQLiteConnection._execute_statement

    def probe_lock_and_execute(self, statement, args):
        if "wal_checkpoint" in statement:
            with closing(sqlite3.connect(db, timeout=0)) as other_connection:
                try:
                    lock_probe_results.append(bool(other_connection.execute("BEGIN IMMEDIATE")))
                except sqlite3.OperationalError:
                    lock_probe_results.append(False)
        return execute(self, statement, args)

    monkeypatch.setattr(sqlite.SQLiteConnection, "_execute_statement", probe_lock_and_execute)
    for _ in range(20):
        hooks.emit("a.b", "x" * 3_000_000)

    assert len(lock_probe_results) >= 2 and not any(lock_probe_results)
    assert Path(f"{db}-wal").stat().st_size < 25_000_000
    with hooks._db.read() as connection:
        assert connection.fetch_value("PRAGMA wal_autocheckpoint") == 0


@pytest.mark.sqlite_only
def test_watching_worker_checkpoints_before_a_commit_fills_the_log(db, hooks):
    hooks.initialize_store()
    with run_worker_thread(hooks):
        hooks.emit_many([{"type": "a.b", "data": "x" * 1_000_000}] * 13)

        if sqlite3.sqlite_version_info >= (3, 51, 3):
            wait_until(lambda: Path(db).stat().st_size > 13_000_000)
        else:  # the checkpoint would be unsafe
            time.sleep(0.5)
            assert Path(db).stat().st_size < 1_000_000


@pytest.mark.sqlite_only
def test_concurrent_writes_and_checkpoints_lose_no_event(db, hooks, spawn):
    hooks.initialize_store()
    program = "import hookctl\nhooks = hookctl.Hookctl()\nfor _ in range(60): hooks.emit('a.b', 'x' * 500_000)"
    for writer in [spawn("-c", program, program=[sys.executable]) for _ in range(3)]:
        writer.wait_for_exit()

    assert fetch_rows(db, "SELECT count(*) FROM events") == [(180,)] and fetch_rows(db, "PRAGMA integrity_check") == [
        ("ok",)
    ]
