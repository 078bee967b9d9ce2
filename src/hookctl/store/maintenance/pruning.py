"""Retention: deletion of old history in short transactions. Pending deliveries, keys and sequences always remain.

Candidates are selected without the write lock, because a regularly pruned store usually has few.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import batched
from string.templatelib import Template

from hookctl.core import ids
from hookctl.store import history_index, prune_watermark
from hookctl.store.db.connection import Connection, Row
from hookctl.store.db.database import Database
from hookctl.store.maintenance import erasure_log
from hookctl.store.queue import activity, counts, pending
from hookctl.store.search_queries import BY_EVENT, BY_ID, IS_DEAD_LETTER

_MAX_BATCH_BYTES = 32 * 1024 * 1024
_LINK_RETENTION_SECONDS = 7 * 86400  # after expiry, so that an open browser tab can still show the return URL

type _IdRange = tuple[str, str]  # an exclusive lower bound and an inclusive upper bound


def prune_history(db: Database, before: float, *, include_dead: bool, dry_run: bool) -> Iterator[Counter[str]]:
    """Delete the history older than the time `before`, and yield each batch's counts. `dry_run` only counts."""
    is_prunable = t"""d.status != 'pending' AND coalesce(d.last_attempt_at, d.created_at) <= {before}
                      AND {_build_unlinked_condition(t"d.event_id")}"""
    if not include_dead:
        is_prunable += t" AND NOT ({IS_DEAD_LETTER:raw})"
    is_retained = t"NOT ({is_prunable})" if dry_run else t"true"
    end_id = ids.make_id_prefix("evt", before) + "~"
    for window in _iterate_windows(db, end_id):
        yield Counter()  # lets the caller stop during a long history that has nothing to prune
        for keys in _fetch_delivery_batches(db, window, is_prunable):
            yield Counter(deliveries=len(keys) if dry_run else _prune_deliveries(db, keys, is_prunable, before))
        for batch in _iterate_id_batches(db, "events", window, _match_unreferenced_event(is_retained)):
            yield Counter(events=len(batch) if dry_run else _prune_events(db, batch, before))
    if dry_run:
        yield Counter(endpoints=len(_find_unused_endpoints(db, t"true", t"({is_retained} OR d.event_id > {end_id})")))
    else:
        for index in (history_index.DELIVERIES, history_index.EVENTS):
            yield from (Counter() for _ in history_index.prune_entries(db, index, before=before))
        yield Counter(endpoints=remove_endpoints(db))
        _remove_expired_tokens(db, before)
    # Compare an expression, or the planner would use the index on `status` and then sort the rows.
    is_finished = t"status || '' != 'pending'" if include_dead else t"status || '' IN ('processed', 'stale')"
    for batch in _iterate_id_batches(db, "inbox", ("", ids.make_id_prefix("in", before) + "~"), is_finished):
        yield Counter(inbox=len(batch) if dry_run else _delete_rows(db, "inbox", batch, is_finished))


def count_events(db: Database, before: float) -> int:
    end_id = ids.make_id_prefix("evt", before) + "~"
    with db.read() as connection:
        return int(connection.fetch_value(t"SELECT count(*) FROM events WHERE id < {end_id}"))


def split_batches(rows: list[Row], max_batch_rows: int) -> Iterator[list[str]]:
    """Yield size-limited batches of ids from `rows` of an id, a size in bytes and a count of dependent rows."""
    batch: list[str] = []
    weight = 0.0
    for row_id, size_bytes, dependent_count in rows:
        batch.append(row_id)
        weight += max(size_bytes / _MAX_BATCH_BYTES, dependent_count / max_batch_rows)
        if weight >= 1:
            yield batch
            batch = []
            weight = 0.0
    if batch:
        yield batch


def delete_deliveries(connection: Connection, delivery_ids: list[str], where: Template = t"true") -> int:
    """Delete those of `delivery_ids` that match `where`, with their attempts, and return how many."""
    # Unqualified, because the databases disagree on the table's name in RETURNING.
    counted_columns = counts.COUNTED_COLUMNS.replace("deliveries.", "")
    deleted_rows = connection.fetch_all(
        t"DELETE FROM {BY_ID:raw} WHERE id IN ({delivery_ids:list}) AND {where} RETURNING id, {counted_columns:raw}"
    )
    deleted_ids = [row[0] for row in deleted_rows]
    connection.execute(t"DELETE FROM attempts WHERE delivery_id IN ({deleted_ids:list})")
    counts.apply_changes(connection, (tuple(counted_values) for _, *counted_values in deleted_rows), ())
    return len(deleted_rows)


