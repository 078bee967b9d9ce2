"""One leased endpoint in a worker: when it may start a request, and when it needs more deliveries."""

import math
from urllib.parse import urlsplit

from hookctl.core.deliveries.outcome import Attempt
from hookctl.core.endpoints.endpoint import StoredEndpoint
from hookctl.core.formats import bodies, chat_limits
from hookctl.sender.scheduling.circuit_breaker import CircuitBreaker
from hookctl.sender.scheduling.concurrency_limiter import INITIAL_WINDOW, MIN_WINDOW, ConcurrencyLimiter
from hookctl.sender.scheduling.prefetch_buffer import PrefetchBuffer
from hookctl.sender.scheduling.quotas import FairShareQuota
from hookctl.sender.scheduling.rate_limiter import RateLimiter
from hookctl.store.queue.leases import DueEndpoint
from hookctl.store.queue.prefetch import PrefetchedDelivery, PrefetchRequest, ProbeOrder

_PROBE_COUNT = 4
_PREFETCH_WINDOW_COUNT = 16
_MAX_PREFETCH_COUNT = 1024
_PREFETCH_HORIZON_SECONDS = 2.0  # prefetch only deliveries that can start within this time
_SOCKET_BACKOFF_SECONDS = 0.2  # after the process runs out of sockets
_REFETCH_INTERVAL_SECONDS = 0.1  # how often a queue checks whether its stored retries have become due


