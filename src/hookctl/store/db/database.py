"""A handle to a store. Every transaction begins and ends here."""

import copy
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Self

from hookctl.core.errors import HookctlError, InvalidInput, LockTimeoutError, StoreError
from hookctl.core.times import Clock
from hookctl.store.db import location, schema, sequences, sessions, sqlite_store
from hookctl.store.db.atomic import AtomicBlock
from hookctl.store.db.cipher import CredentialCipher
from hookctl.store.db.concurrency import get_current_owner
from hookctl.store.db.config import StoreConfig
from hookctl.store.db.connection import DEFAULT_LOCK_TIMEOUT_SECONDS, Connection, MissingStoreError, OpeningStatements
from hookctl.store.db.pool import ConnectionPool
from hookctl.store.db.sessions import Scope, Session
lazy from hookctl.store.db import postgres_store

_WRITE_CHECK_INTERVAL_SECONDS = 1.0
_YIELD_SECONDS = 0.01


@dataclass
class _SharedState:
    """The state that a `Database` shares with its views, since any of them may have opened a pooled connection."""

    clock_skew: float = 0.0


class Database:
    def __init__(
        self,
        address: str | os.PathLike[str] | None = None,
        *,
        key: str | None = None,
        clock: Clock | None = None,
        on_status_message: Callable[[str], None] = lambda message: None,
        lock_timeout: float = DEFAULT_LOCK_TIMEOUT_SECONDS,
        config: StoreConfig | None = None,
    ) -> None:
        """Open no connection yet. The callback gets a message when the store is created, upgraded or not found."""
        self.address = location.resolve_location(address)  # May contain a password: display `location` instead.
        self.location = location.mask_location(self.address)
        self.is_postgres = location.is_postgres(self.address)
        self.cipher = CredentialCipher(key)
        self.clock = clock
        self.config = config or StoreConfig()
        self.lock_timeout = lock_timeout
        self._on_status_message = on_status_message
        self._is_missing_reported = False
        self._write_checked_at = 0.0
        # A writer must not keep reading from a demoted server. The flag is per view, not in `_SharedState`, so that
        # one view's write does not stop another view's replica reads.
        self._is_writer = False
        self._state = _SharedState()
        self._pool = ConnectionPool(self.location, self.config.pool_size)

    def with_lock_timeout(self, seconds: float) -> Self:
        """Return a view whose transactions raise `LockTimeoutError` after waiting `seconds` for a lock.

        The view shares this handle's connections, and needs no `close`. It never queues for a pool slot behind another
        handle's callers, which may wait much longer, and it does not join another handle's transaction.
        """
        return self._create_view(seconds, self._pool.create_partition())

    def with_dedicated_connection(self, *, lock_timeout: float) -> Self:
        """Return a view for one thread, with a connection that no other handle uses. The caller must `close` it.

        `poll_changes` needs one, because the state that it compares belongs to the connection.
        """
        return self._create_view(lock_timeout, ConnectionPool(self.location, self.config.pool_size))

    def initialize_store(self) -> None:
        """Create the store if it is missing. Raise `StoreError` if it has moved or the key is wrong."""
        self._is_writer = True
        # With no transaction, so that it never waits for a writer.
        with self._lease_connection(write=False, transaction=False, create=True) as connection:
            self._check_not_moved(connection.get_meta("migrated_to"))
            self.cipher.check_key(connection)

    def check_writable(self) -> None:
        """Raise `StoreError` unless a write succeeds. Callers are unauthenticated, so sync at most once a second."""
        with self.write() as connection:
            if time.monotonic() <= self._write_checked_at + _WRITE_CHECK_INTERVAL_SECONDS:
                return
            connection.set_meta("checked_at", str(self.get_time()))
        self._write_checked_at = time.monotonic()

    @property
    def in_transaction(self) -> bool:
        """Whether the running thread, greenlet or task has a transaction that a call would join."""
        return sessions.find_joinable_session(self._pool, get_current_owner()) is not None

    @property
    def may_deadlock(self) -> bool:
        """Whether a write could wait for a transaction that in turn waits for the caller."""
        return sessions.get_deadlock_timeout(self.location, get_current_owner(), self.config) is not None

    def get_time(self) -> float:
        """Return the database's time, so that all hosts agree. The skew is measured when a transaction begins."""
        return self.clock() if self.clock else time.time() + self._state.clock_skew

    def write(self, opening: OpeningStatements | None = None) -> AbstractContextManager[Connection]:
        """Open a write transaction, which is durable when the block ends. A nested call joins it.

        It creates the store if it is missing. The statements of `opening` are flushed before the block begins, and
        all deferred statements when it ends. Raises `LockTimeoutError` after waiting `lock_timeout` seconds for a lock.
        """
        return self._lease_connection(write=True, transaction=True, opening=opening)

    def atomic(self) -> AtomicBlock:
        """Open a write transaction in which each nested call has a savepoint, so that the caller may catch errors."""
        return AtomicBlock(lambda scope: self._lease_connection(write=True, transaction=True, atomic_scope=scope))

    def read(self, *, transaction: bool = False) -> AbstractContextManager[Connection]:
        """Lease a connection. A missing store reads as empty. `transaction` also reads the clock and forces indexes."""
        return self._lease_connection(write=False, transaction=transaction)

    def has_store(self) -> bool:
        with self.read() as connection:
            return not isinstance(connection, sqlite_store.EmptyStoreConnection)

    def suppress_missing_message(self) -> None:
        """Do not report a missing store, because the caller is about to create it or to raise an error."""
        self._is_missing_reported = True

    def poll_changes(self, timeout_seconds: float = 0) -> bool:
        """Call `Connection.poll_changes`. Use it only on a view from `with_dedicated_connection`."""
        with self.read() as connection:
            return connection.poll_changes(timeout_seconds)

    def yield_write_lock(self) -> None:
        """Sleep between the transactions of a long job: SQLite's lock has no queue, and other writers only poll it."""
        if not self.is_postgres:
            time.sleep(_YIELD_SECONDS)

    def close(self) -> None:
        """Close the idle connections. The next call opens a new one."""
        self._pool.close()

    def _create_view(self, lock_timeout: float, pool: ConnectionPool) -> Self:
        view = copy.copy(self)
        view.lock_timeout = lock_timeout
        view._pool = pool
        view._write_checked_at = 0.0
        return view

    @contextmanager
    def _lease_connection(
        self,
        *,
        write: bool,
        transaction: bool,
        create: bool = False,
        opening: OpeningStatements | None = None,
        atomic_scope: Scope | None = None,
    ) -> Iterator[Connection]:
        """Join the caller's transaction, open a savepoint in its `atomic` block, or lease a pooled connection."""
        scope = atomic_scope or Scope()
        connection = None
        deadlock_timeout = None
        session = sessions.find_joinable_session(self._pool, scope.owner)
        if session and not (atomic_scope or session.scopes[-1].is_atomic):
            connection = session.get_connection()
            _run_opening(connection, opening)
            yield connection
            connection.flush_deferred()
            return
        try:
            if session:
                connection = session.get_connection()
                session.begin_savepoint(scope)
                _run_opening(connection, opening)
                yield connection
                session.get_connection().flush_deferred()
                session.release_savepoint(scope)
                return
            if write:
                self._is_writer = True
            deadlock_timeout = sessions.get_deadlock_timeout(self.location, scope.owner, self.config)
            lock_timeout = min(self.lock_timeout, deadlock_timeout or self.lock_timeout)
            session = Session(self._pool, scope, is_write=write)
            self._pool.acquire(session, self.lock_timeout)
            connection = session.connection or self._open_connection(create=write or create, lock_timeout=lock_timeout)
            session.connection = connection
            connection.set_lock_timeout(lock_timeout)
            if transaction:
                self._begin_transaction(connection, write=write, opening=opening)
                session.is_joinable = True
            yield connection
            if transaction:
                session.commit()
        except BaseException as error:
            translated_error = _translate_error(connection, error)
            if deadlock_timeout and isinstance(translated_error or error, LockTimeoutError):
                translated_error = sessions.create_deadlock_error(self.location)
            if translated_error:
                raise translated_error from error
            raise
        finally:
            scope.abort_transaction()

    def _begin_transaction(self, connection: Connection, *, write: bool, opening: OpeningStatements | None) -> None:
        has_run_opening = opening and connection.begin_with(opening)
        if not has_run_opening:
            connection.begin_transaction(write=write)
        self._state.clock_skew = connection.clock_skew
        if write:
            self._check_store_state(connection)
        if not has_run_opening:
            _run_opening(connection, opening)

    def _open_connection(self, *, create: bool, lock_timeout: float) -> Connection:
        connection: Connection
        try:
            if self.is_postgres:
                location.require_postgres(self.address)
                connection = postgres_store.open_store(
                    self.address,
                    self.location,
                    create=create,
                    is_writer=self._is_writer,
                    lock_timeout=lock_timeout,
                    on_status_message=self._on_status_message,
                )
            else:
                connection = sqlite_store.open_store(
                    self.address, create=create, lock_timeout=lock_timeout, on_status_message=self._on_status_message
                )
        except MissingStoreError:
            if not self._is_missing_reported:
                self._is_missing_reported = True
                self._on_status_message(f"There is no store at {self.location} yet.")
            return sqlite_store.EmptyStoreConnection()
        if connection.is_new_store:
            self._on_status_message(f"Made a new store at {self.location}")
        self._state.clock_skew = connection.clock_skew
        return connection

    def _check_store_state(self, connection: Connection) -> None:
        """Detect an upgrade, a migration to another store or a failover since `connection` was opened."""
        meta = connection.initial_meta = connection.fetch_meta()
        schema.check_format(int(meta["format"]), self.location)
        self._check_not_moved(meta.get("migrated_to"))
        if connection.timeline and connection.timeline != meta.get("timeline"):
            sequences.record_timeline(connection, connection.timeline, self.get_time())

    def _check_not_moved(self, new_location: str | None) -> None:
        if new_location:
            raise StoreError(f"the store at {self.location} has moved to {new_location}", code="store_moved")


def _run_opening(connection: Connection, opening: OpeningStatements | None) -> None:
    if opening:
        with connection.defer_statements():
            opening(connection)
        connection.flush_deferred()


def _translate_error(connection: Connection | None, error: BaseException) -> HookctlError | None:
    if isinstance(error, UnicodeEncodeError):
        return InvalidInput(f"{error.object!r} is not valid Unicode")
    return connection.translate_error(error) if connection and isinstance(error, Exception) else None
