"""Define the records that operations return. The command line and the HTTP API encode them as JSON.

A record that a customer or viewer can receive defines `redact_fields`, which masks its sensitive fields. Without
that method, returning it to those roles raises.
"""

from datetime import datetime
from typing import TYPE_CHECKING, Literal, Protocol

import msgspec

from hookctl.core.deliveries.failure import FailureKind
from hookctl.core.endpoints.settings import SETTINGS, CredentialSettings, NameSetting, Settings
from hookctl.core.formats.signatures import Signing
from hookctl.core.search_filters import DeliveryStatus as DeliveryStatus

Condition = Literal["new", "healthy", "failing", "paused", "unverified", "disabled"]
MatchReason = Literal["matches", "type", "filter", "made_later", "changed"]


class FieldRedactor(Protocol):
    """The masking operations of the caller's role."""

    def mask_error(self, message: str | None, error_kind: FailureKind | None) -> str | None: ...
    def mask_url(self, url: str) -> str: ...
    def mask_settings(self, endpoint: Endpoint) -> None: ...
    def mask_responses(self, endpoint_id: str, attempts: list[AttemptRecord]) -> None: ...


def redact_nothing(record: object, redactor: FieldRedactor) -> None:
    """Serve as the `redact_fields` method of a record that has no sensitive field."""


if TYPE_CHECKING:

    class _EndpointSettings(NameSetting, CredentialSettings, Settings): ...  # type: ignore[misc]  # only Settings is frozen

else:  # a Struct can inherit fields from only one base class
    _fields = [("id", str), ("account", str), *((name, setting.type) for name, setting in SETTINGS.items())]
    _EndpointSettings = msgspec.defstruct("_EndpointSettings", [*_fields, ("allow_loopback", bool)], kw_only=True)


class Endpoint(_EndpointSettings, kw_only=True):  # type: ignore[misc]
    """An endpoint's settings and state, with credentials masked."""

    id: str
    account: str
    status: Literal["enabled", "disabled"]
    disabled_reason: str | None
    condition: Condition
    verified: bool
    signing: Signing
    public_key: str | None
    old_secrets_expire_at: list[datetime]
    new_secret_signs_at: datetime | None  # set during an overlap, if the scheme has only one signature
    failing_since: datetime | None
    paused_until: datetime | None  # set by a 429 response or by the circuit breaker
    last_error: str | None
    last_error_kind: FailureKind | None
    last_error_status: int | None  # the HTTP status of `last_error`, if there was a response
    success_rate: float | None  # 0 to 1, over about the last 100 attempts; None before the first
    latency_ms: float | None  # the mean over the same attempts
    last_attempt_at: datetime | None
    created_at: datetime
    warnings: list[str]  # about patterns that match no event type; empty in list results

    def redact_fields(self, redactor: FieldRedactor) -> None:
        self.url = redactor.mask_url(self.url)
        self.last_error = redactor.mask_error(self.last_error, self.last_error_kind)
        redactor.mask_settings(self)


class EndpointWithSecret(Endpoint, kw_only=True, omit_defaults=True):  # type: ignore[misc]
    secret: str
    standard_secret: str | None = None  # the whsec_ encoding of a plain-text `secret`

    redact_fields = Endpoint.redact_fields  # `secret` is not masked: the caller has just set it

    def __repr__(self) -> str:
        return f"EndpointWithSecret(id={self.id!r}, url={self.url!r}, secret='***')"


class Bucket(msgspec.Struct):
    """The attempt counts of one time interval."""

    start: datetime
    succeeded: int
    failed: int

    redact_fields = redact_nothing


class Activity(msgspec.Struct):
    """Attempt counts, oldest first. The last bucket of each list is incomplete."""

    day: list[Bucket]  # 24 buckets of 1 hour
    week: list[Bucket]  # 28 buckets of 6 hours

    redact_fields = redact_nothing


class Token(msgspec.Struct):
    id: str
    account: str | None  # None means all accounts
    name: str | None
    read_only: bool
    created_by: str | None  # the id of the token that created this one
    created_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None


class NewToken(Token):
    token: str

    def __repr__(self) -> str:
        return f"NewToken(id={self.id!r}, account={self.account!r}, token='***')"


class PortalLink(msgspec.Struct):
    url: str
    expires_at: datetime

    def __repr__(self) -> str:
        return f"PortalLink(url='***', expires_at={self.expires_at!r})"


class PortalSession(msgspec.Struct):
    token: Token
    return_url: str | None


class Emitted(msgspec.Struct, kw_only=True):
    id: str
    account: str
    sequence: int
    duplicate: bool
    deliveries: list[str]
    held: int  # the number of `deliveries` whose endpoint is disabled
    warnings: list[str] = []  # mismatches between the event and the catalogue


class Imported(msgspec.Struct, kw_only=True):
    emitted: int
    duplicates: int
    deliveries: int
    held: int
    unmatched: int  # events that matched no endpoint
    mismatched: int = 0  # events that do not conform to the catalogue
    warnings: list[str] = []  # the first warning of each event type, for at most 10 types


