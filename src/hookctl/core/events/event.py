"""Validate incoming events, and encode and decode their envelopes."""

import hashlib
import re
from typing import Any
lazy from uuid import UUID

import msgspec

from hookctl.core.errors import ErrorLocation, InvalidInput, parse_field
from hookctl.core.events import payload, traceparent
from hookctl.core.times import Clock, TimeInput, check_time, parse_event_time

DEFAULT_ACCOUNT = "default"
ALERTS_ACCOUNT = "hookctl"
MAX_LABEL_LENGTH = 255

type Label = str | int | UUID  # a string, or a primary key that is converted to one

_MAX_INTEGER_LABEL = 10**MAX_LABEL_LENGTH
_FORBIDDEN_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


class ValidatedEvent(msgspec.Struct, array_like=True, gc=False):
    """Holds a validated event that has no id or sequence number yet."""

    type: str
    data: bytes
    account: str
    resource: str | None = None
    key: str | None = None
    location: ErrorLocation | None = None  # the position in the input, reported if storing the event fails
    at: float | None = None  # the event time, or None for now; it affects only the envelope's `timestamp`
    traceparent: str | None = None  # identifies the span that was active during the emit

    def compute_fingerprint(self) -> bytes:
        """Return a 16-byte content hash to store with the idempotency key, which outlives the event."""
        return hashlib.sha256(f"{self.type}\n{self.resource or ''}\n".encode() + self.data).digest()[:16]


class Envelope(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    id: str
    type: str
    timestamp: str
    account: str
    sequence: int
    resource: str | None = None
    data: msgspec.Raw


def validate_event(
    type: str,
    data: bytes,
    account: str | None = None,
    resource: str | None = None,
    key: str | None = None,
    location: ErrorLocation | None = None,
    at: float | None = None,
) -> ValidatedEvent:
    """Validate the labels and the event time `at`. `data` must already be validated by the `payload` module."""
    if account == ALERTS_ACCOUNT:
        cause = f"the account {ALERTS_ACCOUNT!r} is reserved for alerts"
        raise InvalidInput(cause, "choose another account", field="account")
    return ValidatedEvent(
        check_label("type", type),
        data,
        DEFAULT_ACCOUNT if account is None else check_label("account", account),
        None if resource is None else check_label("resource", resource),
        None if key is None else check_label("key", key),
        location,
        None if at is None else parse_field("at", check_time, at),
    )


def parse_event(
    clock: Clock,
    location: ErrorLocation | None,
    type: str,
    data: object = b"{}",
    account: Label | None = None,
    resource: Label | None = None,
    key: Label | None = None,
    at: TimeInput | None = None,
) -> ValidatedEvent:
    """Convert and validate the event fields from a Python call, a file or an HTTP request. Raises `InvalidInput`."""
    event_time = None if at is None else parse_field("at", parse_event_time, at, clock)
    data_json = parse_field("data", payload.to_json, data)
    event = validate_event(
        type, data_json, convert_label(account), convert_label(resource), convert_label(key), location, event_time
    )
    event.traceparent = traceparent.get_current_traceparent()
    return event


def convert_label(value: object) -> Any:
    """Return an integer or UUID primary key as text. Any other value is returned unchanged, for `check_label`."""
    if value is None or isinstance(value, (str, bool)):
        return value
    if isinstance(value, int):  # clamped, because `str` raises for thousands of digits; the result is still too long
        return str(max(-_MAX_INTEGER_LABEL, min(int(value), _MAX_INTEGER_LABEL)))
    return str(value) if isinstance(value, UUID) else value


def check_label(label_name: str, text: object, field: str | None = None) -> str:
    """Return `text` if it is a valid label, or raise `InvalidInput`.

    `label_name` appears in the error message, and is the default for the error's `field`.
    """
    if not isinstance(text, str):
        violation = f"must be text, not {type(text).__name__}"
    elif not text.strip():
        violation = "is empty"
    elif len(text) > MAX_LABEL_LENGTH:
        violation = f"is over the limit of {MAX_LABEL_LENGTH} characters"
    elif not text.isprintable() and _FORBIDDEN_CHARACTER.search(text):
        violation = f"{text!r} has a control character, or is not valid Unicode"
    else:
        return text
    raise InvalidInput(f"the {label_name} {violation}", field=field or label_name)


def build_envelope(event: ValidatedEvent, event_id: str, sequence: int, timestamp: str) -> bytes:
    return msgspec.json.encode(
        Envelope(
            id=event_id,
            type=event.type,
            timestamp=timestamp,
            account=event.account,
            sequence=sequence,
            resource=event.resource,
            data=msgspec.Raw(event.data),
        )
    )


def parse_envelope(body: bytes) -> Envelope:
    return msgspec.json.decode(body, type=Envelope)


def extract_data(body: bytes) -> msgspec.Raw:
    return parse_envelope(body).data
