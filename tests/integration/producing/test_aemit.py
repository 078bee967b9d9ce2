"""`await hooks.aemit(…)`"""

import asyncio
import gc
import inspect
import multiprocessing
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from hookctl import Hookctl, InvalidInput, StoreError
from hookctl.core.errors import KeyConflict
from hookctl.store.queue import ingestion
from support.faults import hold_account_lock


def emit_concurrently(hooks, count=20):
    async def emit_all():
        return await asyncio.gather(*(hooks.aemit("a.b", n) for n in range(count)))

    return [event.sequence for event in asyncio.run(emit_all())]


@pytest.fixture
def write_started(monkeypatch):
    """Return a `threading.Event` that is set when a batch reaches the store."""
    write_started = threading.Event()
    emit_groups = ingestion.emit_groups
    monkeypatch.setattr(
        ingestion, "emit_groups", lambda *args, **options: write_started.set() or emit_groups(*args, **options)
    )
    return write_started


def test_aemit_has_same_signature_and_result_as_emit(hooks):
    assert inspect.signature(hooks.aemit) == inspect.signature(hooks.emit)
    hooks.endpoints.create("https://example.com", account="acme")
    fields = {"account": "acme", "resource": "r", "key": "k"}

    event = asyncio.run(hooks.aemit("a.b", {"n": 1}, at="2020-01-02", **fields))

    duplicate = hooks.emit("a.b", {"n": 1}, **fields)
    assert (event.id, event.duplicate, duplicate.duplicate, len(event.deliveries)) == (duplicate.id, False, True, 1)
    assert hooks.events.show(event.id).timestamp.year == 2020


def test_concurrent_calls_share_one_commit_in_call_order(hooks, monkeypatch):
    commits = []
    emit_events = ingestion.emit_events
    monkeypatch.setattr(
        ingestion,
        "emit_events",
        lambda db, events, **options: commits.append(events) or emit_events(db, events, **options),
    )
    assert (emit_concurrently(hooks, 100), len(commits)) == (list(range(1, 101)), 1)


def test_rejected_call_does_not_fail_other_calls(hooks):
    hooks.emit("a.b", 1, key="used")

    async def emit_all():
        calls = hooks.aemit("a.b"), hooks.aemit("a.b", 2, key="used"), hooks.aemit(""), hooks.aemit("a.b")
        return await asyncio.gather(*calls, return_exceptions=True)

    first, conflict, invalid, last = asyncio.run(emit_all())

    assert (first.sequence, type(conflict), type(invalid), last.sequence) == (2, KeyConflict, InvalidInput, 3)


@pytest.mark.parametrize("cancel_all_tasks", [False, True])
def test_blocked_call_does_not_block_event_loop_and_cancellation_is_isolated(hooks, write_started, cancel_all_tasks):
    async def run_scenario():
        with hold_account_lock(hooks, "default"):
            cancelled, other = (asyncio.create_task(hooks.aemit("a.b", key=key)) for key in "12")
            assert await asyncio.to_thread(write_started.wait, 30)
            for task in asyncio.all_tasks() - {asyncio.current_task()} if cancel_all_tasks else [cancelled]:
                task.cancel()
            await asyncio.wait([cancelled])
        assert cancelled.cancelled() and (cancel_all_tasks or not (await other).duplicate)
        for key in "12":
            await hooks.aemit("a.b", key=key)

    asyncio.run(run_scenario())
    assert len(hooks.events.list(type="a.b")) == 2


@pytest.mark.sqlite_only
def test_aemit_does_not_use_default_executor(hooks):
    async def run_scenario():
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(1))
        return await asyncio.to_thread(lambda: asyncio.run_coroutine_threadsafe(hooks.aemit("a.b"), loop).result(30))

    assert asyncio.run(run_scenario()).sequence == 1


def test_locked_account_does_not_block_other_accounts(new_postgres):
    async def run_scenario(hooks):
        with hold_account_lock(hooks, "slow"):
            blocked_task, unblocked_task = (
                asyncio.create_task(hooks.aemit("a.b", account=name)) for name in ("slow", "quick")
            )
            assert (await unblocked_task).sequence == 1 and not blocked_task.done()
        assert (await blocked_task).sequence == 2

    with Hookctl(new_postgres()) as hooks:
        asyncio.run(run_scenario(hooks))


def test_aemit_raises_after_lock_timeout(db, hooks):
    with (
        hold_account_lock(hooks, "default"),
        Hookctl(db, lock_timeout=0.05) as short_timeout_client,
        pytest.raises(StoreError),
    ):
        asyncio.run(short_timeout_client.aemit("a.b"))


def test_aemit_is_rejected_inside_atomic(hooks):
    with hooks.atomic(), pytest.raises(InvalidInput, match="atomic"):
        asyncio.run(hooks.aemit("a.b"))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_client_is_usable_from_multiple_loops_threads_and_forks(hooks):
    emit_concurrently(hooks)
    child = multiprocessing.get_context("fork").Process(target=emit_concurrently, args=[hooks], daemon=True)
    child.start()
    with ThreadPoolExecutor(3) as executor:
        list(executor.map(emit_concurrently, [hooks] * 3))
    child.join(30)

    assert (child.exitcode, emit_concurrently(hooks, 1)) == (0, [101])


def test_closed_event_loop_is_garbage_collected(hooks):
    async def run_scenario():
        await hooks.aemit("a.b")
        return weakref.ref(asyncio.get_running_loop())

    loop = asyncio.run(run_scenario())
    gc.collect()
    assert loop() is None
