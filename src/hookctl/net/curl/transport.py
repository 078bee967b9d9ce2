"""The transport for one route: it resolves the host and submits each request to a connection pool."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
import pycurl

from hookctl.core.deliveries.failure import FailureKind
from hookctl.core.network import addresses
from hookctl.core.network.urls import bracket_host
from hookctl.net import loop
from hookctl.net.curl.handle import ConnectionPoolKey, TransferOptions, has_free_sockets
from hookctl.net.curl.pool import CurlPool
from hookctl.net.curl.pools import CurlPoolManager
from hookctl.net.resolver import Addresses
from hookctl.net.transport import (
    AddressRefusedError,
    Headers,
    OutOfResourcesError,
    Route,
    TransportCallback,
    TransportError,
    TransportResult,
    make_timeout_error,
)


class CurlTransport:
    def __init__(self, route: Route, pools: CurlPoolManager) -> None:
        self._route = route
        self._pools = pools
        self._origin = route.url.origin
        self._pool_key = _build_pool_key(route, http1_only=route.http1_only)
        self._static_addresses = addresses.resolve_static(route.url.host)
        self.public_host = addresses.get_public_host(route.url.host)
        self._pool: CurlPool | None = None  # the last pool used, which holds this route's connections
        self._options: TransferOptions | None = None
        self._options_addresses: Addresses = ()  # the addresses that `_options` pins

    def send(
        self,
        target: bytes,
        headers: Headers,
        body: bytes,
        callback: TransportCallback,
        resolved_addresses: Addresses = (),
        dns_seconds: float = 0.0,
    ) -> None:
        """Implement `Transport.send`. After a DNS lookup, it is called again with the lookup's result and duration."""
        ip_addresses = (
            self._static_addresses
            or resolved_addresses
            or self._pools.resolver.get_cached_addresses(self._route.url.host)
        )
        if not ip_addresses:
            loop.spawn_task(self._resolve_and_send(target, headers, body, callback))
            return
        options = self._options
        pool = self._pool
        try:
            if options is None or target != options.target or ip_addresses != self._options_addresses:
                options = self._update_options(target, ip_addresses)
            if pool is None or not pool.has_capacity(self._origin):
                pool = self._pool = self._pools.select_pool(self._pool_key, self._origin)
        except (AddressRefusedError, OutOfResourcesError) as error:
            self._handle_failure(error)
            asyncio.get_running_loop().call_soon(callback, error)
            return
        if dns_seconds:
            timeout_ms = max(round((options.timeout - dns_seconds) * 1000), 1)
            options = msgspec.structs.replace(options, timeout_ms=timeout_ms)
        pool.start_transfer(options, headers, body, callback, self._handle_failure)

    async def _resolve_and_send(
        self, target: bytes, headers: Headers, body: bytes, callback: TransportCallback
    ) -> None:
        host = self._route.url.host
        timeout = self._route.timeout
        started_at = time.monotonic()
        try:
            ip_addresses = await asyncio.wait_for(asyncio.shield(self._pools.resolver.resolve_host(host)), timeout)
        except TimeoutError:
            return callback(make_timeout_error(timeout))
        except RuntimeError:
            return callback(OutOfResourcesError("out of threads"))
        if ip_addresses:
            dns_seconds = time.monotonic() - started_at
            callback = partial(_add_dns_timing, dns_seconds, callback)
            return self.send(target, headers, body, callback, ip_addresses, dns_seconds)
        if not has_free_sockets():
            return callback(OutOfResourcesError("out of sockets"))
        return callback(TransportError(FailureKind.DNS, f"DNS error: could not resolve {host}"))

    def _update_options(self, target: bytes, ip_addresses: Addresses) -> TransferOptions:
        if not self._static_addresses:
            self.public_host = addresses.get_public_host(self._route.url.host, ip_addresses)
        timeout = self._route.timeout
        address_option = self._build_address_option(ip_addresses)
        self._options = TransferOptions(self._origin, target, timeout, round(timeout * 1000), address_option)
        self._options_addresses = ip_addresses
        return self._options

    def _build_address_option(self, ip_addresses: Addresses) -> tuple[int, list[str]] | None:
        """Return the libcurl option that makes a connection use `ip_addresses`, if it needs one."""
        route = self._route
        url = route.url
        if route.proxy:  # the address guard cannot see the proxy's connection, so pin a validated address
            hosts = sorted(ip_addresses, key=lambda host: ":" in host)  # IPv4 first: the proxy may lack IPv6
            allowed = [
                host
                for host in hosts
                if route.allowed_networks is None or addresses.is_allowed(host, route.allowed_networks)
            ]
            if not allowed:
                raise AddressRefusedError(hosts[0])
            return pycurl.CONNECT_TO, [f"::{bracket_host(allowed[0])}:"]
        if self._static_addresses:
            return None
        prefix = "+" * url.host.startswith("-")  # libcurl parses a leading "-" as a cache removal
        return pycurl.RESOLVE, [f"{prefix}{url.host}:{url.port}:{','.join(map(bracket_host, ip_addresses))}"]

    def _handle_failure(self, error: TransportError | OutOfResourcesError) -> None:
        """Make the retry resolve the host again, load a changed CA file, and use HTTP/1.1 if HTTP/2 failed."""
        self._pools.resolver.invalidate_host(self._route.url.host)
        has_http2_failed = isinstance(error, TransportError) and error.kind is FailureKind.HTTP2_PROTOCOL
        pool_key = _build_pool_key(self._route, http1_only=self._pool_key.http1_only or has_http2_failed)
        if pool_key != self._pool_key:
            self._pool_key = pool_key
            self._pool = None


def _add_dns_timing(dns_seconds: float, callback: TransportCallback, result: TransportResult) -> None:
    if not isinstance(result, OutOfResourcesError):
        result.timings = msgspec.structs.replace(result.timings, dns_ms=dns_seconds * 1000)
    callback(result)


def _build_pool_key(route: Route, *, http1_only: bool) -> ConnectionPoolKey:
    ca_mtime = 0.0
    if route.ca_file:
        with suppress(OSError):  # libcurl reports an unreadable file
            ca_mtime = Path(route.ca_file).stat().st_mtime
    tls = (route.ca_file, ca_mtime, route.client_cert, route.client_key)
    return ConnectionPoolKey(
        route.allowed_networks, *tls, route.proxy, http1_only, route.max_response_bytes, route.method
    )
