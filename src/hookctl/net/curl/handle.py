"""A libcurl easy handle: one request at a time, with the address guard on every connection that it opens."""

import errno
import re
import socket
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import pycurl

from hookctl.core.deliveries.failure import TLS_KINDS, FailureKind
from hookctl.core.deliveries.outcome import Timings
from hookctl.core.network import addresses
from hookctl.net.curl.errors import SOCKS_AUTHENTICATION_ERRORS, classify_error
from hookctl.net.curl.trust_store import TrustStore, get_default_trust_store
from hookctl.net.transport import (
    AddressRefusedError,
    Headers,
    HttpResponse,
    OutOfResourcesError,
    TransportCallback,
    TransportError,
    make_timeout_error,
)

type FailureCallback = Callable[[TransportError | OutOfResourcesError], None]

EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)

_MAX_DRAINED_BYTES = 256 * 1024  # draining a body keeps the connection reusable, up to this size
_UPLOAD_BUFFER_BYTES = 16 * 1024  # libcurl's minimum; each request in flight has one
_BLANK_LINE = re.compile(rb"\n[ \t\r]*\n")


class ConnectionPoolKey(NamedTuple):
    """The settings of a connection. Only requests with an equal key reuse it."""

    allowed_networks: tuple[str, ...] | None
    ca_file: str | None
    ca_mtime: float  # a pool reads the file only once
    client_cert: str | None
    client_key: str | None
    proxy: str | None
    http1_only: bool
    max_response_bytes: int
    method: str


class TransferOptions(msgspec.Struct, frozen=True, gc=False):
    """The settings that a route's requests share, and that are not part of its `ConnectionPoolKey`."""

    origin: str
    target: bytes
    timeout: float  # the route's timeout, for error messages
    timeout_ms: int  # what remains of it after the DNS lookup
    address_option: tuple[int, list[str]] | None = None  # the libcurl option that pins the host's addresses


_NO_OPTIONS = TransferOptions("", b"", 0, 0)


class CurlHandle:
    def __init__(self, curl: pycurl.Curl, pool_key: ConnectionPoolKey, pool_options: dict[int, Any]) -> None:
        """Configure `curl` with `pool_options`, the result of `build_pool_options(pool_key)`."""
        self.curl = curl
        self.options = _NO_OPTIONS
        self._pool_key = pool_key
        self._callbacks: tuple[TransportCallback, FailureCallback] | None = None
        self._header_lines: list[bytes] = []
        self._body = b""
        self._received_bytes = 0
        self._has_large_body = False
        self._has_opened_socket = False
        self._is_out_of_sockets = False
        self._refused_address: str | None = None
        curl.setopt(pycurl.HEADERFUNCTION, self._header_lines.append)
        curl.setopt(pycurl.WRITEFUNCTION, self._on_body)
        curl.setopt(pycurl.OPENSOCKETFUNCTION, self._open_socket)
        for option, value in pool_options.items():
            curl.setopt(option, value)

    def load_request(
        self,
        options: TransferOptions,
        headers: Headers,
        body: bytes,
        on_done: TransportCallback,
        on_failure: FailureCallback,
    ) -> None:
        """Configure the next request. If it gets no response, `on_failure` is called before `on_done`."""
        curl = self.curl
        if options is not (previous := self.options):
            self.options = options
            curl.setopt(pycurl.REQUEST_TARGET, options.target)  # libcurl would normalize it as part of the URL
            if options.origin != previous.origin:
                curl.setopt(pycurl.URL, options.origin)
            if options.timeout_ms != previous.timeout_ms:
                curl.setopt(pycurl.TIMEOUT_MS, options.timeout_ms)
            if options.address_option:  # even if it is unchanged, because a pool's handles share one DNS cache
                curl.setopt(*options.address_option)
        # libcurl drops "Name: " and sends "Name;" as an empty header.
        lines = [b": ".join(header) if header[1] else header[0] + b";" for header in headers]
        if has_large_body := len(body) > _UPLOAD_BUFFER_BYTES:
            lines.append(b"Expect:")  # stops libcurl from waiting for 100 Continue
        curl.setopt(pycurl.HTTPHEADER, lines)
        curl.setopt(pycurl.POSTFIELDS, body)
        self._callbacks = (on_done, on_failure)
        self._has_large_body = has_large_body
        self._body = b""
        self._received_bytes = 0
        self._has_opened_socket = False
        self._is_out_of_sockets = False
        self._refused_address = None

    def finish_request(self, code: int, message: str) -> None:
        """Report the response if its final headers arrived, even if the body failed; else the error for `code`.

        The callbacks may load the next request.
        """
        assert self._callbacks
        on_done, on_failure = self._callbacks
        self._callbacks = None  # they refer to the delivery and its body
        if self._has_large_body:
            self.curl.setopt(pycurl.POSTFIELDS, b"")  # otherwise an idle handle keeps the body in memory
        status = self.curl.getinfo_raw(pycurl.RESPONSE_CODE)
        header_block = b"".join(self._header_lines).rpartition(b"\nHTTP/")[2]  # skip CONNECT and 1xx responses
        self._header_lines.clear()
        if status >= 200 and (end := _BLANK_LINE.search(header_block)):
            on_done(HttpResponse(status, header_block[: end.start()], self._body, self._get_timings()))
        else:
            on_failure(error := self._build_error(code, message))
            on_done(error)

    def _on_body(self, chunk: bytes) -> int:
        self._body += chunk[: self._pool_key.max_response_bytes - len(self._body)]
        self._received_bytes += len(chunk)
        return len(chunk) if self._received_bytes <= _MAX_DRAINED_BYTES else 0

    def _open_socket(self, purpose: int, address: Any) -> Any:
        """Open a socket if `address` is allowed. Checking it at connect time prevents DNS rebinding."""
        allowed_networks = self._pool_key.allowed_networks
        if (
            allowed_networks is not None
            and not self._pool_key.proxy
            and not addresses.is_allowed(address.addr[0], allowed_networks)
        ):
            self._refused_address = address.addr[0]
            return pycurl.SOCKET_BAD
        self._has_opened_socket = True
        try:
            return _AutoClosingSocket(address.family, address.socktype, address.protocol)
        except OSError as error:
            self._is_out_of_sockets |= error.errno in EXHAUSTED
            return pycurl.SOCKET_BAD

    def _build_error(self, code: int, message: str) -> TransportError | OutOfResourcesError:
        if self._refused_address and not self._has_opened_socket:
            return AddressRefusedError(self._refused_address)
        is_unsent = not self.curl.getinfo(pycurl.REQUEST_SIZE)
        if is_unsent and (self._is_out_of_sockets or not has_free_sockets()):
            return OutOfResourcesError("out of sockets")
        timings = msgspec.structs.replace(self._get_timings(), wait_ms=None) if is_unsent else self._get_timings()
        kind, cause = classify_error(code, message)
        is_proxy_unavailable = self._is_proxy_unavailable(kind)
        if code == pycurl.E_OPERATION_TIMEDOUT and not is_proxy_unavailable:
            return make_timeout_error(self.options.timeout, timings)
        if self._pool_key.proxy:
            cause += " (through the proxy)"
        return TransportError(FailureKind.PROXY_UNAVAILABLE if is_proxy_unavailable else kind, cause, timings)

    def _is_proxy_unavailable(self, kind: FailureKind) -> bool:
        """Return whether the TCP or TLS connection to the proxy failed, or the proxy rejected its credentials."""
        if not self._pool_key.proxy or not self._has_opened_socket:
            return False
        if self.curl.getinfo(pycurl.PROXY_ERROR) in SOCKS_AUTHENTICATION_ERRORS:
            return True
        connect_status = self.curl.getinfo(pycurl.HTTP_CONNECTCODE)
        if not connect_status and kind in TLS_KINDS:  # the endpoint's handshake starts only after the CONNECT response
            return True
        return connect_status == 407 or not self.curl.getinfo(pycurl.PRIMARY_IP)

    def _get_timings(self) -> Timings:
        getinfo = self.curl.getinfo_raw
        wait_ms = None
        if sent_at := getinfo(pycurl.PRETRANSFER_TIME):
            responded_at = getinfo(pycurl.STARTTRANSFER_TIME) or getinfo(pycurl.TOTAL_TIME)
            wait_ms = (responded_at - sent_at) * 1000 if responded_at > sent_at else 0.0
        if not self._has_opened_socket:
            return Timings(None, None, None, wait_ms)
        dns = getinfo(pycurl.NAMELOOKUP_TIME)
        connect = getinfo(pycurl.CONNECT_TIME)
        tls = getinfo(pycurl.APPCONNECT_TIME)
        return Timings(
            dns * 1000, (connect - dns) * 1000 if connect else None, (tls - connect) * 1000 if tls else None, wait_ms
        )


