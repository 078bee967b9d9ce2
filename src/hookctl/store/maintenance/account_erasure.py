"""Erasure of an account's rows, or of one resource's, in short transactions. Every step is idempotent."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from string.templatelib import Template
from typing import NamedTuple

import msgspec

from hookctl.core.deliveries.failure import FailureKind
from hookctl.core.events.event import ALERTS_ACCOUNT, parse_envelope
from hookctl.core.selection import Selection
from hookctl.core.status import Limit
from hookctl.store import accounts, event_keys, history_index, search
from hookctl.store.db.connection import Connection, Row
from hookctl.store.db.database import Database
from hookctl.store.maintenance import erasure_log, pruning
from hookctl.store.maintenance.erasure_log import Erasure
from hookctl.store.queue import pending
from hookctl.store.search_queries import BY_EVENT

_ERASED = "(erased)"
_NON_QUOTING_KINDS = [FailureKind.HTTP_STATUS, FailureKind.ERASED]  # their messages quote no part of a response
_TRUNCATE_FINGERPRINTS = (
    t"UPDATE event_keys SET fingerprint = substr(fingerprint, 1, {event_keys.ERASED_FINGERPRINT_BYTES:raw})"
)
_SIZE_COLUMNS = t"id, length(body), (SELECT count(*) FROM {BY_EVENT:raw} WHERE d.event_id = e.id)"


class _DeliveryToErase(NamedTuple):
    endpoint_id: str
    id: str
    event_id: str
    next_attempt_at: float | None


def count_records(db: Database, account: str, resource: str | None) -> Counter[str]:
    events = _build_event_source(account, resource)
    with db.read(transaction=True) as connection:
        counts = Counter(events=connection.fetch_value(t"SELECT count(*) FROM {events}"))
        if resource is not None:
            event_ids = t"SELECT id FROM {events}"
            [(counts["deliveries"], counts["cancelled"])] = connection.fetch_all(
                t"SELECT count(*), count(next_attempt_at) FROM {BY_EVENT:raw} WHERE event_id IN ({event_ids:subquery})"
            )
            return counts
        counts["endpoints"] = connection.fetch_value(
            t"SELECT count(*) FROM endpoints WHERE account = {account} AND state != 'deleted'"
        )
        counts["tokens"] = connection.fetch_value(
            t"SELECT count(*) FROM tokens WHERE account = {account} AND portal = 0"
        )
        counts["deliveries"] = search.count_matches(connection, Selection(account=account))
        counts["cancelled"] = search.count_matches(connection, Selection(account=account, waiting=True))
    return counts


def erase_records(db: Database, account: str, resource: str | None) -> Iterator[Counter[str]]:
    """Erase `account`, or only its `resource`, and yield each batch's counts. Events emitted after the start remain."""
    with db.write() as connection:
        last_sequence = accounts.lock_accounts(connection, [account])[account].sequence
        erasure = Erasure(account, erasure_log.hash_resource(account, resource), last_sequence, db.get_time())
        erasure_log.record_erasures(connection, [erasure])
        counts = revoke_access(connection, account) if resource is None else Counter()
    yield counts
    yield from erase_history(db, erasure, resource)
    erase_errors(db, [erasure])
    with db.write() as connection:
        erasure_log.mark_finished(connection, [erasure])


def erase_history(db: Database, erasure: Erasure, resource: str | None) -> Iterator[Counter[str]]:
    """Delete the events that `erasure` covers. `resource` is the name behind its `resource_digest`."""
    events = _build_event_source(erasure.account, resource)
    query = t"SELECT {_SIZE_COLUMNS} FROM {events} AND sequence <= {erasure.last_sequence}"
    for rows in _paginate_rows(db, query, t"id"):
        yield from _delete_events(db, rows)
    if resource is None:
        _erase_account_state(db, erasure.account, erasure.last_sequence)


def erase_errors(db: Database, erasures: Collection[Erasure]) -> None:
    """Redact the errors and alerts that could quote an event of one of `erasures`."""
    affected_accounts = {erasure.account for erasure in erasures}
    for account in affected_accounts:
        _redact_errors(db, account)
    _erase_alerts(db, affected_accounts, {erasure.account for erasure in erasures if not erasure.resource_digest})


