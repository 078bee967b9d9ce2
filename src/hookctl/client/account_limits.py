"""Limit each account within this process: its concurrent slow operations, which each hold a thread, and CPU time."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from hookctl.core.errors import RateLimited

_CPU_SHARE = 0.1

_active_counts: Counter[Hashable] = Counter()
_active_counts_lock = threading.Lock()


@contextmanager
def limit_concurrency(account_key: Hashable, max_count: int) -> Iterator[None]:
    """Raise `RateLimited` if `account_key` is already inside `max_count` of these blocks."""
    with _active_counts_lock:
        if _active_counts[account_key] >= max_count:
            cause = f"this account already has {max_count} tests, challenges or bulk replays in progress"
            raise RateLimited(cause, "wait for one to end", code="too_many_in_progress", retry_after=1)
        _active_counts[account_key] += 1
    try:
        yield
    finally:
        with _active_counts_lock:
            _active_counts.subtract([account_key])
            if not _active_counts[account_key]:
                del _active_counts[account_key]


class CpuTimeLimiter:
    """Limit each account to `_CPU_SHARE` of one core, after a burst."""

    def __init__(
        self,
        *,
        free_cpu_seconds: float = 0.002,  # per read, so that ordinary reads are never limited
        burst_seconds: float = 10.0,  # of debt, which equals 1 s of CPU time
        max_delay_seconds: float = 5.0,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], object] = time.sleep,
    ) -> None:
        self._free_cpu_seconds = free_cpu_seconds
        self._burst_seconds = burst_seconds
        self._max_delay_seconds = max_delay_seconds
        self._clock = clock
        self._sleep = sleep
        self._debt_end_times: dict[Hashable, float] = {}  # when each account's share covers the CPU time it has used
        self._delayed_keys: set[Hashable] = set()
        self._lock = threading.Lock()

    @contextmanager
    def limit_cpu_time(self, account_key: Hashable) -> Iterator[None]:
        """Charge the block's CPU time to `account_key`.

        Over its share, one caller at a time is delayed, so a client that paginates sequentially is throttled but not
        rejected. Raise `RateLimited` for concurrent callers, and if the delay would exceed `max_delay_seconds`.
        """
        self._wait_for_cpu_share(account_key)
        start_cpu_time = time.thread_time()
        try:
            yield
        finally:
            if (cpu_seconds := time.thread_time() - start_cpu_time - self._free_cpu_seconds) > 0:
                self._charge_cpu_time(account_key, cpu_seconds)

    def _wait_for_cpu_share(self, account_key: Hashable) -> None:
        with self._lock:
            delay_seconds = self._debt_end_times.get(account_key, -math.inf) - self._clock() - self._burst_seconds
            if delay_seconds <= 0:
                return
            if delay_seconds > self._max_delay_seconds or account_key in self._delayed_keys:
                retry_after = math.ceil(delay_seconds)
                cause = f"this account's reads are over the limit of {_CPU_SHARE:.0%} of the server's CPU time"
                raise RateLimited(cause, f"try again in {retry_after} s", retry_after=retry_after)
            self._delayed_keys.add(account_key)
        try:
            self._sleep(delay_seconds)
        finally:
            self._delayed_keys.discard(account_key)

    def _charge_cpu_time(self, account_key: Hashable, cpu_seconds: float) -> None:
        with self._lock:
            now = self._clock()
            for expired_key in [key for key, end_time in self._debt_end_times.items() if end_time < now]:
                del self._debt_end_times[expired_key]
            self._debt_end_times[account_key] = self._debt_end_times.get(account_key, now) + cpu_seconds / _CPU_SHARE
