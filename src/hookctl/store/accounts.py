"""Account rows. An account's row lock serializes its events and the changes to its endpoints.

On PostgreSQL a transaction locks accounts first and endpoints second, each in sorted order.
"""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from hookctl.core import ids
from hookctl.core.records import AccountSummary
from hookctl.core.times import as_datetime
from hookctl.store.db.connection import Connection
from hookctl.store.db.database import Database

_LAST_EVENT_ID = t"""(SELECT id FROM (
    SELECT account, id FROM account_events WHERE account = a.name ORDER BY account DESC, id DESC LIMIT 1) latest)"""


class AccountRow(msgspec.Struct, gc=False):
    name: str
    sequence: int
    routing: str


def lock_accounts(connection: Connection, names: Iterable[str]) -> dict[str, AccountRow]:
    """Lock the accounts in `names`, creating any that are missing, and return their rows by name."""
    sorted_names = sorted(set(names))
    rows = lock_account_rows(connection, sorted_names)
    if len(rows) < len(sorted_names):
        rows = lock_account_rows(connection, sorted_names, create=True)
    return index_rows(rows)


def lock_account_rows(connection: Connection, names: list[str], *, create: bool = False) -> Sequence[Sequence[Any]]:
    """Run the deferrable first step of `lock_accounts`. If any row is missing, call it again with `create`."""
    # Insert before locking several rows: an insert can wait for another transaction, and must hold no lock then.
    if create or (len(names) > 1 and connection.is_postgres):
        insert = "INSERT INTO accounts (name) SELECT name FROM batch WHERE true ON CONFLICT DO NOTHING"
        connection.fetch_batch({"name": "TEXT"}, [(name,) for name in names], insert)
    query = t"SELECT name, sequence, routing FROM accounts WHERE name IN ({names:list}) ORDER BY name FOR UPDATE"
    return connection.fetch_all(query) if len(names) == 1 else connection.fetch_all_packed(3, query)


def index_rows(rows: Sequence[Sequence[Any]]) -> dict[str, AccountRow]:
    return {name: AccountRow(name, sequence, routing) for name, sequence, routing in rows}


def find_locked_accounts(connection: Connection, names: set[str]) -> set[str]:
    """Return the `names` that another transaction has locked or may be inserting. Requires PostgreSQL."""
    query = t"SELECT name FROM accounts WHERE name IN ({sorted(names):list}) FOR UPDATE SKIP LOCKED"
    return names.difference(connection.fetch_column(query))


def save_sequences(connection: Connection, accounts: Iterable[AccountRow]) -> None:
    rows = [(account.sequence, account.name) for account in accounts]
    if len(rows) == 1:  # fast path for the typical emit, at a third of the cost of a batch update
        [(sequence, name)] = rows
        connection.execute(t"UPDATE accounts SET sequence = {sequence} WHERE name = {name}")
    else:
        update = "UPDATE accounts SET sequence = batch.sequence FROM batch WHERE accounts.name = batch.name"
        connection.fetch_batch({"sequence": "INTEGER", "name": "TEXT"}, rows, update)


def invalidate_routing(connection: Connection, name: str) -> None:
    """Set a random routing version for the account `name`. A counter would repeat after a rollback or a restore."""
    connection.execute(t"UPDATE accounts SET routing = {os.urandom(8).hex()} WHERE name = {name}")


def is_known_account(db: Database, name: str) -> bool:
    """Return whether the account `name` has a row or a token. An erased account keeps its row."""
    with db.read() as connection:
        query = t"SELECT 1 FROM accounts WHERE name = {name} UNION ALL SELECT 1 FROM tokens WHERE account = {name}"
        return connection.fetch_one(query) is not None


def fetch_page(db: Database, account: str | None, after: str | None, limit: int) -> list[AccountSummary]:
    """Return up to `limit` accounts that have an endpoint, an event or a token, ordered by name."""
    name_filter = t"name > {after or ''}" + (t"" if account is None else t" AND name = {account}")
    with db.read(transaction=True) as connection:
        names = connection.fetch_column(
            t"""SELECT name FROM accounts a WHERE {name_filter} AND (
                    (SELECT id FROM endpoints WHERE account = a.name LIMIT 1) IS NOT NULL
                    OR {_LAST_EVENT_ID} IS NOT NULL)
                ORDER BY name LIMIT {limit}"""
        )
        names += connection.fetch_column(
            t"""SELECT DISTINCT name FROM (SELECT account AS name FROM tokens) named WHERE {name_filter}
                ORDER BY name LIMIT {limit}"""
        )
        return fetch_summaries(db, sorted(set(names))[:limit])


def fetch_summaries(db: Database, names: list[str]) -> list[AccountSummary]:
    with db.read(transaction=True) as connection:
        summaries = {name: AccountSummary(name=name) for name in names}
        for name, sequence, last_event_id in connection.fetch_all(
            t"SELECT name, sequence, {_LAST_EVENT_ID} FROM accounts a WHERE name IN ({names:list})"
        ):
            summaries[name].sequence = sequence
            summaries[name].last_event_at = last_event_id and as_datetime(ids.get_id_timestamp(last_event_id))
        for name, state, failing_since in connection.fetch_all(
            t"""SELECT account, state, failing_since FROM endpoints
                WHERE account IN ({names:list}) AND state != 'deleted'"""
        ):
            summaries[name].endpoints += 1
            summaries[name].disabled += state != "enabled"
            summaries[name].failing += state == "enabled" and failing_since is not None
    return list(summaries.values())
