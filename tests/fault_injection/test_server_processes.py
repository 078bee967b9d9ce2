"""The child processes of `serve --workers N`."""

import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from support.listener import post_request
from support.network import wait_for_value, wait_until
from support.work import populate_store, wait_for_workers

pytestmark = [pytest.mark.sqlite_only, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

EVENT = b'{"type": "a.b"}'


@pytest.fixture
def headers(hooks):
    return {"authorization": f"Bearer {hooks.tokens.create(all_accounts=True).token}"}


def start_servers(spawn, *arguments):
    """Return the parent process and its port."""
    parent = spawn("serve", "--host", "127.0.0.1", "--port", 0, "--workers", 2, "--json", *arguments, process_group=0)
    return parent, urlsplit(parent.wait_for_url()).port


def list_child_pids(parent):
    return [
        int(pid) for path in Path(f"/proc/{parent.pid}/task").glob("*/children") for pid in path.read_text().split()
    ]


def count_descriptors(pid):
    """Return the number of open file descriptors, which is 0 once the process has exited."""
    with suppress(OSError):
        return len(list(Path(f"/proc/{pid}/fd").iterdir()))
    return 0


def post_event(port, headers):
    return post_request(port, EVENT, headers, "/webhooks/events").status


def is_refused(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) != 0


def start_upload(port, headers):
    """Return a connection whose request is in progress, and still needs `EVENT` as its body."""
    connection = HTTPConnection("127.0.0.1", port, timeout=45)
    connection.request(
        "POST", "/webhooks/events", headers=headers | {"content-length": len(EVENT), "expect": "100-continue"}
    )
    assert connection.sock.recv(100).startswith(b"HTTP/1.1 100")
    return connection


def test_servers_share_port_and_log_and_shut_down_gracefully(db, hooks, receiver, spawn, headers):
    populate_store(hooks, receiver, 1, 0)
    parent, port = start_servers(spawn, "--deliver")
    second_server = spawn("serve", "--host", "127.0.0.1", "--port", port, "--workers", 2)
    worker_pids = wait_for_workers(db, 2)
    initial_counts = {pid: count_descriptors(pid) for pid in list_child_pids(parent) if pid not in worker_pids}

    with ExitStack() as stack:
        for _ in range(60):
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        wait_for_value(
            lambda: [count_descriptors(pid) > count + 5 for pid, count in initial_counts.items()], [True] * 2
        )
    with ThreadPoolExecutor(8) as executor:
        assert set(executor.map(post_event, [port] * 40, [headers] * 40)) == {201}
    receiver.wait_for(40)
    assert f"port {port} is in use" in second_server.wait_for_exit(1).err

    upload = start_upload(port, headers)
    os.killpg(parent.pid, signal.SIGINT)
    wait_until(lambda: is_refused(port))
    upload.send(EVENT)
    assert upload.getresponse().status == 201

    event_names = [line["event"] for line in parent.wait_for_exit().lines]
    assert event_names[0] == "serve.ready"
    assert [event_names.count(name) for name in ("serve.ready", "serve.request", "server.replaced")] == [1, 41, 0]


def test_killed_server_is_replaced_and_killed_parent_leaves_no_orphan(spawn, headers):
    parent, port = start_servers(spawn)

    for pid in list_child_pids(parent):
        os.kill(pid, signal.SIGKILL)
    wait_for_value(lambda: parent.out.count("server.replaced"), 2)
    assert [post_event(port, headers) for _ in range(10)] == [201] * 10
    assert parent.out.count("serve.ready") == 1

    wait_for_value(lambda: len(list_child_pids(parent)), 2)
    child_pids = list_child_pids(parent)
    parent.kill()
    wait_until(lambda: is_refused(port) and not any(map(count_descriptors, child_pids)))


def test_second_signal_ends_servers_during_an_upload(spawn, headers):
    parent, port = start_servers(spawn)
    upload = start_upload(port, headers)

    parent.terminate()
    wait_until(lambda: is_refused(port))
    parent.terminate()

    parent.wait_for_exit(130)
    with upload.sock as client:
        assert client.recv(100) == b""  # a graceful shutdown would end with a 408 or 503
