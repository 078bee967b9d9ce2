"""An interrupted backup or restore leaves a complete file or none, and no temporary files."""

import os
import shutil
import signal
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from hookctl import Hookctl
from hookctl.store.maintenance import backups
from support.network import wait_until

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals")

# Runs the CLI and pauses at a step: "sync" when the temporary file is complete, or "swap" inside the last transaction.
# `patch.object` raises if its target is renamed.
PAUSING_PROGRAM = """
import os, sys, time
from unittest.mock import patch
from hookctl.cli.launch import main
from hookctl.store.maintenance import backups
def pause_process(*args, **options):
    print("paused", flush=True)
    time.sleep(60)
if sys.argv.pop(1) == "sync":
    patch.object(os, "fsync", pause_process).start()
else:
    patch.object(backups, "create_backup", pause_process).start()
main()
"""


@pytest.fixture
def backup(tmp_path):
    with Hookctl(tmp_path / "hooks.db") as hooks:
        hooks.emit_many([{"type": "a.b"}] * 3)
        return hooks.backup(tmp_path / "backup.db")


@pytest.fixture
def output_directory(tmp_path):
    (directory := tmp_path / "output").mkdir()
    return directory


@pytest.fixture
def spawn_paused(spawn):
    def spawn_and_wait(step, *args):
        process = spawn(step, *args, program=(sys.executable, "-c", PAUSING_PROGRAM), start_new_session=True)
        process.wait_for_output("paused")
        return process

    return spawn_and_wait


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


def count_events(cli, store):
    return len(cli.run_json("events", "list", "--db", store))


@posix_only
@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGKILL"])
@pytest.mark.parametrize("command", ["backup", "restore"])
def test_signal_leaves_no_files(backup, output_directory, spawn_paused, command, signal_name):
    new_file = output_directory / "new.db"
    process = spawn_paused(
        "sync", *(["backup", new_file] if command == "backup" else ["restore", backup, "--db", new_file])
    )
    assert list_file_names(output_directory)

    os.killpg(process.pid, signal.Signals[signal_name])

    assert process.wait()
    assert signal_name == "SIGKILL" or not list_file_names(output_directory)
    wait_until(lambda: not list_file_names(output_directory))


@posix_only
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
@pytest.mark.parametrize("step", ["sync", "swap"])
def test_signal_during_restore_preserves_existing_store(backup, output_directory, spawn_paused, cli, step, name):
    cli("emit", "a.b", "--db", store := output_directory / "live.db")
    process = spawn_paused(step, "restore", backup, "--yes", "--db", store)

    os.killpg(process.pid, signal.Signals[name])

    assert process.wait() and count_events(cli, store) == 1
    wait_until(
        lambda: all(
            name.startswith(("live.db-wal", "live.db-shm")) or name == "live.db"
            for name in list_file_names(output_directory)
        )
    )


def test_backup_removes_abandoned_temporary_directory_but_not_active_one(backup, output_directory, spawn_paused, cli):
    spawn_paused("sync", "backup", output_directory / "slow.db")
    [active_directory] = list_file_names(output_directory)
    shutil.copytree(output_directory / active_directory, output_directory / f"{active_directory}-abandoned")

    cli("backup", output_directory / "next.db")

    assert list_file_names(output_directory) == [active_directory, "next.db"]


@pytest.mark.parametrize("command", ["backup", "restore"])
def test_stale_wal_is_not_applied_to_new_file(backup, output_directory, cli, tmp_path, command):
    with Hookctl(earlier_file := tmp_path / "earlier.db") as hooks:
        hooks.emit_many([{"type": "a.b"}] * 9)
        shutil.copy(f"{earlier_file}-wal", output_directory / "new.db-wal")
    new_file = output_directory / "new.db"

    cli(*(["backup", new_file] if command == "backup" else ["restore", backup, "--db", new_file]))

    assert list_file_names(output_directory) == ["new.db"] and count_events(cli, new_file) == 3


def test_restore_overwrites_empty_file(backup, output_directory, cli):
    (store := output_directory / "new.db").touch()
    assert cli.run_json("restore", backup, "--db", store)["previous"] is None and count_events(cli, store) == 3


def test_backup_does_not_overwrite_store_wal(backup, cli, tmp_path):
    assert "the store itself" in cli("backup", tmp_path / "hooks.db-wal", "--force", code=1).stderr


def test_restore_holds_write_lock_between_pre_restore_copy_and_swap(backup, cli, tmp_path, monkeypatch):
    store = tmp_path / "hooks.db"
    create_backup = backups.create_backup

    def back_up_and_assert_locked(*args, **options):
        create_backup(*args, **options)
        with closing(sqlite3.connect(store, timeout=0)) as producer, pytest.raises(sqlite3.Error, match="locked"):
            producer.execute("BEGIN IMMEDIATE")

    cli("emit", "a.b")
    monkeypatch.setattr(backups, "create_backup", back_up_and_assert_locked)

    previous = Path(cli.run_json("restore", backup, "--yes")["previous"])

    assert (count_events(cli, previous), count_events(cli, store)) == (4, 3)
