"""The quick start, with a real process for each long-running command."""

import json
import os
import stat
from functools import partial
from pathlib import Path

import pytest
from standardwebhooks import Webhook

from hookctl.cli.sample import checks
from support.network import find_free_port


def test_event_is_verified_when_listener_and_worker_start_before_the_endpoint_exists(db, cli, spawn):
    port = find_free_port()
    listener = spawn("listen", "--port", port, "--count", 1, "--json")
    worker = spawn("deliver", "--watch")
    listener.wait_for_url()

    cli("endpoints", "create", f"http://localhost:{port}/hooks")
    [delivery] = cli.run_json("emit", "invoice.paid", "--data", '{"total": 4200}')["deliveries"]

    [line] = listener.wait_for_exit().lines
    assert (line["verdict"], line["webhook_id"]) == ("accepted", delivery)
    assert json.loads(line["body"])["data"] == {"total": 4200}
    worker.wait_for_output(f"delivered +{delivery}")
    worker.stop()


def test_standardwebhooks_library_verifies_a_delivery(hooks, receiver):
    secret = hooks.endpoints.create(receiver.url).secret
    hooks.emit("invoice.paid", {"total": 4200})

    assert hooks.deliver().delivered == 1
    [request] = receiver.requests
    assert Webhook(secret).verify(request.body, dict(request.headers))["data"] == {"total": 4200}


@pytest.mark.skipif(os.name != "posix", reason="file modes")
def test_default_store_is_in_the_data_directory_with_mode_600(cli, tmp_path):
    environment = {"HOOKCTL_DB": None, "HOME": str(tmp_path), "XDG_DATA_HOME": None}

    store = Path(cli("emit", "a.b", env=environment).stderr.splitlines()[0].removeprefix("Made a new store at "))

    assert store.is_relative_to(tmp_path) and store.name == "hookctl.db"
    assert stat.S_IMODE(store.stat().st_mode) == 0o600


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("command", "exit_code", "expected_prefix"),
    [("apply -", 0, "Made a new"), ("types add a.b", 0, "Made a new"), ("backup copy.db", 1, "error: there is no")],
)
def test_missing_store_is_reported_once(db, cli, command, exit_code, expected_prefix):
    stderr = cli(*command.split(), input="endpoints: [{name: a, url: 'http://localhost:1'}]", code=exit_code).stderr
    assert stderr.startswith(expected_prefix) and stderr.count(" store at ") == 1


def test_demo_passes_all_five_checks(cli):
    assert [step["ok"] for step in cli.run_json("demo")["steps"]] == [True] * 5


def test_demo_exits_with_1_when_a_check_fails(cli, monkeypatch):
    monkeypatch.setattr(checks, "run_checks", partial(checks.run_checks, status_codes=(200,)))

    assert [step["ok"] for step in cli.run_json("demo", code=1)["steps"]] == [True, False, True, True, True]
