"""Erase an account's or a resource's data, for `accounts.erase` and `events.erase`."""

import time
from collections import Counter
from functools import partial

from hookctl.client.context import ClientContext, ProgressCallback
from hookctl.core.errors import NotFound, UsageError
from hookctl.core.events.event import check_label
from hookctl.core.limits import SNAPSHOT_MAX_AGE_SECONDS
from hookctl.core.records import Erased
from hookctl.store.db.database import Database
lazy from hookctl.store import accounts, status
lazy from hookctl.store.maintenance import account_erasure, local_copies, scrubbing


def require_account(context: ClientContext, account: str) -> None:
    context.actor.resolve_account(check_label("account", account))
    if not accounts.is_known_account(context.db, account):
        raise NotFound(f"there is no account {account!r}", code="account_not_found")


def erase_data(
    context: ClientContext, account: str, resource: str | None, dry_run: bool, progress: ProgressCallback
) -> Erased:
    """Erase `resource`, or all of `account` if it is None, from the store and from its local copies."""
    db = context.db
    context.actor.require_write_access(account)
    context.actor.resolve_account(check_label("account", account))
    # After a restore, the account may exist only in a copy.
    if not (copies := local_copies.find_copies_with_account(db, account)):
        require_account(context, account)
    if dry_run:
        counts = account_erasure.count_records(db, account, resource)
    else:
        erase_store = partial(_erase_store, account=account, resource=resource, progress=progress)
        counts = erase_store(db)
        local_copies.update_copies(db, copies, erase_store, "the data is erased")
    return Erased(account=account, resource=resource, copies=len(copies), dry_run=dry_run, **counts)


def _erase_store(db: Database, account: str, resource: str | None, progress: ProgressCallback) -> Counter[str]:
    event_count = account_erasure.count_records(db, account, resource)["events"]
    with db.read() as connection:
        if not connection.is_usable():
            raise UsageError("an erasure commits in batches, so it cannot be part of a transaction")
    counts: Counter[str] = Counter()
    for batch in account_erasure.erase_records(db, account, resource):
        counts += batch
        progress("Erasing", counts["events"], event_count)
    if status.list_live_workers(db):
        time.sleep(SNAPSHOT_MAX_AGE_SECONDS)  # until its snapshot expires, a worker may send prefetched deliveries
    if not db.is_postgres:
        scrubbing.scrub_store(db, partial(progress, "Clearing the file"))
    return counts
