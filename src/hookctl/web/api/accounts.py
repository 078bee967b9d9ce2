"""Routes under /webhooks/accounts."""

from hookctl.client.accounts import Accounts
from hookctl.client.hookctl import Hookctl
from hookctl.core.records import Erased
from hookctl.web.api.routing import Operation, Query


class ErasureQuery(Query, kw_only=True):
    dry_run: bool = False


def erase_account(hooks: Hookctl, account: str, query: ErasureQuery) -> Erased:
    """Permanently erase the account's events, deliveries, endpoints and tokens. Synchronous and idempotent."""
    return hooks.accounts.erase(account, dry_run=query.dry_run)


# An account name may contain a slash.
ROUTES = [Operation("DELETE", "/webhooks/accounts/{account:path}", erase_account, calls=Accounts.erase)]
