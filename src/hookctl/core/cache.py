"""A cache that is bounded by the total size of its values, for values whose size users choose."""

from collections.abc import Callable, Hashable


class SizeBoundedCache[K: Hashable, V]:
    """Evicts the oldest entries. It takes no lock, so it is safe across a fork and in a signal handler."""

    def __init__(self, max_size: int, get_size: Callable[[K, V], int]) -> None:
        self._max_size = max_size
        self._get_size = get_size
        self._entries: dict[K, V] = {}
        self._estimated_size = 0  # includes replaced entries, and is recomputed when it exceeds `max_size`
        self.get = self._entries.get

    def put(self, key: K, value: V) -> V:
        self._entries.pop(key, None)
        self._entries[key] = value
        self.record_growth(self._get_size(key, value))
        return value

    def record_growth(self, size: int) -> None:
        """Account for `size` that was added to a cached value."""
        self._estimated_size += size
        if self._estimated_size > self._max_size:
            self._evict_oldest()

    def _evict_oldest(self) -> None:
        """Shrink to half of `max_size`, which amortizes the scan. The newest entry is kept at any size."""
        sizes = [(key, self._get_size(key, value)) for key, value in self._entries.copy().items()]
        total_size = sum(size for _, size in sizes)
        for key, size in sizes[:-1]:
            if total_size <= self._max_size // 2:
                break
            self._entries.pop(key, None)
            total_size -= size
        self._estimated_size = total_size
