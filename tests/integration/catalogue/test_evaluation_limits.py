"""A schema's memory use, evaluation time and compile errors never block an emit."""

import json
import subprocess
import sys

import msgspec
import pytest

from hookctl import EventType, InvalidInput
from hookctl.store import catalogue
from hookctl.store.db.database import Database

ITEM = {"required": [f"field_{index}" for index in range(10)]}
ITEMS = {"type": "array", "items": {"$ref": "#/$defs/item"}}
EMIT_PROGRAM = """
import json, resource, hookctl
hooks = hookctl.Hookctl()
hooks.emit("a", {"items": [{}]})
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
warnings = hooks.emit("a", b'{"items":[%b{}]}' % (b"{}," * 40_000)).warnings
print(json.dumps([warnings, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before]))
"""


def store_unvalidated_schema(db, schema):
    """Store `schema` as a process with another version of hookctl or jsonschema-rs could have."""
    catalogue.save_types(Database(db), [EventType("a", None, msgspec.Raw(json.dumps(schema)), msgspec.Raw(b"null"))])


def build_cyclic_schema(definition_count, **keywords):
    references = [{"$ref": f"#/$defs/{index}"} for index in range(definition_count)]
    definitions = {
        str(index): {"anyOf": references[:index] + references[index + 1 :], **keywords}
        for index in range(definition_count)
    }
    return {"$ref": "#/$defs/0", "$defs": definitions}


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("schema", "expected_text"),
    [
        ({"anyOf": [ITEMS, {"type": "null"}]}, "data.items[0].field_0 is required"),
        ({"oneOf": [{"type": "array", "items": ITEM}, {"type": "null"}]}, "data.items[0].field_0 is required"),
        ({"anyOf": [{"items": ITEM}, {"maxItems": 0}]}, "data.items is not valid under any"),
    ],
)
def test_invalid_items_under_alternatives_use_bounded_memory(hooks, schema, expected_text):
    hooks.types.add("a", schema={"properties": {"items": schema}, "$defs": {"item": ITEM}})

    result = subprocess.run([sys.executable, "-c", EMIT_PROGRAM], capture_output=True, check=True)

    [warning], growth_kib = json.loads(result.stdout)
    assert expected_text in warning
    assert growth_kib < 50_000


@pytest.mark.sqlite_only
def test_violation_is_located_through_recursive_nullable_references(hooks):
    parent = {"anyOf": [{"$ref": "#"}, {"type": "null"}]}
    hooks.types.add("a", schema={"type": "object", "properties": {"p": parent, "n": {"type": "integer"}}})
    data = {"n": "text"}
    for _ in range(60):
        data = {"p": data}

    assert f"data{'.p' * 60}.n is not of type" in hooks.emit("a", data).warnings[0]


@pytest.mark.sqlite_only
def test_reference_cycles_count_towards_the_evaluation_limit(hooks):
    hooks.types.add("a", schema=build_cyclic_schema(12))
    hooks.types.add("a", schema=build_cyclic_schema(3, unevaluatedProperties=False))
    for definition_count in 6, 40:
        with pytest.raises(InvalidInput, match="limit of 100,000"):
            hooks.types.add("a", schema=build_cyclic_schema(definition_count, unevaluatedProperties=False))


@pytest.mark.parametrize("is_strict", [False, True])
@pytest.mark.parametrize(
    "schema", [{"pattern": "(?<=a)b"}, {"$ref": "#/missing"}, build_cyclic_schema(6, unevaluatedProperties=False)]
)
def test_stored_schema_that_does_not_compile_gives_a_warning(db, hooks, schema, is_strict):
    store_unvalidated_schema(db, schema)
    hooks.types.strict(is_strict)

    for _ in range(2):
        assert "the schema of 'a' cannot be compiled" in hooks.emit("a", {"n": 1}).warnings[0]

    assert len(hooks.events.list(account="default")) == 2
    [alert] = hooks.events.list(account="hookctl")
    assert (alert.type, alert.resource) == ("type.mismatch", "a")
    assert "webhooks" in hooks.types.export()


@pytest.mark.sqlite_only
@pytest.mark.parametrize("validated_event", ["03", "04"])
def test_stored_schema_that_violates_its_declared_draft_still_applies(db, hooks, validated_event):
    store_unvalidated_schema(
        db, {"$schema": f"http://json-schema.org/draft-{validated_event}/schema#", "exclusiveMinimum": 1}
    )

    assert hooks.emit("a", 2).warnings == []
    assert "does not fit" in hooks.emit("a", 1).warnings[0]


def test_mismatch_alert_has_the_event_type_as_its_resource(hooks):
    hooks.types.add("a", schema=False)
    hooks.emit_many([{"type": "a"}, {"type": "unknown"}])

    assert {alert.resource for alert in hooks.events.list(account="hookctl")} == {"a", "unknown"}
