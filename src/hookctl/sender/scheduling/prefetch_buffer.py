"""The deliveries of one endpoint that a worker holds: prefetched, in flight, or finished but not yet recorded."""

from collections import deque

from hookctl.sender.scheduling.quotas import FairShareQuota
from hookctl.store.queue.prefetch import PrefetchedDelivery


class PrefetchBuffer:
    __slots__ = (
        "_account",
        "_memory_quota",
        "_unverified_ids",
        "added_at",
        "added_count",
        "byte_count",
        "deliveries",
        "held_ids",
    )

    def __init__(self, account: str, memory_quota: FairShareQuota, now: float) -> None:
        self.deliveries: deque[PrefetchedDelivery] = deque()  # prefetched, oldest first
        self.held_ids: set[str] = set()
        self.byte_count = 0  # of bodies that are prefetched or in flight
        self.added_at = now
        self.added_count = 0
        self._unverified_ids: set[str] = set()  # held under an older revision, so they may have been cancelled
        self._account = account
        self._memory_quota = memory_quota

    def holds_all(self, waiting_count: int) -> bool:
        """Return whether the buffer holds all `waiting_count` stored deliveries, or False if that is unknown."""
        return waiting_count <= len(self.held_ids) and not self._unverified_ids

    def add_deliveries(self, deliveries: list[PrefetchedDelivery], now: float) -> None:
        byte_count = 0
        for delivery in deliveries:
            self.held_ids.add(delivery.delivery)
            byte_count += delivery.size
        self.deliveries += deliveries
        self.added_at = now
        self.added_count += len(deliveries)
        self.charge_bytes(byte_count)

    def charge_bytes(self, byte_count: int) -> None:
        self.byte_count += byte_count
        self._memory_quota.add_usage(self._account, byte_count)

    def release_ids(self, delivery_ids: list[str]) -> None:
        """Stop holding `delivery_ids`, which were recorded or never sent."""
        self.held_ids.difference_update(delivery_ids)
        if self._unverified_ids:
            self._unverified_ids.difference_update(delivery_ids)

    def discard_prefetched(self) -> None:
        if self.deliveries:
            self.release_ids([delivery.delivery for delivery in self.deliveries])
            self.charge_bytes(-sum([delivery.size for delivery in self.deliveries]))
            self.added_count -= len(self.deliveries)
            self.deliveries.clear()

    def invalidate_deliveries(self) -> None:
        """Discard the prefetched deliveries and mark the other held ids as unverified, after a new revision."""
        self.discard_prefetched()
        self._unverified_ids = self.held_ids.copy()
