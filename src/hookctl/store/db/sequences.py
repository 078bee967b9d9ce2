"""Advancing sequence numbers after commits may have been lost, so that receivers do not discard new events as stale."""

from hookctl.store.db.connection import Connection

_MIN_INCREMENT = 1_000_000_000


def advance_sequences(connection: Connection, now: float) -> int:
    """Advance each account's sequence to at least `now` in microseconds, and return that value.

    It exceeds every number that was issued since the backup, however often one backup is restored.
    """
    min_sequence = int(now * 1e6)
    connection.fetch_all("SELECT 1 FROM accounts ORDER BY name FOR UPDATE")
    connection.execute(
        t"""UPDATE accounts SET sequence = CASE WHEN sequence + {_MIN_INCREMENT} > {min_sequence}
            THEN sequence + {_MIN_INCREMENT} ELSE {min_sequence} END"""
    )
    connection.set_meta("first_sequence", str(min_sequence))  # For accounts that were lost, and will be recreated.
    return min_sequence


def record_timeline(connection: Connection, timeline: str, now: float) -> None:
    """Store `timeline`. Advance the sequences if it changed, which follows a failover or the restore of a dump."""
    previous_timeline = connection.fetch_value("SELECT value FROM meta WHERE name = 'timeline' FOR UPDATE")
    connection.set_meta("timeline", timeline)
    if previous_timeline not in (None, timeline):
        advance_sequences(connection, now)
