"""Orders requests round-robin by account, and by endpoint queue within an account."""

import itertools
import math
from collections import deque
from collections.abc import Iterator

from hookctl.core.times import Clock
from hookctl.sender.scheduling.endpoint_queue import EndpointQueue
from hookctl.sender.scheduling.quotas import QuotaExhaustionTracker, WorkerBudget, create_quota
from hookctl.sender.scheduling.timers import Timers
from hookctl.store.queue.prefetch import PrefetchedDelivery

# Bounds the duration of one event loop iteration. A request on an open connection costs 1.
_MAX_COST_PER_ITERATION = 256
_HANDSHAKE_COST = 8
_BYTES_PER_COST_UNIT = 32 * 1024


class RoundRobin:
    def __init__(self, budget: WorkerBudget, exhaustion_tracker: QuotaExhaustionTracker, clock: Clock) -> None:
        self.allowed_until = 0.0  # no request starts after this time, when the last snapshot becomes stale
        self._clock = clock
        self._exhaustion_tracker = exhaustion_tracker
        self._extra_request_quota = create_quota(budget.max_extra_requests)  # requests beyond each queue's first
        self._accounts: deque[deque[EndpointQueue]] = deque()  # the ready queues of each account
        self._queues_by_account: dict[str, deque[EndpointQueue]] = {}
        self._enqueued: set[EndpointQueue] = set()
        self._blocked_queues: dict[str, dict[EndpointQueue, None]] = {}  # waiting for their account's request quota
        self._rate_timers = Timers[EndpointQueue]()
        self._throttled_until: dict[str, float] = {}  # by account

    def offer_queue(self, queue: EndpointQueue) -> None:
        """Schedule `queue` if it has a delivery and a free slot in its window."""
        concurrency = queue.concurrency
        if concurrency.in_flight < concurrency.window and queue.buffer.deliveries and queue not in self._enqueued:
            self._enqueued.add(queue)
            if queues := self._queues_by_account.get(queue.account):
                queues.append(queue)
            else:
                self._queues_by_account[queue.account] = queues = deque((queue,))
                self._accounts.append(queues)

    def take_ready(self) -> Iterator[tuple[EndpointQueue, PrefetchedDelivery]]:
        """Start and yield the requests of this event loop iteration."""
        for queue in self._rate_timers.pop_expired(self._clock()):
            self.offer_queue(queue)
        remaining_cost = _MAX_COST_PER_ITERATION
        accounts = self._accounts
        while accounts and remaining_cost > 0 and (now := self._clock()) <= self.allowed_until:
            queues = accounts.popleft()
            self._enqueued.remove(queue := queues.popleft())
            if queues:
                accounts.append(queues)
            else:
                del self._queues_by_account[queue.account]
            concurrency = queue.concurrency
            if (
                concurrency.in_flight < concurrency.window
                and queue.buffer.deliveries
                and self._admit_request(queue, now)
            ):
                remaining_cost -= _HANDSHAKE_COST if concurrency.in_flight == concurrency.peak_in_flight else 1
                delivery = queue.start_request(now)
                remaining_cost -= delivery.size // _BYTES_PER_COST_UNIT
                self.offer_queue(queue)
                yield queue, delivery

    def get_wait_seconds(self) -> float:
        """Return the seconds until `take_ready` may yield more, unless a request finishes or a queue is offered."""
        if (now := self._clock()) > self.allowed_until:
            return math.inf
        return 0 if self._accounts else max(self._rate_timers.get_next_time() - now, 0)

    def release_request(self, queue: EndpointQueue) -> None:
        """Return the quota of a request that `queue` has finished, and schedule it again."""
        if queue.concurrency.in_flight:
            self._extra_request_quota.add_usage(queue.account, -1)
            if queue.account in self._blocked_queues:
                self._unblock_queues(queue.account, 1)
        self.offer_queue(queue)

    def throttle_account(self, account: str, until: float) -> None:
        self._throttled_until[account] = until

    def retry_blocked_accounts(self, now: float) -> None:
        """Give waiting accounts the quota that other accounts have released, and end the expired throttles."""
        for account in list(self._blocked_queues):
            self._unblock_queues(account, max(self._extra_request_quota.get_available(account), 1))
        self._throttled_until = {account: until for account, until in self._throttled_until.items() if until > now}

    def _unblock_queues(self, account: str, count: int) -> None:
        blocked_queues = self._blocked_queues[account]
        for queue in list(itertools.islice(blocked_queues, count)):
            del blocked_queues[queue]
            self.offer_queue(queue)
        if not blocked_queues:
            del self._blocked_queues[account]

    def _admit_request(self, queue: EndpointQueue, now: float) -> bool:
        if queue.account in self._throttled_until:
            queue.rate_limiter.delay_until(self._throttled_until[queue.account])
        if (start_at := queue.rate_limiter.next_start_at) > now:
            self._rate_timers.schedule_item(queue, start_at)
            return False
        if queue.concurrency.in_flight:
            if self._extra_request_quota.get_available(queue.account) <= 0:
                self._blocked_queues.setdefault(queue.account, {})[queue] = None
                self._exhaustion_tracker.record_exhaustion(queue.account, "connections", now)
                return False
            self._extra_request_quota.add_usage(queue.account)
        return True
