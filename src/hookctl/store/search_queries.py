"""SQL fragments for a `Selection` of deliveries: its conditions, and the index ranges that contain its matches.

A source is a FROM and a WHERE clause whose rows, aliased as `d`, are a superset of the matches.
"""

from string.templatelib import Template
from typing import NamedTuple

import msgspec

from hookctl.core.selection import Selection
from hookctl.store.db.query import join_templates
from hookctl.store.history_index import DELIVERIES
from hookctl.store.queue.counts import BY_PRIMARY_KEY
from hookctl.store.queue.pending import STATUS, WAITING_SOURCE

# These repeat the conditions of the partial indexes verbatim, or SQLite would not use those indexes.
IS_UNDELIVERED = "d.status != 'pending' AND d.status != 'delivered'"
IS_DEAD_LETTER = f"{IS_UNDELIVERED} AND d.status != 'cancelled' AND d.superseded = 0"
_UNUSUAL_CODE = "d.last_status_code != 200 AND d.last_status_code != 204"
LATE_SECONDS = 60
_LATE = f"d.last_attempt_at > d.created_at + {LATE_SECONDS}"

BY_ID = f"deliveries AS d {BY_PRIMARY_KEY}"
BY_EVENT = "deliveries AS d INDEXED BY deliveries_by_event"
ALL_DELIVERIES_BY_ID = t"{BY_ID:raw} WHERE true"
ALL_DELIVERIES_BY_ENDPOINT = t"endpoint_deliveries AS d WHERE true"  # `history_index` has the rules for this view
# SQLite only. It has `endpoint_id` and `id`, also of some deleted deliveries, and is much faster to read than the view.
ALL_INDEX_ENTRIES = t"""(SELECT * FROM {DELIVERIES.main_table:raw}
    UNION ALL SELECT * FROM {DELIVERIES.staging_table:raw}) AS d WHERE true"""

_ACTIVE_AT = t"coalesce(d.last_attempt_at, d.created_at)"
_PENDING_STATUS = f"d.next_attempt_at IS NOT NULL AND (SELECT {STATUS} FROM endpoints WHERE id = d.endpoint_id)"
_PENDING_STATUSES = ("pending", "held")
_UNDELIVERED_STATUSES = ("failed", "abandoned", "cancelled")
_CONDITION_BY_STATUS = {
    **{status: f"{_PENDING_STATUS} = '{status}'" for status in _PENDING_STATUSES},
    "delivered": "d.status = 'delivered'",
    **{status: f"{IS_UNDELIVERED} AND d.status = '{status}'" for status in _UNDELIVERED_STATUSES},
}
# The other statuses have partial indexes, which are counted without reading the table.
_COUNTERS_BY_STATUS = {
    None: "pending_count + delivered_count + failed_count + abandoned_count + cancelled_count",
    "delivered": "delivered_count",
}


class UnorderedSource(NamedTuple):
    """Describes a source that is not in id order."""

    clauses: Template
    size_probe: Template | None = None  # a source with about as many rows that is cheaper to read


def join_conditions(conditions: list[Template]) -> Template:
    return join_templates(" AND ", conditions) if conditions else t"true"


def build_id_source(delivery_ids: list[str]) -> Template:
    return t"{BY_ID:raw} WHERE d.id IN ({delivery_ids:list})"


def build_late_source(since: float) -> Template:
    """Return the source of the deliveries attempted at or after `since`, and over `LATE_SECONDS` after creation."""
    return t"deliveries AS d INDEXED BY deliveries_late WHERE {_LATE:raw} AND d.last_attempt_at >= {since}"


def build_conditions(selection: Selection) -> list[Template]:
    """Return the conditions on a delivery `d` that `selection` sets."""
    conditions = []
    if status_condition := _CONDITION_BY_STATUS.get(selection.status or ""):
        conditions.append(t"{status_condition:raw}")
    if selection.dead:
        conditions.append(t"{IS_DEAD_LETTER:raw}")
    if selection.waiting:
        conditions.append(t"d.next_attempt_at IS NOT NULL")
    comparisons = (
        (t"d.endpoint_id =", selection.endpoint),
        (t"d.event_id =", selection.event),
        (t"d.last_status_code =", selection.status_code),
        (t"{_ACTIVE_AT} >=", selection.since),
        (t"{_ACTIVE_AT} <=", selection.until),
        (t"(SELECT account FROM endpoints WHERE id = d.endpoint_id) =", selection.account),
    )
    conditions += (t"{comparison} {value}" for comparison, value in comparisons if value is not None)
    if selection.types is not None:
        conditions.append(t"(SELECT type FROM events WHERE id = d.event_id) IN ({selection.types:list})")
    if selection.resource is not None:
        conditions.append(t"(SELECT resource FROM events WHERE id = d.event_id) = {selection.resource}")
    return conditions


