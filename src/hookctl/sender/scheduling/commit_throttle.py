"""Collects finished attempts, so that under load many share one commit."""

import math

from hookctl.core.deliveries.outcome import Attempt
from hookctl.sender.config import WorkerConfig

_COMMIT_SECONDS_PER_ENDPOINT = 0.001  # each endpoint writes its own pages, regardless of its attempt count


class CommitThrottle:
    def __init__(self, config: WorkerConfig) -> None:
        self.attempts: list[Attempt] = []
        self._config = config
        self._committed_at = -math.inf
        self._interval_seconds = config.min_commit_interval_seconds

    def get_commit_time(self) -> float:
        return self._committed_at + self._interval_seconds if self.attempts else math.inf

    def take_attempts(self, now: float) -> list[Attempt]:
        """Return the attempts to commit now, if any."""
        if now < self.get_commit_time():
            return []
        attempts = self.attempts
        self.attempts = []
        self._committed_at = now
        interval_seconds = len({attempt.endpoint for attempt in attempts}) * _COMMIT_SECONDS_PER_ENDPOINT
        self._interval_seconds = min(
            max(interval_seconds, self._config.min_commit_interval_seconds), self._config.max_commit_interval_seconds
        )
        return attempts

    def reset_interval(self) -> None:
        """Use the minimum interval, because endpoints are waiting for the queues that a commit would free."""
        self._interval_seconds = self._config.min_commit_interval_seconds
