"""The fast path of `POST /webhooks/events`. It needs a request in one write, so these tests use raw sockets."""

import json
import queue
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from hookctl.core.errors import CommitInDoubt, LockTimeoutError
from hookctl.core.limits import ServerLimits
from hookctl.net.memory_budget import MAX_UNCOUNTED_RESPONSE_BYTES, Reservation
from hookctl.store.db.config import StoreConfig
from hookctl.store.queue import ingestion
from hookctl.web.api import emit_fast_path
from support.faults import hold_account_lock
from support.network import wait_until


@pytest.fixture
def accepted(monkeypatch):
    """Return a list of whether the fast path accepted each request. It declines one with the header `x-decline`."""
    decisions = []
    accept_request = emit_fast_path.EmitFastPath.accept_request

    def record_decision(self, connection, exchange, request_bytes):
        is_declined = b"x-decline" in dict(exchange.scope["headers"])
        decisions.append(not is_declined and accept_request(self, connection, exchange, request_bytes))
        return decisions[-1]

    monkeypatch.setattr(emit_fast_path.EmitFastPath, "accept_request", record_decision)
    return decisions


def build_request(api, event, *header_lines):
    body = json.dumps(event)
    head = ["POST /webhooks/events HTTP/1.1", "host: a", f"authorization: {api.headers['authorization']}"]
    return "\r\n".join([*head, *header_lines, f"content-length: {len(body)}", "", body]).encode()


def send_requests(api, *requests):
    """Send `requests` in one write, and return the responses without their dates and ids."""
    with socket.create_connection((api.base_url.host, api.base_url.port), timeout=20) as connection:
        connection.sendall(b"".join(requests))
        connection.shutdown(socket.SHUT_WR)
        with connection.makefile("rb") as responses:
            return re.sub(r"date: .*\n|(?<=evt_)\w+", "", responses.read().decode())


def get_statuses(responses):
    return [int(status) for status in re.findall(r"HTTP/1\.1 (\d+)", responses)]


@pytest.mark.sqlite_only
def test_fast_path_and_route_respond_and_log_identically(accepted, start_api, hooks, monkeypatch):
    log_events = queue.SimpleQueue()
    create_client = start_api(log=lambda events: [log_events.put(event) for event in events])
    store_errors = []
    emit_groups = ingestion.emit_groups

    def fail_or_emit(*arguments, **options):
        if store_errors:
            raise store_errors.pop()
        return emit_groups(*arguments, **options)

    def run_requests(*header_lines):
        api = create_client()
        [token] = hooks.tokens.list()
        event = {"type": "a.b", "account": token.id}

        def post_event(*extra_lines, store_error=None, **fields):
            store_errors.extend([store_error] if store_error else [])
            request = build_request(api, event | fields, "connection: close", *header_lines, *extra_lines)
            return send_requests(api, request).replace(token.id, "")

        responses = [
            post_event(),  # caches the token
            post_event("Idempotency-Key: k", "Idempotency-Key: ignored"),
            post_event(key="k"),
            post_event(key="k", data=1),
            post_event(type=""),
            post_event(store_error=LockTimeoutError("the account is locked")),
            post_event(store_error=CommitInDoubt("the connection was lost")),
        ]
        hooks.tokens.revoke(token.id)
        responses.append(post_event())
        events = (event for event in iter(lambda: log_events.get(timeout=20), None) if event.name == "serve.request")
        log = [next(events).details for _ in responses]
        return responses, [
            entry | {"at": 0, "duration_ms": 0, "token_id": entry["token_id"] == token.id} for entry in log
        ]

    monkeypatch.setattr(ingestion, "emit_groups", fail_or_emit)
    responses, log = run_requests()

    assert (responses, log) == run_requests("x-decline: 1")
    assert get_statuses("".join(responses)) == [201, 201, 200, 409, 400, 201, 503, 401]
    assert accepted[:8] == [False, True, True, True, False, True, True, True]


