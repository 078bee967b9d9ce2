"""Filter evaluation in each emit path, in previews and in `events show`."""

import asyncio
import io
import json
import threading

import httpx
import pytest

from hookctl import Hookctl, InvalidInput
from hookctl.client.context import ClientConfig
from hookctl.core.deliveries.log_events import LogEvent
from hookctl.core.events.event import ValidatedEvent
from hookctl.core.filters import values
from hookctl.core.roles import CUSTOMER, Actor
from hookctl.store import alerts, outbox_links
from hookctl.store.db.database import Database
from hookctl.web.api.app import create_app
from support.store_config import set_store_config

URL = "http://127.0.0.1:9/hooks"  # never connected to
EMIT_MODES = ["many", "shared", "outbox", "file"]


def build_total_filter(threshold):
    return {"data": {"total": {"$gt": threshold}}}


def create_api_client(app, hooks, account=None):
    token = hooks.tokens.create(account=account, all_accounts=account is None).token
    headers = {"authorization": f"Bearer {token}"}
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://api/webhooks", headers=headers)


def emit_orders(mode, db, hooks, *totals):
    events = [{"type": "order", "data": {"total": total}} for total in totals]
    validated_events = [ValidatedEvent("order", json.dumps(event["data"]).encode(), "default") for event in events]
    if mode == "many":
        hooks.emit_many(events)
    elif mode == "shared":
        hooks.emit_each([[validated_event] for validated_event in validated_events], is_shared=True)
    elif mode == "outbox":
        outbox_links.emit_and_link(
            Database(db),
            "source",
            [(str(row), validated_event) for row, validated_event in enumerate(validated_events)],
        )
    else:
        hooks.emit_file(io.BytesIO(json.dumps(events).encode()))


def patch_field_parser(monkeypatch, action):
    parse_fields = values.parse_event_fields
    monkeypatch.setattr(values, "parse_event_fields", lambda event: (action(event), parse_fields(event))[1])


def list_delivered_totals(hooks, endpoint):
    events = [hooks.events.show(delivery.event) for delivery in hooks.deliveries.list(endpoint=endpoint.id)]
    return sorted(json.loads(bytes(event.data))["total"] for event in events)


@pytest.mark.parametrize("mode", EMIT_MODES)
def test_event_is_parsed_once_outside_write_lock(db, request, monkeypatch, mode):
    hooks = Hookctl(db, config=ClientConfig(max_chunk_events=2)).within(Actor(trust_local=True))
    request.addfinalizer(hooks.close)
    endpoints = [
        hooks.endpoints.create(URL, events="order", filter=event_filter)
        for event_filter in (None, build_total_filter(1), build_total_filter(2))
    ]
    other_database = Database(db, lock_timeout=0.1)
    locked_accounts = []

    def lock_accounts(event):
        with other_database.write() as connection:
            locked_accounts.extend(connection.fetch_column("SELECT name FROM accounts FOR UPDATE"))

    with monkeypatch.context() as patch:
        patch_field_parser(patch, lock_accounts)
        hooks.emit("no.candidate")
        emit_orders(mode, db, hooks, 1, 2, 3)

    assert len(locked_accounts) == 3
    assert [list_delivered_totals(hooks, endpoint) for endpoint in endpoints] == [[1, 2, 3], [2, 3], [3]]


@pytest.mark.parametrize("mode", EMIT_MODES)
def test_filter_updated_during_emit_is_applied(db, hooks, monkeypatch, mode):
    endpoint = hooks.endpoints.create(URL, filter=build_total_filter(1))
    changes = [build_total_filter(2)]
    patch_field_parser(monkeypatch, lambda event: changes and hooks.endpoints.update(endpoint.id, filter=changes.pop()))

    emit_orders(mode, db, hooks, 1, 2, 3)

    assert list_delivered_totals(hooks, endpoint) == [3]


def test_filters_apply_to_alerts(db, hooks):
    endpoint = hooks.endpoints.create(URL, account="hookctl", filter=build_total_filter(1))
    alerts.emit_alerts(
        Database(db), [LogEvent("endpoint.failing", "", {"endpoint": "ep_1", "total": total}) for total in (1, 2)], None
    )
    assert list_delivered_totals(hooks, endpoint) == [2]


def test_expensive_filter_delays_only_its_own_account(hooks, monkeypatch):
    hooks.endpoints.create(URL, account="noisy", filter={"data": 1})
    api = create_api_client(create_app(hooks), hooks)
    is_parsing = threading.Event()
    may_continue = threading.Event()
    patch_field_parser(monkeypatch, lambda event: (is_parsing.set(), may_continue.wait(20)))

    async def post_events():
        large_event = {"type": "a", "account": "noisy", "data": [0] * 20_000}
        pending_request = asyncio.ensure_future(api.post("/events", json=large_event))
        try:
            assert await asyncio.to_thread(is_parsing.wait, 10)
            assert (await asyncio.wait_for(api.post("/events", json={"type": "a"}), 10)).status_code == 201
        finally:
            may_continue.set()
        assert (await pending_request).json()["deliveries"] == []

    asyncio.run(post_events())


