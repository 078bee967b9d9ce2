"""Portal users and their sessions."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from hookctl.client.hookctl import Hookctl
from hookctl.core.records import Token
from hookctl.core.roles import Actor


class PortalUser(NamedTuple):
    actor: Actor
    token: Token | None = None  # for the request log
    return_url: str | None = None


class SessionStore(Protocol):
    """Creates, resolves and ends portal sessions."""

    def sign_in(self, link: str) -> str:
        """Redeem the single-use `link` and return a session secret. Raise `SessionEnded` if it is used or expired."""

    def get_user(self, secret: str) -> PortalUser:
        """Return the user of the session `secret`. Raise `SessionEnded` if it is unknown or expired."""

    def sign_out(self, secret: str) -> None:
        """End the session `secret`."""


class CustomerSessions:
    """A `SessionStore` backed by the database."""

    def __init__(self, hooks: Hookctl, make_actor: Callable[[Token], Actor]) -> None:
        self._portal = hooks.portal
        self._make_actor = make_actor

    def sign_in(self, link: str) -> str:
        return self._portal.sign_in(link)[0]

    def get_user(self, secret: str) -> PortalUser:
        session = self._portal.session(secret)
        return PortalUser(self._make_actor(session.token), session.token, session.return_url)

    def sign_out(self, secret: str) -> None:
        self._portal.sign_out(secret)
