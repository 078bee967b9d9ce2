"""Spaces one endpoint's requests."""

_TOLERANCE_SECONDS = 0.01  # timers fire late, so the limiter may catch up by this much


class RateLimiter:
    __slots__ = ("next_start_at", "rate")

    def __init__(self, rate: float | None, last_start_at: float) -> None:
        """Allow `rate` requests a second, or any number if it is None. `last_start_at` may be another worker's."""
        self.rate = rate
        self.next_start_at = last_start_at + 1 / rate if rate else 0.0

    def set_rate(self, rate: float | None) -> None:
        if rate != self.rate:
            self.rate = rate
            self.next_start_at = 0.0

    def record_start(self, now: float) -> None:
        if self.rate:
            self.next_start_at = max(self.next_start_at, now - _TOLERANCE_SECONDS) + 1 / self.rate

    def delay_until(self, time: float) -> None:
        self.next_start_at = max(self.next_start_at, time)
