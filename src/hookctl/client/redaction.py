"""Redact what restricted roles read: the operator's file paths and settings, and for a viewer also URL paths.

No heuristic can distinguish a secret from a name, so every URL path is masked.
"""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from hookctl.core.deliveries.failure import LIBCURL_KINDS, FailureKind
from hookctl.core.endpoints.endpoint import get_redacted_settings
from hookctl.core.errors import HookctlError
from hookctl.core.events.event import ALERTS_ACCOUNT
from hookctl.core.limits import SNAPSHOT_MAX_AGE_SECONDS
from hookctl.core.network import urls
from hookctl.core.records import AttemptRecord, Endpoint
from hookctl.core.roles import VIEWER, Actor
from hookctl.store.db.database import Database
lazy from hookctl.net.redaction import Redactor
lazy from hookctl.store import endpoints

# libcurl's errors name certificate files. A path may contain spaces, so the rest of the message is masked too.
_FILE_PATH = re.compile(r"(?<![\w/])(?:/(?!/)|\w:\\|\\\\).*", re.DOTALL)
_URL = re.compile(r"\b[a-z][a-z0-9+.-]{0,15}://\S+", re.IGNORECASE)
# A Location header may be relative, have spaces or be repeated, so only its first origin is kept.
_REDIRECT = re.compile(r"(\b3\d\d to )(?:(https?://)(?:[^/?#\s]*@)?([^/?#\s]*))?(.*)", re.DOTALL | re.IGNORECASE)
_SLASH = r"(?:\\?/|\\u002f|%2f|&#x2f;|&#47;)"  # in plain text, JSON, URL and HTML encoding
_ORIGIN_OR_PATH = re.compile(
    rf'(?P<origin>(?::|%3a){_SLASH}{{2}}(?:(?!{_SLASH})[^\s"<>])*)|(?<!<){_SLASH}[^\s"<>]+', re.IGNORECASE
)
_ALERT_TEXT_FIELDS = ("url", "last_error", "message")


class RoleRedactor:
    """Implement `records.FieldRedactor` for a customer or a viewer."""

    def __init__(self, actor: Actor, db: Database) -> None:
        self._actor = actor
        self._db = db
        self._is_viewer = actor.role is VIEWER

    def redact_result(self, result: Any) -> Any:
        """Redact each record in `result` in place. A record with no `redact_fields` raises instead of leaking."""
        if isinstance(result, list):
            return [self.redact_result(item) for item in result]
        if isinstance(result, Iterator):
            return (self.redact_result(item) for item in result)
        if isinstance(result, msgspec.Struct):
            result.redact_fields(self)  # type: ignore[attr-defined]
        return result

    def redact_exception(self, error: HookctlError) -> None:
        error.cause = _mask_file_paths(error.cause, error.values.get("error_kind"))
        error.args = (error.cause, error.hint)

    def mask_error(self, message: str | None, error_kind: FailureKind | None) -> str | None:
        if not message:
            return message
        message = _mask_file_paths(message, error_kind)
        return _mask_urls(message) if self._is_viewer else message

    def mask_url(self, url: str) -> str:
        return urls.mask_path(url) if self._is_viewer else url

    def mask_settings(self, endpoint: Endpoint) -> None:
        if self._is_viewer and endpoint.oauth2:
            endpoint.oauth2 = {key: _mask_oauth2_value(value) for key, value in endpoint.oauth2.items()}
        for name, value in get_redacted_settings(endpoint, self._actor).items():
            setattr(endpoint, name, value)

    def mask_responses(self, endpoint_id: str, attempts: list[AttemptRecord]) -> None:
        if not self._is_viewer:
            return
        url, changed_at = endpoints.get_url_history(self._db, endpoint_id)
        body_redactor = Redactor("", ()).with_secrets(*urls.get_path_values(url))
        for attempt in attempts:
            if changed_at is not None and attempt.at.timestamp() <= changed_at + SNAPSHOT_MAX_AGE_SECONDS:
                attempt.response = attempt.response and urls.MASK  # it may quote a previous URL, which is not stored
            else:
                response = _ORIGIN_OR_PATH.sub(lambda match: match["origin"] or f"/{urls.MASK}", attempt.response)
                attempt.response = body_redactor.redact_body(response.encode()).decode(errors="replace")


def mask_event_data(actor: Actor, account: str, data: bytes) -> bytes:
    """Mask an alert's `data` for a viewer, because it quotes an endpoint's URL and last error."""
    if actor.role is not VIEWER or account != ALERTS_ACCOUNT or not data.lstrip().startswith(b"{"):
        return data
    fields = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    for name in fields.keys() & _ALERT_TEXT_FIELDS:
        if bytes(fields[name]).startswith(b'"'):
            fields[name] = msgspec.Raw(msgspec.json.encode(_mask_urls(msgspec.json.decode(fields[name]))))
    return msgspec.json.encode(fields)


def mask_envelope(actor: Actor, account: str, envelope: bytes) -> bytes:
    """Mask the data in `envelope`. Call this before a template or filter reads it, as either can reveal a value."""
    if actor.role is not VIEWER or account != ALERTS_ACCOUNT:
        return envelope
    fields = msgspec.json.decode(envelope, type=dict[str, msgspec.Raw])
    fields["data"] = msgspec.Raw(mask_event_data(actor, account, bytes(fields["data"])))
    return msgspec.json.encode(fields)


def _mask_oauth2_value(value: Any) -> Any:
    """Mask URLs in `value`, because an OAuth 2 audience or resource is often the endpoint's URL."""
    if isinstance(value, list):
        return [_mask_urls(item) for item in value]
    return _mask_urls(value) if isinstance(value, str) else value


def _mask_urls(message: str) -> str:
    return _REDIRECT.sub(_mask_redirect, _URL.sub(lambda url: urls.mask_path(url[0]), message))


def _mask_redirect(redirect: re.Match[str]) -> str:
    prefix, scheme, host, rest = redirect.groups("")
    return prefix + scheme + host + (rest if rest in ("", "/") else "/" * bool(scheme) + urls.MASK)


def _mask_file_paths(message: str, error_kind: object) -> str:
    return _FILE_PATH.sub("***", message) if error_kind in LIBCURL_KINDS else message
