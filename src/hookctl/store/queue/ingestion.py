"""Event ingestion, in order: validate, route, lock, build rows, insert, commit. `emit_events` is the whole path.

Work that needs no lock is done before it. All reads are pipelined with BEGIN and all writes with COMMIT, so an emit
takes two round trips on PostgreSQL.
"""

import marshal
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import lru_cache
from itertools import chain, zip_longest
from typing import Any

import msgspec

from hookctl.core import ids
from hookctl.core.errors import CommitInDoubt, HookctlError, KeyConflict, LockTimeoutError, StoreError, StoreUnavailable
from hookctl.core.events.event import ValidatedEvent, build_envelope
from hookctl.core.records import Emitted, Imported
from hookctl.core.times import format_rfc3339
from hookctl.store import accounts, catalogue, event_keys, history_index
from hookctl.store.db.batching import write_each
from hookctl.store.db.connection import Connection, Row
from hookctl.store.db.database import Database
from hookctl.store.event_keys import HashedKey
from hookctl.store.queue import pending, routing
from hookctl.store.queue.mismatches import MismatchCollector
lazy from hookctl.store.queue.spool import Spool

_COMMIT_LOOKUP_INTERVAL_SECONDS = 0.25
_MAX_WARNING_COUNT = 10
_MAX_ATTEMPT_COUNT = 3
_MAX_BUFFERED_DELIVERIES = 10_000  # bounds memory use during fan-out
_EVENT_COLUMNS = "id, account, sequence, type, resource, key, created_at, body, traceparent"

_format_timestamp = lru_cache(maxsize=64)(format_rfc3339)  # events of one batch often share a timestamp


type _InsertedEvent = tuple[Emitted, list[str]]  # an event that is not a duplicate, and the ids of its endpoints


class _Transaction(msgspec.Struct, gc=False):
    """What an emit read when it took its locks, and what it has inserted since."""

    connection: Connection
    mismatches: MismatchCollector
    accounts: dict[str, accounts.AccountRow]
    stored_keys: list[Row]
    deleted_endpoint_ids: frozenset[str] = frozenset()  # matched, but deleted since
    delivery_counts: dict[str, int] = {}  # by endpoint id
    min_due_at: float = math.inf
    first_sequence: int | None = None  # read on demand
    inserted_event: Emitted | None = None  # any one of them: if it is stored, all are


class _StaleCacheError(Exception):
    """The cached catalogue or routing table is outdated, so the transaction must restart."""


def emit_events(
    db: Database,
    events: Sequence[ValidatedEvent],
    *,
    due_at: float | None = None,
    matcher: routing.Matcher = routing.match_events,
    before_commit: Callable[[Connection, list[Emitted]], None] | None = None,
) -> list[Emitted]:
    """Insert `events` atomically. Inside another transaction, the insert is part of that transaction.

    `before_commit` adds writes to the transaction. The results that it gets have no `held` count, and its duplicates
    no `deliveries`. Its caller must handle `CommitInDoubt`.
    """
    keys = event_keys.hash_keys(events)
    account_names = {event.account for event in events}
    try:
        with _validate_route_and_lock(db, account_names, [events], lambda tables: matcher(tables, events), keys) as (
            transaction,
            matches,
        ):
            results, inserted_events = _insert_events(db, transaction, events, keys, matches, due_at)
            duplicates = [result for result in results if result.duplicate]
            original_deliveries = _fetch_original_deliveries(transaction.connection, duplicates)
            endpoint_statuses = _update_accounts_and_endpoints(db, transaction)
            if before_commit:
                before_commit(transaction.connection, results)
    except CommitInDoubt as error:
        if before_commit:
            raise
        endpoint_statuses, original_deliveries = _resolve_commit_in_doubt(db, transaction, duplicates, error)
    _complete_results(inserted_events, endpoint_statuses, duplicates, original_deliveries)
    return results


