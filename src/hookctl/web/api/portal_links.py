"""Routes under /webhooks/portal-links."""

import msgspec

from hookctl.client.hookctl import Hookctl
from hookctl.client.portal import get_public_base_url
from hookctl.core.records import PortalLink
from hookctl.web.api.routing import Operation
from hookctl.web.api.schemas import Duration


class PortalLinkRequest(msgspec.Struct, forbid_unknown_fields=True):
    account: str
    read_only: bool = False
    expires: Duration = "1h"
    return_url: str | None = None


def build_routes(public_url: str | None) -> list[Operation]:
    base_url = get_public_base_url(public_url)  # never from the Host header, which the caller controls

    def create_portal_link(hooks: Hookctl, body: PortalLinkRequest) -> PortalLink:
        """Create an expiring, single-use link. Revoking the calling token also revokes the link and its session."""
        return hooks.portal.link(**msgspec.structs.asdict(body), public_url=base_url)

    return [Operation("POST", "/webhooks/portal-links", create_portal_link, 201)]
