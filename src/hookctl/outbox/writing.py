"""Converting an event to an outbox row, for the Django and SQLAlchemy integrations."""

import time
import uuid
from collections.abc import Callable
from datetime import UTC, datetime
from typing import NotRequired, TypedDict

from hookctl.core.events.event import Label, parse_event
from hookctl.core.times import TimeInput


class NewOutboxRow(TypedDict):
    """The values to insert, by column. The database generates the id, and other columns are NULL."""

    event_type: str
    aggregate_id: str | None
    payload: str  # JSON text, stored verbatim.
    status: str
    created_at: datetime
    account: str | None  # None selects the relay's default account.
    event_key: str
    traceparent: NotRequired[str]  # Set only inside a span, since an older table lacks this column.


# Registered by the test fixture. Each is called with a row, and a function that returns False once it is rolled back.
observers: list[Callable[[NewOutboxRow, Callable[[], bool]], None]] = []


def build_row(
    type: str,
    data: object = b"{}",
    *,
    account: Label | None = None,
    resource: Label | None = None,
    key: Label | None = None,
    at: TimeInput | None = None,
) -> NewOutboxRow:
    """Validate the event as `Hookctl.emit` does, so that `InvalidInput` is raised here and not in the relay."""
    event = parse_event(time.time, None, type, data, account, resource, key, at)
    row = NewOutboxRow(
        event_type=event.type,
        aggregate_id=event.resource,
        payload=event.data.decode(),
        status="pending",
        created_at=datetime.now(UTC) if event.at is None else datetime.fromtimestamp(event.at, UTC),
        account=None if account is None else event.account,
        event_key=event.key or uuid.uuid4().hex,
    )
    if event.traceparent:
        row["traceparent"] = event.traceparent
    return row


def notify_observers(row: NewOutboxRow, row_exists: Callable[[], bool]) -> None:
    """Report `row` after its INSERT. Only the test fixture calls `row_exists`, possibly many times."""
    for observer in observers:
        observer(row, row_exists)
