"""Estimate each account's prune watermark, which format 1 did not record.

Pruning leaves gaps in the sequence, or fewer deliveries than successes. It would have deleted any prunable event
before its cutoff, so the first such event after the last gap is an upper bound. With none, the bound is now.
"""

import time

from hookctl.core import ids
from hookctl.store.db.connection import Connection

_LAST_GAPS = """
    SELECT account, max(CASE WHEN step != 1 THEN id END), max(sequence) FROM (
        SELECT account, id, sequence,
            sequence - coalesce(lag(sequence) OVER (PARTITION BY account ORDER BY sequence), 0) AS step
        FROM events) AS steps
    GROUP BY account"""
_ACCOUNTS_WITH_PRUNED_DELIVERIES = """
    SELECT account FROM endpoints p WHERE successes > 0
    AND successes > (SELECT count(*) FROM deliveries d WHERE d.endpoint_id = p.id AND d.status = 'delivered')"""


def apply_step(connection: Connection) -> None:
    gaps = {account: (gap, max_sequence) for account, gap, max_sequence in connection.fetch_all(_LAST_GAPS)}
    pruned_accounts = set(connection.fetch_column(_ACCOUNTS_WITH_PRUNED_DELIVERIES))
    now = ids.make_id_prefix("evt", time.time())
    for account, sequence in connection.fetch_all("SELECT name, sequence FROM accounts"):
        gap, max_sequence = gaps.get(account, (None, 0))
        if max_sequence < sequence:
            bound = now
        elif gap or account in pruned_accounts:
            bound = _find_first_prunable_event(connection, account, gap or "") or now
        else:
            continue
        connection.execute(t"UPDATE accounts SET pruned_before = {bound[: len(now)]} WHERE name = {account}")


def _find_first_prunable_event(connection: Connection, account: str, min_id: str) -> str | None:
    event_id: str | None = connection.fetch_value(
        t"""SELECT id FROM events e WHERE account = {account} AND id >= {min_id}
            AND NOT EXISTS (SELECT 1 FROM outbox_links WHERE event_id = e.id)
            AND (NOT EXISTS (SELECT 1 FROM deliveries WHERE event_id = e.id) OR EXISTS (
                SELECT 1 FROM deliveries d
                WHERE d.event_id = e.id AND d.status = 'delivered' AND d.last_attempt_at <= e.created_at + 60))
            ORDER BY id LIMIT 1"""
    )
    return event_id
