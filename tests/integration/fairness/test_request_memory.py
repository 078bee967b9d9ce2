"""Large, slow and unsigned requests use a bounded amount of server memory, and do not starve other requests."""

import json
import select
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from http.client import HTTPResponse
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from hookctl import Hookctl
from hookctl.core.limits import ServerLimits
from hookctl.net.memory_budget import MemoryBudget
from hookctl.receiver import diagnosis
from support.listener import OTHER_SECRET, SECRET, Listener, post_request, sign_headers
from support.network import wait_for_value, wait_until

KIB = 1024
MIB = 1024 * 1024
SMALL_BUDGET = ServerLimits(memory_budget_bytes=MIB, stall_timeout_seconds=100)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def budgets(monkeypatch):
    """Collect the `MemoryBudget` of each server that the test starts in this process."""
    created_budgets = []
    initialize = MemoryBudget.__init__
    monkeypatch.setattr(
        MemoryBudget, "__init__", lambda budget, limits: created_budgets.append(budget) or initialize(budget, limits)
    )
    return created_budgets


@pytest.fixture
def listener(budgets):
    with Hookctl() as hooks, closing(Listener(hooks, server_limits=SMALL_BUDGET)) as server:
        yield server


@pytest.fixture
def start_upload():
    """Yield a function that sends a request's headers and a partial body, and returns the socket."""
    with ExitStack() as stack:

        def send_partial_request(port, headers, content_length, partial_body=b"", path="/hooks"):
            lines = "".join(
                f"{name}: {value}\r\n" for name, value in (headers | {"content-length": content_length}).items()
            )
            client = stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=45))
            client.sendall(f"POST {path} HTTP/1.1\r\nhost: x\r\n{lines}\r\n".encode() + partial_body)
            return client

        yield send_partial_request


def read_response(client):
    with closing(HTTPResponse(client)) as response:
        response.begin()
        return response.status, response.headers["retry-after"], response.read()


