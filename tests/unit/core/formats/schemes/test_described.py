"""Validation, signing and verification of described schemes."""

import random
import re
import time

import pytest

from hookctl import InvalidInput, VerificationError, verify
from hookctl.core.formats import schemes
from hookctl.receiver.verification import sign_request
from support.described_schemes import ACME_SCHEME, TOTAL_BODY, TWO_HEADER_SCHEME, build_acme_headers, compute_mac
from support.listener import OTHER_SECRET, SECRET


def generate_description(rng):
    delimiters = ["", ".", ":", ";", ",", " ", "|", "%", "=", "{{", "--"]
    names = rng.sample(["id", "type", "timestamp", "timestamp_ms"], rng.randint(0, 3))

    def join_fields(names):
        parts = [f"{rng.choice(['', name[0] + name[-1] + '='])}{{{name}}}" for name in rng.sample(names, len(names))]
        return rng.choice(delimiters).join(parts)

    signature_field_count = rng.randint(0, len(names))
    return {
        "content": join_fields([*names, "body"]),
        "hash": rng.choice(["sha1", "sha256", "sha512"]),
        "encoding": rng.choice(["hex", "base64"]),
        "key": rng.choice(["text", "base64"]),
        "signature": rng.choice(["{mac}", "v1={mac}", "v1,{mac}", "<{mac}>"]),
        "separator": rng.choice([None, ",", ", ", " ", ";", ".", "|"]),
        "headers": {"Sig": join_fields([*names[:signature_field_count], "signature"])}
        | {name: f"{{{name}}}" for name in names[signature_field_count:]},
    }


TIMESTAMPED_SCHEME = {
    "content": "{timestamp}.{body}",
    "signature": "v1={mac}",
    "separator": ",",
    "headers": dict.fromkeys(("Primary", "Secondary"), "t={timestamp},{signature}"),
}


def test_random_valid_description_round_trips_and_rejects_modified_bytes():
    rng = random.Random(7)
    valid_count = 0
    for _ in range(1500):
        try:
            scheme = schemes.get_sending_scheme(description := generate_description(rng))
        except InvalidInput:
            continue
        valid_count += 1
        webhook_id, event_type = ("".join(rng.choices("ab1._ ,;:|={%\r\nż", k=rng.randint(1, 6))) for _ in range(2))
        body = rng.randbytes(rng.randint(1, 6))
        secrets = [SECRET, OTHER_SECRET]
        headers = scheme.build_headers(
            [scheme.parse_key(secret) for secret in secrets], webhook_id, event_type, 1.8e9, body
        )
        assert all(re.fullmatch(rb"[!-~]([ -~]*[!-~])?", value) for _, value in headers), description
        for secret in secrets[: 1 + scheme.supports_multiple_signatures]:
            verify(body, headers, secret, scheme=description, now=1.8e9)

        key = scheme.parse_key(SECRET)
        message = scheme.sign_message([key], webhook_id, 1.8e9, sign_request(body, SECRET), event_type)
        for index in range(len(body)):
            message.body = body[:index] + bytes([body[index] ^ 1]) + body[index + 1 :]
            assert not scheme.verify_signature(key, message)
        message.body = body
        content = scheme.build_signed_content(message)
        for name in scheme.header_names:
            value = message.headers[name]
            for index in rng.sample(range(len(value)), min(len(value), 12)):
                message.headers[name] = value[:index] + "~" + value[index + 1 :]
                try:  # Only the delimiters between fields may change.
                    is_verified = scheme.verify_signature(key, message)
                except VerificationError:
                    continue
                assert not is_verified or (
                    not value[index].isalnum() and scheme.build_signed_content(message) == content
                ), description
            message.headers[name] = value
    assert valid_count > 400


