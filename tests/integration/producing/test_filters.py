"""Filters behave identically in the CLI, the Python API and the HTTP API, and are never ignored."""

import pytest

from hookctl import InvalidInput
from support.sending import get_error_output
from support.store_config import set_store_config

TYPES = [
    "order",
    "order.paid",
    "order.line.added",
    "Order.paid",
    "orderXpaid",
    "ordre.é",
    "a[1]",
    "a*",
    "a%",
    "a_",
    "b",
]
TYPES_BY_PATTERN = {
    "order.*": ["order.paid", "order.line.added"],
    "*.paid": ["order.paid", "Order.paid"],
    "order?paid": ["order.paid", "orderXpaid"],
    "[O]*": ["Order.paid"],
    "ord[!e]e.?": ["ordre.é"],
    "order": ["order"],
    "a[1]": ["a[1]"],
    "a[*]": ["a*"],
    "a_": ["a_"],
    "z*": [],
    "*": TYPES,
}


@pytest.mark.parametrize("max_lookup_rows", [5000, 0], ids=["index-lookup", "scan"])
def test_type_filter_matches_glob_or_literal_name(api, cli, hooks, receiver, monkeypatch, max_lookup_rows):
    set_store_config(monkeypatch, hooks, search_max_lookup_rows=max_lookup_rows)
    hooks.endpoints.create(receiver.url)
    hooks.emit_many({"type": type} for type in TYPES)

    for pattern, expected_types in TYPES_BY_PATTERN.items():
        for collection in ("events", "deliveries"):
            api_records = api.get(f"/webhooks/{collection}", params={"type": pattern, "account": "default"}).json()[
                "data"
            ]
            assert [record["type"] for record in api_records] == expected_types[::-1], pattern
            assert cli.run_json(collection, "list", "--type", pattern) == api_records
        assert hooks.deliveries.count(type=pattern) == len(expected_types)
    for command in ("retry", "cancel", "replay"):
        assert [
            delivery["type"] for delivery in cli.run_json("deliveries", command, "--type", "order.*")
        ] == TYPES_BY_PATTERN["order.*"]


def test_glob_pagination_preserves_order_across_types(hooks):
    ids = [event.id for event in hooks.emit_many({"type": f"a.{n % 7}"} for n in range(30))][::-1]

    assert [event.id for event in hooks.events.list(type="a.*", limit=10, cursor=ids[4])] == ids[5:15]


def test_deliveries_are_listed_and_cancelled_by_resource(api, create_api_client, cli, hooks, receiver):
    for account in ("default", "acme"):
        hooks.endpoints.create(receiver.url, account=account)
    hooks.emit_many([{"type": "a", "resource": "y"}, {"type": "a"}])
    ids = [hooks.emit("a", resource="x", account=account).deliveries[0] for account in ("default", "acme")]

    assert [delivery["id"] for delivery in api.get("/webhooks/deliveries?resource=x").json()["data"]] == ids[::-1]
    assert [
        delivery["id"] for delivery in create_api_client("acme").get("/webhooks/deliveries?resource=x").json()["data"]
    ] == ids[1:]
    assert [delivery["id"] for delivery in cli.run_json("deliveries", "list", "--resource", "x")] == ids[::-1]
    assert [delivery["id"] for delivery in cli.run_json("deliveries", "cancel", "--resource", "x")] == ids
    assert hooks.deliveries.count(resource="x") == hooks.deliveries.count(status="pending") == 2


@pytest.mark.sqlite_only
def test_every_route_rejects_unknown_or_repeated_parameter_by_name(api, hooks, receiver):
    endpoint = hooks.endpoints.create(receiver.url)
    paths = api.get("/openapi.json").json()["paths"] | {"/openapi.json": ["get"]}

    for path, methods in paths.items():
        for method in methods:
            url = path.format(id=endpoint.id, name="a", account="default")
            response = api.request(method, f"{url}?acount=", json={"type": "a"})
            assert response.status_code == 400 and "'acount'" in response.json()["detail"], path
    repeated = api.get("/webhooks/events?type=a&limit=1&type=b")

    assert repeated.status_code == 400 and "'type'" in repeated.json()["detail"]
    assert hooks.events.list() == [] and len(hooks.endpoints.list()) == 1


@pytest.mark.sqlite_only
def test_empty_filter_is_rejected(api, cli, hooks, receiver):
    hooks.endpoints.create(receiver.url)
    hooks.emit("a")

    for name in ("account", "endpoint", "event", "type", "resource", "since", "until"):
        assert name in get_error_output(cli("deliveries", "cancel", f"--{name}", "", code=2))
    for name in ("account", "endpoint", "event", "type", "resource", "since", "until", "status", "status_code", "dead"):
        assert api.get(f"/webhooks/deliveries?{name}=").status_code == 400
    assert [api.get(f"/webhooks/{collection}?account=").status_code for collection in ("events", "endpoints")] == [
        400,
        400,
    ]
    for falsy_value in ("", 0):
        with pytest.raises(InvalidInput):
            hooks.deliveries.cancel(dead=falsy_value)
    assert hooks.deliveries.count(status="pending") == 1
