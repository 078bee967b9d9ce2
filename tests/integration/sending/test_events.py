"""Emitting (routing, idempotency keys and sequences) and querying events."""

from datetime import UTC, date, datetime, timedelta

import pytest

from hookctl import KeyConflict
from support.sending import get_error_output

URL = "http://127.0.0.1:9/hooks"  # never connected to


def test_emit_creates_one_delivery_per_matching_endpoint_in_account(hooks):
    patterns = ["*", "invoice.*", "invoice.paid,invoice.*", "*.pai?", "invoice", "Invoice.*", "user.*", "invoice_paid"]
    endpoint_ids = [hooks.endpoints.create(URL, events=pattern).id for pattern in patterns]
    hooks.endpoints.create(URL, account="acme")

    event = hooks.emit("invoice.paid")

    assert [hooks.deliveries.show(delivery).endpoint for delivery in event.deliveries] == endpoint_ids[:4]
    hooks.endpoints.update(endpoint_ids[0], events="user.*")
    assert len(hooks.emit("invoice.paid").deliveries) == 3


def test_emit_warns_when_no_endpoint_matches_or_match_is_disabled(cli):
    cli("endpoints", "create", URL, "--events", "invoice.*", "--name", "billing")

    assert cli("emit", "invoice.paid").stderr == ""
    assert "No endpoint" in cli("emit", "user.created", "--json").stderr
    assert "No endpoint" in cli("emit", "--file", "-", input='{"type": "user.created"}').stderr
    cli("endpoints", "disable", "billing")
    assert "disabled" in cli("emit", "invoice.paid").stderr
    assert "disabled" in cli("emit", "--file", "-", input='{"type": "invoice.paid"}').stderr


def test_same_idempotency_key_and_content_returns_original_event(db, cli):
    cli("endpoints", "create", URL)
    emit_arguments = ("emit", "invoice.paid", "--resource", "inv_7", "--key", "inv_7:paid", "--data")

    first = cli.run_json(*emit_arguments, '{"total":4200}')

    assert first.items() >= {"account": "default", "sequence": 1, "duplicate": False}.items()
    assert cli.run_json(*emit_arguments, '{ "total": 4200 }') == first | {"duplicate": True}
    assert [delivery["id"] for delivery in cli.run_json("deliveries", "list")] == first["deliveries"]


def test_same_idempotency_key_with_different_content_conflicts_within_account(hooks):
    event = {"type": "invoice.paid", "data": {"total": 1}, "resource": "inv_7", "key": "k"}
    hooks.emit(**event)

    for change in {"type": "invoice.void"}, {"data": {"total": 2}}, {"resource": "inv_8"}, {"resource": None}:
        with pytest.raises(KeyConflict, match="'k'"):
            hooks.emit(**event | change)

    assert not hooks.emit(**event, account="acme").duplicate
    assert hooks.emit("invoice.paid").sequence == 2


def test_idempotency_key_and_sequence_survive_pruning(timed_hooks, clock):
    first = timed_hooks.emit("a", key="k")
    clock.advance_time(2 * 86400)

    timed_hooks.prune(older_than="1d")

    assert timed_hooks.events.list() == []
    duplicate = timed_hooks.emit("a", key="k")
    assert (duplicate.id, duplicate.duplicate, timed_hooks.emit("a").sequence) == (first.id, True, 2)
    with pytest.raises(KeyConflict):
        timed_hooks.emit("b", key="k")


def test_sequence_increments_per_account(hooks):
    emitted = hooks.emit_many(
        {"type": "a", "account": account, "key": key} for account, key in ["x1", "y1", "x2", "x2", "x3"]
    )

    assert [(event.sequence, event.duplicate) for event in emitted] == [(1, 0), (1, 0), (2, 0), (2, 1), (3, 0)]


