"""OpenAPI import and export of the event catalogue."""

import io
import json
from pathlib import Path

import pytest
import yaml
from openapi_spec_validator import OpenAPIV31SpecValidator

from hookctl import InvalidInput

SHOP_PATH = Path(__file__).with_name("shop.yaml")


def build_document(schema, **components):
    body = {"content": {"application/json": {"schema": schema}}}
    return json.dumps({"webhooks": {"fine": {"post": {}}, "a": {"post": {"requestBody": body}}}} | components)


def test_import_converts_schemas_and_examples_of_openapi_file(hooks):
    changes = {change.name: change for change in hooks.types.import_(SHOP_PATH)}

    assert [name for name, change in changes.items() if change.envelope] == ["order.paid"]
    assert "example is omitted" in changes["category.moved"].warnings[0]
    assert "linear time" in changes["file.uploaded"].warnings[0]
    assert hooks.types.example("order.paid") == b'{"total":10.50,"day":"2024-05-01","country":"NO","note":null}'
    assert b"a.pdf" in hooks.types.example("file.uploaded")
    assert not hooks.emit("order.paid", {"total": 1, "country": None, "category": None}).warnings
    assert hooks.emit("order.paid", {"total": 0}).warnings
    [warning] = hooks.emit("order.paid", {"total": 1, "category": {"name": ["private"]}}).warnings
    assert "data.category.name is not of type" in warning and "private" not in warning
    assert "data.parent.parent.name" in hooks.emit("category.moved", {"parent": {"parent": {"name": 1}}}).warnings[0]


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("other_properties", "is_envelope"),
    [
        ({"type": {"enum": ["a", "b"]}, "region": {}, "shard": {}}, True),
        ({"type": {}, "timestamp": {}}, True),
        ({"type": {"enum": ["pdf", "png"]}, "name": {}}, False),
        ({"id": {}}, False),
    ],
)
def test_import_distinguishes_envelope_from_payload_with_data_field(hooks, other_properties, is_envelope):
    hooks.types.import_(
        io.BytesIO(build_document({"properties": other_properties | {"data": {"required": ["n"]}}}).encode())
    )
    assert bool(hooks.emit("a", {}).warnings) == is_envelope


def test_import_dry_run_changes_nothing_and_prune_deletes_missing_types(hooks, cli):
    hooks.types.add("old")
    assert "4 to create, 0 to update, 1 to delete" in cli("types", "import", SHOP_PATH, "--dry-run", "--prune").stdout
    assert hooks.types.names() == ["old"]
    assert "4 created, 0 updated, 0 deleted" in cli("types", "import", SHOP_PATH).stdout
    assert "1 deleted, 4 unchanged" in cli("types", "import", SHOP_PATH, "--prune").stdout


@pytest.mark.parametrize("format_options", [[], ["--json"]])
def test_export_is_valid_openapi_and_round_trips(hooks, cli, format_options):
    hooks.types.import_(SHOP_PATH)
    tree = {"$id": "urn:tree", "$defs": {"n": {"items": {"$ref": "#"}}}, "$ref": "#/$defs/n", "examples": [[]]}
    hooks.types.add("a/b c", schema=tree, description="no\n1e3 ")
    hooks.types.add("a_b_c", schema={"const": {"$ref": "x"}, "nullable": True}, example={"$ref": "x"})
    hooks.types.add("true", schema={}, example=b'["1e3","no","2024-01-01","1e999",1.10,1e-7,"",{"<<":{}}]')
    original_types = hooks.types.list()
    text = cli("types", "export", *format_options).stdout

    OpenAPIV31SpecValidator(yaml.safe_load(text)).validate()
    for event_type in original_types:
        hooks.types.remove(event_type.name)
    hooks.types.import_(io.BytesIO(text.encode()))
    assert hooks.types.list() == original_types


@pytest.mark.sqlite_only
def test_invalid_document_is_rejected_atomically(hooks, receiver):
    alias_bomb = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
    for text, expected_message in [
        ("", "no `webhooks`"),
        ("webhooks: [", "not valid YAML"),
        ('{"webhooks": {},}', "not valid JSON"),
        ("webhooks: &a {a: *a}", "contains itself"),
        ("webhooks: {}\n---\nwebhooks: {}", "line 2: a second document"),
        ("a: " + "[" * 300, "nested too deep"),
        (build_document([{"$ref": "#/x"}], x={}), "must be a JSON object"),
        (alias_bomb, "too large"),
        (build_document({"$ref": receiver.url}), "webhook 'a'.*nothing is fetched"),
        (build_document({"items": {"$ref": "#/gone"}}), "does not resolve inside the file"),
        (build_document({"type": 7}), "schema is not valid"),
    ]:
        with pytest.raises(InvalidInput, match=expected_message):
            hooks.types.import_(io.BytesIO(text.encode()))
    assert hooks.types.list() == [] and not receiver.requests


