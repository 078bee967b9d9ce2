"""A heap of timers, with at most one for each item."""

import heapq
import itertools
import math
from collections.abc import Hashable, Iterator


class Timers[Item: Hashable]:
    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Item]] = []
        self._times: dict[Item, float] = {}
        self._sequence = itertools.count()

    def schedule_item(self, item: Item, time: float) -> None:
        """Set the timer of `item` to `time`, unless it already expires earlier."""
        if time < self._times.get(item, math.inf):
            self._times[item] = time
            heapq.heappush(self._heap, (time, next(self._sequence), item))

    def get_next_time(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    def pop_expired(self, now: float) -> Iterator[Item]:
        while self._heap and self._heap[0][0] <= now:
            time, _, item = heapq.heappop(self._heap)
            if self._times.get(item) == time:
                del self._times[item]
                yield item
