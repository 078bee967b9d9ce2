"""Sending an `HttpMessage` unmodified, for the forwarder and the probe."""

from urllib.parse import quote

from hookctl.core.deliveries.outcome import Outcome
from hookctl.core.inbox import HttpMessage
from hookctl.net.http_client import HttpClient
from hookctl.net.redaction import Redactor

# Hop-by-hop headers, which the transport sets itself.
_HOP_BY_HOP_HEADERS = {
    *("host", "content-length", "transfer-encoding", "connection", "keep-alive"),
    *("expect", "upgrade", "te", "trailer", "proxy-authorization", "proxy-connection"),
}
_DEFAULT_CONTENT_TYPE = {"content-type": "application/octet-stream"}  # the HTTP default; libcurl's default is a form


async def send_message(client: HttpClient, message: HttpMessage, redactor: Redactor | None = None) -> Outcome:
    """Send `message`, whose URL must have the origin of `client`, and return the outcome."""
    url = client.route.url
    headers = (
        _DEFAULT_CONTENT_TYPE | message.headers | ({"authorization": url.authorization} if url.authorization else {})
    )
    raw_headers = [
        (name.encode("latin-1"), value.encode("latin-1"))
        for name, value in headers.items()
        if name not in _HOP_BY_HOP_HEADERS
    ]
    target = quote(message.url.removeprefix(url.origin), safe=bytes(range(0x21, 0x7F)), encoding="latin-1")
    return (await client.send_with_fallback(raw_headers, message.body, target, redactor))[0]
