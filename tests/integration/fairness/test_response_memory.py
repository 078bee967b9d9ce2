"""Responses that a client reads slowly, or never, use bounded memory and time."""

import json
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPResponse
from logging import ERROR
from pathlib import Path
from queue import SimpleQueue
from urllib.parse import urlsplit

import pytest

from hookctl.core.limits import ServerLimits
from hookctl.web.serving import run_api_server
from support.listener import post_request
from support.network import wait_for_value

pytestmark = pytest.mark.sqlite_only

KIB = 1024
MIB = 1024 * KIB
URL = "https://one.example/hook"
SHORT_TIMEOUT_PROGRAM = (
    sys.executable,
    "-c",
    """
from functools import partial
from hookctl.cli.launch import main
from hookctl.core.limits import ServerLimits
from hookctl.web import serving
serving.run_api_server = partial(serving.run_api_server, server_limits=ServerLimits(stall_timeout_seconds=1))
main()
""",
)


@pytest.fixture
def start_server(hooks, caplog):
    """Start `serve` on a thread with a memory budget of 8 MiB, and return its port."""
    stop = threading.Event()
    log_events = SimpleQueue()

    def serve_on_thread(timeout=100):
        limits = ServerLimits(memory_budget_bytes=8 * MIB, stall_timeout_seconds=timeout)
        executor.submit(
            run_api_server,
            hooks,
            "127.0.0.1",
            0,
            (),
            server_limits=limits,
            sender=None,
            report=log_events.put,
            stop=stop,
        )
        return urlsplit(log_events.get(timeout=45)[0].details["url"]).port

    with ThreadPoolExecutor(1) as executor:
        yield serve_on_thread
        stop.set()
    assert [record.message for record in caplog.get_records("call") + caplog.records if record.levelno >= ERROR] == []


@pytest.fixture
def send_request():
    """Send a GET `count` times on a new socket with a small receive buffer, and return the socket unread."""
    with ExitStack() as stack:

        def send_get(port, path, headers, count=1):
            client = stack.enter_context(socket.socket())
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8 * KIB)
            client.settimeout(45)
            client.connect(("127.0.0.1", port))
            lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
            client.sendall(f"GET {path} HTTP/1.1\r\nhost: x\r\n{lines}\r\n".encode() * count)
            return client

        yield send_get


def create_headers(hooks, account):
    return {"authorization": f"Bearer {hooks.tokens.create(account=account, all_accounts=account is None).token}"}


def emit_large_event(hooks, account, size=MIB):
    """Return the event's API path."""
    return "/webhooks/events/" + hooks.emit("a.b", "x" * (size - KIB), account=account).id


def peek_status(client):
    return int(client.recv(12, socket.MSG_PEEK).split()[1])


def count_remaining_bytes(client):
    size = 0
    with suppress(ConnectionResetError):
        while chunk := client.recv(MIB):
            size += len(chunk)
    return size


