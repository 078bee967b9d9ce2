"""The connection to an application's own database. Its schema and its journal mode are never changed."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, tzinfo
from pathlib import Path
from string.templatelib import Template

from hookctl.core.errors import InvalidInput, OutboxUnavailable, StoreUnavailable
from hookctl.core.network.urls import MASK
from hookctl.outbox import table_schema
from hookctl.store.db import location, sqlite
from hookctl.store.db.connection import Connection
lazy from hookctl.store.db.postgres import PostgresConnection, UnsupportedServerVersionError

_LOCK_TIMEOUT_SECONDS = 3.0
_COMMIT_TIMEOUT_MS = 1000


class OutboxSource:
    """Connects on first use, and reconnects after any error."""

    def __init__(self, address: str | os.PathLike[str], table: str) -> None:
        self._address = _resolve_address(address)
        self.is_file = not location.is_postgres(self._address)
        self.columns: dict[str, str] = {}  # Maps each name to its type.
        self._not_null_columns: set[str] = set()
        self.time_zone: tzinfo = UTC  # For a timestamp with no offset.
        self.identity = ""  # Equal for all relays of this table, whichever address they use.
        self.location = get_source_name(address)
        schema = None if "." in table else location.get_schema(address)
        self.name = table_schema.check_name(f"{schema}.{table}" if schema else table)
        self._table = f'"{table}"'
        self._connection: Connection | None = None
        self._inode = 0

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    @contextmanager
    def _use_connection(self, *, write: bool = False) -> Iterator[Connection]:
        connection = self._get_connection()
        use_transaction = write or connection.is_postgres  # PostgreSQL's lock timeout is set per transaction.
        try:
            if use_transaction:
                connection.begin_transaction(write=True)
            yield connection
            if use_transaction:
                connection.commit()
        except BaseException as error:
            self.close()
            if isinstance(error, StoreUnavailable):  # Raised by a reconnect.
                raise OutboxUnavailable(error.cause, error.hint) from None
            if isinstance(error, Exception) and (cause := _get_driver_message(connection, error)):
                raise self._create_unavailable_error(cause) from error
            raise

    def _get_connection(self) -> Connection:
        if self.is_file:
            try:
                inode = Path(self._address).stat().st_ino
            except OSError as error:
                raise self._create_unavailable_error(error.strerror) from None
            if inode != self._inode:  # The file was replaced, and an open connection would still read the old one.
                self.close()
                self._inode = inode
        if self._connection is None:
            self._connection = self._open_connection()
            with self._use_connection() as connection:
                self._inspect_table(connection)
                table_schema.check_columns(self.name, self.location, self.columns)
                self._check_writes(connection)
        return self._connection

    def _open_connection(self) -> Connection:
        if self.is_file:
            try:
                return _ApplicationFileConnection(self._address)
            except sqlite3.Error as error:
                raise self._create_unavailable_error(error) from None
        location.require_postgres(self._address)

        try:
            connection = PostgresConnection(self._address, self.location, _LOCK_TIMEOUT_SECONDS, is_writer=True)
        except StoreUnavailable as error:
            raise OutboxUnavailable(error.cause, error.hint) from None
        except UnsupportedServerVersionError as error:  # Not retryable, like an unsuitable column.
            raise InvalidInput(error.cause, error.hint, code=error.code) from None
        self.time_zone = connection.raw.info.timezone
        return connection

    def _check_writes(self, connection: Connection) -> None:
        """EXPLAIN each update now. Otherwise a row could be sent and then never marked."""
        changes = [("status", f"'{status}'") for status in table_schema.STATUSES]
        for column, value in [*changes, ("processed_at", "CURRENT_TIMESTAMP"), ("error", "'an error'")]:
            try:
                if column in self.columns:
                    expression = self._cast_to_column(column, t"{value:raw}") if column == "error" else t"{value:raw}"
                    connection.fetch_all(t"EXPLAIN UPDATE {self._table:raw} SET {column:raw} = {expression}")
            except Exception as error:
                if isinstance(connection.translate_error(error), StoreUnavailable) or not (
                    cause := _get_driver_message(connection, error)
                ):
                    raise
                raise table_schema.make_schema_error(
                    f"the column {column} of {self.name} cannot be set to {value}: {cause}"
                ) from None

    def _cast_to_column(self, column: str, expression: Template) -> Template:
        """Cast `expression` to the type of `column`. SQLite does that implicitly, by type affinity."""
        return expression if self.is_file else t"CAST(CAST({expression} AS TEXT) AS {self.columns[column]:raw})"

    def _inspect_table(self, connection: Connection) -> None:
        if self.is_file:
            rows = connection.fetch_all(
                t'SELECT lower(name), lower(type), "notnull" FROM pragma_table_info({self.name})'
            )
            self.columns = {name.decode(): column_type.decode() for name, column_type, _ in rows}
            self._not_null_columns = {name.decode() for name, _, is_not_null in rows if is_not_null}
            self.identity = f"{Path(self._address).resolve()} {self.name}"
            return
        # Try the exact name first, and then the name as PostgreSQL folds an unquoted identifier.
        oid = connection.fetch_value(
            t"SELECT coalesce(to_regclass({_quote_table_name(self.name)}), to_regclass({self.name}))::oid::bigint"
        )
        # Include type modifiers, because `character` without a length means one character.
        query = t"""SELECT attname::text, format_type(atttypid, atttypmod), attnotnull FROM pg_attribute
                   WHERE attrelid::bigint = {oid or 0} AND attnum > 0 AND NOT attisdropped"""
        rows = connection.fetch_all(query)
        self.columns = {name: column_type for name, column_type, _ in rows}
        self._not_null_columns = {name for name, _, is_not_null in rows if is_not_null}
        if oid and _may_hide_rows(connection, oid):
            hint = "give its role BYPASSRLS, or a policy with USING (true)"
            raise InvalidInput(f"row-level security may hide rows of {self.name} from the relay", hint)
        [(database, name)] = connection.fetch_all(
            t"SELECT current_database()::text, {oid or 0}::bigint::oid::regclass::text"
        )
        self.identity = f"{_get_server_id(connection)} {database} {oid}"
        self._table = name if '"' in name else _quote_table_name(name)

    def _create_unavailable_error(self, cause: object) -> OutboxUnavailable:
        return OutboxUnavailable(f"cannot use the outbox at {self.location}: {cause}")


class _ApplicationFileConnection(sqlite.SQLiteConnection):
    def __init__(self, path: str) -> None:
        super().__init__(f"{Path(path).as_uri()}?mode=rw", path, _LOCK_TIMEOUT_SECONDS)
        self.raw.text_factory = bytes
        # Before SQLite 3.51.3, a checkpoint that is concurrent with the application's commit can corrupt the file.
        self.raw.execute("PRAGMA wal_autocheckpoint = 0")

    def commit(self) -> None:
        """Commit with a short busy timeout: with a rollback journal, it waits for readers and blocks new ones."""
        previous_timeout_ms = self.fetch_value("PRAGMA busy_timeout")
        self.fetch_all(t"PRAGMA busy_timeout = {_COMMIT_TIMEOUT_MS:raw}")
        super().commit()
        self.fetch_all(t"PRAGMA busy_timeout = {previous_timeout_ms:raw}")


def get_source_name(source: str | os.PathLike[str]) -> str:
    """Return the outbox's name in `status`, which is independent of the password and the working directory."""
    address = _resolve_address(source)
    return (
        location.mask_location(address).replace(f":{MASK}@", "@")
        if location.is_postgres(address)
        else os.path.realpath(address)
    )


