"""Inference of the erasures that format 2 made after a backup, since it did not log them.

Each function takes a connection to the backup, with the replaced store attached as `previous`.
"""

from hookctl.core.events.event import ALERTS_ACCOUNT
from hookctl.store.db.connection import Connection
from hookctl.store.maintenance.erasure_log import Erasure, hash_resource

_MISSING_EVENTS = t"main.events e WHERE NOT EXISTS (SELECT 1 FROM previous.events p WHERE p.id = e.id)"
# Prune removes no event after this id.
_PRUNE_WATERMARK = t"""max(coalesce((SELECT value FROM previous.meta WHERE name = 'pruned_before'), ''),
                  coalesce((SELECT pruned_before FROM previous.accounts WHERE name = e.account), ''))"""


def is_continuation(connection: Connection) -> bool:
    """Return whether `previous` is a later state of the backup's store, with no rollback in between.

    Only then was a row that it lacks deleted, as opposed to never written.
    """
    for column, source in (
        (t"applied_at", t"_sqlite_migrations WHERE name = '0001'"),
        (t"value", t"meta WHERE name = 'first_sequence'"),
    ):
        backup_value = connection.fetch_value(t"SELECT {column} FROM main.{source}")
        if backup_value != connection.fetch_value(t"SELECT {column} FROM previous.{source}"):
            return False
    has_lower_sequence = """SELECT 1 FROM main.accounts a LEFT JOIN previous.accounts p USING (name)
                            WHERE p.sequence IS NULL OR p.sequence < a.sequence LIMIT 1"""
    has_reused_sequence = """SELECT 1 FROM previous.events p CROSS JOIN main.accounts a
                             WHERE a.name = p.account AND p.sequence <= a.sequence
                             AND NOT EXISTS (SELECT 1 FROM main.events e WHERE e.id = p.id) LIMIT 1"""
    return not (connection.fetch_one(has_lower_sequence) or connection.fetch_one(has_reused_sequence))


def has_pruned_events(connection: Connection) -> bool:
    """Return whether `previous` lacks an event that either prune or an erasure could have removed."""
    return bool(connection.fetch_one(t"SELECT 1 FROM {_MISSING_EVENTS} AND e.id <= {_PRUNE_WATERMARK} LIMIT 1"))


def infer_erasures(connection: Connection, now: float, *, is_continuation: bool) -> list[Erasure]:
    """Return the erasures for which `previous` has proof. `is_continuation` is that function's result."""
    # Format 2 emptied the fingerprint of an erased event's key.
    scopes = set(
        connection.fetch_all(
            """SELECT DISTINCT e.account, e.resource FROM previous.event_keys k CROSS JOIN main.events e
               WHERE length(k.fingerprint) = 0 AND e.id = k.event_id"""
        )
    )
    if is_continuation:
        scopes.update(
            connection.fetch_all(
                t"SELECT DISTINCT account, resource FROM {_MISSING_EVENTS} AND e.id > {_PRUNE_WATERMARK}"
            )
        )
        # Only erasure deletes an API token that has not expired.
        query = t"""SELECT account FROM main.tokens WHERE account IS NOT NULL AND portal = 0
                   AND coalesce(expires_at > {now}, true) AND id NOT IN (SELECT id FROM previous.tokens)"""
        candidates = {account for account, _ in scopes}.union(connection.fetch_column(query))
        emptied_accounts = {account for account in candidates if not _has_remaining_rows(connection, account)}
        scopes = {(account, resource) for account, resource in scopes if account not in emptied_accounts}
        scopes.update((account, None) for account in emptied_accounts)
    # An account's erasure also deletes its alerts, which is not an erasure of `ALERTS_ACCOUNT`.
    affected_accounts = {account for account, _ in scopes} - {ALERTS_ACCOUNT}
    cutoffs = {account: _read_cutoff(connection, account) for account in affected_accounts}
    return [
        Erasure(account, hash_resource(account, resource), *cutoffs[account])
        for account, resource in scopes
        if account in cutoffs
    ]


def _has_remaining_rows(connection: Connection, account: str) -> bool:
    return any(
        connection.fetch_one(
            t"""SELECT 1 FROM previous.{source:raw} p CROSS JOIN main.{table:raw} m
                WHERE p.account = {account} AND m.id = p.id LIMIT 1"""
        )
        for source, table in (("tokens", "tokens"), ("endpoints", "endpoints"), ("account_events", "events"))
    )


def _read_cutoff(connection: Connection, account: str) -> tuple[int, float]:
    """Return the last sequence and creation time of `account` in the backup, all of which preceded the erasure."""
    times = [
        connection.fetch_value(t"SELECT coalesce(max(created_at), 0) FROM main.{table:raw} WHERE account = {account}")
        for table in ("tokens", "endpoints")
    ]
    sequence = connection.fetch_value(t"SELECT sequence FROM main.accounts WHERE name = {account}") or 0
    return sequence, max(times)
