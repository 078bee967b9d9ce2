"""Implement Twilio's scheme, which signs the URL and the form fields. For other bodies, the URL has the body's hash."""

import base64
import hashlib
import hmac
import re
from collections.abc import Sequence
from operator import attrgetter
from urllib.parse import parse_qs, parse_qsl, quote, urlencode

import msgspec

from hookctl.core.errors import UsageError
from hookctl.core.formats.schemes.base import MalformedRequestError, Scheme, derive_webhook_id, encode_text_key
from hookctl.core.inbox import HttpMessage
from hookctl.core.network import urls

_MAX_FORM_BYTES = 256 * 1024  # a form is parsed before verification, using many times its size in memory
_URL_PARTS = re.compile(r"(\w+://[^/?]*?)(:\d+)?([/?].*)?")


class TwilioScheme(Scheme[bytes]):
    name = "twilio"
    signature_header = "x-twilio-signature"
    id_header = "i-twilio-idempotency-token"
    methods = ("POST", "GET")
    signed_content = attrgetter("url", "body")

    def parse_key(self, secret: str, endpoint_id: str | None = None) -> bytes:
        return encode_text_key(secret)

    def get_webhook_id(self, message: HttpMessage) -> str:
        return self.find_header(message, self.id_header) or derive_webhook_id(
            b"%b %b" % (message.url.encode(), message.body)
        )

    def verify_signature(self, key: bytes, message: HttpMessage) -> bool:
        if any(body_hash != hashlib.sha256(message.body).hexdigest() for body_hash in _get_body_hashes(message.url)):
            return False
        fields = _serialize_form(message)
        signature = self.require_header(message, self.signature_header).encode("latin-1")
        return any(
            hmac.compare_digest(_compute_mac(key, url, fields, message), signature)
            for url in _list_url_variants(message.url)
        )

    def sign_message(
        self, keys: Sequence[bytes], webhook_id: str, signed_at: float, message: HttpMessage, event_type: str = ""
    ) -> HttpMessage:
        is_json = "json" in message.headers.get("content-type", "") or message.body.lstrip().startswith((b"{", b"["))
        if is_json and message.body and message.url and not _get_body_hashes(message.url):
            url = urls.append_query(message.url, f"bodySHA256={hashlib.sha256(message.body).hexdigest()}")
            message = msgspec.structs.replace(message, url=url)
        mac = _compute_mac(keys[0], message.url, _serialize_form(message), message)
        token = webhook_id.encode("latin-1")
        return self._replace_headers(message, [(b"i-twilio-idempotency-token", token), (b"x-twilio-signature", mac)])

    def sign_edited_copy(
        self, keys: Sequence[bytes], webhook_id: str, signed_at: float, message: HttpMessage
    ) -> HttpMessage:
        base_url, _, query = message.url.partition("?")
        remaining_query = "&".join(field for field in query.split("&") if not field.startswith("bodySHA256="))
        message = msgspec.structs.replace(message, url=urls.append_query(base_url, remaining_query))
        return super().sign_edited_copy(keys, webhook_id, signed_at, message)


def _serialize_form(message: HttpMessage) -> bytes:
    if not message.url:
        raise UsageError("a Twilio signature covers the URL, so the URL is required", "give the public URL")
    if _get_body_hashes(message.url):
        return b""
    if len(message.body) > _MAX_FORM_BYTES:
        raise MalformedRequestError("the form is over the limit of 256 KiB")
    fields = parse_qsl(message.body.decode("latin-1"), keep_blank_values=True, encoding="latin-1")
    return "".join(name + value for name, value in sorted(set(fields))).encode("latin-1")


def _compute_mac(key: bytes, url: str, fields: bytes, message: HttpMessage) -> bytes:
    is_shared_key = "HMAC_SHA256" in message.headers.get("x-twilio-webhooks-signature-settings", "").upper()
    return base64.b64encode(hmac.digest(key, url.encode() + fields, "sha256" if is_shared_key else "sha1"))


def _list_url_variants(url: str) -> set[str]:
    """Return the forms of `url` that Twilio may have signed: with or without the port, and with each query encoding."""
    origin, port, target = match.groups("") if (match := _URL_PARTS.fullmatch(url)) else ("", "", url)
    path, separator, query = target.partition("?")
    # Twilio's Node.js library tries both the browser's encoding of the query and that of `querystring`.
    fields = parse_qs(query, keep_blank_values=True, errors="surrogateescape")
    reencoded_query = urlencode(fields, doseq=True, safe="!'()*", errors="surrogateescape", quote_via=quote)
    queries = (
        query,
        re.sub("[ \"'<>]", lambda match: quote(match[0]), query),
        query.replace("%27", "'"),
        reencoded_query,
    )
    ports = ("", port or (":443" if origin.startswith("https") else ":80"))
    return {origin + port + path + separator + query for port in ports for query in queries}


def _get_body_hashes(url: str) -> list[str]:
    return parse_qs(url.partition("?")[2]).get("bodySHA256", [])
