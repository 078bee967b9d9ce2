"""A bounded, first-come first-served connection pool whose connections never cross a fork.

A child that inherits an open SQLite connection believes it holds its parent's file locks, even on connections
that it opens itself, and can lose commits. So a fork waits for leased connections, and closes them all.

There is no mutex: one created before gevent patches `threading` would block every greenlet, and a signal handler
could re-enter it or leave it locked. Each state change is one atomic list operation, and `release` is idempotent.
"""

import os
import threading
import time
import weakref
from contextlib import suppress

from hookctl.core.errors import StoreUnavailable
from hookctl.store.db.concurrency import Owner, get_current_owner, is_sleep_patched, is_threading_patched
from hookctl.store.db.connection import Connection

_POLL_INTERVAL_SECONDS = 0.005

_pools: weakref.WeakSet[ConnectionPool] = weakref.WeakSet()
_active_leases: list[Lease] = []  # Of all pools, in order of acquisition.
_forking_owners: list[Owner] = []
_inherited_connections: list[Connection] = []  # Never used or closed, which would end the parent's transaction.


class Lease:
    """One caller's slot in a pool. It exists before `acquire`, so that an interrupted `acquire` can be released."""

    connection: Connection | None = None
    wakeup: threading.Lock | None = None  # Set while the lease waits for a slot.
    is_inherited = False  # It belongs to the parent of this forked process.

    def __init__(self, pool: ConnectionPool, owner: Owner) -> None:
        self.pool = pool
        self.owner = owner


class ConnectionPool:
    def __init__(self, location: str, size: int, parent: ConnectionPool | None = None) -> None:
        self.location = location
        self._size = size
        self._parent = parent  # Keeps the parent alive, since its finalizer closes the shared connections.
        self._idle: list[Connection] = parent._idle if parent else []
        self._queue: list[Lease] = []  # The first `size` leases hold the slots, and the others wait.
        _pools.add(self)
        if not parent:
            weakref.finalize(self, _close_connections, self._idle)

    def create_partition(self) -> ConnectionPool:
        """Return a separate queue of slots for this pool's connections."""
        return ConnectionPool(self.location, self._size, self)

    def acquire(self, lease: Lease, timeout_seconds: float) -> None:
        """Wait for a slot, and set `lease.connection` if one is idle. Call `release` even if this raises."""
        self._queue.append(lease)
        if len(self._queue) > self._size and not _blocks_other_lease(lease, self._queue + _active_leases):
            self._wait_for_slot(lease, timeout_seconds)
        _activate_lease(lease)
        try:  # noqa: SIM105  # `suppress` costs three calls in each transaction.
            lease.connection = self._idle.pop()
        except IndexError:
            pass

    def release(self, lease: Lease) -> None:
        if connection := lease.connection:
            lease.connection = None
            if connection.is_usable() and len(self._idle) < self._size:
                self._idle.append(connection)
            else:
                connection.close()
        _discard_lease(_active_leases, lease)
        _discard_lease(self._queue, lease)
        for waiter in self._queue[: self._size]:
            if (wakeup := waiter.wakeup) and wakeup.locked():
                with suppress(RuntimeError):  # Another thread woke it first.
                    wakeup.release()

    def close(self) -> None:
        lease = Lease(self, get_current_owner())  # Makes a concurrent fork wait until the connections are closed.
        try:
            _activate_lease(lease)
            _close_connections(self._idle)
        finally:
            _discard_lease(_active_leases, lease)

    def _wait_for_slot(self, lease: Lease, timeout_seconds: float) -> None:
        deadline = time.monotonic() + timeout_seconds
        wakeup = threading.Lock()
        wakeup.acquire()
        lease.wakeup = wakeup
        while lease not in self._queue[: self._size]:
            if (remaining_seconds := deadline - time.monotonic()) <= 0:
                usage = f"all {self._size} were in use for {timeout_seconds:g} s"
                raise StoreUnavailable(f"no connection to {self.location} was released: {usage}", "try again")
            if is_sleep_patched() and not is_threading_patched():  # A native lock would block the slots' holders.
                time.sleep(_POLL_INTERVAL_SECONDS)
            else:
                wakeup.acquire(timeout=min(remaining_seconds, threading.TIMEOUT_MAX))
        lease.wakeup = None


def has_active_leases() -> bool:
    return bool(_active_leases)


def get_active_leases() -> list[Lease]:
    return _active_leases.copy()


def get_all_leases() -> list[Lease]:
    """Return the active leases and those that are waiting for a slot."""
    return [lease for pool in _pools for lease in pool._queue.copy()]


def has_inherited_write_lock(location: str) -> bool:
    """Return whether this process was forked inside a SQLite transaction, whose in-memory lock it can never release."""
    return bool(_inherited_connections) and any(
        connection.location == location and not connection.is_postgres and not connection.is_usable()
        for connection in _inherited_connections
    )


def _blocks_other_lease(lease: Lease, leases: list[Lease]) -> bool:
    """Return whether `lease` blocks one of `leases`. If so, waiting for a slot or for a fork could deadlock."""
    return any(other is not lease and other.owner.is_blocked_by(lease.owner) for other in leases)


def _activate_lease(lease: Lease) -> None:
    # Register before checking for a fork. `_prepare_fork` does the reverse, so one of the two sees the other.
    _active_leases.append(lease)
    while _forking_owners:
        _discard_lease(_active_leases, lease)
        blocks_fork = any(owner.is_blocked_by(lease.owner) for owner in _forking_owners)
        if blocks_fork or _blocks_other_lease(lease, get_active_leases()):
            _active_leases.append(lease)
            return
        time.sleep(_POLL_INTERVAL_SECONDS)
        _active_leases.append(lease)


def _discard_lease(leases: list[Lease], lease: Lease) -> None:
    if lease in leases:
        leases.remove(lease)


def _close_connections(connections: list[Connection]) -> None:
    with suppress(IndexError):
        while True:
            connections.pop().close()


def _prepare_fork() -> None:
    _forking_owners.append(get_current_owner())
    try:
        while not all(any(map(lease.owner.is_blocked_by, _forking_owners)) for lease in get_active_leases()):
            time.sleep(_POLL_INTERVAL_SECONDS)
    finally:
        for pool in _pools:
            _close_connections(pool._idle)


def _resume_parent() -> None:
    with suppress(ValueError):  # `_prepare_fork` was interrupted.
        _forking_owners.remove(get_current_owner())


def _reset_child() -> None:
    for lease in _active_leases:
        lease.is_inherited = True
        if lease.connection:
            _inherited_connections.append(lease.connection)
            lease.connection = None
    _active_leases.clear()
    _forking_owners.clear()
    for pool in _pools:
        pool._queue.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_prepare_fork, after_in_parent=_resume_parent, after_in_child=_reset_child)
