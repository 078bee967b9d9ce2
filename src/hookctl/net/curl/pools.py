"""Pools of keep-alive connections, shared by all routes with the same `ConnectionPoolKey`."""

import asyncio
import math
import time

from hookctl.net.curl.handle import ConnectionPoolKey
from hookctl.net.curl.pool import CurlPool
from hookctl.net.resolver import Resolver

_IDLE_TIMEOUT_SECONDS = 120.0  # approximately libcurl's maximum idle age for reuse
_EVICTION_DELAY_SECONDS = 0.01
_MULTI_HANDLE_FD_COUNT = 2  # descriptors that a multi handle opens for itself


class CurlPoolManager:
    def __init__(self, max_descriptors: int = 64) -> None:
        """Create a manager that closes idle pools, least recently used first, above `max_descriptors`."""
        self.resolver = Resolver()
        self._max_descriptors = max_descriptors
        self._fd_count = 0
        self._pools: dict[ConnectionPoolKey, list[CurlPool]] = {}
        self._eviction_timer: asyncio.TimerHandle | None = None
        self._eviction_deadline = math.inf

    def select_pool(self, pool_key: ConnectionPoolKey, origin: str) -> CurlPool:
        for pool in self._pools.get(pool_key, ()):
            if pool.has_capacity(origin):
                return pool
        pool = CurlPool(pool_key, self._update_fd_count)
        self._pools.setdefault(pool_key, []).append(pool)
        self._update_fd_count(_MULTI_HANDLE_FD_COUNT)
        return pool

    def close(self) -> None:
        for pool in self._list_pools():
            self._close_pool(pool)
        if self._eviction_timer:
            self._eviction_timer.cancel()
        self._eviction_deadline = math.inf

    def _list_pools(self) -> list[CurlPool]:
        return [pool for pools in self._pools.values() for pool in pools]

    def _close_pool(self, pool: CurlPool) -> None:
        self._pools[pool.key].remove(pool)
        if not self._pools[pool.key]:
            del self._pools[pool.key]
        self._fd_count -= pool.close() + _MULTI_HANDLE_FD_COUNT

    def _update_fd_count(self, delta: int) -> int:
        """Add `delta` to the descriptor count, and return the remaining capacity."""
        self._fd_count += delta
        if delta > 0:
            self._schedule_eviction(
                _EVICTION_DELAY_SECONDS if self._fd_count > self._max_descriptors else _IDLE_TIMEOUT_SECONDS
            )
        return self._max_descriptors - self._fd_count

    def _schedule_eviction(self, delay_seconds: float) -> None:
        if (deadline := time.monotonic() + delay_seconds) < self._eviction_deadline:
            if self._eviction_timer:
                self._eviction_timer.cancel()
            self._eviction_timer = asyncio.get_running_loop().call_later(delay_seconds, self._close_idle_pools)
            self._eviction_deadline = deadline

    def _close_idle_pools(self) -> None:
        idle_cutoff = time.monotonic() - _IDLE_TIMEOUT_SECONDS
        for pool in sorted((pool for pool in self._list_pools() if pool.is_idle), key=lambda pool: pool.used_at):
            if pool.used_at < idle_cutoff or self._fd_count > self._max_descriptors:
                self._close_pool(pool)
        self._eviction_deadline = math.inf
        if self._pools:
            self._schedule_eviction(_IDLE_TIMEOUT_SECONDS / 4)
