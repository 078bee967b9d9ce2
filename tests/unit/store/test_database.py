"""Behaviour that the two database adapters must share."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from hookctl.core.errors import LockTimeoutError, StoreUnavailable
from hookctl.store.db.connection import DeferredResultError
from hookctl.store.db.database import Database
from hookctl.store.db.lock_retry import retry_on_lock_timeout


@pytest.fixture
def database(db):
    with closing(Database(db)) as database:
        with database.write() as connection:
            connection.set_meta("color", "red")
        yield database


@pytest.mark.parametrize("read_rows", [bool, list, dict, len, lambda rows: rows[0], lambda rows: rows == []])
def test_deferred_rows_raise_until_flushed(database, read_rows):
    with database.write() as connection:
        with connection.defer_statements():
            rows = connection.fetch_all(t"SELECT name, value FROM meta WHERE name = {'color'}")
        with pytest.raises(DeferredResultError):
            read_rows(rows)
    assert rows == [("color", "red")]


def test_next_statement_flushes_deferred_rows(database):
    with database.write() as connection:
        with connection.defer_statements():
            rows = connection.fetch_all("SELECT 1")
        connection.fetch_all("SELECT 2")
        assert rows == [(1,)]


def test_deferred_row_count_raises(database):
    with database.write() as connection, connection.defer_statements(), pytest.raises(DeferredResultError):
        bool(connection.execute("DELETE FROM meta WHERE name = 'color'"))


def test_lock_wait_raises_lock_timeout_error(database):
    def write_color():
        with database.with_lock_timeout(0.05).write() as connection:
            connection.set_meta("color", "green")

    with ThreadPoolExecutor(1) as executor, database.write() as connection:
        connection.set_meta("color", "blue")
        assert isinstance(executor.submit(write_color).exception(), LockTimeoutError)


def test_retry_depends_on_the_error_type():
    errors = [LockTimeoutError("locked"), LockTimeoutError("locked"), StoreUnavailable("down")]

    def raise_next_error():
        raise errors.pop(0)

    with pytest.raises(StoreUnavailable, match="down"):
        retry_on_lock_timeout(threading.Event(), raise_next_error)