def remove_endpoints(db: Database, account: str | None = None) -> int:
    """Remove the rows of deleted endpoints that have no deliveries, and return how many. They cannot get new ones."""
    account_filter = t"true" if account is None else t"account = {account}"
    endpoint_ids = _find_unused_endpoints(db, account_filter, t"true")
    deleted_count = 0
    for batch in map(list, batched(endpoint_ids, db.config.prune_batch_rows // 4, strict=False)):
        for _ in history_index.prune_entries(db, history_index.DELIVERIES, keys=batch):  # left by an interrupted prune
            pass
        with db.write() as connection:
            pending.lock_endpoints(connection, batch)
            activity.delete_activity(connection, batch)
            erasure_log.add_tombstones(connection, batch)
            deleted_count += connection.execute(t"DELETE FROM endpoints WHERE id IN ({batch:list})")
        db.yield_write_lock()
    return deleted_count


def _iterate_windows(db: Database, end_id: str) -> Iterator[_IdRange]:
    """Yield ranges of event ids up to `end_id`, each with about `prune_window_rows` deliveries."""
    after_id = ""
    while after_id != end_id:
        query = t"""SELECT d.event_id FROM {BY_EVENT:raw} WHERE d.event_id > {after_id} AND d.event_id < {end_id}
                    ORDER BY d.event_id LIMIT 1 OFFSET {db.config.prune_window_rows - 1:raw}"""
        with db.read(transaction=True) as connection:
            last_id = connection.fetch_value(query) or end_id
        yield after_id, last_id
        after_id = last_id


def _fetch_delivery_batches(db: Database, window: _IdRange, where: Template) -> Iterator[Sequence[Row]]:
    """Return batches of the endpoint id and the id of each delivery in `window` that matches `where`.

    Undelivered ones come last. They have entries in indexes by endpoint, so every batch with a few of them would write
    those indexes' pages for each failing endpoint.
    """
    after_id, last_id = window
    with db.read(transaction=True) as connection:
        keys = connection.fetch_all(
            t"""SELECT d.endpoint_id, d.id FROM {BY_EVENT:raw}
                WHERE d.event_id > {after_id} AND d.event_id <= {last_id} AND {where}
                ORDER BY d.status != 'delivered', d.event_id"""
        )
    return batched(keys, db.config.prune_batch_rows, strict=False)


def _prune_deliveries(db: Database, keys: Sequence[Row], where: Template, before: float) -> int:
    with db.write() as connection:
        # The locks exclude a concurrent replay, whose delivery would lose its event.
        pending.lock_endpoints(connection, {endpoint_id for endpoint_id, _ in keys})
        deleted_count = delete_deliveries(connection, [delivery_id for _, delivery_id in keys], where)
        prune_watermark.advance_prune_watermark(connection, before)
    db.yield_write_lock()
    return deleted_count


def _build_unlinked_condition(event_id_column: Template) -> Template:
    return t"NOT EXISTS (SELECT 1 FROM outbox_links l WHERE l.event_id = {event_id_column})"


def _match_unreferenced_event(is_retained: Template) -> Template:
    """Return the condition that an event has no outbox link, and no delivery `d` that matches `is_retained`."""
    deliveries = t"SELECT 1 FROM {BY_EVENT:raw} WHERE d.event_id = events.id AND {is_retained}"
    return t"NOT EXISTS ({deliveries}) AND {_build_unlinked_condition(t'events.id')}"


def _prune_events(db: Database, event_ids: list[str], before: float) -> int:
    with db.write() as connection:
        if connection.is_postgres:  # exclude a concurrent `events send`, whose delivery would lose its event
            connection.fetch_all(t"SELECT 1 FROM events WHERE id IN ({event_ids:list}) ORDER BY id FOR UPDATE")
        is_unreferenced = _match_unreferenced_event(t"true")
        deleted_count = connection.execute(t"DELETE FROM events WHERE id IN ({event_ids:list}) AND {is_unreferenced}")
        prune_watermark.advance_prune_watermark(connection, before)
    db.yield_write_lock()
    return deleted_count


def _iterate_id_batches(db: Database, table: str, id_range: _IdRange, where: Template) -> Iterator[list[str]]:
    """Yield batches of the ids in `id_range` that match `where`. `table` must have a `body` column."""
    after_id, last_id = id_range
    max_batch_rows = db.config.prune_batch_rows
    while True:
        query = t"""SELECT id, length(body), 1 FROM {table:raw} WHERE id > {after_id} AND id <= {last_id} AND {where}
                    ORDER BY id LIMIT {max_batch_rows}"""
        with db.read(transaction=True) as connection:
            if not (rows := connection.fetch_all(query)):
                return
        yield from split_batches(rows, max_batch_rows)
        after_id, *_ = rows[-1]


def _delete_rows(db: Database, table: str, row_ids: list[str], where: Template = t"true") -> int:
    with db.write() as connection:
        deleted_count = connection.execute(t"DELETE FROM {table:raw} WHERE id IN ({row_ids:list}) AND {where}")
    db.yield_write_lock()
    return deleted_count


def _remove_expired_tokens(db: Database, before: float) -> None:
    """Delete API tokens that expired by `before`, and portal links that expired `_LINK_RETENTION_SECONDS` ago.

    A token with an unrevoked child remains, because revoking it is what revokes its children.
    """
    while True:
        with db.read() as connection:
            token_ids = connection.fetch_column(
                t"""SELECT id FROM tokens WHERE portal = 1 AND expires_at < {db.get_time() - _LINK_RETENTION_SECONDS}
                    UNION ALL SELECT id FROM tokens parent WHERE portal = 0 AND expires_at <= {before} AND NOT EXISTS (
                        SELECT 1 FROM tokens child WHERE child.created_by = parent.id AND child.revoked_at IS NULL)
                    LIMIT {db.config.prune_batch_rows // 4:raw}"""
            )
        if not token_ids:
            return
        _delete_rows(db, "tokens", token_ids)


def _find_unused_endpoints(db: Database, where: Template, is_retained: Template) -> list[str]:
    first_delivery = t"SELECT d.id FROM endpoint_deliveries d WHERE d.endpoint_id = p.id AND {is_retained} LIMIT 1"
    with db.read(transaction=True) as connection:
        return connection.fetch_column(
            t"SELECT id FROM endpoints p WHERE state = 'deleted' AND {where} AND ({first_delivery}) IS NULL"
        )
