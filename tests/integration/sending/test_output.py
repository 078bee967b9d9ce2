"""CLI output to a pipe, as JSON and on a terminal."""

import json
import os
import re
import subprocess
from contextlib import suppress

import pytest

from support.receiver import Response
from support.sending import deliver_event, emit_deliveries

UNTRUSTED_TEXT = "\x1b[2J\r[/bold]\x9b2J\u202e"
CONTROL_SEQUENCE = re.compile("\x1b\\[2J|\r(?!\n)|[\x9b\u202e]")
LONG_URL = "http://127.0.0.1:9/" + "long/" * 40


@pytest.fixture
def run_in_terminal(spawn):
    """Return a function that runs a command on an 80-column pseudo-terminal and returns its output."""
    pty = pytest.importorskip("pty")

    def run_command(*args, **env):
        master_fd, slave_fd = pty.openpty()
        env = {"COLUMNS": "80", "TERM": "xterm", "NO_COLOR": "", "PYTHONIOENCODING": "utf-8"} | env
        process = spawn(*args, stdout=slave_fd, env=env)
        os.close(slave_fd)
        output = b""
        with suppress(OSError), os.fdopen(master_fd, "rb", buffering=0) as reader:
            while chunk := reader.read(65536):
                output += chunk
        process.wait_for_exit()
        return output.decode()

    return run_command


@pytest.fixture
def untrusted_delivery(hooks, receiver):
    """Create a delivery with escape sequences and markup in its payload, response body and response header."""
    hooks.endpoints.create(receiver.url, events="*,[/bold]")
    receiver.set_responses(Response(302, {"location": "/\x1b[2J[/bold]"}, UNTRUSTED_TEXT.encode()))
    return deliver_event(hooks, data={"t": UNTRUSTED_TEXT})


def test_global_options_are_accepted_at_any_position(cli, tmp_path):
    global_options = ["--db", tmp_path / "other.db", "--json"]
    cli("endpoints", "create", LONG_URL, *global_options)

    for index in range(3):
        command = ["endpoints", "list"]
        command[index:index] = global_options
        assert [endpoint["url"] for endpoint in json.loads(cli(*command).stdout)] == [LONG_URL]
    assert cli.run_json("endpoints", "list") == []


def test_piped_output_is_untruncated_tab_separated_rows(cli):
    endpoint_id = cli.run_json("endpoints", "create", LONG_URL, "--name", "billing")["id"]

    rows = cli("endpoints", "list", env={"COLUMNS": "40"}).stdout

    assert rows == f"{endpoint_id}\tdefault\tbilling\tenabled\t{LONG_URL}\t*\n"
    assert cli("deliveries", "list").stdout == ""


def test_json_times_are_rfc_3339_in_utc(cli):
    cli("endpoints", "create", LONG_URL)
    cli("emit", "a")

    for resource, field in ("endpoints", "created_at"), ("events", "timestamp"), ("deliveries", "next_attempt_at"):
        assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?Z", cli.run_json(resource, "list")[0][field])


def test_terminal_table_fits_width_without_truncating_ids(cli, run_in_terminal):
    endpoint_id = cli.run_json("endpoints", "create", LONG_URL, "--name", "n" * 60)["id"]

    header, row = re.sub(r"\x1b\[\d*m", "", run_in_terminal("endpoints", "list", NO_COLOR="1")).splitlines()

    assert header.split()[:2] == ["ID", "ACCOUNT"] and row.startswith(endpoint_id) and len(row) <= 80


def test_binary_response_is_recorded_and_displayed(db, cli, hooks, receiver):
    hooks.endpoints.create(receiver.url)
    receiver.set_responses(Response(500, body=b"\x00\xff\xfe"))
    delivery = deliver_event(hooks)

    assert "\\x00\ufffd\ufffd" in cli("deliveries", "show", delivery.id).stdout
    assert cli.run_json("deliveries", "show", delivery.id)["attempts"][0]["response"] == "\x00\ufffd\ufffd"


@pytest.mark.sqlite_only
def test_control_characters_are_escaped_in_piped_output(cli, untrusted_delivery):
    for command, code in (
        (["deliveries", "show", untrusted_delivery.id], 0),
        (["deliveries", "list"], 0),
        (["events", "show", untrusted_delivery.event], 0),
        (["endpoints", "show", untrusted_delivery.endpoint], 0),
        (["endpoints", "test", untrusted_delivery.endpoint], 1),
        (["endpoints", "verify", untrusted_delivery.endpoint], 1),
        (["deliveries", "show", untrusted_delivery.id, "--json"], 0),
        (["events", "show", untrusted_delivery.event, "--json"], 0),
    ):
        output = cli(*command, code=code).output
        assert "[/bold]" in output and not CONTROL_SEQUENCE.search(output), command
    assert cli.run_json("events", "show", untrusted_delivery.event)["data"] == {"t": UNTRUSTED_TEXT}


@pytest.mark.sqlite_only
def test_control_characters_are_escaped_on_terminal(run_in_terminal, untrusted_delivery):
    for command in ["deliveries", "show", untrusted_delivery.id], ["events", "show", untrusted_delivery.event]:
        output = run_in_terminal(*command)
        assert "[2J\\r[/bold]" in output and not CONTROL_SEQUENCE.search(output), command


@pytest.mark.sqlite_only
@pytest.mark.parametrize("command", [["list", "--limit", 0], ["cancel", "--all", "--json"]])
def test_broken_pipe_is_silent_and_operation_completes(hooks, spawn, command):
    hooks.endpoints.create(LONG_URL)
    emit_deliveries(hooks, 2500)

    process = spawn("deliveries", *command, stdout=subprocess.PIPE)
    assert b"msg_" in process.stdout.readline()
    process.stdout.close()

    assert process.wait_for_exit().err == ""
    assert hooks.deliveries.count(status="cancelled") == (2500 if "cancel" in command else 0)


def test_first_deliver_reports_only_store_creation(cli, tmp_path):
    assert cli("deliver").stderr == f"Made a new store at {tmp_path / 'hooks.db'}\n"


@pytest.mark.sqlite_only
def test_summary_does_not_report_completed_retry_as_pending(cli, hooks, receiver):
    hooks.endpoints.create(receiver.url, retry_schedule="1ms")
    receiver.set_responses(500, 200)
    hooks.emit("a")

    assert cli("deliver", "--drain").stdout == "2 attempts: 1 delivered, 1 led to a retry. Nothing is waiting.\n"


@pytest.mark.sqlite_only
def test_summary_wraps_at_terminal_width(hooks, receiver, run_in_terminal):
    hooks.endpoints.create(receiver.url, retry_schedule="1h")
    receiver.set_responses(500)
    hooks.emit("a")

    lines = run_in_terminal("deliver").splitlines()

    assert len(lines) == 2 and all(len(line) <= 80 for line in lines)
