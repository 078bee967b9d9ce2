"""The listener's verdicts, and the ids and sequences that it persists."""

import random
import select
import sqlite3
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from hookctl import StoreUnavailable
from support.listener import OTHER_SECRET, build_envelope, sign_headers
from support.network import wait_for_value

ACCEPTED = (200, "accepted")
DUPLICATE = (200, "duplicate")
STALE = (200, "stale")


def test_id_is_accepted_once_per_port_and_path(hooks, listen):
    first = listen()
    second = listen()

    assert first.send(id="msg_a") == ACCEPTED
    assert first.send(b'{"other":"body"}', id="msg_a") == DUPLICATE
    assert first.send(path="/hooks?try=2", id="msg_a") == DUPLICATE
    assert first.send(path="/other", id="msg_a") == ACCEPTED
    assert second.send(id="msg_a") == ACCEPTED
    assert [item.status for item in hooks.inbox.list()] == ["processed"] * 3


def test_ids_and_sequences_persist_across_restart(db, listen):
    first_listener = listen()
    first_listener.send(build_envelope(5), id="msg_a")
    first_listener.stop()

    restarted_listener = listen(port=first_listener.port)

    assert restarted_listener.send(build_envelope(5), id="msg_a") == DUPLICATE
    assert restarted_listener.send(build_envelope(4)) == STALE


def test_one_of_50_concurrent_duplicates_is_accepted(hooks, listen):
    listener = listen()
    headers = sign_headers(b"{}")
    barrier = threading.Barrier(50)

    def send_request(_):
        barrier.wait()
        return listener.post(b"{}", headers).status

    with ThreadPoolExecutor(50) as executor:
        assert set(executor.map(send_request, range(50))) == {200}
    assert Counter(listener.verdicts) == {"accepted": 1, "duplicate": 49}
    assert len(hooks.inbox.list()) == 1


def test_only_lower_sequence_of_same_account_resource_and_path_is_stale(hooks, listen):
    listener = listen()

    assert listener.send(build_envelope(5)) == ACCEPTED
    assert listener.send(build_envelope(4), id="msg_old") == STALE
    assert listener.send(build_envelope(4), id="msg_old") == DUPLICATE
    assert listener.send(build_envelope(5)) == ACCEPTED  # A replay has the original sequence.
    assert listener.send(build_envelope(4, resource="inv_8")) == ACCEPTED
    assert listener.send(build_envelope(4, resource=None)) == ACCEPTED
    assert listener.send(build_envelope(4, account="globex")) == ACCEPTED
    assert listener.send(build_envelope(4), path="/other") == ACCEPTED
    assert listener.send(build_envelope(2**63 - 1)) == ACCEPTED
    assert listener.send(build_envelope(2**63 - 2)) == STALE
    assert hooks.inbox.show("msg_old").verdict == "stale"


def test_highest_sequence_is_stored_after_concurrent_requests(db, listen):
    listener = listen()
    sequences = random.Random(1).sample(range(1, 41), 40)

    with ThreadPoolExecutor(20) as executor:
        assert {status for status, _ in executor.map(listener.send, map(build_envelope, sequences))} == {200}

    assert listener.send(build_envelope(39)) == STALE


def test_body_with_invalid_envelope_is_accepted(db, listen):
    listener = listen()
    listener.send(build_envelope(5))
    bodies = [
        *(build_envelope(sequence) for sequence in ("4", 4.5, -1, 2**64, None)),
        *(build_envelope(4, resource) for resource in ({"id": 7}, "a\0b", "\ud83d", "x" * 5000)),
        b'["resource"]',
        b'{"resource":"\xff","sequence":4}',
        b'{"resource":"inv_7","deep":' + b"[" * 100_000,
    ]

    assert [listener.send(body) for body in bodies] == [ACCEPTED] * len(bodies)


def test_id_and_path_length_limits_are_exact(db, listen):
    listener = listen()
    rng = random.Random(2)
    multibyte_names = ["".join(chr(rng.randrange(0x20000, 0x2A000)) for _ in range(255)) for _ in range(2)]
    path = "/" + rng.randbytes(256).hex()[:511]

    assert listener.send(build_envelope(1, *multibyte_names), path, id="i" * 255) == ACCEPTED
    assert listener.send(id="i" * 256) == (400, "rejected")
    assert listener.send(path=path + "x") == (400, "rejected")


