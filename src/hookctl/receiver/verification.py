"""Verification of a received webhook, and signing of a test request for a receiver."""

import json
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any
from urllib.parse import parse_qsl

from hookctl.core import ids
from hookctl.core.errors import InvalidInput, UsageError, VerificationError
from hookctl.core.events.event import check_label
from hookctl.core.formats import schemes, signatures
from hookctl.core.formats.schemes import Scheme
from hookctl.core.formats.schemes.body_fields import get_body_field
from hookctl.core.inbox import HttpMessage
from hookctl.core.times import Duration, parse_duration
from hookctl.receiver import diagnosis

HeadersInput = Mapping[str, Any] | Mapping[bytes, Any] | Iterable[Sequence[Any] | Mapping[str, Any]]


def verify(
    body: bytes | str,
    headers: HeadersInput,
    secret: str | Sequence[str],
    *,
    scheme: schemes.NameOrDescription = "standard",
    tolerance: Duration = "5m",
    url: str = "",
    endpoint_id: str | None = None,
    now: float | None = None,
) -> Any:
    """Verify a webhook request, and return its parsed body.

    `body` is the request's raw bytes and `headers` its headers. `secret` is one secret, or several during a rotation.
    `scheme` is a scheme's name or description. `tolerance` is the maximum difference between the request's timestamp
    and `now`, which defaults to the current Unix time. Twilio requires the public `url`, and a `whpk_` key requires
    `endpoint_id`.

    Returns the decoded JSON, a dict for a form, or otherwise the raw bytes. Raises VerificationError with the reason if
    the signature or the timestamp is invalid, and InvalidInput for an invalid argument.
    """
    if not isinstance(body, bytes | bytearray | memoryview | str):
        raise InvalidInput("the body must be the request's raw bytes", "parsed JSON cannot be verified")
    resolved_scheme = schemes.get_receiving_scheme(scheme)
    message = HttpMessage(normalize_headers(headers), body.encode() if isinstance(body, str) else bytes(body), url)
    keys = parse_keys(resolved_scheme, secret, endpoint_id)
    if not is_signed(resolved_scheme, keys, message, parse_duration(tolerance), time.time() if now is None else now):
        if diagnosis.lacks_endpoint_id(resolved_scheme, keys, message):
            raise signatures.make_endpoint_id_error()
        raise make_signature_error(resolved_scheme, diagnosis.diagnose_mismatch(resolved_scheme, keys, message))
    try:
        return json.loads(message.body)
    except ValueError, RecursionError:
        is_form = scheme == "twilio" or "x-www-form-urlencoded" in message.headers.get("content-type", "")
    return dict(parse_qsl(message.body.decode(errors="replace"), keep_blank_values=True)) if is_form else message.body


def answer_challenge(challenge: str, secret: str | Sequence[str], *, endpoint_id: str | None = None) -> str:
    """Return the `webhook-challenge-response` value for `challenge`, the value of a `webhook-challenge` header.

    If `secret` is a sequence, the first is used. A `whpk_` key requires `endpoint_id`. Raises InvalidInput if the
    secret is missing or malformed, or if `endpoint_id` is required and missing.
    """
    key = parse_keys(schemes.get_receiving_scheme("standard"), secret, endpoint_id)[0]
    if isinstance(key, signatures.PublicKey) and not key.endpoint_id:
        raise signatures.make_endpoint_id_error()
    return str(key.answer_challenge(_to_latin1(challenge).encode("latin-1")).decode())


