"""The scheduler's interface. It receives what happened, and returns what the worker should do next.

One step is `begin_step`, `apply_poll` and, if that returns a plan, `apply_fetch`. Between those calls, the worker
starts the requests of `take_ready` and reports each to `finish_request`.

A step reviews only the queues that changed: by a new delivery, a recorded attempt, a low buffer or a timer. Reading
new deliveries is a fast path that may miss some. The snapshot, which is taken less often, guarantees progress.
"""

import math
from collections.abc import Callable, Iterator

from hookctl.core.deliveries.outcome import Attempt, Outcome
from hookctl.core.endpoints.endpoint import StoredEndpoint
from hookctl.core.limits import SNAPSHOT_MAX_AGE_SECONDS
from hookctl.core.status import Limit
from hookctl.core.times import Clock
from hookctl.sender.config import WorkerConfig
from hookctl.sender.scheduling.arrival_meter import ArrivalMeter
from hookctl.sender.scheduling.commit_throttle import CommitThrottle
from hookctl.sender.scheduling.endpoint_queue import EndpointQueue
from hookctl.sender.scheduling.fetch_plan import (
    GUARANTEED_BYTES,
    FetchCandidate,
    FetchPlan,
    MemoryShare,
    get_memory_share,
)
from hookctl.sender.scheduling.handshake_limiter import HandshakeLimiter
from hookctl.sender.scheduling.leased_queues import LeasedQueues
from hookctl.sender.scheduling.messages import ChallengeResult, PollRequest, PollResult, Snapshot
from hookctl.sender.scheduling.quotas import (
    MAX_PREFETCH_BYTES,
    AdmissionController,
    FairShareQuota,
    QuotaExhaustionTracker,
    WorkerBudget,
)
from hookctl.sender.scheduling.round_robin import RoundRobin
from hookctl.sender.scheduling.timers import Timers
from hookctl.store.queue.leases import DueEndpoint
from hookctl.store.queue.prefetch import PrefetchedDelivery

_LEASE_VALIDITY_SECONDS = 2.0  # with an older snapshot, the worker may have been suspended and lost its leases
# A snapshot reads every due endpoint, so the interval between two grows with their number.
_SNAPSHOT_SECONDS_PER_QUEUE = 0.0002
_URGENT_SNAPSHOT_SECONDS_PER_QUEUE = 0.00003  # while an endpoint is waiting to be leased
_MAX_REFILL_DELAY_SECONDS = 0.025  # lets the queues that run low together share one fetch
_BASELINE_CPU_SECONDS = 200e-6
_BASELINE_CPU_SECONDS_PER_BYTE = 5e-9  # enough to start a request with an ordinary template
_CPU_PENALTY_MULTIPLIER = 9


