"""The connection pool has a size limit and an acquisition timeout."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from hookctl import StoreUnavailable
from hookctl.store.db.config import StoreConfig
from hookctl.store.db.database import Database

POOL_SIZE = 2


@pytest.fixture
def store(db):
    with closing(Database(db, config=StoreConfig(pool_size=POOL_SIZE))) as store:
        store.initialize_store()
        yield store


@contextmanager
def exhaust_pool(store):
    acquired_barrier = threading.Barrier(POOL_SIZE + 1)
    release_event = threading.Event()

    def hold_connection():
        with store.read():
            acquired_barrier.wait(45)
            release_event.wait(45)

    with ThreadPoolExecutor(POOL_SIZE) as executor:
        for _ in range(POOL_SIZE):
            executor.submit(hold_connection)
        acquired_barrier.wait(45)
        try:
            yield release_event.set
        finally:
            release_event.set()


def test_threads_share_at_most_pool_size_connections(store):
    def get_write_connection(_):
        with store.write() as connection:
            return connection

    with ThreadPoolExecutor(12) as executor:
        assert len(set(executor.map(get_write_connection, range(60)))) <= POOL_SIZE


def test_acquire_times_out_when_the_pool_is_exhausted(store):
    view = store.with_lock_timeout(0.2)
    with exhaust_pool(view), pytest.raises(StoreUnavailable, match="no connection"):
        view.has_store()
    assert view.has_store()


def test_view_reuses_the_connections_of_its_store(store):
    with store.read() as first_connection:
        pass
    with store.with_lock_timeout(0.2).read() as second_connection:
        assert second_connection is first_connection


def test_view_does_not_wait_for_the_slots_of_its_store(store):
    with exhaust_pool(store):
        store.with_lock_timeout(0.2).check_writable()


def test_nested_reads_succeed_when_the_pool_is_exhausted(store):
    barrier = threading.Barrier(POOL_SIZE)

    def read_with_nested_connection(_):
        with store.read():
            barrier.wait(45)
            with store.read() as connection:
                barrier.wait(45)
                return connection.fetch_value("SELECT 1")

    with ThreadPoolExecutor(POOL_SIZE) as executor:
        assert list(executor.map(read_with_nested_connection, range(POOL_SIZE))) == [1, 1]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fork_with_waiting_threads_leaves_parent_and_child_a_full_pool(store):
    with ThreadPoolExecutor(3) as executor, exhaust_pool(store) as release_connections:
        futures = [executor.submit(store.has_store) for _ in range(3)]
        threading.Timer(0.1, release_connections).start()
        if not (child_pid := os.fork()):
            exit_code = 1
            try:
                with exhaust_pool(store):
                    exit_code = 0
            finally:
                os._exit(exit_code)

        assert all(future.result(45) for future in futures) and os.waitpid(child_pid, 0)[1] == 0
