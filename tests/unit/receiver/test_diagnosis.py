"""The reasons that `verify` gives for a rejection."""

import gzip
import hmac
import json
import tracemalloc

import pytest

from hookctl import VerificationError, verify
from support.invalid_signatures import BODY, INVALID_REQUESTS, KEY
from support.listener import (
    SCHEMES,
    SECRET,
    build_provider_headers,
    build_provider_request,
    sign_headers,
)


def test_reason_names_body_signed_before_gzip():
    with pytest.raises(VerificationError, match="matches: the body was signed before it was compressed with gzip"):
        verify(gzip.compress(BODY), sign_headers(BODY), SECRET)


@pytest.mark.parametrize("case_name", INVALID_REQUESTS)
def test_reason_names_signing_error(case_name):
    build_headers, _, reason = INVALID_REQUESTS[case_name]

    with pytest.raises(VerificationError, match=reason):
        verify(BODY, build_headers(), SECRET)


@pytest.mark.parametrize(("configured_scheme", "request_scheme"), [(a, b) for a in SCHEMES for b in SCHEMES if a != b])
def test_reason_names_scheme_of_unexpected_headers(configured_scheme, request_scheme):
    with pytest.raises(VerificationError, match=f"another scheme's, {request_scheme}"):
        verify(*build_provider_request(request_scheme, "a", "https://app.test/"), SECRET, scheme=configured_scheme)


def test_reason_names_signing_error_for_provider_scheme():
    decoded_key_headers = {"x-hub-signature-256": "sha256=" + hmac.digest(KEY, BODY, "sha256").hex()}
    with pytest.raises(VerificationError, match="used the secret's decoded bytes"):
        verify(BODY, decoded_key_headers, SECRET, scheme="github")
    with pytest.raises(VerificationError, match="re-serialised"):
        verify(json.dumps(json.loads(BODY)), build_provider_headers("stripe", "a", "", BODY), SECRET, scheme="stripe")


def test_twilio_reason_names_url_with_masked_query_values():
    request = build_provider_request("twilio", "a", "https://app.test/sms?token=hush")

    with pytest.raises(VerificationError, match=r"did not call http://localhost/sms\?token=\*\*\*$"):
        verify(*request, SECRET, scheme="twilio", url="http://localhost/sms?token=hush")


@pytest.mark.parametrize(
    ("scheme", "body"),
    [("standard", b"[" * 500 + b"0," * 20_000 + b"0" + b"]" * 500), ("twilio", b"a&" * 1_000_000)],
    ids=["deep JSON", "2 MB form"],
)
def test_diagnosis_of_unauthenticated_request_allocates_under_10_mb(scheme, body):
    headers = build_provider_request(scheme, "a", "https://app.test/")[1]

    tracemalloc.start()
    try:
        with pytest.raises(VerificationError):
            verify(body, headers, SECRET, scheme=scheme, url="https://app.test/")
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()
