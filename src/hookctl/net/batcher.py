"""Group commit: items that are submitted during one write form the next batch.

Each write has a large fixed cost, so a batch first lets the callers that are ready join it. No timer is involved, so a
single item never waits. The two subclasses differ only in how callers wait, and in which thread writes.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any
lazy import asyncio
lazy from concurrent.futures import Executor

_MAX_COLLECT_ROUNDS = 4

type BatchWriter[Item, Result] = Callable[[list[Item]], Sequence[Result | Exception]]


class _BlockingWaiter[Result]:
    """The part of a future's interface that `_Batcher` uses. A `concurrent.futures.Future` would add a lock."""

    outcome: tuple[Result] | Exception | None = None

    def done(self) -> bool:
        return self.outcome is not None

    def set_result(self, result: Result) -> None:
        self.outcome = (result,)

    def set_exception(self, error: Exception) -> None:
        self.outcome = error


class _CallbackWaiter[Result]:
    """The same interface for a callback. A future would schedule it on the event loop, once for each item."""

    __slots__ = ("_callback",)

    def __init__(self, callback: Callable[[Result | Exception], None]) -> None:
        self._callback: Callable[[Result | Exception], None] | None = callback

    def done(self) -> bool:
        return self._callback is None

    def set_result(self, result: Result | Exception) -> None:
        callback, self._callback = self._callback, None
        if callback:
            callback(result)

    set_exception = set_result

    def cancel(self) -> None:
        self.set_exception(RuntimeError("the task that writes the batch was cancelled"))


class _Batcher[Item, Result, Waiter: asyncio.Future[Any] | _BlockingWaiter[Any] | _CallbackWaiter[Any]]:
    def __init__(self, write: BatchWriter[Item, Result]) -> None:
        """`write` must return a result or an exception for each item."""
        self._write = write
        self._waiting: dict[Waiter, Item] = {}
        self._current_batch: dict[Waiter, Item] = {}

    def _start_batch(self) -> list[Item]:
        self._current_batch = self._waiting
        self._waiting = {}
        return list(self._current_batch.values())

    def _complete_batch(self, results: Sequence[Result | Exception]) -> None:
        for waiter, result in zip(self._current_batch, results, strict=True):
            if waiter.done():  # cancelled
                continue
            if isinstance(result, Exception):
                waiter.set_exception(result)
            else:
                waiter.set_result(result)


class AsyncBatcher[Item, Result](_Batcher[Item, Result, "asyncio.Future[Result] | _CallbackWaiter[Result]"]):
    """Callers await a future or pass a callback, and `executor` writes. Only the loop's thread uses the state."""

    def __init__(self, write: BatchWriter[Item, Result], executor: Executor | None = None) -> None:
        super().__init__(write)
        self._executor = executor
        self._writer: asyncio.Task[None] | None = None

    @property
    def is_idle(self) -> bool:
        return self._writer is None

    def submit(self, item: Item) -> asyncio.Future[Result]:
        """Add `item` to the next batch, and return a future for its result."""
        waiter: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting[waiter] = item
        if self._writer is None:
            self._start_writer()
        return waiter

    def submit_with_callback(self, item: Item, callback: Callable[[Result | Exception], None]) -> None:
        """Add `item` to the next batch. `callback` gets its result or exception, and must not raise."""
        self._waiting[_CallbackWaiter(callback)] = item
        if self._writer is None:
            self._start_writer()

    def _start_writer(self) -> None:
        self._writer = asyncio.create_task(self._write_batches())
        self._writer.add_done_callback(self._reset_after_cancellation)

    async def _write_batches(self) -> None:
        loop = asyncio.get_running_loop()
        while self._waiting:
            await self._collect_ready_items()
            items = self._start_batch()
            try:
                results = await loop.run_in_executor(self._executor, self._write, items)
            except Exception as error:
                results = [error] * len(items)
            self._complete_batch(results)
        self._current_batch = {}
        self._writer = None

    async def _collect_ready_items(self) -> None:
        """Yield to the loop until the requests that have already arrived have submitted their items."""
        for _ in range(_MAX_COLLECT_ROUNDS):
            item_count = len(self._waiting)
            await asyncio.sleep(0)
            await asyncio.sleep(0)  # one loop iteration reads a request, and the next runs it
            if len(self._waiting) == item_count:
                return

    def _reset_after_cancellation(self, writer: asyncio.Task[None]) -> None:
        """Cancel the waiters and reset the state, because a program may cancel every task and then reuse its loop."""
        if writer is self._writer:
            waiters = (*self._current_batch, *self._waiting)
            self._waiting = {}
            self._current_batch = {}
            self._writer = None
            for waiter in waiters:
                waiter.cancel()


class ThreadBatcher[Item, Result](_Batcher[Item, Result, _BlockingWaiter[Result]]):
    """Callers block, and one of them writes for the others, so a single caller needs no thread switch."""

    def __init__(self, write: BatchWriter[Item, Result], create_interrupted_error: Callable[[], Exception]) -> None:
        """If `write` raises, only the writing caller gets that exception. The others get an interrupted error."""
        super().__init__(write)
        self._create_interrupted_error = create_interrupted_error
        self._condition = threading.Condition(threading.Lock())  # guards the state
        self._unread_waiters: set[object] = set()  # of the current batch, whose threads have not returned yet

    def submit(self, item: Item) -> Result:
        """Add `item` to the next batch, and return its result or raise its exception."""
        waiter: _BlockingWaiter[Result] = _BlockingWaiter()
        try:
            with self._condition:
                self._waiting[waiter] = item
                self._condition.wait_for(lambda: waiter.done() or not self._unread_waiters)
                items = []
                if not waiter.done():
                    items = self._start_batch()
                    self._unread_waiters = set(self._current_batch)
            if items:
                self._write_batch(items)
        finally:
            self._remove_waiter(waiter)
        if not isinstance(waiter.outcome, tuple):
            raise waiter.outcome or self._create_interrupted_error()
        return waiter.outcome[0]

    def _write_batch(self, items: list[Item]) -> None:
        results: Sequence[Result | Exception] = ()
        try:
            results = self._write(items)
        finally:
            with self._condition:
                self._complete_batch(results or [self._create_interrupted_error() for _ in items])
                self._condition.notify_all()

    def _remove_waiter(self, waiter: _BlockingWaiter[Result]) -> None:
        """The next batch starts after the last removal, so that it includes the threads that submit again."""
        with self._condition:
            self._waiting.pop(waiter, None)
            self._unread_waiters.discard(waiter)
            if not self._unread_waiters:
                self._condition.notify()