def is_pending_only(selection: Selection) -> bool:
    return selection.waiting or selection.status in _PENDING_STATUSES


def build_endpoint_conditions(selection: Selection) -> list[Template]:
    """Return the conditions that an endpoint `p` must meet to have a match."""
    conditions = [t"p.due_at IS NOT NULL"] if is_pending_only(selection) else []
    if selection.status in _PENDING_STATUSES:
        conditions.append(t"{STATUS:raw} = '{selection.status:raw}'")
    if selection.status == "delivered" and (selection.endpoint or selection.account):
        conditions.append(t"p.delivered_count > 0")  # avoids a full scan of an endpoint that has only failures
    if selection.endpoint is not None:
        conditions.append(t"p.id = {selection.endpoint}")
    if selection.account is not None:
        conditions.append(t"p.account = {selection.account}")
    return conditions


def build_counter_query(selection: Selection) -> Template | None:
    """Return a query that counts the matches from the endpoints' counters, or None if those cannot answer it."""
    total = _COUNTERS_BY_STATUS.get(selection.status)
    other_filters = msgspec.structs.replace(selection, account=None, endpoint=None, status=None)
    if not total or other_filters != Selection():
        return None
    where = join_conditions(build_endpoint_conditions(selection))
    return t"SELECT coalesce(sum({total:raw}), 0) FROM endpoints p WHERE {where}"


def build_failure_source(selection: Selection) -> Template | None:
    """Return a source on a partial index of failures, if one applies. It is in id order within each endpoint."""
    if selection.dead:
        return t"deliveries AS d INDEXED BY deliveries_dead WHERE {IS_DEAD_LETTER:raw}"
    if selection.status in _UNDELIVERED_STATUSES:
        return (
            t"deliveries AS d INDEXED BY deliveries_lost_by_status WHERE {_CONDITION_BY_STATUS[selection.status]:raw}"
        )
    return None


def build_endpoint_source(selection: Selection) -> Template:
    """Return the source of the selected endpoints' deliveries, narrowed to pending or failed ones if possible."""
    conditions = build_endpoint_conditions(selection)
    source = build_failure_source(selection) or (ALL_DELIVERIES_BY_ENDPOINT if conditions else ALL_DELIVERIES_BY_ID)
    if is_pending_only(selection):
        source = t"{WAITING_SOURCE:raw} WHERE d.next_attempt_at >= p.due_at"
    # The index of undelivered statuses starts with the endpoint, so it always needs the join.
    if not conditions and selection.status not in _UNDELIVERED_STATUSES:
        return source
    return t"endpoints p CROSS JOIN {source} AND d.endpoint_id = p.id AND {join_conditions(conditions)}"


def list_unordered_sources(selection: Selection) -> list[UnorderedSource]:
    """Return the indexed sources that are not in id order, with the smallest expected size first."""
    event_join = t"events e CROSS JOIN {BY_EVENT:raw} WHERE d.event_id = e.id"
    sources = []
    if selection.event is not None:
        sources.append(UnorderedSource(t"{BY_EVENT:raw} WHERE d.event_id = {selection.event}"))
    if selection.resource is not None:
        sources.append(UnorderedSource(t"{event_join} AND e.resource = {selection.resource}"))
    if is_pending_only(selection):
        sources.append(UnorderedSource(build_endpoint_source(selection)))
    if selection.status_code not in (None, 200, 204):
        sources.append(UnorderedSource(build_ordered_source(selection)))
    if selection.types is not None:
        type_filter = t"type IN ({selection.types:list})"
        sources.append(UnorderedSource(t"{event_join} AND e.{type_filter}", t"events WHERE {type_filter}"))
    return sources


def build_ordered_source(selection: Selection) -> Template:
    """Return the most selective source that covers all endpoints in id order."""
    if selection.status_code not in (None, 200, 204):
        code_filter = f"d.last_status_code = {selection.status_code:d}"
        return t"deliveries AS d INDEXED BY deliveries_by_code WHERE {_UNUSUAL_CODE:raw} AND {code_filter:raw}"
    if build_failure_source(selection):
        return t"deliveries AS d INDEXED BY deliveries_lost WHERE {IS_UNDELIVERED:raw}"
    return ALL_DELIVERIES_BY_ID


def choose_smallest_source(selection: Selection) -> Template:
    """Return the source that is expected to have the fewest rows."""
    sources = list_unordered_sources(selection)
    prefers_endpoints = selection.endpoint or selection.account or build_failure_source(selection) or not sources
    if selection.event is None and selection.resource is None and prefers_endpoints:
        return build_endpoint_source(selection)
    return sources[0].clauses
