"""Common CLI input errors, each reported with a cause and a hint."""

import os
import signal
import sqlite3
import subprocess
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from support.sending import get_error_output

URL = "http://127.0.0.1:9/hooks"  # never connected to
posix_only = pytest.mark.skipif(os.name != "posix", reason="users and signals")


@contextmanager
def drop_root_privileges():
    original_uid = os.geteuid()
    os.seteuid(original_uid or 65534)
    try:
        yield
    finally:
        os.seteuid(original_uid)


@pytest.mark.parametrize(
    ("command", "code", "expected_text"),
    [
        ("endpoints show biling", 1, "hookctl endpoints list"),
        ("endpoints delete ep_123 --yes", 1, "hookctl endpoints list"),
        ("events show evt_123", 1, "hookctl events list"),
        ("events send evt_123 --endpoint billing", 1, "hookctl events list"),
        ("deliveries show msg_123", 1, "hookctl deliveries list"),
        ("deliveries replay msg_123", 1, "hookctl deliveries list"),
        ("deliveries list --endpoint biling", 1, "hookctl endpoints list"),
        ("deliveries replay --event evt_123", 1, "hookctl events list"),
        ("deliveries list --since yesterday", 2, "2027-01-31"),
        ("endpoints update billing --timeout 15", 2, "30s"),
        ("endpoints update billing --header X-Team=billing", 2, "Name: value"),
        ("endpoints update billing --remove-header X-Team", 1, "hookctl endpoints show"),
        ("emit", 2, "TYPE"),
        ("emit a --file -", 2, "own type"),
        ("emit a --data {total:4200}", 1, "single quotes"),
        ("emit a --data '{total:4200}'", 1, "@FILE"),
        ("emit a --data data.json", 1, "@FILE"),
        ("emit a --data @missing.json", 1, "missing.json"),
        ("emit a --data @", 1, "@FILE"),
        ("emit --file missing.jsonl", 1, "missing.jsonl"),
        ("emit --file missing.jsonl", 1, "check the path"),
        ("emit --file .", 1, "directory"),
        ("emit a --db .", 1, "a file"),
        ("emit a --db mysql://localhost/app", 1, "postgresql://"),
        ("deliver --drain --watch", 2, "choose one"),
    ],
)
def test_invalid_command_reports_cause_and_hint(cli, tmp_path, monkeypatch, command, code, expected_text):
    monkeypatch.chdir(tmp_path)
    cli("endpoints", "create", URL, "--name", "billing")

    assert expected_text in get_error_output(cli(*command.split(), code=code))


@pytest.mark.parametrize("arguments", [["--data", '{"total":', "4200}"], ["--data", "1", "4200"], ['{"total": 4200}']])
def test_extra_positional_data_is_rejected_without_emitting(cli, arguments):
    output = cli("emit", "invoice.paid", *arguments, code=2).stderr

    assert "extra argument" in output and "single quotes" in output
    assert arguments[-1] not in output  # it may be part of a credential
    assert cli.run_json("events", "list") == []


EXTREME_VALUES = "9" * 30, "\udcff", "0001-01-01", "9999-12-31T23:59:59-23:59", "-1", "", "%?"


@pytest.mark.parametrize(
    ("command", "exit_codes"),
    [
        ("deliveries list --limit", [2, 2, 2, 2, 2, 2, 2]),
        ("deliveries list --since", [2, 2, 0, 0, 2, 2, 2]),
        ("deliveries list --until", [2, 2, 0, 0, 2, 2, 2]),
        ("deliveries list --status-code", [2, 2, 2, 2, 2, 2, 2]),
        ("deliveries list --type", [0, 1, 0, 0, 0, 2, 0]),
        ("deliveries list --endpoint", [1, 1, 1, 1, 1, 2, 1]),
        ("deliveries list --event", [1, 1, 1, 1, 1, 2, 1]),
        (f"endpoints create {URL} --name", [0, 1, 0, 0, 0, 0, 0]),
        (f"endpoints create {URL} --concurrency", [1, 2, 2, 2, 1, 2, 2]),
        (f"endpoints create {URL} --rate-limit", [0, 2, 2, 2, 1, 2, 2]),
        (f"endpoints create {URL} --ca-file", [1, 1, 1, 1, 1, 0, 1]),
        (f"endpoints create {URL} --events", [0, 1, 0, 0, 0, 1, 0]),
        (f"endpoints create {URL} --header", [2, 2, 2, 0, 2, 2, 2]),
        (f"endpoints create {URL} --secret", [1, 1, 1, 1, 1, 1, 1]),
    ],
)
def test_extreme_option_value_exits_with_expected_code_and_no_traceback(db, cli, command, exit_codes):
    cli("endpoints", "create", URL)
    cli("emit", "a")

    for value, code in zip(EXTREME_VALUES, exit_codes, strict=True):
        cli(*command.split(), value, code=code)


def test_read_only_command_creates_no_store_and_reports_path(cli, tmp_path):
    store_path = tmp_path / "nowhere" / "hooks.db"

    for resource in "endpoints", "events", "deliveries":
        result = cli(resource, "list", "--json", "--db", store_path)
        assert result.stdout == "[]\n" and str(store_path) in result.stderr
        assert str(store_path) in cli(resource, "show", "x", "--db", store_path, code=1).stderr

    assert list(tmp_path.iterdir()) == []
    assert str(store_path) in cli("emit", "a", "--db", store_path).stderr
    assert str(store_path) not in cli("emit", "a", "--db", store_path).stderr


@pytest.mark.parametrize("kind", ["text", "foreign", "newer"])
def test_incompatible_store_file_is_rejected_and_unmodified(cli, tmp_path, kind):
    store_path = tmp_path / "hooks.db"
    if kind == "text":
        store_path.write_text("my notes\n" * 100)
    else:
        if kind == "newer":
            cli("emit", "a")
        with closing(sqlite3.connect(store_path)) as connection:
            connection.execute("PRAGMA user_version = 999" if kind == "newer" else "CREATE TABLE mine (x)")
    original_bytes = store_path.read_bytes()

    for command in ["emit", "a"], ["events", "list"], ["deliver"]:
        assert str(store_path) in get_error_output(cli(*command, code=1))

    assert store_path.read_bytes() == original_bytes and list(tmp_path.iterdir()) == [store_path]


@posix_only
@pytest.mark.parametrize("store_exists", [False, True])
def test_read_only_directory_error_names_store_path(cli, store_exists):
    with tempfile.TemporaryDirectory() as directory:  # another user cannot access tmp_path
        store_path = Path(directory, "hooks.db")
        cli(
            "emit", "a", "--db", store_path
        )  # also imports the modules, which the unprivileged user may be unable to read
        store_path.chmod(0o444) if store_exists else store_path.unlink()
        Path(directory).chmod(0o555)

        with drop_root_privileges():
            output = get_error_output(cli("emit", "a", "--db", store_path, code=1))

    assert str(store_path) in output and "hint:" in output


@posix_only
def test_sigint_during_emit_file_exits_130_and_emits_nothing(cli, spawn):
    process = spawn("emit", "--file", "-", stdin=subprocess.PIPE)
    with process.stdin as stdin:
        stdin.write(b'{"type": "a"}\n' * 20_000)  # exceeds the pipe buffer, so the command is reading on return
        stdin.flush()

        process.send_signal(signal.SIGINT)

    process.wait_for_exit(130)
    assert cli.run_json("events", "list") == []
