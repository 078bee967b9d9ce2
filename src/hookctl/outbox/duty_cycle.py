"""Throttling a periodic task whose cost depends on the size of the application's table."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_IDLE_TO_WORK_RATIO = 30


class DutyCycleTimer:
    def __init__(self) -> None:
        self._due_at = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def delay_next_run(self, seconds: float) -> None:
        self._due_at = max(self._due_at, time.monotonic() + seconds)

    @contextmanager
    def measure_run(self) -> Iterator[None]:
        """Delay the next run in proportion to the duration of the block."""
        started_at = time.monotonic()
        yield
        self.delay_next_run(_IDLE_TO_WORK_RATIO * (time.monotonic() - started_at))
