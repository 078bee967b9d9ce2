"""One HTTP/1.1 server connection: it parses requests with httptools, enforces `ServerLimits` and runs the ASGI app.

No timer is set per request. The server calls `enforce_deadlines` periodically instead.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import httptools
from starlette.types import ASGIApp, Scope

from hookctl.core.limits import ServerLimits
from hookctl.net.http_exchange import HttpExchange, build_empty_response

CONNECTION_KEY = "hookctl.connection"  # the scope's `HttpConnection`
IS_BUFFERED_KEY = "hookctl.is_buffered"  # whether the whole request arrived before the application started

_ASGI_VERSIONS = {"version": "3.0", "spec_version": "2.3"}
_MAX_UNREAD_BODY_BYTES = 64 * 1024
_PARSED_HEADER_OVERHEAD_BYTES = 128  # a tuple and two `bytes` objects

# Called after each request with its scope, the response's status (None if there was none) and its duration in seconds.
type RequestLogger = Callable[[Scope, int | None, float], None]

# Called with a small, complete request and an upper bound of its size in bytes, before a task is created for it. If it
# returns True, it must later call the connection's `finish_exchange` or `resume_exchange`, exactly once.
type FastPath = Callable[[HttpConnection, HttpExchange, int], bool]


@dataclass(slots=True)
class ServerState:
    """What all connections of one server share."""

    app: ASGIApp
    limits: ServerLimits
    log_request: RequestLogger | None
    fast_path: FastPath | None
    connections: set[HttpConnection] = field(default_factory=set)  # those that are open or still run a request
    date_header: bytes = b""


class HttpConnection(asyncio.Protocol):
    def __init__(self, server: ServerState) -> None:
        self._server = server
        self._limits = server.limits
        self._loop = asyncio.get_running_loop()
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)  # None: ignore input
        self._exchanges: deque[HttpExchange] = deque()  # the request in progress, and then the pipelined ones
        self._task: asyncio.Task[None] | None = None
        self._is_disconnected = False

        # The request that is being parsed.
        self._url = b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._is_reading_headers = False
        self._uploading_exchange: HttpExchange | None = None  # set from the end of its headers to the end of its body
        self._header_bytes = 0  # received since the last progress, so that trailers count too
        self._incomplete_header_bytes = 0  # an upper bound, since it counts whole reads

        self._active_at = time.monotonic()
        self._read_deadline = self._active_at + self._limits.stall_timeout_seconds  # infinite between requests
        self._write_deadline = math.inf
        self._unsent_bytes = 0
        self.writable = asyncio.Event()  # set while the buffer is below its high-water mark, and after a disconnect
        self.writable.set()

    # asyncio's callbacks

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        self._scope_template: dict[str, Any] = {
            "type": "http",
            "asgi": _ASGI_VERSIONS,
            "scheme": "http",
            "root_path": "",
            "server": _get_address(transport, "sockname"),
            "client": _get_address(transport, "peername"),
            CONNECTION_KEY: self,
            # Set for each request. Listing them here avoids resizing each copy.
            **dict.fromkeys(("http_version", "method", "path", "raw_path", "query_string", "headers")),
        }
        self._server.connections.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._is_disconnected = True
        # Break the reference cycles, which only the garbage collector could free.
        self._parser = None
        self._uploading_exchange = None
        self._scope_template = {}
        self.writable.set()
        if self._exchanges:
            self._exchanges[0].wake_receiver()
        else:
            self._server.connections.discard(self)

    def eof_received(self) -> bool:
        """Return whether to keep the transport open: a client that has half-closed can still read its responses."""
        return self._close_after_pending_responses()

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()

    def data_received(self, data: bytes) -> None:
        if not self._parser:
            return
        was_idle = not self._exchanges
        self._active_at = time.monotonic()
        # Body bytes extend the deadline, but a rate below `min_bytes_per_second` still reaches it.
        if self._uploading_exchange:
            self._read_deadline += len(data) / self._limits.min_bytes_per_second
        self._header_bytes += len(data)
        request_bytes = self._incomplete_header_bytes + len(data)
        self._parse_input(data)
        if self._header_bytes or self._is_reading_headers or self._uploading_exchange:  # a request is incomplete
            self._read_deadline = min(self._read_deadline, self._active_at + self._limits.stall_timeout_seconds)
            if self._is_reading_headers:
                self._incomplete_header_bytes += len(data)
            if self._header_bytes > self._limits.max_header_bytes:
                self.reject_request(431)
        if len(self._exchanges) > 1:
            self._transport.pause_reading()
        # Start after parsing, so that the application finds a small body complete and never waits for it.
        if was_idle and self._exchanges:
            exchange = self._exchanges[0]
            exchange.started_at = self._active_at
            fast_path = self._server.fast_path
            if not (
                fast_path
                and exchange.is_body_complete
                and request_bytes <= _MAX_UNREAD_BODY_BYTES
                and self.writable.is_set()
                and not self._transport.is_closing()
                and fast_path(self, exchange, request_bytes)
            ):
                self._start_task(self._run_exchanges())

    def _parse_input(self, data: bytes) -> None:
        while self._parser:
            try:
                self._parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                data = self._restart_without_upgrade(self._parser) + data[upgrade.args[0] :]
            except httptools.HttpParserError:
                self.reject_request(400)

    def _restart_without_upgrade(self, parser: httptools.HttpRequestParser) -> bytes:
        """Replace `parser`, and return the request's head without its Upgrade header, to be parsed again.

        That header makes httptools skip the body. Java's client and `curl --http2` send one.
        """
        self._parser = httptools.HttpRequestParser(self)
        request_line = b"%b %b HTTP/%b" % (parser.get_method(), self._url, parser.get_http_version().encode())
        header_lines = [b"%b: %b" % header for header in self._headers if header[0] != b"upgrade"]
        return b"\r\n".join([request_line, *header_lines, b"", b""])

    # The parser's callbacks. An exception in one is a parse error.

    def on_message_begin(self) -> None:
        self._url = b""
        self._headers = []
        self._is_reading_headers = True

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._is_reading_headers:  # trailers are discarded
            self._headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        parser = self._parser
        assert parser
        method = parser.get_method().decode()
        if method == "CONNECT":
            raise httptools.HttpParserError("CONNECT is not supported")
        if parser.should_upgrade():
            return
        if len(self._exchanges) >= self._limits.max_pipelined_requests:
            self.abort_transport()  # an error response would be read as the response to an earlier request
            raise httptools.HttpParserError("the requests exceed max_pipelined_requests")
        if self._header_bytes > self._limits.max_header_bytes:  # that count may include the start of the body
            self._check_header_size()
        http_version = parser.get_http_version()
        host_count = 0
        expects_continue = False
        for name, value in self._headers:
            if name == b"host":
                host_count += 1
            elif name == b"expect":
                expects_continue = value.lower() == b"100-continue" and http_version == "1.1"
        if host_count != 1 and (host_count or http_version == "1.1"):
            raise httptools.HttpParserError("RFC 9112 requires exactly one Host header")
        scope = self._scope_template.copy()
        scope["http_version"] = http_version
        scope["method"] = method
        scope["path"], scope["raw_path"], scope["query_string"] = _parse_target(self._url)
        scope["headers"] = self._headers
        keep_alive = http_version == "1.1" and parser.should_keep_alive()
        self._uploading_exchange = HttpExchange(
            scope, self._transport, self._server.date_header, keep_alive, expects_continue
        )
        self._exchanges.append(self._uploading_exchange)
        self._is_reading_headers = False
        self._header_bytes = 0
        self._incomplete_header_bytes = 0
        self._read_deadline = self._active_at + self._limits.stall_timeout_seconds

    def _check_header_size(self) -> None:
        size = len(self._url) + sum(len(name) + len(value) + len(b": \r\n") for name, value in self._headers)
        if size > self._limits.max_header_bytes:
            self.reject_request(431)
            raise httptools.HttpParserError("the headers exceed max_header_bytes")

    def on_body(self, chunk: bytes) -> None:
        self._header_bytes = 0
        exchange = self._uploading_exchange
        assert exchange
        if exchange.status is None:  # after an early response, the rest of the body is discarded
            exchange.unread_body += chunk
            if len(exchange.unread_body) > _MAX_UNREAD_BODY_BYTES:
                self._transport.pause_reading()
            if self._task:
                exchange.wake_receiver()

    def on_message_complete(self) -> None:
        if exchange := self._uploading_exchange:  # None for a request with an Upgrade header
            exchange.is_body_complete = True
            if self._task:
                exchange.wake_receiver()
            self._uploading_exchange = None
            self._header_bytes = 0
            self._read_deadline = math.inf
            if exchange.is_response_sent and not exchange.keep_alive:  # `HttpExchange.send` only half-closed
                self._transport.close()

    # Running the application

    def finish_exchange(self, status: int, header_lines: bytes, body: bytes) -> None:
        """Respond to the request that the fast path accepted."""
        self._exchanges[0].write_response(status, header_lines, body)
        self._end_exchange()
        if self._exchanges or self._is_disconnected:
            self._start_task(self._run_exchanges())

    def resume_exchange(self) -> None:
        """Pass the request that the fast path accepted to the application, even if the client has disconnected."""

        async def run_remaining_exchanges() -> None:
            await self._run_application()
            await self._run_exchanges()

        self._start_task(run_remaining_exchanges())

    def _start_task(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._task = asyncio.Task(coroutine, loop=self._loop, eager_start=True)

    async def _run_exchanges(self) -> None:
        transport = self._transport
        exchanges = self._exchanges
        while exchanges and not transport.is_closing():
            if not self.writable.is_set():  # the client has not read the previous response
                await self.writable.wait()
                continue
            exchanges[0].started_at = time.monotonic()
            await self._run_application()
        exchanges.clear()
        self._task = None
        if self._is_disconnected:
            self._server.connections.discard(self)
        elif not transport.is_closing():
            transport.resume_reading()

    async def _run_application(self) -> None:
        exchange = self._exchanges[0]
        exchange.scope[IS_BUFFERED_KEY] = exchange.is_body_complete
        try:
            await self._server.app(exchange.scope, exchange.receive, exchange.send)
        except (Exception, asyncio.CancelledError) as error:  # the cleanup below must run
            self._loop.call_exception_handler({"message": "Exception in ASGI application", "exception": error})
        if not exchange.is_response_sent:
            self._close_with_status(500)
        self._end_exchange()

    def _end_exchange(self) -> None:
        exchange = self._exchanges.popleft()
        self._active_at = time.monotonic()
        if log_request := self._server.log_request:
            log_request(exchange.scope, exchange.status, self._active_at - exchange.started_at)

    # Limits and shutdown

    def enforce_deadlines(self, now: float, shutdown_deadline: float) -> None:
        """Close the connection if it is past a deadline. `shutdown_deadline` is infinite until the server stops."""
        if self._is_disconnected:
            return
        is_stopping = shutdown_deadline < math.inf
        self._enforce_write_deadline(now, can_extend=not is_stopping)
        if now > self._read_deadline:
            self.reject_request(408)
        elif not self._exchanges:
            is_idle = self._read_deadline == math.inf
            if is_stopping or (is_idle and now > self._active_at + self._limits.keep_alive_timeout_seconds):
                self._transport.close()
        elif is_stopping:
            self._exchanges[-1].keep_alive = False
            if now > shutdown_deadline and self._read_deadline < math.inf:
                self.reject_request(503)  # a slow upload could delay shutdown by 30 minutes

    def _enforce_write_deadline(self, now: float, *, can_extend: bool) -> None:
        """Abort once the client is `stall_timeout_seconds` behind a read rate of `min_bytes_per_second`."""
        unsent_bytes = self._transport.get_write_buffer_size()
        sent_bytes = max(self._unsent_bytes - unsent_bytes, 0)
        self._unsent_bytes = unsent_bytes
        if unsent_bytes:
            if can_extend:
                self._write_deadline += sent_bytes / self._limits.min_bytes_per_second
            self._write_deadline = min(self._write_deadline, now + self._limits.stall_timeout_seconds)
            if now > self._write_deadline:
                self.abort_transport()  # `close` would wait for the buffer to drain
        elif can_extend:
            self._write_deadline = math.inf

    def get_incomplete_header_size(self) -> int:
        """Return the bytes of memory that the headers being received may occupy."""
        if not self._is_reading_headers:
            return 0
        return self._incomplete_header_bytes + _PARSED_HEADER_OVERHEAD_BYTES * len(self._headers)

    def reject_request(self, status: int) -> None:
        """Respond to the request that is being received with `status`, and close the connection.

        If earlier requests have no response yet, close after theirs instead, since `status` would be read as theirs.
        """
        rejected_exchange = self._uploading_exchange
        self._parser = None
        self._uploading_exchange = None
        self._headers = []
        self._is_reading_headers = False
        self._header_bytes = 0
        self._read_deadline = math.inf
        if self._close_after_pending_responses():
            return
        if rejected_exchange and rejected_exchange.status:
            self._transport.close()
        else:
            self._close_with_status(status)

    def _close_after_pending_responses(self) -> bool:
        """Disable keep-alive on the last complete request that has no response yet. Return whether there is one."""
        for exchange in reversed(self._exchanges):
            if exchange.is_body_complete and not exchange.status:
                exchange.keep_alive = False
                return True
        return False

    def _close_with_status(self, status: int) -> None:
        if not self._transport.is_closing():
            self._transport.write(build_empty_response(status))
            self._transport.close()

    def abort_transport(self) -> None:
        self._transport.abort()


@lru_cache(maxsize=16)  # most requests share a few targets
def _parse_target(target: bytes) -> tuple[str, bytes, bytes]:
    """Return the decoded path, the raw path and the query string."""
    url = httptools.parse_url(target)
    raw_path = url.path or b"/"  # an absolute-form target may have no path
    return unquote(raw_path.decode("ascii")), raw_path, url.query or b""


def _get_address(transport: asyncio.Transport, name: str) -> tuple[str, int] | None:
    address = transport.get_extra_info(name)
    return address[:2] if address else None
