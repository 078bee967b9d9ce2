"""The `types` commands, and schema validation of emitted events."""

import io
import json
import os
import subprocess
import sys

import pytest

from hookctl import Hookctl, InvalidInput, NotFound
from hookctl.core.catalogue.schemas import Schema
from support.manual import find_code_blocks, parse_commands

ORDER_SCHEMA = {"type": "object", "required": ["total"], "properties": {"total": {"type": "integer"}}}


@pytest.fixture
def order_type(hooks):
    hooks.types.add("order.paid", description="It was paid.", schema=ORDER_SCHEMA, example={"total": 1})


def list_alert_data(hooks):
    return [
        json.loads(bytes(hooks.events.show(event.id).data)) for event in hooks.events.list(account="hookctl", limit=0)
    ]


def encode_json_lines(*events):
    return io.BytesIO("\n".join(map(json.dumps, events)).encode())


def test_cli_adds_updates_and_removes_type(db, cli):
    cli("types", "add", "a.b", "--schema", json.dumps(ORDER_SCHEMA), "--example", '{"total": 1, "rate": 1.10}')
    cli("types", "add", "a.b", "--description", "One\ntwo")
    assert cli("types", "list").stdout == "a.b\tyes\tyes\tOne\n"
    assert '"rate":1.10' in cli("types", "show", "a.b").stdout
    assert cli.run_json("types", "show", "a.b")["schema"] == ORDER_SCHEMA
    assert "did you mean 'a.b'" in cli("types", "show", "A.b", code=1).stderr
    cli("types", "strict", "on")
    cli("types", "remove", "a.b", "--dry-run")
    cli("types", "remove", "a.b", code=2)
    cli("types", "remove", "a.b", "--yes")
    assert cli.run_json("types", "list") == [] and cli.run_json("emit", "x")["warnings"] == []


@pytest.mark.sqlite_only
def test_invalid_schema_or_example_is_rejected(hooks, receiver, tmp_path):
    (schema_path := tmp_path / "schema.json").write_text("{}")
    for options, expected_message in [
        ({"schema": {"$ref": receiver.url}}, "nothing is fetched"),
        ({"schema": {"items": {"$ref": schema_path.as_uri()}}}, "nothing is fetched"),
        ({"schema": {"$dynamicRef": receiver.url}}, "not valid"),
        ({"schema": {"$schema": receiver.url}}, "not valid"),
        ({"schema": {"$ref": "#/$defs/gone"}}, "not valid"),
        ({"schema": {"pattern": "(a)\\1"}}, "back-reference"),
        ({"schema": {"type": "text"}}, "schema.type"),
        ({"schema": "{}"}, "must be a JSON object"),
        ({"schema": ORDER_SCHEMA, "example": {}}, "data.total is required"),
    ]:
        with pytest.raises(InvalidInput, match=expected_message):
            hooks.types.add("a.b", **options)
    assert hooks.types.list() == [] and not receiver.requests


@pytest.mark.sqlite_only
def test_validation_handles_backtracking_pattern_and_huge_numbers(hooks):
    hooks.types.add("a", schema={"pattern": "^(a+)+$", "maximum": 5})
    assert hooks.emit("a", "a" * 100_000 + "!").warnings
    assert "maximum" in hooks.emit("a", b"1e400").warnings[0] and hooks.emit("a", b"9" * 5000).warnings


def test_mismatched_event_is_delivered_with_warning(order_type, hooks, receiver, cli):
    hooks.endpoints.create(receiver.url)
    assert hooks.emit("order.paid", {"total": 1}).warnings == []
    assert "did you mean 'order.paid'" in cli("emit", "order.piad").stderr
    assert "data.total is not of type" in hooks.emit("order.paid", {"total": "x"}).warnings[0]
    summary = hooks.emit_file(
        encode_json_lines({"type": "order.paid"}, {"type": "order.paid", "data": {"total": 1}}, {"type": "x"})
    )
    assert (summary.emitted, summary.mismatched, len(summary.warnings)) == (3, 2, 2)
    assert hooks.deliver().delivered == 6


def test_mismatch_alerts_are_hourly_capped_and_omit_payload(timed_hooks, clock):
    hooks = timed_hooks
    hooks.types.add("a", schema={"additionalProperties": {"type": "integer"}})
    for _ in range(2):
        hooks.emit("a", {"private-key": "private-value"})
    [alert] = list_alert_data(hooks)
    assert alert["type"] == "a" and "private" not in str(alert)
    for start in 0, 100:
        hooks.emit_many({"type": f"wrong.{start + n}"} for n in range(100))
    assert len(list_alert_data(hooks)) == 1 + 20 + 1
    clock.advance_time(3601)
    hooks.emit("a", {"k": "v"})
    assert len(list_alert_data(hooks)) == 23


def test_strict_mode_rejects_mismatch_unless_event_is_duplicate(order_type, hooks):
    first = hooks.emit("order.paid", {}, key="k")
    hooks.types.strict(True)
    with pytest.raises(InvalidInput) as caught:
        hooks.emit("order.paid", {"total": "x"})
    assert (caught.value.code, caught.value.field) == ("schema_mismatch", "data.total")
    with pytest.raises(InvalidInput, match="line 2: the type 'x'"):
        hooks.emit_file(encode_json_lines({"type": "order.paid", "data": {"total": 1}}, {"type": "x"}))
    assert hooks.emit("order.paid", {}, key="k").id == first.id
    assert hooks.emit_file(encode_json_lines({"type": "order.paid", "key": "k"})).duplicates == 1
    assert len(hooks.events.list(account="default")) == 1


