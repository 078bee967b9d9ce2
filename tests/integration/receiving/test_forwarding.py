"""`listen --forward` and its inbox."""

import base64
import sqlite3
import threading
import time
from contextlib import closing

import pytest
from standardwebhooks import WebhookAsymmetric, WebhookAsymmetricSigner

from hookctl import Hookctl, StoreError, StoreUnavailable
from hookctl.cli import hints
from hookctl.core.deliveries.outcome import DEFAULT_SCHEDULE
from hookctl.receiver import forwarder
from hookctl.receiver.verification import sign_request
from hookctl.store.db.cipher import generate_key
from support.listener import (
    OTHER_SECRET,
    SCHEMES,
    SECRET,
    build_envelope,
    build_provider_request,
    post_request,
    provider_accepts,
    sign_headers,
)
from support.network import find_free_port, wait_for_value
from support.receiver import Receiver, Response


def wait_for_item(hooks, reference, **fields):
    """Wait until the inbox item `reference` has the values in `fields`, and return it."""
    wait_for_value(lambda: {name: getattr(hooks.inbox.show(reference), name) for name in fields}, fields)
    return hooks.inbox.show(reference)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_forward_preserves_request_and_renews_signature(listen, receiver, scheme):
    listener = listen(scheme=scheme, secret=[OTHER_SECRET, SECRET], tolerance="2h", forward=f"{receiver.url}?a=1")
    body, headers = build_provider_request(scheme, "id_1", f"{listener.url}?b=2", at=int(time.time()) - 3600)
    headers |= {"x-topic": "orders/paid", "authorization": "Bearer hush", "user-agent": "theirs", "x-empty": ""}

    assert listener.post(body, headers, "/hooks?b=2").status == 200

    [request] = receiver.wait_for(1)
    assert (request.path, request.body, request.headers["host"]) == ("/hooks?a=1&b=2", body, receiver.origin[7:])
    assert provider_accepts(scheme, body, request.headers, receiver.origin + request.path)
    renewed_headers = {"webhook-timestamp", "webhook-signature", "stripe-signature", "x-twilio-signature"}
    assert {name for name, value in headers.items() if request.headers.get_all(name) != [value]} <= renewed_headers


def test_forwarded_twilio_json_keeps_body_hash(listen, receiver):
    listener = listen(scheme="twilio", forward=receiver.url)
    message = sign_request(b'{"a": 1}', SECRET, scheme="twilio", url=listener.url)

    listener.post(message.body, message.headers, message.url.removeprefix(listener.origin))

    [request] = receiver.wait_for(1)
    assert request.path.count("bodySHA256") == 1
    assert provider_accepts("twilio", request.body, request.headers, receiver.origin + request.path)


def test_forward_keeps_original_signature_with_public_key_only(listen, receiver):
    private_key = "whsk_" + base64.b64encode(bytes(32)).decode()
    public_key = WebhookAsymmetricSigner(private_key).public_key()

    listen(secret=public_key, endpoint_id="ep_1", forward=receiver.url).post(
        b"{}", sign_request(b"{}", private_key, endpoint_id="ep_1").headers
    )

    [request] = receiver.wait_for(1)
    assert WebhookAsymmetric("ep_1", [public_key]).verify(request.body, dict(request.headers)) == {}


def test_only_accepted_requests_are_forwarded(hooks, listen, receiver):
    listener = listen(forward=receiver.url, respond=[500, 200], count=2)

    listener.send(id="simulated")
    listener.send(build_envelope(2), id="first")
    listener.send(build_envelope(2), id="first")
    listener.send(build_envelope(1), id="stale")
    listener.send(id="rejected", secret=OTHER_SECRET)
    listener.send(id="last")

    listener.run.result(45)
    assert sorted(receiver.ids) == ["first", "last"]
    assert {item.webhook_id: (item.status, item.attempt_count) for item in hooks.inbox.list()} == {
        "first": ("processed", 1),
        "stale": ("stale", 0),
        "last": ("processed", 1),
    }


def test_blocked_application_delays_no_response_and_receives_each_request_once(hooks, listen, receiver):
    release = threading.Event()
    receiver.set_responses(lambda request: release.wait(100) and 200)
    listener = listen(forward=receiver.url)

    assert {listener.send() for _ in range(20)} == {(200, "accepted")}
    assert len(receiver.wait_for(16)) == 16
    assert len(hooks.inbox.list(status="pending")) == 20
    release.set()

    wait_for_value(lambda: len(hooks.inbox.list(status="processed")), 20)
    assert len(receiver.ids) == len(set(receiver.ids)) == 20


def test_forward_is_retried_until_application_is_reachable(timed_hooks, clock, listen):
    port = find_free_port()
    listener = listen(timed_hooks, forward=f"http://127.0.0.1:{port}/hooks")

    assert listener.send(id="msg_a") == (200, "accepted")
    assert "connection error" in wait_for_item(timed_hooks, "msg_a", status="pending", attempt_count=1).last_error
    with Receiver(port=port) as application:
        clock.advance_time(6)
        assert wait_for_item(timed_hooks, "msg_a", status="processed").last_error is None
    assert application.ids == ["msg_a"]


