"""The request log of `serve`."""

import json
import threading
from urllib.parse import quote

import httpx
import pytest

from hookctl.core.errors import StoreUnavailable
from hookctl.core.limits import ServerLimits
from hookctl.store import events
from support.network import wait_for_value, wait_until

pytestmark = pytest.mark.sqlite_only


def get_log_details(log_events, name):
    return [log_event.details for log_event in log_events if log_event.name == name]


def test_request_log_identifies_caller_and_omits_credentials(db, hooks, spawn, receiver):
    token = hooks.tokens.create(account="acme")
    endpoint = hooks.endpoints.create(receiver.url, account="acme", name="B2")
    secret = "whsec_abc/def/Ghi+0123456789abcdefABCDEF="
    server = spawn("serve", "--port", 0, "--json")
    url = server.wait_for_output(r'"url": ?"([^"]+)"')[1]
    with httpx.Client(base_url=url, headers={"authorization": f"Bearer {token.token}"}, trust_env=False) as api:
        api.get("/webhooks/events", params={"resource": "private-value"})
        api.post("/webhooks/endpoints/B2/rotate-secret", json={"secret": "whsec_" + "QUJD" * 8})
        api.get(f"/webhooks/endpoints/{endpoint.id}", headers={"authorization": "Bearer hk_wrong"})
        for path_segment in (
            token.token,
            secret,
            secret.removeprefix("whsec_abc/def/"),
            quote("a\n\x1b[2J"),
            quote("a\n"),
        ):
            api.get(f"/webhooks/endpoints/{path_segment}")
    server.stop()

    lines = [line for line in server.lines if line["event"] == "serve.request"]
    assert [
        (line["method"], line["path"], line["status_code"], line["account"], line["token_id"]) for line in lines
    ] == [
        ("GET", "/webhooks/events", 200, "acme", token.id),
        ("POST", "/webhooks/endpoints/B2/rotate-secret", 200, "acme", token.id),
        ("GET", f"/webhooks/endpoints/{endpoint.id}", 401, None, None),
        *[("GET", "/webhooks/endpoints/***", 404, "acme", token.id)] * 5,
    ]
    assert all(line["duration_ms"] > 0 and line["client"] in ("127.0.0.1", "::1") for line in lines)
    for sensitive_text in ("hk_", "whsec_", "private-value", "Ghi"):
        assert sensitive_text not in json.dumps(server.lines) + server.err


def test_blocked_log_does_not_delay_responses_and_reports_dropped_count(start_api):
    limits = ServerLimits(max_queued_log_entries=2)
    blocked = threading.Event()
    unblocked = threading.Event()
    log_events = []
    api = start_api(
        log=lambda batch: (blocked.set(), unblocked.wait(60), log_events.extend(batch)), server_limits=limits
    )()
    api.get("/health")
    assert blocked.wait(60)

    assert [api.post("/webhooks/events", json={"type": "a"}).status_code for _ in range(6)] == [201] * 6

    unblocked.set()
    wait_until(lambda: get_log_details(log_events, "serve.unlogged"))

    def count_requests():
        dropped_count = sum(details["count"] for details in get_log_details(log_events, "serve.unlogged"))
        return len(get_log_details(log_events, "serve.request")) + dropped_count

    wait_for_value(count_requests, 7)


def test_log_write_error_does_not_fail_request_and_logging_resumes(start_api):
    log_events = []
    failures = [OSError("disk full")]

    def write_log(batch):
        if failures:
            raise failures.pop()
        log_events.extend(batch)

    assert start_api(log=write_log)().post("/webhooks/events", json={"type": "a"}).status_code == 201
    wait_for_value(lambda: get_log_details(log_events, "serve.unlogged"), [{"count": 1}])


@pytest.mark.parametrize(("error", "status"), [(StoreUnavailable("the disk at /srv is full"), 503), (KeyError(), 500)])
def test_server_error_is_logged_and_cause_is_hidden_from_client(start_api, monkeypatch, error, status):
    def raise_error(*args):
        raise error

    log_events = []
    monkeypatch.setattr(events, "fetch_page", raise_error)

    response = start_api(log=log_events.extend)().get("/webhooks/events")

    wait_until(lambda: get_log_details(log_events, "serve.request"))
    assert response.status_code == get_log_details(log_events, "serve.request")[0]["status_code"] == status
    assert get_log_details(log_events, "serve.store_error") == [{"error": "the disk at /srv is full"}] * (status == 503)
    assert "/srv" not in response.text
