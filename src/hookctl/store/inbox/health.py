"""Failed and due forwards, for `status`. Each query reads a bounded range of an index."""

import sys
from string.templatelib import Template

from hookctl.core.status import MAX_FORWARD_COUNT, DueForwards, FailedForwards, ForwardSample
from hookctl.store.db.connection import Connection
from hookctl.store.inbox.rows import build_due_source

_SAMPLE_COUNT = 3
_SAMPLE_COLUMNS = t"id, webhook_id, port, last_error"


def get_failed_forwards(connection: Connection, since: float) -> FailedForwards:
    source = t"FROM inbox INDEXED BY inbox_failed WHERE failed_at > {since} ORDER BY failed_at DESC"
    samples = connection.fetch_rows(_build_sample, t"SELECT {_SAMPLE_COLUMNS} {source} LIMIT {_SAMPLE_COUNT:raw}")
    row_count = _count_rows(connection, source) if len(samples) == _SAMPLE_COUNT else len(samples)
    return FailedForwards(count=row_count, newest=samples)


def list_due_forwards(connection: Connection, now: float) -> list[DueForwards]:
    """Skip-scan `inbox_waiting`, reading the earliest request of each port and scheme."""
    queues = []
    port = 0
    scheme = ""
    while row := connection.fetch_one(
        t"""SELECT scheme, next_attempt_at, {_SAMPLE_COLUMNS} FROM inbox INDEXED BY inbox_waiting
            WHERE next_attempt_at IS NOT NULL
                AND (port, scheme, next_attempt_at) > ({port}, {scheme}, {sys.float_info.max})
            ORDER BY port, scheme, next_attempt_at LIMIT 1"""
    ):
        scheme, due_at, *sample_values = row
        oldest = _build_sample(*sample_values)
        port = oldest.port
        if due_at <= now:
            row_count = _count_rows(connection, t"{build_due_source(port, scheme, now)} ORDER BY next_attempt_at")
            lag = round(now - due_at, 3)
            queues.append(DueForwards(port=port, scheme=scheme, count=row_count, oldest=oldest, oldest_due_seconds=lag))
    return queues


def _count_rows(connection: Connection, source: Template) -> int:
    return int(
        connection.fetch_value(t"SELECT count(*) FROM (SELECT 1 {source} LIMIT {MAX_FORWARD_COUNT:raw}) bounded")
    )


def _build_sample(row_id: str, webhook_id: str, port: int, last_error: str | None) -> ForwardSample:
    return ForwardSample(id=row_id, webhook_id=webhook_id, port=port, last_error=last_error)