def test_rejected_request_stores_neither_id_nor_sequence(listen):
    listener = listen()

    assert listener.send(build_envelope(9), id="msg_a", secret=OTHER_SECRET) == (401, "rejected")
    assert listener.send(build_envelope(1), id="msg_a") == ACCEPTED
    assert listener.send(build_envelope(1), id="msg_a", secret=OTHER_SECRET) == (401, "rejected")


def test_respond_applies_status_codes_to_verified_requests_in_order_and_repeats_last(listen):
    listener = listen(respond=[500, 429, 202])

    assert listener.send(build_envelope(9), id="msg_a") == (500, "simulated")
    assert listener.send(secret=OTHER_SECRET) == (401, "rejected")
    assert listener.send(build_envelope(9), id="msg_a") == (429, "simulated")
    assert listener.send(build_envelope(1), id="msg_a") == (202, "accepted")
    assert listener.send(build_envelope(1), id="msg_a") == (202, "duplicate")


@pytest.mark.parametrize("status", [204, 304, 302, 410, 599])
def test_respond_accepts_any_status_code(listen, status):
    assert listen(respond=[status]).send()[0] == status


def test_delay_postpones_response(listen):
    listener = listen(delay="300ms")
    start_time = time.monotonic()

    assert listener.send() == ACCEPTED
    assert time.monotonic() - start_time >= 0.29


def test_delays_run_concurrently_and_responses_are_sent_on_shutdown(listen):
    listener = listen(delay="1s")

    with ThreadPoolExecutor(60) as executor:  # Sequential delays would exceed the clients' 45 s timeout.
        response_futures = [executor.submit(listener.send) for _ in range(60)]
        wait_for_value(lambda: len(listener.request_results), 60)
        listener.stop()

    assert {response_future.result() for response_future in response_futures} == {ACCEPTED}


def test_count_includes_only_accepted_requests(listen):
    listener = listen(count=2, respond=[500, 200])
    for options in ({}, {"id": "msg_a"}, {"id": "msg_a"}, {"secret": OTHER_SECRET}, {}):
        listener.send(**options)

    assert listener.run.result(45) == {"simulated": 1, "accepted": 2, "duplicate": 1, "rejected": 1}


def test_listener_stops_on_timeout(listen):
    assert listen(timeout="50ms").run.result(45) == {}


@pytest.mark.sqlite_only
def test_response_is_sent_only_after_commit(db, listen):
    listener = listen()

    with ThreadPoolExecutor(1) as executor, closing(sqlite3.connect(db, isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        response_future = executor.submit(listener.send)
        assert listener.post(b"{}", {}).status == 400  # Requests that need no write are not blocked.
        with pytest.raises(TimeoutError):
            response_future.result(0.3)
        connection.execute("ROLLBACK")

        assert response_future.result() == ACCEPTED


def test_request_gets_503_when_commit_fails_and_is_accepted_on_retry(listen, monkeypatch):
    listener = listen()

    def raise_store_unavailable(*args):
        raise StoreUnavailable("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr("hookctl.store.db.sqlite.SQLiteConnection.commit", raise_store_unavailable)
        assert listener.send(id="msg_a") == (503, "rejected")

    assert listener.request_results[0].reason == "the disk is full"
    assert listener.send(id="msg_a") == ACCEPTED


def test_request_is_reported_and_flushed_before_response(listen):
    flushing = threading.Event()
    release = threading.Event()
    release.set()
    listener = listen(flush=lambda: (flushing.set(), release.wait(45)))
    listener.send()
    flushing.clear()
    release.clear()

    with listener.connect() as client:
        lines = "".join(f"{name}: {value}\r\n" for name, value in sign_headers(b"").items())
        client.sendall(f"POST /hooks HTTP/1.1\r\nhost: x\r\n{lines}\r\n".encode())
        assert flushing.wait(45)
        assert listener.verdicts == ["accepted"] * 2
        assert not select.select([client], [], [], 0)[0]
        release.set()
        assert b" 200 " in client.recv(100)