@contextmanager
def _validate_route_and_lock[T](
    db: Database,
    account_names: Collection[str],
    chunks: Iterable[Sequence[ValidatedEvent]],
    match_endpoints: Callable[[dict[str, routing.RoutingTable]], T],
    keys: Sequence[HashedKey | None] = (),
) -> Iterator[tuple[_Transaction, T]]:
    """Yield a transaction with the accounts locked and `keys` read, and the result of `match_endpoints`. Then commit.

    The catalogue and the routing tables are cached. If either is stale, the transaction is rolled back and restarted.
    Any version that was current during this call is acceptable, so continuous changes cannot starve the emit.
    """
    mismatches = MismatchCollector(catalogue.get_cached_catalogue(db), chunks)
    tables = routing.get_cached_tables(db, account_names)
    matches = match_endpoints(tables)

    sorted_names = sorted(account_names)
    account_rows: Sequence[Sequence[Any]] = ()
    stored_keys: list[Row] = []

    def lock_accounts(connection: Connection, *, create: bool = False) -> None:
        nonlocal account_rows, stored_keys
        account_rows = accounts.lock_account_rows(connection, sorted_names, create=create)
        stored_keys = event_keys.fetch_keys(connection, keys)  # after the locks, which prevent them from changing
        mismatches.read_recent_alerts(connection)

    for attempt_number in range(1, _MAX_ATTEMPT_COUNT + 1):
        try:
            with db.write(lock_accounts) as connection:
                if len(account_rows) < len(sorted_names):
                    lock_accounts(connection, create=True)
                transaction = _Transaction(connection, mismatches, accounts.index_rows(account_rows), stored_keys)
                is_catalogue_stale = attempt_number == 1 and mismatches.is_outdated(connection)
                stale_names = [
                    name for name, row in transaction.accounts.items() if row.routing != tables[name].routing
                ]
                if is_catalogue_stale or (stale_names and attempt_number < _MAX_ATTEMPT_COUNT):
                    raise _StaleCacheError
                if stale_names:
                    stale_tables = [tables[name] for name in stale_names]
                    transaction.deleted_endpoint_ids = routing.get_deleted_endpoints(connection, stale_tables)
                yield transaction, matches
            return
        except _StaleCacheError:
            pass
        if is_catalogue_stale:
            mismatches = MismatchCollector(catalogue.load_catalogue(db), chunks)
        if stale_names:
            tables |= routing.load_tables(db, stale_names)
            matches = match_endpoints(tables)


def _insert_events(
    db: Database,
    transaction: _Transaction,
    events: Sequence[ValidatedEvent],
    keys: Sequence[HashedKey | None],
    matches: list[list[str]],
    due_at: float | None = None,
) -> tuple[list[Emitted], list[_InsertedEvent]]:
    """Build and insert the rows of `events`. Return each event's result, and the events that are not duplicates."""
    connection = transaction.connection
    delivery_counts = transaction.delivery_counts
    now = db.get_time()
    due_at = now if due_at is None else due_at
    timestamp = _format_timestamp(now)
    event_id_prefix = ids.make_id_prefix("evt", now)
    delivery_id_prefix = ids.make_id_prefix("msg", now)
    if deleted_ids := transaction.deleted_endpoint_ids:
        matches = [[endpoint_id for endpoint_id in match if endpoint_id not in deleted_ids] for match in matches]
    used_keys = {row[:2]: row for row in transaction.stored_keys}  # by account and digest

    results: list[Emitted] = []
    inserted_events: list[_InsertedEvent] = []
    event_rows: list[Row] = []
    key_rows: list[Row] = []
    delivery_rows: list[Row] = []
    for event, key, endpoint_ids in zip(events, keys, matches, strict=True):
        mismatch = next(transaction.mismatches.mismatch_iterator, None)
        if key and (used_key := used_keys.get(key.identity)):
            results.append(_resolve_duplicate(event, key, used_key))
            continue
        account = transaction.accounts[event.account]
        sequence = account.sequence = (account.sequence or _get_first_sequence(transaction)) + 1
        event_id = ids.generate_id_from_prefix(event_id_prefix)
        at = now if event.at is None else event.at
        body = build_envelope(event, event_id, sequence, timestamp if at == now else _format_timestamp(at))
        event_rows.append(
            (event_id, event.account, sequence, event.type, event.resource, event.key, at, body, event.traceparent)
        )
        if key:
            used_keys[key.identity] = key_row = (event.account, key.identity[1], event_id, sequence, key.fingerprint)
            key_rows.append(key_row)
        result = Emitted(id=event_id, account=event.account, sequence=sequence, duplicate=False, deliveries=[], held=0)
        if mismatch:
            transaction.mismatches.add_mismatch(mismatch, event, event_id)
            result.warnings.append(mismatch.message)
        for endpoint_id in endpoint_ids:
            result.deliveries.append(delivery_id := ids.generate_id_from_prefix(delivery_id_prefix))
            delivery_rows.append((endpoint_id, delivery_id, event_id, now, now, due_at, None))
            delivery_counts[endpoint_id] = delivery_counts.get(endpoint_id, 0) + 1
        results.append(result)
        inserted_events.append((result, endpoint_ids))
        if len(delivery_rows) >= _MAX_BUFFERED_DELIVERIES:
            pending.insert_deliveries(connection, delivery_rows)
            delivery_rows = []

    if inserted_events:
        transaction.inserted_event = inserted_events[0][0]
        transaction.min_due_at = min(transaction.min_due_at, due_at)
        with connection.defer_statements():
            connection.insert_rows("events", _EVENT_COLUMNS, event_rows)
            history_index.merge_entries(connection, history_index.EVENTS, len(event_rows))
            event_keys.insert_keys(connection, key_rows)
            pending.insert_deliveries(connection, delivery_rows)
    return results, inserted_events