def revoke_access(connection: Connection, account: str, cutoff_time: float = float("inf")) -> Counter[str]:
    """Delete the endpoints and tokens created up to `cutoff_time`, so that nothing more is sent or read."""
    is_covered = t"account = {account} AND created_at <= {cutoff_time}"
    endpoint_ids = connection.fetch_column(t"SELECT id FROM endpoints WHERE {is_covered} AND state != 'deleted'")
    pending.lock_endpoints(connection, endpoint_ids)
    connection.execute(
        t"""UPDATE endpoints SET state = 'deleted', credentials = {b""}, unreported_dead = 0, revision = revision + 1
            WHERE id IN ({endpoint_ids:list})"""
    )
    accounts.invalidate_routing(connection, account)
    connection.notify_workers()
    tokens = connection.fetch_all(t"DELETE FROM tokens WHERE {is_covered} RETURNING id, portal")
    api_token_ids = [token_id for token_id, is_portal in tokens if not is_portal]
    erasure_log.add_tombstones(connection, api_token_ids)
    return Counter(endpoints=len(endpoint_ids), tokens=len(api_token_ids))


def _build_event_source(account: str, resource: str | None) -> Template:
    if resource is None:
        return t"account_events AS e WHERE account = {account}"
    return t"events AS e INDEXED BY events_by_resource WHERE account = {account} AND resource = {resource}"


def _paginate_rows(db: Database, query: Template, key: Template) -> Iterator[list[Row]]:
    """Yield the rows of `query` in pages, ordered by `key`, its first column. `query` must end in a WHERE clause."""
    cursor = ""
    while True:
        with db.read(transaction=True) as connection:
            rows = connection.fetch_all(
                t"{query} AND {key} > {cursor} ORDER BY {key} LIMIT {db.config.erasure_page_rows:raw}"
            )
        if not rows:
            return
        cursor, *_ = rows[-1]
        yield rows


def _delete_events(db: Database, rows: list[Row]) -> Iterator[Counter[str]]:
    """Delete the events in `rows`, which have `_SIZE_COLUMNS`, and yield each transaction's counts."""
    for event_ids in pruning.split_batches(rows, db.config.prune_batch_rows):
        while event_ids:
            with db.write() as connection:
                counts, event_ids = _delete_batch(connection, event_ids)
            db.yield_write_lock()
            yield counts


def _delete_batch(connection: Connection, event_ids: list[str]) -> tuple[Counter[str], list[str]]:
    """Return the deleted counts, and the events to retry: those concurrently sent to an endpoint that is not locked."""
    from_deliveries = t"FROM {BY_EVENT:raw} WHERE d.event_id IN ({event_ids:list})"
    locked_ids = set(connection.fetch_column(t"SELECT d.endpoint_id {from_deliveries}"))
    pending.lock_endpoints(connection, locked_ids)
    events = connection.fetch_all(t"SELECT id, account, key FROM events WHERE id IN ({event_ids:list}) FOR UPDATE")
    rows = connection.fetch_rows(
        _DeliveryToErase, t"SELECT d.endpoint_id, d.id, d.event_id, d.next_attempt_at {from_deliveries}"
    )
    deliveries = [row for row in rows if row.endpoint_id in locked_ids]
    remaining_ids = {row.event_id for row in rows if row.endpoint_id not in locked_ids}
    pruning.delete_deliveries(connection, [row.id for row in deliveries])
    delivery_entries = sorted((row.endpoint_id, row.id) for row in deliveries)
    history_index.delete_entries(connection, history_index.DELIVERIES, delivery_entries)
    # Include the endpoints of finished deliveries, so that a late attempt is validated against the store.
    pending.invalidate_prefetch(
        connection,
        connection.fetch_column(t"SELECT id FROM endpoints WHERE id IN ({locked_ids:list}) AND state != 'deleted'"),
    )
    connection.execute(t"UPDATE outbox_links SET erased = 1 WHERE event_id IN ({event_ids:list})")
    connection.fetch_batch(
        {"account": "TEXT", "digest": "TEXT"},
        sorted((account, event_keys.hash_key(account, key)) for _, account, key in events if key),
        t"""{_TRUNCATE_FINGERPRINTS} FROM batch
            WHERE event_keys.account = batch.account AND event_keys.digest = batch.digest""",
    )
    deletable_ids = [event_id for event_id in event_ids if event_id not in remaining_ids]
    event_count = connection.execute(t"DELETE FROM events WHERE id IN ({deletable_ids:list})")
    event_entries = [(account, event_id) for event_id, account, _ in events if event_id not in remaining_ids]
    history_index.delete_entries(connection, history_index.EVENTS, event_entries)
    cancelled_count = sum(row.next_attempt_at is not None for row in deliveries)
    return Counter(events=event_count, deliveries=len(deliveries), cancelled=cancelled_count), sorted(remaining_ids)


