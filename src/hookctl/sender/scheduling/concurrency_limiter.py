"""Limits one endpoint's requests in flight with a window, which grows like TCP slow start."""

INITIAL_WINDOW = 4  # the maximum until a request has succeeded
MIN_WINDOW = 2


class ConcurrencyLimiter:
    __slots__ = ("_decreased_at", "in_flight", "max_window", "peak_in_flight", "speculative_window", "window")

    def __init__(self, max_window: int) -> None:
        self.max_window = max_window
        self.in_flight = 0
        self._decreased_at = 0.0
        self.reset_window()

    def reset_window(self) -> None:
        self.window = 1
        self.speculative_window = INITIAL_WINDOW  # the window may grow to this without a success
        self.peak_in_flight = 0  # approximates the number of open connections

    def set_max_window(self, max_window: int) -> None:
        self.max_window = max_window
        self.window = min(self.window, max_window)

    def set_window(self, window: int) -> None:
        self.window = min(window, self.max_window)

    def has_free_slot(self) -> bool:
        """Return whether another request could start without waiting for a response."""
        return self.in_flight < min(max(self.window, self.speculative_window), self.max_window)

    def decrease_window(self, window: int, now: float) -> None:
        self.window = min(window, self.window)
        self.speculative_window = MIN_WINDOW
        self._decreased_at = now

    def record_overload(self, started_at: float, now: float) -> None:
        """Halve the window, but only once for requests that were in flight together."""
        if started_at > self._decreased_at:
            self.decrease_window(max(self.window // 2, MIN_WINDOW), now)
