"""A token bucket, to limit the work that unauthenticated clients can cause in a listener."""

import time


class TokenBucket:
    """One thread may consume tokens while other threads read `is_empty`."""

    def __init__(self, *, capacity: float, tokens_per_second: float) -> None:
        self._capacity = capacity
        self._tokens_per_second = tokens_per_second
        self._full_at = float("-inf")

    @property
    def is_empty(self) -> bool:
        return (self._full_at - time.monotonic()) * self._tokens_per_second >= self._capacity

    def consume_tokens(self, amount: float) -> None:
        self._full_at = max(self._full_at, time.monotonic()) + amount / self._tokens_per_second