def test_forward_fails_after_default_retry_schedule_and_can_be_replayed(timed_hooks, clock, listen, receiver):
    receiver.set_responses(500)
    listen(timed_hooks, forward=receiver.url).send(id="msg_a")

    for attempt_count, delay_seconds in enumerate(DEFAULT_SCHEDULE, 1):
        assert (
            wait_for_item(timed_hooks, "msg_a", attempt_count=attempt_count).next_attempt_at.timestamp()
            == clock() + delay_seconds
        )
        clock.advance_time(delay_seconds)
    failed = wait_for_item(timed_hooks, "msg_a", status="failed")
    assert (failed.attempt_count, failed.last_status_code, failed.next_attempt_at) == (9, 500, None)

    receiver.set_responses(500, 200)
    assert [item.status for item in timed_hooks.inbox.replay(failed=True)] == ["pending"]
    wait_for_item(timed_hooks, "msg_a", status="pending", attempt_count=1)
    clock.advance_time(5)
    wait_for_item(timed_hooks, "msg_a", status="processed")
    assert receiver.ids == ["msg_a"] * 11
    assert timed_hooks.inbox.replay(failed=True) == []


@pytest.mark.sqlite_only
@pytest.mark.parametrize("response", [Response(400), Response(410), Response(307, {"location": "/elsewhere"})])
def test_forward_is_not_retried_after_4xx_or_redirect(hooks, listen, receiver, response):
    receiver.set_responses(response)
    listener = listen(forward=receiver.url, retry_schedule="1ms", count=1)

    listener.send(id="msg_a")

    listener.run.result(45)
    item = hooks.inbox.show("msg_a")
    assert (item.status, item.last_status_code, len(receiver.requests)) == ("failed", response.status, 1)
    assert hints.get_code_hint(listener.log_events[-1].name, listener.log_events[-1].details).endswith(
        f"inbox replay {item.id}"
    )


def test_listener_resumes_forwards_in_flight_when_predecessor_was_killed(hooks, spawn, listen, receiver):
    receiver.set_responses(receiver.block_until_closed, 200)
    killed = spawn("listen", "--port", 0, "--secret", SECRET, "--forward", receiver.url)
    port = int(killed.wait_for_url().rpartition(":")[2])
    assert post_request(port, b"{}", sign_headers(b"{}", id="msg_a")).status == 200
    receiver.wait_for(1)
    killed.kill()
    killed.wait()

    successor = listen(port=port, forward=receiver.url)

    wait_for_item(hooks, "msg_a", status="processed")
    assert successor.send(id="msg_a") == (200, "duplicate")
    assert receiver.ids == ["msg_a", "msg_a"]


def test_shutdown_records_forwards_in_flight(hooks, listen, receiver):
    receiver.set_responses(lambda request: receiver.closing.wait(0.4) or 200)
    listener = listen(forward=receiver.url)
    listener.send(id="msg_a")
    receiver.wait_for(1)

    listener.stop()

    assert hooks.inbox.show("msg_a").status == "processed"


def test_replay_is_forwarded_only_by_listener_on_same_port(hooks, listen, receiver):
    storing_listener = listen()
    other_listener = listen(forward=f"{receiver.origin}/other")
    storing_listener.send(id="msg_a")
    storing_listener.stop()

    hooks.inbox.replay("msg_a")
    other_listener.send(id="msg_b")
    wait_for_item(hooks, "msg_b", status="processed")
    listen(port=storing_listener.port, forward=receiver.url)

    wait_for_item(hooks, "msg_a", status="processed")
    assert [(request.id, request.path) for request in receiver.requests] == [("msg_b", "/other"), ("msg_a", "/hooks")]


@pytest.mark.sqlite_only
def test_failed_result_write_is_retried_without_resending_request(hooks, listen, receiver, monkeypatch):
    record_and_lease_requests = forwarder.record_and_lease_requests
    errors = [StoreUnavailable("locked")] * 2

    def record_after_errors(store, results, *args):
        if results and errors:
            raise errors.pop()
        return record_and_lease_requests(store, results, *args)

    monkeypatch.setattr(forwarder, "record_and_lease_requests", record_after_errors)
    listen(forward=receiver.url).send(id="msg_a")

    wait_for_item(hooks, "msg_a", status="processed")
    assert (errors, receiver.ids) == ([], ["msg_a"])


@pytest.mark.sqlite_only
def test_listener_raises_store_error_when_store_has_moved(db, hooks, listen, receiver):
    release = threading.Event()
    receiver.set_responses(lambda request: release.wait(100) and 200)
    listener = listen(forward=receiver.url)
    listener.send()
    receiver.wait_for(1)

    with closing(sqlite3.connect(db)) as connection, connection:
        connection.execute("INSERT INTO meta (name, value) VALUES ('migrated_to', 'elsewhere')")
    release.set()

    with pytest.raises(StoreError, match="has moved"):
        listener.run.result(45)


def test_sender_credentials_are_encrypted_in_inbox(tmp_path, listen, receiver):
    listener = listen(Hookctl(tmp_path / "encrypted.db", key=generate_key()), forward=receiver.url)

    listener.post(b"{}", sign_headers(b"{}") | {"authorization": "Bearer hush-hush"})

    assert receiver.wait_for(1)[0].headers["authorization"] == "Bearer hush-hush"
    listener.stop()
    assert not any(b"hush-hush" in file.read_bytes() for file in tmp_path.glob("encrypted.db*"))
