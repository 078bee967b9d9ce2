"""What erasure and pruning remove, and what they keep."""

import json

import pytest

from hookctl import KeyConflict
from hookctl.core.roles import APPLICATION, Actor
from support.faults import fetch_rows
from support.outbox import Outbox

DAY_SECONDS = 86400


@pytest.mark.parametrize("scope", ["account", "resource", "pruned account"])
def test_erased_key_distinguishes_duplicate_from_conflict(db, hooks, scope):
    event = {"account": "acme", "resource": "user_7", "key": "signup"}
    original = hooks.emit("user.created", {"name": "Ada"}, **event)
    if scope == "pruned account":
        assert hooks.prune(0).events == 1
    for _ in range(2):
        hooks.events.erase(account="acme", resource="user_7") if scope == "resource" else hooks.accounts.erase("acme")

    with pytest.raises(KeyConflict):
        hooks.emit("user.created", {"name": "Grace"}, **event)
    duplicate = hooks.emit("user.created", {"name": "Ada"}, **event)

    assert (duplicate.id, duplicate.duplicate) == (original.id, True)
    assert not hooks.events.list()
    assert fetch_rows(db, "SELECT length(fingerprint) FROM event_keys") == [(4,)]


def test_erasure_blanks_outbox_failures_by_account(hooks, cli, tmp_path):
    hooks.emit("a.b", account="acme")
    outboxes = {}
    for account, event_type, payload in [("acme", "a.b", "{"), ("other", "tab\ttype", "{}")]:
        outbox = outboxes[account] = Outbox(tmp_path / f"{account}.db")
        outbox.run(
            f"""INSERT INTO webhook_outbox (event_type, account, payload)
                VALUES ('{event_type}', '{account}', '{payload}')"""
        )
        cli("deliver", "--outbox", outbox.source)

    hooks.accounts.erase("acme")

    failures = [outbox.last_failure for outbox in hooks.status().outboxes]
    alerts = [
        json.loads(bytes(hooks.events.show(event.id).data)) for event in hooks.events.list(type="outbox.row_failed")
    ]
    errors = [alert["error"] for alert in sorted(alerts, key=lambda alert: alert["source"])]
    assert failures[0] == "row 1: (erased)" and errors[0] == "(erased)"
    assert "tab" in failures[1] and "tab" in errors[1]


def test_prune_removes_expired_tokens(db, timed_hooks, clock):
    tokens = timed_hooks.tokens
    tokens.create(account="acme", expires="1h")
    retained_tokens = [tokens.create(account="acme", expires=expires) for expires in ("9d", "30d", None)]
    clock.advance_time(10 * DAY_SECONDS)

    timed_hooks.prune("7d", dry_run=True)
    assert len(fetch_rows(db, "SELECT id FROM tokens")) == 4
    timed_hooks.prune("7d")

    assert fetch_rows(db, "SELECT id FROM tokens ORDER BY id") == [(token.id,) for token in retained_tokens]


def test_expired_token_is_retained_while_it_can_revoke_child_token(db, timed_hooks, clock):
    parent = timed_hooks.tokens.create(all_accounts=True, expires="1h")
    child = timed_hooks.within(Actor(APPLICATION, token=parent.id)).tokens.create(account="acme")
    clock.advance_time(DAY_SECONDS)

    timed_hooks.prune(0)
    timed_hooks.tokens.revoke(parent.id)
    timed_hooks.prune(0)

    assert timed_hooks.tokens.look_up([child.token]) == [None]
    assert fetch_rows(db, "SELECT id FROM tokens") == [(child.id,)]
