"""A black-box conformance test that sends valid and invalid requests to a receiver."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal
from urllib.parse import urlencode

import msgspec

from hookctl.core import ids
from hookctl.core.deliveries.failure import TLS_KINDS, FailureKind
from hookctl.core.deliveries.outcome import Outcome
from hookctl.core.errors import HookctlError
from hookctl.core.events.event import DEFAULT_ACCOUNT, ValidatedEvent, build_envelope
from hookctl.core.formats import signatures
from hookctl.core.formats.schemes import Scheme
from hookctl.core.inbox import HttpMessage
from hookctl.core.network import urls
from hookctl.core.times import format_rfc3339
from hookctl.net.curl.pools import CurlPoolManager
from hookctl.net.http_client import DEFAULT_HEADERS, HttpClient
from hookctl.net.transport import Route
from hookctl.receiver.request import send_message
from hookctl.receiver.verification import normalize_headers

UNTESTABLE_PROPERTIES = (
    "whether a duplicate was processed twice",
    "whether an older event overwrote a newer one",
    "whether the request was stored before it was answered",
    "whether signatures are compared in constant time",
)
_SERVER_ERROR_FIX = "catch the error and respond with 4xx: a crash or a 5xx asks the sender to try again"
_FIXES = {
    "accepts a valid request": "check the URL, the secret and the scheme, and verify the raw body before parsing it. "
    "If the receiver needs certain content, give the probe that data, type or header",
    "accepts a duplicate": "respond with 2xx to an id you have seen, or the sender will count it as a failure",
    "accepts two signatures, ours first": "split the signature header, and accept if any one matches",
    "accepts two signatures, ours last": "split the signature header, and accept if any one matches",
    "accepts events out of order": "respond with 2xx to an older event, and ignore it by its sequence",
    "accepts non-ASCII and odd spacing": "verify the body's raw bytes, not JSON that was parsed and re-serialised",
    "refuses a wrong signature": "compute the signature, compare it, and respond with 401 if it differs",
    "refuses a missing signature": "respond with 400 or 401 when there is no signature; never skip the check",
    "refuses a changed body": "include the whole body in what you verify",
    "refuses an old timestamp": "refuse a timestamp more than five minutes from now, or requests can be replayed",
    "answers within a second": "store the request, respond, and do the work afterwards",
    "does not redirect": "give senders the final URL: they do not follow redirects",
}


class ProbeCases:
    """Yields each check's name and its requests, signed lazily. A check that the scheme does not support has none."""

    def __init__(
        self, url: urls.Url, scheme: Scheme[Any], key: Any, data: bytes, type: str, headers: Mapping[str, str]
    ) -> None:
        self.url = url
        self._scheme = scheme
        self._keys = [key]
        self._data = data
        self._type = type
        self._headers = normalize_headers(DEFAULT_HEADERS) | normalize_headers(headers)
        signing: signatures.Signing = "ed25519" if isinstance(key, signatures.PublicKey) else "hmac"
        self._wrong_key = scheme.parse_key(signatures.generate_secret(signing), "ep_stranger")
        self._sequence = 0

    def __iter__(self) -> Iterator[tuple[str, list[HttpMessage]]]:
        scheme = self._scheme
        valid_keys = self._keys
        supports_multiple_signatures = scheme.supports_multiple_signatures
        yield "accepts a valid request", [valid := self._build_message()]
        yield "accepts a duplicate", [valid]
        yield (
            "accepts two signatures, ours first",
            [self._build_message([*valid_keys, self._wrong_key])] * supports_multiple_signatures,
        )
        yield (
            "accepts two signatures, ours last",
            [self._build_message([self._wrong_key, *valid_keys])] * supports_multiple_signatures,
        )
        resource = f"probe_{os.urandom(6).hex()}"
        yield "accepts events out of order", [self._build_message(resource=resource) for _ in range(2)][::-1]
        yield "accepts non-ASCII and odd spacing", [self._build_message(has_unusual_text=True)]
        yield "refuses a wrong signature", [self._build_message([self._wrong_key])]
        unsigned = self._build_message()
        changed = self._build_message()
        for name in scheme.get_signature_headers():
            del unsigned.headers[name]
        # Keep the body well-formed, so that only the signature check can reject it.
        is_json = changed.body.startswith(b"{")
        changed.body = changed.body[:-1] + b',"changed":true}' if is_json else changed.body + b"&Changed=true"
        yield "refuses a missing signature", [unsigned]
        yield "refuses a changed body", [changed]
        yield "refuses an old timestamp", [self._build_message(age_seconds=3600)] * scheme.has_timestamp

    def _build_message(
        self,
        keys: Sequence[Any] = (),
        *,
        resource: str | None = None,
        has_unusual_text: bool = False,
        age_seconds: float = 0,
    ) -> HttpMessage:
        now = time.time()
        headers = self._headers
        self._sequence += 1
        event = ValidatedEvent(self._type, self._data, DEFAULT_ACCOUNT, resource)
        body = build_envelope(event, ids.generate_id("evt", now), self._sequence, format_rfc3339(now))
        if self._scheme.name == "twilio" and self._data == b"{}":
            fields = {
                "MessageSid": ids.generate_id("SM2", now),
                "Body": "żółć  🙂 + &" if has_unusual_text else "probe",
            }
            body = urlencode(fields).encode()
            headers = headers | {"content-type": "application/x-www-form-urlencoded"}
        else:
            if self._scheme.name != "standard" and self._data.startswith(b"{"):
                body = self._to_provider_format(body)
            if has_unusual_text:
                body = '{ "probe" :\t"żółć 🙂" ,\n  "n": 1.0,'.encode() + body[1:]
        message = HttpMessage(headers, body, self.url.origin + self.url.target)
        return self._scheme.sign_message(
            keys or self._keys, ids.generate_id("msg", now), now - age_seconds, message, self._type
        )

    def _to_provider_format(self, body: bytes) -> bytes:
        """Move the user's data to the top level, where a provider's receiver expects the provider's fields."""
        fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
        event_id = bytes(fields["id"])
        user_fields = msgspec.json.decode(self._data, type=dict[str, msgspec.Raw])
        fields |= user_fields | ({"object": msgspec.Raw(b'"event"')} if self._scheme.name == "stripe" else {})
        body = msgspec.json.encode(fields)
        path = self._scheme.id_path
        return _set_json_field(body, path, event_id) if path else body


