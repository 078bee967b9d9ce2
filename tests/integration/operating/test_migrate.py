"""`migrate`: moving a store from SQLite to PostgreSQL."""

import pytest
from standardwebhooks import Webhook

from hookctl import Hookctl, StoreError
from hookctl.store.db.cipher import generate_key
from support.network import wait_until
from support.receiver import Response
from support.store_config import set_store_config

pytestmark = pytest.mark.sqlite_only


def test_migrate_copies_all_data_and_source_rejects_writes(db, new_postgres, receiver, cli, monkeypatch):
    monkeypatch.setenv("HOOKCTL_KEY", generate_key())
    set_store_config(monkeypatch, transfer_chunk_rows=2)
    target = new_postgres()
    with Hookctl(db) as source_hooks, Hookctl(target) as target_hooks:
        receiver.set_responses(200, Response(404, body=b"\x00\xff"), 200)
        secret = source_hooks.endpoints.create(
            receiver.url, allow_network="private", headers={"X-A": "b"}, concurrency=1
        ).secret
        token = source_hooks.tokens.create(all_accounts=True).token
        first_event = source_hooks.emit("a.b", b'{"z":1.10,"a":"\\u0000\\t\\\\"}', key="k")
        source_hooks.emit("a.b")
        source_hooks.deliver()
        pending_event = source_hooks.emit("a.b", "żółć")

        counts = cli.run_json("migrate", "--to", target)

        assert (counts["endpoints"], counts["deliveries"], counts["attempts"]) == (1, 3, 2)
        assert target_hooks.endpoints.list() == source_hooks.endpoints.list() and target_hooks.events.show(
            first_event.id
        ) == source_hooks.events.show(first_event.id)
        assert all(
            target_hooks.deliveries.show(delivery.id) == source_hooks.deliveries.show(delivery.id)
            for delivery in source_hooks.deliveries.list()
        )
        assert (
            target_hooks.emit("a.b", b'{"z":1.10,"a":"\\u0000\\t\\\\"}', key="k").duplicate
            and target_hooks.tokens.look_up([token])[0]
        )
        assert target_hooks.deliver().delivered == 1 and receiver.ids[-1] == pending_event.deliveries[0]
        Webhook(secret).verify(receiver.requests[-1].body, dict(receiver.requests[-1].headers))
        assert target_hooks.emit("a.b").sequence == 4
        with pytest.raises(StoreError, match="has moved to postgresql://"):
            source_hooks.emit("a.b")
        assert "has moved" in cli("deliver", code=1).stderr
        assert "has moved" in cli("status", "--check", code=1).stderr
        assert target_hooks.status().moved_to is None


def test_migrate_rejects_non_empty_target_and_source_remains_writable(hooks, new_postgres, cli):
    hooks.emit("a.b")
    cli("emit", "other", "--db", target := new_postgres())

    assert "is not empty" in cli("migrate", "--to", target, code=1).stderr
    assert hooks.emit("a.b").sequence == 2
    assert [event["type"] for event in cli.run_json("events", "list", "--db", target)] == ["other"]


def test_migrate_and_restore_fail_while_worker_is_running(hooks, new_postgres, cli, spawn, tmp_path):
    worker = spawn("deliver", "--watch")
    wait_until(lambda: hooks.status().workers)
    cli("backup", tmp_path / "backup.db")

    assert f"pid {worker.pid}" in cli("migrate", "--to", new_postgres(), code=1).stderr
    assert f"pid {worker.pid}" in cli("restore", tmp_path / "backup.db", "--yes", code=1).stderr
