"""Writing an event to the outbox, on the application's own connection."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from asgiref.sync import sync_to_async
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from hookctl.core.events.event import Label
from hookctl.core.times import TimeInput
from hookctl.django.databases import get_outbox_connection
from hookctl.outbox import writing
lazy from hookctl.django.models import OutboxEvent


def emit(
    type: str,
    data: object = b"{}",
    *,
    account: Label | None = None,
    resource: Label | None = None,
    key: Label | None = None,
    at: TimeInput | None = None,
    using: str | None = None,
) -> OutboxEvent:
    """Insert an event into the outbox in the current transaction, and return its row.

    `using` is a database alias; by default, the database routers choose.
    `type`, `data`, `account`, `resource`, `key` and `at` are as in `Hookctl.emit`.
    An invalid event raises `InvalidInput` before any SQL runs, so the transaction remains usable.
    """
    row = writing.build_row(type, data, account=account, resource=resource, key=key, at=at)
    connection = get_outbox_connection(using)
    queryset = OutboxEvent.objects.using(connection.alias)
    event = queryset.create(**row)
    # The id alone is ambiguous, because SQLite reuses the id of a row that was rolled back.
    row_filter = {"pk": event.pk, "event_key": row["event_key"], "created_at": row["created_at"]}
    writing.notify_observers(row, lambda: _run_on_connection(connection, queryset.filter(**row_filter).exists))
    return event


async def aemit(
    type: str,
    data: object = b"{}",
    *,
    account: Label | None = None,
    resource: Label | None = None,
    key: Label | None = None,
    at: TimeInput | None = None,
    using: str | None = None,
) -> OutboxEvent:
    """Call `emit` from async code. Like `Model.asave`, it uses the request's database thread and connection.

    `type`, `data`, `account`, `resource`, `key`, `at` and `using` are as in `emit`. Return the outbox row.
    Raise `InvalidInput` for an invalid event.
    """
    return await sync_to_async(emit)(type, data, account=account, resource=resource, key=key, at=at, using=using)


def _run_on_connection(connection: BaseDatabaseWrapper, query: Callable[[], bool]) -> bool:
    """Run the test fixture's `query` on `connection`, which alone sees uncommitted rows.

    It runs on another thread, because Django rejects synchronous queries in an async test.
    """

    def run_query() -> bool:
        was_closed = connection.connection is None
        connections[connection.alias] = connection
        connection.inc_thread_sharing()
        try:
            return query()
        finally:
            if was_closed:
                connection.close()
            connection.dec_thread_sharing()

    with ThreadPoolExecutor(1) as executor:
        return executor.submit(run_query).result()
