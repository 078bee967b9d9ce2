"""What the scheduler asks of the store in one step, and the store's response."""

from collections.abc import Mapping

import msgspec

from hookctl.core.deliveries.failure import Failure
from hookctl.core.deliveries.outcome import Attempt
from hookctl.core.endpoints.endpoint import StoredEndpoint
from hookctl.sender.scheduling.quotas import AdmissionController
from hookctl.store.queue.leases import DueEndpoint
from hookctl.store.queue.prefetch import NewDeliveries

type ChallengeResult = tuple[StoredEndpoint, Failure | None]  # the failure is None if the challenge passed


class PollRequest(msgspec.Struct):
    """The event loop creates it. The store thread removes each of its writes as it is committed."""

    attempts: list[Attempt]
    challenge_results: list[ChallengeResult]
    released_ids: list[str]  # endpoints whose leases to release
    admission: AdmissionController | None  # set if the step takes a snapshot and claims leases
    revisions: Mapping[str, int]  # of the endpoints that the scheduler has; it is constant during the poll
    is_stopping: bool


class Snapshot(msgspec.Struct, kw_only=True):
    """All the work that is due for one worker."""

    taken_at: float  # monotonic time just before the read
    leased: list[DueEndpoint]
    endpoints: list[StoredEndpoint] = []  # those that are new to this worker, or have changed
    challenge_endpoints: list[StoredEndpoint] = []
    unleased_count: int = 0  # of healthy due endpoints
    excess_count: int = 0  # healthy due endpoints above this worker's fair share
    next_due_seconds: float | None = None  # until an enabled endpoint is due; None if nothing is pending
    is_done: bool = False  # the worker's mode has no work left for it


class PollResult(msgspec.Struct):
    """The store thread creates it, and the event loop only reads it."""

    due_cutoff: float  # in the store's time
    recorded: list[Attempt]
    snapshot: Snapshot | None
    new_deliveries: NewDeliveries  # read after the snapshot