@pytest.mark.parametrize("delimiter_template", [".", "→", ".{timestamp}."])
def test_verify_rejects_bytes_moved_from_body_into_id(delimiter_template):
    scheme = {
        "content": f"{{id}}{delimiter_template}{{body}}",
        "headers": {"Id": "{id}", "T": "{timestamp}", "S": "{signature}"},
    }
    delimiter = delimiter_template.format(timestamp=(now := int(time.time()))).encode()
    headers = sign_request(b"x%by" % delimiter, SECRET, scheme=scheme, webhook_id="a", at=now).headers

    with pytest.raises(VerificationError, match="is its delimiter"):
        verify(b"y", headers | {"id": b"a%bx" % delimiter}, SECRET, scheme=scheme)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"content": "{timestamp}"}, "`content` has no {body}"),
        ({"content": "{id}.{body}"}, "`content` signs {id}, which no header carries"),
        ({"content": "{type}.{body}"}, "`content` has no delimiter for {type}"),
        ({"content": "{body}{url}"}, "`content` cannot have {url}"),
        ({"content": "{body"}, "`content` has an unmatched brace"),
        ({"content": "{timestamp}.{timestamp_ms}.{body}"}, "`content` signs the time twice"),
        ({"separator": "_", "headers": {"A": "{timestamp_ms}_{signature}"}}, "`separator` has"),
        ({"hash": "md5"}, "`hash` must be sha256"),
        ({"algorithm": "sha1"}, "`algorithm` is an unknown key"),
        ({"signature": "v1"}, "`signature` has no {mac}"),
        ({"separator": "="}, "`separator` has"),
        ({"id": "id"}, "`id` must name a field"),
        ({"headers": {"A": "{timestamp}"}}, "`headers` has no header with {signature}"),
        ({"headers": {"A": "{timestamp}{signature}"}}, "`headers.A` has no delimiter for {timestamp}"),
        ({"headers": {"A": "{signature},{timestamp}"}}, "`headers.A` cannot distinguish"),
        ({"headers": {"A": "{signature}\r\nB: c"}}, "`headers.A` must be printable"),
        ({"headers": {"A": "{signature}", "a": "{timestamp}"}}, "`headers.a` is repeated"),
        ({"headers": {"Webhook-Signature": "{signature}"}}, "set by hookctl"),
        ({"headers": {"Connection": "{signature}"}}, "set by hookctl"),
    ],
)
def test_unsafe_description_error_names_key(change, message):
    with pytest.raises(InvalidInput, match=re.escape(message)):
        schemes.get_sending_scheme(ACME_SCHEME | change)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"hash": "sha1"}, 'signs with hash: "sha256"'),
        ({"encoding": "base64", "signature": "v1:{mac}"}, 'signs with encoding: "hex"'),
        ({"content": "{timestamp}:{body}"}, 'signs with content: "{timestamp}.{body}"'),
        ({"signature": "v2={mac}"}, "is not written as v2={mac}"),
        ({"key": "base64"}, "used the secret's text"),
    ],
)
def test_mismatch_reason_names_differing_description_key(change, reason):
    with pytest.raises(VerificationError, match=re.escape(reason)):
        verify(b"{}", build_acme_headers(b"{}", time.time()), SECRET, scheme=ACME_SCHEME | change)


@pytest.mark.parametrize(
    "headers",
    [
        {"primary": compute_mac("ours"), "secondary": f"sha256={compute_mac('other')}"},
        {"primary": compute_mac("other"), "secondary": f"sha256={compute_mac('ours')}"},
        {"primary": compute_mac("ours"), "secondary": "malformed"},
        {"primary": compute_mac("ours")},
        {"secondary": f"sha256={compute_mac('ours')}"},
    ],
)
def test_either_of_two_signature_headers_may_match(headers):
    assert verify(TOTAL_BODY, headers, "ours", scheme=TWO_HEADER_SCHEME) == {"total": 1}
    with pytest.raises(VerificationError, match="no signature matches"):
        verify(TOTAL_BODY, headers, "unknown", scheme=TWO_HEADER_SCHEME)


@pytest.mark.parametrize(
    ("headers", "reason"),
    [
        ({}, "the primary or secondary header is missing"),
        ({"secondary": "malformed"}, "the secondary header has no signature"),
        ({"secondary": f"sha256={compute_mac('ours').upper()}"}, "hex in upper case"),
    ],
)
def test_rejection_with_two_signature_headers_names_cause(headers, reason):
    with pytest.raises(VerificationError, match=reason):
        verify(TOTAL_BODY, headers, "ours", scheme=TWO_HEADER_SCHEME)


def test_timestamp_is_read_from_present_header_and_cannot_be_overridden():
    headers = {"secondary": f"t=1000,v1={compute_mac('ours', b'1000.' + TOTAL_BODY)}"}

    assert verify(TOTAL_BODY, headers, "ours", scheme=TIMESTAMPED_SCHEME, now=1000) == {"total": 1}
    with pytest.raises(VerificationError, match="old"):
        verify(TOTAL_BODY, headers, "ours", scheme=TIMESTAMPED_SCHEME)
    with pytest.raises(VerificationError, match="conflicting values"):
        verify(TOTAL_BODY, headers | {"primary": f"t={int(time.time())},v1=00"}, "ours", scheme=TIMESTAMPED_SCHEME)
