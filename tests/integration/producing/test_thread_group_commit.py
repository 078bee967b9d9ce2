"""Group commit for threads that emit to the same account."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from hookctl.client import group_commit
from hookctl.core.errors import CommitInDoubt, KeyConflict
from hookctl.store.queue import ingestion
from support.network import wait_for_value


@pytest.fixture
def commits(monkeypatch):
    """Record the thread and the event count of each commit attempt."""
    commit_attempts = []
    emit_events = ingestion.emit_events

    def record_commit(db, events, **options):
        commit_attempts.append((threading.current_thread(), len(events)))
        return emit_events(db, events, **options)

    monkeypatch.setattr(ingestion, "emit_events", record_commit)
    return commit_attempts


@contextmanager
def queue_behind_blocked_commit(hooks, monkeypatch, *events):
    """Yield the futures of `events`, queued in order behind a commit that is blocked until the context exits."""
    write_started = threading.Event()
    unblocked = threading.Event()
    emit_groups = ingestion.emit_groups

    def block_first_write(*args):
        if not write_started.is_set():
            write_started.set()
            unblocked.wait(30)
        return emit_groups(*args)

    monkeypatch.setattr(ingestion, "emit_groups", block_first_write)
    with ThreadPoolExecutor(1 + len(events)) as executor:
        executor.submit(hooks.emit, "a.first")
        assert write_started.wait(30)
        futures = []
        for event in events:
            futures.append(executor.submit(hooks.emit, "a.b", **event))
            wait_for_value(lambda: len(group_commit.get_committer(hooks._db, "default")._waiting), len(futures))
        try:
            yield futures
        finally:
            unblocked.set()


def test_waiting_threads_share_one_commit_in_arrival_order(hooks, monkeypatch, commits):
    with queue_behind_blocked_commit(hooks, monkeypatch, *[{}] * 5) as futures:
        pass

    assert [future.result().sequence for future in futures] == [2, 3, 4, 5, 6]
    assert [size for _, size in commits] == [1, 5]


def test_single_caller_commits_on_its_own_thread(hooks, commits):
    (thread := threading.Thread(target=hooks.emit, args=["a.b"])).start()
    thread.join()

    assert commits == [(thread, 1)]


def test_key_conflict_fails_independently_and_duplicate_is_detected(hooks, monkeypatch):
    with queue_behind_blocked_commit(hooks, monkeypatch, *({"data": n, "key": "k"} for n in (1, 2, 1)), {}) as futures:
        pass

    first, conflict, repeat, other = futures
    assert isinstance(conflict.exception(), KeyConflict) and other.result().sequence == 3
    assert (repeat.result().id, repeat.result().duplicate) == (first.result().id, True)


@pytest.mark.sqlite_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_other_accounts_main_thread_transactions_forks_and_greenlets_bypass_group_commit(hooks, monkeypatch):
    def call_in_thread(call, *args, **options):
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(call, *args, **options).result(20)

    with queue_behind_blocked_commit(hooks, monkeypatch):
        call_in_thread(hooks.emit, "a.b", account="other")
        hooks.emit("a.b")
        call_in_thread(hooks.atomic()(hooks.emit), "a.b")
        child = multiprocessing.get_context("fork").Process(
            target=call_in_thread, args=[hooks.emit, "a.b"], daemon=True
        )
        child.start()
        child.join(30)
        monkeypatch.setattr(threading, "get_ident", lambda real=threading.get_ident: real())  # simulate gevent's patch
        call_in_thread(hooks.emit, "a.b")

        assert [event.type for event in hooks.events.list()] == ["a.b"] * 5


@pytest.mark.sqlite_only
@pytest.mark.parametrize("interruption", [SystemExit, TimeoutError])
def test_interrupted_committer_releases_all_waiters(hooks, monkeypatch, interruption):
    emit_events = ingestion.emit_events

    def interrupt_group_commit(db, events, **options):
        if len(events) > 1:
            raise interruption
        return emit_events(db, events, **options)

    monkeypatch.setattr(ingestion, "emit_events", interrupt_group_commit)
    with queue_behind_blocked_commit(hooks, monkeypatch, {}, {}) as futures:
        pass

    assert {type(future.exception()) for future in futures} == {interruption, CommitInDoubt}
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(hooks.emit, "a.b").result(20).sequence == 2
