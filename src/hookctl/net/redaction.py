"""Redaction of an endpoint's credentials in a response or an error message that quotes the request."""

import html
import json
import re
from collections.abc import Iterable
from functools import cached_property
from urllib.parse import quote, unquote, unquote_plus

from hookctl.core.deliveries.outcome import MAX_STORED_RESPONSE_BYTES
from hookctl.core.network import urls

_MIN_SECRET_LENGTH = 8  # a shorter value is more likely an ordinary word of the response than a credential
_MASK = urls.MASK.encode()
_SEPARATORS = re.compile(r'[\s;,="]+')  # as in `Bearer TOKEN` and `session=TOKEN; theme=dark`


class Redactor:
    def __init__(self, url: str, header_values: Iterable[str | None]) -> None:
        self._url = url
        self._header_values = [value for value in header_values if value]

    def with_secrets(self, *values: str) -> Redactor:
        return _ExtendedRedactor(self, values)

    def redact_body(self, body: bytes) -> bytes:
        if len(body) >= MAX_STORED_RESPONSE_BYTES:  # truncation may have split a secret
            candidates = (
                (body.find(secret[:_MIN_SECRET_LENGTH], -len(secret)), secret) for secret in self._encoded_secrets
            )
            if cut_offsets := [start for start, secret in candidates if start >= 0 and secret.startswith(body[start:])]:
                body = body[: min(cut_offsets)] + _MASK
        return self._mask_secrets(body) if len(body) >= _MIN_SECRET_LENGTH else body

    def redact_error(self, text: str) -> str:
        return self._mask_secrets(text.encode(errors="replace")).decode()

    def _mask_secrets(self, text: bytes) -> bytes:
        for secret in self._encoded_secrets:
            text = text.replace(secret, _MASK)
        return text

    @cached_property
    def _encoded_secrets(self) -> list[bytes]:
        values = [word for value in self._header_values for word in (value, *_SEPARATORS.split(value))]
        values += [
            decode(part) for part in urls.extract_credentials(self._url) for decode in (str, unquote, unquote_plus)
        ]
        return _encode_secrets(values)


class _ExtendedRedactor(Redactor):
    """Adds `values` without splitting them into words: a token server could send thousands, new ones each time."""

    def __init__(self, base: Redactor, values: Iterable[str]) -> None:
        self._base = base
        self._values = values

    @cached_property
    def _encoded_secrets(self) -> list[bytes]:
        return _encode_secrets(self._values, self._base._encoded_secrets)


def _encode_secrets(values: Iterable[str], base_secrets: Iterable[bytes] = ()) -> list[bytes]:
    """Return all encodings of `values`, longest first, so that a secret that contains another is masked in full."""
    encoded_secrets = {
        secret.encode()
        for value in set(values)
        if len(value) >= _MIN_SECRET_LENGTH
        for secret in _list_encodings(value)
    }
    return sorted(encoded_secrets.union(base_secrets), key=len, reverse=True)


def _list_encodings(value: str) -> list[str]:
    """Return `value` as it would appear in plain text, a URL, HTML and JSON."""
    html_encoded = html.escape(value)
    json_encoded = json.dumps(value)[1:-1]
    url_encoded = [quote(value, safe=safe) for safe in ("", "/", bytes(range(0x21, 0x7F)))]
    return [
        value,
        *url_encoded,
        html_encoded,
        html_encoded.replace("&#x27;", "&#39;"),
        json_encoded,
        json_encoded.replace("/", "\\/"),
    ]
