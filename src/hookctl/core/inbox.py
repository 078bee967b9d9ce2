"""Received requests: the types that the listener and the store exchange, and the records that users see."""

import base64
import hashlib
import os
import re
from datetime import datetime
from functools import lru_cache
from typing import Annotated, Literal, TypedDict
lazy import uuid

import msgspec

from hookctl.core.deliveries.failure import FailureKind
from hookctl.core.errors import HookctlError
from hookctl.core.network import urls

Verdict = Literal["accepted", "duplicate", "stale", "rejected", "simulated"]
InboxStatus = Literal["pending", "processed", "failed", "stale"]  # a stale request was not forwarded

# Any other header may be a sender's credential.
NON_SECRET_HEADER = re.compile(
    r"host|accept.*|content-.*|user-agent|(webhook|svix)-(id|timestamp|signature)|.*-signature(-256)?"
    r"|x-(github|slack)-.*|(x-)?shopify-.*|i-twilio-idempotency-token"
)

_Label = Annotated[str, msgspec.Meta(max_length=255, pattern=r"\A[^\x00]*\Z")]


class HttpMessage(msgspec.Struct, gc=False):
    """The parts of a request that a signature can cover."""

    headers: dict[str, str]  # names in lower case; values are their bytes as Latin-1
    body: bytes
    url: str = ""
    method: str = "POST"


class EnvelopePosition(msgspec.Struct, gc=False):
    """The ordering fields of hookctl's envelope. All are required, because other senders use some of these names."""

    type: str
    resource: _Label
    sequence: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
    account: Annotated[_Label, msgspec.Meta(min_length=1)]


_decode_position = msgspec.json.Decoder(EnvelopePosition).decode


def parse_position(scheme_name: str, body: bytes) -> EnvelopePosition | None:
    """Return the position of hookctl's own envelope, or None for any other request, which is never stale."""
    if scheme_name != "standard" or b'"resource"' not in body:
        return None
    try:
        return _decode_position(body)
    except msgspec.DecodeError, UnicodeError, RecursionError:
        return None


class VerifiedRequest(msgspec.Struct, gc=False):
    """A verified request, not yet stored."""

    webhook_id: str
    path: str
    message: HttpMessage
    position: EnvelopePosition | None


class PendingForward(msgspec.Struct, gc=False):
    """A stored request that is due to be forwarded."""

    id: str
    webhook_id: str
    stored_path: str
    attempt_count: int
    message: HttpMessage
    # For an edited copy: the request that the sender signed, or its closest copy that is still stored.
    original: HttpMessage | None = None


class RequestResult(msgspec.Struct, gc=False):
    """The result of one request to a listener."""

    verdict: Verdict
    webhook_id: str | None
    status_code: int
    reason: str | None
    path: str  # masked
    message: HttpMessage
    at: float
    error: HookctlError | None = None  # why it was rejected


class InboxItem(msgspec.Struct, kw_only=True):
    id: str
    webhook_id: str
    status: InboxStatus
    verdict: Verdict
    port: int
    path: str
    scheme: str
    received_at: datetime
    attempt_count: int
    last_status_code: int | None
    last_error: str | None
    last_error_kind: FailureKind | None
    next_attempt_at: datetime | None


class InboxDetail(InboxItem, kw_only=True):
    same_webhook_id: list[str]  # the ids of the other requests with this `webhook_id`
    headers: dict[str, str]
    body: str
    body_base64: str | None
    response: str | None  # the application's last response body, truncated
    duration_ms: float | None
    copy_of: str | None


class BodyFields(TypedDict):
    body: str
    body_base64: str | None


@lru_cache(maxsize=128)
def mask_path(path: str) -> str:
    # Prepend an empty host, so that a path starting with // is not parsed as a host.
    return urls.mask_url(f"//{path}")[2:]


@lru_cache(maxsize=128)
def to_stored_path(path: str) -> str:
    """Return the masked `path`, followed by # and a hash if masking changed it.

    The hash is unkeyed, so that it stays valid when HOOKCTL_KEY changes.
    """
    masked_path = mask_path(path)
    return path if masked_path == path else f"{masked_path}#{hashlib.sha256(path.encode()).hexdigest()[:32]}"


def to_display_path(stored_path: str) -> str:
    return stored_path.partition("#")[0]


def generate_similar_id(original_id: str) -> str:
    """Generate an id in the format of `original_id`, which the application may rely on: numeric, UUID or prefixed."""
    if original_id.isdecimal():
        return str(2**52 + (int.from_bytes(os.urandom(7)) >> 4))  # within JavaScript's safe integer range
    if re.fullmatch(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}", original_id):
        return str(uuid.uuid4())
    return (match[0] if (match := re.match(r"[A-Za-z]{1,16}_", original_id)) else "msg_") + os.urandom(13).hex()


def encode_body_fields(body: bytes) -> BodyFields:
    """Encode `body` for JSON: as text, or if it is not UTF-8, as lossy text together with base64."""
    text = body.decode(errors="replace")
    is_lossless = "\ufffd" not in text or text.encode() == body
    return {"body": text, "body_base64": None if is_lossless else base64.b64encode(body).decode()}
