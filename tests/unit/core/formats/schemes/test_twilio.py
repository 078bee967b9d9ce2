"""Twilio's signatures of URLs and form fields."""

from urllib.parse import urlencode

import pytest
from starlette.datastructures import ImmutableMultiDict
from twilio.request_validator import RequestValidator

from hookctl import VerificationError, verify
from hookctl.receiver.verification import sign_request
from support.listener import FORM, SECRET

URL = "https://app.test/hooks?tenant=a%20b"
TWILIO_VALIDATOR = RequestValidator(SECRET)


@pytest.mark.parametrize(
    ("received_query", "signed_query"), [('q="<a>"+b', "q=%22%3Ca%3E%22+b"), ("a=1&b=+&a=2", "a=1&a=2&b=%20")]
)
def test_twilio_query_is_normalised_like_node_library(received_query, signed_query):
    headers = sign_request(b"a=b", SECRET, scheme="twilio", url=f"https://example.com/?{signed_query}").headers

    assert verify(b"a=b", headers, SECRET, scheme="twilio", url=f"https://example.com/?{received_query}") == {"a": "b"}


def test_twilio_signature_of_url_only_does_not_authenticate_body():
    headers = {"x-twilio-signature": TWILIO_VALIDATOR.compute_signature(URL, {})}

    with pytest.raises(VerificationError):
        verify(b'{"forged": true}', headers, SECRET, scheme="twilio", url=URL)


@pytest.mark.parametrize("algorithm", ["HMAC_SHA1", "HMAC_SHA256"])
def test_twilio_fields_are_sorted_like_provider_library(algorithm):
    fields = [("b", "2"), ("b", "1"), ("b", "2"), ("B", ""), ("é", "🙂"), ("a1", "x"), ("a", "z")]
    headers = {
        "content-type": FORM,
        "x-twilio-signature": TWILIO_VALIDATOR.compute_signature(URL, ImmutableMultiDict(fields), algorithm),
        "x-twilio-webhooks-signature-settings": f"key=k,algorithm={algorithm}",
    }

    assert verify(urlencode(fields), headers, SECRET, scheme="twilio", url=URL)["é"] == "🙂"
