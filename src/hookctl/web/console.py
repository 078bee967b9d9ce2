"""The operator console of `hookctl ui`, served on the loopback interface."""

import re
import secrets
import threading
import time
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.types import Receive, Scope, Send

from hookctl.client.hookctl import Hookctl
from hookctl.client.portal import SESSION_SECONDS
from hookctl.core.errors import SessionEnded
from hookctl.core.limits import DEFAULT_SERVER_LIMITS, ServerLimits
from hookctl.core.roles import Actor
from hookctl.net import loop, server
from hookctl.net.memory_budget import MemoryBudget
from hookctl.web.portal.app import create_portal
from hookctl.web.portal.sessions import PortalUser
from hookctl.web.portal.site import PortalConfig
from hookctl.web.threads import RouteExecutor

_LINK_TTL_SECONDS = 3600
_LOOPBACK_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:[0-9]+)?")


class OperatorSessions:
    """An in-memory `SessionStore`: no database row can grant operator rights, and sessions end with the process."""

    def __init__(self) -> None:
        self._links: dict[str, float] = {}  # link -> expiry timestamp
        self._sessions: dict[str, float] = {}

    def create_link(self) -> str:
        self._links[link := secrets.token_urlsafe(32)] = time.time() + _LINK_TTL_SECONDS
        return link

    def sign_in(self, link: str) -> str:
        if self._links.pop(link, 0) < time.time():
            raise SessionEnded("this link has been used, or has expired", return_url=None)
        self._sessions[secret := secrets.token_urlsafe(32)] = time.time() + SESSION_SECONDS
        return secret

    def get_user(self, secret: str) -> PortalUser:
        if self._sessions.get(secret, 0) < time.time():
            raise SessionEnded("this session has ended", return_url=None)
        return PortalUser(Actor(trust_local=True))

    def sign_out(self, secret: str) -> None:
        self._sessions.pop(secret, None)


def run_console(
    hooks: Hookctl,
    port: int,
    *,
    on_ready: Callable[[Callable[[], str]], None],
    stop: threading.Event,
    server_limits: ServerLimits = DEFAULT_SERVER_LIMITS,
) -> None:
    """Serve the console on `port` until `stop` is set. `ready` receives a function that creates a sign-in URL."""
    sessions = OperatorSessions()
    portal = create_portal(
        sessions,
        RouteExecutor(hooks, hooks.with_short_lock_timeout()),
        MemoryBudget(server_limits),
        PortalConfig("hookctl"),
        console=True,
    )

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        host = Headers(scope=scope).get("host", "").lower()
        # Check Host to prevent DNS rebinding. Any port is accepted, to allow port forwarding.
        if not _LOOPBACK_HOST.fullmatch(host):
            await PlainTextResponse("The console accepts only localhost as the Host header.", 403)(scope, receive, send)
        else:
            await (RedirectResponse("portal/") if scope["path"] == "/" else portal)(scope, receive, send)

    with server.bind_sockets("localhost", port) as sockets:
        hooks.initialize_store()
        on_ready(lambda: f"{server.get_server_url('localhost', sockets)}/portal/#link={sessions.create_link()}")
        loop.run(server.run_server(handle_request, sockets, stop, server_limits))