def _erase_account_state(db: Database, account: str, last_sequence: int) -> None:
    """Erase the endpoints, fingerprints and limits of `account`. Its row remains, so that no sequence is reused."""
    pruning.remove_endpoints(db, account)
    for _ in history_index.prune_entries(db, history_index.EVENTS, keys=[account]):  # left by an interrupted prune
        pass
    query = t"SELECT digest, sequence, length(fingerprint) FROM event_keys WHERE account = {account}"
    for rows in _paginate_rows(db, query, t"digest"):
        digests = [
            digest
            for digest, sequence, fingerprint_bytes in rows
            if fingerprint_bytes > event_keys.ERASED_FINGERPRINT_BYTES and sequence <= last_sequence
        ]
        if digests:
            with db.write() as connection:
                connection.execute(t"{_TRUNCATE_FINGERPRINTS} WHERE account = {account} AND digest IN ({digests:list})")
            db.yield_write_lock()
    with db.write() as connection:
        workers = connection.fetch_all("SELECT id, limits FROM workers WHERE limits != '[]' ORDER BY id FOR UPDATE")
        for worker_id, limits_json in workers:
            limits = [limit for limit in msgspec.json.decode(limits_json, type=list[Limit]) if limit.account != account]
            connection.execute(
                t"UPDATE workers SET limits = {msgspec.json.encode(limits).decode()} WHERE id = {worker_id}"
            )
        connection.execute(t"DELETE FROM allowances WHERE account = {account}")


def _redact_errors(db: Database, account: str) -> None:
    """Redact every error of `account` that could quote an event, since an error does not record its event."""
    with db.write() as connection:
        endpoint_ids = connection.fetch_column(
            t"""SELECT id FROM endpoints WHERE account = {account}
                AND last_error_kind NOT IN ({_NON_QUOTING_KINDS:list}) ORDER BY id FOR UPDATE"""
        )
        connection.execute(
            t"""UPDATE endpoints SET last_error = {_ERASED}, last_error_kind = {FailureKind.ERASED},
                    last_error_status = NULL
                WHERE id IN ({endpoint_ids:list})"""
        )
        connection.execute(t"UPDATE outbox_failures SET error = {_ERASED} WHERE account = {account} OR account IS NULL")


def _erase_alerts(db: Database, affected_accounts: set[str], erased_accounts: set[str]) -> None:
    """Delete the alerts about `erased_accounts`, and redact the quoted errors in those about `affected_accounts`."""
    query = t"SELECT {_SIZE_COLUMNS}, body FROM {_build_event_source(ALERTS_ACCOUNT, None)}"
    for rows in _paginate_rows(db, query, t"id"):
        deletable_rows = []
        redacted_bodies = []
        for event_id, body_bytes, delivery_count, body in rows:
            alert = parse_envelope(body)
            data = msgspec.json.decode(alert.data)
            if data.get("account") in erased_accounts:
                deletable_rows.append((event_id, body_bytes, delivery_count))
            elif field := _find_field_to_redact(db, alert.type, data, affected_accounts):
                data |= {field: _ERASED, "message": data["message"].replace(data[field], _ERASED)}
                alert.data = msgspec.Raw(msgspec.json.encode(data))
                redacted_bodies.append((alert.id, msgspec.json.encode(alert)))
        for _ in _delete_events(db, deletable_rows):
            pass
        if redacted_bodies:
            _rewrite_alerts(db, redacted_bodies)


def _find_field_to_redact(
    db: Database, alert_type: str, data: dict[str, str], affected_accounts: set[str]
) -> str | None:
    if alert_type == "outbox.row_failed":
        # The alert has no account field. Erase `data["error"]` unless it equals `outbox_failures.error` of that row.
        query = t"""SELECT 1 FROM outboxes o CROSS JOIN outbox_failures f
                    WHERE f.identity = o.identity AND f.row_id = {data["row"]} AND f.error = {data["error"]}"""
        with db.read() as connection:
            return None if data["error"] == _ERASED or connection.fetch_one(query) else "error"
    may_quote = data.get("last_error") not in (None, _ERASED) and data.get("last_error_kind") not in _NON_QUOTING_KINDS
    return "last_error" if may_quote and data.get("account") in affected_accounts else None


def _rewrite_alerts(db: Database, bodies: Sequence[Row]) -> None:
    event_ids = [event_id for event_id, _ in bodies]
    with db.write() as connection:
        query = t"SELECT d.endpoint_id, d.id FROM {BY_EVENT:raw} WHERE d.event_id IN ({event_ids:list})"
        deliveries = connection.fetch_all(query)
        endpoint_ids = {endpoint_id for endpoint_id, _ in deliveries}
        pending.lock_endpoints(connection, endpoint_ids)
        # A response may quote the alert, as those of chat services do.
        delivery_ids = [delivery_id for _, delivery_id in deliveries]
        connection.execute(t"UPDATE attempts SET response = NULL WHERE delivery_id IN ({delivery_ids:list})")
        update = "UPDATE events SET body = batch.body FROM batch WHERE events.id = batch.id"
        connection.fetch_batch({"id": "TEXT", "body": "BLOB"}, bodies, update)
        pending.invalidate_prefetch(connection, endpoint_ids)
    db.yield_write_lock()
