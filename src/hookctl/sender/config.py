"""The tuning parameters of a delivery worker."""

import math
from dataclasses import dataclass, fields
from typing import Literal

from hookctl.core.errors import InvalidInput

WorkerMode = Literal["once", "drain", "watch"]


@dataclass(frozen=True, kw_only=True, slots=True)
class WorkerConfig:
    """Intervals and timeouts. Raise `InvalidInput` unless every value is positive and finite."""

    # Membership. All workers of a store must use the same heartbeat interval, because each counts a peer's missed
    # heartbeats in its own successful ones. It cannot use the clock: a locked store stops every worker's heartbeats.
    heartbeat_interval_seconds: float = 1.0
    suspect_after_heartbeats: int = 2  # The peer no longer counts towards the fair share.
    evict_after_heartbeats: int = 6  # The peer's leases are released.
    stall_timeout_seconds: float = 60.0  # Heartbeats stop when one step takes longer than this.
    claim_grace_seconds: float = 0.4  # Unleased work is left this long for a worker with a lower load.
    idle_lease_seconds: float = 120.0  # Equal to the lifetime of an idle connection.

    # The worker loop.
    active_poll_interval_seconds: float = 0.1  # The maximum delay between steps while work is due.
    idle_poll_interval_seconds: float = 1.0  # Finds new work where PostgreSQL's LISTEN delivers nothing.
    change_poll_interval_seconds: float = 0.004  # Between checks for other connections' commits, while active.
    max_change_poll_interval_seconds: float = 0.04  # The same, while thousands of events a second arrive.
    stop_poll_interval_seconds: float = 0.2  # Between checks of the stop event, while idle.
    periodic_task_interval_seconds: float = 5.0
    limit_report_interval_seconds: float = 300.0

    # Group commit. Under load, attempts share a commit; a single attempt is recorded immediately.
    min_commit_interval_seconds: float = 0.04
    max_commit_interval_seconds: float = 0.5

    # Failures.
    store_retry_delay_seconds: float = 0.2
    shutdown_timeout_seconds: float = 10.0  # How long a stopping worker waits for an unavailable store.
    restart_delay_seconds: float = 1.0  # Before a child process that died is replaced.

    # Tracing.
    trace_flush_timeout_seconds: float = 2.0
    trace_warning_interval_seconds: float = 60.0

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            types, noun = ((int,), "integer") if field.type is int else ((int, float), "finite number")
            if type(value) not in types or not 0 < value < math.inf:
                raise InvalidInput(f"{field.name} must be a positive {noun}, not {value!r}", field=field.name)
        for lower, upper in (
            ("suspect_after_heartbeats", "evict_after_heartbeats"),
            ("min_commit_interval_seconds", "max_commit_interval_seconds"),
            ("idle_poll_interval_seconds", "stall_timeout_seconds"),
        ):
            if getattr(self, lower) > getattr(self, upper):
                cause = f"{lower} ({getattr(self, lower)}) must not exceed {upper} ({getattr(self, upper)})"
                raise InvalidInput(cause, field=lower)