def _get_first_sequence(transaction: _Transaction) -> int:
    """Return the initial sequence of a new account: 0, unless the store has been restored."""
    if transaction.first_sequence is None:
        transaction.first_sequence = int(transaction.connection.get_meta("first_sequence") or 0)
    return transaction.first_sequence


def _resolve_duplicate(event: ValidatedEvent, key: HashedKey, used_key: Row) -> Emitted:
    """Return the result of the event that first used `key`. Raise `KeyConflict` if its content was different."""
    _, _, event_id, sequence, fingerprint = used_key
    # Erasure truncates a fingerprint. Format 2 emptied it, and `duplicate` could then drop a new event silently.
    if not (fingerprint and key.fingerprint.startswith(fingerprint)):
        reason = "with other content" if fingerprint else "by an erased event whose content cannot be compared"
        error = KeyConflict(
            f"the key {event.key!r} was already used in the account {event.account!r}, {reason}",
            "give each event a key of its own",
            field="key",
        )
        raise error.with_location(event.location) if event.location else error
    return Emitted(id=event_id, account=event.account, sequence=sequence, duplicate=True, deliveries=[], held=0)


def _fetch_original_deliveries(connection: Connection, duplicates: list[Emitted]) -> list[Row]:
    """Return (event id, delivery id) rows for `duplicates`. They are readable after the commit."""
    if not duplicates:
        return []
    with connection.defer_statements():
        return connection.fetch_all(
            t"""SELECT event_id, id FROM deliveries INDEXED BY deliveries_by_event
                WHERE event_id IN ({[result.id for result in duplicates]:list}) AND replay_of IS NULL"""
        )


def _update_accounts_and_endpoints(db: Database, transaction: _Transaction) -> list[Row]:
    """Save the sequences, mark the endpoints due and emit alerts. This runs last, because it blocks workers.

    Return (endpoint id, status) rows, which are readable after the commit.
    """
    if not transaction.inserted_event:
        return []
    connection = transaction.connection
    with connection.defer_statements():
        accounts.save_sequences(connection, transaction.accounts.values())
        endpoint_statuses = pending.mark_due(connection, transaction.delivery_counts, transaction.min_due_at)
    if transaction.mismatches.count and (alerts := transaction.mismatches.claim_due_alerts(connection, db.get_time())):
        emit_events(db, alerts)
    return endpoint_statuses


def _resolve_commit_in_doubt(
    db: Database, transaction: _Transaction, duplicates: list[Emitted], error: CommitInDoubt
) -> tuple[list[Row], list[Row]]:
    """Raise unless the commit succeeded. Repeating it instead could insert an event twice.

    Return the endpoint statuses and the original deliveries of `duplicates`, which were lost with the response.
    """
    deadline = time.monotonic() + db.config.commit_lookup_timeout_seconds
    while time.monotonic() < deadline:
        try:
            with db.write() as connection:
                if event := transaction.inserted_event:
                    accounts.lock_accounts(connection, [event.account])  # waits for the transaction in doubt to end
                is_committed = not event or connection.fetch_one(t"SELECT 1 FROM events WHERE id = {event.id}")
                endpoint_statuses = connection.fetch_all(
                    t"SELECT id, {pending.STATUS:raw} FROM endpoints WHERE id IN ({transaction.delivery_counts:list})"
                )
                original_deliveries = _fetch_original_deliveries(connection, duplicates)
        except StoreError:  # a failed lookup must not be reported as the result of the commit
            time.sleep(_COMMIT_LOOKUP_INTERVAL_SECONDS)
            continue
        if is_committed:
            return endpoint_statuses, original_deliveries
        raise StoreUnavailable(f"{error.cause}, and nothing was recorded", "emit it again") from error
    raise error