class Scheduler:
    """Only the event loop calls it."""

    def __init__(
        self, budget: WorkerBudget, config: WorkerConfig, clock: Clock, is_busy: Callable[[], bool], *, is_once: bool
    ) -> None:
        """`is_busy` returns whether the CPU is saturated. With `is_once`, an idle queue's lease is not kept."""
        self.next_step_at = 0.0  # the latest time for the next step; a change in the store may start it earlier
        self.queues = LeasedQueues(budget)
        self._arrivals = ArrivalMeter(config, clock())
        self._config = config
        self._clock = clock
        self._is_busy = is_busy
        self._idle_lease_seconds = 0 if is_once else config.idle_lease_seconds
        self._exhaustion_tracker = QuotaExhaustionTracker()
        self._memory_quota = FairShareQuota(MAX_PREFETCH_BYTES, MAX_PREFETCH_BYTES // 2)
        self._round_robin = RoundRobin(budget, self._exhaustion_tracker, clock)
        self._handshakes = HandshakeLimiter(clock())
        self._commits = CommitThrottle(config)
        self._due: dict[str, DueEndpoint] = {}  # the latest stored state of each working queue that is due
        self._changed_queues: dict[EndpointQueue, None] = {}
        self._memory_waiters: dict[str, dict[EndpointQueue, None]] = {}  # by account
        self._review_timers = Timers[EndpointQueue]()
        self._challenge_results: list[ChallengeResult] = []
        self._has_rejections = False
        self._step_at = 0.0
        self._snapshot_at = -math.inf
        self._next_snapshot_at = 0.0

    @property
    def is_idle(self) -> bool:
        """Whether every request has finished and is recorded."""
        return all(queue.is_idle for queue in self.queues.by_id.values())

    @property
    def has_challenges(self) -> bool:
        return bool(self.queues.challenge_accounts or self._challenge_results)

    def list_limits(self) -> list[Limit]:
        return self._exhaustion_tracker.list_limits(self._clock())

    # Steps

    def begin_step(self, *, is_stopping: bool) -> PollRequest:
        """Return what the store should write and read now. It must eventually write all of it."""
        now = self._step_at = self._clock()
        self.next_step_at = math.inf
        if is_stopping:
            self.retire_all()
        closed_queues = self.queues.close_queues(now - self._idle_lease_seconds)
        for queue in closed_queues:
            self._clear_due(queue)
            self._memory_waiters.pop(queue.account, None)  # the others still have their timers
        attempts = self._commits.take_attempts(now)
        if self._has_rejections:
            self._deactivate_finishing_queues(attempts, now)
        challenge_results = self._challenge_results
        self._challenge_results = []
        # A write changes what is due, so a snapshot follows it.
        needs_snapshot = attempts or challenge_results or closed_queues or is_stopping or now >= self._next_snapshot_at
        admission = self.queues.create_admission() if needs_snapshot else None
        released_ids = [queue.id for queue in closed_queues]
        return PollRequest(attempts, challenge_results, released_ids, admission, self.queues.revisions, is_stopping)

    def apply_poll(self, request: PollRequest, result: PollResult) -> FetchPlan | None:
        """Apply the store's `result`, and return the deliveries to fetch, if any."""
        now = self._clock()
        self._mark_recorded(result.recorded, now)
        if result.snapshot and request.admission:
            self._apply_snapshot(result.snapshot, request.admission, result.due_cutoff, now)
        self._arrivals.record_arrivals(result.new_deliveries.count, now)
        needs_snapshot = result.new_deliveries.needs_snapshot
        for due, deliveries in result.new_deliveries.by_endpoint.values():
            needs_snapshot |= not self._add_new_deliveries(due, deliveries, now)
        if needs_snapshot:
            self._request_snapshot(_URGENT_SNAPSHOT_SECONDS_PER_QUEUE)
        elif not result.snapshot:  # it would find any change that is not a new delivery
            self._request_snapshot(_SNAPSHOT_SECONDS_PER_QUEUE)
        if self._due:  # dispatch stops when the snapshot becomes stale
            self._request_step(self._snapshot_at + self._config.active_poll_interval_seconds)
        plan = self._review_queues(result.due_cutoff, now)
        self._request_step(self._commits.get_commit_time())
        if self.queues.drained:
            self._request_step(now)
        return plan

    def apply_fetch(self, plan: FetchPlan, deliveries: dict[str, list[PrefetchedDelivery]]) -> None:
        now = self._clock()
        for request in plan.requests:
            queue = self.queues.by_id[request.endpoint]
            queue.add_fetched(request, deliveries.get(queue.id, []), now)
            self._offer_queue(queue)
            self._schedule_review(queue, self._due[queue.id], now)
        self._record_memory_exhaustion(plan, now)

    def get_poll_interval(self) -> float | None:
        """Return the seconds between checks for a change in the store, or None if nothing is due or unrecorded."""
        return self._arrivals.get_poll_interval() if self._due or self._commits.attempts else None

    def suspend_dispatch(self) -> None:
        """Start no request until the next snapshot, because a step has failed."""
        self._round_robin.allowed_until = self._next_snapshot_at = 0.0

    def retire_all(self) -> None:
        """Start no more requests, and record the remaining ones promptly."""
        self._commits.reset_interval()
        for queue in self.queues.by_id.values():
            self.queues.retire_queue(queue, self._clock())

    # Requests

    def take_ready(self) -> Iterator[tuple[EndpointQueue, PrefetchedDelivery]]:
        """Yield the requests to start now. The caller must pass each one's result to `finish_request`."""
        for queue, delivery in self._round_robin.take_ready():
            if len(queue.buffer.deliveries) == queue.low_watermark:
                self._request_refill(queue)
            yield queue, delivery

    def get_dispatch_delay(self) -> float:
        """Return the seconds until `take_ready` may yield more, unless a request or a step finishes first."""
        return self._round_robin.get_wait_seconds()

    def finish_request(
        self, queue: EndpointQueue, delivery: PrefetchedDelivery, revision: int, outcome: Outcome | None
    ) -> None:
        """Keep `outcome` for a later commit. It is None if the request was not sent because no socket was free."""
        if outcome is None:
            queue.finish_request(delivery, None, self._clock())
            self._request_refill(queue)
        else:
            attempt = Attempt(
                delivery.delivery,
                queue.id,
                delivery.event,
                delivery.type,
                delivery.attempt_count + 1,
                revision,
                outcome,
            )
            queue.finish_request(delivery, attempt, self._clock())
            self._commits.attempts.append(attempt)
            if len(self._commits.attempts) == 1:
                self._request_step(self._commits.get_commit_time())
            if queue.low_watermark == 0 and not queue.buffer.deliveries:  # if it had stalled, it has no review timer
                self._changed_queues[queue] = None
            # Adding 1 for each success doubles the window every round trip (slow start).
            if outcome.kind == "success" and queue.needs_larger_window() and self._handshakes.acquire_connection(queue):
                queue.concurrency.window += 1
        self._round_robin.release_request(queue)

    def charge_cpu_time(self, delivery: PrefetchedDelivery, account: str, seconds: float) -> None:
        """Throttle `account` in proportion to the CPU `seconds` above the baseline, if other accounts have work."""
        baseline = _BASELINE_CPU_SECONDS + (delivery.size - delivery.render_size) * _BASELINE_CPU_SECONDS_PER_BYTE
        if seconds > baseline and len(self._handshakes.due_counts) > 1:
            self._round_robin.throttle_account(account, self._clock() + (seconds - baseline) * _CPU_PENALTY_MULTIPLIER)

    def finish_challenge(self, endpoint: StoredEndpoint, result: ChallengeResult | None) -> None:
        """Keep `result` for the next step. It is None if the challenge was not sent."""
        self.queues.end_challenge(endpoint)
        if result:
            self._challenge_results.append(result)
        self._request_step(self._clock())

    # What the store reported

    def _mark_recorded(self, attempts: list[Attempt], now: float) -> None:
        attempts_by_endpoint: dict[str, list[Attempt]] = {}
        for attempt in attempts:
            attempts_by_endpoint.setdefault(attempt.endpoint, []).append(attempt)
        for endpoint_id, endpoint_attempts in attempts_by_endpoint.items():
            (queue := self.queues.by_id[endpoint_id]).mark_recorded(endpoint_attempts)
            self._mark_changed(queue)
            if any(attempt.is_exempt for attempt in endpoint_attempts):
                self.queues.retire_queue(queue, now)  # so that a worker on another host can probe it

    def _apply_snapshot(
        self, snapshot: Snapshot, admission: AdmissionController, due_cutoff: float, now: float
    ) -> None:
        """Open, update and stop queues to match `snapshot`. A queue that is no longer due stops, for any reason."""
        queues = self.queues
        for endpoint in snapshot.endpoints:
            queues.revisions[endpoint.id] = endpoint.revision
            if queue := queues.by_id.get(endpoint.id):
                queue.update_endpoint(endpoint)
            else:
                queue = EndpointQueue(endpoint, self._memory_quota, now, due_cutoff - endpoint.health.last_attempt_at)
                queues.add_queue(queue, now)
                self._handshakes.charge_first_connection()
            self._mark_changed(queue)
        for endpoint in snapshot.challenge_endpoints:
            queues.begin_challenge(endpoint)
        leased = {due.id: due for due in snapshot.leased if queues.revisions.get(due.id, -1) >= due.revision}
        for endpoint_id in self._due.keys() - leased.keys():
            (queue := queues.by_id[endpoint_id]).buffer.discard_prefetched()
            self._clear_due(queue)
            self._mark_changed(queue)
            if queue.is_idle and queues.deactivate_queue(queue, now):
                admission.queue_quota.add_usage(queue.account, -1)
        for due in [due for due in leased.values() if due != self._due.get(due.id)]:
            queue = queues.by_id[due.id]
            if not queues.is_working(queue) and not admission.admit_queue(queue.account, due.failed_attempts > 0):
                queues.retire_queue(queue, now)  # release the lease, so that it competes with the other candidates
            self._set_due(queue, due, now)
            self._mark_changed(queue)
        self._rebalance_resources(snapshot, admission, now)
        self._schedule_next_snapshot(snapshot, admission, now)

    def _rebalance_resources(self, snapshot: Snapshot, admission: AdmissionController, now: float) -> None:
        """Move queues and connections to the endpoints and the workers that are waiting for them."""
        self._has_rejections = bool(admission.rejections)
        if self._has_rejections:
            self._commits.reset_interval()
            self.queues.preempt_queues(admission, now)
            for account, _ in admission.rejections:
                self._exhaustion_tracker.record_exhaustion(account, "lanes", now)
        is_busy = self._is_busy()
        if snapshot.excess_count > 0 and not snapshot.unleased_count:
            self.queues.shed_queues(snapshot.excess_count, now, is_busy=is_busy)
        is_busy = is_busy or snapshot.unleased_count > admission.rejections.total()  # those need a first connection
        for queue in self._handshakes.replenish_tokens(now, is_busy=is_busy):
            self._offer_queue(queue)
        self._round_robin.retry_blocked_accounts(now)

    def _schedule_next_snapshot(self, snapshot: Snapshot, admission: AdmissionController, now: float) -> None:
        config = self._config
        self._snapshot_at = now
        self._round_robin.allowed_until = min(
            now + SNAPSHOT_MAX_AGE_SECONDS, snapshot.taken_at + _LEASE_VALIDITY_SECONDS
        )
        self._next_snapshot_at = math.inf
        self._advance_snapshot_time(_SNAPSHOT_SECONDS_PER_QUEUE)
        if snapshot.endpoints and snapshot.unleased_count > admission.rejections.total():  # more leases to claim
            self._request_snapshot(_URGENT_SNAPSHOT_SECONDS_PER_QUEUE)
        elif (due_seconds := snapshot.next_due_seconds) is not None and due_seconds <= 0:
            # The endpoint may be paused or leased to another worker, and a pause ends without a change in the store.
            self._request_step(now + 2 * config.active_poll_interval_seconds)
        else:
            self._request_step(now + min(due_seconds or math.inf, config.idle_poll_interval_seconds))

    def _add_new_deliveries(self, due: DueEndpoint, deliveries: list[PrefetchedDelivery], now: float) -> bool:
        """Buffer a healthy endpoint's new `deliveries`. Return False if its queue needs a snapshot first."""
        queues = self.queues
        if queues.revisions.get(due.id) != due.revision:
            return False
        queue = queues.by_id[due.id]
        if not (queues.is_working(queue) or queues.has_free_quota(queue.account)):
            return False
        self._set_due(queue, due, now)
        buffer = queue.buffer
        deliveries = [delivery for delivery in deliveries if delivery.delivery not in buffer.held_ids]
        # If the store has other deliveries too, fetch instead, so that the oldest goes first.
        if deliveries and buffer.holds_all(due.waiting_count - len(deliveries)) and not queue.breaker.is_open:
            deliveries = deliveries[: queue.get_capacity(now)]
            if (
                queue.body_format
                or buffer.byte_count + sum([delivery.size for delivery in deliveries]) > GUARANTEED_BYTES
            ):
                deliveries = self._get_memory_share(queue, due).select_deliveries(deliveries, self._memory_quota)
            if deliveries:
                buffer.add_deliveries(deliveries, now)
                self._offer_queue(queue)
        if not buffer.holds_all(due.waiting_count):
            self._mark_changed(queue)
        elif queue.concurrency.in_flight + len(buffer.deliveries) > queue.concurrency.window:  # some could stall
            self._schedule_review(queue, due, now)
        return True

    def _review_queues(self, due_cutoff: float, now: float) -> FetchPlan | None:
        """Review the queues that changed or whose timer expired, and plan their fetches."""
        changed_queues = self._changed_queues | dict.fromkeys(self._review_timers.pop_expired(now))
        self._changed_queues = {}
        if self._memory_waiters:  # they go before a queue of their account that has just freed memory
            for account in {queue.account for queue in changed_queues}:
                changed_queues |= self._memory_waiters.pop(account, {})
        candidates = []
        for queue in changed_queues:
            due = self._due.get(queue.id)
            if self.queues.by_id.get(queue.id) is not queue:  # it was closed
                continue
            if queue.is_retiring:
                self.queues.retire_queue(queue, now)
            elif due:
                queue.refresh_state(due, now)
                if request := queue.create_fetch_request(due, now):
                    candidates.append(FetchCandidate(queue, request, self._get_memory_share(queue, due)))
                self._schedule_review(queue, due, now)  # in case no fetch follows
            elif queue.is_idle:
                self.queues.deactivate_queue(queue, now)
        if not candidates:
            return None
        plan = FetchPlan(candidates, self._memory_quota, due_cutoff)
        for queue in plan.deferred_queues:
            self._changed_queues[queue] = None
            self._request_step(now)
        self._record_memory_exhaustion(plan, now)
        return plan if plan.requests else None

    def _get_memory_share(self, queue: EndpointQueue, due: DueEndpoint) -> MemoryShare:
        return get_memory_share(queue, self._handshakes.due_counts[queue.account], is_failing=due.failed_attempts > 0)

    def _record_memory_exhaustion(self, plan: FetchPlan, now: float) -> None:
        for account in plan.over_budget_accounts:
            self._exhaustion_tracker.record_exhaustion(account, "memory", now)

    def _deactivate_finishing_queues(self, attempts: list[Attempt], now: float) -> None:
        """Free the quota of the queues that `attempts` drain, so that the step that records them can claim others."""
        for endpoint_id in {attempt.endpoint for attempt in attempts}:
            queue = self.queues.by_id[endpoint_id]
            has_work = queue.concurrency.in_flight or queue.buffer.deliveries or queue.has_long_backlog
            if not has_work and self.queues.deactivate_queue(queue, now):
                self._clear_due(queue)

    # State changes

    def _set_due(self, queue: EndpointQueue, due: DueEndpoint, now: float) -> None:
        if due.id not in self._due:
            self.queues.activate_queue(queue, now)
            self._handshakes.adjust_due_count(queue, 1)
        self._due[due.id] = due
        self.queues.set_failing(queue, due.failed_attempts > 0)

    def _clear_due(self, queue: EndpointQueue) -> None:
        if self._due.pop(queue.id, None):
            self._handshakes.adjust_due_count(queue, -1)

    def _mark_changed(self, queue: EndpointQueue) -> None:
        queue.allow_fetch()
        self._changed_queues[queue] = None

    def _schedule_review(self, queue: EndpointQueue, due: DueEndpoint, now: float) -> None:
        self._review_timers.schedule_item(queue, queue.plan_review(due, now))
        if queue.is_over_budget:
            self._memory_waiters.setdefault(queue.account, {})[queue] = None

    def _offer_queue(self, queue: EndpointQueue) -> None:
        """Schedule `queue`, after opening its window as far as it may go without a success."""
        concurrency = queue.concurrency
        while (
            concurrency.window < concurrency.speculative_window
            and queue.needs_larger_window()
            and self._handshakes.acquire_connection(queue)
        ):
            concurrency.window += 1
        self._round_robin.offer_queue(queue)

    def _request_refill(self, queue: EndpointQueue) -> None:
        self._changed_queues[queue] = None
        self._request_step(self._step_at + min(len(self._due) * _SNAPSHOT_SECONDS_PER_QUEUE, _MAX_REFILL_DELAY_SECONDS))

    def _advance_snapshot_time(self, seconds_per_queue: float) -> None:
        """Move the time from which a step takes a snapshot earlier, without requesting that step."""
        interval_seconds = min(len(self._due) * seconds_per_queue, self._config.active_poll_interval_seconds)
        self._next_snapshot_at = min(self._next_snapshot_at, self._snapshot_at + interval_seconds)

    def _request_snapshot(self, seconds_per_queue: float) -> None:
        self._advance_snapshot_time(seconds_per_queue)
        self._request_step(self._next_snapshot_at)

    def _request_step(self, time: float) -> None:
        self.next_step_at = min(self.next_step_at, time)
