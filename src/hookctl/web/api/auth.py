"""Bearer token authentication. Routes can reach the store only through the client scoped to the request's token."""

from collections.abc import Callable, Iterable

import msgspec
from starlette.types import Scope

from hookctl.client.hookctl import Hookctl
from hookctl.core.cache import SizeBoundedCache
from hookctl.core.records import Token
from hookctl.core.roles import Actor
from hookctl.net.batcher import AsyncBatcher
from hookctl.web.problems import UnauthorizedError
from hookctl.web.scope import get_header

_MAX_CACHED_CALLERS = 1000


class Caller(msgspec.Struct, frozen=True):
    secret: str
    token: Token
    actor: Actor
    hooks: Hookctl  # restricted to `actor`
    is_cached: bool = False  # its token was looked up before this request began

    def __repr__(self) -> str:
        return f"Caller({self.token.id})"


class Authenticator:
    """Every request's token is looked up after the request begins, so revocation is immediate."""

    def __init__(self, hooks: Hookctl, make_actor: Callable[[Token], Actor]) -> None:
        self._hooks = hooks
        self.make_actor = make_actor
        self._batcher = AsyncBatcher[str, Caller](self._authenticate_batch)
        self._callers = SizeBoundedCache[str, Caller | None](_MAX_CACHED_CALLERS, lambda secret, caller: 1)

    async def authenticate_secret(self, secret: str) -> Caller:
        """Return the caller that has `secret`, or raise `UnauthorizedError`. Concurrent calls share one query."""
        if not secret:
            raise UnauthorizedError
        return await self._batcher.submit(secret)

    def get_cached_caller(self, secret: str) -> Caller | None:
        """Return the result of the last lookup of `secret`. The token may have expired or been revoked since."""
        return self._callers.get(secret)

    def look_up_callers(self, secrets: Iterable[str]) -> dict[str, Caller]:
        """Return the caller for each of `secrets` that is valid now. This blocks, so call it on a thread."""
        distinct_secrets = list(set(secrets))
        callers = {}
        for secret, token in zip(distinct_secrets, self._hooks.tokens.look_up(distinct_secrets), strict=True):
            caller = self._callers.get(secret)
            if token:
                caller = caller if caller and caller.token == token else self._cache_caller(secret, token)
                callers[secret] = msgspec.structs.replace(caller, is_cached=False)
            elif caller:
                self._callers.put(secret, None)
        return callers

    def _cache_caller(self, secret: str, token: Token) -> Caller:
        actor = self.make_actor(token)
        caller = Caller(secret, token, actor, self._hooks.within(actor), is_cached=True)
        self._callers.put(secret, caller)
        return caller

    def _authenticate_batch(self, secrets: list[str]) -> list[Caller | UnauthorizedError]:
        callers = self.look_up_callers(secrets)
        return [callers.get(secret) or UnauthorizedError() for secret in secrets]


def get_bearer_secret(scope: Scope) -> str:
    """Return the request's bearer token, or an empty string."""
    return parse_bearer_secret(get_header(scope, b"authorization") or "")


def parse_bearer_secret(authorization: str) -> str:
    auth_scheme, _, secret = authorization.partition(" ")
    return secret.strip() if auth_scheme.lower() == "bearer" else ""
