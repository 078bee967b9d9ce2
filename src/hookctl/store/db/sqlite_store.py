"""Opening and checkpointing a store in SQLite: one file, a write-ahead log, and every commit synced."""

import io
import os
import sqlite3
import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import msgspec
lazy import sqlite_utils

from hookctl.core.errors import StoreError, StoreUnavailable
from hookctl.store.db import schema
from hookctl.store.db.connection import DEFAULT_LOCK_TIMEOUT_SECONDS, MissingStoreError
from hookctl.store.db.sqlite import SQLiteConnection, make_foreign_file_error, translate_error

APPLICATION_ID = int.from_bytes(b"hook")
_MAX_WAL_BYTES = 16 * 1024 * 1024  # A commit that exceeds this size runs a checkpoint.
_DRAIN_POLL_SECONDS = 0.005

_PRAGMAS = (
    "journal_mode = WAL",
    "synchronous = FULL",
    "fullfsync = ON",  # On macOS, a plain fsync leaves the data in the drive's cache.
    "checkpoint_fullfsync = ON",
    "secure_delete = FAST",
    "cache_size = -16000",
    "temp_store = MEMORY",
    "wal_autocheckpoint = 0",  # See `_run_checkpoint`.
    f"journal_size_limit = {_MAX_WAL_BYTES}",
)


class SQLiteStoreConnection(SQLiteConnection):
    _is_writing = False
    _needs_upgrade = False  # Only a new connection runs the migrations.
    _wal_file: io.FileIO | None = None

    def __init__(self, path: Path, location: str, lock_timeout: float) -> None:
        super().__init__(f"{path.as_uri()}?mode=rw", location, lock_timeout)
        self._path = str(path.resolve())

    def begin_transaction(self, *, write: bool) -> None:
        super().begin_transaction(write=write)
        self._is_writing = write

    def fetch_meta(self) -> dict[str, str]:
        # Two statements are faster than a join with `pragma_user_version`, which compiles a statement at each use.
        [(store_format,)] = self.raw.execute("PRAGMA user_version")
        [(meta_json,)] = self.raw.execute("SELECT json_group_object(name, value) FROM meta")
        meta: dict[str, str] = msgspec.json.decode(meta_json)
        meta["format"] = str(store_format)
        if store_format < schema.FORMAT:
            self._needs_upgrade = True
            cause = f"an earlier release of hookctl reset the store at {self.location} to format {meta['format']}"
            raise StoreUnavailable(cause, "try again, which upgrades it")
        return meta

    def is_usable(self) -> bool:
        return not self._needs_upgrade and super().is_usable()

    def commit(self) -> None:
        super().commit()
        if self._is_writing and self._get_wal_size() > _MAX_WAL_BYTES:
            with suppress(sqlite3.Error):  # The commit succeeded, and the next one retries the checkpoint.
                self._run_checkpoint()

    def close(self) -> None:
        if self._wal_file:  # First, because Windows cannot delete an open file.
            self._wal_file.close()
        super().close()

    def checkpoint_wal(self) -> bool:
        """Copy the write-ahead log into the file. Return False if a reader prevents that."""
        self.begin_transaction(write=True)
        return self._run_checkpoint()

    def lock_checkpointed(self, drain_timeout: float) -> bool:
        """Checkpoint and keep the write lock. Return False if a reader outlasts `drain_timeout` seconds."""
        # If readers hold all four read marks, this transaction shares an old one and blocks its own checkpoint. The
        # first wait frees a mark for the second.
        for _ in range(2):
            self.begin_transaction(write=True)
            if self._run_checkpoint(drain_timeout / 2, keep_lock=True):
                return True
        return False

    def truncate_wal(self, drain_timeout: float) -> bool:
        """Checkpoint and empty the write-ahead log. Return False if a reader outlasts `drain_timeout` seconds."""
        if not self.lock_checkpointed(drain_timeout):
            return False
        try:
            time.sleep(drain_timeout)  # Only readers that began before the checkpoint still use the log.
        finally:
            self.rollback()
        return self._restart_wal()

    def make_empty_write(self) -> None:
        """Make a no-op write. The caller must hold the write lock, or this could overwrite an upgrade's format."""
        self.fetch_all(t"PRAGMA user_version = {self.fetch_value('PRAGMA user_version'):raw}")

    def _run_checkpoint(self, drain_timeout: float = 0, *, keep_lock: bool = False) -> bool:
        """Checkpoint under the write lock: before SQLite 3.51.3, a concurrent commit can corrupt the file.

        SQLite's locking checkpoint modes are unsuitable, because each continues without the lock if it is busy.
        The lock is held while readers drain, because any commit would leave the newest readers on an old snapshot.
        """
        if not self.raw.in_transaction:
            self.raw.execute("BEGIN IMMEDIATE")
        is_complete = False
        try:
            with closing(SQLiteConnection(self._path, self.location, self._lock_timeout)) as checkpointer:
                checkpointer.fetch_all("PRAGMA synchronous = FULL")
                checkpointer.fetch_all("PRAGMA checkpoint_fullfsync = ON")
                deadline = time.monotonic() + drain_timeout
                while True:
                    [(is_busy, frame_count, copied_count)] = checkpointer.fetch_all("PRAGMA wal_checkpoint(PASSIVE)")
                    is_complete = not is_busy and frame_count == copied_count
                    if is_complete or time.monotonic() >= deadline:
                        break
                    time.sleep(_DRAIN_POLL_SECONDS)
        finally:
            if not (is_complete and keep_lock):
                self.raw.rollback()
        return is_complete

    def _restart_wal(self) -> bool:
        """Commit a no-op write: the first commit after a complete checkpoint truncates the log to its size limit."""
        self.fetch_all("PRAGMA journal_size_limit = 0")
        try:
            self.begin_transaction(write=True)
            with self.raw:
                self.make_empty_write()
            return bool(self._get_wal_size() < 2 * self.fetch_value("PRAGMA page_size"))
        finally:
            self.fetch_all(t"PRAGMA journal_size_limit = {_MAX_WAL_BYTES:raw}")

    def _get_wal_size(self) -> int:
        """Seek instead of calling `stat`, after which Linux timestamps the next write, and so syncs the inode too."""
        try:
            self._wal_file = self._wal_file or io.FileIO(f"{self._path}-wal")  # SQLite holds no lock on this file.
            return self._wal_file.seek(0, os.SEEK_END)
        except OSError:
            return 0


