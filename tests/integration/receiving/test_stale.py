"""The stale rule applies only to hookctl's envelope, and a stale request is never shown as processed."""

import json

import pytest

from support.listener import build_envelope, build_provider_headers
from support.network import wait_for_value
from support.portal import create_session_client

ENVELOPE_FIELDS = {"type": "invoice.paid", "account": "acme", "resource": "invoice"}


@pytest.mark.parametrize(
    ("scheme", "fields"),
    [
        ("github", {"resource": "invoice"}),
        ("github", ENVELOPE_FIELDS),
        ("stripe", ENVELOPE_FIELDS),
        ("standard", {"resource": "invoice", "account": "acme"}),
        ("standard", {"resource": "invoice", "type": "invoice.paid"}),
        ("standard", ENVELOPE_FIELDS | {"type": 7}),
        ("standard", ENVELOPE_FIELDS | {"account": ""}),
    ],
)
def test_third_party_request_with_lower_sequence_is_forwarded(db, listen, receiver, scheme, fields):
    listener = listen(scheme=scheme, forward=receiver.url)

    for webhook_id, sequence in (("i1", 7), ("i2", 1)):
        body = json.dumps(fields | {"id": webhook_id, "resource_id": webhook_id, "sequence": sequence}).encode()
        listener.post(body, build_provider_headers(scheme, webhook_id, listener.url, body))

    assert listener.verdicts == ["accepted", "accepted"]
    receiver.wait_for(2)


@pytest.fixture
def stale_request(hooks, listen, receiver):
    listener = listen(forward=receiver.url)
    listener.send(build_envelope(2), id="msg_new")
    listener.send(build_envelope(1), id="msg_old")
    wait_for_value(lambda: hooks.inbox.show("msg_new").status, "processed")
    return hooks.inbox.show("msg_old")


def test_stale_request_is_listed_as_not_forwarded_until_replayed(hooks, stale_request, receiver, cli):
    assert [(item["id"], item["status"]) for item in cli.run_json("inbox", "list", "--status", "stale")] == [
        (stale_request.id, "stale")
    ]
    assert [item.webhook_id for item in hooks.inbox.list(status="processed")] == ["msg_new"]
    assert "not forwarded" in cli("inbox", "list", "--status", "stale").stdout
    assert "not forwarded" in cli("inbox", "show", "msg_old").stdout
    cli("status", "--check")

    cli("inbox", "replay", "msg_old")

    wait_for_value(lambda: hooks.inbox.show("msg_old").status, "processed")
    assert receiver.ids == ["msg_new", "msg_old"]


@pytest.mark.sqlite_only
def test_console_shows_stale_request_as_not_forwarded(stale_request, spawn):
    link = spawn("ui", "--port", 0, "--no-open").wait_for_output(r"(http://\S+#link=\S+)\n")[1]

    with create_session_client(link) as console:
        listing = console.get("/inbox", params={"status": "stale"}).text
        detail = console.get(f"/inbox/{stale_request.id}").text

    assert "msg_old" in listing and "msg_new" not in listing and "Not forwarded" in listing
    assert "Processed" not in detail and "higher sequence" in detail


def test_stale_request_is_pruned(timed_hooks, clock, stale_request):
    clock.advance_time(3600)

    assert timed_hooks.prune("1m").inbox == 2
