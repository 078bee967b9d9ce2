"""Implement `hooks.accounts`."""

import builtins
from collections.abc import Iterator
from functools import partial

import msgspec

from hookctl.client import erasure
from hookctl.client.context import ClientContext, ProgressCallback, ignore_progress
from hookctl.client.operation import deny_by_default, operation
from hookctl.client.paging import paginate
from hookctl.core.events.event import MAX_LABEL_LENGTH
from hookctl.core.records import AccountDetail, AccountSummary, Erased
from hookctl.core.roles import APPLICATION, READERS
lazy from hookctl.store import accounts
lazy from hookctl.store.maintenance import account_erasure


@deny_by_default
class Accounts:
    """Inspect and erase accounts. An account exists if it has an endpoint, an event or a token."""

    def __init__(self, context: ClientContext) -> None:
        self._context = context

    @operation(roles=READERS, retry_safe=True)
    def list(self, *, limit: int = 50, cursor: str | None = None) -> builtins.list[AccountSummary]:
        """Return up to `limit` accounts (0 for all), sorted by name, after the name `cursor`."""
        return list(self.stream(limit=limit, cursor=cursor))

    @operation(roles=READERS, retry_safe=True)
    def stream(self, *, limit: int = 0, cursor: str | None = None) -> Iterator[AccountSummary]:
        """Iterate over the result of `list` for `limit` and `cursor`, in constant memory."""
        fetch_page = partial(accounts.fetch_page, self._context.db, self._context.actor.account)
        return paginate(fetch_page, limit, cursor, MAX_LABEL_LENGTH)

    @operation(roles=READERS, retry_safe=True)
    def show(self, account: str) -> AccountDetail:
        """Return the record counts of `account`, in time linear in its history. Raise `NotFound` if it is unknown."""
        erasure.require_account(self._context, account)
        [summary] = accounts.fetch_summaries(self._context.db, [account])
        counts = account_erasure.count_records(self._context.db, account, None)
        return AccountDetail(
            **msgspec.structs.asdict(summary),
            events=counts["events"],
            deliveries=counts["deliveries"],
            waiting=counts["cancelled"],
            tokens=counts["tokens"],
        )

    @operation(roles=(APPLICATION,), retry_safe=False, audit="account.erased")
    def erase(self, account: str, *, dry_run: bool = False, progress: ProgressCallback = ignore_progress) -> Erased:
        """Permanently delete the events, deliveries, endpoints and tokens of `account`, and return the counts.

        It is safe to interrupt and to repeat. `dry_run` only counts. `progress` is called after each batch.
        Raise `NotFound` if `account` is unknown.
        """
        return erasure.erase_data(self._context, account, None, dry_run, progress)