class EndpointQueue:
    """Only the event loop reads and writes it."""

    def __init__(
        self, endpoint: StoredEndpoint, memory_quota: FairShareQuota, now: float, seconds_since_attempt: float
    ) -> None:
        self.id = endpoint.id
        self.account = endpoint.account
        self.endpoint = endpoint
        self.body_format = bodies.load_body_format(endpoint.settings.body)
        self.buffer = PrefetchBuffer(endpoint.account, memory_quota, now)
        self.concurrency = ConcurrencyLimiter(endpoint.settings.concurrency)
        self.rate_limiter = RateLimiter(_get_rate_limit(endpoint), now - max(seconds_since_attempt, 0))
        self.breaker = CircuitBreaker()
        self.is_retiring = False  # starts no more requests, and releases its lease when idle
        self.has_long_backlog = False  # the store had more due deliveries than the last fetch could take
        self.is_over_budget = False  # the last fetch found a body that exceeded the account's memory quota
        self.low_watermark = -1  # the number of prefetched deliveries at which to fetch more
        self._next_fetch_at = 0.0
        self._progressed_at = 0.0
        self._discarded_count = 0  # deliveries discarded since the last fetch because the queue stalled

    @property
    def is_idle(self) -> bool:
        return not self.buffer.held_ids

    def is_stalled(self, now: float) -> bool:
        """Return whether requests are in flight and none has started or finished within the prefetch horizon."""
        return self.concurrency.in_flight > 0 and now - self._progressed_at > _PREFETCH_HORIZON_SECONDS

    def needs_larger_window(self) -> bool:
        concurrency = self.concurrency
        demand = concurrency.in_flight + len(self.buffer.deliveries) + self._discarded_count
        return demand > concurrency.window < concurrency.max_window

    # Changes in the store

    def update_endpoint(self, endpoint: StoredEndpoint) -> None:
        """Apply a new revision of `endpoint`. Its deliveries may have been cancelled or rescheduled."""
        self.buffer.invalidate_deliveries()
        self.is_over_budget = False
        self.rate_limiter.set_rate(_get_rate_limit(endpoint))
        if endpoint.credentials.url != self.endpoint.credentials.url:
            self.concurrency.reset_window()
        self.concurrency.set_max_window(endpoint.settings.concurrency)
        self.body_format = bodies.load_body_format(endpoint.settings.body)
        self.endpoint = endpoint

    def mark_recorded(self, attempts: list[Attempt]) -> None:
        self.buffer.release_ids([attempt.delivery for attempt in attempts])
        if (halted_by := self.breaker.halted_by) and any(attempt is halted_by for attempt in attempts):
            self.breaker.halted_by = None

    def allow_fetch(self) -> None:
        """Let the next fetch start at once, because the store may have deliveries that the last one did not see."""
        self._next_fetch_at = 0.0

    def start_retiring(self) -> None:
        self.is_retiring = True
        self.buffer.discard_prefetched()

    # Prefetching

    def refresh_state(self, due: DueEndpoint, now: float) -> None:
        """Adopt the stored failure streak, and free the memory of deliveries that a stalled endpoint cannot start."""
        buffer = self.buffer
        if len(buffer.held_ids) == len(buffer.deliveries) + self.concurrency.in_flight:  # no attempt is unrecorded
            self.breaker.failure_streak = due.failure_streak
        if buffer.holds_all(due.waiting_count):
            self.has_long_backlog = False
        if buffer.deliveries and self.is_stalled(now) and now - buffer.added_at > _PREFETCH_HORIZON_SECONDS:
            self._discarded_count = len(buffer.deliveries)
            buffer.discard_prefetched()
            self.allow_fetch()

    def get_capacity(self, now: float) -> int:
        """Return how many more deliveries could start within the horizon."""
        if (
            self.is_retiring
            or self.breaker.halted_by
            or self.rate_limiter.next_start_at > now + _PREFETCH_HORIZON_SECONDS / 2
        ):
            return 0
        prefetched_count = len(self.buffer.deliveries)
        if self.is_stalled(now):
            return int(not prefetched_count and self.concurrency.has_free_slot())
        max_count = self._get_max_prefetch_count()
        if rate := self.rate_limiter.rate:
            max_count = int(min(max_count, rate * _PREFETCH_HORIZON_SECONDS / 2 + 1))
        return max(max_count - prefetched_count, 0)

    def create_fetch_request(self, due: DueEndpoint, now: float) -> PrefetchRequest | None:
        """Return a request for more deliveries, or None if the queue needs none now."""
        if now < self._next_fetch_at or not self._needs_refill(due):
            return None
        if not (capacity := self.get_capacity(now)):
            return None
        if self.breaker.is_open or due.has_single_probe:
            # Alternate the order, in case only the first probe starts before the pause.
            probe_order: ProbeOrder = "newest first" if due.failed_attempts % 2 else "oldest first"
            probe_count = 1 if due.has_single_probe else _PROBE_COUNT
            return PrefetchRequest(self.id, [], probe_count, probe_order) if self.is_idle else None
        return PrefetchRequest(self.id, list(self.buffer.held_ids), 1 if self.is_over_budget else capacity)

    def add_fetched(self, request: PrefetchRequest, deliveries: list[PrefetchedDelivery], now: float) -> None:
        if self.breaker.halted_by:
            return
        if request.probe_order:
            self.concurrency.set_window(_PROBE_COUNT)
        self.has_long_backlog = request.row_count >= request.row_limit or request.row_count > len(deliveries)
        self.is_over_budget = request.is_over_budget
        self._discarded_count = 0
        if deliveries:  # a queue whose body did not fit keeps its prefetch priority
            self.buffer.add_deliveries(deliveries, now)
        if not self.has_long_backlog:
            interval_seconds = _PREFETCH_HORIZON_SECONDS if self.is_stalled(now) else _REFETCH_INTERVAL_SECONDS
            self._next_fetch_at = now + interval_seconds

    def plan_review(self, due: DueEndpoint, now: float) -> float:
        """Set `low_watermark`, and return when the passing of time alone could change what the queue needs."""
        review_at = math.inf
        prefetched_count = len(self.buffer.deliveries)
        if prefetched_count:  # it may stall
            review_at = max(self._progressed_at, self.buffer.added_at) + _PREFETCH_HORIZON_SECONDS
        if not self._may_have_stored_deliveries(due):
            self.low_watermark = -1
        else:
            self.low_watermark = min(prefetched_count, self._get_refill_threshold()) * 2 // 3
            if self._needs_refill(due) and (self.concurrency.has_free_slot() or not self.is_stalled(now)):
                rate_limited_until = self.rate_limiter.next_start_at - _PREFETCH_HORIZON_SECONDS / 2
                review_at = min(review_at, max(self._next_fetch_at, rate_limited_until))
        return max(review_at, now + _REFETCH_INTERVAL_SECONDS)

    def _may_have_stored_deliveries(self, due: DueEndpoint) -> bool:
        # An idle queue that is due always fetches, so that it makes progress even if `waiting_count` is too low.
        return self.is_idle or not self.buffer.holds_all(due.waiting_count)

    def _needs_refill(self, due: DueEndpoint) -> bool:
        return (
            self._may_have_stored_deliveries(due)
            and len(self.buffer.deliveries) < self._get_refill_threshold()
            and self.endpoint.state == "enabled"
        )

    def _get_refill_threshold(self) -> int:
        return self._get_max_prefetch_count() // 2 if self.has_long_backlog else self.concurrency.window

    def _get_max_prefetch_count(self) -> int:
        return min(max(self.concurrency.window, INITIAL_WINDOW) * _PREFETCH_WINDOW_COUNT, _MAX_PREFETCH_COUNT)

    # Requests

    def start_request(self, now: float) -> PrefetchedDelivery:
        self.rate_limiter.record_start(now)
        self._progressed_at = now
        concurrency = self.concurrency
        concurrency.in_flight += 1
        if concurrency.in_flight > concurrency.peak_in_flight:
            concurrency.peak_in_flight = concurrency.in_flight
        return self.buffer.deliveries.popleft()

    def finish_request(self, delivery: PrefetchedDelivery, attempt: Attempt | None, now: float) -> None:
        """Update the window and the circuit breaker. `attempt` is None if no socket was available."""
        concurrency = self.concurrency
        concurrency.in_flight -= 1
        self.buffer.charge_bytes(-delivery.size)
        self._progressed_at = now
        if attempt is None:
            self.buffer.release_ids([delivery.delivery])
            concurrency.decrease_window(MIN_WINDOW, now)
            self.rate_limiter.delay_until(now + _SOCKET_BACKOFF_SECONDS)
            self.allow_fetch()
        elif (outcome := attempt.outcome).kind == "success":
            self.breaker.failure_streak = 0
        else:
            if self.breaker.record_failure(attempt):
                self.buffer.discard_prefetched()
            # Each request in flight may become a dead letter, so they count towards the breaker's threshold too.
            if outcome.kind == "final" and concurrency.window > self.breaker.remaining_failure_count:
                concurrency.decrease_window(max(self.breaker.remaining_failure_count, 1), now)
            if outcome.status_code in (None, 429):
                concurrency.record_overload(now - outcome.duration_ms / 1000, now)


def _get_rate_limit(endpoint: StoredEndpoint) -> float | None:
    return chat_limits.get_rate_limit(endpoint.settings, urlsplit(endpoint.credentials.url).hostname)
