"""The state of each outbox as the relays last observed it, and the alerts on changes of that state."""

from string.templatelib import Template
from typing import NamedTuple

import msgspec

from hookctl.core.deliveries.health import DEAD_LETTER_ALERT_INTERVAL_SECONDS
from hookctl.core.deliveries.log_events import LogEvent
from hookctl.core.status import Outbox
from hookctl.core.times import as_datetime, as_optional_datetime
from hookctl.store import alerts
from hookctl.store.db.connection import Connection
from hookctl.store.db.database import Database

_FAILURE_RETENTION_SECONDS = 86400
_RELAY_TIMEOUT_SECONDS = 300
_GRACE_PERIOD_SECONDS = 2.5
HEALTHY, _INVALID_ROWS, _UNREACHABLE, _RELAY_TIMED_OUT = range(4)  # each state transition emits an alert


class OutboxObservation(msgspec.Struct, kw_only=True):
    """Holds the result of one relay's poll of its outbox."""

    source: str
    table: str
    identity: str
    is_watched: bool
    is_reachable: bool
    oldest_pending_at: float | None
    error: str | None

    @property
    def state(self) -> int:
        return _UNREACHABLE if not self.is_reachable else _INVALID_ROWS if self.error else HEALTHY


class RowFailure(NamedTuple):
    row_id: str
    account: str | None  # erasing this account clears `error`; if None, erasing any account does
    error: str


def is_known_outbox(db: Database, source: str, table: str) -> bool:
    """Return whether a relay has ever connected to the outbox."""
    with db.read() as connection:
        query = t"SELECT 1 FROM outboxes WHERE {_match_outbox(source, table)} AND identity != ''"
        return connection.fetch_one(query) is not None


def save_observation(db: Database, observation: OutboxObservation, *, flush: bool) -> None:
    """Store `observation` and emit its alerts. `flush` reports failed rows at once, for a relay that is exiting."""
    source = observation.source
    table = observation.table
    is_this_outbox = _match_outbox(source, table)
    with db.write() as connection:
        now = db.get_time()
        [(polled_at, alerted_state, failures_reported_at)] = connection.fetch_all(
            t"""INSERT INTO outboxes (source, table_name, identity, watched, looked_at)
                VALUES ({source}, {table}, '', {int(observation.is_watched)}, {now})
                ON CONFLICT (source, table_name) DO UPDATE SET watched = excluded.watched
                RETURNING looked_at, alerted, failures_told_at"""
        )
        if observation.is_reachable:
            connection.execute(
                t"""UPDATE outboxes SET identity = {observation.identity}, looked_at = {now},
                        oldest_pending_at = {observation.oldest_pending_at}
                    WHERE {is_this_outbox}"""
            )
            # Delete this outbox's rows under obsolete addresses, which would be reported as unwatched indefinitely.
            connection.execute(
                t"""DELETE FROM outboxes WHERE identity = {observation.identity} AND NOT ({is_this_outbox})
                    AND (watched = 0 OR looked_at < {now - _GRACE_PERIOD_SECONDS})"""
            )
        elif observation.is_watched and abs(now - polled_at) < _GRACE_PERIOD_SECONDS:
            return  # the failure may be transient, or another relay may still be connected
        connection.execute(
            t"UPDATE outboxes SET error = {observation.error}, alerted = {observation.state} WHERE {is_this_outbox}"
        )
        log_events = []
        if observation.state != alerted_state:
            log_events.append(build_availability_event(source, table, observation.error))
        if flush or abs(now - failures_reported_at) >= DEAD_LETTER_ALERT_INTERVAL_SECONDS:
            log_events += _take_unreported_failures(connection, observation, now)
        alerts.emit_alerts(db, log_events, None)


def delete_if_never_connected(db: Database, source: str, table: str) -> None:
    """Delete an outbox that no relay has connected to, since its address is probably mistyped."""
    if not is_known_outbox(db, source, table):
        with db.write() as connection:
            connection.execute(t"DELETE FROM outboxes WHERE {_match_outbox(source, table)} AND identity = ''")


def record_failures(db: Database, identity: str, failures: list[RowFailure]) -> None:
    with db.write() as connection:
        cutoff_time = db.get_time() - _FAILURE_RETENTION_SECONDS
        connection.execute(t"DELETE FROM outbox_failures WHERE identity = {identity} AND at < {cutoff_time}")
        connection.fetch_batch(
            {"identity": "TEXT", "at": "REAL", "row_id": "TEXT", "account": "TEXT", "error": "TEXT"},
            [(identity, db.get_time(), *failure) for failure in sorted(failures)],
            """INSERT INTO outbox_failures (identity, at, row_id, account, error) SELECT * FROM batch WHERE true
               ON CONFLICT (identity, row_id) DO UPDATE
               SET at = excluded.at, account = excluded.account, error = excluded.error""",
        )


