"""The API's ASGI application: it selects a route, authenticates the caller, runs the handler and responds."""

from functools import partial

from starlette.responses import Response
from starlette.routing import Match
from starlette.types import Receive, Scope, Send

from hookctl.core.errors import HookctlError, StoreError
from hookctl.net.http_connection import IS_BUFFERED_KEY, FastPath
from hookctl.net.memory_budget import ClientDisconnectedError, MemoryBudget, Reservation
from hookctl.web import problems
from hookctl.web.api.auth import Authenticator, Caller, get_bearer_secret
from hookctl.web.api.emit_fast_path import HANDOFF_KEY
from hookctl.web.api.routing import Operation
from hookctl.web.scope import TOKEN
from hookctl.web.threads import RouteExecutor

_ANONYMOUS = ""  # the memory budget's owner for public routes; not a valid account name


class Api:
    def __init__(
        self,
        routes: list[Operation],
        authenticator: Authenticator,
        executor: RouteExecutor,
        memory_budget: MemoryBudget,
        fast_path: FastPath,
    ) -> None:
        self.routes = routes
        self.authenticator = authenticator
        self.executor = executor
        self.memory_budget = memory_budget
        self.fast_path = fast_path  # for the server, which offers it requests before it calls this application
        self._static_routes = {(route.method, route.path): route for route in routes if not route.param_convertors}
        self._public_paths = {route.path for route in routes if route.public}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = self._static_routes.get((scope["method"], scope["path"])) or self._match_route(scope)
        caller = None
        try:
            if HANDOFF_KEY in scope:
                caller = scope[HANDOFF_KEY].caller
            elif scope["path"] not in self._public_paths:
                secret = get_bearer_secret(scope)
                # If the handler verifies the token in its own batch, a separate lookup would only split that batch.
                # The request must be buffered, so that the server never waits for the body of a revoked token.
                if route and route.verifies_token and scope.get(IS_BUFFERED_KEY):
                    caller = self.authenticator.get_cached_caller(secret)
                caller = caller or await self.authenticator.authenticate_secret(secret)
                scope[TOKEN] = caller.token
            response = await self._build_response(route, caller, scope, receive)
            owner = caller.token.account if caller else _ANONYMOUS
            await self.memory_budget.send_response(owner, response, scope, receive, send)
        except HookctlError as error:
            response = await self._build_error_response(error, caller, scope)
            await response(scope, receive, send)
        except ClientDisconnectedError:
            pass
        except Exception:
            await problems.make_internal_error_response()(scope, receive, send)
            raise  # the server logs it

    def _match_route(self, scope: Scope) -> Operation | None:
        """Return the first route that matches the request, and add its path parameters to `scope`."""
        for route in self.routes:
            match, route_scope = route.matches(scope)
            if match is Match.FULL:
                scope.update(route_scope)
                return route
        return None

    async def _build_response(
        self, route: Operation | None, caller: Caller | None, scope: Scope, receive: Receive
    ) -> Response:
        """Read the body and run the handler. The body and the result are freed before the response is sent."""
        if route is None:
            return problems.make_unmatched_response(self.routes, scope)
        if caller is None:  # a public route, whose body is never read
            return route.encode_result(await route.call_handler(scope, b"", None, None))
        if handoff := scope.pop(HANDOFF_KEY, None):
            return route.encode_result(await handoff.finish_emit())
        if route.roles:
            caller.actor.require_role(route.roles, "do this")
        with Reservation(self.memory_budget, caller.token.account) as reservation:
            body = await reservation.read_body(scope, receive, route.max_body_bytes)
            if route.is_async:
                result = await route.call_handler(scope, body, caller, caller.hooks)
            else:
                run = self.executor.run_slow if route.is_slow else self.executor.run
                result = await run(caller.actor, partial(route.call_handler, scope, body, caller))
        return route.encode_result(result)

    async def _build_error_response(self, error: HookctlError, caller: Caller | None, scope: Scope) -> Response:
        """Look up a cached token first, because only a valid token may see a validation error."""
        if caller and caller.is_cached and not isinstance(error, StoreError | problems.UnauthorizedError):
            try:
                await self.authenticator.authenticate_secret(caller.secret)
            except HookctlError as lookup_error:
                error = lookup_error
        if isinstance(error, problems.UnauthorizedError):
            scope[TOKEN] = None
        return problems.make_error_response(error, scope)
