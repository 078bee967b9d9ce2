"""Backup and restore of a SQLite store."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from hookctl.core.errors import Conflict, InvalidInput, StoreError, StoreUnavailable
from hookctl.core.restoring import Restored
from hookctl.store.db import sequences, sqlite, sqlite_store
from hookctl.store.db.cipher import CredentialCipher
from hookctl.store.db.connection import DEFAULT_LOCK_TIMEOUT_SECONDS
from hookctl.store.db.database import Database
from hookctl.store.maintenance import atomic_file
from hookctl.store.maintenance.reapplying import ChangeReapplier

PRE_RESTORE_COPY_INFIX = ".before-restore-"


def create_backup(db: Database, file: Path, *, replace: bool) -> None:
    """Write a consistent snapshot to `file` without blocking writers. The file is atomic, synced and owner-only."""
    with _create_temporary_file(file) as temporary_file:
        with db.read() as connection:
            try:
                connection.execute(t"VACUUM INTO {str(temporary_file)}")
            except sqlite3.Error as error:
                if _is_corruption(error):
                    raise
                raise StoreError(
                    f"cannot write the backup {file}: {error}", "check the free space on its disk"
                ) from None
        atomic_file.publish_file(temporary_file, file, replace=replace)


def restore_backup(
    db: Database, file: Path, old_cipher: CredentialCipher, check_replacing: Callable[[], None]
) -> Restored:
    """Atomically replace or create the store from the backup `file`, which is not modified.

    If a store exists, `check_replacing` is called under its write lock.
    """
    path = Path(db.address).resolve()
    result = Restored(store=db.location, sequences_above=0)
    with _create_temporary_file(path) as temporary_file:
        with closing(open_read_only(file)) as source, closing(sqlite3.connect(temporary_file)) as copy:
            backup_format = source.fetch_value("PRAGMA user_version")
            source.raw.backup(copy)
        with closing(Database(temporary_file, key=db.cipher.key, clock=db.clock)) as restored_db:

            def prepare_restored_store() -> None:
                previous = None
                if path.exists() and db.has_store():
                    check_replacing()
                    previous = Path(f"{db.address}{PRE_RESTORE_COPY_INFIX}{int(db.get_time() * 1000)}")
                    create_backup(db, previous, replace=False)
                    result.previous = str(previous)
                reapplier = ChangeReapplier(restored_db, backup_format, old_cipher)
                reapplier.apply_changes(previous)
                result.reapplied = reapplier.reapplied
                result.warnings = reapplier.warnings
                with restored_db.write() as restored_connection:
                    result.sequences_above = sequences.advance_sequences(restored_connection, restored_db.get_time())
                    restored_connection.execute("DELETE FROM workers")
                    restored_connection.execute("UPDATE endpoints SET owner = NULL")

            with closing(sqlite_store.open_store(str(temporary_file), create=False)) as connection:
                connection.execute("DELETE FROM meta WHERE name = 'migrated_to'")
                if path.exists():
                    # Under the store's write lock, so that no erasure is missed. SQLite then restarts the copy.
                    _overwrite_store(db, connection, prepare_restored_store)
                    return result
                prepare_restored_store()
                connection.checkpoint_wal()  # closing also checkpoints, but does not report a full disk
        atomic_file.publish_file(temporary_file, path, replace=False)
    return result


def _overwrite_store(db: Database, source: sqlite.SQLiteConnection, on_locked: Callable[[], None]) -> None:
    """Copy `source` over the store with SQLite's backup API. Unlike a rename, open connections see the change."""
    deadline = time.monotonic() + DEFAULT_LOCK_TIMEOUT_SECONDS
    is_locked = False

    def handle_progress(status: int, remaining: int, total: int) -> None:
        nonlocal is_locked
        if status == sqlite3.SQLITE_OK and not is_locked:  # the first step takes the write lock, and the last commits
            is_locked = True
            on_locked()
        elif status == sqlite3.SQLITE_BUSY and time.monotonic() > deadline:
            raise StoreUnavailable(f"{db.location} is locked by another process", "end that process, and try again")

    if db.has_store():
        target: sqlite.SQLiteConnection = sqlite_store.open_store(db.address, create=False)
    else:  # an empty file, which must not be initialized as a store before the copy
        with suppress(PermissionError):
            Path(db.address).chmod(0o600)
        target = sqlite.SQLiteConnection(f"{Path(db.address).as_uri()}?mode=rw", db.location)
    with closing(target):
        target.fetch_all("PRAGMA journal_mode = WAL")  # so that `on_locked` can read it
        source.raw.backup(target.raw, pages=4, progress=handle_progress, sleep=0.001)


def check_backup(file: Path) -> None:
    if not file.is_file():
        raise InvalidInput(f"there is no file at {file}")
    if not os.access(file, os.R_OK):
        raise InvalidInput(f"you may not read {file}", "a backup is readable by its owner alone")
    with suppress(sqlite3.Error), closing(open_read_only(file)) as source:
        if (
            source.fetch_value("PRAGMA application_id") == sqlite_store.APPLICATION_ID
            and source.fetch_value("PRAGMA quick_check") == "ok"
        ):
            return
    raise InvalidInput(f"{file} is damaged, or is not a hookctl backup", "nothing was changed")


def is_damaged(file: Path) -> bool:
    """Return whether `file` is a corrupt SQLite database. A missing file or a non-database returns False."""
    try:
        with closing(open_read_only(file)) as store:
            return bool(store.fetch_value("PRAGMA quick_check") != "ok")
    except sqlite3.Error as error:
        return _is_corruption(error)


def _is_corruption(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_CORRUPT


def open_read_only(file: Path) -> sqlite.SQLiteConnection:
    return sqlite.SQLiteConnection(f"{file.as_uri()}?mode=ro", str(file))


@contextmanager
def _create_temporary_file(path: Path) -> Iterator[Path]:
    """Yield a temporary file next to `path`, and translate file system and SQLite errors."""
    try:
        with atomic_file.create_temporary_file(path) as temporary_file:
            yield temporary_file
    except FileExistsError:
        raise Conflict(f"cannot write {path}: a file already exists at that path", "nothing was changed") from None
    except OSError as error:
        raise StoreError(f"cannot write {path}: {error.strerror}") from None
    except sqlite3.Error as error:
        raise sqlite.translate_error(error, str(path)) or error from None
