"""Paginated reads of deliveries, so that no reader holds a transaction open."""

from typing import Any, NamedTuple

from hookctl.core.deliveries.failure import parse_kind
from hookctl.core.records import AttemptRecord, Delivery, DeliveryDetail
from hookctl.core.selection import Selection
from hookctl.core.times import as_datetime, as_optional_datetime
from hookctl.store import search
from hookctl.store.db.connection import Connection, Row
from hookctl.store.db.database import Database
from hookctl.store.queue import pending

# The reported status of a delivery `d` that is joined to its endpoint.
STATUS = f"CASE d.status WHEN 'pending' THEN {pending.STATUS} ELSE d.status END"


class _DeliveryRow(NamedTuple):
    id: str
    event_id: str
    type: str
    account: str
    endpoint_id: str
    endpoint_name: str | None
    status: Any
    attempt_count: int
    created_at: float
    last_attempt_at: float | None
    last_status_code: int | None
    last_error: str | None
    next_attempt_at: float  # read only if the status is "pending"
    paused_until: float
    replay_of: str | None
    last_error_kind: str | None


def fetch_page(db: Database, selection: Selection, before: str | None, limit: int) -> list[Delivery]:
    """Return up to `limit` deliveries that match `selection` and precede the id `before`, newest first."""
    with db.read(transaction=True) as connection:
        delivery_ids = search.find_delivery_ids(connection, selection, "", before or "~", "DESC", limit, db.config)
        return fetch_deliveries(connection, delivery_ids)[::-1]


def count_deliveries(db: Database, selection: Selection, max_count: int | None = None) -> int:
    # A transaction favours indexes, but an unbounded count may be faster on PostgreSQL with a sequential scan.
    with db.read(transaction=max_count is not None) as connection:
        return search.count_matches(connection, selection, max_count, db.config)


def fetch_deliveries(connection: Connection, delivery_ids: list[str]) -> list[Delivery]:
    """Return the deliveries with `delivery_ids`, oldest first."""
    rows = connection.fetch_rows(
        _DeliveryRow,
        t"""SELECT d.id, d.event_id, e.type, p.account, p.id, p.name, {STATUS:raw}, d.attempt_count, d.created_at,
                  d.last_attempt_at, d.last_status_code, d.last_error, d.next_attempt_at, p.paused_until, d.replay_of,
                  d.last_error_kind
           FROM deliveries d JOIN events e ON e.id = d.event_id JOIN endpoints p ON p.id = d.endpoint_id
           WHERE d.id IN ({delivery_ids:list})""",
    )
    return list(map(_build_delivery, sorted(rows)))


def get_delivery(db: Database, delivery_id: str) -> DeliveryDetail | None:
    with db.read(transaction=True) as connection:
        deliveries = fetch_deliveries(connection, [delivery_id])
        if not deliveries:
            return None
        [delivery] = deliveries
        attempts = connection.fetch_all(
            t"""SELECT at, status_code, error, error_kind, refused_address, duration_ms, response,
                   dns_ms, connect_ms, tls_ms, wait_ms, retry_at
               FROM attempts WHERE delivery_id = {delivery_id} ORDER BY number, at"""
        )
        lost_at = connection.fetch_value(t"SELECT worker_lost_at FROM deliveries WHERE id = {delivery_id}")
    fields = {name: getattr(delivery, name) for name in Delivery.__struct_fields__}
    fields["worker_lost_at"] = as_optional_datetime(lost_at)
    return DeliveryDetail(**fields, attempts=[AttemptRecord(**parse_attempt_row(row)) for row in attempts])


def parse_attempt_row(row: Row) -> dict[str, Any]:
    fields = dict(zip(AttemptRecord.__struct_fields__, row, strict=True))
    return fields | {
        "at": as_datetime(fields["at"]),
        "error_kind": parse_kind(fields["error_kind"]),
        "response": (fields["response"] or b"").decode(errors="replace"),
        "retry_at": as_optional_datetime(fields["retry_at"]),
        **{name: round(ms, 3) for name, ms in fields.items() if name.endswith("_ms") and ms is not None},
    }


def _build_delivery(row: _DeliveryRow) -> Delivery:
    return Delivery(
        id=row.id,
        event=row.event_id,
        type=row.type,
        account=row.account,
        endpoint=row.endpoint_id,
        endpoint_name=row.endpoint_name,
        status=row.status,
        attempt_count=row.attempt_count,
        created_at=as_datetime(row.created_at),
        last_attempt_at=as_optional_datetime(row.last_attempt_at),
        last_status_code=row.last_status_code,
        last_error=row.last_error,
        last_error_kind=parse_kind(row.last_error_kind),
        next_attempt_at=as_datetime(max(row.next_attempt_at, row.paused_until)) if row.status == "pending" else None,
        replay_of=row.replay_of,
    )
