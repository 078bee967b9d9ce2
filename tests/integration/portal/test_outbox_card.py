"""The console, `status` and the metrics report the same health for an outbox."""

import sqlite3
import time
from contextlib import closing

import httpx
import pytest

from hookctl import Hookctl
from support.portal import create_session_client

pytestmark = pytest.mark.sqlite_only


def test_outbox_without_a_relay_is_unwatched_in_console_status_and_metrics(db, hooks, cli, spawn, tmp_path):
    source = str(tmp_path / "app.db")
    with closing(sqlite3.connect(source)) as connection:
        connection.executescript(hooks.outbox_schema("sqlite"))
    with Hookctl(db, clock=lambda: time.time() - 3600) as past_hooks:
        past_hooks.deliver(outbox=source)
    console = spawn("ui", "--port", 0, "--no-open")
    metrics_url = spawn("deliver", "--watch", "--metrics-port", 0).wait_for_url()

    with create_session_client(console.wait_for_output(r"(http://\S+#link=\S+)\n")[1]) as client:

        def get_outbox_card():
            return client.get("/overview").text.partition("<h2>Outbox</h2>")[2]

        assert '"badge bad">Unwatched<' in get_outbox_card()
        metrics = httpx.get(metrics_url, trust_env=False).text
        assert 'hookctl_outboxes{status="unwatched"} 1' in metrics
        assert 'hookctl_outboxes{status="available"} 0' in metrics
        assert ": unwatched, polled" in cli("status").stdout
        assert ": healthy, polled" in cli("status", "--max-lag", "2h").stdout

        hooks.deliver(outbox=source)
        assert '"badge good">Healthy<' in get_outbox_card()
