"""Reads deliveries with the data that is needed to send them: the newest of all endpoints, or one queue's oldest."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Literal

import msgspec

from hookctl.core import ids
from hookctl.store.db.connection import Connection
from hookctl.store.db.database import Database
from hookctl.store.queue.leases import HAS_SINGLE_PROBE, DueEndpoint
from hookctl.store.queue.pending import WAITING_SOURCE

_MAX_BATCHED_BODY_BYTES = 8192  # larger bodies are read individually, to avoid copying them
_NEWEST_PROBE_SAMPLE_SIZE = 256
_MAX_NEW_DELIVERIES = 2048  # in one read; more are a backlog, which is fetched fairly by endpoint
# Bounds the scan: on PostgreSQL, each read would otherwise visit every uncommitted row of a long import.
_MAX_NEW_DELIVERY_AGE_SECONDS = 1.0
_COLUMNS = "d.endpoint_id, d.id, d.event_id, e.type, d.attempt_count, length(e.body)"


type ProbeOrder = Literal["oldest first", "newest first"]


class PrefetchedDelivery(msgspec.Struct, gc=False):
    """A due delivery with its event's body. The store thread writes it, and the event loop then only reads it."""

    endpoint: str
    delivery: str
    event: str
    type: str
    attempt_count: int
    size: int  # bytes charged to the worker's memory budget
    body: bytes = b""
    render_size: int = 0  # the part of `size` that is reserved for the rendered body
    traceparent: str | None = None  # of the event; read only when tracing is enabled


class PrefetchRequest(msgspec.Struct, gc=False):
    """One endpoint queue's request. The event loop creates it; the store thread writes it during the fetch.

    The `DeliverySelector` sets `row_count` and `is_over_budget`.
    """

    endpoint: str
    excluded_ids: list[str]  # deliveries that the queue already has
    row_limit: int
    probe_order: ProbeOrder | None = None  # half oldest and half newest, in case only one kind fails
    row_count: int = 0
    is_over_budget: bool = False


type DeliverySelector = Callable[[PrefetchRequest, list[PrefetchedDelivery]], list[PrefetchedDelivery]]


class NewDeliveries(msgspec.Struct):
    """The deliveries that were created since a worker's previous read."""

    # For this worker's healthy endpoints. It omits large events, which are fetched after their size is known.
    by_endpoint: dict[str, tuple[DueEndpoint, list[PrefetchedDelivery]]] = {}
    count: int = 0  # of the deliveries in `by_endpoint`
    needs_snapshot: bool = False  # some are for an endpoint that is unleased or failing, or were skipped


class NewDeliveryReader:
    """Reads the tail of the `deliveries` table, at a cost that does not depend on the number of endpoints.

    Ids are ordered by time and not by commit, so it can miss a delivery. `DueEndpoint.waiting_count` reveals that.
    """

    def __init__(self, db: Database, worker_id: int, *, is_traced: bool) -> None:
        self._db = db
        self._worker_id = worker_id
        self._is_traced = is_traced
        self._cursor = "~"  # the last id read; "~" sorts after every id, so the first read returns nothing

    def read_deliveries(self) -> NewDeliveries:
        result = NewDeliveries()
        with self._db.read(transaction=True) as connection:
            now = self._db.get_time()
            end_id = ids.make_id_prefix("msg", now) + "~"
            start_id = ids.make_id_prefix("msg", now - _MAX_NEW_DELIVERY_AGE_SECONDS)
            self._cursor = min(max(self._cursor, start_id), end_id)  # it exceeds `end_id` after a clock rollback
            rows = connection.fetch_all_packed(
                9,
                t"""SELECT d.id, p.id, d.event_id, e.type, length(e.body), p.revision, p.pending_count,
                        p.state = 'enabled' AND p.paused_until <= {now} AND d.next_attempt_at IS NOT NULL
                            AND coalesce(p.owner, {self._worker_id}) = {self._worker_id},
                        p.failed_attempts = 0 AND NOT {HAS_SINGLE_PROBE:raw} AND d.attempt_count = 0
                            AND d.next_attempt_at <= {now}
                    FROM (SELECT id, endpoint_id, event_id, attempt_count, next_attempt_at FROM deliveries
                          WHERE id > {self._cursor} AND id < {end_id} ORDER BY id LIMIT {_MAX_NEW_DELIVERIES:raw}) d
                        CROSS JOIN endpoints p LEFT JOIN events e ON e.id = d.event_id AND p.owner = {self._worker_id}
                    WHERE p.id = d.endpoint_id ORDER BY d.id""",
            )
            if len(rows) == _MAX_NEW_DELIVERIES:
                self._cursor = end_id
                return NewDeliveries(needs_snapshot=True)
            deliveries = []
            for delivery_id, endpoint_id, event_id, event_type, size, revision, count, is_eligible, is_ready in rows:
                self._cursor = delivery_id
                if is_eligible and is_ready and size:
                    if not (entry := result.by_endpoint.get(endpoint_id)):
                        entry = result.by_endpoint[endpoint_id] = DueEndpoint(endpoint_id, revision, count), []
                    if size <= _MAX_BATCHED_BODY_BYTES:
                        entry[1].append(PrefetchedDelivery(endpoint_id, delivery_id, event_id, event_type, 0, size))
                        deliveries.append(entry[1][-1])
                elif is_eligible:
                    result.needs_snapshot = True
            if not _add_event_data(connection, deliveries, is_traced=self._is_traced):
                return NewDeliveries(needs_snapshot=True)
        result.count = len(deliveries)
        return result


