"""A worker's resource budget, its division between accounts, and admission of endpoint queues."""

import copy
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Self

from hookctl.core.status import BudgetResource, Limit
from hookctl.store.queue.leases import Candidate

MAX_PREFETCH_BYTES = 160 * 1024 * 1024  # of bodies that are prefetched or in flight
MAX_CLAIMS_PER_STEP = 1024

_RESERVED_DESCRIPTOR_COUNT = 40  # for the store, the event loop and the standard streams
_QUOTA_MULTIPLIER = 4
_EXHAUSTION_SECONDS = 2.0  # exhaustion is reported after this duration, and expires this long after it ends
_MAX_REPORTED_LIMITS = 5


class FairShareQuota:
    """A resource that accounts share, and that cannot be preempted.

    To prevent exhaustion, an account may use at most `_QUOTA_MULTIPLIER` times the free amount. `reserve` is excluded
    from that, and goes only to accounts with almost no usage, so it takes hundreds of them to exhaust it.
    """

    def __init__(self, total: int, reserve: int) -> None:
        self.free = total
        self._reserve = max(reserve, 1)
        self._guaranteed = max(reserve // 128, 1)
        self._usage: dict[str, int] = {}

    def get_usage(self, account: str) -> int:
        return self._usage.get(account, 0)

    def get_available(self, account: str) -> int:
        """Return the additional amount that `account` may use."""
        usage = self._usage.get(account, 0)
        free = self.free
        available = (_QUOTA_MULTIPLIER * (free - self._reserve) - usage) // (_QUOTA_MULTIPLIER + 1)
        if usage >= self._guaranteed:
            return available
        return max(available, min(-(-self._guaranteed * free // self._reserve), self._guaranteed) - usage)

    def add_usage(self, account: str, amount: int = 1) -> None:
        """Add `amount` to the usage of `account`. A negative `amount` releases it."""
        self.free -= amount
        if usage := self._usage.pop(account, 0) + amount:
            self._usage[account] = usage

    def copy(self) -> Self:
        duplicate = copy.copy(self)
        duplicate._usage = self._usage.copy()
        return duplicate


class WorkerBudget:
    """Divides the file descriptors. Requests get half, since each may race IPv4 and IPv6; idle connections a third."""

    def __init__(self, descriptor_count: int) -> None:
        descriptor_count = max(descriptor_count - _RESERVED_DESCRIPTOR_COUNT, 24)
        self.max_idle_connections = descriptor_count // 3
        self.max_queues = descriptor_count // 2 * 3 // 8  # each queue can always have one request in flight
        self.max_extra_requests = descriptor_count // 2 - self.max_queues
        self.max_failing_queues = self.max_queues // 3


def create_quota(total: int) -> FairShareQuota:
    return FairShareQuota(total, total // 4)


class QuotaExhaustionTracker:
    """Tracks which accounts are waiting for which resource."""

    def __init__(self) -> None:
        self._periods: dict[tuple[str, BudgetResource], tuple[float, float]] = {}

    def record_exhaustion(self, account: str, resource: BudgetResource, now: float) -> None:
        self._periods[account, resource] = self._periods.get((account, resource), (now,))[0], now

    def list_limits(self, now: float) -> list[Limit]:
        """List the resources that have been exhausted for `_EXHAUSTION_SECONDS`, oldest first."""
        self._periods = {key: period for key, period in self._periods.items() if period[1] > now - _EXHAUSTION_SECONDS}
        return [Limit(*key) for key, (first, last) in self._periods.items() if last - first >= _EXHAUSTION_SECONDS][
            :_MAX_REPORTED_LIMITS
        ]


class AdmissionController:
    """Decides which endpoints get a queue. Failing endpoints and challenges get at most a third of the queues.

    It holds one step's copy of the quotas. The store thread writes it during the poll, and the event loop afterwards.
    """

    def __init__(
        self, queue_quota: FairShareQuota, failing_quota: FairShareQuota, challenged_ids: Collection[str]
    ) -> None:
        self.queue_quota = queue_quota
        self.failing_quota = failing_quota
        self._challenged_ids = challenged_ids
        self.rejections: Counter[tuple[str, bool]] = Counter()  # by (account, is failing)

    def admit_queue(self, account: str, is_failing: bool) -> bool:
        if self.queue_quota.get_available(account) <= 0 or (
            is_failing and self.failing_quota.get_available(account) <= 0
        ):
            self.rejections[account, is_failing] += 1
            return False
        self.queue_quota.add_usage(account)
        self.failing_quota.add_usage(account, is_failing)
        return True

    def count_rejections(self, *, is_failing: bool) -> Counter[str]:
        return Counter({account: count for (account, kind), count in self.rejections.items() if kind == is_failing})

    def select_candidates(self, candidates: Iterable[Candidate], max_healthy_count: int) -> list[str]:
        selected_ids: list[str] = []
        for endpoint_id, account, is_failing in candidates:
            if len(selected_ids) == MAX_CLAIMS_PER_STEP:
                break
            is_eligible = (is_failing or max_healthy_count > 0) and endpoint_id not in self._challenged_ids
            if is_eligible and self.admit_queue(account, bool(is_failing)):
                selected_ids.append(endpoint_id)
                max_healthy_count -= not is_failing
        return selected_ids