class EmptyStoreConnection(SQLiteConnection):
    """An empty in-memory substitute for a missing store, so that a read creates no file."""

    def __init__(self) -> None:
        super().__init__(":memory:", "memory")
        self.raw.executescript(schema.read_schema_sql())

    def is_usable(self) -> bool:
        return False  # The store may exist by the next call.


def open_store(
    location: str,
    *,
    create: bool,
    lock_timeout: float = DEFAULT_LOCK_TIMEOUT_SECONDS,
    on_status_message: schema.StatusMessageHandler = lambda message: None,
) -> SQLiteStoreConnection:
    path = Path(location)
    try:
        if not path.exists():
            if not create:
                raise MissingStoreError
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # SQLite would create the file world-readable. Its journals inherit this mode.
            with suppress(FileExistsError):
                path.touch(mode=0o600, exist_ok=False)
        connection = SQLiteStoreConnection(path, location, lock_timeout)
        try:
            _prepare_store(connection, path, on_status_message, create=create)
        except BaseException:
            connection.close()
            raise
    except OSError as error:
        raise StoreError(f"cannot open a store at {location}: {error.strerror}", code="store_unusable") from None
    except sqlite3.Error as error:
        raise translate_error(error, location) or error from None
    return connection


def _prepare_store(
    connection: SQLiteStoreConnection, path: Path, on_status_message: schema.StatusMessageHandler, *, create: bool
) -> None:
    store_format = _read_format(connection)
    if not store_format:
        if not create:
            raise MissingStoreError
        if os.name == "posix" and path.stat().st_uid == os.getuid():
            path.chmod(0o600)  # An empty file that another program created.
    for pragma in _PRAGMAS:
        connection.fetch_all(t"PRAGMA {pragma:raw}")
    if store_format < schema.FORMAT:
        connection.fetch_all("PRAGMA temp_store = FILE")  # A migration may sort a whole table.
        _upgrade_store(connection, on_status_message)
        connection.fetch_all("PRAGMA temp_store = MEMORY")


def _read_format(connection: SQLiteStoreConnection) -> int:
    """Return the store's format, or 0 for an empty file. One statement sees a concurrent migration atomically."""
    [(application_id, store_format, has_schema)] = connection.fetch_all(
        "SELECT *, EXISTS (SELECT 1 FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    )
    if application_id != APPLICATION_ID and (application_id or store_format or has_schema):
        raise make_foreign_file_error(connection.location)
    schema.check_format(store_format, connection.location)
    return int(store_format)


def _upgrade_store(connection: SQLiteStoreConnection, on_status_message: schema.StatusMessageHandler) -> None:
    migrations = sqlite_utils.Migrations("hookctl")
    for number in range(1, schema.FORMAT + 1):

        @migrations(name=f"{number:04}")
        def apply_migration(db: sqlite_utils.Database, number: int = number) -> None:
            schema.apply_migration(connection, number, partial(_run_script, db), on_status_message)

    connection.begin_transaction(write=True)  # Without the lock, two processes could both apply the migrations.
    connection.is_new_store = not _read_format(connection)
    migrations.apply(sqlite_utils.Database(connection.raw, execute_plugins=False, recursive_triggers=False))
    # Set even if no migration was pending: a format 2 checkpoint that waited for the upgrade resets it to 2.
    connection.execute(t"PRAGMA user_version = {schema.FORMAT:raw}")
    connection.execute(t"PRAGMA application_id = {APPLICATION_ID:raw}")
    connection.commit()


def _run_script(db: sqlite_utils.Database, script: str) -> None:
    """Run each statement of `script`.

    In a transaction, sqlite-utils' `executescript` tests for a statement's end at every character, which adds about
    50 ms to creating a store.
    """
    statement = ""
    for line in script.splitlines(keepends=True):
        if sqlite3.complete_statement(statement := statement + line):
            db.execute(statement)
            statement = ""
    db.execute(statement)
