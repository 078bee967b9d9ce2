"""The listener with requests that the providers' libraries sign."""

from urllib.parse import urlsplit

import pytest
from twilio.request_validator import RequestValidator

from support.listener import FORM, OTHER_SECRET, SECRET
from support.provider_libraries import BODY, HEADER_BUILDERS, build_slack_headers, verify_with_library


@pytest.mark.parametrize(("scheme", "sender"), [*((name, name) for name in HEADER_BUILDERS), ("standard", "svix")])
def test_provider_request_is_deduplicated_and_forwarded(listen, receiver, scheme, sender):
    listener = listen(scheme=scheme, forward=receiver.url)

    for _ in range(2):
        listener.post(BODY, HEADER_BUILDERS[sender](BODY))

    [request] = receiver.wait_for(1)
    assert listener.verdicts == ["accepted", "duplicate"]
    assert verify_with_library(sender, request.body, dict(request.headers))


def test_slack_url_verification_requires_valid_signature(listen, hooks):
    listener = listen(scheme="slack")
    body = b'{"type": "url_verification", "challenge": "<b>3eZ"}'

    response = listener.post(body, build_slack_headers(body))
    forged_response = listener.post(body, build_slack_headers(body, OTHER_SECRET))

    assert (response.status, response.body, response.headers.get_content_type()) == (200, b"<b>3eZ", "text/plain")
    assert (forged_response.status, forged_response.body) == (401, b"Unauthorized\n")
    assert hooks.inbox.list() == []


def test_slack_commands_without_id_are_all_accepted(listen):
    listener = listen(scheme="slack")
    for body in (b"command=%2Fa&trigger_id=1", b"command=%2Fa&trigger_id=2"):
        listener.post(body, build_slack_headers(body) | {"content-type": FORM})

    assert listener.verdicts == ["accepted", "accepted"]


def build_twilio_headers(url, fields):
    return {"x-twilio-signature": RequestValidator(SECRET).compute_signature(url, fields), "content-type": FORM}


def test_twilio_request_is_deduplicated_without_idempotency_token(listen):
    listener = listen(scheme="twilio")
    for sid in "112":
        listener.post(f"Sid={sid}", build_twilio_headers(listener.url, {"Sid": sid}))

    assert listener.verdicts == ["accepted", "duplicate", "accepted"]


@pytest.mark.parametrize(("sent_query", "signed_query"), [("it's", "it%27s"), ("it%27s", "it's"), ("a+b", "a%20b")])
def test_twilio_signature_may_cover_equivalent_query_encoding(listen, sent_query, signed_query):
    listener = listen(scheme="twilio")
    headers = build_twilio_headers(f"{listener.url}?q={signed_query}", {"A": "1"})

    assert listener.post("A=1", headers, f"/hooks?q={sent_query}").status == 200
    assert listener.post("A=1", headers, f"/hooks?q={sent_query}x").status == 401


def test_twilio_get_request_is_forwarded_as_get(listen, receiver):
    listener = listen(scheme="twilio", forward=receiver.url)
    headers = build_twilio_headers(f"{listener.url}?Sid=1", {})

    assert listener.post(None, headers, "/hooks?Sid=1", method="GET").status == 200
    assert listener.post(None, headers, "/hooks?Sid=2", method="GET").status == 401

    [request] = receiver.wait_for(1)
    assert (request.method, urlsplit(request.path).query) == ("GET", "Sid=1")
    assert RequestValidator(SECRET).validate(receiver.origin + request.path, {}, request.headers["x-twilio-signature"])
