"""Conditions that block delivery are reported until they are resolved."""

import httpx
import pytest

from hookctl.cli.metrics import Metrics
from support.faults import hold_write_lock
from support.network import wait_for_value, wait_until
from support.receiver import Response
from support.sending import deliver_event, emit_deliveries
from support.store_config import set_store_config
from support.work import BlockedResponse, populate_store, run_worker_thread

HOUR_SECONDS = 3600


@pytest.mark.parametrize("action", ["no-challenge", "disable", "delete"])
def test_cancelled_challenge_leaves_no_due_work(cli, hooks, receiver, action):
    endpoint_id = hooks.endpoints.create(receiver.url, challenge=True).id
    if action == "no-challenge":
        hooks.endpoints.update(endpoint_id, challenge=False)
    else:
        getattr(hooks.endpoints, action)(endpoint_id)

    assert not hooks.deliver(timeout="30s").attempts and not receiver.requests
    assert cli("status", "--check", "--max-lag", "0s").stdout == "ok\n"


def test_check_fails_when_challenge_retries_are_exhausted(timed_hooks, clock, receiver):
    timed_hooks.endpoints.create(receiver.url, challenge=True, retry_schedule="1m")
    timed_hooks.emit("a.b")
    for _ in range(2):
        assert timed_hooks.status().problems(300) == []
        timed_hooks.deliver()
        clock.advance_time(60)

    assert "failed every challenge" in timed_hooks.status().problems(300)[0].cause
    assert timed_hooks.status().problems(300, service=True) == []


@pytest.mark.parametrize("change", [{"retry_schedule": "1s,5s"}, {"headers": {"X-Key": "corrected"}}])
def test_endpoint_pause_is_shown_and_cleared_by_settings_change(cli, hooks, receiver, change):
    endpoint_id = hooks.endpoints.create(receiver.url, retry_schedule="1h,6h").id
    receiver.set_responses(503)
    emit_deliveries(hooks, 100)
    attempt_count = hooks.deliver().attempts
    assert "Paused until" in cli("endpoints", "show", endpoint_id).stdout
    assert "paused, resumes in " in cli("status").stdout and cli.run_json("status")["paused_endpoints"] == 1

    receiver.set_responses(200)
    assert hooks.endpoints.update(endpoint_id, name="renamed").paused_until
    assert hooks.endpoints.update(endpoint_id, **change).paused_until is None
    assert hooks.deliver().delivered >= 100 - attempt_count > 0


def test_settings_change_does_not_clear_retry_after_pause(hooks, receiver):
    endpoint_id = hooks.endpoints.create(receiver.url).id
    receiver.set_responses(Response(429, {"retry-after": "600"}))
    deliver_event(hooks)
    assert hooks.endpoints.update(endpoint_id, retry_schedule="1s").paused_until


def test_deleting_endpoint_excludes_its_dead_letters_from_check(cli, hooks, receiver):
    endpoint_id = hooks.endpoints.create(receiver.url).id
    receiver.set_responses(404)
    deliver_event(hooks)
    cli("status", "--check", code=1)
    assert cli("status", "--check", "--service").stdout == "ok\n"

    hooks.endpoints.delete(endpoint_id)

    assert cli("status", "--check").stdout == "ok\n" and len(hooks.deliveries.list(dead=True)) == 1


def test_service_check_fails_on_worker_lag_but_not_on_endpoint_lag(timed_hooks, clock, receiver):
    timed_hooks.endpoints.create(receiver.url, retry_schedule="6h")
    receiver.set_responses(503)
    emit_deliveries(timed_hooks, 100)
    clock.advance_time(HOUR_SECONDS)
    assert "no worker is running" in timed_hooks.status().problems(300, service=True)[0].cause

    timed_hooks.deliver()  # Pauses the endpoint while the remaining deliveries are due.

    assert "overdue" in timed_hooks.status().problems(300)[0].cause
    assert timed_hooks.status().problems(300, service=True) == []


def test_killed_worker_is_reported_in_status_and_on_in_flight_delivery(cli, hooks, timed_hooks, clock, receiver, spawn):
    receiver.set_responses(blocked_response := BlockedResponse())
    [delivery_id] = populate_store(hooks, receiver, 1, 1)
    worker = spawn("deliver", "--watch")
    receiver.wait_for(1)
    worker.kill()
    worker.wait()
    blocked_response.open()
    clock.advance_time(60)
    assert f"(pid {worker.pid}) has died" in timed_hooks.status().problems(300, service=True)[0].cause

    hooks.deliver()

    assert (
        receiver.ids == [delivery_id] * 2
        and "may have been sent unrecorded" in cli("deliveries", "show", delivery_id).stdout
    )
    assert deliver_event(hooks).worker_lost_at is None and cli("status", "--check").stdout == "ok\n"


def test_terminated_worker_exits_1_when_store_stays_locked(db, hooks, receiver, spawn):
    receiver.set_responses(blocked_response := BlockedResponse())
    populate_store(hooks, receiver, 1, 1)
    worker = spawn("deliver", "--watch")
    receiver.wait_for(1)

    with hold_write_lock(db):
        blocked_response.open()
        worker.terminate()
        assert "could not be recorded" in worker.wait_for_exit(1).err


@pytest.mark.sqlite_only
def test_liveness_probe_fails_after_heartbeat_timeout(hooks):
    heartbeats = []
    metrics = Metrics(hooks)
    with run_worker_thread(hooks, heartbeat=lambda: heartbeats.append(metrics.record_heartbeat())):
        wait_until(lambda: heartbeats)
    with metrics.serve_http("127.0.0.1", 0) as url, httpx.Client(trust_env=False) as client:
        assert client.get(url.replace("metrics", "health")).status_code == 200
        metrics.heartbeat_timeout_seconds = 0.1
        wait_for_value(lambda: client.get(url.replace("metrics", "health")).status_code, 503)


def test_worker_log_includes_account(cli, hooks, receiver):
    hooks.endpoints.create(receiver.url, account="acme")
    hooks.emit("a.b", account="acme")
    assert '"account":"acme"' in cli("deliver", "--json").stderr


def test_worker_lag_is_found_behind_more_overdue_endpoints(timed_hooks, clock, monkeypatch):
    set_store_config(monkeypatch, timed_hooks, status_lag_sample_size=1)
    for account in ("served", "starved"):
        timed_hooks.endpoints.create("https://example.com", account=account)
        timed_hooks.emit("a.b", account=account)
        clock.advance_time(100)
    with timed_hooks._db.write() as connection:
        connection.execute(
            t"UPDATE endpoints SET last_attempt_at = {timed_hooks._db.get_time() - 10} WHERE account = 'served'"
        )

    status = timed_hooks.status()

    assert (round(status.oldest_due_seconds), round(status.own_lag_seconds)) == (200, 100)
