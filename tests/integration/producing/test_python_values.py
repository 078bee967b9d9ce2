"""Python values as an event's `data`, `account` and `resource`."""

import collections
import dataclasses
import enum
import json
import pathlib
import types
import uuid
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any

import attrs
import msgspec
import pydantic
import pytest
import sqlalchemy as sa
from django.db.models.fields.files import FieldFile

from hookctl import InvalidInput
from hookctl.sqlalchemy import Outbox

pytestmark = pytest.mark.sqlite_only

ORDER_ID = uuid.UUID(int=7)


@dataclasses.dataclass
class Dataclass:
    value: Any


@attrs.define
class AttrsClass:
    value: Any


class Struct(msgspec.Struct):
    value: Any


class Model(pydantic.BaseModel):
    value: Any


class Order(pydantic.BaseModel):
    total: Decimal
    url: pydantic.AnyUrl
    password: pydantic.SecretStr
    cents: Annotated[Decimal, pydantic.PlainSerializer(int, when_used="json")]


CONTAINERS = {
    "dict": (lambda value: {"value": value}, ".value"),
    "mapping": (lambda value: types.MappingProxyType({"value": value}), ".value"),
    "tuple": (lambda value: (0, value), "[1]"),
    "set": (lambda value: {value}, "[0]"),
    "deque": (lambda value: collections.deque([value]), "[0]"),
    "enum": (lambda value: enum.Enum("Rate", {"A": value}).A, ""),
    **{
        cls.__name__: (lambda value, cls=cls: cls(value=value), ".value")
        for cls in (Dataclass, AttrsClass, Struct, Model)
    },
}


def emit_and_read(hooks, data):
    return json.loads(bytes(hooks.events.show(hooks.emit("order.paid", data).id).data))


@pytest.mark.parametrize("container", CONTAINERS)
def test_value_without_json_form_is_rejected_with_path(hooks, container):
    wrap, path = CONTAINERS[container]
    for value in Decimal("NaN"), Decimal("-Infinity"), float("nan"), datetime.fromisoformat("2027-01-01"), object():
        with pytest.raises(InvalidInput) as raised:
            hooks.emit("order.paid", {"items": [Dataclass(wrap(value))]})
        assert f"data.items[0].value{path}" in raised.value.cause or (container, type(value)) == ("Model", object)
        assert "data.items[0].value" in raised.value.cause and raised.value.field == "data"
    assert hooks.events.list() == []


@pytest.mark.parametrize("data", [{Decimal("NaN"): 1}, Dataclass({(1, 2): 1}), ["\ud800"]])
def test_invalid_key_or_text_is_rejected(hooks, data):
    with pytest.raises(InvalidInput, match="cannot be written as JSON"):
        hooks.emit("order.paid", data)


def test_library_values_are_converted(hooks):
    engine = sa.create_engine("sqlite://")
    with engine.connect() as connection:
        row = connection.execute(sa.text("SELECT 1 AS id, 'a' AS sku")).one()
    engine.dispose()
    file_field = types.SimpleNamespace(storage=None)
    order = Order(total="1.10", url="https://example.com/a", password="hunter2", cents=110)
    values = {
        "order": order,
        "mapping": row._mapping,
        "row": row,
        "files": [FieldFile(None, file_field, name) for name in ("invoices/7.pdf", "")],
        "by_id": {ORDER_ID: Decimal("2.50")},
        "path": pathlib.PurePosixPath("a/b"),
        "at": type("Subclass", (datetime,), {})(2027, 1, 2, tzinfo=UTC),
    }
    expected = {
        "order": {"total": "1.10", "url": "https://example.com/a", "password": "**********", "cents": 110},
        "mapping": {"id": 1, "sku": "a"},
        "row": [1, "a"],
        "files": ["invoices/7.pdf", None],
        "by_id": {str(ORDER_ID): "2.50"},
        "path": "a/b",
        "at": "2027-01-02T00:00:00Z",
    }

    assert emit_and_read(hooks, values) == expected
    assert emit_and_read(hooks, Struct(values)) == {"value": expected}
    assert emit_and_read(hooks, order) == expected["order"]


@pytest.mark.parametrize("primary_key", [0, 42, ORDER_ID])
def test_primary_key_is_converted_to_text(hooks, primary_key):
    text = str(primary_key)
    labels = {"account": primary_key, "resource": primary_key, "key": primary_key}
    emitted = hooks.emit("order.paid", **labels)
    row = Outbox(sa.MetaData()).insert("order.paid", **labels).compile().params

    [event] = hooks.events.list(account=primary_key, resource=primary_key)
    assert (event.id, event.account, event.resource, event.key) == (emitted.id, text, text, text)
    assert (row["account"], row["aggregate_id"], row["event_key"]) == (text, text, text)
    assert hooks.emit_many([{"type": "order.paid", **labels}])[0].duplicate
    hooks.events.erase(account=primary_key, resource=primary_key)
    assert hooks.events.list() == []


@pytest.mark.parametrize("resource", [True, 1.5, object(), 10**5000], ids=["bool", "float", "object", "long"])
def test_other_resource_types_are_rejected(hooks, resource):
    with pytest.raises(InvalidInput) as raised:
        hooks.emit("order.paid", resource=resource)
    assert raised.value.field == "resource"
