"""Deduplication and forwarding of requests that repeat a webhook id."""

from operator import attrgetter

import pytest

from hookctl.core.inbox import HttpMessage, VerifiedRequest
from hookctl.store.db.database import Database
from hookctl.store.inbox import accepting
from support.listener import build_envelope, build_provider_headers, build_provider_request
from support.network import wait_until

ACCEPTED = (200, "accepted")
DUPLICATE = (200, "duplicate")
STALE = (200, "stale")


def send_with_scheme(scheme, listener, body, path="/hooks"):
    listener.post(body, build_provider_headers(scheme, "one", listener.origin + path, body), path)
    return listener.verdicts[-1]


def wait_for_forwards(hooks):
    wait_until(lambda: not hooks.inbox.list(status="pending"))
    return [(item.status, item.attempt_count) for item in hooks.inbox.list()]


@pytest.mark.parametrize("scheme", ["github", "shopify", "twilio"])
def test_different_bodies_with_same_unsigned_id_are_not_duplicates(hooks, cli, listen, receiver, scheme):
    listener = listen(scheme=scheme, forward=receiver.url)

    verdicts = [send_with_scheme(scheme, listener, body) for body in (b"app=1", b"app=2", b"app=1", b"app=2")]

    assert verdicts == ["accepted", "accepted", "duplicate", "duplicate"]
    assert wait_for_forwards(hooks) == [("processed", 1)] * 2
    assert sorted(request.body for request in receiver.requests) == [b"app=1", b"app=2"]
    newest = hooks.inbox.show("one")
    [other_id] = newest.same_webhook_id
    assert {newest.body, hooks.inbox.show(other_id).body} == {"app=1", "app=2"}
    assert other_id in cli("inbox", "show", "one").stdout
    assert len(hooks.inbox.replay("one")) == 2


@pytest.mark.parametrize(("scheme", "second_verdict"), [("twilio", "accepted"), ("github", "duplicate")])
def test_query_affects_deduplication_only_when_signed(listen, scheme, second_verdict):
    listener = listen(scheme=scheme)

    assert [send_with_scheme(scheme, listener, b"a=1", f"/hooks?leg={n}") for n in (1, 2)] == [
        "accepted",
        second_verdict,
    ]


@pytest.mark.parametrize("scheme", ["standard", "stripe"])
def test_different_bodies_with_same_signed_id_are_duplicates(listen, scheme):
    listener = listen(scheme=scheme)

    assert [send_with_scheme(scheme, listener, b'{"id":"one","n":%d}' % n) for n in (1, 2)] == ["accepted", "duplicate"]


def test_requests_in_one_transaction_are_deduplicated_by_content(db):
    store = Database(db)
    requests = [VerifiedRequest("one", "/", HttpMessage({}, body), None) for body in (b"1", b"2", b"1")]

    verdicts = accepting.store_requests(store, 1, "github", requests, forward=True, content=attrgetter("body"))

    store.close()
    assert verdicts == ["accepted", "accepted", "duplicate"]


def test_webhook_ids_are_scoped_by_scheme(db, listen):
    port = 0
    for scheme in ("github", "shopify", "standard", "stripe"):
        listener = listen(scheme=scheme, port=port)
        listener.post(*build_provider_request(scheme, "one", listener.url))
        assert listener.stop() == {"accepted": 1}
        port = listener.port


@pytest.mark.parametrize("status_codes", [[404], [500, 500]], ids=["rejected", "retries exhausted"])
def test_redelivered_failed_request_is_forwarded_again(hooks, listen, receiver, status_codes):
    receiver.set_responses(*status_codes, 200)
    listener = listen(forward=receiver.url, retry_schedule="1ms")
    listener.send(build_envelope(1), id="msg_a")
    assert wait_for_forwards(hooks) == [("failed", len(status_codes))]
    failed_item = hooks.inbox.show("msg_a")

    assert listener.send(build_envelope(1), "/hooks?try=2", id="msg_a") == ACCEPTED

    assert wait_for_forwards(hooks) == [("processed", 1)]
    assert (hooks.inbox.show("msg_a").id, receiver.requests[-1].path) == (failed_item.id, "/hooks?try=2")
    assert listener.send(build_envelope(1), id="msg_a") == DUPLICATE


def test_redelivered_request_is_forwarded_if_previously_only_stored(hooks, listen, receiver):
    storing_listener = listen()
    assert [storing_listener.send(build_envelope(n), id=f"msg_{n}") for n in (2, 1, 2)] == [ACCEPTED, STALE, DUPLICATE]
    storing_listener.stop()
    listener = listen(port=storing_listener.port, forward=receiver.url)

    assert [listener.send(build_envelope(n), id=f"msg_{n}") for n in (1, 2)] == [DUPLICATE, ACCEPTED]

    wait_for_forwards(hooks)
    assert receiver.ids == ["msg_2"]


def test_redelivered_failed_request_is_not_forwarded_when_stale(hooks, listen, receiver):
    receiver.set_responses(404, 200)
    listener = listen(forward=receiver.url)
    for sequence in (1, 2):
        listener.send(build_envelope(sequence), id=f"msg_{sequence}")
        wait_for_forwards(hooks)

    assert listener.send(build_envelope(1), id="msg_1") == STALE

    assert (wait_for_forwards(hooks), receiver.ids) == ([("processed", 1), ("failed", 1)], ["msg_1", "msg_2"])


def test_redelivered_pending_request_is_duplicate(hooks, listen, receiver):
    receiver.set_responses(500)
    listener = listen(forward=receiver.url, retry_schedule="1h")
    listener.send(id="msg_a")
    wait_until(lambda: hooks.inbox.show("msg_a").attempt_count)
    original_items = hooks.inbox.list()

    assert listener.send(id="msg_a") == DUPLICATE

    assert hooks.inbox.list() == original_items
