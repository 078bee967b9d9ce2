"""Search for the deliveries that match a filter, at a cost proportional to the result and not to the history.

No single index serves every filter, and each extra index would slow every emit. An index lookup is fastest for a rare
value, and a scan in id order for a common one. The selectivity is unknown, so the search alternates between the two
with exponentially growing row limits.
"""

import sys
from string.templatelib import Template

import msgspec

from hookctl.core import ids
from hookctl.core.selection import Selection
from hookctl.store import search_queries
from hookctl.store.db.config import StoreConfig
from hookctl.store.db.connection import Connection
from hookctl.store.queue.counts import BY_PRIMARY_KEY
from hookctl.store.search_queries import (
    ALL_DELIVERIES_BY_ENDPOINT,
    ALL_DELIVERIES_BY_ID,
    ALL_INDEX_ENTRIES,
    UnorderedSource,
    build_conditions,
    build_id_source,
    join_conditions,
)

_DEFAULT_CONFIG = StoreConfig()
_LOOKUP_COST_IN_SCANNED_ROWS = 5  # on SQLite, for reading one delivery through its endpoint's index


def find_delivery_ids(
    connection: Connection,
    selection: Selection,
    after: str,
    before: str,
    order: str,
    limit: int,
    config: StoreConfig = _DEFAULT_CONFIG,
) -> list[str]:
    """Return up to `limit` matching ids between `after` and `before`, exclusive. `order` is "ASC" or "DESC"."""
    if selection.ids is not None:
        where = join_conditions(build_conditions(selection))
        return _fetch_ids(connection, build_id_source(selection.ids), where, after, before, order, limit)
    # An id starts with its creation time, and only the few deliveries with a late attempt are active long after it.
    if selection.until is not None:
        before = min(before, ids.make_id_prefix("msg", selection.until) + "~")
    search = _DeliverySearch(connection, selection, order, limit, config)
    id_ranges = [(after, before, search.sources)]
    if selection.since is not None:
        start_id = ids.make_id_prefix("msg", selection.since - search_queries.LATE_SECONDS - 1)
        late_source = UnorderedSource(search_queries.build_late_source(selection.since))
        id_ranges = [
            (after, min(before, start_id), [late_source, *search.sources]),
            (max(after, start_id), before, search.sources),
        ]
    delivery_ids: list[str] = []
    for low, high, sources in reversed(id_ranges) if order == "DESC" else id_ranges:
        if low < high and len(delivery_ids) < limit:
            delivery_ids += search.search_range(low, high, sources)
    return delivery_ids[:limit]


def count_matches(
    connection: Connection, selection: Selection, max_count: int | None = None, config: StoreConfig = _DEFAULT_CONFIG
) -> int:
    """Return the number of deliveries that match `selection`, up to `max_count`."""
    limit = sys.maxsize if max_count is None else max_count
    # Up to `max_count` deliveries are cheaper to count than the counters of all endpoints are to sum.
    prefers_counters = max_count is None or selection.account or selection.endpoint
    if prefers_counters and (counter_query := search_queries.build_counter_query(selection)):
        return min(int(connection.fetch_value(counter_query)), limit)
    # The matches of these filters are not contiguous in any index, so only a search bounds the cost.
    noncontiguous_filters = (selection.types, selection.since, selection.until, selection.status_code)
    is_noncontiguous = any(value is not None for value in noncontiguous_filters)
    if max_count is not None and max_count <= config.search_max_scan_rows and is_noncontiguous:
        return len(find_delivery_ids(connection, selection, "", "~", "DESC", max_count, config))
    source = search_queries.choose_smallest_source(selection)
    where = join_conditions(build_conditions(selection))
    # Even an unreachable LIMIT stops SQLite from merging the subquery into the aggregate.
    query = t"SELECT count(*) FROM (SELECT 1 FROM {source} AND {where} LIMIT {limit:raw}) AS matches"
    return int(connection.fetch_value(query))


