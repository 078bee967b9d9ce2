"""Filter results are independent of event size, and evaluation cost is isolated per account."""

import gc
import json
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
import sqlalchemy as sa

from hookctl import Hookctl, RateLimited
from hookctl.client.account_limits import CpuTimeLimiter
from hookctl.client.context import ClientConfig
from hookctl.core.filters import values
from hookctl.core.roles import VIEWER, Actor
from hookctl.sqlalchemy import Outbox
from support.network import wait_for_value, wait_until

pytestmark = pytest.mark.sqlite_only

URL = "https://example.com/hooks"  # never connected to
SKU_FILTER = {"data": {"items": {"$or": [{"sku": f"sku_{index}"} for index in range(15)]}}}
ORDER = {"items": [{"sku": f"other_{index}"} for index in range(4000)]}


@pytest.mark.parametrize(
    ("operand", "matching", "non_matching"),
    [
        (100, [Decimal("250.00"), "100", "1E+2", 100], ["25.00", "-250", "abc", "0250", " 250", "250\n", "NaN", "٢٥٠"]),
        (
            "100.00",
            [Decimal("250.00"), "100", 100, 250.5],
            [Decimal("25.00"), 25, "abc", "2_50", "1e" + "9" * 30, True],
        ),
        ("2027-01-01", ["2027-01-02", "abc", "3"], ["2026-12-31", "1000000", 3000]),
    ],
)
def test_ordering_operators_compare_decimal_strings_by_value(hooks, operand, matching, non_matching):
    hooks.endpoints.create(URL, filter={"data": {"total": {"$gte": operand}}})
    emitted = hooks.emit_many([{"type": "order", "data": {"total": total}} for total in matching + non_matching])
    assert [len(event.deliveries) for event in emitted] == [1] * len(matching) + [0] * len(non_matching)


def test_equality_does_not_coerce_decimal_strings(hooks):
    hooks.endpoints.create(URL, filter={"data": {"$in": [100, "250"]}})
    assert not any(hooks.emit("order", total).deliveries for total in ("100", 250, "250.0"))


def test_result_does_not_depend_on_event_size(hooks):
    hooks.endpoints.create(URL, filter=SKU_FILTER)
    skipped = hooks.emit("order", ORDER)
    matched = hooks.emit("order", {"items": [*ORDER["items"], {"sku": "sku_14"}]})

    assert (len(skipped.deliveries), len(matched.deliveries)) == (0, 1)
    assert [match.reason for match in hooks.events.show(skipped.id).endpoints] == ["filter"]
    assert [event.id for event in hooks.events.list(filter=SKU_FILTER)] == [matched.id]


def test_long_evaluation_releases_the_interpreter_lock(hooks, monkeypatch):
    hooks.endpoints.create(URL, filter=SKU_FILTER)
    sleeps = []
    monkeypatch.setattr(time, "sleep", sleeps.append)

    hooks.emit("order", {"items": ORDER["items"][:100]})
    assert sleeps == []
    hooks.emit("order", ORDER)
    assert len(sleeps) > 20


@pytest.mark.parametrize("operation", ["show", "preview", "list", "request"])
def test_expensive_reads_are_limited_per_account(db, request, operation):
    is_waiting = threading.Event()
    may_continue = threading.Event()
    cpu_limiter = CpuTimeLimiter(
        free_cpu_seconds=0,
        burst_seconds=0,
        max_delay_seconds=3600,
        clock=lambda: 0,
        sleep=lambda seconds: (is_waiting.set(), may_continue.wait(20)),
    )
    hooks = Hookctl(db, config=ClientConfig(cpu_limiter=cpu_limiter))
    request.addfinalizer(hooks.close)
    event_ids = {}
    for account in "noisy", "quiet":
        hooks.endpoints.create(URL, account=account, filter=SKU_FILTER)
        hooks.endpoints.create(URL, account=account, body=["{data.items[-1]}"])
        event_ids[account] = hooks.emit("order", ORDER, account=account).id

    def run_read(account, role=VIEWER):
        client = hooks.within(Actor(role, account))
        if operation == "request":
            return client.deliveries.request(client.deliveries.list()[0].id)
        events = client.events
        return events.show(event_ids[account]) if operation == "show" else getattr(events, operation)(filter=SKU_FILTER)

    run_read("noisy")

    with ThreadPoolExecutor(1) as executor:
        delayed = executor.submit(run_read, "noisy")
        try:
            assert is_waiting.wait(20)
            with pytest.raises(RateLimited) as raised:
                run_read("noisy")
            assert raised.value.values["retry_after"] >= 1
            run_read("quiet")
            run_read("noisy", Actor().role)
        finally:
            may_continue.set()
        delayed.result()


def test_memory_is_flat_over_filter_edits(hooks):
    endpoint = hooks.endpoints.create(URL)

    def measure_after_edits(versions):
        for version in versions:
            operand = [f"{version}_{index}" for index in range(400)]
            hooks.endpoints.update(endpoint.id, filter=json.dumps({"data": {"$in": operand}}))
            hooks.emit("order")
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        initial_bytes = measure_after_edits(range(1))
        growth_bytes = measure_after_edits(range(1, 150)) - initial_bytes
    finally:
        tracemalloc.stop()
    assert growth_bytes < 5_000_000


@pytest.mark.parametrize(("watch", "dialect"), [(True, "sqlite"), (False, "sqlite"), (False, "postgresql")])
def test_slow_filter_does_not_block_other_accounts_in_outbox(
    hooks, receiver, monkeypatch, tmp_path, request, watch, dialect
):
    hooks.endpoints.create(receiver.url, account="noisy", filter=SKU_FILTER, concurrency=1)
    orders = [{"items": ORDER["items"] * 3 + [{"sku": sku}]} for sku in ("sku_1", "none", "sku_2")]
    url = f"sqlite:///{tmp_path / 'app.db'}"
    if dialect == "postgresql":
        url = request.getfixturevalue("new_postgres")()
    engine = sa.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    outbox = Outbox(sa.MetaData())
    with engine.begin() as connection:
        outbox.table.create(connection)
        for order in orders:
            connection.execute(outbox.insert("order", order, account="noisy"))
        connection.execute(outbox.insert("small", {"items": [{"sku": "sku_3"}]}, account="noisy"))
        connection.execute(outbox.insert("order", account="quiet"))
    engine.dispose()
    may_match = threading.Event()
    stop = threading.Event()
    parse_fields = values.parse_event_fields
    monkeypatch.setattr(values, "parse_event_fields", lambda event: (may_match.wait(20), parse_fields(event))[1])

    with ThreadPoolExecutor(1) as executor:
        worker = executor.submit(hooks.deliver, outbox=url, watch=watch, stop=stop)
        try:
            wait_until(lambda: hooks.events.list(account="quiet"))
            assert hooks.events.list(account="noisy") == []
            may_match.set()
            wait_for_value(lambda: len(receiver.requests), 3)
        finally:
            may_match.set()
            stop.set()
        worker.result()

    sent = sorted((request.json["sequence"], request.json["data"]["items"][-1]["sku"]) for request in receiver.requests)
    assert sent == [(1, "sku_1"), (3, "sku_2"), (4, "sku_3")]