@pytest.mark.sqlite_only
def test_fast_path_keeps_roles_pipelining_order_memory_budget_and_graceful_shutdown(accepted, start_api, monkeypatch):
    stop = threading.Event()
    stopping_event = {"type": "stop"}
    create_client = start_api(server_limits=ServerLimits(memory_budget_bytes=4000), stop=stop)
    api = create_client()
    event = {"type": "a.b", "data": "x" * 1000}
    emit_groups = ingestion.emit_groups

    def stop_and_emit(db, groups, **options):
        if groups[0][0].type == stopping_event["type"]:
            stop.set()
        return emit_groups(db, groups, **options)

    monkeypatch.setattr(ingestion, "emit_groups", stop_and_emit)
    try:
        for client, status in [(create_client("acme"), 403)] * 2 + [(api, 201)] * 5:
            assert get_statuses(send_requests(client, build_request(client, event))) == [status]
        assert get_statuses(send_requests(api, build_request(api, event | {"data": "x" * 2000}))) == [503]
        small_requests = [build_request(api, {"type": event_type}) for event_type in ("a.b", "", "a.b")]
        assert get_statuses(send_requests(api, *small_requests)) == [201, 400, 201]
        assert get_statuses(send_requests(api, build_request(api, stopping_event))) == [201]
    finally:
        stop.set()
    assert accepted == [False] * 3 + [True] * 4 + [False, True, True]


@pytest.mark.sqlite_only
def test_large_response_is_charged_to_the_memory_budget_and_emitted_once(accepted, start_api, hooks, monkeypatch):
    endpoint_count = MAX_UNCOUNTED_RESPONSE_BYTES // 32  # each delivery id adds 33 bytes to the response
    with hooks.atomic():
        for _ in range(endpoint_count):
            hooks.endpoints.create("https://example.com/hooks", events=["a.b"])
    reserved_byte_counts = []
    start_download = Reservation.start_download

    def record_reserved_bytes(self, connection, size, **options):
        start_download(self, connection, size, **options)
        reserved_byte_counts.append(self._budget.total_bytes - self._budget.free_bytes)

    monkeypatch.setattr(Reservation, "start_download", record_reserved_bytes)
    api = start_api()()
    unmatched_request = build_request(api, {"type": "unmatched"})
    send_requests(api, unmatched_request)  # caches the token

    responses = send_requests(api, build_request(api, {"type": "a.b"}), unmatched_request)

    assert accepted == [False, True]
    assert get_statuses(responses) == [201, 201]
    assert responses.count('"msg_') == endpoint_count
    assert reserved_byte_counts == [int(re.search(r"content-length: (\d+)", responses)[1])]
    assert len(hooks.events.list(type="a.b")) == 1


@pytest.mark.postgres_only
def test_locked_account_is_retried_without_delaying_other_accounts(accepted, start_api, hooks, monkeypatch):
    api = start_api(store_config=StoreConfig(short_lock_timeout_seconds=0.1))()
    is_isolated = threading.Event()
    emit_groups = ingestion.emit_groups

    def record_isolation(db, groups, *, is_shared=False):
        if not is_shared:
            is_isolated.set()
        return emit_groups(db, groups, is_shared=is_shared)

    def post_event(account):
        return get_statuses(send_requests(api, build_request(api, {"type": "a.b", "account": account})))

    post_event("locked")  # caches the token
    monkeypatch.setattr(ingestion, "emit_groups", record_isolation)
    with ThreadPoolExecutor(2) as executor, hold_account_lock(hooks, "locked"):
        blocked_posts = [executor.submit(post_event, "locked")]
        assert is_isolated.wait(20)
        blocked_posts.append(executor.submit(post_event, "locked"))
        wait_until(lambda: len(accepted) == 3)
        assert post_event("unlocked") == [201]
        assert not any(post.done() for post in blocked_posts)

    assert [post.result() for post in blocked_posts] == [[201], [201]]
    assert accepted == [False, True, False, True]
    assert [event.sequence for event in hooks.events.list(account="locked")] == [4, 3, 2, 1]
