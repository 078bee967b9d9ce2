"""Reconstructs a request for display, as `destination.py` builds it, without decrypting or signing anything."""

import codecs

from hookctl.core.errors import TooLarge
from hookctl.core.formats import bodies, endpoint_scheme, signatures
from hookctl.core.network.urls import MASK
from hookctl.core.records import Delivery, Endpoint, RequestView
from hookctl.net.http_client import DEFAULT_HEADERS, encode_headers


def build_request_view(
    endpoint: Endpoint, delivery: Delivery, envelope: bytes, now: float, max_bytes: int | None
) -> RequestView:
    body_format = bodies.load_body_format(endpoint.body)
    error = None
    try:
        body = body_format.render(envelope) if body_format else envelope
    except TooLarge as size_error:
        body = b""
        error = f"not sent: {size_error}"
    has_userinfo = "@" in endpoint.url.split("/")[2].partition("?")[0]
    headers = encode_headers(
        DEFAULT_HEADERS,
        [("authorization", MASK if has_userinfo or endpoint.oauth2 else None), *endpoint.headers.items()],
        [("content-type", body_format.content_type)] if body_format else [],
        _build_masked_signature_headers(endpoint, delivery, now).items(),
    )
    # The incremental decoder omits a truncated final character.
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(body[:max_bytes])
    return RequestView(endpoint.url, {name.decode(): value.decode() for name, value in headers}, text, len(body), error)


def _build_masked_signature_headers(endpoint: Endpoint, delivery: Delivery, now: float) -> dict[str, str]:
    headers = {
        name: value or MASK.encode() for name, value in signatures.build_signed_headers([], delivery.id, now, b"")
    }
    if endpoint.scheme:
        scheme = endpoint_scheme.load_scheme(endpoint.scheme)
        first_headers, second_headers = (
            dict(scheme.build_headers([key], delivery.id, delivery.type, now, b"")) for key in (b"1", b"2")
        )
        # A header whose value depends on the key is a signature.
        headers |= {
            name: value if value == second_headers[name] else MASK.encode() for name, value in first_headers.items()
        }
    return {name.decode(): value.decode() for name, value in headers.items()}