class Event(msgspec.Struct, kw_only=True):
    id: str
    type: str
    timestamp: datetime
    account: str
    sequence: int
    resource: str | None
    key: str | None

    redact_fields = redact_nothing


class Preview(msgspec.Struct):
    events: list[Event]
    next_cursor: str | None  # None only if every older event has been scanned

    redact_fields = redact_nothing


class Match(msgspec.Struct):
    """Whether an endpoint, with its current settings, matches an event."""

    endpoint: str
    name: str | None
    matches: bool
    reason: MatchReason
    detail: str
    delivery: str | None  # the endpoint's first delivery of the event, regardless of its current settings

    redact_fields = redact_nothing


class EventDetail(Event, kw_only=True):
    data: msgspec.Raw  # the JSON text, byte for byte
    deliveries: list[str]
    endpoints: list[Match] = []  # the endpoints of the event's account, oldest first
    more_endpoints: int = 0  # the number of endpoints omitted from `endpoints`

    redact_fields = redact_nothing  # `Events.show` masks `data` earlier, because `endpoints` is computed from it


class Delivery(msgspec.Struct, kw_only=True):
    id: str
    event: str
    type: str
    account: str
    endpoint: str
    endpoint_name: str | None
    status: DeliveryStatus
    attempt_count: int
    created_at: datetime
    last_attempt_at: datetime | None
    last_status_code: int | None
    last_error: str | None
    last_error_kind: FailureKind | None
    next_attempt_at: datetime | None
    replay_of: str | None

    def redact_fields(self, redactor: FieldRedactor) -> None:
        self.last_error = redactor.mask_error(self.last_error, self.last_error_kind)


class AttemptRecord(msgspec.Struct, kw_only=True):
    at: datetime
    status_code: int | None
    error: str | None
    error_kind: FailureKind | None
    refused_address: str | None  # the address that the SSRF check refused
    duration_ms: float
    response: str
    dns_ms: float | None
    connect_ms: float | None
    tls_ms: float | None
    wait_ms: float | None
    retry_at: datetime | None  # the time for which this attempt scheduled the next one

    def redact_fields(self, redactor: FieldRedactor) -> None:
        self.error = redactor.mask_error(self.error, self.error_kind)


class DeliveryDetail(Delivery, kw_only=True):
    attempts: list[AttemptRecord]
    worker_lost_at: datetime | None = None  # an unrecorded request may have been sent at about this time

    def redact_fields(self, redactor: FieldRedactor) -> None:
        super().redact_fields(redactor)
        for attempt in self.attempts:
            attempt.redact_fields(redactor)
        redactor.mask_responses(self.endpoint, self.attempts)


class RequestView(msgspec.Struct):
    """A delivery's request as it would be sent now, with credentials and signatures masked."""

    url: str
    headers: dict[str, str]
    body: str  # may be truncated
    size: int  # of the whole body, in bytes
    error: str | None = None  # why the body could not be rendered

    def redact_fields(self, redactor: FieldRedactor) -> None:
        self.url = redactor.mask_url(self.url)


class TestResult(AttemptRecord, kw_only=True):
    id: str
    endpoint: str
    ok: bool

    redact_fields = AttemptRecord.redact_fields


class Recovered(msgspec.Struct, kw_only=True):
    endpoint: str
    retried: int  # waiting deliveries that are now due
    replayed: int
    reenabled: bool  # the endpoint had been disabled automatically
    disabled_reason: str | None  # set if the endpoint is still disabled
    dry_run: bool

    redact_fields = redact_nothing


class Backlog(msgspec.Struct, kw_only=True):
    pending: int
    held: int
    next_attempt_at: datetime | None


class Summary(Backlog, kw_only=True):
    """The attempt counts of one `deliver` call, and the remaining backlog."""

    attempts: int
    delivered: int
    failed: int
    abandoned: int
    timed_out: bool


class AccountSummary(msgspec.Struct, kw_only=True):
    name: str
    sequence: int = 0  # the sequence number of the account's last event
    last_event_at: datetime | None = None  # the emit time of the newest stored event
    endpoints: int = 0
    failing: int = 0  # the number of failing endpoints
    disabled: int = 0

    redact_fields = redact_nothing

    @property
    def id(self) -> str:
        return self.name


class AccountDetail(AccountSummary, kw_only=True):
    events: int
    deliveries: int
    waiting: int  # the number of pending or held deliveries
    tokens: int  # includes expired and revoked tokens

    redact_fields = redact_nothing


class Erased(msgspec.Struct, kw_only=True):
    account: str
    resource: str | None
    events: int = 0
    deliveries: int = 0
    cancelled: int = 0  # the number of erased deliveries that were pending or held
    endpoints: int = 0
    tokens: int = 0
    copies: int = 0  # store copies left by `restore` or `migrate`, from which the data is also erased
    dry_run: bool


class Pruned(msgspec.Struct, kw_only=True):
    events: int
    deliveries: int
    inbox: int
    endpoints: int  # deleted endpoints with no remaining history
    dry_run: bool
