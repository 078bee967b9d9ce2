"""The classification of failed attempts. Code branches on `FailureKind`, never on an error message."""

from enum import StrEnum, auto
from typing import NamedTuple


class FailureKind(StrEnum):
    """Stored, and shown in JSON as `error_kind`, so a value is never renamed."""

    # The endpoint responded.
    HTTP_STATUS = auto()
    REDIRECT = auto()
    CHALLENGE_UNANSWERED = auto()
    CHALLENGE_MISMATCH = auto()
    CHALLENGE_OUTDATED = auto()
    # No request was sent.
    ADDRESS_REFUSED = auto()
    BODY_TOO_LARGE = auto()
    SIGNING_FAILED = auto()
    # No HTTP response arrived.
    DNS = auto()
    PROXY_UNAVAILABLE = auto()
    CONNECT_FAILED = auto()
    CONNECTION_CLOSED = auto()
    CONNECTION = auto()
    TIMEOUT = auto()
    NOT_HTTP = auto()
    HTTP2_PROTOCOL = auto()
    TLS = auto()
    TLS_CLIENT_CERTIFICATE = auto()
    TLS_EXPIRED = auto()
    TLS_HOSTNAME = auto()
    TLS_LOCAL_FILE = auto()
    TLS_UNSUPPORTED = auto()
    TLS_UNTRUSTED = auto()
    # No OAuth2 token was obtained.
    OAUTH2_CLIENT_REJECTED = auto()
    OAUTH2_SCOPE_REJECTED = auto()
    OAUTH2_INVALID_RESPONSE = auto()
    OAUTH2_UNREACHABLE = auto()
    OAUTH2_URL_UNTRUSTED = auto()  # a token URL not set by the operator gets no allowed networks or TLS files

    ERASED = auto()
    OTHER = auto()


TLS_KINDS = frozenset(kind for kind in FailureKind if kind.name.startswith("TLS"))
CONNECTION_KINDS = frozenset({FailureKind.CONNECT_FAILED, FailureKind.CONNECTION_CLOSED, FailureKind.CONNECTION})
# Their messages quote libcurl, which names local certificate files.
LIBCURL_KINDS = (
    TLS_KINDS
    | CONNECTION_KINDS
    | {FailureKind.PROXY_UNAVAILABLE, FailureKind.OAUTH2_UNREACHABLE, FailureKind.OAUTH2_URL_UNTRUSTED}
)
# No HTTP response arrived, so the sender's own network may be the cause.
NETWORK_KINDS = LIBCURL_KINDS - {FailureKind.OAUTH2_URL_UNTRUSTED} | {
    FailureKind.DNS,
    FailureKind.TIMEOUT,
    FailureKind.NOT_HTTP,
    FailureKind.HTTP2_PROTOCOL,
}


class Failure(NamedTuple):
    """A failed ownership challenge."""

    kind: FailureKind
    message: str
    status_code: int | None = None


def parse_kind(stored_value: str | None) -> FailureKind | None:
    return None if stored_value is None else FailureKind(stored_value)
