"""`restore` reapplies the erasures and revocations that the replaced store recorded."""

import subprocess
import sys

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from hookctl import Hookctl, KeyConflict
from hookctl.core.errors import Forbidden, SessionEnded
from hookctl.core.roles import CUSTOMER, Actor
from hookctl.store.db.cipher import generate_key
from support import released

pytestmark = pytest.mark.sqlite_only

MARKER = "zq7marker"


def read_store_files(db):
    """Read in another process, because closing a file here would drop this process's SQLite locks."""
    return subprocess.run(["cat", db, f"{db}-wal"], capture_output=True, check=False).stdout


def create_link(hooks):
    return hooks.portal.link(account="acme", expires="30d").url.partition("#link=")[2]


def assert_signed_only_with(request, secret, retired_secret):
    Webhook(secret).verify(request.body, dict(request.headers))
    with pytest.raises(WebhookVerificationError):
        Webhook(retired_secret).verify(request.body, dict(request.headers))


@pytest.mark.parametrize("resource", [None, MARKER])
def test_erasure_persists_across_repeated_restores(db, hooks, cli, receiver, tmp_path, resource):
    for account in ("acme", "other"):
        hooks.endpoints.create(receiver.url, account=account)
    token = hooks.tokens.create(account="acme").token
    hooks.emit("a.b", MARKER, account="acme", resource=MARKER)
    retained_ids = hooks.emit("a.b", account="other").deliveries
    if resource:
        retained_ids += hooks.emit("a.b", account="acme", resource="user_8").deliveries
    backup = hooks.backup(tmp_path / "backup.db")
    hooks.emit("a.b", MARKER, account="acme", resource=MARKER, key="after-backup")
    hooks.events.erase(account="acme", resource=resource) if resource else hooks.accounts.erase("acme")

    for _ in range(2):
        assert cli.run_json("restore", backup, "--yes")["reapplied"]["erased_events"] == 1
        assert MARKER.encode() not in read_store_files(db)

    assert hooks.emit("a.b", MARKER, account="acme", resource=MARKER, key="after-backup").duplicate
    assert bool(hooks.tokens.look_up([token])[0]) == bool(hooks.endpoints.list(account="acme")) == bool(resource)
    hooks.deliver()
    assert sorted(receiver.ids) == sorted(retained_ids)


def test_data_created_after_an_erasure_is_restored(hooks, tmp_path):
    hooks.emit("a.b", account="acme")
    hooks.accounts.erase("acme")
    endpoint = hooks.endpoints.create("https://example.com/", account="acme")
    event = hooks.emit("a.b", account="acme")

    hooks.restore(hooks.backup(tmp_path / "backup.db"), replace=True)

    assert [restored_event.id for restored_event in hooks.events.list()] == [event.id]
    assert hooks.endpoints.show(endpoint.id).status == "enabled"


def test_backup_taken_during_an_erasure_is_erased_on_restore(hooks, tmp_path):
    hooks.emit("a.b", account="acme")
    backup = tmp_path / "backup.db"
    hooks.accounts.erase("acme", progress=lambda *_: backup.exists() or hooks.backup(backup))

    with Hookctl(tmp_path / "new.db") as restored:
        assert restored.restore(backup).reapplied.erased_events == 1
        assert not restored.events.list()


def test_revoked_tokens_used_links_and_ended_sessions_stay_invalid(hooks, tmp_path):
    hooks.initialize_store()
    oldest_backup = hooks.backup(tmp_path / "oldest.db")
    revoked_token, valid_token = (hooks.tokens.create(account="acme") for _ in range(2))
    used_link = create_link(hooks)
    ended_session, open_session = (hooks.portal.sign_in(create_link(hooks))[0] for _ in range(2))
    backup = hooks.backup(tmp_path / "backup.db")
    hooks.tokens.revoke(revoked_token.id)
    hooks.portal.sign_in(used_link)
    hooks.portal.sign_out(ended_session)

    hooks.restore(backup, replace=True)

    assert hooks.portal.session(open_session)
    with pytest.raises(SessionEnded):
        hooks.portal.session(ended_session)
    with pytest.raises(SessionEnded):
        hooks.portal.sign_in(used_link)
    assert [bool(token) for token in hooks.tokens.look_up([revoked_token.token, valid_token.token])] == [False, True]
    for file in (oldest_backup, backup):
        hooks.restore(file, replace=True)
    assert [bool(token) for token in hooks.tokens.look_up([revoked_token.token, valid_token.token])] == [False, True]


