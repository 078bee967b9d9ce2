"""A call joins only a transaction that its own thread, greenlet or task opened with `atomic()`."""

import asyncio
import contextvars
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import greenlet
import pytest

from hookctl import Hookctl, StoreUnavailable
from hookctl.store.db.config import StoreConfig


@contextmanager
def open_and_roll_back_block(hooks):
    with suppress(ZeroDivisionError), hooks.atomic():
        hooks.emit("rolled.back")
        yield
        raise ZeroDivisionError


def get_event_types(hooks):
    return sorted(event.type for event in hooks.events.list())


def assert_emit_deadlocks(hooks):
    with pytest.raises(StoreUnavailable) as exc_info:
        hooks.emit("refused")
    assert exc_info.value.code == "transaction_deadlock"


def test_blocking_emit_in_another_task_is_rejected_and_reads_see_no_uncommitted_event(hooks):
    async def run_child():
        assert hooks.events.list() == []
        assert_emit_deadlocks(hooks)

    async def run_parent():
        with hooks.atomic():
            hooks.emit("parent")
            await asyncio.create_task(run_child())

    asyncio.run(run_parent())

    assert get_event_types(hooks) == ["parent"]


def test_blocking_emit_in_another_task_is_rejected_outside_the_main_thread(hooks):
    with ThreadPoolExecutor(1) as executor:
        executor.submit(
            test_blocking_emit_in_another_task_is_rejected_and_reads_see_no_uncommitted_event, hooks
        ).result()


@pytest.mark.parametrize("use_thread", [False, True], ids=["aemit", "to_thread"])
def test_task_started_inside_a_block_commits_independently(hooks, use_thread):
    async def run_parent():
        with open_and_roll_back_block(hooks):
            task = asyncio.create_task(asyncio.to_thread(hooks.emit, "child") if use_thread else hooks.aemit("child"))
            await asyncio.sleep(0.05)
        await task

    asyncio.run(run_parent())

    assert get_event_types(hooks) == ["child"]


@pytest.mark.parametrize("use_thread", [False, True], ids=["aemit", "to_thread"])
def test_block_that_awaits_its_own_child_gets_an_error(db, request, use_thread):
    hooks = Hookctl(db, store_config=StoreConfig(parent_block_timeout_seconds=0.05))
    request.addfinalizer(hooks.close)

    async def run_parent():
        with hooks.atomic():
            hooks.emit("parent")
            with pytest.raises(StoreUnavailable) as exc_info:
                await asyncio.gather(asyncio.to_thread(hooks.emit, "child") if use_thread else hooks.aemit("child"))
        return exc_info.value.code

    assert asyncio.run(run_parent()) == "transaction_deadlock"
    assert get_event_types(hooks) == ["parent"]


def test_greenlet_does_not_join_even_with_a_shared_context(hooks):
    with open_and_roll_back_block(hooks):
        child = greenlet.greenlet(assert_emit_deadlocks)
        child.gr_context = greenlet.getcurrent().gr_context
        child.switch(hooks)

    assert get_event_types(hooks) == []


def test_owner_joins_from_a_copied_context_and_from_its_own_event_loop(hooks):
    async def emit_in_task():
        hooks.emit("in.task")

    earlier_context = contextvars.copy_context()
    with open_and_roll_back_block(hooks):
        earlier_context.run(hooks.emit, "in.context")
        asyncio.run(emit_in_task())
        assert get_event_types(hooks) == ["in.context", "in.task", "rolled.back"]

    assert get_event_types(hooks) == []


def test_atomic_works_as_a_decorator_and_in_an_exit_stack(hooks):
    emit_atomically = hooks.atomic()(hooks.emit)
    emit_atomically("first")
    emit_atomically("second")
    with ExitStack() as stack:
        stack.enter_context(hooks.atomic())
        hooks.emit("third")

    assert get_event_types(hooks) == ["first", "second", "third"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_neither_joins_nor_ends_the_transaction_of_its_parent(hooks):
    parent_pid = os.getpid()
    exit_code = 1
    try:
        with hooks.atomic():
            hooks.emit("before")
            if not (child_pid := os.fork()):
                exit_code = len(hooks.events.list())
                raise SystemExit
            assert os.waitpid(child_pid, 0)[1] == 0
            hooks.emit("after")
    finally:
        if os.getpid() != parent_pid:
            os._exit(exit_code)

    assert get_event_types(hooks) == ["after", "before"]
