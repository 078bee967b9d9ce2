"""The outcome of an attempt, and the retry policy that determines its delivery's next state."""

import re
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from typing import Literal
lazy from email.utils import parsedate_to_datetime

import msgspec

from hookctl.core.deliveries.failure import FailureKind

DEFAULT_SCHEDULE = (5.0, 30.0, 300.0, 900.0, 2400.0, 3600.0, 7200.0, 21600.0)
JITTER_FRACTION = 0.1
MAX_RETRY_AFTER_SECONDS = 6 * 3600.0
MAX_STORED_RESPONSE_BYTES = 4096

# Besides redirects, these final statuses describe the endpoint and not the payload.
_ENDPOINT_STATUSES = frozenset({401, 403, 404, 405, 408})
_SECONDS_PATTERN = re.compile(r"\+?[0-9]+(?:\.[0-9]*)?")

Random = Callable[[], float]
OutcomeKind = Literal["success", "transient", "final"]


class Timings(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The duration of each phase of a request. A request on a reused connection has only `wait_ms`."""

    dns_ms: float | None = None
    connect_ms: float | None = None
    tls_ms: float | None = None
    wait_ms: float | None = None


NO_TIMINGS = Timings()


class Outcome(msgspec.Struct, array_like=True, gc=False):
    """The result of one request."""

    kind: OutcomeKind
    at: float
    duration_ms: float
    status_code: int | None = None
    error: str | None = None
    response: bytes = b""
    timings: Timings = NO_TIMINGS
    retry_after: float | None = None
    error_kind: FailureKind | None = None
    refused_address: str | None = None  # the address that the SSRF check refused
    public_host: str | None = None  # the URL's host, unless it is known to have only private addresses
    is_gone: bool = False  # the response means that the URL is permanently invalid

    @property
    def counts_for_breaker(self) -> bool:
        """Whether this failure would recur with any payload."""
        return (
            self.kind == "transient"
            or self.status_code in _ENDPOINT_STATUSES
            or self.error_kind in (FailureKind.REDIRECT, FailureKind.ADDRESS_REFUSED)
        )

    @property
    def http2_failed(self) -> bool:
        """Whether the server violated HTTP/2, so that the next request must use HTTP/1.1."""
        return self.error_kind is FailureKind.HTTP2_PROTOCOL

    @property
    def pauses_endpoint(self) -> bool:
        return self.status_code == 429 and bool(self.retry_after)


class Attempt(msgspec.Struct, array_like=True, gc=False, tag_field="report"):
    """An outcome with its delivery's identifiers. The last four fields are set when it is recorded."""

    delivery: str
    endpoint: str
    event: str
    type: str
    number: int
    revision: int  # the endpoint's revision when the delivery was read
    outcome: Outcome
    status: str = "pending"
    next_attempt_at: float | None = None
    account: str = ""
    is_exempt: bool = False  # it failed in a network outage, so it counts against neither delivery nor endpoint


def classify_status(status_code: int) -> OutcomeKind:
    if 200 <= status_code < 300:
        return "success"
    return "final" if 300 <= status_code < 500 and status_code != 429 else "transient"


def parse_retry_after(headers: Iterable[str], now: float) -> float | None:
    """Return the longest delay in the Retry-After `headers`, in seconds and capped, or None if none is positive."""
    seconds = max((_parse_retry_delay(header.strip(), now) for header in headers), default=0)
    return min(seconds, MAX_RETRY_AFTER_SECONDS) if seconds > 0 else None


def _parse_retry_delay(header: str, now: float) -> float:
    values = [value.strip() for value in header.split(",")]  # a proxy may have joined repeated headers
    if all(map(_SECONDS_PATTERN.fullmatch, values)):
        return max(map(float, values))
    try:
        date = datetime.fromisoformat(header) if header[:4].isdecimal() else parsedate_to_datetime(header)
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now
    except ValueError, OverflowError:
        return 0


def compute_next_state(
    outcome: Outcome, attempt_number: int, schedule: Sequence[float], now: float, random: Random
) -> tuple[str, float | None]:
    """Return the delivery's status and next attempt time after `outcome`. `attempt_number` starts at 1."""
    if outcome.kind == "success":
        return "delivered", None
    if outcome.kind == "final":
        return "failed", None
    if attempt_number > len(schedule):
        return "abandoned", None
    delay_seconds = schedule[attempt_number - 1] * (1 + JITTER_FRACTION * (2 * random() - 1))
    return "pending", now + max(delay_seconds, outcome.retry_after or 0)
