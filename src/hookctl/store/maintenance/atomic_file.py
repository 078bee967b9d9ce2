"""Atomic creation of a SQLite file, with cleanup of the temporary files however the process exits."""

import os
import shutil
import sqlite3
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

JOURNAL_SUFFIXES = ("-wal", "-shm", "-journal")

_DIRECTORY_PREFIX = ".hookctl-draft-"
_FILE_NAME = "store.db"
# SQLite opens files by name, so the temporary file cannot be unlinked. This script runs `rm` at the end of its input,
# which also happens when the parent process is killed.
_CLEANUP_SCRIPT = 'trap "" HUP INT TERM; read -r line; rm -rf -- "$0"'


@contextmanager
def create_temporary_file(target_path: Path) -> Iterator[Path]:
    """Yield an empty file with mode 0600, on the same file system as `target_path`."""
    target_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    remove_abandoned_directories(target_path.parent)
    with ExitStack() as stack:
        directory = Path(tempfile.mkdtemp(prefix=_DIRECTORY_PREFIX, dir=target_path.parent))
        with suppress(OSError):  # without a shell, the next run cleans up after a kill
            cleanup_process = subprocess.Popen(
                ["/bin/sh", "-c", _CLEANUP_SCRIPT, directory], stdin=subprocess.PIPE, start_new_session=True
            )
            stack.callback(cleanup_process.communicate, b"\n")
        stack.callback(shutil.rmtree, directory, ignore_errors=True)
        stack.enter_context(_lock_directory(directory))
        (file := directory / _FILE_NAME).touch(mode=0o600)
        yield file


def publish_file(file: Path, path: Path, *, replace: bool) -> None:
    """Move the closed `file` to `path` durably. Raise `FileExistsError` if `path` exists and `replace` is false."""
    _fsync_path(file, os.O_RDWR)
    stale_journals = [journal for suffix in JOURNAL_SUFFIXES if (journal := Path(f"{path}{suffix}")).exists()]
    if path.exists() and not replace:
        raise FileExistsError
    for journal in stale_journals:  # SQLite would replay an earlier file's journal into the new file
        journal.unlink(missing_ok=True)
    try:
        (os.replace if replace else os.link)(file, path)
    except FileExistsError:
        raise
    except OSError:  # a file system with no hard links
        file.rename(path)
    with suppress(OSError):  # Windows and some file systems cannot sync a directory
        _fsync_path(path.parent, os.O_RDONLY)


def remove_abandoned_directories(parent: Path) -> None:
    """Remove the temporary directories in `parent` that a power loss, or a kill of the cleanup process, left.

    A temporary file is created only after its directory is locked, so an unlocked one is abandoned.
    """
    for file in parent.glob(f"{_DIRECTORY_PREFIX}*/{_FILE_NAME}"):
        with suppress(sqlite3.Error):
            with _lock_directory(file.parent):
                pass
            shutil.rmtree(file.parent, ignore_errors=True)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` through SQLite, whose lock is portable and is released when the process exits."""
    with closing(sqlite3.connect(directory / "lock", timeout=0, isolation_level=None)) as lock:
        lock.execute("BEGIN EXCLUSIVE")
        yield


def _fsync_path(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
