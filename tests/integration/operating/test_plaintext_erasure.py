"""`keys encrypt` with concurrent clients: it erases plaintext from the database files, or names the blocker."""

import sqlite3
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from hookctl import Hookctl, StoreError
from hookctl.core.inbox import HttpMessage, VerifiedRequest
from hookctl.store.db.cipher import CredentialCipher, generate_key
from hookctl.store.db.database import Database
from hookctl.store.inbox import accepting
from support.network import wait_until
from support.store_config import set_store_config

SECRET = "k3JxQ9vTz81LmNpW4yHbC7dE"
ENV = {"HOOKCTL_KEY": generate_key()}


@pytest.fixture
def short_erasure_timeout(monkeypatch):
    set_store_config(monkeypatch, erasure_timeout_seconds=0.5)


def open_connection(db):
    if Path(db).exists():
        return closing(sqlite3.connect(db, isolation_level=None))
    import psycopg

    return closing(psycopg.connect(db, autocommit=True, application_name="report"))


def store_request(store, webhook_id="one"):
    accepting.store_requests(
        store,
        1,
        "standard",
        [VerifiedRequest(webhook_id, "/", HttpMessage({"x-a": SECRET}, b"{}"), None)],
        forward=False,
    )


@pytest.fixture
def find_plaintext_files(db, hooks, receiver):
    """Populate the store, and return a function that lists the database files that contain `SECRET`."""
    for number in range(2):
        hooks.endpoints.create(f"{receiver.url}/{SECRET}", headers={"X-A": SECRET})
        with closing(Database(db)) as store:
            store_request(store, str(number))
    if not Path(db).exists():
        with open_connection(db) as connection:
            connection.execute("ANALYZE hookctl.endpoints, hookctl.inbox")

    def find_files():
        if Path(db).exists():
            return search_sqlite_files(Path(db).parent)
        with open_connection(db) as connection:
            connection.execute("CHECKPOINT")
            query = """SELECT name FROM pg_database, concat('base/', oid, '/') directory, pg_ls_dir(directory) name
                       WHERE datname = current_database()
                           AND position(%s IN pg_read_binary_file(directory || name, 0, 100000000, true)) > 0"""
            return connection.execute(query, [SECRET.encode()]).fetchall()

    assert find_files()
    return find_files


def search_sqlite_files(directory):
    """Search `directory` in a subprocess, because closing a file here would release this process's SQLite locks."""
    code = (
        f"import pathlib; print(*(p.name for p in pathlib.Path().glob('hooks.db*') if b'{SECRET}' in p.read_bytes()))"
    )
    return subprocess.check_output([sys.executable, "-c", code], cwd=directory).split()


def test_encrypt_erases_plaintext_while_worker_is_busy(hooks, find_plaintext_files, cli, spawn, receiver):
    stop = threading.Event()

    def emit_continuously():
        while not stop.wait(0.01):
            hooks.emit("a.b")

    spawn("deliver", "--watch")
    with ThreadPoolExecutor(1) as executor:
        emit_future = executor.submit(emit_continuously)
        try:
            wait_until(lambda: receiver.requests)
            spawn("keys", "encrypt", env=ENV).wait_for_exit()
            assert not find_plaintext_files()
        finally:
            stop.set()
    emit_future.result()


@pytest.mark.sqlite_only
def test_encrypt_reports_open_reader_and_succeeds_on_retry(db, find_plaintext_files, cli, short_erasure_timeout):
    with open_connection(db) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT count(*) FROM events").fetchall()
        assert "still reading" in cli("keys", "encrypt", env=ENV, code=1).stderr and find_plaintext_files()
        reader.execute("COMMIT")

        cli("keys", "encrypt", env=ENV)
        assert not find_plaintext_files()


@pytest.mark.postgres_only
@pytest.mark.parametrize(
    "statement",
    [
        "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1",
        "BEGIN; SELECT txid_current()",
        "BEGIN; SELECT 1 FROM hookctl.inbox",
        "BEGIN; SELECT 1 FROM hookctl.endpoints FOR UPDATE",
    ],
)
def test_encrypt_reports_open_transaction_and_succeeds_on_retry(
    db, find_plaintext_files, cli, short_erasure_timeout, monkeypatch, statement
):
    with open_connection(db) as connection:
        connection.execute(statement)
        assert (
            f"pid {connection.info.backend_pid} (report)" in cli("keys", "encrypt", env=ENV, code=1).stderr
            and find_plaintext_files()
        )
        connection.execute("COMMIT")
        set_store_config(monkeypatch, erasure_timeout_seconds=60)

        cli("keys", "encrypt", env=ENV)
        assert not find_plaintext_files()


@pytest.mark.postgres_only
def test_encrypt_erases_planner_statistics_of_empty_table(hooks, find_plaintext_files, cli):
    hooks.prune("0s")
    cli("keys", "encrypt", env=ENV)
    assert not find_plaintext_files()


@pytest.mark.postgres_only
@pytest.mark.parametrize("is_rekeying", [False, True])
@pytest.mark.parametrize("table", ["endpoints", "inbox"])
def test_write_concurrent_with_encrypt_is_stored_under_new_key(db, monkeypatch, spawn, table, is_rekeying):
    old_key = generate_key() if is_rekeying else ""
    encrypt_value = CredentialCipher.encrypt
    processes = []

    def encrypt_after_rekey_starts(cipher, *args):
        """Start `keys encrypt` after the writer has checked the key, but before it has written a row."""
        processes.append(process := spawn("keys", "encrypt", env=ENV | {"HOOKCTL_OLD_KEY": old_key}))
        with open_connection(db) as connection:
            lock_wait_query = (
                "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
            )
            wait_until(lambda: process.poll() is not None or connection.execute(lock_wait_query).fetchall())
        return encrypt_value(cipher, *args)

    with Hookctl(db, key=old_key) as writer, closing(Database(db, key=old_key)) as store:
        writer.endpoints.create("https://example.com/first")
        monkeypatch.setattr(CredentialCipher, "encrypt", encrypt_after_rekey_starts)
        store_request(store) if table == "inbox" else writer.endpoints.create("https://example.com/second")
        processes[0].wait_for_exit()
        with pytest.raises(StoreError, match="HOOKCTL_KEY"):
            store_request(store, "late")

    with open_connection(db) as connection:
        column = "head" if table == "inbox" else "credentials"
        rows = connection.execute(f"SELECT {column}, id FROM hookctl.{table}").fetchall()
    assert rows and all(CredentialCipher(ENV["HOOKCTL_KEY"]).decrypt(*row) not in row[0] for row in rows)


@pytest.mark.postgres_only
def test_encrypt_reports_missing_privilege_to_erase_planner_statistics(db, cli):
    role = f"hookctl_test_{uuid.uuid4().hex}"
    role_options = ["--db", f"{db}?options=-c%20role={role}"]
    with open_connection(db) as connection:
        connection.execute(f"CREATE ROLE {role}; CREATE SCHEMA hookctl AUTHORIZATION {role}")
        try:
            cli("endpoints", "create", "https://example.com/", *role_options)
            cli("keys", "encrypt", *role_options, env=ENV)
            connection.execute("ANALYZE hookctl.endpoints")

            assert "as the database's owner" in cli("keys", "encrypt", *role_options, env=ENV, code=1).stderr
            cli("keys", "encrypt", env=ENV)
        finally:
            connection.execute(f"DROP OWNED BY {role} CASCADE; DROP ROLE {role}")
