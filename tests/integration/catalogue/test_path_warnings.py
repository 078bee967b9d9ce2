"""Warnings for filter and template paths that the catalogue's schemas exclude."""

import json

import pytest

URL = "https://example.com"
CLOSED = {"type": "object", "additionalProperties": False}
ORDER = CLOSED | {
    "properties": {
        "total": {"type": "integer"},
        "customer": {"anyOf": [{"$ref": "#/$defs/customer"}, {"type": "null"}]},
        "items": {"type": "array", "items": CLOSED | {"properties": {"sku": {}}}},
        "pair": {"type": "array", "prefixItems": [{"type": "string"}, {}], "items": False},
        "metadata": {"type": "object"},
        "labels": CLOSED | {"patternProperties": {"^x-": {}}},
        "address": {"allOf": [{"properties": {"city": {}}}], "unevaluatedProperties": False},
        "a.b": {},
        "parent": {"$ref": "#"},
    },
    "$defs": {"customer": {"properties": {"country": {}}, "additionalProperties": False}},
}
DOTTED_FILTER = {"data": {"customer.country": "DE"}}


@pytest.fixture(autouse=True)
def order_type(hooks):
    hooks.types.add("order.paid", schema=ORDER)


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("condition", "expected_path"),
    [
        ({"customer.country": "DE"}, "data.'customer.country'"),
        ({"totl": {"$gte": 1}}, "data.totl"),
        ({"total": {"amount": 1}}, "data.total.amount"),
        ({"customer": {"$not": {"contry": "DE"}}}, "data.customer.contry"),
        ({"$or": [{"total": 1}, {"items": [{"skew": "a"}]}]}, "data.items.skew"),
        ({"items": {"0": {"sku": "a"}}}, "data.items.0.sku"),
        ({"address": {"town": "a"}}, "data.address.town"),
        ({"parent": {"parent": {"totl": 1}}}, "data.parent.parent.totl"),
    ],
)
def test_warning_names_filter_path_excluded_by_schema(hooks, condition, expected_path):
    [warning] = hooks.endpoints.create(URL, filter={"data": condition}).warnings

    assert f"filter path {expected_path} " in warning


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    "placeholder", ["{data.totl}", "{data.items.sku}", "{data.items[0].skew}", "{data.total[0]}", "{data.pair.2}"]
)
def test_warning_names_template_path_excluded_by_schema(hooks, placeholder):
    [warning] = hooks.endpoints.create(URL, body={"text": f"Order {placeholder}"}).warnings

    assert f"template path {placeholder} " in warning


@pytest.mark.sqlite_only
def test_paths_allowed_by_schema_produce_no_warning(hooks):
    condition = {
        "customer": {"country": {"$in": ["DE"]}},
        "items": {"sku": "a"},
        "metadata": {"any.key": {"nested": 1}},
        "labels": {"x-team": "a"},
        "address": {"city": "a"},
        "a.b": 1,
    }
    body = ["{type}", "{data}", "{data.items[0].sku}", "{data.items.0.sku}", "{data.pair[1].x}", "{data.pair[-1]}"]

    assert hooks.endpoints.create(URL, filter={"type": "order.paid", "data": condition}, body=body).warnings == []


def test_warning_requires_path_excluded_by_every_subscribed_type(hooks):
    endpoint = hooks.endpoints.create(URL, filter={"data": {"reason": "fraud"}})
    assert endpoint.warnings
    hooks.types.add("refund.created")
    assert hooks.endpoints.show(endpoint.id).warnings == []
    assert hooks.endpoints.update(endpoint.id, events=["order.*"]).warnings


@pytest.mark.sqlite_only
def test_open_schema_warns_only_of_a_dotted_key_for_a_nested_field(hooks):
    hooks.types.add("order.paid", schema={"properties": {"customer": {"properties": {"country": {}}}}})

    assert "data.customer.country" in hooks.endpoints.create(URL, filter=DOTTED_FILTER).warnings[0]
    assert hooks.endpoints.create(URL, filter={"data": {"undeclared": 1, "other.key": 1}}).warnings == []


@pytest.mark.sqlite_only
def test_alert_endpoint_gets_no_warning(hooks):
    assert hooks.endpoints.create(URL, account="hookctl", body=["{data.message}"]).warnings == []


def test_command_line_warns_on_create_update_and_apply(cli):
    assert (
        "customer.country"
        in cli("endpoints", "create", URL, "--name", "a", "--filter", json.dumps(DOTTED_FILTER)).stderr
    )
    assert "{data.totl}" in cli("endpoints", "update", "a", "--body", '["{data.totl}"]').stderr
    document = json.dumps({"endpoints": [{"name": "b", "url": URL, "filter": DOTTED_FILTER, "body": ["{data.totl}"]}]})
    for options in ["--dry-run"], []:
        stderr = cli("apply", "-", *options, input=document).stderr
        assert "customer.country" in stderr
        assert "{data.totl}" in stderr
