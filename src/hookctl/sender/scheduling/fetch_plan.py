"""Which endpoint queues fetch in one step, and how many bytes of bodies each may keep."""

from collections import Counter
from typing import NamedTuple

from hookctl.core.formats.bodies import BodyFormat
from hookctl.sender.scheduling.endpoint_queue import EndpointQueue
from hookctl.sender.scheduling.quotas import MAX_PREFETCH_BYTES, FairShareQuota
from hookctl.store.queue.prefetch import PrefetchedDelivery, PrefetchRequest

GUARANTEED_BYTES = 16 * 1024  # for every queue, so that small events never wait for large ones

_MAX_ROWS_PER_STEP = 4096  # keeps steps short
_TYPICAL_ROW_COUNT = 4  # the estimate for a queue with no known backlog
_MAX_ACCOUNT_BYTES = MAX_PREFETCH_BYTES * 2 // 5  # the largest quota that one account can reach


class MemoryShare(NamedTuple):
    """One queue's use of memory, and its limit. It is a copy, so the store thread can read it."""

    account: str
    used_bytes: int
    max_bytes: int
    is_failing: bool
    body_format: BodyFormat | None

    def get_available_bytes(self, quota: FairShareQuota) -> int:
        """Return the account's free quota. A failing endpoint gets less, to leave memory for the account's others."""
        return quota.get_available(self.account) - (quota.get_usage(self.account) if self.is_failing else 0)

    def select_deliveries(
        self, deliveries: list[PrefetchedDelivery], quota: FairShareQuota
    ) -> list[PrefetchedDelivery]:
        """Return the first `deliveries` that fit, plus one so that no body is too large to send."""
        max_bytes = min(self.max_bytes - self.used_bytes, self.get_available_bytes(quota))
        selected_bytes = 0
        for index, delivery in enumerate(deliveries):
            if self.body_format:
                delivery.render_size = self.body_format.estimate_size(delivery.size)
                delivery.size += delivery.render_size
            if selected_bytes >= max_bytes and self.used_bytes + selected_bytes + delivery.size > GUARANTEED_BYTES:
                return deliveries[:index]
            selected_bytes += delivery.size
        return deliveries


def get_memory_share(queue: EndpointQueue, account_queue_count: int, *, is_failing: bool) -> MemoryShare:
    max_bytes = max(_MAX_ACCOUNT_BYTES // (account_queue_count + 1), GUARANTEED_BYTES)
    return MemoryShare(queue.account, queue.buffer.byte_count, max_bytes, is_failing, queue.body_format)


class FetchCandidate(NamedTuple):
    queue: EndpointQueue
    request: PrefetchRequest
    share: MemoryShare


class FetchPlan:
    """The event loop creates it, and does not use it while the store thread fetches."""

    def __init__(self, candidates: list[FetchCandidate], memory_quota: FairShareQuota, due_cutoff: float) -> None:
        self.due_cutoff = due_cutoff
        self.requests: list[PrefetchRequest] = []
        self.deferred_queues: list[EndpointQueue] = []  # for the next step
        self.over_budget_accounts: set[str] = set()
        self._memory_quota = memory_quota.copy()
        self._shares: dict[str, MemoryShare] = {}
        row_count = 0
        for queue, request, share in _order_round_robin(candidates):
            if row_count >= _MAX_ROWS_PER_STEP:
                self.deferred_queues.append(queue)
            elif queue.is_over_budget and share.get_available_bytes(memory_quota) <= 0:
                self.over_budget_accounts.add(queue.account)
            elif share.used_bytes < share.max_bytes:
                self.requests.append(request)
                self._shares[queue.id] = share
                row_count += request.row_limit if queue.has_long_backlog else _TYPICAL_ROW_COUNT

    def select_deliveries(
        self, request: PrefetchRequest, deliveries: list[PrefetchedDelivery]
    ) -> list[PrefetchedDelivery]:
        """Return those of `deliveries` whose bodies the store should read."""
        share = self._shares[request.endpoint]
        selected = share.select_deliveries(deliveries, self._memory_quota)
        request.row_count = len(deliveries)
        if deliveries and not selected and share.get_available_bytes(self._memory_quota) <= 0:
            request.is_over_budget = True
            self.over_budget_accounts.add(share.account)
        self._memory_quota.add_usage(share.account, sum([delivery.size for delivery in selected]))
        return selected


def _order_round_robin(candidates: list[FetchCandidate]) -> list[FetchCandidate]:
    """Order empty queues first, then round-robin by account, least recently prefetched first."""
    account_counts: Counter[str] = Counter()

    def get_sort_key(candidate: FetchCandidate) -> tuple[bool, int]:
        account_counts[candidate.queue.account] += 1
        return bool(candidate.queue.buffer.deliveries), account_counts[candidate.queue.account]

    return sorted(sorted(candidates, key=lambda candidate: candidate.queue.buffer.added_at), key=get_sort_key)
