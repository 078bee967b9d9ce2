"""Matches events to subscribed endpoints before any lock is taken. A cache keeps it fast with many endpoints."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import msgspec

from hookctl.core.cache import SizeBoundedCache
from hookctl.core.errors import LockTimeoutError
from hookctl.core.events.event import ValidatedEvent
from hookctl.core.events.routing import CandidateEndpoints, Subscription
from hookctl.core.filters import values
from hookctl.store.db.connection import Connection
from hookctl.store.db.database import Database

_MAX_CACHE_BYTES = 128 * 1024 * 1024
_MAX_CANDIDATE_BYTES = _MAX_CACHE_BYTES // 8  # for one account, whose number of event types has no limit
_MAX_INLINE_STEPS = 20_000  # a few milliseconds of matching


class RoutingTable(msgspec.Struct, gc=False):
    """An account's subscriptions at one `routing` version, which is random and so also distinguishes stores.

    Any emitting thread writes `candidates` and `candidate_bytes`. The other fields are constant once it is cached.
    """

    routing: str = ""
    endpoints: dict[Subscription, list[str]] = {}
    max_type_steps: int = 0  # upper bound on the steps to match a new event type
    filter_size: int = 0  # upper bound on the total size of the filters
    candidates: dict[str, CandidateEndpoints] = {}  # by event type; released with this object when the endpoints change
    endpoint_bytes: int = 0  # estimated memory of `endpoints` and their compiled filters
    candidate_bytes: int = 0  # estimated memory of `candidates`

    def match_event(self, event: ValidatedEvent) -> list[str]:
        if not self.endpoints:
            return []
        if (candidates := self.candidates.get(event.type)) is None:
            candidates = CandidateEndpoints(
                (subscription, endpoint_ids)
                for subscription, endpoint_ids in self.endpoints.items()
                if subscription.matches_type(event)
            )
            self._cache_candidates(event.type, candidates)
        return candidates.match_event(event)

    def _cache_candidates(self, event_type: str, candidates: CandidateEndpoints) -> None:
        if self.candidate_bytes > _MAX_CANDIDATE_BYTES:
            self.candidates.clear()
            self.candidate_bytes = 0
        self.candidates[event_type] = candidates
        byte_count = 300 + len(event_type) + 64 * len(candidates)
        self.candidate_bytes += byte_count
        _table_cache.record_growth(byte_count)


type Matcher = Callable[[dict[str, RoutingTable], Sequence[ValidatedEvent]], list[list[str]]]


class _FilterSetting(msgspec.Struct):
    filter: str | None = None


_decode_filter = msgspec.json.Decoder(_FilterSetting).decode
_table_cache = SizeBoundedCache[tuple[str, str], RoutingTable](  # by store and account
    _MAX_CACHE_BYTES, lambda _, table: 600 + table.endpoint_bytes + table.candidate_bytes
)


def get_cached_tables(db: Database, account_names: Iterable[str]) -> dict[str, RoutingTable]:
    """Return the cached table of each account. It is valid while the account's row has the same `routing`."""
    return {name: _table_cache.get((db.address, name)) or RoutingTable() for name in account_names}


def match_events(tables: dict[str, RoutingTable], events: Sequence[ValidatedEvent]) -> list[list[str]]:
    return [tables[event.account].match_event(event) for event in events]


def match_or_raise_timeout(tables: dict[str, RoutingTable], events: Sequence[ValidatedEvent]) -> list[list[str]]:
    """Run `match_events`, or raise a `LockTimeoutError` that names the accounts whose events are slow to match."""
    if slow_accounts := find_slow_accounts(tables, events, _MAX_INLINE_STEPS):
        error = LockTimeoutError("these events are slow to match", "try again")
        error.accounts = slow_accounts
        raise error
    return match_events(tables, events)


def find_slow_accounts(
    tables: dict[str, RoutingTable], events: Sequence[ValidatedEvent], max_steps: int
) -> frozenset[str]:
    """Return the accounts whose `events` could take more than `max_steps` to match."""
    steps: Counter[str] = Counter()
    new_types: set[tuple[str, str]] = set()
    for event in events:
        table = tables[event.account]
        if event.type not in table.candidates and (event.account, event.type) not in new_types:
            new_types.add((event.account, event.type))
            steps[event.account] += table.max_type_steps
        if table.filter_size:
            steps[event.account] += values.estimate_max_steps(event, table.filter_size)
    return frozenset(account for account, step_count in steps.items() if step_count > max_steps)


def get_deleted_endpoints(connection: Connection, tables: list[RoutingTable]) -> frozenset[str]:
    known_ids = [
        endpoint_id for table in tables for endpoint_ids in table.endpoints.values() for endpoint_id in endpoint_ids
    ]
    live_ids = connection.fetch_column(
        t"SELECT id FROM endpoints WHERE id IN ({known_ids:list}) AND state != 'deleted'"
    )
    return frozenset(known_ids).difference(live_ids)


def load_tables(db: Database, account_names: list[str]) -> dict[str, RoutingTable]:
    with db.read() as connection:  # one statement, so that each `routing` is consistent with its endpoints
        rows = connection.fetch_all(
            t"""SELECT a.name, a.routing, p.events, p.settings, p.id FROM accounts a
                LEFT JOIN endpoints p ON p.account = a.name AND p.state != 'deleted'
                WHERE a.name IN ({account_names:list})"""
        )
    tables = {name: RoutingTable() for name in account_names}
    for name, routing, patterns, settings, endpoint_id in rows:
        tables[name].routing = routing
        if endpoint_id:
            subscription = Subscription(tuple(patterns.split("\n")), _decode_filter(settings).filter)
            tables[name].endpoints.setdefault(subscription, []).append(endpoint_id)
    for name, table in tables.items():
        table.max_type_steps = sum(subscription.estimate_steps() for subscription in table.endpoints)
        table.filter_size = sum(subscription.estimate_filter_size() for subscription in table.endpoints)
        table.endpoint_bytes = sum(_estimate_bytes(*item) for item in table.endpoints.items())
        _table_cache.put((db.address, name), table)
    return tables


def _estimate_bytes(subscription: Subscription, endpoint_ids: list[str]) -> int:
    pattern_bytes = sum(60 + len(pattern) for pattern in subscription.patterns)
    return 200 + pattern_bytes + 50 * len(subscription.filter or "") + 90 * len(endpoint_ids)