def _complete_results(
    inserted_events: list[_InsertedEvent],
    endpoint_statuses: list[Row],
    duplicates: list[Emitted],
    original_deliveries: list[Row],
) -> None:
    """Set the fields of the results that depend on rows which arrived with the commit."""
    if held_ids := {endpoint_id for endpoint_id, status in endpoint_statuses if status == "held"}:
        for result, endpoint_ids in inserted_events:
            result.held = len(held_ids.intersection(endpoint_ids))
    if duplicates:
        delivery_ids: dict[str, list[str]] = {}
        for event_id, delivery_id in sorted(original_deliveries):
            delivery_ids.setdefault(event_id, []).append(delivery_id)
        for result in duplicates:
            result.deliveries += delivery_ids.get(result.id, ())


def emit_groups(
    db: Database, groups: Sequence[Sequence[ValidatedEvent]], *, is_shared: bool = False
) -> list[list[Emitted] | HookctlError]:
    """Insert `groups` in one transaction (group commit). Each group is atomic; a rejected group's result is its error.

    If `is_shared` (between accounts), raise a `LockTimeoutError` that names those that are locked or slow to match.
    """
    matcher = routing.match_or_raise_timeout if is_shared else routing.match_events

    def emit_batch(batch: Sequence[Sequence[ValidatedEvent]]) -> list[list[Emitted]]:
        events = list(chain.from_iterable(batch))
        try:
            results = emit_events(db, events, matcher=matcher)
        except LockTimeoutError as error:
            # SQLite has one lock for all accounts, so the lookup would only time out again.
            if is_shared and db.is_postgres and not error.accounts:
                with db.write() as connection:
                    account_names = {event.account for event in events}
                    error.accounts = frozenset(accounts.find_locked_accounts(connection, account_names))
            raise
        end = 0
        return [results[end : (end := end + len(group))] for group in batch]

    return write_each(groups, emit_batch)


def emit_chunks(
    db: Database,
    chunks: Iterable[Sequence[ValidatedEvent]],
    account_names: Collection[str],
    on_chunk: Callable[[int], None],
) -> Imported:
    """Run the steps of `emit_events` over `chunks`, atomically and in constant memory.

    `chunks` is iterated more than once. `account_names` lists its accounts, and `on_chunk` gets the event count so far.
    """
    matches = Spool[list[list[str]]](marshal.dumps, marshal.loads)  # marshal stores each repeated id once

    def match_endpoints(tables: dict[str, routing.RoutingTable]) -> None:
        has_endpoints = any(table.endpoints for table in tables.values())
        matches.write_chunks(routing.match_events(tables, chunk) for chunk in (chunks if has_endpoints else ()))

    counts = Counter[str]()
    try:
        with closing(matches), _validate_route_and_lock(db, account_names, chunks, match_endpoints) as (transaction, _):
            for chunk, chunk_matches in zip_longest(chunks, matches):
                keys = event_keys.hash_keys(chunk)
                transaction.stored_keys = event_keys.fetch_keys(transaction.connection, keys)
                inserted_events = _insert_events(db, transaction, chunk, keys, chunk_matches or [[]] * len(chunk))[1]
                transaction.connection.flush_deferred()  # bounds memory when chunks have a few large events
                unmatched_count = sum(not endpoint_ids for _, endpoint_ids in inserted_events)
                counts.update(read=len(chunk), emitted=len(inserted_events), unmatched=unmatched_count)
                on_chunk(counts["read"])
            endpoint_statuses = _update_accounts_and_endpoints(db, transaction)
    except CommitInDoubt as error:
        endpoint_statuses, _ = _resolve_commit_in_doubt(db, transaction, [], error)
    warnings = [mismatch.message for mismatch, _ in transaction.mismatches.first_by_type.values()]
    delivery_counts = transaction.delivery_counts
    return Imported(
        emitted=counts["emitted"],
        duplicates=counts["read"] - counts["emitted"],
        deliveries=sum(delivery_counts.values()),
        held=sum(delivery_counts[endpoint_id] for endpoint_id, status in endpoint_statuses if status == "held"),
        unmatched=counts["unmatched"],
        mismatched=transaction.mismatches.count,
        warnings=warnings[:_MAX_WARNING_COUNT],
    )
