"""One request and its response on a server connection: the `receive` and `send` of an ASGI application."""

import asyncio
from collections.abc import Iterable
from http import HTTPStatus

from starlette.types import Message, Scope

from hookctl.core.limits import RETRY_AFTER_SECONDS

_REASON_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
_STATUS_LINES = {code: b"HTTP/1.1 %d %b\r\n" % (code, _REASON_PHRASES.get(code, b"")) for code in range(100, 600)}


class HttpExchange:
    """A response is written in one piece, so the application must give it a Content-Length and cannot stream it."""

    __slots__ = (
        "_date_header",
        "_expects_continue",
        "_receiver",
        "_response_headers",
        "_transport",
        "is_body_complete",
        "is_response_sent",
        "keep_alive",
        "scope",
        "started_at",
        "status",
        "unread_body",
    )

    def __init__(
        self, scope: Scope, transport: asyncio.Transport, date_header: bytes, keep_alive: bool, expects_continue: bool
    ) -> None:
        self.scope = scope
        self.keep_alive = keep_alive
        self.unread_body = bytearray()
        self.is_body_complete = False
        self.status: int | None = None
        self.is_response_sent = False
        self.started_at = 0.0  # the monotonic time at which the application or the fast path got the request
        self._transport = transport
        self._date_header = date_header
        self._expects_continue = expects_continue
        self._receiver: asyncio.Future[None] | None = None

    def wake_receiver(self) -> None:
        """Resume `receive`, because there is more of the body or the client has disconnected."""
        if self._receiver and not self._receiver.done():
            self._receiver.set_result(None)

    async def receive(self) -> Message:
        while not (self.unread_body or self.is_body_complete):
            if self._transport.is_closing():
                return {"type": "http.disconnect"}
            if self._expects_continue:
                self._expects_continue = False
                self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self._transport.resume_reading()
            self._receiver = asyncio.get_running_loop().create_future()
            await self._receiver
        chunk = bytes(self.unread_body)
        self.unread_body.clear()
        return {"type": "http.request", "body": chunk, "more_body": not self.is_body_complete}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._response_headers = _encode_headers(message.get("headers", ()))
            self.status = message["status"]
            return
        if self.status is None or self.is_response_sent or message.get("more_body"):
            raise RuntimeError("a response must be one http.response.start and then one http.response.body message")
        body = b"" if self.scope["method"] == "HEAD" else message.get("body", b"")
        self.write_response(self.status, self._response_headers, body)

    def write_response(self, status: int, header_lines: bytes, body: bytes) -> None:
        self.status = status
        self.is_response_sent = True
        transport = self._transport
        if transport.is_closing():
            return
        if self._expects_continue and not self.is_body_complete:
            self.keep_alive = False  # the client may omit the body, and its next request would be parsed as that body
        head_end = b"\r\n" if self.keep_alive else b"connection: close\r\n\r\n"
        transport.writelines((b"".join((_STATUS_LINES[status], self._date_header, header_lines, head_end)), body))
        if self.keep_alive or transport.is_closing():
            return
        if self.is_body_complete:
            transport.close()
        else:
            # `close` with unread input sends a TCP reset, and the client, or nginx, would lose the response.
            transport.write_eof()


def build_empty_response(status: int) -> bytes:
    """Return a response that has no body and closes the connection."""
    retry_header = b"retry-after: %d\r\n" % RETRY_AFTER_SECONDS if status == 503 else b""
    return _STATUS_LINES[status] + retry_header + b"content-length: 0\r\nconnection: close\r\n\r\n"


def _encode_headers(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    lines = [b"%b: %b\r\n" % header for header in headers]
    text = b"".join(lines)
    if not text.count(b"\r") == text.count(b"\n") == len(lines):
        raise ValueError("a response header contains a line break")
    return text