def get_peak_memory(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * KIB


@pytest.mark.parametrize("token_account", ["noisy", None])
def test_unread_downloads_are_limited_to_half_of_budget(hooks, start_server, send_request, token_account):
    path = emit_large_event(hooks, "noisy")
    headers = create_headers(hooks, token_account)
    port = start_server()

    clients = [send_request(port, path, headers) for _ in range(12)]

    assert sorted(map(peek_status, clients)) == [200] * 4 + [503] * 8
    with closing(HTTPResponse(max(clients, key=peek_status))) as rejection:
        rejection.begin()
        assert (rejection.headers["retry-after"], json.load(rejection)["code"]) == ("2", "busy")
    other_path = emit_large_event(hooks, "quiet")
    assert post_request(port, None, create_headers(hooks, "quiet"), other_path, method="GET").status == 200

    for client in clients:
        client.close()
    wait_for_value(lambda: post_request(port, None, headers, path, method="GET").status, 200)


def test_portal_downloads_count_in_the_budget(hooks, start_server, send_request):
    hooks.endpoints.create(URL, account="noisy")
    emit_large_event(hooks, "noisy")
    session, _ = hooks.portal.sign_in(hooks.portal.link(account="noisy").url.partition("#link=")[2])
    path = f"/portal/pages/deliveries/{hooks.deliveries.list()[0].id}/body"
    port = start_server()

    clients = [send_request(port, path, {"authorization": f"Bearer {session}"}) for _ in range(6)]

    assert sorted(map(peek_status, clients)) == [200] * 4 + [503] * 2


def test_largest_reservation_owner_is_evicted_for_another_account(hooks, start_server, send_request):
    port = start_server()
    for account in ("first", "second", "third"):
        path = emit_large_event(hooks, account)
        headers = create_headers(hooks, account)
        assert 200 in [peek_status(send_request(port, path, headers)) for _ in range(4)]

    response = post_request(port, None, create_headers(hooks, "quiet"), emit_large_event(hooks, "quiet"), method="GET")

    assert (response.status, len(json.loads(response.body)["data"])) == (200, MIB - KIB)


def test_response_to_write_is_never_rejected(hooks, start_server, send_request):
    endpoint = hooks.endpoints.create(URL, account="noisy", events=[f"{index:0250}" for index in range(900)])
    path = f"/webhooks/endpoints/{endpoint.id}"
    headers = create_headers(hooks, "noisy")
    port = start_server()
    oldest = send_request(port, path, headers)
    assert peek_status(oldest) == 200
    assert [peek_status(send_request(port, path, headers)) for _ in range(20)][-1] == 503

    response = post_request(port, '{"name": "new"}', headers, path, method="PATCH")

    assert (response.status, json.loads(response.body)["name"]) == (200, "new")
    assert count_remaining_bytes(oldest) < len(response.body)


def test_response_larger_than_budget_is_sent(hooks, start_server):
    path = emit_large_event(hooks, "acme", 4 * MIB)
    port = start_server()

    assert post_request(port, None, create_headers(hooks, "acme"), path, method="GET").status == 200


@pytest.mark.parametrize("request_count", [1, 5])
def test_unread_response_is_aborted_after_stall_timeout(hooks, start_server, send_request, request_count):
    path = emit_large_event(hooks, "acme", 4 * MIB)
    headers = create_headers(hooks, "acme")
    port = start_server(timeout=0.5)
    clients = [send_request(port, path, headers, count=request_count) for _ in range(2)]
    assert list(map(peek_status, clients)) == [200, 200]

    wait_for_value(lambda: post_request(port, None, headers, path, method="GET").status, 200)

    assert count_remaining_bytes(clients[0]) < MIB


def test_slow_reader_receives_complete_response(hooks, start_server, send_request):
    path = emit_large_event(hooks, "acme", 2 * MIB)
    client = send_request(start_server(timeout=1), path, create_headers(hooks, "acme"))

    with closing(HTTPResponse(client)) as response:
        response.begin()
        body = b""
        while chunk := response.read(64 * KIB):
            body += chunk
            time.sleep(0.05)

    assert len(json.loads(body)["data"]) == 2 * MIB - KIB


def test_pipelined_downloads_are_all_sent(hooks, start_server, send_request):
    path = emit_large_event(hooks, "acme")
    client = send_request(start_server(), path, create_headers(hooks, "acme"), count=6)

    with client.makefile("rb") as stream:
        for _ in range(6):
            header_bytes = b"".join(iter(stream.readline, b"\r\n"))
            assert header_bytes.startswith(b"HTTP/1.1 200")
            assert (
                json.loads(stream.read(int(header_bytes.partition(b"content-length: ")[2].split()[0])))["type"] == "a.b"
            )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_unread_pipelined_requests_take_bounded_memory(hooks, spawn, send_request):
    process = spawn("serve", "--host", "127.0.0.1", "--port", 0, "--json", program=SHORT_TIMEOUT_PROGRAM)
    port = urlsplit(process.wait_for_url()).port
    baseline = get_peak_memory(process)

    with suppress(ConnectionError):
        count_remaining_bytes(send_request(port, "/unknown", {}, count=50_000))

    assert get_peak_memory(process) - baseline < 40 * MIB
    assert "Traceback" not in process.err


def test_sigterm_ends_serve_during_an_unread_download(hooks, spawn, send_request):
    path = emit_large_event(hooks, "acme", 4 * MIB)
    headers = create_headers(hooks, "acme")
    process = spawn("serve", "--host", "127.0.0.1", "--port", 0, program=SHORT_TIMEOUT_PROGRAM)
    assert peek_status(send_request(urlsplit(process.wait_for_url()).port, path, headers)) == 200

    process.send_signal(signal.SIGTERM)

    assert process.wait(15) == 0
    assert "Traceback" not in process.err
