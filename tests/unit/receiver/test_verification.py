"""The arguments and the result of `verify`."""

import base64
import json
import time

import pytest
from standardwebhooks import Webhook, WebhookAsymmetric, WebhookAsymmetricSigner
from starlette.datastructures import Headers

from hookctl import HookctlError, InvalidInput, answer_challenge, verify
from support.listener import OTHER_SECRET, SCHEMES, SECRET, build_provider_request, sign_headers

URL = "https://app.test/hooks?tenant=a%20b"

PRIVATE_KEY = "whsk_" + base64.b64encode(bytes(range(32))).decode()
SIGNER = WebhookAsymmetricSigner(PRIVATE_KEY)
CHALLENGE = base64.b64encode(b"thirty-two bytes from the sender").decode()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_verify_returns_parsed_body(scheme):
    parsed = verify(*build_provider_request(scheme, "a", URL), SECRET, scheme=scheme, url=URL)

    assert float(parsed["total"]) == 19.9
    assert parsed.get("note", parsed.get("Body")).startswith("żółć")


def test_verify_accepts_framework_header_and_body_types():
    body = '{"t":"żółć"}'.encode()
    headers = sign_headers(body)
    raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
    title_case_headers = {name.title(): value for name, value in headers.items()}
    mixed_type_headers = headers | {"webhook-timestamp": int(headers["webhook-timestamp"]), "x-absent": None}

    for header_variant in (Headers(raw=raw_headers), dict(raw_headers), title_case_headers, mixed_type_headers):
        for content in (body, body.decode(), bytearray(body), memoryview(body)):
            assert verify(content, header_variant, SECRET) == {"t": "żółć"}


def test_verify_accepts_either_of_two_signatures_or_secrets():
    now = time.time()
    headers, other_headers = (sign_headers(b"1", secret=secret, id="a", at=now) for secret in (SECRET, OTHER_SECRET))
    combined_headers = other_headers | {
        "webhook-signature": f"{other_headers['webhook-signature']} {headers['webhook-signature']}"
    }

    assert verify(b"1", combined_headers, SECRET) == verify(b"1", combined_headers, OTHER_SECRET) == 1
    assert verify(b"1", headers, [OTHER_SECRET, SECRET]) == 1


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("secret", [None, "", "\n", "whsec_", [], b"bytes"])
def test_verify_rejects_missing_secret(scheme, secret):
    with pytest.raises(InvalidInput, match="secret"):
        verify(*build_provider_request(scheme, "a", URL), secret, scheme=scheme, url=URL)


def test_verify_names_invalid_argument():
    body, headers = build_provider_request("twilio", "a", URL)
    with pytest.raises(HookctlError, match="raw bytes"):
        verify(json.loads("{}"), sign_headers(b"{}"), SECRET)
    with pytest.raises(HookctlError, match="no scheme 'paypal'"):
        verify(body, headers, SECRET, scheme="paypal")
    with pytest.raises(HookctlError, match="covers the URL"):
        verify(body, headers, SECRET, scheme="twilio")


def test_verify_rejects_secret_with_lone_surrogate():
    with pytest.raises(InvalidInput, match="not valid Unicode"):
        verify(b"{}", {}, secret="a\ud800", scheme="github")


def test_answer_challenge_matches_official_library():
    public_key = SIGNER.public_key()

    Webhook(SECRET).verify_endpoint_verification_response(
        CHALLENGE, answer_challenge(CHALLENGE, [SECRET, OTHER_SECRET])
    )
    WebhookAsymmetric("ep_1", [public_key]).verify_endpoint_verification_response(
        CHALLENGE, answer_challenge(CHALLENGE, public_key, endpoint_id="ep_1")
    )
