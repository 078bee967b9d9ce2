"""Graceful shutdown: a listener stops even while it is blocked, and reports unfinished work."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from hookctl.core.limits import ServerLimits
from hookctl.net.transport import OutOfResourcesError
from hookctl.receiver import forwarder
from hookctl.store.inbox import accepting
from support.faults import Relay, hold_write_lock, is_postgres
from support.listener import SECRET, post_request, sign_headers
from support.network import find_free_port, wait_for_value, wait_until

# The real command, with a short grace period passed to `listen`.
SHORT_GRACE_PROGRAM = """
from functools import partialmethod
from hookctl.cli.launch import main
from hookctl import Hookctl
from hookctl.core.limits import ServerLimits
limits = ServerLimits(forwarder_grace_seconds=0.2)
Hookctl.listen = partialmethod(Hookctl.listen, server_limits=limits)
main()
"""


@contextmanager
def lock_inbox(db):
    if is_postgres(db):
        import psycopg

        with psycopg.connect(db) as connection:
            connection.execute("LOCK hookctl.inbox IN EXCLUSIVE MODE")
            yield
    else:
        with hold_write_lock(db):
            yield


@pytest.fixture
def spawn_forwarder(spawn, receiver):
    """Return a function that spawns a listener with two forwards in flight. `release` unblocks the first."""

    def spawn_and_send(*options):
        port = find_free_port()
        release = threading.Event()
        receiver.set_responses(lambda request: release.wait(100) and 200, receiver.block_until_closed, 200)
        command = ("listen", "--port", port, "--secret", SECRET, "--forward", receiver.url, *options)
        process = spawn(*command, program=(sys.executable, "-c", SHORT_GRACE_PROGRAM))
        process.wait_for_url()
        for count in (1, 2):
            post_request(port, b"{}", sign_headers(b"{}", id=f"msg_{count}"))
            receiver.wait_for(count)
        return process, port, release

    return spawn_and_send


@pytest.mark.parametrize("options", [[], ["--count", 2]], ids=["serving", "count reached"])
def test_listener_stops_with_unrecorded_results_when_store_is_locked(
    db, hooks, spawn_forwarder, listen, receiver, options
):
    process, port, release = spawn_forwarder(*options)

    with lock_inbox(db):
        release.set()
        process.wait_for_output("Waiting for the store")
        assert "Stopping with 2 forwarded but not recorded" in process.stop().err

    listen(port=port, forward=receiver.url)
    wait_for_value(lambda: len(hooks.inbox.list(status="processed")), 2)
    assert sorted(receiver.ids) == ["msg_1", "msg_1", "msg_2", "msg_2"]


@pytest.mark.postgres_only
def test_listener_stops_with_unrecorded_results_when_store_is_unreachable(db, spawn_forwarder):
    with Relay(db) as relay:
        process, _, release = spawn_forwarder("--db", relay.url)
        relay.is_refusing = True
        relay.drop_connections()
        release.set()
        process.wait_for_output("Waiting for the store")

        assert "will forward them again" in process.stop().err


def test_request_retries_locked_store_until_shutdown(db, listen, receiver, monkeypatch):
    store_requests = accepting.store_requests
    attempts = []
    monkeypatch.setattr(
        accepting, "store_requests", lambda *args, **options: attempts.append(1) or store_requests(*args, **options)
    )
    listen().stop()

    with ThreadPoolExecutor(1) as executor, lock_inbox(db):
        listener = listen(forward=receiver.url)
        response_future = executor.submit(listener.send)
        wait_until(lambda: len(attempts) > 1)

        assert listener.stop() == {"rejected": 1}
        assert response_future.result() == (503, "rejected")


def test_shutdown_interrupts_response_delay(spawn):
    port = find_free_port()
    process = spawn("listen", "--port", port, "--secret", SECRET, "--delay", "1h")
    process.wait_for_url()

    with ThreadPoolExecutor(1) as executor:
        response_future = executor.submit(post_request, port, b"{}", sign_headers(b"{}"))
        process.wait_for_output("accepted")
        process.stop()

    assert response_future.result().status == 200


def test_delay_applies_to_last_request_of_count(listen):
    listener = listen(count=1, delay="500ms")
    start_time = time.monotonic()

    assert listener.send() == (200, "accepted")
    assert time.monotonic() - start_time >= 0.49


def test_shutdown_interrupts_slow_upload(listen):
    listener = listen(server_limits=ServerLimits(stall_timeout_seconds=1))

    with listener.connect() as client, ThreadPoolExecutor(1) as executor:
        client.sendall(b"POST /hooks HTTP/1.1\r\nhost: x\r\nexpect: 100-continue\r\ncontent-length: 30000000\r\n\r\n")
        assert b"100 Continue" in client.recv(100)
        executor.submit(listener.stop)
        client.settimeout(0.05)
        with suppress(ConnectionError):
            for _ in range(900):
                with suppress(TimeoutError):
                    client.sendall(bytes(4096))
                    assert b"503" in client.recv(100)
                    return
            pytest.fail("the listener did not close the connection")


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("error", "expected_message"),
    [(ValueError(), "cannot send it"), (OutOfResourcesError("out of sockets"), "is postponed")],
)
def test_unsendable_forward_is_reported_and_does_not_block_others(
    db, listen, receiver, monkeypatch, error, expected_message
):
    send_message = forwarder.send_message

    async def send_or_raise(client, message, redactor):
        if message.headers["webhook-id"] == "unsendable":
            raise error
        return await send_message(client, message, redactor)

    monkeypatch.setattr(forwarder, "send_message", send_or_raise)
    listener = listen(forward=receiver.url, retry_schedule="1ms")
    listener.send(id="unsendable")
    wait_until(lambda: expected_message in str(listener.log_events[-1].message))
    listener.send(id="valid")

    assert receiver.wait_for(1)[0].id == "valid"


def test_listener_reports_pending_requests_that_it_cannot_forward(db, listen, receiver):
    receiver.set_responses(500)
    first_listener = listen(forward=receiver.url)
    first_listener.send()
    first_listener.stop()

    for options in ({}, {"scheme": "github", "forward": receiver.url}):
        next_listener = listen(port=first_listener.port, **options)
        next_listener.stop()
        assert "1 pending on this port will wait for a standard listener" in next_listener.log_events[1].message
