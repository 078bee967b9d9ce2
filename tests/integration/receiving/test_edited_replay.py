"""The application's responses in the inbox, and replays with an edited body."""

import base64
import json
import uuid

import pytest
from standardwebhooks import WebhookAsymmetricSigner

from hookctl import InvalidInput, NotFound, verify
from hookctl.core.errors import TooLarge
from hookctl.receiver.verification import sign_request
from support.listener import (
    OTHER_SECRET,
    SCHEMES,
    SECRET,
    build_envelope,
    build_provider_request,
    provider_accepts,
    sign_headers,
)
from support.network import wait_until
from support.receiver import Response

NESTED_ID_SCHEME = {
    "content": "{type}:{body}",
    "id": "body.event.id",
    "headers": {"X-Kind": "{type}", "X-Mac": "{signature}"},
}


def wait_for_forward(hooks, reference):
    wait_until(lambda: hooks.inbox.show(reference).status != "pending")
    return hooks.inbox.show(reference)


def test_stored_response_masks_echoed_credentials(hooks, listen, receiver, cli):
    receiver.set_responses(
        Response(422, body=b"no total: senders-token senders-query our-own-query \xff" + b"x" * 9000)
    )
    listener = listen(forward=f"{receiver.url}?key=our-own-query")

    listener.post(
        b"{}", sign_headers(b"{}", id="a") | {"authorization": "Bearer senders-token"}, "/hooks?t=senders-query"
    )

    item = wait_for_forward(hooks, "a")
    assert item.response.startswith("no total: *** *** *** \ufffdxx") and len(item.response) <= 4096
    assert item.duration_ms > 0 and item.copy_of is None
    assert "no total: *** *** ***" in cli("inbox", "show", "a").stdout
    listener.stop()
    hooks.inbox.replay("a")
    assert (hooks.inbox.show("a").response, hooks.inbox.show("a").duration_ms) == (None, None)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_edited_copy_has_new_id_and_is_signed_with_original_key(hooks, listen, receiver, scheme):
    listener = listen(scheme=scheme, secret=[OTHER_SECRET, SECRET], forward=receiver.url)
    body, headers = build_provider_request(scheme, "evt_1", listener.url)
    listener.post(body, headers | {"x-hub-signature": "sha1=old"})
    parent = wait_for_forward(hooks, "evt_1")

    for request_count, total in enumerate([b"20.10", b"30.10"], 2):  # The second iteration copies the first copy.
        copy = hooks.inbox.replay_edited(parent.id, body.replace(b"19.90", total))

        request = receiver.wait_for(request_count)[-1]
        item = wait_for_forward(hooks, copy.id)
        assert provider_accepts(scheme, request.body, request.headers, receiver.origin + request.path)
        id_candidates = [json.loads(request.body)["id"]] if scheme == "stripe" else request.headers.values()
        assert copy.webhook_id in id_candidates and parent.webhook_id not in id_candidates
        assert total in request.body and "x-hub-signature" not in request.headers
        assert (item.status, item.copy_of, item.body.encode()) == ("processed", parent.id, request.body)
        parent = item
    assert hooks.inbox.show("evt_1").body.encode() == body


@pytest.mark.parametrize(
    ("scheme", "body", "get_webhook_id"),
    [
        ("slack", b'{"event_id": "Ev1", "n": 1.0}', lambda request: json.loads(request.body)["event_id"]),
        ("paddle", b'{"event_id": "evt_1", "n": 1.0}', lambda request: json.loads(request.body)["event_id"]),
        ("svix", b'{"n": 1.0}', lambda request: str(uuid.UUID(request.headers["svix-id"]))),
        ("twilio", b'{"n": 1.0}', lambda request: request.headers["i-twilio-idempotency-token"]),
        (
            NESTED_ID_SCHEME,
            b'{"event": {"id": 7}, "n": 1.0}',
            lambda request: f"{json.loads(request.body)['event']['id']:d}",
        ),
    ],
)
def test_edited_copy_id_has_location_and_format_of_scheme(hooks, listen, receiver, scheme, body, get_webhook_id):
    listener = listen(scheme=scheme, forward=receiver.url)
    message = sign_request(
        body, SECRET, scheme=scheme, url=listener.url, webhook_id=str(uuid.uuid4()), event_type="a.b"
    )
    listener.post(message.body, message.headers, message.url.removeprefix(listener.origin))

    copy = hooks.inbox.replay_edited(
        wait_for_forward(hooks, hooks.inbox.list()[0].id).id, body.replace(b"1.0", b"2.50")
    )

    first, second = receiver.wait_for(2)
    assert get_webhook_id(first) != get_webhook_id(second) == copy.webhook_id and b"2.50" in second.body
    assert verify(second.body, dict(second.headers), SECRET, scheme=scheme, url=receiver.origin + second.path)
    assert second.headers["x-kind"] == first.headers["x-kind"]


def test_edited_copy_is_excluded_from_sequence_tracking(hooks, listen, receiver, cli, tmp_path):
    listener = listen(forward=receiver.url)
    listener.send(build_envelope(5), id="a")
    (tmp_path / "body").write_bytes(build_envelope(99))

    cli("inbox", "replay", "a", "--body", build_envelope(1).decode())
    cli("inbox", "replay", "a", "--body", f"@{tmp_path / 'body'}")

    assert listener.send(build_envelope(6)) == (200, "accepted")
    assert {request.body for request in receiver.wait_for(4)} == {build_envelope(n) for n in (1, 5, 6, 99)}


def test_edited_copy_fails_without_request_when_signing_fails(hooks, listen, receiver):
    private_key = "whsk_" + base64.b64encode(bytes(32)).decode()
    listener = listen(
        secret=WebhookAsymmetricSigner(private_key).public_key(), endpoint_id="ep_1", forward=receiver.url
    )
    listener.post(b"{}", sign_request(b"{}", private_key, endpoint_id="ep_1", webhook_id="a").headers)
    stripe_listener = listen(scheme="stripe", forward=receiver.url)
    stripe_listener.post(*build_provider_request("stripe", "b", stripe_listener.url))

    for reference, reason in {"a": "public, and cannot sign", "b": "not a JSON object with id"}.items():
        item = wait_for_forward(hooks, hooks.inbox.replay_edited(wait_for_forward(hooks, reference).id, b"[]").id)
        assert (item.status, item.response, item.duration_ms) == ("failed", None, None) and reason in item.last_error
    assert len(receiver.requests) == 2


def test_invalid_edit_stores_no_copy(hooks, listen):
    listen().send(id="a")

    for reference, body, error in [("b", b"", NotFound), ("a", "{}", InvalidInput), ("a", bytes(2**25 + 1), TooLarge)]:
        with pytest.raises(error):
            hooks.inbox.replay_edited(reference, body)
    assert len(hooks.inbox.list()) == 1
