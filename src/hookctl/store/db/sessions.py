"""Transaction ownership, savepoints, and cleanup after an asynchronous exception.

A signal handler can raise between any two instructions, including those of a context manager, which then never
exits. So `abort_transaction` is idempotent, and `run_api_call` repeats it for whatever a failed call left open.
"""

import itertools
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
lazy import asyncio

from hookctl.core.errors import StoreUnavailable
from hookctl.store.db.concurrency import Owner, get_current_owner
from hookctl.store.db.config import StoreConfig
from hookctl.store.db.connection import Connection
from hookctl.store.db.pool import (
    ConnectionPool,
    Lease,
    get_active_leases,
    get_all_leases,
    has_active_leases,
    has_inherited_write_lock,
)

_POLL_INTERVAL_SECONDS = 0.005

# The latest `atomic` block of this context or of the one it was copied from. It is used only to detect deadlocks.
enclosing_scope: ContextVar[Scope | None] = ContextVar("hookctl_enclosing_scope", default=None)

_serial_numbers = itertools.count()


class Scope:
    """One `with` block on a session: the outermost one, or a savepoint."""

    session: Session | None = None  # Set while the scope is open.
    savepoint: str | None = None  # Set while a rollback to it is possible.
    is_atomic = False  # Directly inside `atomic`, whose caller may catch an error and continue.

    def __init__(self) -> None:
        self.serial_number = next(_serial_numbers)
        self.owner = get_current_owner()

    def abort_transaction(self) -> None:
        """Roll back whatever is not committed, and close the scope."""
        if session := self.session:
            if self is session.root:
                session.close()
            else:
                session.roll_back_savepoint(self)
            self.session = None


class Session(Lease):
    """A leased connection and the scopes that are open on it."""

    is_joinable = False  # Its transaction has begun, and is not yet ending.
    is_suspended = False  # Application code, such as a signal handler, is running in the middle of its call.
    is_lost = False  # A savepoint could not be rolled back, so the transaction must not commit.

    def __init__(self, pool: ConnectionPool, root: Scope, *, is_write: bool) -> None:
        super().__init__(pool, root.owner)
        self.root = root
        self.scopes = [root]
        self.is_write = is_write
        root.session = self

    def get_connection(self) -> Connection:
        if self.is_lost or self.connection is None:
            cause = "a fork" if self.is_inherited else "an earlier error"
            raise StoreUnavailable(f"{cause} ended the transaction, so nothing in it was written", "repeat it")
        return self.connection

    def begin_savepoint(self, scope: Scope) -> None:
        connection = self.get_connection()
        scope.session = self
        self.scopes.append(scope)
        name = f"call_{len(self.scopes)}"  # Unique in the stack, so that a repeated rollback cannot reach an outer one.
        connection.execute(t"SAVEPOINT {name:raw}")
        scope.savepoint = name

    def release_savepoint(self, scope: Scope) -> None:
        self._abort_inner_scopes(scope)
        name = scope.savepoint
        scope.savepoint = None
        self.get_connection().execute(t"RELEASE {name:raw}")
        self.scopes.pop()

    def roll_back_savepoint(self, scope: Scope) -> None:
        if scope not in self.scopes:
            return
        connection = self.connection
        was_lost = self.is_lost
        self.is_lost = True  # Until the rollback succeeds: a full disk or a disconnect ends the whole transaction.
        if connection and not was_lost and not connection.is_interrupted():
            with suppress(Exception):
                connection.discard_deferred()
                if name := scope.savepoint:
                    connection.execute(t"ROLLBACK TO {name:raw}")
                    scope.savepoint = None
                    connection.execute(t"RELEASE {name:raw}")
                else:
                    connection.fetch_all("SELECT 1")  # Fails if PostgreSQL has aborted the transaction.
                self.is_lost = connection.is_usable()  # A reusable connection has no transaction.
        del self.scopes[self.scopes.index(scope) :]

    def commit(self) -> None:
        self.is_joinable = False
        self._abort_inner_scopes(self.root)
        self.get_connection().commit()

    def close(self) -> None:
        self.is_joinable = False
        if (connection := self.connection) and not connection.is_usable():
            try:
                connection.rollback()
            except Exception:
                self.pool.release(self)  # Closes the connection, which also rolls back.
                raise
        self.pool.release(self)

    def _abort_inner_scopes(self, scope: Scope) -> None:
        """Abort the blocks of tasks that outlived `scope`. Raise if `scope` outlived its own enclosing block."""
        if scope not in self.scopes:
            raise StoreUnavailable("the enclosing atomic block has ended, so this one was rolled back", "repeat it")
        if self.scopes[-1] is not scope:
            self.scopes[self.scopes.index(scope) + 1].abort_transaction()


