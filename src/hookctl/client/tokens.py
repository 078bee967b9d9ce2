"""Implement `hooks.tokens`."""

import builtins
from collections.abc import Sequence
from functools import partial
from itertools import islice

from hookctl.client.context import ClientContext
from hookctl.client.operation import deny_by_default, operation
from hookctl.client.paging import paginate
from hookctl.core.errors import NotFound, UsageError, parse_field
from hookctl.core.events.event import check_label
from hookctl.core.limits import MAX_ID_LENGTH, check_size
from hookctl.core.records import NewToken, Token
from hookctl.core.roles import APPLICATION, OPERATOR
from hookctl.core.times import Duration, parse_duration
lazy from hookctl.store import tokens


@deny_by_default
class Tokens:
    """Manage API tokens. The application role can manage only customers' tokens."""

    def __init__(self, context: ClientContext) -> None:
        self._context = context

    @operation(roles=(APPLICATION,), retry_safe=True, audit="token.created")
    def create(
        self,
        *,
        account: str | None = None,
        all_accounts: bool = False,
        name: str | None = None,
        read_only: bool = False,
        expires: Duration | None = None,
    ) -> NewToken:
        """Create a token for `account` or for `all_accounts`, and return it. Its secret is never shown again.

        `name` is a label, `read_only` gives it the viewer role, and `expires` is its lifetime. Raise `UsageError`
        unless exactly one of `account` and `all_accounts` is given.
        """
        actor = self._context.actor
        if (account is not None) == all_accounts:
            raise UsageError("a token is either for one account or for all", code="token_unclear")
        if account is None:
            actor.require_role([OPERATOR], "make a token for all accounts", "all_accounts")
        else:
            actor.require_write_access(check_label("account", account))
        lifetime_seconds = None if expires is None else parse_field("expires", parse_duration, expires)
        if lifetime_seconds == 0:
            hint = "omit the expiry for a token that never expires"
            raise UsageError("the token would expire at once", hint, field="expires")
        name = None if name is None else check_label("name", name)
        return tokens.create_token(
            self._context.db, account, name, read_only=read_only, lifetime=lifetime_seconds, created_by=actor.token
        )

    @operation(roles=(APPLICATION,), retry_safe=True)
    def list(self, *, account: str | None = None, limit: int = 0, cursor: str | None = None) -> builtins.list[Token]:
        """Return up to `limit` active tokens (0 for all) of `account` after the id `cursor`, oldest first."""
        fetch_page = partial(tokens.fetch_page, self._context.db, self._context.actor.resolve_account(account))
        # Apply `limit` after filtering. A negative value is passed on, so that `paginate` rejects it.
        active_tokens = paginate(fetch_page, min(limit, 0), cursor)
        return list(islice(filter(self._can_manage, active_tokens), max(limit, 0) or None))

    @operation(roles=(APPLICATION,), retry_safe=True, audit="token.revoked")
    def revoke(self, token_id: str) -> Token:
        """Revoke the token `token_id` and every token that it created, and return it. Raise `NotFound` if unknown."""
        db = self._context.db
        token = tokens.get_token(db, check_size("token", token_id, MAX_ID_LENGTH))
        if token and self._can_manage(token) and (revoked_token := tokens.revoke_token(db, token_id)):
            return revoked_token
        # Do not quote `token_id`, because the caller may have passed the secret by mistake.
        raise NotFound("there is no token with that id, which starts with tok_", code="token_not_found")

    @operation(retry_safe=True)
    def look_up(self, secrets: Sequence[str]) -> builtins.list[Token | None]:
        """Return the token for each of `secrets`, or None for one that is unknown, expired or revoked."""
        return tokens.find_tokens(self._context.db, secrets)

    def _can_manage(self, token: Token) -> bool:
        actor = self._context.actor
        return actor.role is OPERATOR if token.account is None else actor.can_modify_account(token.account)
