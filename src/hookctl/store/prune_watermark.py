"""The prune watermark: an event id above which no history has been pruned."""

from hookctl.core import ids
from hookctl.store.db.connection import Connection


def get_prune_watermark(connection: Connection, account: str) -> str:
    account_watermark = connection.fetch_value(t"SELECT pruned_before FROM accounts WHERE name = {account}")
    return max(connection.get_meta("pruned_before") or "", account_watermark or "")


def advance_prune_watermark(connection: Connection, before: float) -> None:
    """Raise the watermark to the time `before`. Call this last in a prune transaction: all pruners lock this row."""
    watermark = ids.make_id_prefix("evt", before) + "~"
    connection.execute(
        t"""INSERT INTO meta (name, value) VALUES ('pruned_before', {watermark})
           ON CONFLICT (name) DO UPDATE SET value = excluded.value WHERE meta.value < excluded.value"""
    )