@pytest.mark.parametrize("change", ["disable", "delete", "delete and prune"])
def test_disabled_or_deleted_endpoint_is_restored_disabled(hooks, cli, receiver, tmp_path, change):
    endpoint = hooks.endpoints.create(receiver.url)
    hooks.emit("a.b")
    backup = hooks.backup(tmp_path / "backup.db")
    hooks.endpoints.disable(endpoint.id) if change == "disable" else hooks.endpoints.delete(endpoint.id)
    if change == "delete and prune":
        assert hooks.prune(0).endpoints == 1

    assert endpoint.id in cli("restore", backup, "--yes").stderr
    assert hooks.deliver().attempts == 0
    hooks.endpoints.enable(endpoint.id)
    assert hooks.deliver().delivered == 1


@pytest.mark.parametrize("change", ["rotate", "expire", "rotate and rekey"])
def test_retired_secret_does_not_sign_after_restore(db, cli, receiver, tmp_path, change):
    key = generate_key()
    with Hookctl(db, key=key) as hooks:
        endpoint = hooks.endpoints.create(receiver.url, allow_network="127.0.0.1/32")
        hooks.emit("a.b")
        if change == "expire":
            secret = hooks.endpoints.rotate_secret(endpoint.id).secret
        backup = hooks.backup(tmp_path / "backup.db")
        if change == "expire":
            hooks.endpoints.expire_secrets(endpoint.id)
        else:
            secret = hooks.endpoints.rotate_secret(endpoint.id, overlap=0).secret
        env = {"HOOKCTL_KEY": key}
        if change == "rotate and rekey":
            env = {"HOOKCTL_KEY": generate_key(), "HOOKCTL_OLD_KEY": key}
            cli("keys", "encrypt", env=env)

        assert cli.run_json("restore", backup, "--yes", env=env)["reapplied"]["rotated_endpoints"] == [endpoint.id]
        hooks.deliver()

    assert_signed_only_with(receiver.requests[0], secret, endpoint.secret)


def test_restore_without_key_disables_only_rotated_endpoints(db, cli, tmp_path):
    with Hookctl(db, key=generate_key()) as hooks:
        rotated, renamed = (hooks.endpoints.create("https://example.com/") for _ in range(2))
        backup = hooks.backup(tmp_path / "backup.db")
        hooks.endpoints.rotate_secret(rotated.id, overlap=0)
        hooks.endpoints.update(renamed.id, name="renamed")

        restored = cli.run_json("restore", backup, "--yes")

        assert restored["reapplied"]["disabled_endpoints"] == [rotated.id] and "HOOKCTL_KEY" in restored["warnings"][0]
        assert [endpoint.status for endpoint in hooks.endpoints.list()] == ["disabled", "enabled"]


def test_restore_of_newer_backup_preserves_its_secret(hooks, receiver, tmp_path):
    endpoint = hooks.endpoints.create(receiver.url)
    older_backup = hooks.backup(tmp_path / "older.db")
    secret = hooks.endpoints.rotate_secret(endpoint.id, overlap=0).secret
    hooks.emit("a.b")
    newer_backup = hooks.backup(tmp_path / "newer.db")

    with Hookctl(tmp_path / "new.db") as restored:
        assert "Repeat" in restored.restore(older_backup).warnings[0]
        assert restored.restore(newer_backup, replace=True).warnings == []
        restored.deliver()

    assert_signed_only_with(receiver.requests[0], secret, endpoint.secret)


@pytest.fixture
def run_format_2(db, spawn, tmp_path, require_dependency):
    """Return a function that runs Python code, with `hooks`, under the release of format 2, and returns its output."""
    env = require_dependency(released.unpack_release(tmp_path, 2), "git, and this repository's history")
    prelude = f"import hookctl, os; os.chdir({str(tmp_path)!r}); hooks = hookctl.Hookctl()\n"
    return lambda code: spawn("-c", prelude + code, program=[sys.executable], env=env).wait_for_exit().out.split()


