"""A listener's verification keys: either configured explicitly, or loaded from the endpoints that point at it."""

import asyncio
import threading
import time
from typing import Any

from hookctl.core.formats import signatures
from hookctl.core.inbox import to_display_path, to_stored_path
from hookctl.core.network import addresses, urls
from hookctl.net.batcher import AsyncBatcher
from hookctl.store import endpoints
from hookctl.store.db.database import Database
from hookctl.store.db.lock_retry import retry_on_lock_timeout

_CACHE_TTL_SECONDS = 0.2


class Keyring:
    def __init__(
        self,
        db: Database,
        host: str,
        port: int,
        static_keys: list[Any] | None,
        stop: threading.Event,
        reload_delay_seconds: float,
    ) -> None:
        self._reload_delay_seconds = reload_delay_seconds
        self.static_keys = static_keys
        self._db = db
        self._host = host
        self._port = port
        self._keys_by_path: dict[str, list[signatures.SigningKey]] = {}
        self._expires_at = 0.0
        self._reload_batcher = AsyncBatcher[None, None](
            lambda waiters: retry_on_lock_timeout(stop, self._reload_keys, waiters)
        )

    @property
    def paths(self) -> list[str]:
        return sorted(map(to_display_path, self._keys_by_path))

    async def get_keys(self, path: str, *, reload: bool = False) -> list[Any]:
        """Return the keys for `path`, which is in its stored form, newest first. `reload` bypasses the cache."""
        if self.static_keys:
            return self.static_keys
        if reload:
            await asyncio.sleep(
                max(0, self._expires_at - _CACHE_TTL_SECONDS + self._reload_delay_seconds - time.monotonic())
            )
        if reload or time.monotonic() > self._expires_at:
            await self._reload_batcher.submit(None)
        return self._keys_by_path.get(path, [])

    def _reload_keys(self, waiters: list[None]) -> list[None]:
        keys_by_path: dict[str, list[signatures.SigningKey]] = {}
        with self._db.read(transaction=True):
            stored_endpoints = endpoints.find_endpoints_by_port(self._db, self._port)
        for endpoint in sorted(stored_endpoints, key=lambda endpoint: endpoint.id, reverse=True):
            url = urls.parse_url(endpoint.credentials.url)
            if url.port == self._port and self._may_reach_listener(url.host, endpoint.settings.allowed_networks):
                secrets = endpoint.credentials.get_active_secrets(self._db.get_time())
                keys = [signatures.parse_signing_key(secret.text, endpoint.id) for secret in secrets]
                keys_by_path.setdefault(to_stored_path(url.target.partition("?")[0]), []).extend(keys)
        self._keys_by_path = keys_by_path
        self._expires_at = time.monotonic() + _CACHE_TTL_SECONDS
        return waiters

    def _may_reach_listener(self, host: str, allowed_networks: tuple[str, ...]) -> bool:
        """Check `allowed_networks`, which only the operator sets. A customer can choose any URL and any secret."""
        if not addresses.is_local(host):
            return host == self._host and bool(allowed_networks)
        loopback = [host] if addresses.parse_ip_literal(host) else ["127.0.0.1", "::1"]
        return any(addresses.is_allowed(address, allowed_networks) for address in loopback)
