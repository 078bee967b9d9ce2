"""The SQLite files that `restore` and `migrate` leave on disk, which erasure and encryption must also update."""

import glob
import sqlite3
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from typing import override

from hookctl.core.errors import Conflict, HookctlError
from hookctl.store.db.database import Database
from hookctl.store.db.query import Query
from hookctl.store.maintenance import atomic_file, backups

PREDECESSOR = "predecessor"  # the `meta` row with the path of the file that `migrate` moved this store from


class _LocalCopyDatabase(Database):
    @override
    def _check_not_moved(self, successor: str | None) -> None:
        """Allow writes to a file that `migrate` has marked as moved."""


def find_copies(db: Database) -> list[Path]:
    store_paths = [] if db.is_postgres else [Path(db.address)]
    copies: list[Path] = []
    with db.read() as connection:
        predecessor = connection.get_meta(PREDECESSOR)
    if predecessor and not Path(predecessor).exists():
        store_paths.append(Path(predecessor))
    # A predecessor without `migrated_to` was overwritten by a restore, and is an independent store.
    elif predecessor and _may_match(Path(predecessor), "SELECT 1 FROM meta WHERE name = 'migrated_to'"):
        store_paths.append(Path(predecessor))
        copies.append(Path(predecessor))
    for path in {*store_paths, *map(Path.resolve, store_paths)}:
        matches = path.parent.glob(f"{glob.escape(path.name)}{backups.PRE_RESTORE_COPY_INFIX}*")
        copies += (match for match in matches if not match.name.endswith(atomic_file.JOURNAL_SUFFIXES))
    return sorted({path.resolve() for path in copies})


def find_copies_with_account(db: Database, account: str) -> list[Path]:
    query = t"SELECT 1 FROM accounts WHERE name = {account} UNION ALL SELECT 1 FROM tokens WHERE account = {account}"
    return [path for path in find_copies(db) if _may_match(path, query)]


def update_copies(db: Database, paths: Iterable[Path], update: Callable[[Database], object], outcome: str) -> None:
    """Call `update` on each of `paths`. Then raise `Conflict`, starting with `outcome`, if it failed on any."""
    if not db.is_postgres:
        atomic_file.remove_abandoned_directories(Path(db.address).resolve().parent)
    failures = []
    for path in paths:
        try:
            with closing(
                _LocalCopyDatabase(
                    path, key=db.cipher.key, clock=db.clock, config=db.config, lock_timeout=db.lock_timeout
                )
            ) as copy:
                update(copy)
        except HookctlError as error:
            failures.append(f"{path} ({error.cause})")
    if failures:
        cause = f"{outcome}, but not in these copies of the store: {', '.join(failures)}"
        raise Conflict(cause, "delete those files or make them usable, and repeat this", code="copies_remain")


def _may_match(path: Path, query: Query) -> bool:
    """Return whether `query` finds a row in the file at `path`, or cannot be run. The file is not upgraded."""
    try:
        with closing(backups.open_read_only(path)) as connection:
            return connection.fetch_one(query) is not None
    except sqlite3.Error:
        return True
