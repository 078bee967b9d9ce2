"""Assembles the API from its routes."""

from collections.abc import Iterable, Mapping
from functools import cache, partial
from typing import Any, Literal

import msgspec

from hookctl.client.hookctl import Hookctl
from hookctl.core.endpoints.settings import SETTINGS
from hookctl.core.limits import DEFAULT_SERVER_LIMITS, CustomerLimits, ServerLimits
from hookctl.core.network import addresses
from hookctl.core.roles import Actor
from hookctl.net.batcher import AsyncBatcher
from hookctl.net.memory_budget import MemoryBudget
from hookctl.web.api import accounts, deliveries, endpoints, events, openapi, portal_links, tokens, types
from hookctl.web.api.auth import Authenticator
from hookctl.web.api.dispatch import Api
from hookctl.web.api.emit_fast_path import EmitFastPath
from hookctl.web.api.routing import Operation
from hookctl.web.threads import RouteExecutor


class Health(msgspec.Struct):
    status: Literal["ok"]


def create_app(
    hooks: Hookctl,
    networks: Iterable[str] = (),
    limits: CustomerLimits = CustomerLimits(),  # noqa: B008
    defaults: Mapping[str, Any] | None = None,
    public_url: str | None = None,
    server_limits: ServerLimits = DEFAULT_SERVER_LIMITS,
) -> Api:
    """Create the API application. Endpoints created through it get the allowed `networks` and `defaults` settings."""
    short_timeout_hooks = hooks.with_short_lock_timeout()
    allowed_networks = addresses.parse_networks(block for entry in networks for block in entry.split(","))
    settings = {name: SETTINGS[name].parse_value(value, None) for name, value in (defaults or {}).items()}
    make_actor = partial(Actor.from_token, networks=allowed_networks, limits=limits, defaults=settings)
    authenticator = Authenticator(short_timeout_hooks, make_actor)

    def check_store(requests: list[None]) -> list[None]:
        hooks.check()
        return requests

    # /health is unauthenticated, so concurrent requests are batched into one thread and one write.
    health_batcher = AsyncBatcher[None, None](check_store)

    async def health() -> Health:
        """Check that the store is writable."""
        await health_batcher.submit(None)
        return Health("ok")

    async def get_openapi_document() -> dict[str, Any]:
        return build_document()

    committer = events.create_committer(short_timeout_hooks, authenticator, hooks.lock_timeout)
    routes = [
        *events.build_routes(committer),
        *endpoints.ROUTES,
        *deliveries.ROUTES,
        *types.ROUTES,
        *accounts.ROUTES,
        *tokens.ROUTES,
        *portal_links.build_routes(public_url),
        Operation("GET", "/health", health, public=True),
    ]
    build_document = cache(partial(openapi.build_document, routes.copy()))  # on first use, for a faster start
    routes.append(Operation("GET", "/openapi.json", get_openapi_document, public=True))
    memory_budget = MemoryBudget(server_limits)
    fast_path = EmitFastPath(authenticator, committer, memory_budget).accept_request
    return Api(routes, authenticator, RouteExecutor(hooks, short_timeout_hooks), memory_budget, fast_path)