def _resolve_address(address: str | os.PathLike[str]) -> str:
    return location.resolve_location(address, "the outbox")


def _get_driver_message(connection: Connection, error: Exception) -> str | None:
    """Return the first line of a driver's `error`, or None for any other exception."""
    return (
        str(error).partition("\n")[0] if isinstance(error, sqlite3.Error) or connection.translate_error(error) else None
    )


def _get_server_id(connection: Connection) -> int:
    """Return the server's id, or 0 if it is hidden. Identically populated servers give a table the same OID."""
    if connection.fetch_value("SELECT has_function_privilege(to_regproc('pg_control_system')::oid, 'execute')"):
        return int(connection.fetch_value("SELECT system_identifier FROM pg_control_system()"))
    return 0


def _may_hide_rows(connection: Connection, table_oid: int) -> bool:
    """Return whether row-level security applies to the current role, with no policy that allows every row."""
    query = t"""SELECT row_security_active(table_oid) AND NOT EXISTS (
            SELECT 1 FROM pg_policy, unnest(polroles) role
            WHERE polrelid = table_oid AND polpermissive AND pg_get_expr(polqual, table_oid) = 'true'
                AND CASE WHEN role = 0 THEN true ELSE pg_has_role(role, 'USAGE') END)
        FROM (SELECT {table_oid}::bigint::oid AS table_oid) outbox"""
    return bool(connection.fetch_value(query))


def _quote_table_name(table: str) -> str:
    return ".".join(f'"{part}"' for part in table.split("."))
