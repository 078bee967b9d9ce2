"""Errors as RFC 9457 problem details."""

from collections.abc import Iterable, Mapping
from http import HTTPStatus
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Scope

from hookctl.core.errors import (
    CommitInDoubt,
    Conflict,
    Forbidden,
    HookctlError,
    InvalidInput,
    NotFound,
    RateLimited,
    TooLarge,
)
from hookctl.core.limits import RETRY_AFTER_SECONDS
from hookctl.net.memory_budget import ClientDisconnectedError, MemoryBudgetExceededError
from hookctl.web.scope import STORE_ERROR

MEDIA_TYPE = "application/problem+json"

_STATUS_BY_ERROR_CLASS = {TooLarge: 413, InvalidInput: 400, Forbidden: 403, NotFound: 404, Conflict: 409}
_COMMIT_IN_DOUBT_DETAIL = (
    "the connection to the store was lost during the commit, so this request may or may not have taken effect; "
    "check before you repeat it, unless it is an event with a key"
)


class UnauthorizedError(HookctlError):
    """The request's bearer token is missing, unknown, expired or revoked."""

    code = "unauthorized"

    def __init__(self) -> None:
        super().__init__("send a valid token, as Authorization: Bearer TOKEN")


class Problem(msgspec.Struct):
    type: str
    title: str
    status: int
    detail: str
    code: str
    field: str | UnsetType = UNSET
    index: int | UnsetType = UNSET  # of the invalid event, if the body is an array


def make_problem_response(
    status: int, code: str, detail: str, headers: Mapping[str, str] | None = None, **extensions: Any
) -> Response:
    """Build a problem response. `extensions` are the optional members of `Problem`: `field` and `index`."""
    detail = detail.encode(errors="replace").decode()
    body = Problem("about:blank", HTTPStatus(status).phrase, status, detail, code, **extensions)
    return Response(msgspec.json.encode(body), status, headers, MEDIA_TYPE)


def make_error_response(error: HookctlError, scope: Scope) -> Response:
    """Map `error` to a problem response. A store error's message is saved in `scope` for the request log."""
    if isinstance(error, UnauthorizedError):
        return make_problem_response(401, error.code, str(error), {"www-authenticate": "Bearer"})
    if isinstance(error, RateLimited):
        return make_problem_response(429, error.code, str(error), {"retry-after": str(error.values["retry_after"])})
    for error_class, status in _STATUS_BY_ERROR_CLASS.items():
        if isinstance(error, error_class):
            index = next((value for unit, value in error.location if unit == "index"), UNSET)
            return make_problem_response(status, error.code, str(error), field=error.field or UNSET, index=index)
    if isinstance(error, MemoryBudgetExceededError):
        return make_problem_response(503, error.code, f"{error}; try again", {"retry-after": str(RETRY_AFTER_SECONDS)})
    # The message has the store's location and the cause, so it is logged for the operator and hidden from the caller.
    scope[STORE_ERROR] = str(error)
    if isinstance(error, CommitInDoubt):
        return make_problem_response(
            503, error.code, _COMMIT_IN_DOUBT_DETAIL
        )  # no Retry-After: some clients would retry automatically
    detail = "the store cannot be used now; try again, with the same key"
    return make_problem_response(503, "store_unavailable", detail, {"retry-after": "5"})


def make_unmatched_response(routes: Iterable[Route], scope: Scope) -> Response:
    """Return a 405 if any of `routes` has the request's path, and otherwise a 404."""
    path_routes = [route for route in routes if route.matches(scope)[0] != Match.NONE]
    path_routes = [route for route in path_routes if not route.param_convertors] or path_routes  # as OpenAPI matches
    detail = "the routes are listed in /openapi.json"
    if allowed_methods := sorted({method for route in path_routes for method in route.methods or ()}):
        return make_problem_response(405, "method_not_allowed", detail, {"allow": ", ".join(allowed_methods)})
    return make_problem_response(404, "route_not_found", detail)


def make_internal_error_response() -> Response:
    return make_problem_response(500, "internal_error", "internal error in hookctl; see the server log for details")


async def _handle_hookctl_error(request: Request, error: HookctlError) -> Response:
    return make_error_response(error, request.scope)


async def _handle_disconnect(request: Request, error: ClientDisconnectedError) -> None:
    """Send no response, because the client has disconnected."""


async def _handle_unmatched_route(request: Request, error: HTTPException) -> Response:
    # Starlette's own Allow header has only the methods of the first route on that path.
    return make_unmatched_response(request.app.routes, request.scope)


async def _handle_unexpected_error(request: Request, error: Exception) -> Response:
    return make_internal_error_response()


EXCEPTION_HANDLERS: dict[Any, Any] = {
    HookctlError: _handle_hookctl_error,
    ClientDisconnectedError: _handle_disconnect,
    HTTPException: _handle_unmatched_route,
    Exception: _handle_unexpected_error,
}