def sign_request(
    body: bytes,
    secret: str | Sequence[str],
    *,
    scheme: schemes.NameOrDescription = "standard",
    webhook_id: str | None = None,
    event_type: str | None = None,
    at: float | None = None,
    url: str = "",
    endpoint_id: str | None = None,
) -> HttpMessage:
    """Return a request with `body`, signed with `secret` at Unix time `at`.

    `scheme`, `url` and `endpoint_id` are as in `verify`. `webhook_id` defaults to a new id, and `event_type` to the
    body's `type` if the scheme sends one. Raises InvalidInput for an invalid argument.
    """
    resolved_scheme = schemes.get_receiving_scheme(scheme)
    at = time.time() if at is None else at
    webhook_id = ids.generate_id("msg", time.time()) if webhook_id is None else check_label("id", webhook_id)
    if not webhook_id.isascii():
        raise InvalidInput("the id must be ASCII")
    if event_type is None and isinstance(resolved_scheme, schemes.DescribedScheme) and resolved_scheme.needs_type:
        event_type = get_body_field(body, ["type"])
        if not event_type:
            raise UsageError("this scheme sends the event's type, and the body has none", code="sign_type_missing")
    event_type = "" if event_type is None else check_label("type", event_type)
    return resolved_scheme.sign_message(
        parse_keys(resolved_scheme, secret, endpoint_id), webhook_id, at, HttpMessage({}, body, url), event_type
    )


def is_signed(scheme: Scheme[Any], keys: Sequence[Any], message: HttpMessage, tolerance: float, now: float) -> bool:
    """Return whether one of `keys` signed `message`. Raises VerificationError for a defect that no key can fix."""
    if not scheme.get_signature_text(message):
        raise diagnosis.make_missing_signature_error(scheme, message)
    timestamp = scheme.get_timestamp(message)
    if timestamp is not None and abs(now - timestamp) > tolerance:
        raise VerificationError(diagnosis.describe_timestamp_error(timestamp, now, tolerance))
    return any(map(scheme.verify_signature, keys, repeat(message)))


def make_signature_error(scheme: Scheme[Any], cause: str) -> VerificationError:
    return VerificationError(cause, code="url_differs" if scheme.name == "twilio" else None)


def parse_keys(scheme: Scheme[Any], secret: str | Sequence[str], endpoint_id: str | None) -> list[Any]:
    """Parse one or more secrets. A missing `secret` raises UsageError, and never disables verification."""
    secrets = [secret] if isinstance(secret, str) else list(secret or ())
    if not secrets or not all(isinstance(text, str) for text in secrets):
        raise UsageError("a secret is needed, as text", code="secret_missing", field="secret")
    return [scheme.parse_key(text, endpoint_id) for text in secrets]


def normalize_headers(headers: HeadersInput) -> dict[str, str]:
    """Lower-case the names, and join a header's values with commas, which is equivalent in HTTP."""
    values_by_name: defaultdict[str, list[str]] = defaultdict(list)
    for name, value in iterate_header_pairs(headers):
        values_by_name[_to_latin1(name).lower()].append(_to_latin1(value))
    return {name: ", ".join(dict.fromkeys(header_values)) for name, header_values in values_by_name.items()}


def iterate_header_pairs(headers: HeadersInput) -> Iterator[tuple[object, object]]:
    """Yield (name, value) from a mapping, pairs or HAR-style objects. A value may be a list, or None to omit it."""
    for entry in headers.items() if hasattr(headers, "items") else headers:
        match entry:
            case [name, value] | {"name": name, "value": value} | {"key": name, "value": value}:
                values = value if isinstance(value, list | tuple) else [value]
                yield from ((name, item) for item in values if item is not None)
            case _:  # the message omits the entry, which may be a credential
                hint = 'write them as {"Name": "value"}, [["Name", "value"]] or [{"name": "Name", "value": "value"}]'
                raise InvalidInput("a header is not a name with a value", hint)


def _to_latin1(value: object) -> str:
    """Return a header's bytes as Latin-1 text, as servers provide it.

    Other text is user input, and is encoded as UTF-8.
    """
    text = value.decode("latin-1") if isinstance(value, bytes) else str(value)
    return text if max(text, default="") <= "\xff" else text.encode(errors="replace").decode("latin-1")