class _DeliverySearch:
    """Scans each endpoint's deliveries and merges the results if few endpoints can match, or else scans all ids."""

    def __init__(
        self, connection: Connection, selection: Selection, order: str, limit: int, config: StoreConfig
    ) -> None:
        self._connection = connection
        self._order = order
        self._limit = limit
        self._config = config
        self._scope = Selection(account=selection.account, endpoint=selection.endpoint)
        self._where = join_conditions(build_conditions(selection))
        max_endpoints = min(config.search_max_merged_endpoints, config.search_max_scan_rows // max(limit, 1)) or 1
        self._endpoint_ids = _find_endpoint_ids(connection, selection, max_endpoints)
        self.sources = search_queries.list_unordered_sources(selection)
        failure_source = search_queries.build_failure_source(selection)
        if self._endpoint_ids is None:
            self._scan_source = search_queries.build_ordered_source(selection)
            self._scan_filter = self._where
            if selection.account or failure_source:
                self.sources.append(UnorderedSource(search_queries.build_endpoint_source(selection)))
        else:
            self._scan_source = failure_source or ALL_DELIVERIES_BY_ENDPOINT
            unscoped_selection = msgspec.structs.replace(selection, endpoint=None, account=None)
            self._scan_filter = join_conditions(build_conditions(unscoped_selection))
        uses_history_index = self._scan_source is ALL_DELIVERIES_BY_ENDPOINT and not connection.is_postgres
        self._boundary_source = ALL_INDEX_ENTRIES if uses_history_index else self._scan_source
        self._may_scan_table = uses_history_index and selection != self._scope
        is_full_scan = self._scan_source is ALL_DELIVERIES_BY_ID
        # Whether an unordered source probably has fewer rows than the remainder of a long ordered scan.
        self._prefers_unordered = (
            is_full_scan or search_queries.is_pending_only(selection) or selection.resource is not None
        )
        # Scan the endpoints in lockstep, or one long backlog is read whole although the others have enough matches.
        self._is_lockstep = selection.status == "delivered" and len(self._endpoint_ids or ()) > 1

    def search_range(self, low: str, high: str, sources: list[UnorderedSource]) -> list[str]:
        """Return the first matching ids between `low` and `high`, exclusive. The result may exceed the limit."""
        if self._endpoint_ids == []:
            return []
        matches: list[str] = []
        scan_rows = 4 * self._limit
        while sources or self._is_lockstep or self._may_scan_table:
            for source in sources:
                candidates = self._read_if_small(source, min(scan_rows, self._config.search_max_lookup_rows))
                if candidates is not None:
                    return matches + (self._fetch_matches(build_id_source(candidates), low, high) if candidates else [])
            if not (boundary_id := self._find_boundary(low, high, scan_rows)):
                break
            remaining_count = self._limit - len(matches)
            after_boundary = boundary_id + "!"  # no id sorts between `boundary_id` and this value
            if self._order == "DESC":
                matches += self._scan_matches(boundary_id, high, remaining_count)
                high = after_boundary
            else:
                matches += self._scan_matches(low, after_boundary, remaining_count)
                low = boundary_id
            if len(matches) >= self._limit:
                return matches
            if self._may_scan_table and not sources:
                if self._is_table_scan_cheaper():
                    return matches + self._scan_table(low, high)
                self._may_scan_table = False
            if scan_rows >= self._config.search_max_scan_rows:
                if sources and self._prefers_unordered:
                    # Sort by an expression, or the planner would continue to scan the index on `id`.
                    return matches + self._fetch_matches(sources[0].clauses, low, high, "d.id || ''")
                break
            scan_rows = min(4 * scan_rows, self._config.search_max_scan_rows)
        return matches + self._scan_matches(low, high, self._limit)

    def _read_if_small(self, source: UnorderedSource, max_rows: int) -> list[str] | None:
        """Return all ids of `source`, or None if it has `max_rows` or more."""
        probe = source.size_probe
        if probe and self._connection.fetch_one(t"SELECT 1 FROM {probe} LIMIT 1 OFFSET {max_rows:raw}"):
            return None
        delivery_ids = self._connection.fetch_column(t"SELECT d.id FROM {source.clauses} LIMIT {max_rows:raw}")
        return delivery_ids if len(delivery_ids) < max_rows else None

    def _fetch_matches(self, source: Template, low: str, high: str, sort_key: str = "d.id") -> list[str]:
        return _fetch_ids(self._connection, source, self._where, low, high, self._order, self._limit, sort_key)

    def _is_table_scan_cheaper(self) -> bool:
        """Return whether the selected endpoints have many deliveries, which are a large share of the table."""
        row_count = count_matches(self._connection, self._scope)
        if row_count < self._config.search_max_lookup_rows:
            return False
        return row_count * _LOOKUP_COST_IN_SCANNED_ROWS >= count_matches(self._connection, Selection())

    def _scan_table(self, low: str, high: str) -> list[str]:
        where = t"{self._scan_filter} AND d.endpoint_id IN ({self._endpoint_ids:list})"
        return _fetch_ids(self._connection, ALL_DELIVERIES_BY_ID, where, low, high, self._order, self._limit)

    def _find_boundary(self, low: str, high: str, row_count: int) -> str | None:
        """Return the id that a scan reaches after about `row_count` rows, or None if the range has fewer."""
        return next(iter(self._scan_ids(self._boundary_source, low, high, 1, offset=row_count)), None)

    def _scan_matches(self, low: str, high: str, limit: int) -> list[str]:
        return self._scan_ids(t"{self._scan_source} AND {self._scan_filter}", low, high, limit)

    def _scan_ids(self, source: Template, low: str, high: str, limit: int, offset: int = 0) -> list[str]:
        """Scan in id order. If endpoints are merged, `offset` applies to each endpoint."""
        order = self._order
        scan = t"SELECT d.id FROM {source} AND d.id > {low} AND d.id < {high}"
        page = f"LIMIT {limit:d} OFFSET {offset:d}"
        if self._endpoint_ids is None:
            return self._connection.fetch_column(t"{scan} ORDER BY d.id {order:raw} {page:raw}")
        endpoint_scan = t"{scan} AND d.endpoint_id = p.id ORDER BY d.id {order:raw} {page:raw}"
        if self._connection.is_postgres:
            # With a plain `=`, PostgreSQL may scan the ids of all endpoints, expecting an early match for this one.
            endpoint_id = t"SELECT p.id"
            endpoint_scan = t"""{scan} AND d.endpoint_id IN ({endpoint_id:subquery})
                                ORDER BY d.endpoint_id {order:raw}, d.id {order:raw} {page:raw}"""
        delivery_ids = self._connection.fetch_column(
            t"""SELECT m.id FROM endpoints p CROSS JOIN deliveries AS m {BY_PRIMARY_KEY:raw}
                WHERE p.id IN ({self._endpoint_ids:list}) AND m.id IN ({endpoint_scan:subquery})"""
        )
        return sorted(delivery_ids, reverse=order == "DESC")[:limit]


def _fetch_ids(
    connection: Connection,
    source: Template,
    where: Template,
    low: str,
    high: str,
    order: str,
    limit: int,
    sort_key: str = "d.id",
) -> list[str]:
    return connection.fetch_column(
        t"""SELECT d.id FROM {source} AND {where} AND {sort_key:raw} > {low} AND {sort_key:raw} < {high}
            ORDER BY {sort_key:raw} {order:raw} LIMIT {limit}"""
    )


def _find_endpoint_ids(connection: Connection, selection: Selection, max_count: int) -> list[str] | None:
    """Return the ids of the endpoints that can have a match, or None if they are unrestricted or over `max_count`."""
    if not (conditions := search_queries.build_endpoint_conditions(selection)):
        return None
    query = t"SELECT p.id FROM endpoints p WHERE {join_conditions(conditions)} LIMIT {max_count + 1:raw}"
    endpoint_ids = connection.fetch_column(query)
    return endpoint_ids if len(endpoint_ids) <= max_count else None