def test_strict_mode_does_not_reject_alerts(order_type, hooks, receiver):
    hooks.types.strict(True)
    hooks.endpoints.create(receiver.url)
    receiver.set_responses(410)
    hooks.emit("order.paid", {"total": 1})
    hooks.deliver()
    assert "endpoint.disabled" in [event.type for event in hooks.events.list(account="hookctl")]


def test_type_added_by_another_process_applies_immediately(order_type, hooks, spawn):
    assert hooks.emit("late").warnings
    assert spawn("types", "add", "late").wait() == 0
    assert not hooks.emit("late").warnings
    with hooks.atomic():
        hooks.types.add("later")
        assert not hooks.emit("later").warnings


@pytest.mark.sqlite_only
def test_schema_validation_runs_outside_write_lock(order_type, hooks, db, monkeypatch):
    find_violation = Schema.find_violation
    check_results = []

    def write_during_validation(self, data):
        with Hookctl(db, lock_timeout="1s") as other_client:
            check_results.append(other_client.check())
        return find_violation(self, data)

    monkeypatch.setattr(Schema, "find_violation", write_during_validation)
    hooks.emit("order.paid", {"total": 1})
    hooks.emit_file(encode_json_lines({"type": "order.paid"}))
    assert len(check_results) == 2


@pytest.mark.sqlite_only
def test_emit_without_catalogue_loads_neither_types_nor_validator(db):
    program = """if True:
        import sys, hookctl
        from hookctl.store import catalogue
        del catalogue.load_catalogue  # a call would raise, and so would a rename
        hookctl.Hookctl().emit("a")
        assert "jsonschema_rs" not in sys.modules"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_type_example_is_used_by_emit_and_endpoint_test(order_type, hooks, receiver, cli):
    endpoint = hooks.endpoints.create(receiver.url)
    cli("endpoints", "test", endpoint.id, "--type", "order.paid")
    cli("emit", "order.paid", "--example")
    hooks.deliver()
    assert [(request.json["type"], request.json["data"]) for request in receiver.requests] == [
        ("order.paid", {"total": 1})
    ] * 2
    with pytest.raises(NotFound):
        hooks.endpoints.test(endpoint.id, type="x")
    hooks.types.add("bare")
    assert "has no example" in cli("emit", "bare", "--example", code=1).stderr


def test_pattern_matching_no_type_produces_warning(order_type, hooks, cli):
    url = "https://example.com"
    assert "'orders.*' matches no" in cli("endpoints", "create", url, "--name", "a", "--events", "orders.*").stderr
    assert hooks.endpoints.update("a", events=["order.*"]).warnings == []
    assert hooks.endpoints.create(url, account="hookctl", events=["endpoint.*"]).warnings == []
    [change] = cli.run_json("apply", "-", input=f"endpoints: [{{name: b, url: '{url}', events: [order.payd]}}]")
    assert "did you mean 'order.paid'" in change["warnings"][0]


def test_apply_formats_suggestion_once_outside_transaction(order_type, hooks, monkeypatch):
    transaction_states = []
    monkeypatch.setattr(
        "hookctl.core.catalogue.types.format_suggestion",
        lambda *_: transaction_states.append(hooks._db.in_transaction) or "",
    )

    for path in "created", "updated":
        hooks.apply(io.BytesIO(b"endpoints: [{name: b, url: 'https://example.com/%b', events: x}]" % path.encode()))

    assert transaction_states == [False, False]


@pytest.mark.sqlite_only
def test_shell_completion_lists_type_names(order_type, cli):
    env = {"_HOOKCTL_COMPLETE": "complete_bash", "COMP_WORDS": "hookctl emit or", "COMP_CWORD": "2"}
    result = subprocess.run([sys.executable, "-m", "hookctl"], env=os.environ | env, capture_output=True, text=True)
    assert result.stdout.split() == ["order.paid"]


def test_catalogue_manual_example_runs(hooks, cli):
    for command in parse_commands(find_code_blocks("docs/catalogue.md", "sh")[0]):
        cli(*command)
    assert [event.type for event in hooks.events.list()] == ["order.paid"] and hooks.types.strict()


@pytest.mark.sqlite_only
def test_violation_in_nested_alternatives_is_reported_without_enumerating_branches(hooks):
    alternatives = [{"properties": {"child": {"$ref": "#/$defs/node"}}, "required": [name]} for name in ("a", "b")]
    fields = {"tree": {"$ref": "#/$defs/node"}, "version": {"const": 1}}
    hooks.types.add("a", schema={"properties": fields, "$defs": {"node": {"oneOf": alternatives}}})
    tree = {}
    for _ in range(22):
        tree = {"a": 1, "child": tree}
    assert "data.tree must fit exactly one" in hooks.emit("a", {"tree": tree}).warnings[0]
    assert hooks.emit("a", {"version": 2}).warnings[0].endswith("data.version must be 1")
