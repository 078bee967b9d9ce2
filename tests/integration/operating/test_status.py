"""`status`, its dashboard, and the Prometheus metrics."""

import json
from collections import deque

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from hookctl.cli import hints
from hookctl.cli.display import dashboard
from support.network import wait_for_value, wait_until


def test_status_counts_deliveries_by_status_and_lists_failing_endpoints(hooks, receiver, cli):
    receiver.set_responses(lambda request: int(request.path[1:]))
    for name, status_code in (("good", 200), ("wrong", 404), ("down", 500), ("off", 200), ("deleted", 200)):
        hooks.endpoints.create(f"{receiver.origin}/{status_code}", name=name)
    hooks.endpoints.create(f"{receiver.origin}/503", name="exhausted", retry_schedule="none")
    hooks.emit("a.b")
    hooks.endpoints.disable("off")
    hooks.endpoints.delete("deleted")
    hooks.deliver()

    status = cli.run_json("status")

    assert status["deliveries"] == dict.fromkeys(
        ("pending", "held", "delivered", "failed", "abandoned", "cancelled"), 1
    )
    assert (status["endpoints"], status["dead_letters"], status["workers"]) == ({"enabled": 4, "disabled": 1}, 2, [])
    worst_endpoints = {
        endpoint["name"]: (endpoint["success_rate"], endpoint["last_error"]) for endpoint in status["worst_endpoints"]
    }
    assert worst_endpoints["wrong"] == (0, "404 Not Found") and "good" not in worst_endpoints
    assert "500 Internal Server Error" in cli("status").stdout


def test_missing_store_reads_as_empty_fails_check_and_is_not_created(db, hooks, cli):
    assert cli.run_json("status")["oldest_due_seconds"] is None
    assert cli("status").stderr.count("There is no store") == 1
    assert cli("status", "--check", code=1).stderr.lower().count("there is no store") == 1
    assert not hooks.status().exists


def test_check_fails_on_overdue_delivery_but_not_on_held_delivery(timed_hooks, clock, receiver, cli):
    endpoint = timed_hooks.endpoints.create(receiver.url)
    clock.advance_time(-600)
    timed_hooks.emit("a.b")

    stderr = cli("status", "--check", code=1).stderr
    assert "overdue by 10m" in stderr and "run: hookctl deliver --watch" in stderr
    assert cli("status", "--check", "--max-lag", "1h").stdout == "ok\n"
    timed_hooks.endpoints.disable(endpoint.id)
    cli("status", "--check")


def test_check_fails_on_auto_disabled_endpoint_and_on_dead_letters_for_24_hours(timed_hooks, clock, receiver):
    receiver.set_responses(410)
    timed_hooks.endpoints.create(receiver.url, name="shop")
    timed_hooks.emit("a.b")
    timed_hooks.deliver()

    disabled_problem, dead_letter_problem = timed_hooks.status().problems(300)
    assert "(default/shop) disabled itself" in disabled_problem.cause and "1 dead letter" in dead_letter_problem.cause
    timed_hooks.endpoints.enable("shop")
    clock.advance_time(86401)
    assert timed_hooks.status().problems(300) == []


def test_worker_is_listed_while_running(db, hooks, spawn):
    worker = spawn("deliver", "--watch")
    wait_for_value(lambda: [entry.pid for entry in hooks.status().workers], [worker.pid])
    worker.stop()
    assert hooks.status().workers == []


@pytest.mark.sqlite_only
def test_dashboard_fits_80_by_24_with_40_failing_endpoints(hooks, receiver):
    receiver.set_responses(404)
    for index in range(40):
        hooks.endpoints.create(receiver.url, name=f"{'long-' * 30}{index}")
    hooks.emit("a.b")
    hooks.deliver()
    status = hooks.status(worst=50)

    lines = dashboard.render_frame(
        status, deque([(n, 0.0) for n in range(300)]), hints.append_hints(status.problems(300)), 80, 24
    )

    assert len(lines) == 24 and max(line.cell_len for line in lines) <= 80
    assert "404 Not" in lines[-1].plain and any("█" in line.plain for line in lines)


@pytest.mark.sqlite_only
def test_dashboard_header_reports_failing_endpoint(hooks, receiver):
    receiver.set_responses(500)
    hooks.endpoints.create(receiver.url)
    hooks.emit("a.b")
    assert "all well" in dashboard.render_frame(hooks.status(), deque(), [], 80, 24)[0].plain
    hooks.deliver()
    assert "1 endpoint failing" in dashboard.render_frame(hooks.status(), deque(), [], 80, 24)[0].plain


@pytest.mark.sqlite_only
def test_status_watch_prints_json_lines_until_stopped(hooks, receiver, spawn):
    hooks.endpoints.create(receiver.url)
    watcher = spawn("status", "--watch", "--json")
    wait_until(lambda: watcher.lines)
    hooks.emit("a.b")
    wait_for_value(lambda: watcher.lines[-1]["deliveries"]["pending"], 1)
    watcher.stop()


def test_metrics_aggregate_all_workers_with_fixed_labels(hooks, receiver, spawn):
    receiver.set_responses(lambda request: 404 if request.path == "/0" else 200)
    for index in range(6):
        hooks.endpoints.create(f"{receiver.origin}/{index}")
    worker = spawn("deliver", "--watch", "--workers", 2, "--metrics-port", 0, "--json")
    url = worker.wait_for_output(r'"url":"(http[^"]+/metrics)"')[1]
    hooks.emit_many([{"type": "a.b"}] * 10)

    def scrape_metrics():
        families = text_string_to_metric_families(httpx.get(url, trust_env=False).text)
        return {
            (sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples
        }

    wait_for_value(
        lambda: (scrape_metrics()["hookctl_attempt_duration_seconds_count",], scrape_metrics()["hookctl_workers",]),
        (60, 2),
    )
    samples = scrape_metrics()
    assert (samples["hookctl_attempts_total", "delivered"], samples["hookctl_attempts_total", "failed"]) == (50, 10)
    assert (samples["hookctl_deliveries", "delivered"], samples["hookctl_dead_letters",]) == (50, 10)
    assert "ep_" not in json.dumps(list(samples))
    worker.stop()


def test_metrics_port_in_use_is_reported(cli, receiver):
    assert "--metrics-port" in cli("deliver", "--metrics-port", receiver.port, code=1).stderr
