"""Hourly attempt counts for each endpoint, retained for a week so that charts never scan the attempts."""

from collections import Counter
from collections.abc import Iterable

from hookctl.core.deliveries.outcome import Attempt
from hookctl.core.records import Activity, Bucket
from hookctl.core.times import as_datetime
from hookctl.store.db.connection import Connection, Row
from hookctl.store.db.database import Database

_HOUR_SECONDS = 3600
_SLOT_COUNT = 7 * 24
_ANY_SLOT = f"slot IN ({', '.join(map(str, range(_SLOT_COUNT)))})"  # `slot` is the primary key's prefix
_COLUMNS = {"slot": "INTEGER", "endpoint_id": "TEXT", "hour": "INTEGER", "succeeded": "INTEGER", "failed": "INTEGER"}
_ADD_TO_COLUMN = "{0} = excluded.{0} + CASE WHEN activity.hour = excluded.hour THEN activity.{0} ELSE 0 END"
_UPSERT = f"""
    INSERT INTO activity ({", ".join(_COLUMNS)}) SELECT * FROM batch WHERE true
    ON CONFLICT (slot, endpoint_id) DO UPDATE
    SET hour = excluded.hour, {_ADD_TO_COLUMN.format("succeeded")}, {_ADD_TO_COLUMN.format("failed")}"""


def build_activity_rows(attempts: Iterable[Attempt]) -> list[Row]:
    """Count `attempts` by hour and endpoint, for `save_activity`."""
    counts = Counter(
        [
            (attempt.outcome.at // _HOUR_SECONDS, attempt.endpoint, attempt.outcome.kind == "success")
            for attempt in attempts
        ]
    )
    rows = {  # deduplicated by primary key, because one upsert may change a row only once
        (slot := int(hour) % _SLOT_COUNT, endpoint): (
            *(slot, endpoint, int(hour)),
            *(counts[hour, endpoint, True], counts[hour, endpoint, False]),
        )
        for hour, endpoint, _ in sorted(counts)
    }
    return list(rows.values())


def save_activity(connection: Connection, rows: list[Row]) -> None:
    """Add `rows` to the hourly counts. The caller must hold the row locks of their endpoints."""
    connection.fetch_batch(_COLUMNS, rows, _UPSERT)


def delete_activity(connection: Connection, endpoint_ids: list[str]) -> None:
    connection.execute(t"DELETE FROM activity WHERE {_ANY_SLOT:raw} AND endpoint_id IN ({endpoint_ids:list})")


def fetch_activity(db: Database, endpoint_id: str) -> Activity:
    with db.read() as connection:
        rows = connection.fetch_all(
            t"SELECT hour, succeeded, failed FROM activity WHERE {_ANY_SLOT:raw} AND endpoint_id = {endpoint_id}"
        )
    current_hour = int(db.get_time() // _HOUR_SECONDS)
    return Activity(
        day=_build_buckets(rows, current_hour, 24, hours=1), week=_build_buckets(rows, current_hour, 28, hours=6)
    )


def _build_buckets(rows: list[Row], current_hour: int, bucket_count: int, *, hours: int) -> list[Bucket]:
    numbers = range(current_hour // hours - bucket_count + 1, current_hour // hours + 1)
    buckets = {number: Bucket(as_datetime(number * hours * _HOUR_SECONDS), 0, 0) for number in numbers}
    for hour, succeeded, failed in rows:
        if bucket := buckets.get(hour // hours):
            bucket.succeeded += succeeded
            bucket.failed += failed
    return list(buckets.values())
