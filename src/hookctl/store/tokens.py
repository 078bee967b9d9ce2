"""Tokens for the HTTP API, and the portal's links and sessions. Only their hashes are stored."""

import hashlib
import secrets
from collections.abc import Sequence
from string.templatelib import Template
from typing import Any

import msgspec

from hookctl.core import ids
from hookctl.core.errors import Forbidden, SessionEnded
from hookctl.core.records import NewToken, PortalSession, Token
from hookctl.core.times import as_datetime, as_optional_datetime
from hookctl.store.db.connection import Connection, Row
from hookctl.store.db.database import Database

_COLUMNS = ", ".join(Token.__struct_fields__)
_LINK_EXPIRED_MESSAGE = "this link has been used, or has expired"


def create_token(
    db: Database,
    account: str | None,
    name: str | None,
    *,
    read_only: bool,
    lifetime: float | None,
    created_by: str | None,
) -> NewToken:
    return _insert_token(db, _generate_secret("hk"), account, name, read_only, lifetime, created_by)


def create_link(
    db: Database, account: str, return_url: str | None, *, read_only: bool, lifetime: float, created_by: str | None
) -> NewToken:
    return _insert_token(
        db, _generate_secret("hkl"), account, None, read_only, lifetime, created_by, portal=1, return_url=return_url
    )


def _insert_token(
    db: Database,
    token: str,
    account: str | None,
    name: str | None,
    read_only: bool,
    lifetime: float | None,
    created_by: str | None,
    **extra_columns: object,
) -> NewToken:
    with db.write() as connection:
        now = db.get_time()
        # Lock the parent token, or a concurrent revocation of it would miss the new token.
        parent_query = t"SELECT 1 FROM tokens WHERE id = {created_by} AND {_match_active(now)} FOR UPDATE"
        if created_by and not connection.fetch_one(parent_query):
            raise Forbidden("this token has expired or been revoked")
        expires_at = lifetime and now + lifetime
        row = (ids.generate_id("tok", now), account, name, int(read_only), created_by, now, expires_at, None)
        columns = ", ".join([_COLUMNS, "token_hash", *extra_columns])
        connection.insert_rows("tokens", columns, [(*row, _hash_secret(token), *extra_columns.values())])
    return NewToken(**msgspec.structs.asdict(_build_token(row)), token=token)


def fetch_page(db: Database, account: str | None, after: str | None, limit: int) -> list[Token]:
    """Return up to `limit` active API tokens that follow the id `after`, oldest first."""
    account_filter = t"" if account is None else t"account = {account} AND"
    with db.read() as connection:
        rows = connection.fetch_all(
            t"""SELECT {_COLUMNS:raw} FROM tokens WHERE {account_filter} portal = 0 AND {_match_active(db.get_time())}
                AND id > {after or ""} ORDER BY id LIMIT {limit}"""
        )
    return [_build_token(row) for row in rows]


def get_token(db: Database, token_id: str) -> Token | None:
    with db.read() as connection:
        row = connection.fetch_one(t"SELECT {_COLUMNS:raw} FROM tokens WHERE id = {token_id}")
    return None if row is None else _build_token(row)


def revoke_token(db: Database, token_id: str) -> Token | None:
    """Revoke a token and its descendants breadth first, so that each is locked before its children are read."""
    with db.write() as connection:
        token_ids = [token_id]
        while token_ids:
            connection.execute(
                t"UPDATE tokens SET revoked_at = coalesce(revoked_at, {db.get_time()}) WHERE id IN ({token_ids:list})"
            )
            token_ids = connection.fetch_column(t"SELECT id FROM tokens WHERE created_by IN ({token_ids:list})")
        return get_token(db, token_id)


def find_tokens(db: Database, bearer_tokens: Sequence[str]) -> list[Token | None]:
    """Return the active API token for each of `bearer_tokens`, or None where there is none."""
    hashes = {token: _hash_secret(token) for token in set(bearer_tokens)}
    with db.read() as connection:
        rows = connection.fetch_all(
            t"""SELECT token_hash, {_COLUMNS:raw} FROM tokens
                WHERE token_hash IN ({hashes.values():list}) AND portal = 0 AND {_match_active(db.get_time())}"""
        )
    tokens_by_hash = {token_hash: _build_token(values) for token_hash, *values in rows}
    return [tokens_by_hash.get(hashes[token]) for token in bearer_tokens]


def start_session(db: Database, link: str, lifetime: float) -> tuple[str, PortalSession]:
    """Exchange the single-use `link` for a session of `lifetime` seconds. Return its secret and the session."""
    secret = _generate_secret("hks")
    is_this_link = t"token_hash = {_hash_secret(link)} AND portal = 1"
    is_unused = t"{is_this_link} AND session_hash IS NULL"
    with db.read() as connection:  # the caller is unauthenticated, so an invalid link must not take the write lock
        if not connection.fetch_one(t"SELECT 1 FROM tokens WHERE {is_unused} AND {_match_active(db.get_time())}"):
            raise _build_session_error(connection, _LINK_EXPIRED_MESSAGE, is_this_link)
    with db.write() as connection:
        row = connection.fetch_one(
            t"""UPDATE tokens SET session_hash = {_hash_secret(secret)}, expires_at = {db.get_time() + lifetime}
                WHERE {is_unused} AND {_match_active(db.get_time())} RETURNING return_url, {_COLUMNS:raw}"""
        )
        if row is None:
            raise _build_session_error(connection, _LINK_EXPIRED_MESSAGE, is_this_link)
    return secret, _build_session(row)


def get_session(db: Database, secret: str) -> PortalSession:
    is_this_session = t"session_hash = {_hash_secret(secret)}"
    with db.read() as connection:
        query = (
            t"SELECT return_url, {_COLUMNS:raw} FROM tokens WHERE {is_this_session} AND {_match_active(db.get_time())}"
        )
        if (row := connection.fetch_one(query)) is None:
            raise _build_session_error(connection, "this session has ended", is_this_session)
    return _build_session(row)


def revoke_links(db: Database, account: str) -> int:
    with db.write() as connection:
        now = db.get_time()
        return connection.execute(
            t"UPDATE tokens SET revoked_at = {now} WHERE account = {account} AND portal = 1 AND {_match_active(now)}"
        )


def _match_active(now: float) -> Template:
    return t"revoked_at IS NULL AND (expires_at IS NULL OR expires_at > {now})"


def _build_session_error(connection: Connection, cause: str, where: Template) -> SessionEnded:
    return SessionEnded(cause, return_url=connection.fetch_value(t"SELECT return_url FROM tokens WHERE {where}"))


def _build_session(row: Row) -> PortalSession:
    return_url, *token_values = row
    return PortalSession(_build_token(token_values), return_url)


def _generate_secret(prefix: str) -> str:
    return f"{prefix}_{secrets.token_urlsafe(32)}"


def _hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _build_token(row: Sequence[Any]) -> Token:
    token_id, account, name, read_only, created_by, created_at, expires_at, revoked_at = row
    return Token(
        token_id,
        account,
        name,
        bool(read_only),
        created_by,
        as_datetime(created_at),
        as_optional_datetime(expires_at),
        as_optional_datetime(revoked_at),
    )
