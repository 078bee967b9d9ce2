"""Every search plan returns the same deliveries, at a cost that is independent of the history's size."""

import itertools
import random

import pytest

from hookctl.core import ids
from hookctl.core.roles import CUSTOMER, Actor
from hookctl.core.selection import Selection
from hookctl.store import search
from hookctl.store.queue import counts
from support.store_config import set_store_config

STATUSES = ["delivered"] * 12 + ["failed", "failed", "pending", "pending", "abandoned", "cancelled"]


def create_endpoints(hooks):
    names = [("big", "a"), ("big", "b"), ("big", "off"), ("small", "c")]
    endpoints_by_name = {
        name: hooks.endpoints.create("https://example.com", account=account, name=name) for account, name in names
    }
    hooks.endpoints.disable("off")
    return endpoints_by_name


def add_history(hooks, rows):
    """Insert `rows` of (endpoint, created_at, type, status, attempt delay), which is much faster than delivering."""
    events = []
    deliveries = []
    for number, (endpoint, created_at, type, status, delay) in enumerate(rows):
        body = b'{"id":"","type":"a","timestamp":"","account":"","sequence":1,"data":{}}'
        events.append(
            (
                event := ids.generate_id("evt", created_at),
                endpoint.account,
                number,
                type,
                f"r{number % 7}",
                created_at,
                body,
            )
        )
        due = created_at if status == "pending" else None
        code = 200 if status == "delivered" else 500
        superseded = int(number % 5 == 0)
        deliveries.append(
            (
                endpoint.id,
                ids.generate_id("msg", created_at),
                event,
                status,
                created_at,
                created_at,
                due,
                created_at + delay,
                code,
                superseded,
            )
        )
    with hooks._db.write() as connection:
        connection.insert_rows("events", "id, account, sequence, type, resource, created_at, body", events)
        columns = "status, created_at, queued_at, next_attempt_at, last_attempt_at, last_status_code, superseded"
        connection.insert_rows("deliveries", f"endpoint_id, id, event_id, {columns}", deliveries)
        connection.execute(
            """UPDATE endpoints SET due_at = (
                SELECT min(next_attempt_at) FROM deliveries WHERE endpoint_id = endpoints.id)"""
        )
        counts.apply_changes(connection, (), [(row[0], row[3], row[9], row[7]) for row in deliveries])
    return [row[1] for row in deliveries]


@pytest.mark.parametrize(
    ("max_merged_endpoints", "max_lookup_rows", "max_scan_rows"), [(200, 5000, 20_000), (200, 0, 30), (1, 0, 30)]
)
def test_every_plan_matches_a_full_scan(hooks, monkeypatch, max_merged_endpoints, max_lookup_rows, max_scan_rows):
    config = set_store_config(
        monkeypatch,
        hooks,
        search_max_merged_endpoints=max_merged_endpoints,
        search_max_lookup_rows=max_lookup_rows,
        search_max_scan_rows=max_scan_rows,
    )
    endpoints_by_name = create_endpoints(hooks)
    choose = random.Random(1).choice
    start = 1.7e9
    endpoints = [*endpoints_by_name.values()]
    types = ["common"] * 15 + ["rare"]
    rows = [
        (choose(endpoints), start + 30 * n, choose(types), choose(STATUSES), choose([1, 1, 1, 4000]))
        for n in range(400)
    ]
    delivery_ids = add_history(hooks, rows)
    scopes = [
        {},
        {"account": "big"},
        {"endpoint": endpoints_by_name["a"].id},
        {"account": "small", "endpoint": endpoints_by_name["a"].id},
    ]
    states = [
        {},
        {"dead": True},
        {"waiting": True},
        *({"status": status} for status in ("delivered", "held", "abandoned")),
    ]
    extra_filters = [{}, {"types": ["rare"]}, {"resource": "r3"}, {"status_code": 500}]
    extra_filters.append({"since": start + 9000, "until": start + 9300})

    with hooks._db.read(transaction=True) as connection:
        for scope, state, extra_filter in itertools.product(scopes, states, extra_filters):
            selection = Selection(**scope, **state, **extra_filter)
            matches = search.find_delivery_ids(
                connection,
                Selection(**scope, **state, **extra_filter, ids=delivery_ids),
                "",
                "~",
                "ASC",
                len(delivery_ids),
            )
            assert (
                search.find_delivery_ids(connection, selection, "", delivery_ids[380], "DESC", 3, config)
                == [delivery_id for delivery_id in matches if delivery_id < delivery_ids[380]][:-4:-1]
            ), selection
            assert (
                search.find_delivery_ids(connection, selection, delivery_ids[20], "~", "ASC", 3, config)
                == [delivery_id for delivery_id in matches if delivery_id > delivery_ids[20]][:3]
            ), selection
            assert search.count_matches(connection, selection) == len(matches), selection
            assert search.count_matches(connection, selection, 7, config) == min(len(matches), 7), selection


def test_unindexed_filter_finds_matches_beyond_max_scan_rows(hooks, monkeypatch):
    set_store_config(monkeypatch, hooks, search_max_scan_rows=10)
    endpoints = [*create_endpoints(hooks).values()]
    delivery_ids = add_history(
        hooks, [(endpoints[n % 4], 1.7e9 + n, "a", "failed" if n > 5 else "delivered", 1) for n in range(60)]
    )

    assert [delivery.id for delivery in hooks.deliveries.list(status_code=200, limit=3)] == delivery_ids[5:2:-1]
    assert hooks.deliveries.list(status_code=204, limit=3) == []


@pytest.mark.sqlite_only
def test_page_cost_does_not_grow_with_the_history(hooks):
    endpoints_by_name = create_endpoints(hooks)
    choose = random.Random(1).choice
    now = hooks._db.get_time()
    big_endpoints = [endpoints_by_name["a"], endpoints_by_name["off"]]

    def build_history(count, end):
        return [
            (choose(big_endpoints), end - count + n, choose("xy"), choose(STATUSES), choose([1, 99]))
            for n in range(count)
        ]

    def count_vm_steps():
        """Return the number of SQLite virtual machine steps, in tens, for each account and filter."""
        step_counts = {}
        ticks = []
        for account, endpoint in (("big", "b"), ("small", "c"), (None, "a")):
            client = hooks.within(Actor(CUSTOMER, account)) if account else hooks
            statuses = [{"status": status} for status in (*sorted(set(STATUSES)), "held")]
            lists = [{}, {"dead": True}, {"endpoint": endpoint}, {"endpoint": endpoint, "dead": True}, *statuses]
            for filters in (*lists, {"type": "x"}, {"since": "1h"}, {"until": "10s"}):
                ticks.clear()
                with hooks._db.read() as connection:  # The pool reuses this connection.
                    connection.raw.set_progress_handler(lambda: ticks.append(1), 10)
                client.deliveries.list(limit=10, **filters)
                client.deliveries.count(max_count=10, **filters)
                client.events.preview({}, limit=3, type="x")
                connection.raw.set_progress_handler(None, 0)
                step_counts[account, str(filters)] = len(ticks)
        assert all(step_counts.values())
        return step_counts

    low_volume_rows = [
        (endpoints_by_name[name], now - 1e6 + n, "x", "delivered", 1) for name in "bc" for n in range(30)
    ]
    add_history(hooks, low_volume_rows + build_history(6000, now))
    baseline_steps = count_vm_steps()
    add_history(hooks, build_history(24_000, now - 10_000))

    assert {
        key: (baseline_steps[key], step_count)
        for key, step_count in count_vm_steps().items()
        if step_count > 1.2 * baseline_steps[key]
    } == {}