def fetch_due_deliveries(
    db: Database,
    requests: Sequence[PrefetchRequest],
    due_cutoff: float,
    select_deliveries: DeliverySelector,
    *,
    is_traced: bool = False,
) -> dict[str, list[PrefetchedDelivery]]:
    """Fetch due deliveries by endpoint, oldest first. `select_deliveries` sees sizes before any body is read."""
    candidates: dict[str, list[PrefetchedDelivery]] = {request.endpoint: [] for request in requests}
    groups: dict[int, list[PrefetchRequest]] = {}
    with db.read(transaction=True) as connection:
        for request in requests:
            if request.probe_order:
                candidates[request.endpoint] = _fetch_probes(connection, request, due_cutoff)
            else:  # round down to a power of two, so that a few queries serve any number of queues
                request.row_limit = 1 << request.row_limit.bit_length() - 1
                groups.setdefault(request.row_limit, []).append(request)
        for row_limit, group in groups.items():
            for delivery in _fetch_due(connection, group, due_cutoff, "ORDER BY d.next_attempt_at, d.id", row_limit):
                candidates[delivery.endpoint].append(delivery)
        selected = {request.endpoint: select_deliveries(request, candidates[request.endpoint]) for request in requests}
        if _add_event_data(connection, list(chain.from_iterable(selected.values())), is_traced=is_traced):
            return selected
    return {
        endpoint: [delivery for delivery in deliveries if delivery.body] for endpoint, deliveries in selected.items()
    }


def _fetch_probes(connection: Connection, request: PrefetchRequest, due_cutoff: float) -> list[PrefetchedDelivery]:
    half = max(request.row_limit // 2, 1)
    oldest = _fetch_due(connection, [request], due_cutoff, "ORDER BY d.next_attempt_at, d.id", half)
    request.excluded_ids += [delivery.delivery for delivery in oldest]
    latest = _fetch_due(
        connection, [request], due_cutoff, "ORDER BY d.next_attempt_at DESC, d.id DESC", _NEWEST_PROBE_SAMPLE_SIZE
    )
    newest = sorted(latest, key=lambda delivery: delivery.delivery, reverse=True)[:half]
    return (oldest + newest if request.probe_order == "oldest first" else newest + oldest)[: request.row_limit]


def _fetch_due(
    connection: Connection, requests: list[PrefetchRequest], due_cutoff: float, order: str, limit: int
) -> list[PrefetchedDelivery]:
    """Fetch up to `limit` due deliveries for each of `requests`, without their bodies."""
    endpoint_ids = [request.endpoint for request in requests]
    excluded_ids = [delivery_id for request in requests for delivery_id in request.excluded_ids]
    # The lower bound lets PostgreSQL skip index entries that have not been vacuumed yet.
    due_ids = t"""SELECT d.id FROM {WAITING_SOURCE:raw}
        WHERE d.endpoint_id = p.id AND d.next_attempt_at BETWEEN p.due_at AND {due_cutoff}
            AND d.id NOT IN ({excluded_ids:list}) {order:raw} LIMIT {limit}"""
    rows = connection.fetch_all_packed(
        6,
        t"""SELECT {_COLUMNS:raw} FROM endpoints p CROSS JOIN deliveries d CROSS JOIN events e
            WHERE p.id IN ({endpoint_ids:list}) AND d.id IN ({due_ids:subquery})
                AND e.id = d.event_id
            ORDER BY d.next_attempt_at, d.id""",
    )
    return [PrefetchedDelivery(*row) for row in rows]


def _add_event_data(connection: Connection, deliveries: list[PrefetchedDelivery], *, is_traced: bool) -> bool:
    """Read the events of `deliveries`, and return whether all exist. On PostgreSQL, one may just have been erased."""
    if is_traced and deliveries:
        _add_traceparents(connection, deliveries)
    _add_bodies(connection, deliveries)
    return all(delivery.body for delivery in deliveries)


def _add_traceparents(connection: Connection, deliveries: list[PrefetchedDelivery]) -> None:
    event_ids = {delivery.event for delivery in deliveries}
    traceparents: dict[str, str | None] = dict(
        connection.fetch_all(t"SELECT id, traceparent FROM events WHERE id IN ({event_ids:list})")
    )
    for delivery in deliveries:
        delivery.traceparent = traceparents.get(delivery.event)


def _add_bodies(connection: Connection, deliveries: list[PrefetchedDelivery]) -> None:
    """Set the body of each of `deliveries`, reading each event's body only once."""
    bodies: dict[str, bytes] = {}
    if small_event_ids := {
        delivery.event for delivery in deliveries if delivery.size - delivery.render_size <= _MAX_BATCHED_BODY_BYTES
    }:
        bodies = connection.fetch_blobs(t"SELECT id, body FROM events WHERE id IN ({small_event_ids:list})")
    for delivery in deliveries:
        if delivery.event not in bodies:
            bodies[delivery.event] = (
                connection.fetch_value(t"SELECT body FROM events WHERE id = {delivery.event}") or b""
            )
        delivery.body = bodies[delivery.event]