@pytest.mark.sqlite_only
def test_ids_are_prefixed_and_sort_by_creation_time(timed_hooks, clock):
    rows = []
    for elapsed_seconds in 0, 0, 0.001, 86400 * 3650:
        clock.advance_time(elapsed_seconds)
        endpoint = timed_hooks.endpoints.create(URL)
        event = timed_hooks.emit("a")
        rows.append((endpoint.id, event.id, event.deliveries[0]))

    for prefix, ids in zip(["ep_", "evt_", "msg_"], zip(*rows, strict=True), strict=True):
        assert list(ids) == sorted(set(ids)) and all(record_id.startswith(prefix) for record_id in ids)


def test_labels_are_limited_to_255_characters(hooks, cli):
    max_length_labels = dict.fromkeys(["account", "resource", "key"], "🙂" * 255)

    assert hooks.events.show(hooks.emit("🙂" * 255, **max_length_labels).id).key == "🙂" * 255

    assert "255" in get_error_output(cli("emit", "x" * 256, code=1))
    for label in max_length_labels:
        assert "255" in get_error_output(cli("emit", "a", f"--{label}", "x" * 256, code=1))
        assert "empty" in get_error_output(
            cli("emit", "a", f"--{label}", "", code=1)
        )  # as from an unset shell variable


def test_events_are_listed_newest_first_and_filtered(timed_hooks, clock, cli):
    clock.now = datetime(2021, 3, 1, 12, tzinfo=UTC).timestamp()
    for name, account, resource in ("a", "acme", "r1"), ("b", "acme", "r2"), ("a", "other", "r1"):
        timed_hooks.emit(name, account=account, resource=resource, key=str(len(timed_hooks.events.list())))
        clock.advance_time(86400)

    def list_keys(*filters):
        return "".join(event["key"] for event in cli.run_json("events", "list", *filters))

    assert (list_keys(), list_keys("--limit", 2)) == ("210", "21")
    assert (list_keys("--account", "acme"), list_keys("--type", "a"), list_keys("--resource", "r2")) == (
        "10",
        "20",
        "1",
    )
    assert (list_keys("--since", "2021-03-02"), list_keys("--until", "2021-03-02")) == ("21", "0")
    assert list_keys("--since", "2021-03-02T12:00:00Z", "--until", "2021-03-02T17:30:00+05:30") == "1"
    assert (list_keys("--since", "1h 30m"), list_keys("--until", "7d")) == ("", "210")
    for since in "49h", timedelta(hours=49), date(2021, 3, 2), datetime(2021, 3, 2, tzinfo=UTC):
        assert [event.key for event in timed_hooks.events.list(since=since)] == ["2", "1"]


def test_show_prints_verbatim_data_and_deliveries(db, cli):
    cli("endpoints", "create", URL)
    event = cli.run_json("emit", "invoice.paid", "--data", '{"p": 19.90}')

    for format_options in [], ["--json"]:
        output = cli("events", "show", event["id"], *format_options).stdout
        assert '{"p":19.90}' in output and event["deliveries"][0] in output


def test_send_delivers_existing_event_to_endpoint_created_later(db, cli, hooks, receiver):
    first = hooks.emit("invoice.paid")
    second = hooks.emit("invoice.paid")
    hooks.endpoints.create(receiver.url, name="late", events="user.*")

    deliveries = cli.run_json("events", "send", first.id, second.id, "--endpoint", "late")
    hooks.deliver()

    assert [(delivery["event"], delivery["replay_of"]) for delivery in deliveries] == [
        (first.id, None),
        (second.id, None),
    ]
    assert sorted((request.id, request.json["sequence"]) for request in receiver.requests) == [
        (deliveries[0]["id"], 1),
        (deliveries[1]["id"], 2),
    ]


def test_send_rejects_other_account_and_existing_delivery(db, cli, hooks):
    unrouted_event = hooks.emit("a")
    other_account_event = hooks.emit("a", account="acme")
    hooks.endpoints.create(URL, name="late")
    routed_event = hooks.emit("a")

    assert other_account_event.id in get_error_output(
        cli("events", "send", unrouted_event.id, other_account_event.id, "--endpoint", "late", code=1)
    )
    assert "deliveries replay" in get_error_output(
        cli("events", "send", unrouted_event.id, routed_event.id, "--endpoint", "late", code=1)
    )
    assert hooks.deliveries.count() == 1
