"""The life cycle of a worker's endpoint queues, and their division between accounts.

A queue is *idle* while it holds only a lease. It is *working*, and uses its account's quota, from when its endpoint
is due until its last attempt is recorded. A *retiring* queue starts nothing more, and is closed when it has drained.
"""

from collections import Counter, OrderedDict

from hookctl.core.endpoints.endpoint import StoredEndpoint
from hookctl.sender.scheduling.endpoint_queue import EndpointQueue
from hookctl.sender.scheduling.quotas import AdmissionController, WorkerBudget, create_quota

_TIME_SLICE_SECONDS = 2.0  # before a queue can be preempted for waiting endpoints
_MIN_OVERLOAD_QUEUES = 100
_MAX_IDLE_QUEUES = 10_000


class LeasedQueues:
    def __init__(self, budget: WorkerBudget) -> None:
        self.by_id: dict[str, EndpointQueue] = {}
        self.revisions: dict[str, int] = {}
        self.challenge_accounts: dict[str, str] = {}  # by endpoint id; a challenge uses the quota as a queue does
        self.drained: dict[EndpointQueue, None] = {}  # retiring queues that can be closed
        self._max_failing_queues = budget.max_failing_queues
        self._quota = create_quota(budget.max_queues)
        self._working_since: dict[EndpointQueue, float] = {}  # oldest first
        self._idle_since: OrderedDict[EndpointQueue, float] = OrderedDict()  # oldest first
        self._failing: set[EndpointQueue] = set()  # working queues whose last recorded attempt failed

    def add_queue(self, queue: EndpointQueue, now: float) -> None:
        """Add `queue` as working, because it was admitted when its lease was claimed."""
        self.by_id[queue.id] = queue
        self.activate_queue(queue, now)

    def is_working(self, queue: EndpointQueue) -> bool:
        return queue in self._working_since

    def has_free_quota(self, account: str) -> bool:
        return self._quota.get_available(account) > 0

    def set_failing(self, queue: EndpointQueue, is_failing: bool) -> None:
        if is_failing:
            self._failing.add(queue)
        else:
            self._failing.discard(queue)

    def activate_queue(self, queue: EndpointQueue, now: float) -> None:
        if queue not in self._working_since:
            self._idle_since.pop(queue, None)
            self._working_since[queue] = now
            self._quota.add_usage(queue.account)

    def deactivate_queue(self, queue: EndpointQueue, now: float) -> bool:
        """Free the quota of `queue` unless it is retiring or already idle, and return whether it was freed."""
        if queue.is_retiring or self._working_since.pop(queue, None) is None:
            return False
        self._idle_since[queue] = now
        self._failing.discard(queue)
        self._quota.add_usage(queue.account, -1)
        return True

    def retire_queue(self, queue: EndpointQueue, now: float) -> None:
        self.activate_queue(queue, now)
        queue.start_retiring()
        if queue.is_idle:
            self.drained[queue] = None

    def close_queues(self, idle_cutoff: float) -> list[EndpointQueue]:
        """Close and return the drained queues, and those that have been idle since `idle_cutoff`."""
        closed_queues = list(self.drained)
        self.drained.clear()
        for queue in closed_queues:
            del self._working_since[queue]
            self._failing.discard(queue)
            self._quota.add_usage(queue.account, -1)
        while self._idle_since:
            queue, idle_since = next(iter(self._idle_since.items()))
            if not queue.is_idle or (idle_since > idle_cutoff and len(self._idle_since) <= _MAX_IDLE_QUEUES):
                break
            del self._idle_since[queue]
            closed_queues.append(queue)
        for queue in closed_queues:
            del self.by_id[queue.id], self.revisions[queue.id]
        return closed_queues

    def begin_challenge(self, endpoint: StoredEndpoint) -> None:
        self.challenge_accounts[endpoint.id] = endpoint.account
        self._quota.add_usage(endpoint.account)

    def end_challenge(self, endpoint: StoredEndpoint) -> None:
        self._quota.add_usage(self.challenge_accounts.pop(endpoint.id), -1)

    def create_admission(self) -> AdmissionController:
        failing_quota = create_quota(self._max_failing_queues)
        failing_counts = Counter([*(queue.account for queue in self._failing), *self.challenge_accounts.values()])
        for account, count in failing_counts.items():
            # Cap the usage, so that queues that started failing after admission cost no other account its quota.
            while count and (available := failing_quota.get_available(account)) > 0:
                failing_quota.add_usage(account, added_count := min(count, available))
                count -= added_count
        return AdmissionController(self._quota.copy(), failing_quota, set(self.challenge_accounts))

    def preempt_queues(self, admission: AdmissionController, now: float) -> None:
        """Retire queues for rejected endpoints: those of the same account, and of accounts with higher usage."""
        for is_failing, quota in ((False, admission.queue_quota), (True, admission.failing_quota)):
            if not (waiting_counts := admission.count_rejections(is_failing=is_failing)):
                continue
            shortfall = waiting_counts.total()
            min_usage = min(map(quota.get_usage, waiting_counts))
            progressing = [queue for queue in self._working_since if not queue.is_stalled(now)]
            for queue in sorted(progressing, key=lambda queue: not queue.is_retiring):
                if shortfall <= 0 or (self._working_since[queue] > now - _TIME_SLICE_SECONDS and not queue.is_retiring):
                    break
                is_blocking = (
                    queue in self._failing or not is_failing or admission.queue_quota.get_available(queue.account) <= 0
                )
                if is_blocking and (queue.account in waiting_counts or quota.get_usage(queue.account) > min_usage):
                    self.retire_queue(queue, now)
                    shortfall -= 1

    def shed_queues(self, count: int, now: float, *, is_busy: bool) -> None:
        """Release up to `count` queues to other workers, lowest latency first, because those drain fastest.

        A move costs a handshake, so a queue with a short backlog moves only from a worker far above its fair share.
        """
        healthy = [queue for queue in self._working_since if queue not in self._failing]
        count -= sum(queue.is_retiring for queue in healthy)
        is_overloaded = is_busy and count > len(healthy) * 2 // 5 and count > _MIN_OVERLOAD_QUEUES
        movable = [queue for queue in healthy if not queue.is_retiring and (queue.has_long_backlog or is_overloaded)]
        for queue in sorted(movable, key=lambda queue: queue.endpoint.health.latency_ms)[: max(count, 0)]:
            self.retire_queue(queue, now)
