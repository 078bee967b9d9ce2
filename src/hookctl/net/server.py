"""The HTTP server of `serve`, `listen` and `ui`: it binds sockets, accepts connections and shuts down gracefully."""

import asyncio
import errno
import math
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from email.utils import formatdate
from functools import partial

from starlette.types import ASGIApp

from hookctl.core.errors import HookctlError
from hookctl.core.limits import DEFAULT_SERVER_LIMITS, ServerLimits
from hookctl.core.network.urls import bracket_host
from hookctl.net.file_limit import raise_file_limit
from hookctl.net.http_connection import FastPath, HttpConnection, RequestLogger, ServerState

_BACKLOG = 2048
_CHECK_INTERVAL_SECONDS = 0.1
# By default the kernel buffers megabytes of a response, outside the memory budget, and reports progress so rarely that
# a slow client would hit the write timeout.
_MAX_UNSENT_KERNEL_BYTES = 64 * 1024
_TCP_NOTSENT_LOWAT = 25  # Linux; missing from `socket` in Python builds made with old C headers


@contextmanager
def bind_sockets(host: str, port: int) -> Iterator[list[socket.socket]]:
    """Yield a listening socket on `port` for each address of `host`, so that `localhost` serves IPv4 and IPv6."""
    with ExitStack() as stack:
        sockets: list[socket.socket] = []
        try:
            address_infos = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
            for family, address in sorted({(entry[0], entry[4][0]) for entry in address_infos}):
                try:
                    sockets.append(
                        stack.enter_context(socket.create_server((address, port), family=family, backlog=_BACKLOG))
                    )
                    port = sockets[0].getsockname()[1]
                except OSError as error:
                    if not sockets or error.errno == errno.EADDRINUSE:
                        raise
        except (OSError, UnicodeError) as error:
            raise make_bind_error(host, port, error) from None
        for listener in sockets:
            _limit_unsent_bytes(listener)
        yield sockets


def clone_listener(listener: socket.socket) -> socket.socket:
    """Return another socket on the address of `listener`, for another process to accept connections on.

    Linux spreads connections over the sockets that have SO_REUSEPORT. `bind_sockets` binds without that option, so a
    second server still finds the port in use. Other systems do not spread them, so their processes share one queue.
    """
    if sys.platform != "linux":
        return listener.dup()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    clone = socket.create_server(listener.getsockname(), family=listener.family, backlog=_BACKLOG, reuse_port=True)
    _limit_unsent_bytes(clone)
    return clone


def _limit_unsent_bytes(listener: socket.socket) -> None:
    if sys.platform == "linux":  # accepted sockets inherit the option
        listener.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _MAX_UNSENT_KERNEL_BYTES)


def make_bind_error(host: str, port: int, error: Exception, code: str = "port_in_use") -> HookctlError:
    if getattr(error, "errno", None) == errno.EADDRINUSE:
        return HookctlError(f"port {port} is in use", "stop what is using it, or choose another", code=code)
    cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
    return HookctlError(f"cannot listen on {host}, port {port}: {cause}", "check the host and the port")


def get_server_url(host: str, sockets: list[socket.socket]) -> str:
    return f"http://{bracket_host(host)}:{sockets[0].getsockname()[1]}"


async def run_server(
    app: ASGIApp,
    sockets: list[socket.socket],
    stop: threading.Event,
    limits: ServerLimits = DEFAULT_SERVER_LIMITS,
    log_request: RequestLogger | None = None,
    fast_path: FastPath | None = None,
) -> None:
    """Serve `app` on `sockets` until `stop` is set, and then until the requests in progress complete or time out."""
    raise_file_limit()
    state = ServerState(app, limits, log_request, fast_path)
    create_server = partial(asyncio.get_running_loop().create_server, partial(HttpConnection, state), backlog=_BACKLOG)
    servers = [await create_server(sock=listener) for listener in sockets]
    while not stop.is_set():
        await _check_connections(state, shutdown_deadline=math.inf)
    for server in servers:
        server.close()
    shutdown_deadline = time.monotonic() + limits.stall_timeout_seconds
    await asyncio.sleep(0)  # a connection that was just accepted joins `state.connections`
    while state.connections:
        await _check_connections(state, shutdown_deadline)


async def _check_connections(state: ServerState, shutdown_deadline: float) -> None:
    """Update the Date header, close the connections that are past a deadline or over a limit, and sleep."""
    state.date_header = b"date: %b\r\n" % formatdate(usegmt=True).encode()
    now = time.monotonic()
    for connection in list(state.connections):
        connection.enforce_deadlines(now, shutdown_deadline)
    _reject_largest_headers(state.connections, state.limits.max_incomplete_header_bytes)
    await asyncio.sleep(_CHECK_INTERVAL_SECONDS)


def _reject_largest_headers(connections: set[HttpConnection], max_total_bytes: int) -> None:
    """If incomplete headers exceed `max_total_bytes`, reject the connections that hold more than an equal share."""
    sizes = {connection: size for connection in connections if (size := connection.get_incomplete_header_size())}
    if sum(sizes.values()) > max_total_bytes:
        for connection, size in sizes.items():
            if size * len(sizes) > max_total_bytes:
                connection.reject_request(503)
