"""Compare a store's cached counts with its rows."""

from support.faults import fetch_rows

_KINDS = {
    **{status: f"status = '{status}'" for status in ("pending", "delivered", "failed", "abandoned", "cancelled")},
    "dead": "status IN ('failed', 'abandoned') AND superseded = 0",
}
_CACHED_COUNTS = [f"SELECT id, '{kind}' AS kind, {kind}_count AS n FROM endpoints" for kind in _KINDS]
_ACTUAL_COUNTS = [
    f"SELECT endpoint_id, '{kind}', -count(*) FROM deliveries WHERE {predicate} GROUP BY 1"
    for kind, predicate in _KINDS.items()
]
_HOURS = [
    "SELECT endpoint_id, 'in all hours', letters FROM dead_hours",
    f"SELECT endpoint_id, 'in all hours', -1 FROM deliveries WHERE {_KINDS['dead']}",
    "SELECT endpoint_id, 'empty hours', 1 FROM dead_hours WHERE letters <= 0",
    f"""SELECT endpoint_id, 'hour ' || hour, letters - (
            SELECT count(*) FROM deliveries d WHERE d.endpoint_id = h.endpoint_id AND {_KINDS["dead"]}
            AND last_attempt_at >= hour * 3600 AND last_attempt_at < hour * 3600 + 3600 AND last_attempt_at <= latest_at
        ) FROM dead_hours h""",
]


def find_count_mismatches(db):
    """Return (endpoint, name, difference) for each wrong count. One statement, so concurrent writes are safe."""
    union = " UNION ALL ".join(_CACHED_COUNTS + _ACTUAL_COUNTS + _HOURS)
    return fetch_rows(db, f"SELECT id, kind, sum(n) FROM ({union}) counted GROUP BY id, kind HAVING sum(n) != 0")
