"""The results that callers receive when the store becomes unavailable during an operation."""

from contextlib import contextmanager

import pytest

from hookctl.core.errors import StoreUnavailable
from hookctl.core.events.event import validate_event
from hookctl.store.db.database import Database
from support.faults import Relay, hold_write_lock
from support.store_config import set_default_store_config


@pytest.fixture
def fail_store_after_commit(monkeypatch):
    """Return a function that makes the store unavailable after the next commit, and returns an undo function."""

    def install_fault():
        lease_connection = Database._lease_connection
        commits = []

        def lease_until_first_commit(self, **options):
            if not self.in_transaction:
                if commits:
                    raise StoreUnavailable("store unavailable")
                with lease_connection(self, **options) as connection:
                    yield connection
                commits.extend([True] * options["write"])
            else:
                with lease_connection(self, **options) as connection:
                    yield connection

        monkeypatch.setattr(Database, "_lease_connection", contextmanager(lease_until_first_commit))
        return lambda: monkeypatch.setattr(Database, "_lease_connection", lease_connection)

    return install_fault


def test_each_request_in_group_commit_gets_its_own_result(hooks, fail_store_after_commit):
    hooks.emit("first", key="3")
    restore_store = fail_store_after_commit()

    results = hooks.emit_each([[validate_event("a", b"{}", key=str(n))] for n in range(4)])

    restore_store()
    assert [type(result) for result in results] == [list, list, StoreUnavailable, StoreUnavailable]
    assert [event.id for event in hooks.events.list(type="a")] == [results[1][0].id, results[0][0].id]


@pytest.mark.parametrize("method_name", ["update", "enable", "disable", "rotate_secret", "expire_secrets"])
def test_committed_change_is_not_reported_as_failed(hooks, receiver, fail_store_after_commit, method_name):
    endpoint = hooks.endpoints.create(receiver.url)
    fail_store_after_commit()

    assert getattr(hooks.endpoints, method_name)(endpoint.id).id == endpoint.id


@pytest.mark.sqlite_only
def test_health_check_fails_while_store_is_write_locked(db, api):
    with hold_write_lock(db):
        assert [api.get(path).status_code for path in ("/health", "/webhooks/events")] == [503, 200]

    assert api.get("/health").json() == {"status": "ok"}


@pytest.mark.postgres_only
def test_api_reports_commit_in_doubt(db, hooks, start_api, monkeypatch):
    set_default_store_config(monkeypatch, commit_lookup_timeout_seconds=0)
    with Relay(db) as relay:
        api = start_api(store=relay.url)()
        relay.lose_commit(b"hookctl.events", committed=True)

        response = api.post("/webhooks/events", json={"type": "a"})

    assert response.status_code == 503 and "may or may not" in response.json()["detail"]
    assert "retry-after" not in response.headers and len(hooks.events.list()) == 1
