"""Implement `hooks.portal`."""

import os

from hookctl.client.context import ClientContext
from hookctl.client.operation import deny_by_default, operation
from hookctl.core.errors import InvalidInput, UsageError, parse_field
from hookctl.core.events.event import check_label
from hookctl.core.network import urls
from hookctl.core.records import PortalLink, PortalSession
from hookctl.core.roles import APPLICATION
from hookctl.core.times import Duration, parse_duration
lazy from hookctl.store import tokens

SESSION_SECONDS = 8 * 3600


@deny_by_default
class Portal:
    """Manage customers' portal links, and the sessions for which they are exchanged."""

    def __init__(self, context: ClientContext) -> None:
        self._context = context

    @operation(roles=(APPLICATION,), retry_safe=True, audit="portal.link_created")
    def link(
        self,
        *,
        account: str,
        read_only: bool = False,
        expires: Duration = "1h",
        return_url: str | None = None,
        public_url: str | None = None,
    ) -> PortalLink:
        """Return a single-use sign-in link for `account`, valid for the duration `expires`.

        `read_only` gives the session the viewer role. `return_url` is the portal's link back to the application, and
        `public_url` is the external URL of `serve`. Raise `InvalidInput` for an invalid value.
        """
        actor = self._context.actor
        actor.require_write_access(check_label("account", account))
        if (lifetime_seconds := parse_field("expires", parse_duration, expires)) == 0:
            raise UsageError("the link would expire at once", field="expires")
        if return_url is not None:
            parse_field("return_url", urls.parse_url, return_url)
        base_url = get_public_base_url(public_url)
        link_token = tokens.create_link(
            self._context.db,
            account,
            return_url,
            read_only=read_only,
            lifetime=lifetime_seconds,
            created_by=actor.token,
        )
        assert link_token.expires_at
        return PortalLink(f"{base_url}/portal/#link={link_token.token}", link_token.expires_at)

    @operation(roles=(APPLICATION,), retry_safe=True, audit="portal.revoked")
    def revoke(self, *, account: str) -> int:
        """Revoke all links and sessions of `account`, and return the number that were still valid."""
        self._context.actor.require_write_access(check_label("account", account))
        return tokens.revoke_links(self._context.db, account)

    @operation(retry_safe=True, audit="portal.signed_in")
    def sign_in(self, link_token: str) -> tuple[str, PortalSession]:
        """Consume `link_token`, and return an 8-hour session's secret and record. Raise `SessionEnded` if invalid."""
        return tokens.start_session(self._context.db, link_token, SESSION_SECONDS)

    @operation(retry_safe=True)
    def session(self, secret: str) -> PortalSession:
        """Return the session that `secret` identifies. Raise `SessionEnded` if it is not active."""
        return tokens.get_session(self._context.db, secret)

    @operation(retry_safe=True, audit="portal.signed_out")
    def sign_out(self, secret: str) -> None:
        """Revoke the session that `secret` identifies. Raise `SessionEnded` if it is not active."""
        tokens.revoke_token(self._context.db, self.session(secret).token.id)


def get_public_base_url(public_url: str | None) -> str:
    """Return the external base URL of `serve`, without a trailing slash."""
    url = public_url or os.environ.get("HOOKCTL_PUBLIC_URL") or "http://localhost:8070"
    parsed_url = parse_field("public_url", urls.parse_url, url)
    if parsed_url.authorization or "?" in url or "#" in url:
        raise InvalidInput("the public URL cannot have a password, a query or a fragment", field="public_url")
    return parsed_url.origin + parsed_url.target.rstrip("/")
