"""The interface that both database adapters implement. `query.py` has the conventions for SQL."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn, cast

from hookctl.core.errors import HookctlError
from hookctl.store.db.query import Query

DEFAULT_LOCK_TIMEOUT_SECONDS = 600.0

Row = tuple[Any, ...]

# Runs the first statements of a write transaction. They are deferred, and may be run twice.
type OpeningStatements = Callable[[Connection], None]


class MissingStoreError(Exception):
    """There is no store at the location, and `create` is false."""


class DeferredResultError(RuntimeError):
    """The result of a deferred statement was read although it is not available."""


def _reject_read(*_: object) -> NoReturn:
    raise DeferredResultError("a deferred statement has no row count, and has no rows until it is flushed")


class _FlushedRows(list[Row]):
    __slots__ = ()


class DeferredRows(_FlushedRows):
    """The result of a deferred statement. Reading it raises `DeferredResultError` until `set_rows` is called."""

    __slots__ = ()
    __iter__ = __reversed__ = __len__ = __getitem__ = __contains__ = _reject_read
    __eq__ = __ne__ = __add__ = __radd__ = copy = _reject_read

    def set_rows(self, rows: Sequence[Any]) -> None:
        self.extend(rows)
        self.__class__ = _FlushedRows  # type: ignore[assignment]  # Later reads then run at the speed of a list.


class _DeferredRowCount:
    __bool__ = __eq__ = __index__ = _reject_read


DEFERRED_ROW_COUNT = cast("int", _DeferredRowCount())


class _DeferralBlock:
    """Not a generator, whose finalizer could change the depth after an interrupted connection has been reused."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def __enter__(self) -> None:
        self._connection._defer_depth += 1

    def __exit__(self, *error: object) -> None:
        self._connection._defer_depth -= 1


class Connection(ABC):
    location: str  # With any password masked.
    timeline: str | None = None  # Changes with a failover or a restore, if the database exposes that.
    is_new_store = False  # Opening this connection created the store.
    is_postgres = False  # Other connections may write concurrently with this one.
    initial_meta: Mapping[str, str] = frozendict()  # The result of `fetch_meta` when this write transaction began.
    clock_skew = 0.0  # The database's time minus this host's, in seconds, as of the last transaction.
    _defer_depth = 0  # The number of open `defer_statements` blocks.

    @abstractmethod
    def fetch_all(self, query: Query) -> list[Row]: ...

    @abstractmethod
    def execute(self, query: Query) -> int:
        """Run `query`, and return the number of changed rows."""

    @abstractmethod
    def insert_rows(self, table: str, columns: str, rows: Sequence[Row]) -> None: ...

    @abstractmethod
    def fetch_batch(self, columns: Mapping[str, str], rows: Sequence[Row], query: Query) -> list[Row]:
        """Run `query` over `rows` as a table named `batch`, possibly in chunks. `columns` maps names to types."""

    @abstractmethod
    def execute_batch(self, columns: Mapping[str, str], rows: Sequence[Row], query: Query) -> int:
        """Run `query` as `fetch_batch` does, and return the number of changed rows."""

    @abstractmethod
    def flush_deferred(self) -> None:
        """Complete the deferred statements, so that their rows can be read."""

    @abstractmethod
    def discard_deferred(self) -> None:
        """Drop the deferred statements before a rollback. Their rows never become readable."""

    @abstractmethod
    def begin_transaction(self, *, write: bool) -> None: ...

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def rollback(self) -> None: ...

    @abstractmethod
    def notify_workers(self) -> None:
        """Wake the workers when this transaction commits."""

    @abstractmethod
    def poll_changes(self, timeout_seconds: float = 0) -> bool:
        """Return whether another connection may have queued work since the last call. Wait up to `timeout_seconds`."""

    @abstractmethod
    def translate_error(self, error: Exception) -> HookctlError | None:
        """Return the `HookctlError` for a driver's `error`, or None for any other exception."""

    @abstractmethod
    def is_usable(self) -> bool:
        """Return whether the connection has no open transaction and can be reused."""

    @abstractmethod
    def close(self) -> None: ...

    def set_lock_timeout(self, seconds: float) -> None:
        """Set the lock timeout of the next transaction."""
        self._lock_timeout = seconds

    def is_interrupted(self) -> bool:
        """Return whether an exception abandoned a driver operation, so that the connection can only be closed."""
        return False

    def defer_statements(self) -> AbstractContextManager[None]:
        """Pipeline the block's statements with the write transaction's next ordinary statement, or with its commit.

        Until that flush, their errors may not have been raised, and reading their rows raises `DeferredResultError`.
        Their row counts are never available.
        """
        return _DeferralBlock(self)

    def begin_with(self, opening: OpeningStatements) -> bool:
        """Begin a write to a store and run `opening` in one round trip. Return False if neither was done."""
        return False

    def fetch_meta(self) -> dict[str, str]:
        """Return a store's `meta` table and its `format`, as of the start of this write transaction."""
        raise NotImplementedError

    def get_meta(self, name: str) -> str | None:
        value: str | None = self.fetch_value(t"SELECT value FROM meta WHERE name = {name}")
        return value

    def set_meta(self, name: str, value: str | None) -> None:
        self.execute(
            t"""INSERT INTO meta (name, value) VALUES ({name}, {value})
                ON CONFLICT (name) DO UPDATE SET value = excluded.value"""
        )

    def fetch_all_packed(self, column_count: int, query: Query) -> Sequence[Sequence[Any]]:
        """Run `fetch_all` for a hot-path `query` whose `column_count` columns are text and numbers.

        Older SQLite releases round each float to 15 digits, which is too few for a timestamp.
        """
        return self.fetch_all(query)

    def fetch_blobs(self, query: Query) -> dict[str, bytes]:
        """Run a hot-path `query` whose columns are a key and UTF-8 bytes, and return the bytes by key."""
        return dict(self.fetch_all(query))

    def fetch_rows[R](self, row_type: Callable[..., R], query: Query) -> list[R]:
        """Return each row as a `row_type`, such as a named tuple, whose fields are in the order of the columns."""
        return [row_type(*row) for row in self.fetch_all(query)]

    def fetch_one(self, query: Query) -> Row | None:
        return next(iter(self.fetch_all(query)), None)

    def fetch_value(self, query: Query) -> Any:
        row = self.fetch_one(query)
        return None if row is None else row[0]

    def fetch_column(self, query: Query) -> list[Any]:
        return [row[0] for row in self.fetch_all(query)]
