"""Sign and verify requests according to a `SchemeDescription`."""

import hmac
import re
from binascii import b2a_base64, hexlify
from collections.abc import Mapping, Sequence
from functools import partial
from operator import attrgetter
from urllib.parse import unquote

from hookctl.core.errors import InvalidInput
from hookctl.core.formats.schemes.base import (
    MAX_SIGNATURE_COUNT,
    MalformedRequestError,
    Scheme,
    derive_webhook_id,
    encode_text_key,
    parse_integer_timestamp,
)
from hookctl.core.formats.schemes.body_fields import get_body_field, replace_body_field
from hookctl.core.formats.schemes.description import (
    LABEL_PLACEHOLDERS,
    TIME_PLACEHOLDERS,
    Layout,
    SchemeDescription,
    split_fields,
    validate_description,
)
from hookctl.core.formats.signatures import decode_base64
from hookctl.core.inbox import HttpMessage


class _SchemeHeader:
    def __init__(self, name: str, text: str, separator: str | None) -> None:
        self.name = name.lower()
        self.wire_name = name.encode()
        self.text = text
        self.layout = Layout(text)
        fields = split_fields(text, separator)
        self._separator = (separator.strip() or separator) if separator and "{signature}" in fields else None
        self._fields = [Layout(field) for field in fields]

    def parse_value(self, value: str, name: str) -> str | None:
        """Return the value of the placeholder `name` in the header `value`, or None."""
        if name == "signature" and self._separator:
            return value  # the other fields are harmless, because they never equal a signature
        layout = next(field for field in self._fields if name in field.names)
        fields = value.split(self._separator, 2 * MAX_SIGNATURE_COUNT) if self._separator else [value]
        return next((values[name] for field in fields if (values := layout.parse_values(field.strip()))), None)


