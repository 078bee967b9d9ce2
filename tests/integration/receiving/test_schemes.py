"""The listener with each built-in scheme, using the provider's library as the reference."""

import hashlib

import pytest
from stripe import WebhookSignature
from twilio.request_validator import RequestValidator

from support.listener import OTHER_SECRET, SCHEMES, SECRET, build_provider_request

TWILIO_VALIDATOR = RequestValidator(SECRET)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_listener_verifies_provider_request_and_deduplicates_by_provider_id(listen, scheme):
    listener = listen(scheme=scheme, secret=[OTHER_SECRET, SECRET])
    body, headers = build_provider_request(scheme, "id_1", listener.url)

    for request in (
        (body, headers),
        build_provider_request(scheme, "id_1", listener.url),
        build_provider_request(scheme, "id_2", listener.url),
        (body.replace(b"19.90", b"19.91"), headers),
        build_provider_request(scheme, "id_3", listener.url, secret="whsec_d3Jvbmc="),
        (body, {}),
    ):
        listener.post(*request)

    assert [(receipt.verdict, receipt.status_code) for receipt in listener.request_results] == [
        *[("accepted", 200), ("duplicate", 200), ("accepted", 200)],
        *[("rejected", 401), ("rejected", 401), ("rejected", 400)],
    ]
    assert [receipt.webhook_id for receipt in listener.request_results[:3]] == ["id_1", "id_1", "id_2"]


@pytest.mark.parametrize("body", ["[]", '{"id":true}', '{"id":""}', '{"id":"a\\u0000"}', "text"])
def test_stripe_event_without_valid_id_is_rejected(listen, body):
    header = WebhookSignature.generate_signature_header(body, SECRET)

    assert listen(scheme="stripe").post(body, {"stripe-signature": header}).status == 400


@pytest.mark.parametrize(
    ("public_url", "path", "signed_url"),
    [
        ("https://app.test", "/sms?a=1", "https://app.test/sms?a=1"),
        ("https://app.test/", "/sms", "https://app.test:443/sms"),
        ("https://app.test/sms?a=1", "/sms?a=1", "https://app.test/sms?a=1"),
        ("https://app.test/sms", "/", "https://app.test/sms"),
        ("https://app.test/prefix", "/sms", "https://app.test/prefix/sms"),
        ("https://app.test:8443", "/sms", "https://app.test/sms"),
    ],
)
def test_twilio_signature_covers_public_url(listen, public_url, path, signed_url):
    listener = listen(scheme="twilio", public_url=public_url)

    assert listener.post(*build_provider_request("twilio", "a", signed_url), path).status == 200
    assert listener.post(*build_provider_request("twilio", "b", signed_url + "x"), path).status == 401


def test_twilio_json_body_is_verified_by_hash_in_url(listen):
    listener = listen(scheme="twilio")
    body = b'{"status": "sent"}'
    path = f"/hooks?bodySHA256={hashlib.sha256(body).hexdigest()}"
    signature = TWILIO_VALIDATOR.compute_signature(listener.origin + path, {})
    headers = {"x-twilio-signature": signature, "i-twilio-idempotency-token": "a"}

    assert listener.post(b'{"status": "lost"}', headers, path).status == 401
    assert listener.post(body, headers, path).status == 200
