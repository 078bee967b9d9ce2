"""Checkpoints SQLite's write-ahead log in the background, so that writers rarely wait for a whole checkpoint."""

import sqlite3
import threading
from contextlib import suppress

from hookctl.core.errors import StoreError
from hookctl.store.db.database import Database
from hookctl.store.db.sqlite_store import SQLiteStoreConnection

_MIN_SQLITE_VERSION = (3, 51, 3)  # in earlier ones, a checkpoint that overlaps a commit can corrupt the file
_MIN_FRAME_COUNT = 3000  # 12 MB, which leaves time to finish before a commit reaches the log's limit
_ACTIVE_INTERVAL_SECONDS = 0.025
_IDLE_INTERVAL_SECONDS = 0.25
_MIN_ACTIVE_FRAME_GROWTH = 20  # in one interval; heartbeats alone add fewer


def is_supported(db: Database) -> bool:
    return not db.is_postgres and sqlite3.sqlite_version_info >= _MIN_SQLITE_VERSION


class Checkpointer:
    """A background service. Without it, the commit that fills the log runs the checkpoint under the write lock."""

    def __init__(self, db: Database) -> None:
        self._db = db.with_lock_timeout(db.config.short_lock_timeout_seconds)
        self._frame_count = 0

    def run_setup(self, stop: threading.Event) -> None:
        pass

    def run(self, done: threading.Event) -> None:
        is_active = False
        while not done.wait(_ACTIVE_INTERVAL_SECONDS if is_active else _IDLE_INTERVAL_SECONDS):
            with suppress(StoreError):  # the workers report it
                is_active = self._checkpoint_if_full()

    def run_teardown(self) -> None:
        pass

    def _checkpoint_if_full(self) -> bool:
        """Checkpoint if the log is growing and has at least `_MIN_FRAME_COUNT` frames. Return whether it is growing."""
        with self._db.read() as connection:
            if not isinstance(connection, SQLiteStoreConnection):  # the file was deleted
                return False
            [(_, frame_count, previous_copied_count)] = connection.fetch_all("PRAGMA wal_checkpoint(NOOP)")
            is_growing = bool(abs(frame_count - self._frame_count) >= _MIN_ACTIVE_FRAME_GROWTH)
            self._frame_count = frame_count
            if is_growing and frame_count >= _MIN_FRAME_COUNT:
                [(_, _, copied_count)] = connection.fetch_all("PRAGMA wal_checkpoint(PASSIVE)")
                # The log restarts only after a complete checkpoint, so copy the last few commits under the lock.
                if copied_count > previous_copied_count:  # otherwise a long reader would block that too
                    connection.checkpoint_wal()
            return is_growing
