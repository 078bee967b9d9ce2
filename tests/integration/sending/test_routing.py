"""Event type patterns, which are matched outside the account lock."""

import io

import pytest

from hookctl import Hookctl
from hookctl.core.events.event import ValidatedEvent
from hookctl.core.events.routing import Subscription
from hookctl.store import outbox_links
from hookctl.store.db.database import Database
from hookctl.store.queue import ingestion

URL = "http://127.0.0.1:9/hooks"  # never connected to


def test_worst_case_patterns_are_matched_without_regex_compilation(hooks, monkeypatch):
    for suffix in "abc":
        hooks.endpoints.create(URL, events=[f"{'*?' * 120}{index}{suffix}" for index in range(1000)])
    monkeypatch.setattr("fnmatch.translate", None)

    assert hooks.emit("invoice.paid").deliveries == []
    assert len(hooks.emit("x" * 200 + "999b").deliveries) == 1


def patch_type_matcher(monkeypatch, action):
    matches_type = Subscription.matches_type
    monkeypatch.setattr(Subscription, "matches_type", lambda self, event: (action(), matches_type(self, event))[1])


@pytest.mark.parametrize("mode", ["emit", "outbox", "import"])
def test_patterns_are_matched_outside_account_lock(db, hooks, monkeypatch, mode):
    endpoint = hooks.endpoints.create(URL, events="a.*")
    hooks.emit("a.b")
    hooks.endpoints.update(endpoint.id, events="b.*")
    database = Database(db)
    other_database = Database(db, lock_timeout=0.1)
    validated_events = [ValidatedEvent("b.c", b"{}", "default")]
    locked_accounts = []

    def lock_accounts():
        with other_database.write() as connection:
            locked_accounts.extend(connection.fetch_column("SELECT name FROM accounts FOR UPDATE"))

    patch_type_matcher(monkeypatch, lock_accounts)
    if mode == "emit":
        ingestion.emit_events(database, validated_events)
    elif mode == "outbox":
        outbox_links.emit_and_link(database, "source", [("1", validated_events[0])])
    else:
        hooks.emit_file(io.BytesIO(b'{"type": "b.c"}'))

    assert set(locked_accounts) == {"default"} and len(hooks.deliveries.list(type="b.c")) == 1


@pytest.mark.parametrize("change_count", [1, 2])
def test_endpoint_created_during_matching_receives_event(hooks, monkeypatch, change_count):
    hooks.endpoints.create(URL)
    hooks.emit("a.b")
    remaining_indexes = list(range(change_count))
    patch_type_matcher(
        monkeypatch, lambda: remaining_indexes and hooks.endpoints.create(URL, name=f"e{remaining_indexes.pop()}")
    )

    event = hooks.emit("b.c")

    assert (len(event.deliveries), event.sequence) == (1 + change_count, 2)


def test_continuously_changing_endpoints_are_matched_outside_account_lock(db, hooks, monkeypatch):
    updated_endpoint = hooks.endpoints.create(URL)
    deleted_endpoint = hooks.endpoints.create(URL)
    hooks.emit("a.b")
    updates = []

    def change_endpoints():
        updates.append(other_client.endpoints.update(updated_endpoint.id, name=f"e{len(updates)}"))
        if len(updates) == 3:
            other_client.endpoints.delete(deleted_endpoint.id)

    with Hookctl(db, lock_timeout="100ms") as other_client:
        patch_type_matcher(monkeypatch, change_endpoints)
        hooks.emit("b.c")

    assert [delivery.endpoint for delivery in hooks.deliveries.list(type="b.c")] == [updated_endpoint.id]