@pytest.mark.sqlite_only
def test_import_accepts_overlapping_alternatives_that_inherit_from_parent(hooks):
    card, bank = ({"allOf": [{"$ref": "#/payment"}, {"required": [field]}]} for field in ("last4", "iban"))
    payment = {"oneOf": [{"$ref": "#/card"}, {"$ref": "#/bank"}], "discriminator": {"propertyName": "kind"}}
    hooks.types.import_(
        io.BytesIO(build_document({"$ref": "#/payment"}, payment=payment, card=card, bank=bank).encode())
    )
    assert not hooks.emit("a", {"kind": "bank", "iban": "x", "last4": "1234"}).warnings
    assert hooks.emit("a", {"kind": "bank"}).warnings


@pytest.mark.sqlite_only
def test_shared_alternatives_are_accepted_up_to_evaluation_limit(hooks):
    def build_exponential_document(depth):
        chain = {f"s{n + 1}": {"anyOf": [{"$ref": f"#/s{n}"}] * 2} for n in range(depth)}
        return io.BytesIO(build_document({"$ref": f"#/s{depth}"}, **chain, s0={"properties": {"n": {}}}).encode())

    hooks.types.import_(build_exponential_document(14))
    assert not hooks.emit("a", {"n": 1}).warnings
    with pytest.raises(InvalidInput, match="limit of 100,000 schemas"):
        hooks.types.import_(build_exponential_document(40))


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("depth", "build_link", "expected_message"),
    [
        (40, lambda reference: {"allOf": [reference], "not": reference}, "limit of 100,000"),
        (40, lambda reference: {"allOf": [reference], "unevaluatedProperties": False}, "limit of 100,000"),
        (3000, lambda reference: reference, "nested too deep"),
    ],
)
def test_evaluation_limit_applies_to_properties_of_added_schema(hooks, depth, build_link, expected_message):
    chain = {f"s{n}": build_link({"$ref": f"#/$defs/s{n + 1}"}) for n in range(depth)} | {f"s{depth}": {}}
    with pytest.raises(InvalidInput, match=expected_message):
        hooks.types.add("a", schema={"properties": {"n": {"$ref": "#/$defs/s0"}}, "$defs": chain})


@pytest.mark.sqlite_only
def test_200_inheriting_alternatives_are_within_evaluation_limit(hooks):
    alternatives = {f"k{n}": {"allOf": [{"$ref": "#/parent"}, {"required": [f"f{n}"]}]} for n in range(200)}
    parent = {"anyOf": [{"$ref": f"#/{name}"} for name in alternatives]}
    hooks.types.import_(io.BytesIO(build_document({"$ref": "#/parent"}, parent=parent, **alternatives).encode()))
    assert not hooks.emit("a", {"f150": 1}).warnings


@pytest.mark.sqlite_only
def test_import_accepts_yaml_anchor_and_alias_as_key(hooks):
    schema = "{properties: {&id id: {}}, required: [*id, &n name], dependentRequired: {*n : [*id]}}"
    text = "webhooks: {a: {post: {requestBody: {content: {application/json: {schema: SCHEMA}}}}}}"
    hooks.types.import_(io.BytesIO(text.replace("SCHEMA", schema).encode()))
    imported_schema = json.loads(bytes(hooks.types.list()[0].schema))
    assert imported_schema == {
        "properties": {"id": {}},
        "required": ["id", "name"],
        "dependentRequired": {"name": ["id"]},
    }


@pytest.mark.sqlite_only
def test_import_accepts_legacy_tuples_and_pattern_properties(hooks):
    pair = {"items": [{"type": "string"}], "additionalItems": False}
    schema = {"properties": {"pair": pair}, "patternProperties": {"^(?!x-)": {}}, "additionalProperties": False}
    _, change = hooks.types.import_(io.BytesIO(build_document(schema).encode()))
    assert "linear time" in change.warnings[0]
    assert not hooks.emit("a", {"pair": ["a"], "other": 1}).warnings
    assert hooks.emit("a", {"pair": ["a", "b"]}).warnings


@pytest.mark.sqlite_only
def test_export_quotes_strings_that_resemble_other_yaml_types(hooks):
    texts = ["no", "TRUE", "~", "", "1e999", "-.5", "012", "12:30", "2027-01-31", "<<", " a\nb "]
    example = {"<<": {"1": texts}, "values": [1, 0.5, True, None, [], {}]}
    original_type = hooks.types.add("a", example=example)
    text = hooks.types.export()

    assert yaml.safe_load(text) == json.loads(hooks.types.export(as_json=True))
    hooks.types.import_(io.BytesIO(text.encode()))
    assert hooks.types.show("a") == original_type


@pytest.mark.sqlite_only
def test_import_replaces_non_object_defs_with_referenced_schemas(hooks):
    hooks.types.import_(io.BytesIO(build_document({"$ref": "#/x", "$defs": []}, x={"type": "string"}).encode()))
    assert json.loads(bytes(hooks.types.show("a").schema))["$defs"] == {"x": {"type": "string"}}
