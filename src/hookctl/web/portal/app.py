"""The portal as an ASGI application.

Only the HTML shell and static assets are public. The script stores the session and sends it as a bearer token with
each page request. There is no cookie that could be blocked in an iframe, shared between tabs or used for CSRF. Every
URL is relative, so the portal works under any path prefix.
"""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.resources import files
from typing import Any
from urllib.parse import parse_qsl

from starlette.applications import Starlette
from starlette.datastructures import ImmutableMultiDict, MutableHeaders
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hookctl.client.hookctl import Hookctl
from hookctl.core.errors import Forbidden, NotFound, SessionEnded, TooLarge
from hookctl.net.memory_budget import MemoryBudget, Reservation
from hookctl.web import problems
from hookctl.web.portal.page_context import PageContext, PageRoute, TemplateResponse
from hookctl.web.portal.pages import ROUTES
from hookctl.web.portal.rendering import render_template
from hookctl.web.portal.sessions import PortalUser, SessionStore
from hookctl.web.portal.site import PortalConfig
from hookctl.web.scope import TOKEN
from hookctl.web.threads import RouteExecutor

PREFIX = "/portal"

_MAX_FORM_BYTES = 1024 * 1024
_MAX_FORM_FIELDS = 2000


def create_portal(
    sessions: SessionStore,
    executor: RouteExecutor,
    memory_budget: MemoryBudget,
    site: PortalConfig,
    *,
    console: bool = False,
) -> ASGIApp:
    """Create the portal application. `console` adds the operator's navigation and columns."""
    assets = _load_assets(site)
    version = hashlib.sha256(repr(assets).encode()).hexdigest()[:12]
    template_globals = {"site": site, "version": version, "console": console}

    async def serve_shell(request: Request) -> Response:
        return HTMLResponse(render_template("shell.html", template_globals))

    async def serve_asset(request: Request) -> Response:
        if (asset := assets.get(request.path_params["name"])) is None:
            raise NotFound("there is no such file")
        return Response(asset[0], media_type=asset[1], headers={"cache-control": "max-age=31536000, immutable"})

    async def sign_in(request: Request) -> Response:
        return JSONResponse({"session": await asyncio.to_thread(sessions.sign_in, _get_bearer_token(request))})

    async def sign_out(request: Request) -> Response:
        user = await asyncio.to_thread(sessions.get_user, secret := _get_bearer_token(request))
        await asyncio.to_thread(sessions.sign_out, secret)
        raise SessionEnded("you have signed out", return_url=user.return_url)

    async def render_session_ended(request: Request, error: SessionEnded) -> Response:
        return HTMLResponse(
            render_template("session_ended.html", {**template_globals, **error.values}),
            401,
            {"www-authenticate": "Bearer"},
        )

    async def serve_page(route: PageRoute, request: Request) -> ASGIApp:
        user = await asyncio.to_thread(sessions.get_user, _get_bearer_token(request))
        request.scope[TOKEN] = user.token
        with Reservation(memory_budget, user.actor.account) as reservation:
            body = await reservation.read_body(request.scope, request.receive, _MAX_FORM_BYTES)
            form = body if request.method == "POST" else request.scope["query_string"]
            run = executor.run_slow if route.is_slow else executor.run
            response = await run(user.actor, partial(render_page, route, user, request.path_params, form))
        return partial(memory_budget.send_response, user.actor.account, response)

    def render_page(
        route: PageRoute, user: PortalUser, path_params: dict[str, str], form: bytes, hooks: Hookctl
    ) -> Response:
        if form.count(b"&") >= _MAX_FORM_FIELDS:
            raise TooLarge(f"a form may have at most {_MAX_FORM_FIELDS:,} fields")
        fields = parse_qsl(form.decode(errors="replace"), keep_blank_values=True)
        result = route.handler(PageContext(hooks, user.actor, ImmutableMultiDict(fields)), **path_params)
        if not isinstance(result, TemplateResponse):
            return Response(result, media_type="application/octet-stream")
        html = render_template(result.template, {**template_globals, **user._asdict(), **result.values})
        return HTMLResponse(html, headers={"portal-location": result.location} if result.location else None)

    async def reject_unknown_path(request: Request) -> Response:
        raise NotFound("there is no such page")

    def make_route(path: str, handler: Callable[[Request], Awaitable[ASGIApp]], *methods: str) -> Route:
        return Route(PREFIX + path, handler, methods=methods)

    async def redirect_to_trailing_slash(request: Request) -> Response:
        return RedirectResponse(f".{PREFIX}/")

    routes = [
        make_route("", redirect_to_trailing_slash, "GET"),
        make_route("/", serve_shell, "GET"),
        make_route("/static/{name}", serve_asset, "GET"),
        make_route("/sign-in", sign_in, "POST"),
        make_route("/sign-out", sign_out, "POST"),
        *(
            make_route(f"/pages{page_route.path}", partial(serve_page, page_route), page_route.method)
            for page_route in ROUTES
        ),
        make_route("/{rest:path}", reject_unknown_path, "GET", "POST"),
    ]
    handlers: dict[Any, Any] = {**problems.EXCEPTION_HANDLERS, SessionEnded: render_session_ended}
    app = Starlette(routes=routes, exception_handlers=handlers)
    return partial(_call_with_headers, app, site.headers)


def _load_assets(site: PortalConfig) -> dict[str, tuple[bytes, str]]:
    static = files(__package__) / "static"
    return {
        "portal.css": ((static / "portal.css").read_bytes() + site.build_brand_css().encode(), "text/css"),
        "portal.js": ((static / "portal.js").read_bytes(), "text/javascript"),
        "logo": site.logo or ((static / "logo.svg").read_bytes(), "image/svg+xml"),
    }


def _get_bearer_token(request: Request) -> str:
    """Return the bearer token. Other sites cannot set that header; the `Sec-Fetch-Site` check is defense in depth."""
    if request.headers.get("sec-fetch-site", "same-origin") != "same-origin":
        raise Forbidden("this request came from another site")
    return request.headers.get("authorization", "").removeprefix("Bearer ")


async def _call_with_headers(
    app: ASGIApp, extra_headers: dict[str, str], scope: Scope, receive: Receive, send: Send
) -> None:
    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = MutableHeaders(scope=message)
            headers.update(extra_headers)
            headers.setdefault("cache-control", "no-store")
        await send(message)

    await app(scope, receive, send_with_headers)
