"""Erasure on a SQLite file with a large freelist or concurrent readers."""

import sqlite3
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from hookctl import Hookctl

pytestmark = pytest.mark.sqlite_only

MARKER = "zq7marker"
PAGE_SIZE = 4096
LEAVES_PER_TRUNK = 1000


def append_freelist(path, trunk_count):
    """Extend the file at `path` with sparse free pages, starting after SQLite's lock page at 1 GiB."""
    first_trunk = 2**30 // PAGE_SIZE + 2
    trunks = range(first_trunk, first_trunk + trunk_count * (LEAVES_PER_TRUNK + 1), LEAVES_PER_TRUNK + 1)
    with Path(path).open("r+b") as file:
        for trunk in trunks:
            leaves = range(trunk + 1, trunk + 1 + LEAVES_PER_TRUNK)
            next_trunk = leaves.stop if leaves.stop in trunks else 0
            file.seek((trunk - 1) * PAGE_SIZE)
            file.write(struct.pack(f">{LEAVES_PER_TRUNK + 2}I", next_trunk, LEAVES_PER_TRUNK, *leaves))
        file.truncate((trunks.stop - 1) * PAGE_SIZE)
        file.seek(28)
        file.write(struct.pack(">III", trunks.stop - 1, first_trunk, trunks.stop - first_trunk))


def test_large_freelist_does_not_reduce_pages_per_transaction(db):
    with Hookctl(db) as hooks:
        hooks.emit("a.b", account="acme")
    append_freelist(db, trunk_count=2500)
    page_counts = []

    def record_progress(stage, page_count, total):
        if total > 1:
            page_counts.append(page_count)
        if len(page_counts) == 2:
            raise KeyboardInterrupt

    with Hookctl(db) as hooks, pytest.raises(KeyboardInterrupt):
        hooks.accounts.erase("acme", progress=record_progress)

    Path(db).unlink()
    assert page_counts[-1] > 100


def test_erasure_completes_with_overlapping_readers_and_writer(db, hooks):
    hooks.emit("a.b", MARKER, account="acme")
    stop = threading.Event()

    def read_continuously(duration):
        with closing(sqlite3.connect(db, isolation_level=None)) as reader:
            while not stop.is_set():
                reader.execute("BEGIN")
                reader.execute("SELECT count(*) FROM events").fetchall()
                stop.wait(duration)
                reader.execute("COMMIT")

    def write_continuously():
        while not stop.wait(0.002):
            hooks.emit("a.b", account="other")

    with ThreadPoolExecutor(9) as executor:
        futures = [executor.submit(read_continuously, 0.05 + index / 100) for index in range(8)]
        futures.append(executor.submit(write_continuously))
        try:
            hooks.accounts.erase("acme")
        finally:
            stop.set()

    assert not any(future.exception() for future in futures)
    # In another process, because closing a file here would drop this process's SQLite locks.
    assert MARKER.encode() not in subprocess.check_output(["cat", db, f"{db}-wal"])
