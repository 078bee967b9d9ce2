"""Measures the rate of new deliveries. At a high rate, reading and sending them in larger batches saves CPU time."""

import math

from hookctl.sender.config import WorkerConfig

_TIME_CONSTANT_SECONDS = 0.25  # of the exponential moving average
# The interval grows with the square of the rate, so that it adds latency only where CPU time becomes scarce.
_INTERVAL_SECONDS_PER_SQUARED_RATE = 2.5e-9  # 10 ms at 2,000 deliveries a second, and 40 ms at 4,000


class ArrivalMeter:
    def __init__(self, config: WorkerConfig, now: float) -> None:
        self._config = config
        self._rate = 0.0
        self._updated_at = now

    def record_arrivals(self, count: int, now: float) -> None:
        self._rate *= math.exp((self._updated_at - now) / _TIME_CONSTANT_SECONDS)
        self._rate += count / _TIME_CONSTANT_SECONDS
        self._updated_at = now

    def get_poll_interval(self) -> float:
        config = self._config
        seconds = self._rate**2 * _INTERVAL_SECONDS_PER_SQUARED_RATE
        return max(min(seconds, config.max_change_poll_interval_seconds), config.change_poll_interval_seconds)
