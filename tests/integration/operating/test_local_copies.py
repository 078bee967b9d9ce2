"""Erasure and `keys encrypt` also apply to the files that `restore` and `migrate` leave."""

import pytest

from hookctl import Hookctl, StoreError
from hookctl.store.db.cipher import generate_key

pytestmark = pytest.mark.sqlite_only

MARKER = "zq7marker"
COMMANDS = {
    "account": ("accounts", "erase", "acme", "--yes"),
    "resource": ("events", "erase", "--account", "acme", "--resource", "user_7", "--yes"),
    "encrypt": ("keys", "encrypt"),
}


def find_marked_files(directory):
    return [path.name for path in directory.glob("hooks.db*") if MARKER.encode() in path.read_bytes()]


def create_copy(db, directory, command):
    """Restore a backup from before the account `acme` existed, and return the path of the pre-restore copy."""
    with Hookctl(db) as hooks:
        hooks.emit("a.b", account="other")
        backup = hooks.backup(directory / "backup.db")
        if command == "encrypt":
            hooks.endpoints.create("https://example.com/", headers={"X-Key": MARKER})
        else:
            hooks.emit("a.b", MARKER, account="acme", resource="user_7")
        return hooks.restore(backup, replace=True).previous


@pytest.mark.parametrize("command", COMMANDS)
def test_erasure_applies_to_pre_restore_copy(db, cli, tmp_path, command):
    copy = create_copy(db, tmp_path, command)
    if command != "encrypt":
        assert "1 copy" in cli(*COMMANDS[command], "--dry-run").stdout
    assert find_marked_files(tmp_path)

    cli(*COMMANDS[command], env={"HOOKCTL_KEY": generate_key()})

    assert not find_marked_files(tmp_path)
    assert [event["account"] for event in cli.run_json("events", "list", "--db", copy)] == ["other"]


@pytest.mark.parametrize("command", ["account", "encrypt"])
def test_erasure_applies_to_files_left_by_migrate(db, cli, new_postgres, tmp_path, command):
    create_copy(db, tmp_path, command)
    with Hookctl(db) as hooks:
        hooks.endpoints.create("https://example.com/", account="acme", headers={"X-Key": MARKER})
        hooks.migrate(target := new_postgres())
    assert len(find_marked_files(tmp_path)) == 2

    cli(*COMMANDS[command], "--db", target, env={"HOOKCTL_KEY": generate_key()})

    assert not find_marked_files(tmp_path)
    with Hookctl(db) as hooks, pytest.raises(StoreError, match="has moved"):
        hooks.emit("a.b")


def test_migrated_file_is_not_erased_after_restore_reactivates_it(hooks, cli, new_postgres, tmp_path):
    hooks.emit("a.b", account="acme")
    backup = hooks.backup(tmp_path / "backup.db")
    hooks.migrate(target := new_postgres())
    assert "Repeat" in hooks.restore(backup, replace=True).warnings[0]

    cli(*COMMANDS["account"], "--db", target)

    assert len(hooks.events.list()) == 1


@pytest.mark.parametrize("command", ["account", "encrypt"])
def test_erasure_reports_unreadable_copy(db, cli, tmp_path, command):
    create_copy(db, tmp_path, command)
    compressed_copy = tmp_path / "hooks.db.before-restore-1.gz"
    compressed_copy.write_bytes(b"not a database" * 100)
    env = {"HOOKCTL_KEY": generate_key()}

    assert str(compressed_copy) in cli(*COMMANDS[command], env=env, code=1).stderr
    assert not find_marked_files(tmp_path)
    compressed_copy.unlink()
    cli(*COMMANDS[command], env=env)
