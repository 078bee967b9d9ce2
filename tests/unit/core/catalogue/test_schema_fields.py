"""Schemas flattened into field lists."""

import msgspec

from hookctl.core.catalogue.schema_fields import MAX_FIELD_COUNT, list_schema_fields


def describe_schema(schema):
    return list_schema_fields(msgspec.Raw(msgspec.json.encode(schema)))


def test_schema_is_flattened_into_fields():
    money = {"type": "object", "required": ["amount"], "properties": {"amount": {"type": "integer"}}}
    properties = {
        "status": {"type": "string", "enum": ["paid", "open"]},
        "total": {"$ref": "#/$defs/money", "description": "With tax"},
        "lines": {"type": "array", "items": {"$ref": "#/$defs/money"}},
        "refund": {"anyOf": [{"$ref": "#/$defs/money"}, {"type": "null"}]},
        "labels": {
            "type": "object",
            "additionalProperties": {"properties": {"at": {"type": "string", "format": "date"}}},
        },
        "parent": {"$ref": "#"},
        "never": False,
    }
    schema = {
        "$defs": {"money": money},
        "required": ["id"],
        "allOf": [{"properties": {"id": True}}],
        "properties": properties,
    }

    assert describe_schema(schema) == [
        ("status", '"paid" | "open"', False, None),
        ("total", "object", False, "With tax"),
        ("total.amount", "integer", True, None),
        ("lines", "array of object", False, None),
        ("lines[].amount", "integer", True, None),
        ("refund", "object | null", False, None),
        ("refund.amount", "integer", True, None),
        ("labels", "object", False, None),
        ("labels.*.at", "string (date)", False, None),
        ("parent", "object", False, None),
        ("id", "any", True, None),
    ]


def test_field_list_is_bounded_for_large_and_recursive_schemas():
    defs = {f"d{n}": {"properties": {name: {"$ref": f"#/$defs/d{n + 1}"} for name in "abcdef"}} for n in range(50)}

    assert len(describe_schema({"$defs": defs, "$ref": "#/$defs/d0"})) == MAX_FIELD_COUNT
    for empty in (None, True, {"$ref": "#"}, {"items": {"$ref": "#"}}, {"$ref": "#/const", "const": {"properties": 1}}):
        assert describe_schema(empty) == []
    assert list_schema_fields(msgspec.Raw(b'{"properties": {"n": {"const": 1e999}}}'))[0].type == "1e999"
