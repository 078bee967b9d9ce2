"""Denormalized delivery counts on each endpoint's row. A writer of deliveries locks that row and updates them.

`pending` counts new and delivered deliveries in statements that it runs anyway. All other changes use this module.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from string.templatelib import Template

from hookctl.store.db.connection import Connection, Row

# SQLite's name for the primary key of `deliveries`. Without statistics, it may prefer another index to a list of ids.
BY_PRIMARY_KEY = "INDEXED BY sqlite_autoindex_deliveries_1"
# The delivery columns that determine which counters include it.
COUNTED_COLUMNS = "deliveries.endpoint_id, deliveries.status, deliveries.superseded, deliveries.last_attempt_at"


_KINDS = ("pending", "delivered", "failed", "abandoned", "cancelled", "dead")
_ADD_COUNTS = f"""UPDATE endpoints SET {", ".join(f"{kind}_count = {kind}_count + batch.{kind}" for kind in _KINDS)}
    FROM batch WHERE endpoints.id = batch.id"""
_HOUR_KEY = {"endpoint_id": "TEXT", "hour": "INTEGER"}
_ADD_HOURS = """INSERT INTO dead_hours (endpoint_id, hour, letters, latest_at) SELECT * FROM batch WHERE true
    ON CONFLICT (endpoint_id, hour) DO UPDATE SET letters = dead_hours.letters + excluded.letters, latest_at = CASE
        WHEN excluded.latest_at > dead_hours.latest_at THEN excluded.latest_at ELSE dead_hours.latest_at END"""
_DELETE_EMPTY_HOURS = "DELETE FROM dead_hours WHERE (endpoint_id, hour) IN (SELECT * FROM batch) AND letters = 0"


def to_hour(timestamp: float) -> int:
    return int(timestamp / 3600)


def build_recent_dead_query(since: float) -> Template:
    """Build a subquery that counts the dead letters of endpoint `p` after `since`, and earlier ones of that hour."""
    return t"""(SELECT sum(h.letters) FROM dead_hours h
        WHERE h.endpoint_id = p.id AND h.hour >= {to_hour(since)} AND h.latest_at > {since})"""


@contextmanager
def track_changes(connection: Connection, delivery_ids: list[str]) -> Iterator[None]:
    """Update the counts for any change that the block makes to `delivery_ids`."""
    query = t"SELECT {COUNTED_COLUMNS:raw} FROM deliveries {BY_PRIMARY_KEY:raw} WHERE id IN ({delivery_ids:list})"
    before = connection.fetch_all(query)
    yield
    apply_changes(connection, before, connection.fetch_all(query))


def apply_changes(connection: Connection, before: Iterable[Row], after: Iterable[Row]) -> None:
    """Update the counts by the difference between `before` and `after`, which are rows of `COUNTED_COLUMNS`."""
    changes: defaultdict[str, dict[str, int]] = defaultdict(dict.fromkeys(_KINDS, 0).copy)  # faster than `Counter`
    dead_letter_changes: Counter[tuple[str, int]] = Counter()
    latest_times: defaultdict[tuple[str, int], float] = defaultdict(float)
    for delta, rows in ((-1, before), (1, after)):
        for endpoint_id, status, superseded, timestamp in rows:
            changes[endpoint_id][status] += delta
            if status in ("failed", "abandoned") and not superseded:
                changes[endpoint_id]["dead"] += delta
                dead_letter_changes[key := (endpoint_id, to_hour(timestamp))] += delta
                latest_times[key] = max(latest_times[key], timestamp)
    add_counts(connection, changes)
    hours = [(*key, change, latest_times[key]) for key, change in dead_letter_changes.items() if change]
    connection.fetch_batch(_HOUR_KEY | {"letters": "INTEGER", "latest_at": "REAL"}, hours, _ADD_HOURS)
    connection.fetch_batch(
        _HOUR_KEY, [key for key, change in dead_letter_changes.items() if change < 0], _DELETE_EMPTY_HOURS
    )


def add_counts(connection: Connection, changes: Mapping[str, Mapping[str, int]]) -> None:
    rows = [
        (endpoint_id, *[change[kind] for kind in _KINDS])
        for endpoint_id, change in changes.items()
        if any(change.values())
    ]
    connection.fetch_batch({"id": "TEXT"} | dict.fromkeys(_KINDS, "INTEGER"), rows, _ADD_COUNTS)