def emit_relay_timeout_alerts(db: Database, due_at: float | None) -> list[LogEvent]:
    """Emit an alert for each outbox whose relay has timed out. Workers call this, since a stopped relay cannot."""
    cutoff_time = db.get_time() - _RELAY_TIMEOUT_SECONDS
    is_timed_out = t"watched = 1 AND alerted < {_UNREACHABLE:raw} AND looked_at < {cutoff_time}"
    with db.read() as connection:
        if not connection.fetch_one(t"SELECT 1 FROM outboxes WHERE {is_timed_out}"):
            return []
    with db.write() as connection:
        rows = connection.fetch_all(
            t"UPDATE outboxes SET alerted = {_RELAY_TIMED_OUT:raw} WHERE {is_timed_out} RETURNING source, table_name"
        )
        log_events = [
            build_availability_event(source, table, "no relay has polled it for five minutes") for source, table in rows
        ]
        alerts.emit_alerts(db, log_events, due_at)
        return log_events


def fetch_outboxes(connection: Connection, now: float) -> list[Outbox]:
    recent_failures = (
        t"FROM outbox_failures f WHERE f.identity = o.identity AND f.at > {now - _FAILURE_RETENTION_SECONDS}"
    )
    rows = connection.fetch_all(
        t"""SELECT source, table_name, looked_at, oldest_pending_at, error, (SELECT count(*) {recent_failures}),
                (SELECT 'row ' || f.row_id || ': ' || f.error {recent_failures} ORDER BY f.at DESC LIMIT 1)
            FROM outboxes o ORDER BY source, table_name"""
    )
    return [
        Outbox(
            source=source,
            table=table,
            looked_at=as_datetime(looked_at),
            unwatched_seconds=round(max(now - looked_at, 0), 3),
            oldest_pending_at=as_optional_datetime(oldest_at),
            oldest_pending_seconds=None if oldest_at is None else round(max(now - oldest_at, 0), 3),
            failed_rows=failed_count,
            last_failure=last_failure,
            error=error,
        )
        for source, table, looked_at, oldest_at, error, failed_count, last_failure in rows
    ]


def delete_outbox(db: Database, source: str, table: str, *, dry_run: bool) -> int:
    """Delete an outbox's state, unless `dry_run`. Return the number of its rows whose result was still pending."""
    is_this_outbox = _match_outbox(source, table)
    with db.write() as connection:
        identity = connection.fetch_value(t"SELECT identity FROM outboxes WHERE {is_this_outbox}")
        if connection.fetch_one(t"SELECT 1 FROM outboxes WHERE identity = {identity} AND NOT ({is_this_outbox})"):
            identity = None  # keep the links and failures, since the outbox is also registered under another address
        if dry_run:
            return int(connection.fetch_value(t"SELECT count(*) FROM outbox_links WHERE source = {identity}"))
        connection.execute(t"DELETE FROM outboxes WHERE {is_this_outbox}")
        connection.execute(t"DELETE FROM outbox_failures WHERE identity = {identity}")
        return connection.execute(t"DELETE FROM outbox_links WHERE source = {identity}")


def build_availability_event(source: str, table: str, error: str | None) -> LogEvent:
    details = {"source": source, "table": table}
    if error:
        return LogEvent("outbox.unavailable", f"The outbox needs attention: {error}", details | {"error": error})
    return LogEvent("outbox.available", "The outbox is back.", details)


def _match_outbox(source: str, table: str) -> Template:
    return t"source = {source} AND table_name = {table}"


def _take_unreported_failures(connection: Connection, observation: OutboxObservation, now: float) -> list[LogEvent]:
    """Mark the outbox's unreported failures as reported, and return one log event for all of them, if any."""
    source = observation.source
    table = observation.table
    is_unreported = t"identity = {observation.identity} AND told = 0"
    if not (
        first_failure := connection.fetch_one(
            t"SELECT row_id, error FROM outbox_failures WHERE {is_unreported} LIMIT 1"
        )
    ):
        return []
    row_id, error = first_failure
    row_count = connection.execute(t"UPDATE outbox_failures SET told = 1 WHERE {is_unreported}")
    connection.execute(t"UPDATE outboxes SET failures_told_at = {now} WHERE {_match_outbox(source, table)}")
    message = f"Outbox row {row_id} failed: {error}" + f" (and {row_count - 1:,} more)" * (row_count > 1)
    details = {"source": source, "table": table, "count": row_count, "row": row_id, "error": error}
    return [LogEvent("outbox.row_failed", message, details)]