def _set_json_field(body: bytes, path: Sequence[str], value: bytes) -> bytes:
    if not path:
        return value
    fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw]) if body.startswith(b"{") else {}
    fields[path[0]] = msgspec.Raw(_set_json_field(bytes(fields.get(path[0], b"")), path[1:], value))
    return msgspec.json.encode(fields)


class Check(msgspec.Struct, kw_only=True):
    check: str
    result: Literal["pass", "fail", "skip"]
    saw: str
    fix: str | None


async def run_probe(
    cases: ProbeCases, ca_file: str | None, *, timeout_seconds: float, max_latency_seconds: float
) -> list[Check]:
    """Send `cases` and return the checks. Raises HookctlError if the receiver is unreachable.

    A request is aborted after `timeout_seconds`, and one that exceeds `max_latency_seconds` fails the latency check.
    """
    route = Route(url=cases.url, timeout=timeout_seconds, allowed_networks=None, ca_file=ca_file)
    client = HttpClient(route, time.time, pools := CurlPoolManager())
    checks: list[Check] = []
    outcomes: list[Outcome] = []
    try:
        for name, messages in cases:
            # From a receiver that takes no valid request, neither a refusal nor a failure would mean anything.
            if not messages or (checks and checks[0].result == "fail"):
                why = "not tried" if messages else "not in this scheme"
                checks.append(Check(check=name, result="skip", saw=why, fix=None))
                continue
            case_outcomes = [await send_message(client, message) for message in messages]
            outcomes += case_outcomes
            if not checks and case_outcomes[0].status_code is None and case_outcomes[0].timings.wait_ms is None:
                raise _make_unreachable_error(case_outcomes[0])
            checks.append(_evaluate_case(name, case_outcomes))
    finally:
        pools.close()
    max_duration_ms = max(outcome.duration_ms for outcome in outcomes)
    redirect = next((outcome.error for outcome in outcomes if 300 <= (outcome.status_code or 0) < 400), None)
    return [
        *checks,
        _build_check(
            "answers within a second",
            max_duration_ms <= max_latency_seconds * 1000,
            f"slowest {max_duration_ms:,.0f} ms",
        ),
        _build_check("does not redirect", redirect is None, redirect or "none"),
    ]


def _make_unreachable_error(outcome: Outcome) -> HookctlError:
    is_tls = outcome.error_kind in TLS_KINDS
    hint = "check the URL's scheme and host, and the server's certificate" if is_tls else "start it, or check the URL"
    code = "untrusted" if outcome.error_kind is FailureKind.TLS_UNTRUSTED else None
    return HookctlError(f"cannot reach the receiver: {outcome.error}", hint, code=code)


def _evaluate_case(name: str, outcomes: list[Outcome]) -> Check:
    observed = ", ".join(str(outcome.status_code or outcome.error) for outcome in outcomes)
    expected_statuses = range(200, 300) if name.startswith("accepts") else range(400, 500)
    unexpected_outcome = next((outcome for outcome in outcomes if outcome.status_code not in expected_statuses), None)
    return _build_check(
        name,
        unexpected_outcome is None,
        observed,
        _get_fix_for_outcome(name, unexpected_outcome) if unexpected_outcome else None,
    )


def _get_fix_for_outcome(name: str, outcome: Outcome) -> str | None:
    """Return the specific fix for a timeout, redirect or server error, or else None."""
    if outcome.error_kind is FailureKind.TIMEOUT:
        return _FIXES["answers within a second"]
    status = outcome.status_code or 500
    if 300 <= status < 400:
        return _FIXES["does not redirect"]
    if status < 500:
        return None
    return f"{_FIXES[name]}. It may have crashed: see its log" if name.startswith("accepts") else _SERVER_ERROR_FIX


def _build_check(name: str, has_passed: bool, observed: str, fix: str | None = None) -> Check:
    return Check(
        check=name,
        result="pass" if has_passed else "fail",
        saw=observed,
        fix=None if has_passed else fix or _FIXES[name],
    )