def find_joinable_session(pool: ConnectionPool, caller: Owner) -> Session | None:
    if not has_active_leases():
        return None
    for session in reversed(_get_joinable_sessions(caller)):
        if session.pool is pool:
            return session
    return None


def run_api_call[**P, R](function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Call `function` for application code. It joins only `atomic` blocks, and closes its scopes if it raises."""
    first_serial_number = next(_serial_numbers)
    open_sessions = _get_joinable_sessions(get_current_owner()) if has_active_leases() else ()
    interrupted_sessions = [session for session in open_sessions if not session.scopes[-1].is_atomic]
    try:
        for session in interrupted_sessions:
            session.is_suspended = True
        return function(*args, **kwargs)
    except BaseException:
        caller = get_current_owner()
        for lease in get_all_leases():
            for scope in lease.scopes.copy() if isinstance(lease, Session) else ():
                if scope.serial_number > first_serial_number and scope.owner == caller:
                    scope.abort_transaction()
        raise
    finally:
        for session in interrupted_sessions:
            session.is_suspended = False


def get_deadlock_timeout(location: str, caller: Owner, config: StoreConfig) -> float | None:
    """Return a lock timeout for `caller` if it could deadlock with a transaction of this process, or else None."""
    for lease in get_active_leases():
        if isinstance(lease, Session) and lease.owner.is_blocked_by(caller) and lease.pool.location == location:
            connection = lease.connection
            # Without a connection it is still connecting, and may hold the lock for a migration.
            if connection is None or (lease.is_write and not connection.is_usable()):
                return config.self_deadlock_timeout_seconds
    if has_inherited_write_lock(location):
        return config.self_deadlock_timeout_seconds
    return config.parent_block_timeout_seconds if has_open_parent_block(location) else None


def has_open_parent_block(location: str) -> bool:
    """Return whether the running task or thread copied its context from an `atomic` block that is still open."""
    scope = enclosing_scope.get()
    session = scope.session if scope else None
    return session is not None and not session.is_inherited and session.pool.location == location


async def wait_for_parent_block(location: str, timeout_seconds: float) -> None:
    """Wait until `has_open_parent_block` is false. Raise `StoreUnavailable` after `timeout_seconds`."""
    try:
        async with asyncio.timeout(timeout_seconds):
            while has_open_parent_block(location):
                await asyncio.sleep(_POLL_INTERVAL_SECONDS)
    except TimeoutError:
        raise create_deadlock_error(location) from None


def create_deadlock_error(location: str) -> StoreUnavailable:
    return StoreUnavailable(
        f"{location} is locked by a transaction of this process that cannot end while this call waits",
        "make the call after the atomic block or the signal handler, or in the task that opened the block",
        code="transaction_deadlock",
    )


def _get_joinable_sessions(caller: Owner) -> list[Session]:
    return [
        lease
        for lease in get_active_leases()
        if lease.owner.thread_id == caller.thread_id
        and isinstance(lease, Session)
        and lease.is_joinable
        and not lease.is_suspended
        and lease.scopes[-1].owner.includes_caller(caller)
    ]
