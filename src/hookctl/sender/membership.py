"""Worker membership: heartbeats, failure detection of peers, and the fair share of due endpoints."""

import math
import os
import time

from hookctl.core.deliveries.log_events import LogEvent
from hookctl.core.status import Limit
from hookctl.sender.config import WorkerConfig
from hookctl.store.db.database import Database
from hookctl.store.queue import leases
from hookctl.store.queue.leases import Peer, QueueSnapshot


class Membership:
    def __init__(self, mode: str, sibling_count: int, config: WorkerConfig) -> None:
        """`sibling_count` workers were started together. Their shares are reserved for one heartbeat interval."""
        self.id = int.from_bytes(os.urandom(6)) >> 1
        self._is_accepting = True  # written by the store thread
        self._config = config
        self._mode = mode
        self._sibling_count = sibling_count
        self._started_at = time.monotonic()
        # (last heartbeat count, missed heartbeats) by peer id. Written by the heartbeat thread.
        self._peer_heartbeats: dict[int, tuple[int, int]] = {}
        self._live_peer_ids: set[int] = set()  # peers whose heartbeat has advanced; written by the heartbeat thread
        self._unclaimed_since = math.inf  # written by the store thread

    def set_accepting(self, accepting: bool) -> None:
        self._is_accepting = accepting

    def send_heartbeat(self, db: Database, limits: list[Limit]) -> list[LogEvent]:
        peer_heartbeats = {}
        log_events = []
        for peer in leases.send_heartbeat(db, self.id, self._mode, limits, is_accepting=self._is_accepting):
            last_count, missed_count = self._peer_heartbeats.get(peer.id, (None, 0))
            missed_count = missed_count + 1 if peer.heartbeat_count == last_count else 0
            peer_heartbeats[peer.id] = (peer.heartbeat_count, missed_count)
            if last_count not in (None, peer.heartbeat_count):
                self._live_peer_ids.add(peer.id)
            if missed_count >= self._config.evict_after_heartbeats and leases.evict_worker(
                db, peer.id, peer.heartbeat_count
            ):
                log_events.append(
                    LogEvent("worker.lost", "A worker stopped sending heartbeats; taking over its endpoints.")
                )
        self._peer_heartbeats = peer_heartbeats
        return log_events

    def get_fair_share(self, snapshot: QueueSnapshot) -> int:
        """Return how many of the healthy due endpoints this worker should lease."""
        accepting_ids = [self.id, *(peer.id for peer in snapshot.peers if self._is_accepting_work(peer))]
        expected_count = (
            self._sibling_count if time.monotonic() < self._started_at + self._config.heartbeat_interval_seconds else 1
        )
        return math.ceil(
            sum(snapshot.healthy.get(owner, 0) for owner in (None, *accepting_ids))
            / max(len(accepting_ids), expected_count)
        )

    def get_claimable_count(self, snapshot: QueueSnapshot) -> int:
        """Return how many endpoints to claim: the fair share, or all that are unleased after the grace period."""
        unclaimed_count = snapshot.healthy.get(None, 0)
        now = time.monotonic()
        self._unclaimed_since = min(self._unclaimed_since, now) if unclaimed_count else math.inf
        if now - self._unclaimed_since > self._config.claim_grace_seconds:
            return unclaimed_count
        return min(unclaimed_count, self.get_fair_share(snapshot) - snapshot.healthy.get(self.id, 0))

    def can_leave(self, snapshot: QueueSnapshot) -> bool:
        """Return whether all due endpoints are leased to live workers that will keep running."""
        remaining_ids = {peer.id for peer in snapshot.peers if peer.mode != "once" and peer.id in self._live_peer_ids}
        remaining_ids &= {peer.id for peer in snapshot.peers if self._is_accepting_work(peer)}
        return snapshot.healthy.keys() | snapshot.failing.keys() <= remaining_ids

    def _is_accepting_work(self, peer: Peer) -> bool:
        return (
            bool(peer.accepting)
            and self._peer_heartbeats.get(peer.id, (0, 0))[1] < self._config.suspect_after_heartbeats
        )
