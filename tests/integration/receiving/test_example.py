"""examples/receiver.py, started as its module docstring describes."""

import json
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from support.listener import OTHER_SECRET, SECRET, build_envelope, post_request, sign_headers
from support.network import wait_for_value

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.sqlite_only
def test_example_receiver_passes_probe_and_processes_deliveries(hooks, spawn, tmp_path, long_probe_timeouts):
    def fetch_rows(sql):
        with closing(sqlite3.connect(tmp_path / "receiver.db")) as connection:
            return connection.execute(sql).fetchall()

    def wait_for_latest_state():
        wait_for_value(lambda: fetch_rows("SELECT id FROM inbox WHERE NOT done"), [("msg_bad",)])
        [(sequence, data)] = fetch_rows("SELECT sequence, data FROM latest WHERE resource = 'inv_7'")
        return sequence, json.loads(data)

    env = {"WEBHOOK_SECRET": f"{SECRET} {OTHER_SECRET}", "RECEIVER_DB": str(tmp_path / "receiver.db")}
    uvicorn = (sys.executable, "-B", "-m", "uvicorn")
    origin = spawn("receiver:app", "--app-dir", EXAMPLES, "--port", 0, program=uvicorn, env=env).wait_for_url()
    url = f"{origin}/webhooks"
    port = int(origin.rpartition(":")[2])

    assert {check.result for check in hooks.probe(url, SECRET)} == {"pass"}
    # A request that cannot be processed must not block later ones.
    assert post_request(port, b"not JSON", sign_headers(b"not JSON", id="msg_bad"), "/webhooks").status == 204

    hooks.endpoints.create(url, account="acme", secret=SECRET, challenge=True)
    first, second = (hooks.emit("invoice.changed", {"step": n}, account="acme", resource="inv_7") for n in (1, 2))
    assert hooks.deliver(drain=True, timeout=45).delivered == 2
    assert wait_for_latest_state() == (2, {"step": 2})

    hooks.deliveries.replay(*first.deliveries)
    assert hooks.deliver().delivered == 1
    duplicate_headers = sign_headers(build_envelope(9), id=second.deliveries[0], secret=OTHER_SECRET)
    assert post_request(port, build_envelope(9), duplicate_headers, "/webhooks").status == 204
    assert wait_for_latest_state() == (2, {"step": 2})