class DescribedScheme(Scheme[bytes]):
    def __init__(
        self, description: SchemeDescription, name: str = "custom", aliases: Mapping[str, Sequence[str]] | None = None
    ) -> None:
        self._delimiters = validate_description(description)
        self.description = description
        self.name = name
        self.aliases = aliases or {}
        self._content = Layout(description.content)
        self._hash = description.hash
        self._encode = hexlify if description.encoding == "hex" else partial(b2a_base64, newline=False)
        self._mac_prefix, self._mac_suffix = (text.encode() for text in Layout(description.signature).literals)
        self._separator = (description.separator or "").encode()
        self._headers = [_SchemeHeader(*header, description.separator) for header in description.headers]
        self._formats = [(header.wire_name, header.layout.format) for header in self._headers]
        self._headers_by_placeholder: dict[str, list[_SchemeHeader]] = {}
        for header in self._headers:
            for placeholder in header.layout.names:
                self._headers_by_placeholder.setdefault(placeholder, []).append(header)
        # These match the characters that are invalid in a header or that delimit the label.
        self._escape_patterns = {
            label.encode(): re.compile(f"[^ -~]|^ | $|[\\0{re.escape(''.join(self._delimiters[label]))}]")
            for label in LABEL_PLACEHOLDERS
            if label in self._headers_by_placeholder
        }
        self._time_placeholder = next((name for name in self._content.names if name in TIME_PLACEHOLDERS), None)
        self.header_names = frozenset(header.name for header in self._headers)
        self.signature_header, *self.alternative_signature_headers = (
            header.name for header in self._headers_by_placeholder["signature"]
        )
        self.id_header = next((header.name for header in self._headers if header.text == "{id}"), None)
        self.id_path = (description.id or "").split(".")[1:]
        self.has_timestamp = bool(self._time_placeholder)
        self.supports_multiple_signatures = bool(self._separator)
        self.needs_type = "type" in self._headers_by_placeholder
        if not description.id and "id" not in self._content.names:
            self.signed_content = attrgetter("body")

    def parse_key(self, secret: str, endpoint_id: str | None = None) -> bytes:
        text = encode_text_key(secret)
        if text.startswith((b"whsk_", b"whpk_")):
            raise InvalidInput("an Ed25519 key works only with the standard scheme", field="secret")
        if self.description.key == "text":
            return text
        if key := decode_base64(text.removeprefix(b"whsec_").decode("latin-1").replace("-", "+").replace("_", "/")):
            return key
        raise InvalidInput(
            "the secret is not base64, as this scheme needs", "copy the complete secret again", field="secret"
        )

    def build_headers(
        self, keys: Sequence[bytes], webhook_id: str, event_type: str, now: float, body: bytes
    ) -> list[tuple[bytes, bytes]]:
        """Return the scheme's headers for `body`, signed with `keys` at `now`. This is on the sender's hot path.

        A single-signature scheme uses the first key.
        """
        values = _build_placeholder_values(body, now)
        for label, escape_pattern in self._escape_patterns.items():
            values[label] = escape_pattern.sub(
                _percent_encode_match, webhook_id if label == b"id" else event_type
            ).encode()
        values[b"signature"] = self._build_signatures(keys, values)
        return [(name, layout % values) for name, layout in self._formats]

    def sign_message(
        self, keys: Sequence[bytes], webhook_id: str, signed_at: float, message: HttpMessage, event_type: str = ""
    ) -> HttpMessage:
        return self._replace_headers(message, self.build_headers(keys, webhook_id, event_type, signed_at, message.body))

    def resign_message(
        self, keys: Sequence[bytes], webhook_id: str, signed_at: float, message: HttpMessage
    ) -> HttpMessage:
        """Return `message` with a new timestamp and signature, and its labels unchanged."""
        values = _build_placeholder_values(message.body, signed_at)
        for label in LABEL_PLACEHOLDERS:
            values[label.encode()] = self._get_label(message, label).encode("latin-1")
        values[b"signature"] = self._build_signatures(keys, values)
        changed_headers = [header for header in self._headers if set(header.layout.names) - set(LABEL_PLACEHOLDERS)]
        return self._replace_headers(
            message, [(header.wire_name, header.layout.format % values) for header in changed_headers]
        )

    def sign_edited_copy(
        self, keys: Sequence[bytes], webhook_id: str, signed_at: float, message: HttpMessage
    ) -> HttpMessage:
        copy = self._copy_with_id(message, webhook_id)
        if self.description.id or (self.id_path and get_body_field(copy.body, self.id_path)):
            copy.body = replace_body_field(copy.body, self.id_path, webhook_id)
        return self.sign_message(keys, webhook_id, signed_at, copy, unquote(self._get_label(message, "type")))

    def get_timestamp(self, message: HttpMessage) -> int | None:
        if not self._time_placeholder:
            return None
        text = self._get_unambiguous_value(message, self._time_placeholder)
        is_seconds = self._time_placeholder == "timestamp"
        number = parse_integer_timestamp(text, "seconds" if is_seconds else "milliseconds")
        if str(number) != text:  # otherwise a zero could be moved from the body to the timestamp
            raise MalformedRequestError(f"the timestamp {text!r} starts with a zero")
        return number if is_seconds else number // 1000

    def get_webhook_id(self, message: HttpMessage) -> str:
        if "id" in self._headers_by_placeholder:
            return self._get_unambiguous_value(message, "id")
        if self.id_path and (body_id := get_body_field(message.body, self.id_path)):
            return body_id
        if self.description.id:
            field = "an id" if self.description.id == "body.id" else ".".join(self.id_path)
            raise MalformedRequestError(f"the body is not a JSON object with {field}")
        return message.headers.get("webhook-id") or derive_webhook_id(self.build_signed_content(message))

    def verify_signature(self, key: bytes, message: HttpMessage) -> bool:
        expected = self._build_signature(key, self.build_signed_content(message))
        values = self._read_values(message, "signature")
        return any(self._contains_signature(value.encode("latin-1"), expected) for value in values)

    def _contains_signature(self, header_value: bytes, expected: bytes) -> bool:
        if not self._separator:
            return hmac.compare_digest(expected, header_value)
        entries = [
            entry.strip()
            for entry in header_value.split(self._separator.strip() or self._separator, MAX_SIGNATURE_COUNT)
        ]
        # The values of a repeated header are joined by commas.
        return any(
            hmac.compare_digest(expected, entry if self._mac_suffix else entry.removesuffix(b",")) for entry in entries
        )

    def build_signed_content(self, message: HttpMessage) -> bytes:
        """Return the bytes that the signature of `message` must cover."""
        names = (name for name in self._content.names if name != "body")
        values = {name.encode(): self._get_unambiguous_value(message, name).encode("latin-1") for name in names}
        return self._content.format % (values | {b"body": message.body})

    def _get_label(self, message: HttpMessage, label: str) -> str:
        values = (
            header.parse_value(self.find_header(message, header.name) or "", label)
            for header in self._headers_by_placeholder.get(label, ())
        )
        return next(filter(None, values), "")

    def _get_unambiguous_value(self, message: HttpMessage, name: str) -> str:
        value, *other_values = self._read_values(message, name)
        if other_values:
            raise MalformedRequestError(f"the headers have conflicting values for the {name}")
        if delimiters := [delimiter for delimiter in self._delimiters.get(name, ()) if delimiter in value]:
            raise MalformedRequestError(f"the {name} has {min(delimiters)!r}, which is its delimiter in this scheme")
        return value

    def _read_values(self, message: HttpMessage, name: str) -> set[str]:
        """Read `name` from each header that carries it. Of several signature headers, one readable header suffices."""
        headers = self._headers_by_placeholder[name]
        if self.alternative_signature_headers:
            present = [header for header in headers if self.find_header(message, header.name)]
            readable = [
                header for header in present if header.parse_value(self.require_header(message, header.name), name)
            ]
            required = [header for header in headers if "signature" not in header.layout.names]
            headers = required + readable or present or headers  # if none is readable, `_require_value` raises
        return {self._require_value(message, header, name) for header in headers}

    def _require_value(self, message: HttpMessage, header: _SchemeHeader, name: str) -> str:
        if not (value := header.parse_value(self.require_header(message, header.name), name)):
            raise MalformedRequestError(f"the {header.name} header has no {name}: its form is {header.text}")
        return value

    def _build_signatures(self, keys: Sequence[bytes], values: dict[bytes, bytes]) -> bytes:
        content = self._content.format % values
        return self._separator.join(
            [self._build_signature(key, content) for key in (keys if self._separator else keys[:1])]
        )

    def _build_signature(self, key: bytes, content: bytes) -> bytes:
        return self._mac_prefix + self._encode(hmac.digest(key, content, self._hash)) + self._mac_suffix


def _build_placeholder_values(body: bytes, signed_at: float) -> dict[bytes, bytes]:
    return {b"body": body, b"timestamp": b"%d" % signed_at, b"timestamp_ms": b"%d" % (signed_at * 1000)}


def _percent_encode_match(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match[0].encode(errors="replace"))
