"""The output of `deliver`."""

import json
import re
import subprocess
from datetime import datetime

import pytest

from support.work import emit_events, populate_store, wait_until_drained

pytestmark = pytest.mark.sqlite_only


def test_watch_json_flushes_one_line_per_attempt(hooks, receiver, spawn):
    receiver.set_responses(503, 200)
    [delivery] = populate_store(hooks, receiver, 1, 1, retry_schedule="50ms")
    worker = spawn("deliver", "--watch", "--json")

    worker.wait_for_output("delivery.delivered")
    started, retrying, delivered, finished = worker.stop().lines

    assert (started["event"], finished["event"]) == ("worker.started", "deliver.finished")
    fields = ("event", "delivery", "attempt", "status_code")
    assert [retrying[field] for field in fields] == ["delivery.retrying", delivery, 1, 503]
    assert [delivered[field] for field in fields] == ["delivery.delivered", delivery, 2, 200]
    assert datetime.fromisoformat(retrying["next_attempt_at"]) > datetime.fromisoformat(retrying["at"])
    assert (finished["attempts"], finished["delivered"], finished["pending"]) == (2, 1, 0)
    assert "whsec_" not in worker.out + worker.err


def test_single_run_writes_its_summary_to_stdout_and_its_log_to_stderr(hooks, receiver, cli):
    receiver.set_responses(400)
    populate_store(hooks, receiver, 1, 1)

    result = cli("deliver", "--json")

    assert json.loads(result.stdout)["failed"] == 1
    assert "delivery.failed" in [json.loads(line)["event"] for line in result.stderr.splitlines()]


def test_watch_summarizes_high_volume_output_and_counts_every_attempt(hooks, receiver, spawn):
    populate_store(hooks, receiver, 1, 300)
    worker = spawn("deliver", "--watch")

    wait_until_drained(hooks)
    worker.wait_for_output(r"\d attempts?: [\d,]+ delivered\n")
    *lines, last_line = worker.stop().out.splitlines()

    summary_counts = [
        int(match[1]) for line in lines if (match := re.search(r"  (\d+) attempts?: \1 delivered$", line))
    ]
    assert sum(summary_counts) + sum("msg_" in line for line in lines) == 300 > len(lines)
    assert last_line == "300 attempts: 300 delivered. Nothing is waiting."


def test_drain_timeout_reports_pending_deliveries(hooks, receiver, cli):
    receiver.set_responses(500)
    populate_store(hooks, receiver, 1, 2)

    result = cli("deliver", "--drain", "--timeout", "300ms", code=1)

    assert "2 pending; the next is due at" in result.stdout and "--timeout expired" in result.stderr


@pytest.mark.parametrize("worker_count", [1, 2])
def test_worker_exits_cleanly_when_stdout_is_closed(hooks, receiver, spawn, worker_count):
    populate_store(hooks, receiver, 1, 0)
    worker = spawn("deliver", "--watch", "--json", "--workers", worker_count, stdout=subprocess.PIPE)
    worker.stdout.readline()
    worker.stdout.close()

    emit_events(hooks, 1)

    worker.wait_for_exit()
    assert hooks.deliveries.count(status="delivered") == 1
