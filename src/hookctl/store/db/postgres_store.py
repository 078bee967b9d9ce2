"""Opening a store in PostgreSQL: its format, its migrations, and its timeline."""

import re
from contextlib import suppress
from functools import cached_property

import psycopg

from hookctl.core.errors import StoreError
from hookctl.store.db import schema
from hookctl.store.db.connection import MissingStoreError, OpeningStatements
from hookctl.store.db.postgres import SCHEMA, TYPES, PostgresConnection, translate_error

_MIGRATION_LOCK_ID = int.from_bytes(b"hookctl")
_COLUMN_TYPES = TYPES | {"TEXT": 'text COLLATE "C"', "WITHOUT ROWID": ""}
# A promotion starts a new timeline, and a restored dump has new tables. On Neon the WAL timeline is always 1, but a
# restore creates a branch with a new `neon.timeline_id`. Other servers have no such setting.
_TIMELINE = f"""CASE WHEN NOT pg_is_in_recovery()
    THEN left(pg_walfile_name(pg_current_wal_lsn()), 8) || '/' || to_regclass('{SCHEMA}.meta')::oid
        || coalesce('/' || nullif(current_setting('neon.timeline_id', true), ''), '') END"""
# Servers that were populated identically give their tables the same OIDs, so the server's id is needed too.
_SERVER_ID_SUFFIX = " || '/' || (pg_control_system()).system_identifier"
# Some hosts hide that id. Check the privilege of `public`: roles that computed different timelines would advance the
# sequences alternately.
_IS_SERVER_ID_VISIBLE = "has_function_privilege('public', to_regproc('pg_control_system')::oid, 'execute')"


class PostgresStoreConnection(PostgresConnection):
    def begin_transaction(self, *, write: bool) -> None:
        if not write:
            super().begin_transaction(write=False)
            return
        self._meta, self.timeline = self._begin_transaction(self._state_expression, write=True)

    def begin_with(self, opening: OpeningStatements) -> bool:
        if not (state := self._begin_pipelined(self._state_expression, opening)):
            return False
        self._meta, self.timeline = state
        if self.timeline in (None, self._meta.get("timeline")):
            return True
        self.rollback()  # The sequences must be advanced before any account is locked.
        return False

    def fetch_meta(self) -> dict[str, str]:
        return dict(self._meta)

    @property
    def _state_expression(self) -> str:
        """The SQL that each write evaluates, since the server behind a pooler can change on an open connection."""
        return f"json_build_array((SELECT json_object_agg(name, value) FROM meta), {self.timeline_expression})"

    @cached_property
    def timeline_expression(self) -> str:
        """The SQL for the timeline. First read it outside a transaction, which a failed probe would abort."""
        try:
            is_server_id_visible = self.fetch_value(t"SELECT {_IS_SERVER_ID_VISIBLE:raw}, {_TIMELINE:raw}")
        except psycopg.Error:  # Some hosted services do not expose a write-ahead log.
            if self.raw.broken:
                raise
            return "NULL"
        return _TIMELINE + _SERVER_ID_SUFFIX if is_server_id_visible else _TIMELINE


def open_store(
    url: str,
    location: str,
    *,
    create: bool,
    is_writer: bool,
    lock_timeout: float,
    on_status_message: schema.StatusMessageHandler,
) -> PostgresStoreConnection:
    connection = PostgresStoreConnection(url, location, lock_timeout, is_writer=is_writer)
    try:
        while (store_format := _read_format(connection)) < schema.FORMAT:
            if not store_format and not create:
                raise MissingStoreError
            with suppress(psycopg.errors.DeadlockDetected):  # With a process of the previous release.
                _upgrade_store(connection, on_status_message)
            connection.rollback()
    except BaseException as error:
        connection.close()
        raise (translate_error(error, location) if isinstance(error, psycopg.Error) else None) or error from None
    return connection


def _read_format(connection: PostgresConnection) -> int:
    tables = connection.fetch_column(t"SELECT tablename::text FROM pg_tables WHERE schemaname = {SCHEMA}")
    if not tables:
        return 0
    if not {"meta", "event_keys"} <= set(tables):
        raise StoreError(f"the schema {SCHEMA} at {connection.location} is not a hookctl store, and was left untouched")
    store_format = int(connection.get_meta("format") or 0)
    schema.check_format(store_format, connection.location)
    return store_format


def _upgrade_store(connection: PostgresStoreConnection, on_status_message: schema.StatusMessageHandler) -> None:
    def run_script(script: str) -> None:
        script = re.sub(rf"\b({'|'.join(_COLUMN_TYPES)})\b", lambda match: _COLUMN_TYPES[match[0]], script)
        connection.raw.execute(script.encode())

    timeline_expression = connection.timeline_expression
    PostgresConnection.begin_transaction(connection, write=True)
    connection.execute(t"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK_ID})")
    if (store_format := _read_format(connection)) == schema.FORMAT:
        return
    connection.is_new_store = not store_format
    # Check first, because IF NOT EXISTS needs the CREATE privilege even if the schema exists.
    if not connection.fetch_one(t"SELECT 1 FROM pg_namespace WHERE nspname = {SCHEMA}"):
        connection.execute(t"CREATE SCHEMA {SCHEMA:raw}")
    connection.execute(t"SET LOCAL search_path = {SCHEMA:raw}; SET LOCAL enable_seqscan = on")
    if store_format:  # Lock all tables at once, in the writers' lock order, so that no write interleaves.
        connection.execute(t"LOCK TABLE meta, workers, {', '.join(schema.list_tables(store_format)):raw}")
    for number in range(store_format + 1, schema.FORMAT + 1):
        schema.apply_migration(connection, number, run_script, on_status_message)
    connection.set_meta("format", str(schema.FORMAT))
    # Record the timeline now, because the store may be dumped before its first write.
    if timeline := connection.fetch_value(t"SELECT {timeline_expression:raw}"):
        connection.execute(
            t"INSERT INTO meta (name, value) VALUES ('timeline', {timeline}) ON CONFLICT (name) DO NOTHING"
        )
    connection.commit()
