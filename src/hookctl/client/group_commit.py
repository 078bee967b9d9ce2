"""Decide which emits share a commit. `net/batcher.py` forms the batches."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from weakref import WeakValueDictionary
lazy from concurrent.futures import ThreadPoolExecutor

from hookctl.core.errors import CommitInDoubt, LockTimeoutError
from hookctl.core.events.event import ValidatedEvent
from hookctl.core.records import Emitted
from hookctl.store.db.concurrency import is_sleep_patched, is_threading_patched
from hookctl.store.db.database import Database
lazy from hookctl.net.batcher import AsyncBatcher, ThreadBatcher
lazy from hookctl.store.queue import ingestion

_ISOLATED_THREAD_COUNT = 4
_MAX_SHARED_EVENTS = 1000  # a larger request is committed separately

type _GroupResult = list[Emitted] | Exception
type _ThreadCommitter = ThreadBatcher[Sequence[ValidatedEvent], list[Emitted]]

_thread_committers: WeakValueDictionary[Hashable, _ThreadCommitter] = WeakValueDictionary()


def emit_from_thread(db: Database, event: ValidatedEvent) -> Emitted:
    """Commit `event` with those of the other threads that emit to its account, if the caller can safely join them."""
    if _may_be_interrupted() or db.in_transaction or db.may_deadlock:
        return ingestion.emit_events(db, [event])[0]
    return get_committer(db, event.account).submit([event])[0]


def get_committer(db: Database, account: str) -> _ThreadCommitter:
    """Return this process's committer for `account`. A race can create two, which only makes the batches smaller."""
    key = (os.getpid(), db, account)
    return _thread_committers.get(key) or _thread_committers.setdefault(
        key, ThreadBatcher(lambda groups: ingestion.emit_groups(db, groups), _create_interrupted_error)
    )


def _may_be_interrupted() -> bool:
    """Return whether the caller must avoid group commit, because an interruption would leave other events in doubt.

    Signal handlers raise in the main thread. Timeouts raise in any greenlet, and gevent and eventlet turn threads
    into greenlets.
    """
    return threading.current_thread() is threading.main_thread() or is_threading_patched() or is_sleep_patched()


def _create_interrupted_error() -> CommitInDoubt:
    return CommitInDoubt("the thread that was committing this event was interrupted", "repeat it under the same key")


class AsyncGroupCommitter:
    """Commit the emits of all accounts together, on one thread.

    An account that is locked, or slow to match, is isolated on other threads until its requests complete. There each
    attempt has a short lock timeout, which bounds how long it holds a thread and a connection.
    """

    def __init__(self, emit_groups: Callable[..., Sequence[_GroupResult]], timeout_seconds: float) -> None:
        """Retry `emit_groups` for `timeout_seconds`. It must raise `LockTimeoutError` after a short wait for a lock."""
        self._emit_groups = emit_groups
        self._timeout_seconds = timeout_seconds
        # Avoid the loop's default executor: the application may have filled it with callers that wait for this commit.
        commit_executor = ThreadPoolExecutor(1, "hookctl-commit")
        self._shared_batcher = AsyncBatcher[Sequence[ValidatedEvent], list[Emitted]](
            partial(emit_groups, is_shared=True), commit_executor
        )
        self._isolated_executor = ThreadPoolExecutor(_ISOLATED_THREAD_COUNT, "hookctl-emit")
        self._isolated_batchers: dict[frozenset[str], AsyncBatcher[Sequence[ValidatedEvent], list[Emitted]]] = {}
        self._blocked_counts: Counter[str] = Counter()  # the number of requests that each account is delaying

    async def emit(self, events: Sequence[ValidatedEvent]) -> list[Emitted]:
        blocked_accounts = _get_accounts(events).intersection(self._blocked_counts) if self._blocked_counts else None
        return await self._emit_with_retries(events, blocked_accounts, time.monotonic() + self._timeout_seconds)

    def try_submit(self, events: Sequence[ValidatedEvent], callback: Callable[[_GroupResult], None]) -> bool:
        """Make the first attempt of `emit` without a task, or return False if `events` cannot join the shared commit.

        `callback` gets the result or the exception. After a `LockTimeoutError`, continue with `retry_emit`.
        """
        if len(events) > _MAX_SHARED_EVENTS or (
            self._blocked_counts and not _get_accounts(events).isdisjoint(self._blocked_counts)
        ):
            return False
        self._shared_batcher.submit_with_callback(events, callback)
        return True

    async def retry_emit(
        self, events: Sequence[ValidatedEvent], error: LockTimeoutError, started_at: float
    ) -> list[Emitted]:
        """Continue an emit whose first attempt began at the monotonic time `started_at` and failed with `error`."""
        deadline = started_at + self._timeout_seconds
        if time.monotonic() > deadline:
            raise error
        return await self._emit_with_retries(events, _get_blocked_accounts(events, error), deadline)

    async def _emit_with_retries(
        self, events: Sequence[ValidatedEvent], blocked_accounts: frozenset[str] | None, deadline: float
    ) -> list[Emitted]:
        while not blocked_accounts and len(events) <= _MAX_SHARED_EVENTS:
            try:
                return await self._shared_batcher.submit(events)
            except LockTimeoutError as error:
                if time.monotonic() > deadline:
                    raise
                blocked_accounts = _get_blocked_accounts(events, error)
        self._blocked_counts.update(blocked_accounts)
        try:
            return await self._emit_isolated(events, deadline)
        finally:
            self._blocked_counts -= Counter(blocked_accounts)

    async def _emit_isolated(self, events: Sequence[ValidatedEvent], deadline: float) -> list[Emitted]:
        accounts = _get_accounts(events)
        while True:
            batcher = self._isolated_batchers.setdefault(
                accounts, AsyncBatcher(self._emit_groups, self._isolated_executor)
            )
            try:
                return await batcher.submit(events)
            except LockTimeoutError:
                if time.monotonic() > deadline:
                    raise
            finally:
                if batcher.is_idle and self._isolated_batchers.get(accounts) is batcher:
                    del self._isolated_batchers[accounts]


def _get_blocked_accounts(events: Sequence[ValidatedEvent], error: LockTimeoutError) -> frozenset[str]:
    return _get_accounts(events) & error.accounts if error.accounts else _get_accounts(events)


def _get_accounts(events: Sequence[ValidatedEvent]) -> frozenset[str]:
    return frozenset([event.account for event in events])
