"""Scrubbing: zeroing all deleted data in a SQLite store's files, in short write transactions.

It runs in a child process, because closing the file would release the calling process's SQLite locks.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import BinaryIO

from hookctl.core.errors import Conflict, HookctlError
from hookctl.store.db import sqlite_store
from hookctl.store.db.config import StoreConfig
from hookctl.store.db.database import Database
from hookctl.store.maintenance import secure_erase
from hookctl.store.maintenance.sqlite_pages import Freelist, PageScrubber

_TRANSACTION_SECONDS = 0.1
_CHILD_SCRIPT = (
    "import sys; sys.path[:] = sys.argv[4:]; from hookctl.store.maintenance.scrubbing import main; main(*sys.argv[1:4])"
)


def scrub_store(db: Database, progress: Callable[[int, int], None]) -> None:
    """Scrub the store in a child process, calling `progress(page, page_count)`. Raise `Conflict` on failure."""
    timeouts = (str(db.lock_timeout), str(db.config.erasure_timeout_seconds))
    command = [sys.executable, "-c", _CHILD_SCRIPT, db.address, *timeouts, *sys.path]
    last_line = ""
    try:
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as child:
            for last_line in child.stdout or ():
                match last_line.split():
                    case ["pages", page_number, page_count]:
                        progress(int(page_number), int(page_count))
    except OSError as error:
        last_line = f"cannot run {sys.executable}: {error.strerror}"
    if last_line.strip() != "done":
        blocker = (
            "the process that clears them was stopped"
            if last_line.startswith("pages") or not last_line
            else last_line.strip()
        )
        cause = f"the rows are erased, but old copies are still in the store's files: {blocker}"
        raise Conflict(cause, "stop that, and erase again", code="not_scrubbed")


def main(address: str, lock_timeout: str, erasure_timeout: str) -> None:
    """Run the child process. Its last output line is `done` or the blocker. It exits when its stdout is closed."""
    config = StoreConfig(erasure_timeout_seconds=float(erasure_timeout))
    with suppress(KeyboardInterrupt, BrokenPipeError):
        try:
            with (
                Path(address).open("r+b", buffering=0) as file,
                closing(Database(address, lock_timeout=float(lock_timeout), config=config)) as db,
            ):
                for page_number, page_count in _scrub_incrementally(db, file):
                    print("pages", page_number, page_count, flush=True)
            print("done")
        except HookctlError as error:
            print(error.cause)


def _scrub_incrementally(db: Database, file: BinaryIO) -> Iterator[tuple[int, int]]:
    last_page = 1
    page_count = 2  # the first page holds only the schema
    freelist = Freelist()
    with db.read() as connection:
        assert isinstance(connection, sqlite_store.SQLiteStoreConnection)
        while last_page < page_count:
            _wait_for_readers(db, connection.lock_checkpointed)
            scrubber = PageScrubber(file)
            if not scrubber.is_supported:
                connection.rollback()
                secure_erase.vacuum_store(connection)
                break
            page_count = scrubber.page_count
            start_time = time.monotonic()
            freelist.update(scrubber.scrub_trunks(), page_count)
            # A transaction scrubs for at least as long as the freelist took to read, which keeps the total time linear.
            deadline = time.monotonic() + max(_TRANSACTION_SECONDS, time.monotonic() - start_time)
            for page_number in scrubber.scrub_pages(range(last_page + 1, page_count + 1), freelist):
                last_page = page_number
                if time.monotonic() > deadline:
                    break
            connection.execute("PRAGMA shrink_memory")
            # Invalidate other connections' page caches, which could write back unscrubbed pages.
            connection.make_empty_write()
            connection.commit()
            os.fsync(file.fileno())
            db.yield_write_lock()
            yield last_page, page_count
        _wait_for_readers(db, connection.truncate_wal)


def _wait_for_readers(db: Database, attempt: Callable[[float], bool]) -> None:
    if blocker := secure_erase.wait_for_readers(db, attempt):
        raise Conflict(blocker)
