"""Each schema is evaluated under the dialect that it declares."""

import io
import json

import pytest
import yaml
from openapi_spec_validator import OpenAPIV31SpecValidator

from hookctl import InvalidInput

pytestmark = pytest.mark.sqlite_only

DRAFT_4, DRAFT_6, DRAFT_7 = ({"$schema": f"http://json-schema.org/draft-0{n}/schema#"} for n in (4, 6, 7))
DRAFT_2019, DRAFT_2020 = (
    {"$schema": f"https://json-schema.org/draft/{version}/schema"} for version in ("2019-09", "2020-12")
)
REF_WITH_SIBLING = {"$ref": "#/definitions/text", "maxLength": 1, "definitions": {"text": {"type": "string"}}}
TUPLE = {"items": [{"type": "string"}, {"$ref": "#/items/0"}], "additionalItems": False}
CONDITIONAL = {"type": "string", "if": {"minLength": 2}, "then": False}

# Each case is (schema, valid data, invalid data).
CASES = [
    *((validated_event | REF_WITH_SIBLING, "long", 1) for validated_event in (DRAFT_4, DRAFT_6, DRAFT_7)),
    *((validated_event | REF_WITH_SIBLING, "a", "long") for validated_event in (DRAFT_2019, DRAFT_2020, {})),
    *((validated_event | TUPLE, ["a", "b"], ["a", 1]) for validated_event in (DRAFT_4, DRAFT_7, DRAFT_2019)),
    (DRAFT_7 | TUPLE, ["a"], ["a", "b", "c"]),
    (DRAFT_4 | {"minimum": 1, "exclusiveMinimum": True}, 2, 1),
    (DRAFT_4 | {"type": "integer", "const": 1}, 2, "a"),
    (DRAFT_6 | CONDITIONAL, "long", 1),
    (DRAFT_7 | CONDITIONAL, "a", "long"),
    (DRAFT_7 | {"dependencies": {"a": ["b"]}, "unevaluatedProperties": False}, {"c": 1}, {"a": 1}),
    (DRAFT_7 | {"dependencies": {"a": {"required": ["b"]}}, "dependentRequired": {"c": ["d"]}}, {"c": 1}, {"a": 1}),
    (DRAFT_7 | {"prefixItems": [False], "items": {"$id": "#item", "type": "string"}}, ["a"], [1]),
    (DRAFT_7 | {"$ref": "#/models/pair", "models": {"pair": {"items": [{"type": "string"}]}}}, ["a", 1], [1]),
    (DRAFT_2019 | {"$recursiveAnchor": True, "type": "array", "items": {"$recursiveRef": "#"}}, [[]], [1]),
    (DRAFT_2019 | {"items": [{}], "unevaluatedItems": False}, [1], [1, 2]),
    (DRAFT_2019 | {"items": [{}], "contains": {}, "unevaluatedItems": False}, [1], [1, 2]),
    ({"$dynamicAnchor": "node", "type": "array", "items": {"$dynamicRef": "#node"}}, [[]], [1]),
    ({"properties": {"pair": DRAFT_7 | {"items": [{"type": "string"}]}}}, {"pair": ["a", 1]}, {"pair": [1]}),
    ({"$schema": "https://spec.openapis.org/oas/3.1/dialect/base"} | REF_WITH_SIBLING, "a", "long"),
]


def import_schema(hooks, schema, **document):
    body = {"content": {"application/json": {"schema": schema}}}
    document["webhooks"] = {"a": {"post": {"requestBody": body}}}
    return hooks.types.import_(io.BytesIO(json.dumps(document).encode()))


@pytest.mark.parametrize(("schema", "valid_data", "invalid_data"), CASES)
def test_added_schema_uses_its_declared_dialect(hooks, schema, valid_data, invalid_data):
    hooks.types.add("a", schema=schema)

    assert hooks.emit("a", valid_data).warnings == []
    assert "does not fit" in hooks.emit("a", invalid_data).warnings[0]
    assert json.loads(bytes(hooks.types.show("a").schema)) == schema


def test_export_of_older_dialects_is_valid_and_round_trips(hooks):
    for index, (schema, _, _) in enumerate(CASES):
        if not schema.keys() & {"$dynamicAnchor", "$recursiveAnchor"}:  # the OpenAPI validator recurses forever
            hooks.types.add(f"type.{index}", schema=schema)
    exported = hooks.types.export()

    OpenAPIV31SpecValidator(yaml.safe_load(exported)).validate()
    assert {change.action for change in hooks.types.import_(io.BytesIO(exported.encode()))} == {"unchanged"}


def test_edit_to_an_exported_draft_7_schema_is_imported(hooks):
    hooks.types.add("a", schema=DRAFT_7 | TUPLE)
    document = json.loads(hooks.types.export(as_json=True))
    document["components"]["schemas"]["a"]["minItems"] = 2

    hooks.types.import_(io.BytesIO(json.dumps(document).encode()))

    assert hooks.emit("a", ["a"]).warnings
    assert hooks.emit("a", ["a", "b"]).warnings == []


@pytest.mark.parametrize(
    ("header", "declaration", "is_enforced"),
    [
        ({"openapi": "3.0.3"}, {}, False),
        ({"openapi": 3.0}, {}, False),
        ({"swagger": "2.0"}, {}, False),
        ({"openapi": "3.1.0"}, {}, True),
        ({"openapi": "3.2.0"}, {}, True),
        ({"openapi": "3.1.0", "jsonSchemaDialect": DRAFT_7["$schema"]}, {}, False),
        ({"openapi": "3.1.0"}, DRAFT_7, False),
        ({"openapi": "3.1.0", "jsonSchemaDialect": DRAFT_7["$schema"]}, DRAFT_2020, True),
    ],
)
def test_imported_ref_siblings_follow_the_dialect(hooks, header, declaration, is_enforced):
    data = {"properties": {"name": {"$ref": "#/text", "maxLength": 1, "description": "The name."}}}
    envelope = declaration | {"properties": {"type": {"const": "a"}, "data": data}}
    import_schema(hooks, {"$ref": "#/envelope"}, envelope=envelope, text={"type": "string"}, **header)

    assert bool(hooks.emit("a", {"name": "long"}).warnings) == is_enforced
    assert hooks.emit("a", {"name": 1}).warnings
    assert b"The name." in bytes(hooks.types.show("a").schema)


def test_openapi_3_0_applies_nullable_sibling_of_ref(hooks):
    import_schema(hooks, {"$ref": "#/text", "nullable": True}, text={"type": "string"}, openapi="3.0.3")

    assert hooks.emit("a", b"null").warnings == []


def test_unsupported_dialect_is_reported(hooks):
    with pytest.raises(InvalidInput, match="draft-03"):
        hooks.types.add("a", schema={"$schema": "http://json-schema.org/draft-03/schema#"})
    with pytest.raises(InvalidInput, match="prefixItems"):
        hooks.types.add("a", schema={"items": [{}]})
    [change] = import_schema(hooks, {"type": "string"}, jsonSchemaDialect="urn:custom")
    assert "'urn:custom'" in change.warnings[0]
