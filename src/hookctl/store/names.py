"""Queries of the event types and account names that a store contains."""

from hookctl.core.events.event import ALERTS_ACCOUNT, DEFAULT_ACCOUNT
from hookctl.core.events.patterns import get_literal_prefix, matches_any
from hookctl.store.db.database import Database


def find_matching_types(db: Database, pattern: str) -> list[str]:
    """Return the stored types that match or equal the glob `pattern`. A type can contain a literal * or [."""
    if (prefix := get_literal_prefix(pattern)) == pattern:
        return [pattern]
    with db.read(transaction=True) as connection:
        # A skip scan of the index, whose cost is proportional to the number of types and not of events.
        stored_types = connection.fetch_column(
            t"""WITH RECURSIVE types (name) AS (
                    SELECT (SELECT type FROM events WHERE type >= {prefix} ORDER BY type LIMIT 1)
                    UNION ALL
                    SELECT (SELECT type FROM events WHERE type > types.name ORDER BY type LIMIT 1)
                    FROM types WHERE substr(name, 1, length({prefix})) = {prefix})
                SELECT name FROM types WHERE name IS NOT NULL"""
        )
    return [name for name in stored_types if name == pattern or matches_any(name, [pattern])]


def list_account_names(db: Database) -> list[str]:
    with db.read() as connection:
        return connection.fetch_column("SELECT name FROM accounts ORDER BY name")


def has_named_accounts(db: Database) -> bool:
    """Return whether an account other than `DEFAULT_ACCOUNT` and `ALERTS_ACCOUNT` has a row or a token."""
    with db.read() as connection:
        return any(
            connection.fetch_one(
                t"SELECT 1 FROM {table:raw} WHERE {column:raw} NOT IN ({DEFAULT_ACCOUNT}, {ALERTS_ACCOUNT}) LIMIT 1"
            )
            for table, column in (("accounts", "name"), ("tokens", "account"))
        )
