"""The query for the endpoints that `recover` would change."""

from hookctl.core.deliveries.health import SELF_DISABLED
from hookctl.store.db.connection import Row
from hookctl.store.db.database import Database


def list_candidates(db: Database, account: str | None) -> list[Row]:
    """Return the id and account of each endpoint with a backlog or dead letters, or that is paused or auto-disabled."""
    account_filter = t"true" if account is None else t"account = {account}"
    with db.read() as connection:
        return connection.fetch_all(
            t"""SELECT id, account FROM endpoints WHERE {account_filter} AND state != 'deleted'
                AND (pending_count > 0 OR dead_count > 0 OR paused_until > {db.get_time()}
                     OR disabled_reason IN ({SELF_DISABLED:list}))
                ORDER BY id"""
        )
