"""The `at` parameter, which sets an event's timestamp."""

import json
from datetime import UTC, date, datetime, timedelta, timezone

import pytest
import sqlalchemy as sa

from hookctl import InvalidInput
from hookctl.sqlalchemy import Outbox
from support.sending import get_error_output

AT = "2020-03-04T13:36:00.123+02:00"
EXPECTED_TIMESTAMP = "2020-03-04T11:36:00.123Z"


def test_every_emit_interface_uses_at_as_timestamp(api, cli, hooks, receiver):
    hooks.endpoints.create(receiver.url)
    event = {"type": "a.b", "at": AT}

    cli("emit", "a.b", "--at", AT)
    cli("emit", "--file", "-", input=json.dumps(event))
    hooks.emit("a.b", at=datetime(2020, 3, 4, 6, 36, 0, 123000, timezone(timedelta(hours=-5))))
    hooks.emit_many([event])
    api.post("/webhooks/events", json=event)
    api.post("/webhooks/events", json=[event])
    hooks.deliver()

    assert [request.json["timestamp"] for request in receiver.requests] == [EXPECTED_TIMESTAMP] * 6
    assert {event.timestamp for event in hooks.events.list()} == {datetime.fromisoformat(EXPECTED_TIMESTAMP)}


@pytest.mark.parametrize("at", ["0001-01-01T00:00:00.001Z", "1969-12-31T23:59:59.123Z"])
def test_at_does_not_affect_idempotency_ordering_or_retention(db, cli, hooks, receiver, at):
    hooks.endpoints.create(receiver.url)
    emitted = [hooks.emit("a"), hooks.emit("a", key="k", at=at), hooks.emit("a", at=None)]

    assert hooks.emit("a", key="k", at=date(2001, 1, 1)).duplicate and hooks.emit("a", key="k").duplicate
    assert hooks.deliver().delivered == 3
    assert [request.json["timestamp"] for request in receiver.requests].count(at) == 1
    cli("prune", "--older-than", "1d")
    assert [event.id for event in hooks.events.list(since="1h")] == [event.id for event in emitted[::-1]]
    assert hooks.events.list(until="1h") == []
    output = cli("events", "show", emitted[1].id).stdout
    assert "Happened" in output and at[3:10] in output and at[3:10] in cli("events", "list").stdout
    assert "Happened" not in cli("events", "show", emitted[0].id).stdout


@pytest.mark.sqlite_only
def test_duration_is_subtracted_from_current_time(timed_hooks, clock):
    event = timed_hooks.events.show(timed_hooks.emit("a", at="2h").id)

    assert event.timestamp == datetime.fromtimestamp(clock() - 7200, UTC)


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("at", "expected_message", "exit_code"),
    [
        ("0001-01-01T00:00:00+02:00", "years 1 to 9999", 1),
        ("9999-12-31T23:59:59-02:00", "years 1 to 9999", 1),
        ("9999-01-01", "more than a day in the future", 1),
        ("0000-01-01", "year", 2),
        ("12027-01-01", "not a time", 2),
        ("", "not a time", 2),
    ],
)
def test_invalid_time_is_rejected_by_api_and_cli(api, cli, hooks, at, expected_message, exit_code):
    response = api.post("/webhooks/events", json={"type": "a", "at": at})
    file_error = get_error_output(cli("emit", "--file", "-", input=json.dumps({"type": "a", "at": at}), code=1))

    assert response.status_code == 400 and expected_message in response.json()["detail"]
    assert expected_message in get_error_output(cli("emit", "a", "--at", at, code=exit_code))
    assert expected_message in file_error and "line 1" in file_error
    assert hooks.events.list() == []


@pytest.mark.sqlite_only
def test_ambiguous_time_is_rejected(cli, hooks):
    with pytest.raises(InvalidInput, match="no time zone"):
        hooks.emit("a", at=datetime.fromisoformat("2020-01-01T00:00"))
    with pytest.raises(InvalidInput, match=r"event 1: .* not a time"):
        hooks.emit_many([{"type": "a", "at": 1_700_000_000}])
    assert "--file can be combined only with" in get_error_output(cli("emit", "--file", "-", "--at", AT, code=2))


@pytest.mark.sqlite_only
def test_future_time_is_limited_to_one_day(hooks):
    now = datetime.now(UTC)
    hooks.emit("a", at=now + timedelta(hours=23))
    for emit in hooks.emit, Outbox(sa.MetaData()).insert:
        with pytest.raises(InvalidInput, match="more than a day in the future") as raised:
            emit("a", at=now + timedelta(hours=25))
        assert raised.value.field == "at"


@pytest.mark.sqlite_only
def test_outbox_row_may_have_future_time(cli, hooks, receiver, tmp_path):
    hooks.endpoints.create(receiver.url)
    outbox = Outbox(sa.MetaData())
    engine = sa.create_engine(f"sqlite:///{tmp_path / 'app.db'}")
    with engine.begin() as connection:
        outbox.table.create(connection)
        connection.execute(outbox.insert("a"))
        connection.execute(outbox.table.update().values(created_at=datetime(2999, 1, 1, tzinfo=UTC)))
    engine.dispose()

    cli("deliver", "--outbox", tmp_path / "app.db")

    assert [request.json["timestamp"] for request in receiver.requests] == ["2999-01-01T00:00:00.000Z"]
