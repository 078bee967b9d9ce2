"""Send webhooks reliably, and verify the ones you receive."""

from hookctl.core.errors import (
    Conflict,
    Forbidden,
    HookctlError,
    InvalidInput,
    KeyConflict,
    NotFound,
    RateLimited,
    SessionEnded,
    StoreError,
    StoreUnavailable,
    VerificationError,
)
from hookctl.core.version import __version__

# Lazy, so that a receiver does not load the sender, and `--help` loads neither.
lazy from hookctl.client.configuring import Change
lazy from hookctl.client.hookctl import Hookctl
lazy from hookctl.core.catalogue.types import EventType, TypeChange
lazy from hookctl.core.deliveries.failure import FailureKind
lazy from hookctl.core.endpoints.settings import RESET
lazy from hookctl.core.inbox import InboxDetail, InboxItem
lazy from hookctl.core.records import (
    AccountDetail,
    AccountSummary,
    Activity,
    AttemptRecord,
    Backlog,
    Bucket,
    Delivery,
    DeliveryDetail,
    Emitted,
    Endpoint,
    EndpointWithSecret,
    Erased,
    Event,
    EventDetail,
    Imported,
    Match,
    NewToken,
    PortalLink,
    PortalSession,
    Preview,
    Pruned,
    Recovered,
    RequestView,
    Summary,
    TestResult,
    Token,
)
lazy from hookctl.core.restoring import Reapplied, Restored
lazy from hookctl.core.status import (
    DueForwards,
    FailedForwards,
    Forgotten,
    ForwardSample,
    Limit,
    NetworkOutage,
    Outbox,
    Status,
    TroubledEndpoint,
    Worker,
)
lazy from hookctl.receiver.probe import Check
lazy from hookctl.receiver.verification import answer_challenge, verify

__all__ = [  # noqa: RUF022
    "__version__", "Hookctl", "RESET", "answer_challenge", "verify",
    "Conflict", "Forbidden", "HookctlError", "InvalidInput", "KeyConflict", "NotFound", "RateLimited",
    "StoreError", "StoreUnavailable", "VerificationError",
    "AccountDetail", "AccountSummary", "Erased",
    "AttemptRecord", "Backlog", "Change", "Check", "Delivery", "DeliveryDetail", "Emitted", "Endpoint",
    "EndpointWithSecret", "Event", "EventDetail", "Forgotten", "Imported", "InboxDetail", "InboxItem", "Limit",
    "NewToken", "Outbox", "Pruned", "Restored", "Status", "Summary", "TestResult", "Token", "TroubledEndpoint",
    "FailureKind", "NetworkOutage", "Reapplied", "Recovered", "Worker",
    "Activity", "Bucket", "Match", "Preview", "RequestView",
    "DueForwards", "FailedForwards", "ForwardSample",
    "EventType", "TypeChange",
    "PortalLink", "PortalSession", "SessionEnded",
]  # fmt: skip
