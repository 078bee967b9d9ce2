"""Thread pools for route handlers, with a concurrency limit per account. No thread is held during lock backoff."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

from hookctl.client.hookctl import Hookctl
from hookctl.core.errors import LockTimeoutError
from hookctl.core.roles import Actor

# Together with the emit and token lookup threads, fewer than the connection pool's size, so none waits to connect.
_POOL_SIZE = 12
_MAX_THREADS_PER_ACCOUNT = 3
_MAX_THREADS_FOR_ALL_ACCOUNTS = 8
_SLOW_POOL_SIZE = 256  # mostly idle on I/O; each customer is limited to two
_MAX_BACKOFF_SECONDS = 2.0


class RouteExecutor:
    def __init__(self, hooks: Hookctl, short_timeout_hooks: Hookctl) -> None:
        self._hooks = hooks
        self._short_timeout_hooks = short_timeout_hooks
        self._pool = ThreadPoolExecutor(_POOL_SIZE, "hookctl-route")
        self._slow_pool = ThreadPoolExecutor(_SLOW_POOL_SIZE, "hookctl-slow-route")
        self._semaphores_by_account = WeakValueDictionary[str | None, asyncio.Semaphore]()

    async def run[T](self, actor: Actor, operation: Callable[[Hookctl], T]) -> T:
        """Call `operation` as `actor` on a thread, and return its result. It must use at most one transaction.

        On `LockTimeoutError` it is retried with exponential backoff until the client's `lock_timeout` has elapsed.
        """
        loop = asyncio.get_running_loop()
        hooks = self._short_timeout_hooks.within(actor)
        max_threads = _MAX_THREADS_FOR_ALL_ACCOUNTS if actor.account is None else _MAX_THREADS_PER_ACCOUNT
        semaphore = self._semaphores_by_account.setdefault(actor.account, asyncio.Semaphore(max_threads))
        deadline = time.monotonic() + self._hooks.lock_timeout
        backoff_seconds = 0.05
        while True:
            try:
                async with semaphore:
                    return await loop.run_in_executor(self._pool, operation, hooks)
            except LockTimeoutError:
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(backoff_seconds := min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS))

    async def run_slow[T](self, actor: Actor, operation: Callable[[Hookctl], T]) -> T:
        """Call `operation` as `actor` on the slow pool, without retries, and return its result.

        Use this if it waits for a receiver or commits more than once. The client limits each customer's concurrency.
        """
        return await asyncio.get_running_loop().run_in_executor(self._slow_pool, operation, self._hooks.within(actor))
