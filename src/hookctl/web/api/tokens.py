"""Routes under /webhooks/tokens."""

import msgspec

from hookctl.client.hookctl import Hookctl
from hookctl.core.records import NewToken, Token
from hookctl.web.api.routing import Operation
from hookctl.web.api.schemas import AccountQuery, Duration, Page, fetch_api_page


class TokenRequest(msgspec.Struct, forbid_unknown_fields=True):
    account: str | None = None
    all_accounts: bool = False  # accepted so that requesting it returns an explanatory 403
    name: str | None = None
    read_only: bool = False
    expires: Duration | None = None


def create_token(hooks: Hookctl, body: TokenRequest) -> NewToken:
    """Create a token for `account`. Only this response shows it. Revoking the calling token also revokes it."""
    return hooks.tokens.create(**msgspec.structs.asdict(body))


def list_tokens(hooks: Hookctl, query: AccountQuery) -> Page[Token]:
    """List customer tokens that have not expired or been revoked, oldest first."""
    return fetch_api_page(hooks.tokens.list, query)


def revoke_token(hooks: Hookctl, id: str) -> None:
    """Revoke the token `id`, with immediate effect."""
    hooks.tokens.revoke(id)


ROUTES = [
    Operation("POST", "/webhooks/tokens", create_token, 201),
    Operation("GET", "/webhooks/tokens", list_tokens),
    Operation("DELETE", "/webhooks/tokens/{id}", revoke_token, 204),
]
