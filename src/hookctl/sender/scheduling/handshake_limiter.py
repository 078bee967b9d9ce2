"""Decides which endpoint queues may open another connection. A TLS handshake costs as much as ten deliveries."""

from collections import Counter
from collections.abc import Iterator

from hookctl.sender.scheduling.endpoint_queue import EndpointQueue

_DELIVERIES_PER_HANDSHAKE = 10
# A token bucket for queues with little traffic: about 20% of a core in handshakes.
_TOKENS_PER_SECOND = 200
_MAX_TOKENS = 400
# Accounts with few due queues need no tokens, so that a busy account cannot slow their bursts.
_MAX_SMALL_ACCOUNT_QUEUES = 20
_MAX_EXEMPT_QUEUES = 100  # above this total, the small accounts could themselves need many handshakes


class HandshakeLimiter:
    def __init__(self, now: float) -> None:
        self.due_counts: Counter[str] = Counter()  # of queues, by account
        self._small_queue_count = 0
        self._tokens = float(_MAX_TOKENS)
        self._replenished_at = now
        self._waiting_queues: dict[str, dict[EndpointQueue, None]] = {}  # by account

    def adjust_due_count(self, queue: EndpointQueue, change: int) -> None:
        """Add `change` to the number of due queues in the account of `queue`."""
        old_count = self.due_counts.pop(queue.account, 0)
        if new_count := old_count + change:
            self.due_counts[queue.account] = new_count
        self._small_queue_count += _count_if_small(new_count) - _count_if_small(old_count)
        if change < 0 and (waiting := self._waiting_queues.get(queue.account)):
            waiting.pop(queue, None)
            if not waiting:
                del self._waiting_queues[queue.account]

    def charge_first_connection(self) -> None:
        """Count a new queue's connection, which is always allowed, so that additional ones wait for it."""
        self._tokens = max(self._tokens - 1, 0)

    def acquire_connection(self, queue: EndpointQueue) -> bool:
        """Return whether `queue` may open a connection. If not, `replenish_tokens` yields it later."""
        if (
            queue.has_long_backlog
            or queue.buffer.added_count > _DELIVERIES_PER_HANDSHAKE * queue.concurrency.window
            or self._is_exempt(queue.account)
        ):
            return True
        if self._tokens < 1:
            self._waiting_queues.setdefault(queue.account, {})[queue] = None
            return False
        self._tokens -= 1
        return True

    def replenish_tokens(self, now: float, *, is_busy: bool) -> Iterator[EndpointQueue]:
        """Refill the bucket, or empty it if `is_busy`, and yield the waiting queues that could now connect."""
        added_tokens = (now - self._replenished_at) * _TOKENS_PER_SECOND
        self._tokens = 0 if is_busy else min(self._tokens + added_tokens, _MAX_TOKENS)
        self._replenished_at = now
        if self._small_queue_count <= _MAX_EXEMPT_QUEUES:
            for account in list(filter(self._is_exempt, self._waiting_queues)):
                yield from self._waiting_queues.pop(account)
        while self._waiting_queues and self._tokens >= 1:  # round-robin by account
            waiting = self._waiting_queues.pop(account := next(iter(self._waiting_queues)))
            del waiting[queue := next(iter(waiting))]
            if waiting:
                self._waiting_queues[account] = waiting
            yield queue

    def _is_exempt(self, account: str) -> bool:
        return self._small_queue_count <= _MAX_EXEMPT_QUEUES and self.due_counts[account] <= _MAX_SMALL_ACCOUNT_QUEUES


def _count_if_small(queue_count: int) -> int:
    return queue_count if queue_count <= _MAX_SMALL_ACCOUNT_QUEUES else 0