class _AutoClosingSocket(socket.socket):
    """A socket that closes without a ResourceWarning, because pycurl duplicates it and discards the original."""

    __del__ = socket.socket.close


def has_free_sockets() -> bool:
    """Return whether two sockets can be opened. DNS and TLS report descriptor exhaustion as a remote failure."""
    try:
        with socket.socket(), socket.socket():
            return True
    except OSError as error:
        return error.errno not in EXHAUSTED


def build_pool_options(pool_key: ConnectionPoolKey) -> dict[int, Any]:
    """Return the libcurl options of every handle in a pool for `pool_key`."""
    options: dict[int, Any] = {
        pycurl.PROTOCOLS: pycurl.PROTO_HTTP | pycurl.PROTO_HTTPS,
        pycurl.NOSIGNAL: True,
        pycurl.UPLOAD_BUFFERSIZE: _UPLOAD_BUFFER_BYTES,
        pycurl.PROXY: pool_key.proxy or "",  # "" also disables the proxy environment variables
        pycurl.NOPROXY: "",
        # libcurl resolves only the proxy's host, and would cache a failure. Any timeout but 0 or -1 makes
        # it scan the whole DNS cache after each request.
        pycurl.DNS_CACHE_TIMEOUT: 0 if pool_key.proxy else -1,
        pycurl.HTTPPROXYTUNNEL: True,
        **_build_tls_options(pool_key),
    }
    if pool_key.method != "POST":
        options[pycurl.CUSTOMREQUEST] = pool_key.method
    if pool_key.http1_only:
        options[pycurl.HTTP_VERSION] = pycurl.CURL_HTTP_VERSION_1_1
    if pool_key.proxy and pool_key.proxy.startswith("https:"):
        options |= get_default_trust_store().get_curl_options(proxy=True)
    return options


def _build_tls_options(pool_key: ConnectionPoolKey) -> dict[int, Any]:
    files = {pycurl.SSLCERT: pool_key.client_cert, pycurl.SSLKEY: pool_key.client_key}
    trust_store = TrustStore(pool_key.ca_file) if pool_key.ca_file else get_default_trust_store()
    return trust_store.get_curl_options() | {option: path for option, path in files.items() if path}