def get_peak_memory(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * KIB


def create_bearer_headers(**scope):
    with Hookctl() as hooks:
        return {"authorization": f"Bearer {hooks.tokens.create(**scope).token}"}


@linux_only
@pytest.mark.parametrize(("client_count", "is_chunked"), [(100, False), (20, True)])
def test_listen_memory_is_bounded_under_concurrent_unsigned_uploads(spawn, client_count, is_chunked):
    process = spawn("listen", "--json", "--secret", SECRET, "--host", "127.0.0.1", "--port", 0)
    port = urlsplit(process.wait_for_url()).port
    chunk = b"\xff" * MIB
    body = [chunk] * 31 if is_chunked else chunk * 31

    with ThreadPoolExecutor(client_count) as executor:
        futures = [executor.submit(post_request, port, body, {}) for _ in range(client_count)]
        small_statuses = [post_request(port, b"{}", sign_headers(b"{}")).status for _ in range(10)]
    responses = {(future.result().status, future.result().headers["retry-after"]) for future in futures}

    assert (responses, small_statuses) == ({(400, None), (503, "2")}, [200] * 10)
    assert get_peak_memory(process) < 300 * MIB


@linux_only
def test_one_account_cannot_exhaust_serve_memory_budget(spawn, start_upload):
    noisy = create_bearer_headers(account="noisy")
    quiet = create_bearer_headers(account="quiet")
    application = create_bearer_headers(all_accounts=True)
    process = spawn("serve", "--port", 0)
    port = urlsplit(process.wait_for_url()).port

    stalled_clients = [start_upload(port, noisy, MIB, bytes(MIB - 1), "/webhooks/endpoints") for _ in range(300)]
    wait_until(lambda: len(select.select(stalled_clients, [], [], 0)[0]) >= 300 - 64)
    status, retry_after, problem = read_response(select.select(stalled_clients, [], [], 0)[0][0])

    assert (status, retry_after, json.loads(problem)["code"]) == (503, "2", "busy")
    assert post_request(port, None, quiet, "/webhooks/endpoints", method="GET").status == 200
    assert post_request(port, b'{"type": "a.b"}' + b" " * (31 * MIB), application, "/webhooks/events").status == 201
    assert get_peak_memory(process) < 300 * MIB


def test_content_length_alone_reserves_no_memory(listener, budgets, start_upload):
    for _ in range(20):
        start_upload(listener.port, {}, 400 * KIB)
    wait_for_value(lambda: len(budgets[0].uploads), 20)

    assert listener.send(bytes(450 * KIB)) == (200, "accepted")


def test_stalled_upload_is_evicted_for_received_bytes_but_not_for_declared_length(listener, budgets, start_upload):
    stalled_clients = []
    for size in (480 * KIB, 240 * KIB, 120 * KIB, 60 * KIB):
        free_bytes = budgets[0].free_bytes
        stalled_clients.append(start_upload(listener.port, sign_headers(bytes(size + 1)), size + 1, bytes(size)))
        wait_until(lambda max_free_bytes=free_bytes - size: budgets[0].free_bytes < max_free_bytes)
    start_upload(listener.port, {}, 100 * KIB)
    wait_for_value(lambda: len(budgets[0].uploads), 5)

    assert listener.send(bytes(100 * KIB)) == (200, "accepted")

    for client in stalled_clients:
        client.sendall(b"\0")
    assert [read_response(client)[:2] for client in stalled_clients] == [(503, "2")] + [(200, None)] * 3


def test_request_keeps_reservation_while_store_is_locked(listener, budgets, start_upload):
    body = bytes(400 * KIB)
    with Hookctl() as hooks, hooks.atomic():
        hooks.emit("holds.the.lock")
        pending_client = start_upload(listener.port, sign_headers(body), len(body), body)
        wait_until(lambda: budgets[0].free_bytes < MIB - len(body) and not budgets[0].uploads)
        assert listener.send(body) == (503, "rejected")

    assert read_response(pending_client)[0] == 200
    assert listener.send(body) == (200, "accepted")


def test_reservation_is_released_after_success_rejection_and_disconnect(listener, budgets, start_upload):
    disconnecting_client = start_upload(listener.port, {}, 2 * KIB, bytes(KIB))
    wait_until(lambda: budgets[0].free_bytes < MIB - KIB)
    disconnecting_client.close()
    requests = [(b"{}", sign_headers(b"{}")), (b"{}", {}), ([bytes(MIB)], {}), (bytes(MIB), {})]

    assert [listener.post(*request).status for request in requests] == [200, 400, 503, 503]
    wait_for_value(lambda: (budgets[0].free_bytes, budgets[0].bytes_by_owner, budgets[0].uploads), (MIB, {}, {}))


def test_long_incomplete_headers_are_evicted_before_short_ones():
    limits = replace(SMALL_BUDGET, max_incomplete_header_bytes=100 * KIB)
    with Hookctl() as hooks, closing(Listener(hooks, server_limits=limits)) as listener, ExitStack() as stack:
        short_client, *long_clients = (stack.enter_context(listener.connect()) for _ in range(4))
        short_client.sendall(b"GET / HTTP/1.1\r\n")
        for client in long_clients:
            client.sendall(b"POST / HTTP/1.1\r\nx-long: " + b"x" * 60 * KIB)

        assert read_response(select.select(long_clients, [], [], 45)[0][0])[:2] == (503, "2")
        short_client.sendall(b"host: x\r\n\r\n")
        assert read_response(short_client)[0] == 405


def test_rejected_body_is_truncated_to_1_mib_in_receipt():
    with Hookctl() as hooks, closing(Listener(hooks)) as listener:
        assert listener.send(bytes(2 * MIB), secret=OTHER_SECRET) == (401, "rejected")

    assert listener.request_results[0].message.body == bytes(MIB)


def test_mismatch_diagnosis_runs_once_off_event_loop_until_cpu_budget_is_exhausted(monkeypatch):
    diagnosis_threads = []
    find_cause = diagnosis._find_verified_cause
    monkeypatch.setattr(
        diagnosis,
        "_find_verified_cause",
        lambda *args: diagnosis_threads.append(threading.current_thread()) or find_cause(*args),
    )
    # With this share, the CPU budget does not refill during the test.
    limits = ServerLimits(max_diagnosis_cpu_share=1e-6, key_reload_delay_seconds=0)

    with Hookctl() as hooks, closing(Listener(hooks, secret=None, server_limits=limits)) as listener:
        hooks.endpoints.create(listener.url, secret=SECRET, allow_network=["127.0.0.1"])
        assert {listener.post(b"{}\n", sign_headers(b"{}")).status for _ in range(300)} == {401}
        assert listener.send() == (200, "accepted")
        [loop_thread] = listener._thread._threads

    diagnosed_flags = ["line ending" in receipt.reason for receipt in listener.request_results[:300]]
    assert all(diagnosed_flags[:50])
    assert sum(diagnosed_flags) == len(diagnosis_threads) < 300
    assert loop_thread not in diagnosis_threads
    assert "too many are rejected" in listener.request_results[299].reason


def test_throttled_rejection_releases_memory_and_does_not_delay_valid_requests(start_upload):
    limits = replace(SMALL_BUDGET, max_rejection_burst=2.5, max_rejections_per_second=1e-6, rejection_delay_seconds=100)

    with Hookctl() as hooks, closing(Listener(hooks, server_limits=limits)) as listener:
        assert [listener.post(b"{}", {}).status for _ in range(3)] == [400] * 3
        pending_client = start_upload(listener.port, {}, 400 * KIB, bytes(400 * KIB))
        wait_for_value(lambda: len(listener.request_results), 4)
        assert listener.send(bytes(400 * KIB)) == (200, "accepted")
        assert not select.select([pending_client], [], [], 0)[0]

    assert read_response(pending_client)[0] == 400
