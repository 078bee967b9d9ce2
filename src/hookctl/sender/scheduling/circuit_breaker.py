"""A worker's copy of one endpoint's circuit breaker, which also counts the failures that are not yet recorded."""

from hookctl.core.deliveries.health import BREAKER_THRESHOLD
from hookctl.core.deliveries.outcome import Attempt


class CircuitBreaker:
    __slots__ = ("failure_streak", "halted_by")

    def __init__(self) -> None:
        self.failure_streak = 0
        # No request starts until this attempt is recorded, after which the store says how long the pause lasts.
        self.halted_by: Attempt | None = None

    @property
    def is_open(self) -> bool:
        return self.failure_streak >= BREAKER_THRESHOLD

    @property
    def remaining_failure_count(self) -> int:
        return BREAKER_THRESHOLD - self.failure_streak

    def record_failure(self, attempt: Attempt) -> bool:
        """Count the failed `attempt`, and return whether it halts the endpoint."""
        outcome = attempt.outcome
        self.failure_streak += outcome.counts_for_breaker
        if should_halt := outcome.is_gone or outcome.pauses_endpoint or self.is_open:
            self.halted_by = attempt
        return should_halt
