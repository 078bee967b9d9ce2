"""A caching DNS resolver. libcurl's has twenty threads, which one customer's slow host names would exhaust."""

import asyncio
import socket
import threading
import time
from contextlib import suppress

Addresses = tuple[str, ...]

_CACHE_TTL_SECONDS = 60.0
_MAX_STALE_SECONDS = 120.0  # up to this age, an expired entry is used while it is refreshed


class Resolver:
    def __init__(self) -> None:
        self._cache: dict[str, tuple[Addresses, float]] = {}  # oldest first
        self._lookups: dict[str, asyncio.Future[Addresses]] = {}

    def get_cached_addresses(self, host: str) -> Addresses | None:
        """Return the cached addresses of `host`, or None. An expired entry is refreshed in the background."""
        if (
            not (cache_entry := self._cache.get(host))
            or (age := time.monotonic() - cache_entry[1]) > _MAX_STALE_SECONDS
        ):
            return None
        if age > _CACHE_TTL_SECONDS:
            with suppress(RuntimeError):
                self.resolve_host(host)
        return cache_entry[0]

    def invalidate_host(self, host: str) -> None:
        """Remove `host` from the cache."""
        self._cache.pop(host, None)

    def resolve_host(self, host: str) -> asyncio.Future[Addresses]:
        """Return a future for the addresses of `host`, empty if it has none.

        Raises RuntimeError if no thread can start.
        """
        if host not in self._lookups:
            loop = asyncio.get_running_loop()
            # Use a daemon thread, because a lookup cannot be interrupted and must not delay exit.
            threading.Thread(target=self._query_dns, args=(loop, host), name="hookctl-dns", daemon=True).start()
            self._lookups[host] = loop.create_future()
        return self._lookups[host]

    def _query_dns(self, loop: asyncio.AbstractEventLoop, host: str) -> None:
        addresses: Addresses = ()
        with suppress(OSError):
            entries = socket.getaddrinfo(host.encode(), None, type=socket.SOCK_STREAM)
            addresses = tuple(dict.fromkeys(str(address[0]) for *_, address in entries))
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(self._finish_lookup, host, addresses)

    def _finish_lookup(self, host: str, addresses: Addresses) -> None:
        self.invalidate_host(host)
        now = time.monotonic()
        while self._cache and self._cache[oldest := next(iter(self._cache))][1] < now - _MAX_STALE_SECONDS:
            del self._cache[oldest]
        if addresses:
            self._cache[host] = addresses, now
        self._lookups.pop(host).set_result(addresses)
