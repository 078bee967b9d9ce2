"""The built-in schemes, compared with the providers' libraries."""

import base64
import json

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from stripe import WebhookSignature

from hookctl import VerificationError, verify
from hookctl.core.formats import schemes
from hookctl.core.inbox import HttpMessage
from hookctl.receiver.verification import sign_request
from support.listener import OTHER_SECRET, SCHEMES, SECRET, build_provider_request, provider_accepts
from support.provider_libraries import BODY, HEADER_BUILDERS, build_svix_headers, verify_with_library

URL = "https://app.test/hooks?tenant=a%20b"


def test_shopify_webhook_id_takes_precedence_over_event_id():
    headers = {"shopify-hmac-sha256": "x", "shopify-event-id": "event"}
    get_webhook_id = schemes.get_receiving_scheme("shopify").get_webhook_id

    assert get_webhook_id(HttpMessage(headers, b"", "")) == "event"
    assert get_webhook_id(HttpMessage(headers | {"shopify-webhook-id": "delivery"}, b"", "")) == "delivery"


@pytest.mark.parametrize("scheme", HEADER_BUILDERS)
def test_signing_and_verification_match_provider_library(scheme):
    assert verify(BODY, HEADER_BUILDERS[scheme](BODY), SECRET, scheme=scheme)["event_id"] == "Ev1"
    assert verify_with_library(scheme, BODY, sign_request(BODY, [SECRET, OTHER_SECRET], scheme=scheme).headers)
    with pytest.raises(VerificationError, match="no signature matches"):
        verify(BODY, HEADER_BUILDERS[scheme](BODY, OTHER_SECRET), SECRET, scheme=scheme)


@pytest.mark.parametrize("scheme", ["paddle", "svix"])
def test_provider_library_accepts_second_of_two_signatures(scheme):
    assert verify_with_library(scheme, BODY, sign_request(BODY, [OTHER_SECRET, SECRET], scheme=scheme).headers)


def test_v1a_is_verified_without_endpoint_id():
    key = Ed25519PrivateKey.generate()
    headers = build_svix_headers(BODY)
    public_key = "whpk_" + base64.b64encode(key.public_key().public_bytes_raw()).decode()
    signature = key.sign(f"msg_1.{headers['svix-timestamp']}.".encode() + BODY)
    headers["svix-signature"] = "v1a," + base64.b64encode(signature).decode()

    assert (
        verify(BODY, headers, public_key) == verify(BODY, headers, public_key, endpoint_id="ep_1") == json.loads(BODY)
    )
    with pytest.raises(VerificationError, match="no signature matches"):
        verify(BODY + b"0", headers, public_key)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_provider_library_accepts_signed_request(scheme):
    for body in (build_provider_request(scheme, "a", URL)[0], '{"note": "żółć"}'.encode()):
        message = sign_request(body, SECRET, scheme=scheme, url=URL)

        assert provider_accepts(scheme, body, message.headers, message.url)


def test_github_published_example_verifies():
    signature = "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17"

    body = verify("Hello, World!", {"X-Hub-Signature-256": signature}, "It's a Secret to Everybody", scheme="github")

    assert body == b"Hello, World!"


def test_stripe_accepts_any_v1_signature_and_ignores_v0():
    valid_header, invalid_header = (
        WebhookSignature.generate_signature_header("{}", secret, 1000) for secret in (SECRET, OTHER_SECRET)
    )

    def verify_header(header, now=1000):
        return verify(b"{}", {"Stripe-Signature": header}, SECRET, scheme="stripe", now=now)

    assert (
        verify_header(f"{invalid_header},{valid_header.partition(',')[2]},v0=00")
        == verify_header(f"{valid_header},{invalid_header.partition(',')[2]}", 1300)
        == {}
    )
    for header in (
        valid_header.replace("v1=", "v0="),
        valid_header.replace("t=1000", "t=1001"),
        valid_header.partition(",")[2],
        "t=1000,v1=é",
    ):
        with pytest.raises(VerificationError):
            verify_header(header)
    with pytest.raises(VerificationError, match="5m1s old"):
        verify_header(valid_header, 1301)
