"""Tracking which inserts were executed and which were rolled back, for the test fixture.

It uses engine events instead of queries, because only the test can await an async session's connection.
"""

import functools
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, ref

from sqlalchemy import Connection, Engine, Insert, event
from sqlalchemy.engine import ExceptionContext

from hookctl.outbox import writing

_ROW_OPTION = "hookctl_row"


@dataclass
class _TrackedWrite:
    is_retained: bool = True


@dataclass
class _TrackedTransaction:
    writes: list[_TrackedWrite] = field(default_factory=list)
    savepoints: list[int] = field(default_factory=list)  # The number of writes before each savepoint.
    is_committed: bool = False

    def roll_back_writes(self, start: int = 0) -> None:
        for write in self.writes[start:]:
            write.is_retained = False


_transactions: WeakKeyDictionary[Connection, _TrackedTransaction] = WeakKeyDictionary()


def track_insert(statement: Insert, row: writing.NewOutboxRow) -> Insert:
    _register_listeners()
    return statement.execution_options(**{_ROW_OPTION: row})


def _get_transaction(connection: Connection) -> _TrackedTransaction:
    return _transactions.setdefault(connection, _TrackedTransaction())


@functools.cache
def _register_listeners() -> None:
    listens_for = functools.partial(event.listens_for, Engine, named=True)

    @listens_for("after_execute")
    def record_insert(conn: Connection, execution_options: dict[str, Any], **_: object) -> None:
        if row := execution_options.get(_ROW_OPTION):
            write = _TrackedWrite()
            connection_reference = ref(conn)
            transaction = _get_transaction(conn) if _is_in_transaction(conn) else _TrackedTransaction(is_committed=True)
            transaction.writes.append(write)
            # The pool rolls back a garbage-collected connection, and no event identifies that connection.
            writing.notify_observers(
                row, lambda: write.is_retained and (transaction.is_committed or connection_reference() is not None)
            )

    @listens_for("begin")
    @listens_for("begin_twophase")
    def record_begin(conn: Connection, **_: object) -> None:
        _transactions.pop(conn, None)

    @listens_for("commit")
    @listens_for("commit_twophase")
    def record_commit(conn: Connection, **_: object) -> None:
        _get_transaction(conn).is_committed = True

    @listens_for("rollback")
    @listens_for("rollback_twophase")
    def record_rollback(conn: Connection, **_: object) -> None:
        _get_transaction(conn).roll_back_writes()

    @listens_for("handle_error")
    def record_error(exception_context: ExceptionContext) -> None:
        conn = exception_context.connection
        if conn and exception_context.statement is None and conn.in_transaction():  # The COMMIT failed.
            _get_transaction(conn).roll_back_writes()

    @listens_for("savepoint")
    def record_savepoint(conn: Connection, **_: object) -> None:
        _get_transaction(conn).savepoints.append(len(_get_transaction(conn).writes))

    @listens_for("release_savepoint")
    def record_savepoint_release(conn: Connection, **_: object) -> None:
        del _get_transaction(conn).savepoints[-1:]

    @listens_for("rollback_savepoint")
    def record_savepoint_rollback(conn: Connection, **_: object) -> None:
        savepoints = _get_transaction(conn).savepoints
        # A savepoint that predates the listeners precedes every write.
        _get_transaction(conn).roll_back_writes(savepoints.pop() if savepoints else 0)


def _is_in_transaction(connection: Connection) -> bool:
    """Check the driver's state, because SQLAlchemy reports a transaction even under AUTOCOMMIT."""
    pooled_connection = connection.connection
    autocommit = getattr(pooled_connection.dbapi_connection, "autocommit", False)
    return bool(getattr(pooled_connection.driver_connection, "in_transaction", not autocommit))