def test_filter_numbers_keep_precision_in_api_cli_and_yaml(hooks, cli, tmp_path):
    text = '{"data":{"total":0.10000000000000000000010}}'
    (file := tmp_path / "filter.json").write_text(text.replace(":", ": "))
    customer = create_api_client(create_app(hooks), hooks, "acme")

    asyncio.run(customer.post("/endpoints", content=f'{{"url": "https://example.com", "filter": {text}}}'))
    cli("endpoints", "create", URL, "--name", "typed", "--filter", f"@{file}")
    cli("apply", "-", input=f"endpoints: [{{name: yaml, url: '{URL}', filter: {file.read_text()}}}]")

    assert [endpoint.filter for endpoint in hooks.endpoints.list()] == [text] * 3
    assert cli.run_json("endpoints", "update", "typed", "--filter", "none")["filter"] is None


def test_preview_paginates_all_matches_within_step_limit(hooks, cli, monkeypatch):
    totals = [5, 5, 5, *[0] * 10, 5, 0]
    emitted = hooks.emit_many([{"type": "a", "account": "acme", "data": {"total": total}} for total in totals])
    hooks.emit("a", {"total": 5}, account="other")
    expected_ids = [event.id for event, total in zip(emitted, totals, strict=True) if total][::-1]
    listed_events = cli.run_json("events", "list", "--account", "acme", "--filter", json.dumps(build_total_filter(1)))
    set_store_config(monkeypatch, hooks, preview_max_steps=600)
    customer = create_api_client(create_app(hooks), hooks, "acme")
    query = {"filter": json.dumps(build_total_filter(1)), "limit": 2}
    pages = []

    while query.get("cursor", True):
        page = asyncio.run(customer.get("/events", params=query)).json()
        pages.append([event["id"] for event in page["data"]])
        query["cursor"] = page["next_cursor"]

    assert [event_id for page in pages for event_id in page] == expected_ids == [event["id"] for event in listed_events]
    assert [] in pages and max(map(len, pages)) <= 2
    assert [
        event.id for event in hooks.events.list(account="acme", filter=build_total_filter(1), limit=3)
    ] == expected_ids[:3]
    for invalid_filter in "", "{", '{"total": 1}':
        assert asyncio.run(customer.get("/events", params={"filter": invalid_filter})).json()["field"] == "filter"
    with pytest.raises(InvalidInput, match="too many events"):
        hooks.within(Actor(CUSTOMER, "acme")).events.list(filter=build_total_filter(1))


def test_events_show_reports_match_reason_for_each_endpoint(hooks, cli):
    for name, settings in {
        "matches": {"filter": build_total_filter(1)},
        "type": {"events": "invoice.*"},
        "filter": {"filter": {"type": "order", "data": {"total": {"$gt": 1, "$lt": 5}}}},
        "changed": {"filter": build_total_filter(9)},
    }.items():
        hooks.endpoints.create(URL, name=name, **settings)
    event = hooks.emit("order", {"total": 7})
    hooks.endpoints.update("changed", filter="none")
    hooks.endpoints.create(URL, name="made_later")
    hooks.endpoints.create(URL, account="other")

    matches = hooks.events.show(event.id).endpoints

    assert [match.reason for match in matches] == [match.name for match in matches]
    assert [match.matches for match in matches] == [True, False, False, True, False]
    assert [match.delivery for match in matches if match.delivery] == event.deliveries
    assert 'data.total does not meet {"$gt":1,"$lt":5}' in cli("events", "show", event.id).stdout

    for index in range(5, 103):  # three endpoints over the limit of 100
        hooks.endpoints.create(URL, name=f"extra_{index}")
    api = create_api_client(create_app(hooks), hooks, "default")
    truncated, single = (
        asyncio.run(api.get(f"/events/{event.id}{query}")).json() for query in ("", "?endpoint=extra_102")
    )
    assert (len(truncated["endpoints"]), truncated["more_endpoints"]) == (100, 3)
    assert [match["reason"] for match in single["endpoints"]] == ["made_later"]


def test_filter_mismatch_message_names_event_and_quotes_dotted_key(hooks, cli):
    hooks.endpoints.create(URL, filter={"data": {"order.total": 1}})
    assert "matches this event" in cli("emit", "order.paid", "--data", '{"order": {"total": 1}}').stderr
    [event] = hooks.events.list()
    assert hooks.events.show(event.id).endpoints[0].detail.startswith("data.'order.total' is missing")