def test_restore_reapplies_erasures_and_revocations_of_format_2(db, hooks, cli, receiver, tmp_path, run_format_2):
    erased_token, revoked_token, retired_secret, secret, *retained_ids = run_format_2(f"""
hooks.endpoints.create({receiver.url!r}, account="acme", allow_network="127.0.0.1/32")
endpoint = hooks.endpoints.create({receiver.url!r}, account="other", allow_network="127.0.0.1/32")
tokens = [hooks.tokens.create(account=account) for account in ("acme", "other")]
kept = [hooks.emit("a.b", account="untouched")]
hooks.emit("a.b", {MARKER!r}, account="acme")
hooks.emit("a.b", {MARKER!r}, account="other", resource="user_7")
kept.append(hooks.emit("a.b", account="other", resource="user_8"))
hooks.backup("backup.db")
hooks.emit("a.b", account="acme", key="signup")
hooks.accounts.erase("acme")
hooks.events.erase(account="other", resource="user_7")
hooks.tokens.revoke(tokens[1].id)
secret = hooks.endpoints.rotate_secret(endpoint.id, overlap=0).secret
print(tokens[0].token, tokens[1].token, endpoint.secret, secret, *(event.id for event in kept))
""")

    for _ in range(2):
        cli("restore", tmp_path / "backup.db", "--yes")
        assert MARKER.encode() not in read_store_files(db)

    assert sorted(event.id for event in hooks.events.list()) == retained_ids
    assert hooks.tokens.look_up([erased_token, revoked_token]) == [None, None]
    assert not hooks.endpoints.list(account="acme") and hooks.deliver().delivered == 1
    assert_signed_only_with(receiver.requests[0], secret, retired_secret)
    with pytest.raises(KeyConflict, match="erased event"):
        hooks.emit("a.b", "new content", account="acme", key="signup")


@pytest.mark.parametrize(
    "event_loss",
    [
        "hooks.prune(0)",
        "hooks.restore('older.db', replace=True)",
        "hooks.close(); os.replace('older.db', 'hooks.db'); hooks.emit_many([{'type': 'a.b'}] * 3)",
    ],
    ids=["pruned", "restored", "file replaced"],
)
def test_restore_recovers_format_2_events_lost_without_erasure(hooks, tmp_path, run_format_2, event_loss):
    run_format_2(f"""
hooks.emit("a.b", resource="user_7")
hooks.backup("older.db")
hooks.emit("a.b", resource="user_7")
hooks.backup("backup.db")
{event_loss}
""")

    assert "Repeat" in hooks.restore(tmp_path / "backup.db", replace=True).warnings[0]
    assert len(hooks.events.list()) == 2


@pytest.mark.parametrize("change", ["delete", "disable"])
def test_recover_does_not_enable_endpoint_disabled_or_deleted_after_backup(hooks, receiver, tmp_path, change):
    receiver.set_responses(410)
    endpoint = hooks.endpoints.create(receiver.url)
    hooks.emit("a.b")
    hooks.deliver()
    assert hooks.endpoints.show(endpoint.id).disabled_reason == "410 Gone"
    backup = hooks.backup(tmp_path / "backup.db")
    getattr(hooks.endpoints, change)(endpoint.id)

    restored = hooks.restore(backup, replace=True)
    hooks.endpoints.recover(all=True)

    assert hooks.endpoints.show(endpoint.id).disabled_reason == "operator"
    assert restored.reapplied.disabled_endpoints == [endpoint.id]


def test_operator_disable_overrides_customer_disable_in_backup(hooks, tmp_path):
    customer = hooks.within(Actor(CUSTOMER, "acme")).endpoints
    overridden, unchanged = (hooks.endpoints.create("https://example.com/", account="acme").id for _ in range(2))
    customer.disable(overridden)
    customer.disable(unchanged)
    backup = hooks.backup(tmp_path / "backup.db")
    hooks.endpoints.disable(overridden)

    restored = hooks.restore(backup, replace=True)

    with pytest.raises(Forbidden):
        customer.enable(overridden)
    assert restored.reapplied.disabled_endpoints == [overridden]
